"""The two robust methods of the invisible-watermark package, as baselines for the `watermark` protocol."""

import cv2
import numpy as np

from facenym.errors import UsageError
from facenym.types import Image

BASELINE_IMAGE_COUNTS = {"dwtDctSvd": 30, "rivaGan": 3}
"""Both methods are slow, so they are measured on few images."""
_BIT_COUNTS = {"dwtDctSvd": 128, "rivaGan": 32}
_MIN_PIXEL_COUNT = 256 * 256
_UPSCALED_SIZE_WH = (512, 512)


class BaselineWatermark:
    """The encoder and decoder of `method`, with a fixed random payload."""

    def __init__(self, method: str):
        try:
            import imwatermark
        except ModuleNotFoundError as error:
            raise UsageError("--peers needs: pip install --no-deps invisible-watermark PyWavelets") from error
        self._method, self._bits = method, np.random.default_rng(0).integers(2, size=_BIT_COUNTS[method])
        self._encoder = imwatermark.WatermarkEncoder()
        self._decoder = imwatermark.WatermarkDecoder("bits", len(self._bits))
        self._encoder.set_watermark("bits", self._bits.tolist())
        if method == "rivaGan":
            self._encoder.loadModel()

    def embed_payload(self, image: Image) -> Image:
        """Return a watermarked copy of `image`."""
        encoded = self._encoder.encode(cv2.cvtColor(image, cv2.COLOR_RGB2BGR), self._method)
        return cv2.cvtColor(encoded, cv2.COLOR_BGR2RGB)

    def measure_bit_accuracy(self, image: Image) -> float:
        """Return the fraction of the payload's bits that are decoded correctly from `image`."""
        if image.size < 3 * _MIN_PIXEL_COUNT:  # the decoder rejects smaller images
            image = cv2.resize(image, _UPSCALED_SIZE_WH)
        decoded = self._decoder.decode(cv2.cvtColor(image, cv2.COLOR_RGB2BGR), self._method)
        return float(np.mean(np.equal(decoded, self._bits)))
