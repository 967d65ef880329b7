"""Finding the regions of a frame that show something not yet scanned, also while the camera moves."""

from dataclasses import dataclass

import cv2
import numpy as np

from facenym.geometry import get_pixel_box, halve_image
from facenym.tracking.flow import estimate_homography
from facenym.types import Array, Box, Detection, Image

_STRIDE_PX = 4
_CANVAS_MARGIN_FRACTION = 0.2
_CHANGE_LEVELS = 4
_BRIGHTNESS_TOLERANCE = 0.08
"""A pixel has changed if it differs by more than those levels plus this fraction of its value."""
_CONTRAST_TOLERANCE = 0.6
"""A pixel may also differ by this fraction of the contrast that both images have around it, as after a slight shift."""
_WINDOW = np.ones((3, 3), np.uint8)
_MIN_CHANGE_DENSITY = 255 * 2.5 / 9
"""Three pixels of a window must change. Fewer are noise or aliasing: the smallest face fills the window."""
_MIN_SEEN_ALPHA = 64
_MIN_SHIFT_PX = 1
_MAX_TRACKABLE_SHIFT_PX = 10
_MIN_FACE_SCORE = 0.4
"""A larger shift may break the track of a small face, so proposals above this score are then scanned again."""
_MAX_AREA_CHANGE = 0.2
"""A stronger zoom could enlarge a face that was too small to detect, so it counts as a change."""
_CHANGE_MARGIN_PX = 32
_EDGE_MARGIN_PX = 96
"""A face that enters by a pan must fit in the scanned strip, unless it is large enough for the coarse scan."""


@dataclass(frozen=True)
class SceneChanges:
    """How a frame differs from a `ScannedScene`. Its arrays are at the scene's reduced resolution."""

    pixels: Array
    """(H, W, 4): the frame, with opaque alpha."""
    to_canvas: Array
    """The (3, 3) homography from `pixels` to the scene's canvas."""
    mask: Array
    """(H, W): nonzero where the frame has changed or is new."""
    is_new: Array
    """(H, W): whether that part of the scene has come into view since it was scanned."""

    def find_regions(self, shape: tuple[int, ...]) -> list[Box]:
        """Return xyxy boxes around the changes, in a frame of `shape`."""
        mask, strips = self.mask.copy(), []
        for axis in 0, 1:  # one box around the new strips at two edges would span the frame
            is_strip = np.broadcast_to(self.is_new.mean(axis, keepdims=True) > 0.5, mask.shape)
            strips += _find_boxes(is_strip.astype(np.uint8), _EDGE_MARGIN_PX, shape) if is_strip.any() else []
            mask[is_strip] = 0
        return strips + _find_boxes(mask, _CHANGE_MARGIN_PX, shape)


