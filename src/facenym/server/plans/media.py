"""The frames and thumbnails of one open plan, and the thread that builds its proxies."""

import hashlib
import threading
from collections.abc import Generator
from contextlib import suppress
from functools import lru_cache

import cv2
import numpy as np

from facenym.api import Facenym
from facenym.errors import FacenymError
from facenym.geometry import crop_image, get_window_matrix
from facenym.media.image_encoding import encode_preview
from facenym.pipelines.plans.document import PlanFile
from facenym.pipelines.plans.segments import get_frame_offset
from facenym.pipelines.plans.stored_plan import StoredPlan
from facenym.server.plans.cache import EncryptedCache
from facenym.server.plans.frames import ImageFrames, VideoFrames
from facenym.types import Image

_OPEN_FILE_COUNT = 3
"""Each holds a decoder, or the pixels of a photo."""
_THUMBNAIL_SIZE_PX = 128
_THUMBNAIL_CROP_SCALE = 1.5
_MIN_CROP_SIZE_PX = 24
_MIN_PROXY_CROP_SIZE_PX = 64
"""A smaller crop of a proxy is too blurred to tell people apart."""
_CACHE_NAME_LENGTH = 16


def render_preview(plan: StoredPlan, file: PlanFile, frame: int, image: Image, nym: Facenym) -> Image:
    """Return the result `image` of `PlanMedia.read_frame` as `plan` renders it, at full size."""
    record = plan.get_record(file.id)
    (left, top, *_), (width, height) = get_frame_offset(file, record, frame), record.timeline[frame][2]
    canvas, area = cv2.resize(image, file.size_wh), np.s_[top : top + height, left : left + width]
    canvas[area] = nym.preview_frame(plan, file.id, frame, np.ascontiguousarray(canvas[area]))
    return canvas


class PlanMedia:
    """Reads the files of `plan`, and keeps proxies and thumbnails in `cache`. Any thread may call it."""

    def __init__(self, plan: StoredPlan, cache: EncryptedCache):
        self._plan, self._cache, self._lock, self._seek_lock = plan, cache, threading.Lock(), threading.Lock()
        self._open_frames = lru_cache(_OPEN_FILE_COUNT)(self._open_frames_uncached)
        self._viewed_file: PlanFile | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._build_proxies, name="facenym-proxies", daemon=True)
        self._proxy_progress = {file: 0.0 for file in plan.document.files if file.is_video}

    @property
    def proxy_progress(self) -> float:
        """The fraction of all video frames that have a proxy."""
        frame_counts = [file.frame_count for file in self._proxy_progress]
        return float(np.average([*self._proxy_progress.values()], weights=frame_counts)) if frame_counts else 1

    def get_file(self, file_id: int, frame: int) -> PlanFile:
        """Return the file `file_id`. Raise UsageError unless it has `frame`."""
        (file := self._plan.document.get_file(file_id)).check_frame(frame)
        return file

    def read_frame(self, file: PlanFile, frame: int, allows_proxy: bool) -> Image:
        """Return `frame` of `file` as RGB. With `allows_proxy` it may be reduced. The first call starts the proxies."""
        frames = self._get_frames(file)
        image = frames.read_proxy_frame(frame) if allows_proxy else None
        image = frames.read_frame(frame) if image is None else image
        with self._lock:
            self._viewed_file = file
            if not (self._thread.ident or self._is_closed):
                self._thread.start()
        return image

    def get_thumbnail(self, file: PlanFile, frame: int, box: tuple[float, ...]) -> bytes:
        """Return a square JPEG of the xyxy `box` in `frame` of `file`."""
        name = f"thumbnail-{self._compute_cache_name(file, frame, box)}"
        if content := self._cache.read_value(name):
            return content
        frames, corners = self._get_frames(file), np.reshape(box, (2, 2))
        size_px = max(_THUMBNAIL_CROP_SCALE * np.ptp(corners, axis=0).max(), _MIN_CROP_SIZE_PX)
        image = frames.read_proxy_frame(frame)
        if image is None or size_px * image.shape[1] / file.size_wh[0] < _MIN_PROXY_CROP_SIZE_PX:
            image = frames.read_frame(frame, is_urgent=False)
        scale = image.shape[1] / file.size_wh[0]
        matrix = get_window_matrix(scale * corners.mean(0), scale * size_px, 0, _THUMBNAIL_SIZE_PX)
        content = encode_preview(crop_image(image, matrix, _THUMBNAIL_SIZE_PX, cv2.BORDER_CONSTANT))
        self._cache.write_value(name, content)
        return content

    def close(self) -> None:
        """Stop building proxies, and close the files."""
        with self._lock:
            self._is_closed = True
        if self._thread.ident:
            self._thread.join()
        self._open_frames.cache_clear()

    def _get_frames(self, file: PlanFile) -> ImageFrames | VideoFrames:
        with self._lock:  # lru_cache lets two threads compute one value
            return self._open_frames(file)

    def _open_frames_uncached(self, file: PlanFile) -> ImageFrames | VideoFrames:
        return self._open_video(file) if file.is_video else ImageFrames(self._plan.get_source(file.id), file.size_wh)

    def _open_video(self, file: PlanFile) -> VideoFrames:
        times, prefix = self._plan.get_frame_times(file.id), f"proxy-{self._compute_cache_name(file)}"
        return VideoFrames(self._plan.get_source(file.id), times, file.size_wh, self._cache, prefix, self._seek_lock)

    def _compute_cache_name(self, file: PlanFile, *values: object) -> str:
        status = self._plan.get_source(file.id).stat()
        text = repr((file.id, status.st_size, status.st_mtime_ns, *values))
        return hashlib.sha256(text.encode()).hexdigest()[:_CACHE_NAME_LENGTH]

    def _build_proxies(self) -> None:
        """Build the proxy of the viewed file first. A file that fails reports its error when a frame is read."""
        pending, file = [*self._proxy_progress], None
        steps: Generator[float] | None = None
        while pending and not self._is_closed:
            if file != (file := self._viewed_file if self._viewed_file in pending else pending[0]):
                steps = None
            progress = None
            with suppress(FacenymError, OSError):
                steps = steps or self._open_video(file).build_proxy()
                progress = next(steps, None)
            self._proxy_progress[file] = 1 if progress is None else progress
            if progress is None:
                pending.remove(file)
