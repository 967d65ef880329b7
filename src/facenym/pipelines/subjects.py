"""Loading the one face that a photo shows."""

from pathlib import Path

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face, detect_faces, get_main_face
from facenym.errors import InputError
from facenym.media.images import read_image

_MAX_BYSTANDER_PROMINENCE = 0.75
"""As a fraction of the main face's prominence."""


def load_subject(analyzer: FaceAnalyzer, photo: str | Path) -> Face:
    """Return the main face of `photo`. Raise InputError unless there is exactly one, and it can be replaced."""
    try:
        faces = detect_faces(analyzer, read_image(Path(photo)).pixels)
        if len(faces) > 1 and faces[1].prominence > _MAX_BYSTANDER_PROMINENCE * faces[0].prominence:
            raise InputError("there is more than one main face; crop the photo to the person")
        return get_main_face(faces)
    except InputError as error:
        raise type(error)(f"{photo}: {error}") from error
