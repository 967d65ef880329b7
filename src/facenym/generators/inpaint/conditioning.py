"""The inpainter's input. Training and inference share this code, so the weights depend on every value in it."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from facenym import landmarks
from facenym.types import Array, Image

CROP_FACE_WIDTHS = 1.6
CROP_SIZE_PX = 256
INPUT_SIZE_PX = 128
FACE_WIDTH_PX = INPUT_SIZE_PX / CROP_FACE_WIDTHS
HOLE_PLANE_INDEX = 6
PADDING_PLANE_INDEX = 7
GLASSES_PLANE_INDEX = 8
OPENING_PLANE_INDICES = [9, 10, 13, 14]
"""The lines of the lids and the lips."""

_BROWS = [[70, 63, 105, 66, 107], [336, 296, 334, 293, 300]]
_NOSE_RIDGE = [168, 6, 197, 195, 5, 4, 1, 2]
_GLABELLA = [107, 336, 168]
_IRIS_DOTS = [[index, index] for index in landmarks.IRISES]
_CHANNEL_POLYLINES = [
    landmarks.UPPER_LIDS,
    landmarks.LOWER_LIDS,
    _IRIS_DOTS,
    [*_BROWS, _NOSE_RIDGE],
    [landmarks.UPPER_LIP],
    [landmarks.LOWER_LIP],
    [[*landmarks.OVAL, landmarks.OVAL[0]]],
]
GUIDE_INDICES = sorted({i for lines in _CHANNEL_POLYLINES for line in lines for i in line} | {*landmarks.MOUTH_CORNERS})
"""The mesh points that the conditioning reads."""

_FEATHER_PX = 0.035 * FACE_WIDTH_PX
_SKIN_INSET_PX = 0.05 * FACE_WIDTH_PX
_OCCLUDER_REACH_PX = 0.25 * FACE_WIDTH_PX
"""Up to this distance from its part inside the face, an occluder is kept outside the face too."""
_SUBPIXEL_BITS = 4
_SHADING_SIZE_PX = 32
_X, _Y = np.meshgrid(*[np.linspace(-1, 1, _SHADING_SIZE_PX, dtype=np.float32)] * 2)
_SHADING_BASIS = np.stack([np.ones_like(_X), _X, _Y, _X * _X, _X * _Y, _Y * _Y]).reshape(6, -1)
_SHADING_RIDGE = np.diag([1e-6, 1e-4, 1e-4, 1e-3, 1e-3, 1e-3])
_SHARPNESS_MEAN = np.array([-0.85, -0.65, 1.25])
_SHARPNESS_GAIN = np.array([4, 5, 2])
_EXPRESSION_GAIN = np.array([2, 10, 2, 2])
_ANGLE_SCALE_DEGREES = np.array([20, 15])
_MAX_ATTRIBUTE = 4
_DETAIL_OFFSET = 0.06
_CREASE_GAIN = 10
_MEAN_FROWN = 0.7
_IRIS_DIAMETER_PX = 7
_LINE_WIDTH_PX = 2
"""Both at twice the guide's resolution."""
_DARK_OFFSET = 8
"""Added to 8-bit levels before a ratio is taken, so that noise in dark regions does not dominate it."""
_MOUTH_PRIOR_AREA_PX = 30
"""The color of a mouth opening with less area than this counts less than half."""


@dataclass(frozen=True)
class CropLayout:
    """The geometry of a level crop of `CROP_FACE_WIDTHS`. Masks are uint8, 0 or 255, of `INPUT_SIZE_PX`."""

    mesh: Array
    """(470, 2): the real face, in pixels of the masks. Only the rows `GUIDE_INDICES` are read."""
    guide_mesh: Array
    """Likewise, the face to draw."""
    angles: Array
    """Yaw and pitch in degrees."""
    padding: Array
    """Where the crop lies outside the source image."""
    non_face: Array
    """Where the parser is sure that there is no face: occluders and background."""
    glasses: Array

    @cached_property
    def interior(self) -> Array:
        """A boolean mask of the real face, without a band along its outline."""
        return _compute_distance(~_fill_hull(self.mesh[GUIDE_INDICES])) > _SKIN_INSET_PX


def get_crop_matrix(mesh: Array, face_width_px: float, roll: float, size_px: int, face_widths: float) -> Array:
    """Return the (2, 3) transform from the image to a level crop of `size_px`, centered on the box of `mesh`."""
    rotation = np.array([[np.cos(roll), np.sin(roll)], [-np.sin(roll), np.cos(roll)]])
    level, scale = mesh[:, :2] @ rotation.T, size_px / (face_widths * face_width_px)
    return np.column_stack([scale * rotation, (size_px - 1) / 2 - scale * (level.min(0) + level.max(0)) / 2])


def compute_alpha(layout: CropLayout, skin_points: Array, margin: float) -> Array:
    """Return the (128, 128) float32 opacity of the network's output. Occluders stay transparent.

    It reaches `margin` face widths beyond both meshes of `layout` and the (N, 2) `skin_points`.
    """
    hull = _fill_hull(np.vstack([layout.mesh[GUIDE_INDICES], layout.guide_mesh[GUIDE_INDICES], skin_points]))
    alpha = ((margin * FACE_WIDTH_PX - _compute_distance(hull)) / _FEATHER_PX).clip(0, 1)
    occluders = layout.non_face * (_compute_distance(layout.non_face * layout.interior) < _OCCLUDER_REACH_PX)
    return alpha * (1 - cv2.blur(occluders, (3, 3)) / np.float32(255)) * (layout.padding == 0)


