"""The result of in-place rendering, which can be pasted into an image or moved to a later frame."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from facenym.generators.compositing.blending import composite_over, warp_image
from facenym.geometry import compose_affine, get_pixel_box, transform_mesh, transform_points
from facenym.types import Array, Box, Image, Parsing

_MAX_CLAMP_PX = 2
"""How far the image border may hold back a moving patch's warp."""


@dataclass(frozen=True)
class SceneWarp:
    """A deformation of the scene around a face. Its region contains the patch's layer."""

    origin_xy: Array
    displacement: Array
    """(H, W, 2), as `warp_image` takes it."""
    underlay: Array | None = None
    """An (H, W, 4) layer that is composited before the warp."""


@dataclass(frozen=True)
class Patch:
    """The edit that replaces one face. It holds no pixel of the real face, so later frames can reuse it."""

    layer: Array
    """(H, W, 4) uint8 with premultiplied alpha. It lies wholly inside the image."""
    origin_xy: Array
    """The integer image coordinates of the layer's top left pixel."""
    mesh: Array
    """(470, 3): the virtual face's mesh, in image coordinates."""
    warp: SceneWarp | None = None

    def paste(self, image: Image) -> Box:
        """Apply the patch to `image` in place, and return the box outside which no pixel changed."""
        if warp := self.warp:
            scene = _get_view(image, warp.origin_xy, warp.displacement)
            scene[:] = warp_image(
                scene if warp.underlay is None else composite_over(warp.underlay, scene), warp.displacement
            )
        background = _get_view(image, self.origin_xy, self.layer)
        background[:] = composite_over(self.layer, background)
        (x, y), (width, height) = (pair.tolist() for pair in self._get_region())
        return x, y, x + width, y + height

    def apply_motion(self, motion: Array, image_shape: tuple[int, ...]) -> Patch | None:
        """Return the patch after the small (2, 3) affine `motion`, or None if it meets the border of `image_shape`."""
        region_xy, region_wh = self._get_region()
        size_wh, image_wh = np.array(self.layer.shape[1::-1]), np.array(image_shape[1::-1])
        center = self.origin_xy + size_wh / 2
        step = (transform_points(motion, center) - center).round().astype(int)
        new_region_xy, origin_xy = (region_xy + step).clip(0, image_wh - region_wh), self.origin_xy + step
        image_margins = np.concatenate([self.origin_xy, image_wh - size_wh - self.origin_xy])
        region_margins = np.concatenate([origin_xy - new_region_xy, new_region_xy + region_wh - origin_xy - size_wh])
        clamp_px = np.abs(new_region_xy - region_xy - step).max()
        if image_margins.min() < 1 or region_margins.min() < 0 or clamp_px > _MAX_CLAMP_PX:
            return None
        matrix = np.column_stack([motion[:, :2], transform_points(motion, self.origin_xy) - origin_xy])
        # With linear interpolation, sharpness would oscillate with the subpixel offset.
        layer = cv2.warpAffine(self.layer, matrix, size_wh.tolist(), flags=cv2.INTER_CUBIC)
        warp = replace(self.warp, origin_xy=new_region_xy) if self.warp else None
        return Patch(layer, origin_xy, transform_mesh(motion, self.mesh), warp)

    def _get_region(self) -> tuple[Array, Array]:
        origin_xy, pixels = (self.warp.origin_xy, self.warp.displacement) if self.warp else (self.origin_xy, self.layer)
        return origin_xy, np.array(pixels.shape[1::-1])


def _get_view(image: Image, origin_xy: Array, pixels: Array) -> Image:
    (x, y), (height, width) = origin_xy.tolist(), pixels.shape[:2]
    return image[y : y + height, x : x + width]


class SceneCrop:
    """The view of `image` within `margin_px` of the (N, 2+) `points`, with `source` and `parsing` in its frame."""

    def __init__(self, image: Image, source: Array, parsing: Parsing, points: Array, margin_px: float):
        x0, y0, x1, y1 = get_pixel_box(points[:, :2], image.shape, margin_px)
        self.slices, self.origin_xy, self.size_wh = np.s_[y0:y1, x0:x1], np.array([x0, y0]), (x1 - x0, y1 - y0)
        self.offset_xyz = -np.array([x0, y0, 0])
        self.scene, self.source = image[self.slices], source + self.offset_xyz
        self.parsing = replace(
            parsing, matrix=compose_affine(parsing.matrix, np.column_stack([np.eye(2), self.origin_xy]))
        )
