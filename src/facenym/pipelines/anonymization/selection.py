"""Deciding which faces stay real under the options `keep` and `only`."""

from collections.abc import Collection, Sequence
from pathlib import Path

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face
from facenym.errors import InputError, UsageError
from facenym.media.formats import MEDIA_SUFFIXES
from facenym.pipelines.enrollment.references import Reference, find_certain_matches, find_possible_matches
from facenym.pipelines.options import EnrolledName, IdentitySettings, normalize_text
from facenym.pipelines.subjects import load_subject
from facenym.types import Array
from facenym.vault.store import Vault


class FaceSelector:
    """Holds the people of `options.keep` and `options.only`. An unknown name or unusable photo raises at once."""

    def __init__(self, analyzer: FaceAnalyzer, vault: Vault, options: IdentitySettings):
        self._analyzer, self._vault = analyzer, vault
        self._kept = [self._load_reference(value, "--keep") for value in options.keep]
        self._protected = [self._load_reference(value, "--only")[0] for value in options.only]

    def find_kept_faces(
        self, faces: Sequence[Face], co_occurrence: Array | None, excluded: Collection[Face | None]
    ) -> set[Face]:
        """Return those of `faces` that stay real. `co_occurrence` is as in `find_certain_matches`.

        A face that may show a person in `only` never does. The `excluded` faces stay real only through `keep`.
        """
        usable = [face for face in faces if not face.cover_reason]
        kept_faces = {face for face in usable if face not in excluded} if self._protected else set()
        for reference, person_id in self._kept:
            if person_id is None or self._vault.find_person_by_id(person_id):  # forgetting withdraws the consent
                kept_faces |= {*find_certain_matches(faces, reference, co_occurrence)}.intersection(usable)
        for reference in self._protected:
            kept_faces -= {*find_possible_matches(usable, reference)}
            if co_occurrence is None:
                continue
            # Another shot of the person may resemble their views in this video more than it does their photo.
            for face in find_certain_matches(faces, reference, co_occurrence):
                others = [
                    x for x, is_rival in zip(faces, co_occurrence[faces.index(face)], strict=True) if not is_rival
                ]
                kept_faces -= {*find_possible_matches(others, Reference.from_face(face))}
        return kept_faces

    def _load_reference(self, value: str | Path, option: str) -> tuple[Reference, str | None]:
        """Return the reference for the photo or enrolled name `value`, and the id of the enrolled person."""
        if not isinstance(value, EnrolledName) and _is_photo_path(value):
            if (face := load_subject(self._analyzer, value)).is_blurred and option == "--only":
                raise InputError(f"{value}: the face is too blurred for --only to find the person; use a sharper photo")
            return Reference.from_face(face), None
        if not (person := self._vault.find_person(normalize_text(str(value), "name"))):
            raise UsageError(f"{option} {value!r} is neither a photo nor an enrolled name; see `facenym people`")
        if not person.template:
            raise UsageError(f"{option} {value!r}: the vault has no photo of this person; enroll them first")
        return Reference.from_template(person.template), person.id


def _is_photo_path(value: str | Path) -> bool:
    return not isinstance(value, str) or Path(value).is_file() or Path(value).suffix.lower() in MEDIA_SUFFIXES
