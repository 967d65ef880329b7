"""Tracing the faces in one image, in any orientation."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from facenym.analysis.face import Face, detect_faces, validate_image
from facenym.geometry import (
    compute_iou,
    compute_prominence,
    get_pixel_box,
    get_window_matrix,
    invert_affine,
    transform_points,
)
from facenym.pipelines.results import FaceResult
from facenym.pipelines.threads import limit_blas_threads
from facenym.pipelines.tracing.accumulator import SoftBitAccumulator, WatermarkMatch
from facenym.pipelines.tracing.matcher import ReleaseMatcher
from facenym.types import Array, Box, Image

MIN_SAME_FACE_IOU = 0.2
_MAX_PADDED_PIXEL_COUNT = 300_000
"""A face may fill a smaller image, and the detector finds it only with padding."""
_MIN_FAST_PIXEL_COUNT = 2_000_000
_MIN_MESH_DIFFERENCE_FRACTION = 0.015
"""A mesh is decoded only if it differs from the earlier ones by this fraction of its size."""
_PADDING_RGB = 128, 128, 128


@dataclass(frozen=True)
class DecodedFace:
    """A face at `box` in the image. `face` is in the view, rotated by `quarter_turns`, in which it was decoded."""

    box: Box
    face: Face
    soft_bits: SoftBitAccumulator
    match: WatermarkMatch | None
    quarter_turns: int = 0


@limit_blas_threads
def trace_image(matcher: ReleaseMatcher, image: Image) -> tuple[FaceResult, ...]:
    """Return the release of each face in the (H, W, 3) `image`, the main face first."""
    return tuple(create_trace_result(face.box, face.match) for face in find_watermarks(matcher, image))


def find_watermarks(matcher: ReleaseMatcher, image: Image) -> list[DecodedFace]:
    """Decode every face in `image`, the main face first. If none matches, rotate `image` until one does."""

    def decode_face(face: Face, box: Box) -> DecodedFace:
        soft_bits = SoftBitAccumulator() if face.surface is None else matcher.decode_face(face.image, face.surface)
        return DecodedFace(box, face, soft_bits, matcher.find_match(soft_bits))

    image, analyzer = validate_image(image), matcher.analyzer
    upright = [decode_face(face, face.box) for face in detect_faces(analyzer, image, include_occluded=True)]
    if any(decoded.match for decoded in upright):
        return upright
    meshes = [decoded.face.surface[:, :2] for decoded in upright if decoded.face.surface is not None]
    for quarter_turns in [0] * (image.size < 3 * _MAX_PADDED_PIXEL_COUNT) + [1, 3, 2]:
        matrix, view = rotate_image(image, quarter_turns)
        matched = []
        for face in detect_faces(analyzer, view, is_fast=view.size > 3 * _MIN_FAST_PIXEL_COUNT):
            if face.surface is None:
                continue
            mesh = transform_points(invert_affine(matrix), face.surface[:, :2])
            if all(np.abs(mesh - x).mean() > _MIN_MESH_DIFFERENCE_FRACTION * np.ptp(mesh, 0).max() for x in meshes):
                meshes.append(mesh)
                if (decoded := decode_face(face, get_pixel_box(mesh, image.shape))).match:
                    matched.append(replace(decoded, quarter_turns=quarter_turns))
        if matched:
            boxes = np.array([decoded.box for decoded in matched], float)
            others = [x for x in upright if compute_iou(np.array(x.box, float), boxes).max() < MIN_SAME_FACE_IOU]
            return sorted(matched + others, key=lambda x: -compute_prominence(np.array(x.box), image.shape))
    return upright


def rotate_image(image: Image, quarter_turns: int) -> tuple[Array, Image]:
    """Return the (2, 3) transform and the rotated `image`, which is padded if `quarter_turns` is 0."""
    size_wh = np.array(image.shape[1::-1])
    matrix = get_window_matrix((size_wh - 1) / 2, 1, quarter_turns * np.pi / 2, 1)
    view_wh = (np.abs(matrix[:, :2]) @ size_wh).round().astype(int) + (0 if quarter_turns else size_wh // 4 * 2)
    matrix[:, 2] += (view_wh - 1) / 2
    return matrix, cv2.warpAffine(image, matrix, view_wh.tolist(), flags=cv2.INTER_NEAREST, borderValue=_PADDING_RGB)


def create_trace_result(box: Box, match: WatermarkMatch | None) -> FaceResult:
    """Return the result for the face at `box`: `traced` to the release of `match`, or `unmarked`."""
    if match is None:
        return FaceResult(box, "unmarked")
    release, reason = match.release, "revoked since" if match.release.revoked else None
    return FaceResult(
        box, "traced", release.person, release.identity, release.id, release.recipient, match.p_value, reason
    )