class ScannedScene:
    """The visible scene as it was last scanned, reduced. It starts from the fully scanned `image`."""

    def __init__(self, image: Image):
        pixels = _reduce_image(image)
        margin_px = round(_CANVAS_MARGIN_FRACTION * max(pixels.shape))
        self._canvas = cv2.copyMakeBorder(pixels, *[margin_px] * 4, cv2.BORDER_CONSTANT)
        self._face_mask = np.zeros(self._canvas.shape[:2], np.uint8)
        self._to_canvas = np.array([[1.0, 0, margin_px], [0, 1, margin_px], [0, 0, 1]])

    def find_changes(self, image: Image) -> SceneChanges:
        """Compare `image` with the scene, after compensating for camera motion."""
        pixels = _reduce_image(image)
        expected = self._render_view(self._canvas, pixels)
        motion = estimate_homography(pixels[..., 1], expected[..., 1])
        corners = np.array([[[0, 0], [1, 0], [0, 1], [1, 1]]], float) * pixels.shape[1::-1]
        shift_px = _STRIDE_PX * np.abs(cv2.perspectiveTransform(corners, motion) - corners).max()
        if shift_px > _MIN_SHIFT_PX and abs(np.linalg.det(self._to_canvas @ motion) - 1) < _MAX_AREA_CHANGE:
            self._to_canvas = self._to_canvas @ motion
            expected = self._render_view(self._canvas, pixels)
            # The tracker drops a face that leaves the frame, so what comes back into view must be scanned again.
            is_visible = cv2.warpPerspective(pixels[..., 3], self._to_canvas, self._canvas.shape[1::-1])
            self._canvas = cv2.copyTo(self._canvas, is_visible)
        mask = _compute_change_mask(pixels, expected)
        mask[is_new := expected[..., 3] < _MIN_SEEN_ALPHA] = 255
        if shift_px > _MAX_TRACKABLE_SHIFT_PX:
            mask |= self._render_view(self._face_mask, pixels)
        return SceneChanges(pixels, self._to_canvas, mask, is_new)

    def add_changes(self, changes: SceneChanges) -> None:
        """Record that the regions of `changes` have been scanned."""
        size_wh = self._canvas.shape[1::-1]
        pixels = cv2.warpPerspective(changes.pixels, changes.to_canvas, size_wh, borderMode=cv2.BORDER_REPLICATE)
        mask = cv2.dilate(changes.mask, _WINDOW, iterations=_CHANGE_MARGIN_PX // 2 // _STRIDE_PX)
        cv2.copyTo(pixels, cv2.warpPerspective(mask, changes.to_canvas, size_wh), self._canvas)

    def add_proposals(self, proposals: list[Detection]) -> None:
        """Mark the likely small faces among the last frame's `proposals` as changed after each jolt of the camera."""
        for face in proposals:
            if face.score > _MIN_FACE_SCORE and face.size < _EDGE_MARGIN_PX:
                corners = cv2.perspectiveTransform(face.xyxy.reshape(1, 2, 2) / _STRIDE_PX, self._to_canvas)
                cv2.rectangle(self._face_mask, *corners[0].round().astype(int).tolist(), 255, cv2.FILLED)

    def _render_view(self, canvas: Array, pixels: Array) -> Array:
        """Return the part of `canvas` that the last frame showed, at the size of `pixels`."""
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpPerspective(canvas, self._to_canvas, pixels.shape[1::-1], flags=flags)


def _reduce_image(image: Image) -> Array:
    reduced = halve_image(halve_image(image)) if min(image.shape[:2]) >= _STRIDE_PX else image
    return cv2.cvtColor(cv2.GaussianBlur(reduced, (3, 3), 0), cv2.COLOR_RGB2RGBA)


def _compute_change_mask(pixels: Array, expected: Array) -> Array:
    """Return the mask of where the RGBA `pixels` differ from the opaque part of `expected`."""
    contrast = cv2.min(*(cv2.morphologyEx(x, cv2.MORPH_GRADIENT, _WINDOW) for x in (pixels, expected)))
    tolerance = cv2.addWeighted(
        contrast, _CONTRAST_TOLERANCE, cv2.min(pixels, expected), _BRIGHTNESS_TOLERANCE, _CHANGE_LEVELS
    )
    mask = ~cv2.inRange(cv2.subtract(cv2.absdiff(pixels, expected), tolerance), (0, 0, 0, 0), (0, 0, 0, 255))
    mask[expected[..., 3] < 255] = 0
    return mask & cv2.inRange(cv2.blur(mask, _WINDOW.shape), _MIN_CHANGE_DENSITY, 255)


def _find_boxes(mask: Array, margin_px: int, shape: tuple[int, ...]) -> list[Box]:
    """Return xyxy boxes in a frame of `shape` that reach `margin_px` beyond the regions of the reduced `mask`."""
    dilated = cv2.dilate(mask, np.ones((2 * margin_px // _STRIDE_PX + 1,) * 2, np.uint8))
    contours = cv2.findContours(dilated, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return [get_pixel_box((contour[:, 0] + 0.5) * _STRIDE_PX, shape, _STRIDE_PX) for contour in contours]
