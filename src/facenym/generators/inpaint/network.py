"""Running the inpainting network."""

import cv2
import numpy as np

from facenym.generators.inpaint.conditioning import CROP_SIZE_PX, HOLE_PLANE_INDEX, build_conditioning
from facenym.generators.inpaint.scene import FaceScene
from facenym.geometry import crop_image
from facenym.models.download import fetch_model
from facenym.models.registry import MODELS
from facenym.models.runtime import THREAD_COUNT, create_onnx_session, planes_to_image
from facenym.types import Array, Image, LatentCode

_EXPOSURE_GRID_SIZE = 16
_BRIGHT_QUANTILE = 0.92
_MIN_BRIGHT_LEVEL = 150
"""In a darker crop, the network's color errors exceed the face's own contrast."""
_MIN_CHANNEL_FRACTION = 0.55
_MAX_EXPOSURE_GAIN = 8
_SEAM_SIZE_PX = 64
_SEAM_SIGMA_PX = 2
_MAX_SEAM_ERROR = 12
"""In 8-bit levels. A larger error is a misplaced edge, whose correction would glow."""
_SEAM_FADE_DENSITY = 0.04
"""The correction fades where the blurred edge of the hole is fainter than this."""


class InpainterNetwork:
    """The inpainting network `model_name`."""

    def __init__(self, model_name: str):
        self._session = create_onnx_session(fetch_model(MODELS[model_name]), THREAD_COUNT)

    def draw_face(self, image: Image, scene: FaceScene, latent: LatentCode, size_px: int) -> Image:
        """Return the square crop of `scene` in `image` with the face `latent`, at a `size_px` of 64, 128 or 256."""
        crop = crop_image(image, scene.get_matrix(CROP_SIZE_PX), CROP_SIZE_PX, cv2.BORDER_REPLICATE)
        gains = _compute_exposure_gains(crop)
        crop = cv2.transform(crop, np.diag(gains))
        planes, attributes = build_conditioning(crop, scene.layout, scene.alpha)
        inputs = {
            "planes": planes,
            "identity": latent.vector,
            "traits": latent.traits.to_row().astype(np.float32),
            "attributes": attributes,
        }
        inputs = {name: x[None] for name, x in inputs.items()} | {"size_px": np.array(size_px, np.float32)}
        (output,) = self._session.run(None, inputs)
        face = _remove_seam(planes_to_image(output[0]), crop, scene)
        # Outside the hole the output is undefined, and a later frame may sample there.
        context = cv2.resize(planes[:3].transpose(1, 2, 0), face.shape[:2], interpolation=cv2.INTER_NEAREST)
        hole = cv2.resize(planes[HOLE_PLANE_INDEX] | scene.layout.padding, face.shape[:2])
        return cv2.transform(cv2.copyTo(face, hole, context), np.diag(1 / gains))


def _compute_exposure_gains(crop: Image) -> Array:
    """Return the (3,) factors that give a dark or strongly tinted `crop` an exposure that the network knows."""
    cells = cv2.resize(crop, (_EXPOSURE_GRID_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    levels = np.quantile(cells.reshape(-1, 3), _BRIGHT_QUANTILE, 0).clip(1)
    exposure_gain = max(_MIN_BRIGHT_LEVEL / levels.max(), 1)
    return (exposure_gain * (_MIN_CHANNEL_FRACTION * levels.max() / levels).clip(1)).clip(1, _MAX_EXPOSURE_GAIN)


def _remove_seam(face: Image, crop: Image, scene: FaceScene) -> Image:
    """Return `face` with its color error against `crop` at the hole's edge, outside the real face, diffused inward."""
    edge = ((scene.alpha > 0) & (scene.alpha < 1) & ~scene.layout.interior).astype(np.float32)
    real, drawn, edge = (
        cv2.resize(x, (_SEAM_SIZE_PX, _SEAM_SIZE_PX), interpolation=cv2.INTER_AREA) for x in (crop, face, edge)
    )
    error = cv2.subtract(real, drawn, dtype=cv2.CV_32F).clip(-_MAX_SEAM_ERROR, _MAX_SEAM_ERROR)
    weighted = np.dstack([error * edge[..., None], edge])
    blurred = cv2.GaussianBlur(weighted, (0, 0), _SEAM_SIGMA_PX)
    correction = blurred[..., :3] / (blurred[..., 3:] + _SEAM_FADE_DENSITY)
    return cv2.add(face, cv2.resize(correction, face.shape[:2]), dtype=cv2.CV_8U)
