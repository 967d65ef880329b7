"""Random access to the frames of a plan's files, and the proxies that make it quick."""

import math
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from facenym.errors import InputError
from facenym.media.frames import Frame
from facenym.media.images import read_pages
from facenym.media.video import Clip
from facenym.server.plans.cache import EncryptedCache
from facenym.types import Array, Image

PROXY_SIZE_PX = 960
_PROXY_CHUNK_FRAME_COUNT = 12
"""Each chunk is one group of pictures, so a seek decodes at most this many small frames."""
_PROXY_ENCODER_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "25", "threads": "1"}
_PROXY_TIME_BASE = Fraction(1, 25)
"""The encoder needs one. Frames are found by index, whatever their times."""
_DECODED_CHUNK_COUNT = 3
_RECENT_PIXELS = 25_000_000
_MAX_SKIPPED_FRAME_COUNT = 24
"""Up to this distance, decoding forward costs less than a seek."""
_TIME_TOLERANCE_S = 1e-3


def limit_size(image: Image, max_size_px: int) -> Image:
    """Return `image`, reduced if its longer side exceeds `max_size_px`."""
    scale = max_size_px / max(image.shape[:2])
    size_wh = max(round(image.shape[1] * scale), 1), max(round(image.shape[0] * scale), 1)
    return cv2.resize(image, size_wh, interpolation=cv2.INTER_AREA) if scale < 1 else image


class ImageFrames:
    """The pages of the image file `path`, at the top left of a canvas of `size_wh` pixels."""

    def __init__(self, path: Path, size_wh: tuple[int, int]):
        self._pages, self._size_wh = [page.pixels for page in read_pages(path)], size_wh

    def read_frame(self, index: int, is_urgent: bool = True) -> Image:
        """Return the page `index` as (H, W, 3) RGB."""
        (width, height), page = self._size_wh, self._pages[index]
        if page.shape[0] > height or page.shape[1] > width:
            raise InputError("the image has changed since it was analyzed")
        return np.pad(page, [(0, height - page.shape[0]), (0, width - page.shape[1]), (0, 0)])

    def read_proxy_frame(self, index: int) -> None:
        """Return None, since an image has no proxy."""


