"""The accumulated state of one tracked face."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np

from facenym import landmarks
from facenym.geometry import crop_image, get_window_matrix, transform_mesh
from facenym.types import Array, Image, Traits

_CROP_SIZE_PX = 192
_CROP_FACE_WIDTHS = 2
_FULL_QUALITY_WIDTH_PX = 90
_POSE_QUALITY_EXPONENT = 3
_MIN_QUALITY_GAIN = 1.1
_SAMPLED_VIEW_COUNT = 2
_MIN_SAMPLED_QUALITY_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class _View:
    """A compressed crop of one frame, and the (468, 3) mesh in it."""

    quality: float
    jpeg: Array
    surface: Array


@dataclass(eq=False)
class Track:
    """One face over the consecutive frames in which it is tracked."""

    id: int
    predecessor_id: int | None = None
    """The track at this position in this shot, before the recognizer rejected the match."""
    start: float = np.inf
    end: float = -np.inf
    """The seconds between which the face was replaceable."""
    max_width_px: float = 0
    prominence: float = 0
    """Summed over those frames."""
    total_quality: float = 0
    """The sum of the qualities of the views that were embedded."""
    concurrent_ids: set[int] = field(default_factory=set)
    """The tracks that were replaceable in the same frame as this one, and so belong to other faces."""
    _embedding_sum: Array = field(default_factory=lambda: np.zeros(1, np.float32))
    _traits_sum: Array = field(default_factory=lambda: np.zeros(1))
    _view_count: int = 0
    _best_view: _View | None = None
    _sampled_views: tuple[_View, ...] = ()
    """The latest of the views whose number is a power of two, so that they spread over a track of any length."""

    @property
    def mean_features(self) -> tuple[Array, Traits]:
        """The quality-weighted mean unit embedding and traits."""
        return self._embedding_sum / np.linalg.norm(self._embedding_sum), Traits.from_row(
            self._traits_sum / self.total_quality
        )

    def iter_views(self) -> Iterator[tuple[Image, Array]]:
        """Yield the best crop with the (468, 3) mesh in it, and then up to two more of comparable quality."""
        assert self._best_view
        for view in dict.fromkeys([self._best_view, *self._sampled_views]):
            if view.quality >= _MIN_SAMPLED_QUALITY_FRACTION * self._best_view.quality:
                yield cv2.imdecode(view.jpeg, cv2.IMREAD_COLOR), view.surface.astype(float)

    def add_view(self, image: Image, surface: Array, embedding: Array, traits: Traits, weight: float) -> None:
        """Accumulate `embedding` and `traits` by `weight` times the quality of the (468, 3) `surface` in `image`."""
        width = landmarks.get_face_width(surface)
        frontality = np.cos(np.radians(landmarks.get_yaw_pitch(surface))).prod()
        quality = float(min(width / _FULL_QUALITY_WIDTH_PX, 1) * frontality**_POSE_QUALITY_EXPONENT)
        self._embedding_sum = self._embedding_sum + weight * quality * embedding
        self._traits_sum = self._traits_sum + weight * quality * traits.to_row()
        self.total_quality += weight * quality
        self._view_count += 1
        is_best = self._best_view is None or quality > _MIN_QUALITY_GAIN * self._best_view.quality
        if (is_sampled := self._view_count.bit_count() == 1) or is_best:
            matrix = get_window_matrix(surface[:, :2].mean(0), _CROP_FACE_WIDTHS * width, 0, _CROP_SIZE_PX)
            jpeg = cv2.imencode(".jpg", crop_image(image, matrix, _CROP_SIZE_PX, cv2.BORDER_REPLICATE))[1]
            view = _View(quality, jpeg, transform_mesh(matrix, surface).astype(np.float16))
            if is_best:
                self._best_view = view
            if is_sampled:
                self._sampled_views = (*self._sampled_views, view)[-_SAMPLED_VIEW_COUNT:]
