"""Finding given people among the faces of a photo or a video."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from facenym.analysis.face import Face
from facenym.identity.comparator import get_comparator
from facenym.identity.matching import STRICT_POLICY, assign_matches, rules_out_match
from facenym.types import Array
from facenym.vault.records import Template


@dataclass(frozen=True, eq=False)
class Reference:
    """A person to find: their (D,) `embedding` by the model `recognizer`."""

    recognizer: str
    embedding: Array

    @staticmethod
    def from_face(face: Face) -> Reference:
        """Return the reference of the person in `face`."""
        recognizer = face.analyzer.recognizer_name
        return Reference(recognizer, face.get_flip_averaged_embedding(recognizer))

    @staticmethod
    def from_template(template: Template) -> Reference:
        """Return the reference of an enrolled person."""
        return Reference(template.recognizer, template.mean)


def score_faces(faces: Sequence[Face], reference: Reference) -> Array:
    """Return the (N,) calibrated scores of `faces` against `reference`."""
    if not faces:
        return np.zeros(0)
    embeddings = np.array([face.get_embedding(reference.recognizer) for face in faces])
    return get_comparator(reference.recognizer).score_pairs(embeddings, reference.embedding[None])[:, 0]


def find_certain_matches(faces: Sequence[Face], reference: Reference, co_occurrence: Array | None = None) -> list[Face]:
    """Return those of `faces` that certainly show `reference`, and so may stay real.

    Of the faces that are True in the (N, N) `co_occurrence`, by default all, at most one is returned.
    """
    scores = score_faces(faces, reference)[:, None]
    return [faces[row] for row in assign_matches(scores, STRICT_POLICY.get_min_score(len(faces)), co_occurrence)]


def find_possible_matches(faces: Sequence[Face], reference: Reference) -> list[Face]:
    """Return those of `faces` that may show `reference`, and so must not stay real if that person is to be hidden."""
    if not faces:
        return []
    embeddings = np.array([face.get_embedding(reference.recognizer) for face in faces])
    is_ruled_out = rules_out_match(get_comparator(reference.recognizer), embeddings, reference.embedding)
    return [face for face, is_other in zip(faces, is_ruled_out, strict=True) if not is_other or face.is_blurred]
