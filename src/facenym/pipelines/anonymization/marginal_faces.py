"""The faces that only the inpainting network can replace: small ones, and profiles."""

from facenym.analysis.cover_reasons import MIN_REPLACE_SCORE, CoverReason
from facenym.analysis.face import Face
from facenym.generators.head import HeadModel
from facenym.generators.mean_mesh import pose_mean_mesh
from facenym.generators.registry import PRIMARY_GENERATORS
from facenym.geometry import compute_iou, get_mesh_box
from facenym.types import Array

_MIN_SMALL_FACE_SCORE = 0.3
"""Small faces score lower. Below this one, a drawn face would often show a person where there was none."""
_MIN_MESH_IOU = 0.6
"""A fitted mesh that agrees less with the detector's box could leave a part of the face real."""
_MAX_SIZE_PX = 96
"""A larger face that has no mesh, is cut off or is in profile often looks wrong when drawn."""


def can_inpaint(face: Face, generator_name: str) -> bool:
    """Return whether a run with `generator_name` inpaints `face`, which would otherwise be covered in place."""
    reason, detection = face.in_place_cover_reason, face.detection
    min_score = _MIN_SMALL_FACE_SCORE if reason == CoverReason.TOO_SMALL else MIN_REPLACE_SCORE
    if generator_name not in PRIMARY_GENERATORS or detection.score <= min_score:
        return False
    has_usable_mesh = reason in (None, CoverReason.EXTREME_POSE)
    return detection.size <= _MAX_SIZE_PX or (has_usable_mesh and generator_name == "inpaint")


def estimate_mesh(face: Face, head: HeadModel) -> Array:
    """Return the (470, 3) mesh of the marginal `face`: the fitted one if it fills the box, and else that of `head`."""
    if face.surface is None or compute_iou(get_mesh_box(face.surface), face.detection.xyxy[None])[0] < _MIN_MESH_IOU:
        return pose_mean_mesh(head, face.detection)
    return face.mesh
