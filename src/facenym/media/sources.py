"""Live video input: a camera, a stream, or a file played in real time."""

import math
import re
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import av
import cv2

from facenym.errors import InputError
from facenym.media.frames import Frame
from facenym.media.video import Clip, decode_frames, select_video_stream, translate_ffmpeg_errors

_CAMERA_SETTINGS = {cv2.CAP_PROP_FRAME_WIDTH: 1280, cv2.CAP_PROP_FRAME_HEIGHT: 720, cv2.CAP_PROP_FPS: 30}
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_TIMEOUT_S = 10
_MAX_FRAME_GAP_S = 1
_MAX_LAG_S = 0.1
_ANALYZE_DURATION_US = 500_000
_STREAM_SPEED = 1.25
"""A stream may arrive in bursts or start with a backlog, so it is read this much faster than real time."""


def _open_camera(name: str) -> Iterator[Frame]:
    """Open the camera now, on the calling thread, since macOS asks for permission from the main thread only."""
    camera = cv2.VideoCapture(int(name) if name.isdecimal() else name)
    if not camera.isOpened():
        raise InputError(f"{name}: no such camera, or it is in use or not allowed")
    camera.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))  # raw 720p exceeds USB 2 bandwidth
    for setting in _CAMERA_SETTINGS.items():
        camera.set(*setting)
    return _read_camera(camera)


def _read_camera(camera: cv2.VideoCapture) -> Iterator[Frame]:
    try:
        while (pixels := camera.read()[1]) is not None:
            yield Frame.from_rgb(
                cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), time.monotonic(), 1 / _CAMERA_SETTINGS[cv2.CAP_PROP_FPS]
            )
        raise InputError("the camera stopped")
    finally:
        camera.release()


def _read_stream(url: str) -> Iterator[Frame]:
    with (
        translate_ffmpeg_errors(),
        av.open(url, "r", options={"analyzeduration": _ANALYZE_DURATION_US}, timeout=_TIMEOUT_S) as container,
    ):
        yield from decode_frames(container, select_video_stream(container))


def _read_file(name: str) -> Iterator[Frame]:
    yield from Clip.open(Path(name)).iter_frames()


class LiveSource:
    """Yields the newest frame of `name` and its arrival time, for up to `duration_s`. Late frames are dropped."""

    def __init__(self, name: str, duration_s: float | None = None):
        self._name, self._duration_s, self._condition = name, duration_s, threading.Condition()
        self._newest: tuple[Frame, float] | None = None
        self._is_stopped, self.frame_count = False, 0
        self.failure: InputError | None = None
        """Why the frames ended, if not by their own end or by Ctrl-C."""

    def __enter__(self) -> Self:
        if re.fullmatch(r"\d{1,3}|/dev/(video|v4l/).+", self._name):
            frames, speed = _open_camera(self._name), math.inf
        else:
            frames, speed = (
                (_read_stream(self._name), _STREAM_SPEED) if "://" in self._name else (_read_file(self._name), 1)
            )
        # Signals end a recording, so they must not interrupt the writing of a frame.
        self._is_main_thread = threading.current_thread() is threading.main_thread()
        if self._is_main_thread:
            # Under nohup, SIGHUP stays ignored.
            signals = [x for x in _STOP_SIGNALS if x.name != "SIGHUP" or signal.getsignal(x) != signal.SIG_IGN]
            self._handlers = {signal_number: signal.signal(signal_number, self._stop) for signal_number in signals}
        self._reader = threading.Thread(
            target=self._run_reader, args=(frames, speed), name="facenym-source", daemon=True
        )
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        for signal_item in self._handlers.items() if self._is_main_thread else []:
            signal.signal(*signal_item)
        self._reader.join(1)

    def __iter__(self) -> Iterator[tuple[Frame, float]]:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._newest or self._is_stopped)
                newest, self._newest = self._newest, None
            if newest is None:
                if self.failure and not self.frame_count:
                    raise self.failure
                return
            yield newest

    def _stop(self, *_: object) -> None:
        with self._condition:
            self._is_stopped = True
            self._condition.notify()

    def _run_reader(self, frames: Iterator[Frame], speed: float) -> None:
        name, previous_time, due_time = self._name, None, 0.0
        try:
            for frame in frames:
                if previous_time is None:
                    first_time, previous_time, due_time = frame.time, frame.time, time.monotonic()
                if self._is_stopped or (self._duration_s and frame.time - first_time >= self._duration_s):
                    break
                due_time, previous_time = (
                    max(
                        due_time + min((frame.time - previous_time) / speed, _MAX_FRAME_GAP_S),
                        time.monotonic() - _MAX_LAG_S,
                    ),
                    frame.time,
                )
                time.sleep(max(due_time - time.monotonic(), 0))
                with self._condition:
                    self._newest, self.frame_count = (frame, time.monotonic()), self.frame_count + 1
                    self._condition.notify()
        except Exception as error:
            self.failure = InputError(f"{re.sub('//[^/]*@', '//', name)}: {error}")  # a URL may contain a password
        finally:
            self._stop()
