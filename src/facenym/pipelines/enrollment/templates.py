"""Enrolling: building a person's template from photos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.errors import InputError, UsageError
from facenym.geometry import l2_normalize
from facenym.identity.comparator import FaceComparator, get_comparator
from facenym.identity.matching import ENROLLMENT_POLICY
from facenym.media.formats import is_video
from facenym.media.paths import find_media
from facenym.pipelines.enrollment.person_index import PersonIndex
from facenym.pipelines.options import normalize_text
from facenym.pipelines.subjects import load_subject
from facenym.types import Array, Traits
from facenym.vault.records import Person, Template
from facenym.vault.store import Vault


def enroll_person(
    analyzer: FaceAnalyzer, vault: Vault, index: PersonIndex, name: str, photos: Sequence[Path]
) -> Person:
    """Add all `photos` to the template of `name`, or none of them. Videos in a directory are skipped."""
    name = normalize_text(name, "name")
    stored = (person := vault.find_person(name)) and person.template
    recognizer = stored.recognizer if stored else analyzer.recognizer_name
    index.refresh()
    embeddings: dict[str, dict[Path, Array]] = {model: {} for model in (recognizer, *index.galleries)}
    traits = {}
    for file in (file for photo in photos for file in find_media(photo) if file == photo or not is_video(file)):
        face = load_subject(analyzer, file)
        traits[file] = face.features[1]
        for model, by_file in embeddings.items():
            by_file[file] = face.get_flip_averaged_embedding(model)
    if not traits:
        raise UsageError("enrolling needs at least one photo")

    def update_template(person: Person) -> Template:
        if person.template and person.template.recognizer != recognizer:
            raise UsageError(f"{name} has just been enrolled with another recognizer; try again")
        if outlier := find_outlier(embeddings[recognizer], person.template, get_comparator(recognizer)):
            raise InputError(f"{outlier}: this does not look like the person in the other photos of {name}")
        _reject_duplicate(index, person, embeddings)
        return _extend_template(person.template, recognizer, [*embeddings[recognizer].values()], [*traits.values()])

    return vault.save_person(name, update_template)


def _reject_duplicate(index: PersonIndex, person: Person, embeddings: dict[str, dict[Path, Array]]) -> None:
    """Raise InputError if a photo, or the mean of all photos, is recognized as someone other than `person`."""
    index.refresh()
    for model, by_file in embeddings.items():
        mean = l2_normalize(np.sum([*by_file.values()], 0))
        for file, embedding in [*by_file.items(), (next(iter(by_file)), mean)]:
            if (match := index.find_match(model, embedding)) and match.id != person.id:
                raise InputError(
                    f"{file}: this person is already enrolled as {match.name!r}; add the photos under that name,"
                    " or change it with `facenym rename`"
                )


def find_outlier[T](embeddings: dict[T, Array], template: Template | None, comparator: FaceComparator) -> T | None:
    """Return the key of a unit embedding that shows another person, or None if all show the same one.

    A cluster starts from `template`, or else from the most central embedding, and absorbs every embedding that
    matches its mean by `comparator`. Photos of a second person therefore cannot confirm each other.
    """
    vectors = np.array([*embeddings.values()])
    is_accepted = np.zeros(len(vectors), bool)
    is_accepted[np.argmax(vectors @ vectors.sum(0))] = template is None
    stored_sum = template.photo_count * template.mean if template else 0
    min_score = ENROLLMENT_POLICY.get_min_score()
    while not is_accepted.all():
        scores = comparator.score_pairs(vectors, (stored_sum + vectors[is_accepted].sum(0))[None])[:, 0]
        scores[is_accepted] = np.inf
        if (scores[~is_accepted] < min_score).all():
            return [*embeddings][scores.argmin()]
        is_accepted = scores >= min_score
    return None


def _extend_template(stored: Template | None, recognizer: str, vectors: list[Array], traits: list[Traits]) -> Template:
    counts = [1] * len(vectors)
    if stored:
        vectors, traits, counts = [*vectors, stored.mean], [*traits, stored.traits], [*counts, stored.photo_count]
    mean_traits = Traits.from_row(np.average([item.to_row() for item in traits], 0, counts))
    return Template(recognizer, sum(counts), np.array(counts) @ np.array(vectors) / sum(counts), mean_traits)
