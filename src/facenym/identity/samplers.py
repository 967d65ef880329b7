"""Samplers of a virtual identity vector for a real embedding."""

from collections.abc import Callable
from functools import cache
from typing import Protocol

import numpy as np

from facenym.errors import UsageError
from facenym.geometry import l2_normalize
from facenym.identity.sphere import compute_arc_midpoint, sample_unit_vector
from facenym.identity.vmf import sample_at_cosine
from facenym.models.download import fetch_model
from facenym.models.registry import Model, find_model
from facenym.models.runtime import OnnxNetwork
from facenym.types import Array

_ANCHOR_CANDIDATE_COUNT = 64
_HSAE_CANDIDATE_COUNT = 4


class Sampler(Protocol):
    """The interface of all samplers."""

    def __call__(self, embedding: Array, cosine: float, rng: np.random.Generator) -> Array:
        """Return a (D,) unit vector whose cosine with the unit `embedding` is as near to `cosine` as possible."""


def negate_sampler(sampler: Sampler) -> Sampler:
    """Return `sampler` with negated input cosine and output: FIVA renders the antipode of its sampled vector."""
    return lambda embedding, cosine, rng: -sampler(embedding, -cosine, rng)


def _select_by_cosine(candidates: Array, embedding: Array, cosine: float) -> Array:
    return candidates[np.abs(candidates @ embedding - cosine).argmin()]


class HsaeSampler:
    """Decodes uniform latent vectors with the hyperspherical autoencoder `model`."""

    def __init__(self, model: Model):
        self._decoder = OnnxNetwork(model, single_threaded=True)

    def __call__(self, embedding: Array, cosine: float, rng: np.random.Generator) -> Array:
        latents = [sample_unit_vector(self._decoder.input_shape[1], rng) for _ in range(_HSAE_CANDIDATE_COUNT)]
        return _select_by_cosine(
            l2_normalize(np.array([self._decoder.run(latent)[0] for latent in latents])), embedding, cosine
        )


class MixerSampler:
    """Maps similar embeddings to similar vectors under one key with `model`, so it needs no stored state."""

    def __init__(self, model: Model):
        self._network = OnnxNetwork(model, single_threaded=True)

    def __call__(self, embedding: Array, cosine: float, rng: np.random.Generator) -> Array:
        return l2_normalize(self._network.run(np.concatenate([embedding, sample_unit_vector(len(embedding), rng)]))[0])


class AnchorSampler:
    """Selects among random midpoints of four of `model`'s anchors, because the stored anchors alone are too few."""

    def __init__(self, model: Model):
        with np.load(fetch_model(model)) as file:
            self._anchors = l2_normalize(file["anchors"].astype(np.float32))

    def __call__(self, embedding: Array, cosine: float, rng: np.random.Generator) -> Array:
        return _select_by_cosine(
            compute_arc_midpoint(*compute_arc_midpoint(*rng.choice(self._anchors, (2, 2, _ANCHOR_CANDIDATE_COUNT)))),
            embedding,
            cosine,
        )


_LEARNED_SAMPLERS: dict[str, tuple[Callable[[Model], Sampler], str]] = {
    "hsae": (HsaeSampler, "hsae-1"),
    "mixer": (MixerSampler, "mixer-1"),
    "anchor": (AnchorSampler, "anchors-1"),
}


def find_sampler(name: str) -> Sampler:
    """Return the sampler `name`: `vmf`, `hsae`, `mixer` or `anchor`. `NAME=FILE` loads the weights from FILE."""
    kind, _, file = name.partition("=")
    if name == "vmf":
        return sample_at_cosine
    if kind not in _LEARNED_SAMPLERS:
        raise UsageError(f"sampler must be one of vmf, {', '.join(_LEARNED_SAMPLERS)}, not {name!r}")
    sampler_class, default_model = _LEARNED_SAMPLERS[kind]
    return _load_sampler(sampler_class, find_model(file or default_model, "sampler"))


@cache
def _load_sampler(sampler_class: Callable[[Model], Sampler], model: Model) -> Sampler:
    return sampler_class(model)