class VideoFrames:
    """The frames of the video `path` at `times` seconds, on a canvas of `size_wh` pixels. Any thread may read them.

    The proxy is a small copy in `cache`, under names that begin with `cache_prefix`. `seek_lock` is held while a user
    waits for a frame, and pauses all other decoding.
    """

    def __init__(
        self,
        path: Path,
        times: Array,
        size_wh: tuple[int, int],
        cache: EncryptedCache,
        cache_prefix: str,
        seek_lock: threading.Lock,
    ):
        self._path, self._times, self._size_wh = path, times, size_wh
        self._cache, self._cache_prefix, self._seek_lock = cache, cache_prefix, seek_lock
        self._reformatter = VideoReformatter()
        self._decoder: Generator[Frame] | None = None
        self._recent_frames: deque[tuple[int, Frame]] = deque(maxlen=max(_RECENT_PIXELS // math.prod(size_wh), 1))
        self._decode_chunk = lru_cache(_DECODED_CHUNK_COUNT)(self._decode_chunk_uncached)

    def read_frame(self, index: int, is_urgent: bool = True) -> Image:
        """Return the frame `index` at full size, as (H, W, 3) RGB. Unless `is_urgent`, it has a decoder of its own."""
        if not is_urgent:
            self._wait_for_seek()
            with closing(self._iter_frames(index)) as frames:
                return next(frames).to_rgb()
        with self._seek_lock:
            recent, decoder, self._decoder = self._recent_frames, self._decoder, None  # one that raises is dropped
            if not (decoder and recent[0][0] <= index <= recent[-1][0] + _MAX_SKIPPED_FRAME_COUNT):
                # A step backward is usually followed by more, which the recent frames then serve.
                is_backward_step = bool(recent) and index == recent[0][0] - 1
                first_index = max(index - (recent.maxlen or 1) + 1, 0) if is_backward_step else index
                recent.clear()
                recent.append((first_index, next(decoder := self._iter_frames(first_index))))
            while recent[-1][0] < index:
                recent.append((recent[-1][0] + 1, next(decoder)))
            self._decoder = decoder
            return recent[index - recent[0][0]][1].to_rgb()

    def read_proxy_frame(self, index: int) -> Image | None:
        """Return the frame `index` from the proxy, or None if that part of it is not built."""
        chunk_index, offset = divmod(index, _PROXY_CHUNK_FRAME_COUNT)
        try:
            av_frame = self._decode_chunk(chunk_index)[offset]
        except KeyError:
            return None
        return np.ascontiguousarray(av_frame.to_ndarray(format="rgb24", threads=1), np.uint8)

    def build_proxy(self) -> Generator[float]:
        """Encode the missing chunks of the proxy, and after each yield the fraction that is done."""
        first_indices, frames = range(0, len(self._times), _PROXY_CHUNK_FRAME_COUNT), None
        for chunk_index, first_index in enumerate(first_indices):
            if (name := self._get_chunk_name(chunk_index)) in self._cache:
                frames = None
                continue
            frames = frames or self._iter_frames(first_index)
            frame_count = min(_PROXY_CHUNK_FRAME_COUNT, len(self._times) - first_index)
            self._cache.write_value(name, self._encode_chunk(frames, frame_count))
            yield (chunk_index + 1) / len(first_indices)

    def _wait_for_seek(self) -> None:
        with self._seek_lock:
            pass

    def _iter_frames(self, first_index: int) -> Generator[Frame]:
        start = max(float(self._times[first_index]) - _TIME_TOLERANCE_S, 0)
        with closing(Clip.open(self._path, start).iter_frames()) as frames:
            for frame in frames:
                if frame.time + frame.duration > self._times[first_index] + _TIME_TOLERANCE_S / 2:
                    yield frame.pad_to_canvas(self._size_wh)
        raise InputError("the video has fewer frames than when it was analyzed")

    def _encode_chunk(self, frames: Iterator[Frame], frame_count: int) -> bytes:
        encoder = av.CodecContext.create("libx264", "w")
        scale = min(PROXY_SIZE_PX / max(self._size_wh), 1)
        width, height = (2 * max(round(size_px * scale / 2), 1) for size_px in self._size_wh)
        encoder.width, encoder.height, encoder.pix_fmt = width, height, "yuv420p"
        encoder.time_base = _PROXY_TIME_BASE
        encoder.options.update(_PROXY_ENCODER_OPTIONS)
        packets = []
        for _ in range(frame_count):
            self._wait_for_seek()
            frame = next(frames)
            reduced = self._reformatter.reformat(frame.av_frame, width, height, interpolation="AREA", threads=1)
            if frame.color_space.tone_tables or reduced.format.name != encoder.pix_fmt:
                frame = Frame.from_rgb(replace(frame, av_frame=reduced, gif_rgb=None).to_rgb(), frame.time)
                reduced = frame.av_frame
            if not encoder.is_open:
                frame.color_space.apply_tags(encoder)
            reduced.pts, reduced.time_base, reduced.pict_type = None, encoder.time_base, PictureType.NONE
            packets += encoder.encode(reduced)
        return b"".join(map(bytes, packets + encoder.encode()))

    def _decode_chunk_uncached(self, chunk_index: int) -> list[av.VideoFrame]:
        if (content := self._cache.read_value(self._get_chunk_name(chunk_index))) is None:
            raise KeyError(chunk_index)  # lru_cache would keep a None
        decoder = av.CodecContext.create("h264", "r")
        decoder.thread_count = 1
        packets = [*decoder.parse(content), *decoder.parse(), None]
        return [av_frame for packet in packets for av_frame in decoder.decode(packet)]

    def _get_chunk_name(self, chunk_index: int) -> str:
        return f"{self._cache_prefix}-{chunk_index}"
