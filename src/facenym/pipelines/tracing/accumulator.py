"""Pooling the soft bits that were decoded from one face."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from facenym.types import Array, Image
from facenym.vault.records import Release
from facenym.watermark.signatures import BIT_COUNT, compute_p_value


@dataclass(frozen=True)
class WatermarkMatch:
    """A release whose signature was decoded, by the decoder at `decoder_index` in `Watermarker.decoders`."""

    release: Release
    p_value: float
    decoder_index: int


@dataclass
class SoftBitAccumulator:
    """The (128,) soft bits of one face, summed by decoder index and codebook."""

    sums: dict[tuple[int, int | None], Array] = field(default_factory=lambda: defaultdict(lambda: np.zeros(BIT_COUNT)))
    max_mean_magnitude: float = 0.0
    crop: tuple[Image, Array] | None = None
    """The face crop and mesh of the strongest reading, if that is weak. Only `ReleaseMatcher.find_match` reads it."""

    def merge(self, other: SoftBitAccumulator) -> None:
        """Add the readings of `other`."""
        for key, bits in other.sums.items():
            self.sums[key] += bits
        if other.max_mean_magnitude > self.max_mean_magnitude:
            self.max_mean_magnitude, self.crop = other.max_mean_magnitude, other.crop

    def compute_p_value(self, match: WatermarkMatch) -> float:
        """Return the p-value of these readings for the signature of `match` alone."""
        signature = match.release.signature
        keys = self.sums.keys() & {(match.decoder_index, signature[0]), (match.decoder_index, None)}
        return compute_p_value(sum((self.sums[key] for key in keys), np.zeros(BIT_COUNT)), signature)