def build_conditioning(crop: Image, layout: CropLayout, alpha: Array) -> tuple[Array, Array]:
    """Return all that the network is told about the 256 px `crop`. It has no pixel from where `alpha` is above 0.

    The (16, 128, 128) uint8 planes are context RGB, shading RGB, hole, padding, glasses and the guide. The (9,)
    attributes, near unit variance, are yaw, pitch, four measures of expression and three of sharpness.
    """
    image = cv2.resize(crop, (INPUT_SIZE_PX,) * 2, interpolation=cv2.INTER_AREA)
    hole = cv2.dilate((alpha > 0) * np.uint8(255), np.ones((3, 3), np.uint8))
    skin = ~(layout.non_face | layout.glasses | layout.padding) * layout.interior
    context, shading = (
        np.where(mask, np.uint8(128), x.transpose(2, 0, 1))
        for mask, x in [(hole | layout.padding, image), (~hole, _fit_shading(image, skin))]
    )
    planes = np.concatenate([context, shading, [hole, layout.padding, layout.glasses], _draw_guide(layout.guide_mesh)])
    measures = _measure_expression(layout, image, skin), _measure_sharpness(crop, skin)
    attributes = np.concatenate([layout.angles / _ANGLE_SCALE_DEGREES, *measures])
    return planes, attributes.clip(-_MAX_ATTRIBUTE, _MAX_ATTRIBUTE).astype(np.float32)


def draw_mouth_mask(mesh: Array) -> Array:
    """Return the (128, 128) uint8 mask of the opening between the lips of the (470, 2) `mesh`."""
    return _fill_hull(mesh[landmarks.UPPER_LIP + landmarks.LOWER_LIP])


def _draw_guide(mesh: Array) -> Array:
    """Return (7, 128, 128) uint8 anti-aliased lines: lids, irises, brows and nose, lips and outline of `mesh`."""
    guide = np.zeros((len(_CHANNEL_POLYLINES), INPUT_SIZE_PX, INPUT_SIZE_PX), np.uint8)
    canvas, points = np.empty((2 * INPUT_SIZE_PX,) * 2, np.uint8), _to_fixed_point(2 * mesh + 0.5)
    for plane, lines in zip(guide, _CHANNEL_POLYLINES, strict=True):
        canvas[:] = 0
        thickness = _IRIS_DIAMETER_PX if lines is _IRIS_DOTS else _LINE_WIDTH_PX
        cv2.polylines(canvas, [points[line] for line in lines], False, 255, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
        cv2.resize(canvas, plane.shape, plane, interpolation=cv2.INTER_AREA)
    return guide


def _to_fixed_point(points: Array) -> Array:
    return (points * 2**_SUBPIXEL_BITS).round().astype(np.int32)


def _fill_hull(points: Array) -> Array:
    mask = np.zeros((INPUT_SIZE_PX, INPUT_SIZE_PX), np.uint8)
    return cv2.fillConvexPoly(mask, cv2.convexHull(_to_fixed_point(points)), 255, shift=_SUBPIXEL_BITS)


def _compute_distance(mask: Array) -> Array:
    """Return each pixel's distance to the nearest one that is 255 in `mask`."""
    return cv2.distanceTransform(~mask, cv2.DIST_L2, 5)


def _fit_shading(image: Image, skin: Array) -> Image:
    """Return the quadratic in x and y that best fits each channel of `image` where `skin` is set."""
    colors, weights = (cv2.resize(x, (_SHADING_SIZE_PX,) * 2, interpolation=cv2.INTER_AREA) for x in (image, skin))
    weighted = _SHADING_BASIS * weights.ravel() / (weights.sum() + 1)
    factors = np.linalg.solve(weighted @ _SHADING_BASIS.T + _SHADING_RIDGE, weighted @ colors.reshape(-1, 3))
    fitted = (_SHADING_BASIS.T @ factors).clip(0, 255).round().astype(np.uint8)
    return cv2.resize(fitted.reshape(colors.shape), skin.shape)


def _measure_sharpness(image: Image, skin: Array) -> Array:
    """Return two log ratios of detail between neighboring octaves, and the log of the coarsest octave's detail."""
    level, energies = image[..., 1].astype(np.float32), []
    for _ in range(3):
        detail = cv2.absdiff(level, cv2.GaussianBlur(level, (3, 3), 0))
        energies.append(np.log(cv2.mean(detail, cv2.resize(skin, level.shape))[0] + _DETAIL_OFFSET))
        level = cv2.resize(level, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return (np.append(-np.diff(energies), energies[-1]) - _SHARPNESS_MEAN) * _SHARPNESS_GAIN


def _measure_expression(layout: CropLayout, image: Image, skin: Array) -> Array:
    """Return what lines cannot carry, relative to the skin: teeth, tongue, dark lenses and frown lines."""

    def get_log_color(mask: Array) -> Array:
        return np.log(np.array(cv2.mean(image, mask)[:3]) + _DARK_OFFSET)

    skin_color, mouth = get_log_color(skin), draw_mouth_mask(layout.mesh)
    area = cv2.contourArea(layout.mesh[landmarks.UPPER_LIP + landmarks.LOWER_LIP[::-1]].astype(np.float32))
    red, green, _ = (get_log_color(mouth) - skin_color) * area / (area + _MOUTH_PRIOR_AREA_PX)
    lenses = (get_log_color(layout.glasses) - skin_color)[1] * layout.glasses.any()
    creases = np.abs(cv2.Sobel(image[..., 1], cv2.CV_32F, 2, 0, scale=1 / np.exp(skin_color[1])))
    frown = np.log1p(_CREASE_GAIN * cv2.mean(creases, _fill_hull(layout.mesh[_GLABELLA]) & skin)[0]) - _MEAN_FROWN
    return np.array([green, red - green, lenses, frown]) * _EXPRESSION_GAIN
