"""The cache of drawn faces in a plan's data file. With it, each copy only pastes, signs and encodes."""

import io
from collections.abc import Callable
from contextlib import suppress

import cv2
import numpy as np

from facenym.errors import UsageError
from facenym.generators.compositing.patch import Patch, SceneWarp
from facenym.geometry import compose_affine, invert_affine
from facenym.pipelines.plans.store import PlanStore
from facenym.types import Array, TrackedFace
from facenym.vault.records import Release

_JPEG_PARAMETERS = cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
_DISPLACEMENT_SIZE_WH = 64, 64
PATCH_BATCH_SIZE = 64


class PatchCache:
    """The patches of `file_id`, by face, mesh and identity. Those of a video are lossy, apart from their alpha."""

    def __init__(self, store: PlanStore, file_id: int, is_video: bool):
        self._store, self._file_id, self._is_video = store, file_id, is_video
        self._pending: dict[str, bytes] = {}

    def get_patch(
        self,
        frame: int,
        face_id: int,
        face: TrackedFace,
        release: Release,
        image_shape: tuple[int, ...],
        render: Callable[[], Patch],
    ) -> Patch:
        """Return the stored patch of `face` in `frame`, or store the result of `render` and return it as stored."""
        assert face.motion is not None
        name = f"patch {self._file_id} {face_id} {face.mesh_version} {release.identity} {release.generator}"
        for key in (name, f"{name} {frame}"):  # the second is for a frame to which the first cannot be moved
            if (content := self._pending.get(key) or self._store.find_record(key)) is None:
                content = self._pending[key] = _encode_patch(render(), face.motion, self._is_video)
            patch, motion = _decode_patch(content)
            if np.array_equal(motion, face.motion):
                break
            if moved := patch.apply_motion(compose_affine(face.motion, invert_affine(motion)), image_shape):
                return moved
        return patch

    def flush(self, min_count: int = 1) -> None:
        """Write the pending patches, if there are `min_count` or more. Nothing else writes them."""
        if len(self._pending) >= min_count:
            pending, self._pending = self._pending, {}
            with suppress(UsageError):  # a read-only plan can still be rendered
                self._store.add_records(pending)


def _encode_patch(patch: Patch, motion: Array, is_lossy: bool) -> bytes:
    arrays = [motion, patch.origin_xy, patch.mesh.astype(np.float32), *_encode_layer(patch.layer, is_lossy)]
    if warp := patch.warp:
        displacement = cv2.resize(warp.displacement, _DISPLACEMENT_SIZE_WH).astype(np.float16)
        arrays += [warp.origin_xy, np.array(warp.displacement.shape[1::-1]), displacement]
        arrays += [] if warp.underlay is None else _encode_layer(warp.underlay, is_lossy)
    buffer = io.BytesIO()
    for array in arrays:
        np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _decode_patch(content: bytes) -> tuple[Patch, Array]:
    buffer, arrays, warp = io.BytesIO(content), [], None
    while buffer.tell() < len(content):
        arrays.append(np.load(buffer))
    motion, origin_xy, mesh, color, alpha, *warp_arrays = arrays
    if warp_arrays:
        warp_xy, size_wh, displacement, *underlay = warp_arrays
        displacement = cv2.resize(displacement.astype(np.float32), size_wh.tolist())
        warp = SceneWarp(warp_xy, displacement, _decode_layer(*underlay) if underlay else None)
    return Patch(_decode_layer(color, alpha), origin_xy, mesh.astype(float), warp), motion


def _encode_layer(layer: Array, is_lossy: bool) -> list[Array]:
    """The alpha is exact, since a lower one would let the real face show through."""
    bgr = cv2.cvtColor(layer, cv2.COLOR_RGBA2BGR)
    color = cv2.imencode(".jpg", bgr, _JPEG_PARAMETERS) if is_lossy else cv2.imencode(".png", bgr)
    return [color[1], cv2.imencode(".png", cv2.extractChannel(layer, 3))[1]]


def _decode_layer(color: Array, alpha: Array) -> Array:
    rgb, alpha = cv2.imdecode(color, cv2.IMREAD_COLOR_RGB), cv2.imdecode(alpha, cv2.IMREAD_GRAYSCALE)
    return cv2.merge([cv2.min(rgb, cv2.merge([alpha] * 3)), alpha])  # premultiplied color never exceeds alpha
