"""The watermark carriers and decoders of one vault."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial

from facenym.models.download import get_model_directory
from facenym.models.registry import LATENT_DECODER_FILE, find_model
from facenym.types import Array, Image
from facenym.watermark.carrier import Carrier
from facenym.watermark.decoder import DecodedWatermark, decode_watermark
from facenym.watermark.latent import LatentDecoder

_CARRIER_CACHE_SIZE = 16
_create_carrier = lru_cache(_CARRIER_CACHE_SIZE)(Carrier)


class Watermarker:
    """`get_keys` returns the watermark subkey of each key that the vault has had, the newest first."""

    def __init__(self, get_keys: Callable[[], Sequence[bytes]]):
        self._get_keys = get_keys

    @property
    def carriers(self) -> list[Carrier]:
        """One carrier per key. The first embeds, and all decode."""
        return [*map(_create_carrier, self._get_keys())]

    @property
    def decoders(self) -> list[Callable[[Image, Array], DecodedWatermark]]:
        """One decoder per carrier, then the latent watermark's if one has been trained."""
        return [*(partial(decode_watermark, carrier) for carrier in self.carriers), *self._latent_decoders]

    @cached_property
    def _latent_decoders(self) -> list[LatentDecoder]:
        path = get_model_directory() / LATENT_DECODER_FILE
        return [LatentDecoder(find_model(str(path), "judge"))] if path.exists() else []
