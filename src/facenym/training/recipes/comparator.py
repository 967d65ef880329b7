"""Recipe for the comparator: quantile regression of the similarity of two different people who look alike."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from facenym.geometry import l2_normalize
from facenym.identity.comparator import MAX_COSINE
from facenym.models.registry import COMPARATORS
from facenym.training.data.datasets import Corpus
from facenym.training.data.matching import AGE_BAND_EDGES_YEARS, load_matching_set
from facenym.types import Array

_SCORES = np.array([1.0, 2.0, 3.0])
"""Higher scores are extrapolated: FairFace repeats some people, whose pairs would dominate a rarer quantile."""
_RATE_MARGIN = 2
"""The quantiles are fitted at rates that are lower by this factor, because strata scatter around the common fit."""
_CHILD_WEIGHT = 5
_CHILD_WEIGHT_MAX_AGE = 10
"""Below this age the rates are lower by that factor, since children are often photographed with siblings."""
_LEVEL_WEIGHTS = 1, 8, 24
_COMPONENT_COUNT = 128
_FEATURE_GAIN = 4
_HIDDEN_SIZE = 96
_FACTOR_COUNT = 4
"""Their product raises the threshold where both faces are poor or young. So few cannot describe identity."""
_STEP_COUNT = 1000
_STRATA_PER_STEP = 4
_FACES_PER_STRATUM = 192
_SCENE_PAIRS_PER_STEP = 64
_SCENE_WEIGHT = 0.01
_MIN_COLLAGE_PAIR_COUNT = 3
_MIN_COLLAGE_COSINE = 0.4
"""A scene with this median may repeat one person. The network would learn never to match that person."""
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 1
_UTKFACE_BAND_COUNT = 3
"""UTKFace repeats its adults, which would count as false matches, so only its youngest age bands are used."""
_INITIAL_LOCATION, _INITIAL_SCALE = 0.0, 0.11
_INITIAL_OUTPUT_STD = 0.01


class _QuantileNetwork(nn.Module):
    """Predicts a face's share of the location and log scale of impostor similarities, and its nuisance factors."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(_COMPONENT_COUNT, _HIDDEN_SIZE), nn.Linear(_HIDDEN_SIZE, 2 + _FACTOR_COUNT)
        nn.init.normal_(self.output.weight, std=_INITIAL_OUTPUT_STD)
        self.output.bias.data = torch.tensor([_INITIAL_LOCATION, math.log(_INITIAL_SCALE)] + [0] * _FACTOR_COUNT)
        self.quantiles = nn.Parameter(torch.tensor([1.6, 2.7, 3.6]))

    def forward(self, features: Tensor) -> Tensor:
        """Return the (..., 6) statistics of the (..., 128) principal components `features`."""
        return self.output(self.hidden(features).relu())

    def compute_thresholds(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the (B, 3, N, M) thresholds of each score, for the statistics `first` (B, N, 6) and `second`."""
        location, log_scale = ((first[..., x, None] + second[:, None, :, x]) / 2 for x in (0, 1))
        location = location + first[..., 2:] @ second[..., 2:].mT
        return location[:, None] + log_scale.exp()[:, None] * self.quantiles[:, None, None]

    def compute_loss(self, first: Tensor, second: Tensor, basis: Tensor, weights: Tensor) -> Tensor:
        """Return the loss of all pairs of the embeddings `first` (B, N, D) and `second` (B, M, D).

        It is the pinball loss, with the cost of a threshold taken between a face and itself, where it rejects genuine
        pairs. The plain loss would also raise thresholds for what two photos of one person share, such as their sex.
        The (B, N, M) `weights` are 0 for the pairs of one person.
        """
        statistics, other_statistics = self(first @ basis), self(second @ basis)
        similarities = (first @ second.mT).clamp(-MAX_COSINE, MAX_COSINE).atanh()
        excess = (similarities[:, None] - self.compute_thresholds(statistics, other_statistics)).relu()
        excess = (excess * weights[:, None]).mean((0, 2, 3))
        faces = torch.cat([statistics, other_statistics], 1).flatten(0, 1)[:, None]
        cost = self.compute_thresholds(faces, faces).mean((0, 2, 3)) * torch.tensor(10**-_SCORES / _RATE_MARGIN)
        return (excess + cost) @ torch.tensor(_LEVEL_WEIGHTS).double()


def _pool_photos(celeba: dict[str, Array]) -> dict[str, Array]:
    """Return one template of one to four photos for each person in `celeba`."""
    labels = np.unique(celeba["labels"])
    vectors = [celeba["vectors"][(celeba["labels"] == x) & ~celeba["is_degraded"]][: 1 + x % 4].sum(0) for x in labels]
    return {
        "vectors": l2_normalize(np.array(vectors)),
        "labels": labels,
        "is_degraded": np.zeros(len(labels), bool),
        "ages": np.full(len(labels), np.nan),
    }


def _list_strata(sets: dict[str, dict[str, Array]]) -> list[tuple[Array, Array, Array]]:
    """Return the vectors, person labels and weights of each set of similar faces, with and without degraded copies."""
    fairface, utkface = sets["fairface"], sets["utkface"]
    selections = [(x, np.ones(len(x["labels"]), bool)) for x in (sets["celeba"], *[_pool_photos(sets["celeba"])] * 2)]
    selections += [(fairface, fairface["groups"] == group) for group in np.unique(fairface["groups"])]
    for faces, band_count in [(fairface, len(AGE_BAND_EDGES_YEARS) + 1), (utkface, _UTKFACE_BAND_COUNT)]:
        selections += [(faces, np.digitize(faces["ages"], AGE_BAND_EDGES_YEARS) == x) for x in range(band_count)]
    selections += [(faces, is_member & ~faces["is_degraded"]) for faces, is_member in selections]
    selections += [(faces, faces["is_degraded"]) for faces in (sets["celeba"], fairface)]
    return [
        (
            faces["vectors"][rows],
            faces["labels"][rows],
            np.where(faces["ages"][rows] < _CHILD_WEIGHT_MAX_AGE, _CHILD_WEIGHT, 1),
        )
        for faces, rows in selections
        if len(np.unique(faces["labels"][rows])) > 1
    ]


def _list_scene_pairs(wider: dict[str, Array]) -> Array:
    """Return the (N, 2) rows of the faces that are seen together, and so are different people, except in collages."""
    scene_pairs = []
    for scene in np.unique(wider["labels"]):
        rows = np.flatnonzero(wider["labels"] == scene)
        pairs = rows[np.argwhere(wider["sources"][rows, None] < wider["sources"][rows])]
        cosines = np.vecdot(*wider["vectors"][pairs[~wider["is_degraded"][pairs].any(1)].T])
        if len(cosines) < _MIN_COLLAGE_PAIR_COUNT or np.median(cosines) < _MIN_COLLAGE_COSINE:
            scene_pairs.append(pairs)
    return np.vstack(scene_pairs)


def fit_comparator(sets: dict[str, dict[str, Array]], step_count: int = _STEP_COUNT) -> dict[str, Array]:
    """Return the arrays of the weights file, fitted to the results of `load_matching_set` by data set name."""
    torch.manual_seed(0)
    rng, strata, scene_pairs = np.random.default_rng(0), _list_strata(sets), _list_scene_pairs(sets["wider"])
    vectors = np.vstack([faces["vectors"] for faces in sets.values()])
    components = _FEATURE_GAIN * np.linalg.eigh(vectors.T @ vectors)[1][:, -_COMPONENT_COUNT:]
    basis, network = torch.from_numpy(components), _QuantileNetwork()
    groups = [{"params": [x], "weight_decay": _WEIGHT_DECAY * (x.dim() > 1)} for x in network.parameters()]
    optimizer = torch.optim.AdamW(groups, _LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    for _ in range(step_count):
        chosen = [strata[index] for index in rng.integers(len(strata), size=_STRATA_PER_STEP)]
        rows = [rng.integers(len(labels), size=_FACES_PER_STRATUM) for _, labels, _ in chosen]
        faces, labels, face_weights = (
            torch.from_numpy(np.array([stratum[field][x] for stratum, x in zip(chosen, rows, strict=True)]))
            for field in range(3)
        )
        (first_labels, second_labels), (first_weights, second_weights) = labels.chunk(2, 1), face_weights.chunk(2, 1)
        is_impostor, (first, second) = first_labels[..., None] != second_labels[:, None], faces.chunk(2, 1)
        pair_weights = is_impostor * first_weights[..., None].minimum(second_weights[:, None])
        loss = network.compute_loss(first, second, basis, pair_weights)
        pairs = torch.from_numpy(sets["wider"]["vectors"][rng.choice(scene_pairs, _SCENE_PAIRS_PER_STEP).T])
        loss += _SCENE_WEIGHT * network.compute_loss(pairs[0, :, None], pairs[1, :, None], basis, torch.ones(1, 1, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    weights = {name.replace(".", "_"): value.numpy() for name, value in network.state_dict().items()}
    return weights | {"hidden_weight": weights["hidden_weight"] @ components.T, "scores": _SCORES}


def train(corpus: Corpus, output_directory: Path) -> None:
    """Write the comparator of each bundled recognizer to `output_directory`."""
    for recognizer, comparator in COMPARATORS.items():
        sets = {x: load_matching_set(corpus, x, recognizer) for x in ("celeba", "fairface", "utkface", "wider")}
        np.savez(output_directory / f"{comparator}.npz", allow_pickle=False, **fit_comparator(sets))
