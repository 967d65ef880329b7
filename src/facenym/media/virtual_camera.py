"""Live video output to a virtual camera device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from PIL import Image, ImageOps

from facenym.errors import UsageError, import_optional
from facenym.media.frames import Frame

_FRAME_RATE = 30


@contextmanager
def open_virtual_camera() -> Iterator[Callable[[Frame], None]]:
    """Yield a function that sends a frame to a virtual camera, letterboxed to the size of the first frame."""
    with import_optional("camera", "a virtual camera"):
        import pyvirtualcam
    camera, size_wh = None, None
    with ExitStack() as stack:

        def send(frame: Frame) -> None:
            nonlocal camera, size_wh
            size_wh = size_wh or frame.size_wh
            try:
                camera = camera or stack.enter_context(pyvirtualcam.Camera(*size_wh, _FRAME_RATE))
            except RuntimeError as error:
                raise UsageError(f"no virtual camera can be opened; it needs v4l2loopback or OBS ({error})") from error
            image = frame.to_rgb()
            if frame.size_wh != size_wh:
                image = np.asarray(ImageOps.pad(Image.fromarray(image), size_wh))
            camera.send(image)

        yield send
