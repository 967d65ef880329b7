"""Recipe for FIVA's anchors: spherical interpolations of real identity embeddings."""

from pathlib import Path

import numpy as np

from facenym.geometry import l2_normalize
from facenym.identity.sphere import compute_arc_midpoint
from facenym.training.data.datasets import Corpus
from facenym.training.data.embeddings import get_weights_name, load_embeddings

_ANCHOR_COUNT = 2048
_MIXING_ROUNDS = 4
"""An interpolation of two people would still match both, so each anchor combines sixteen."""


def train(corpus: Corpus, output_directory: Path) -> None:
    """Write the anchors to `output_directory` as int8 rows."""
    vectors = load_embeddings(corpus)["vectors"]
    mixes = np.random.default_rng(0).choice(l2_normalize(vectors - vectors.mean(0)), _ANCHOR_COUNT << _MIXING_ROUNDS)
    for _ in range(_MIXING_ROUNDS):
        mixes = compute_arc_midpoint(*np.split(mixes, 2))
    np.savez_compressed(
        output_directory / (get_weights_name(corpus, "anchors") + ".npz"),
        anchors=(127 * mixes / np.abs(mixes).max()).round().astype(np.int8),
    )
