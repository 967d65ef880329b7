"""All metrics of one method, over the whole dataset and per group. docs/evaluation.md defines them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from facenym.evaluation import metrics
from facenym.evaluation.dataset import Dataset
from facenym.evaluation.metrics import compute_auc, compute_fraction_above, compute_mean
from facenym.evaluation.metrics.measurements import Measurements
from facenym.geometry import l2_normalize
from facenym.types import Array

_MAX_GALLERY_SIZE = 3000
"""Each image is compared with at most this many others, so that time and memory are linear in the dataset's size."""


def _compare_with_gallery(probes: Array, references: Array, people: Array) -> tuple[Array, Array, Array]:
    """Return the (N, G) cosines with a sample of `references`, the (N, G) same-person mask, and the (G,) indices."""
    gallery = np.random.default_rng(0).permutation(len(people))[:_MAX_GALLERY_SIZE]
    return probes @ references[gallery].T, people[:, None] == people[gallery], gallery


def _compute_pair_scores(probes: Array, references: Array, people: Array) -> tuple[Array, Array]:
    """Return the genuine and the impostor cosines, excluding pairs that derive from the same image."""
    cosines, is_genuine, gallery = _compare_with_gallery(probes, references, people)
    cosines[gallery, np.arange(len(gallery))] = np.nan
    return cosines[is_genuine & ~np.isnan(cosines)], cosines[~is_genuine & ~np.isnan(cosines)]


class Scorer:
    """Scores methods against the `real` measurements of `dataset`. `groups` has (N,) group names per attribute."""

    def __init__(self, real: Measurements, dataset: Dataset, groups: dict[str, Array]):
        self._real, self._people, self._pairs, self._groups = real, dataset.people, dataset.pairs, groups
        self._video_indices = dataset.video_indices
        self.thresholds = {
            name: metrics.compute_threshold(_compute_pair_scores(embeddings, embeddings, dataset.people)[1])
            for name, embeddings in real.embeddings.items()
        }

    def __call__(self, outputs: Sequence[Measurements]) -> dict[str, Any]:
        """Return a method's entry in results.json. `outputs` has one item per key, and none for the real images."""
        groups = {
            attribute: {str(name): self._score(outputs, np.flatnonzero(names == name)) for name in np.unique(names)}
            for attribute, names in self._groups.items()
        }
        return {**self._score(outputs, np.arange(len(self._people)), is_overall=True), "groups": groups}

    def _score(self, outputs: Sequence[Measurements], indices: Array, is_overall: bool = False) -> dict[str, Any]:
        real, people = self._real.select(indices), self._people[indices]
        outputs, scores = [output.select(indices) for output in outputs], {}
        for name, sources in real.embeddings.items():
            embeddings = [np.broadcast_to(output.embeddings[name], sources.shape) for output in outputs] or [sources]
            genuine, impostor = _compute_pair_scores(embeddings[0], embeddings[0], people)
            false_match_rate = compute_fraction_above(impostor, self.thresholds[name])
            if is_overall and self._pairs is not None:
                cosines, is_genuine = np.vecdot(*embeddings[0][self._pairs.T]), np.equal(*people[self._pairs.T])
                genuine, impostor = (cosines[mask & ~np.isnan(cosines)] for mask in (is_genuine, ~is_genuine))
            scores[name] = {
                "false_match": false_match_rate,
                "eer": metrics.compute_eer(genuine, impostor),
                "auc": compute_auc(genuine, impostor),
                **(_score_privacy(sources, embeddings, people, self.thresholds[name]) if outputs else {}),
                **_score_temporal_consistency(embeddings[0], self._video_indices[indices]),
                **({"roc": metrics.compute_roc(genuine, impostor)} if is_overall else {}),
            }
        return {"photos": len(indices), **(_score_utility(real, outputs[0]) if outputs else {}), "judges": scores}


def _score_privacy(sources: Array, embeddings: list[Array], people: Array, threshold: float) -> dict[str, float]:
    """Compare the `embeddings` (N, D) under each key with `sources` (N, D), and with each other."""
    source_cosines = np.vecdot(embeddings[0], sources)
    genuine, impostor = _compute_pair_scores(embeddings[0], sources, people)
    scores = {
        "iar": 1 - compute_fraction_above(source_cosines, threshold),
        "sim": compute_mean(source_cosines),
        "sim_absolute": compute_mean(np.abs(source_cosines)),
        "excess_sim": compute_mean(source_cosines) - compute_mean(impostor),
        "link_auc": compute_auc(genuine, impostor),
        "retrieval": _compute_retrieval_rate(embeddings[0], sources, people, threshold),
        "negated_retrieval": _compute_retrieval_rate(-embeddings[0], sources, people, threshold),
    }
    if len(embeddings) > 1:
        scores["div"] = 1 - compute_fraction_above(np.vecdot(*embeddings), threshold)
        scores["key_link_auc"] = compute_auc(*_compute_pair_scores(embeddings[0], embeddings[1], people))
        scores["odv"] = compute_mean(metrics.compute_orthogonal_angles(embeddings[0], embeddings[1], sources))
    return scores


def _compute_retrieval_rate(probes: Array, sources: Array, people: Array, threshold: float) -> float:
    """Return the fraction of `probes` whose nearest source is of the same person and above `threshold`."""
    cosines, is_genuine, _ = _compare_with_gallery(probes, sources, people)
    best_genuine = np.maximum(np.vecdot(probes, sources), cosines.max(1, where=is_genuine, initial=-1))
    return compute_fraction_above(best_genuine - cosines.max(1, where=~is_genuine, initial=threshold), 0)


def _score_temporal_consistency(embeddings: Array, video_indices: Array) -> dict[str, float]:
    """Return FIVA's mean and standard deviation of the cosine distances between the frames of each video."""
    is_valid = (video_indices >= 0) & ~np.isnan(embeddings[:, 0])
    videos = [embeddings[is_valid & (video_indices == index)] for index in np.unique(video_indices[is_valid])]
    distances = [1 - (frames @ frames.T)[np.triu_indices(len(frames), 1)] for frames in videos if len(frames) > 1]
    return {
        "temporal_mean": compute_mean(np.array([values.mean() for values in distances])),
        "temporal_spread": compute_mean(np.array([values.std() for values in distances])),
    }


def _score_utility(real: Measurements, output: Measurements) -> dict[str, float]:
    angle_errors = np.broadcast_to(np.abs((output.angles - real.angles + 180) % 360 - 180), (len(real.detected), 3))
    shuffled_expressions = np.random.default_rng(0).permutation(real.expressions)
    output_traits = np.broadcast_to(output.traits, real.traits.shape)
    scores = {
        "written": float(np.mean(~np.isnan(output.detected))),
        "detected": compute_mean(output.detected),
        **{f"{name}_error": compute_mean(angle_errors[:, k]) for k, name in enumerate(["pitch", "roll", "yaw"])},
        "expression": compute_mean((l2_normalize(output.expressions) * l2_normalize(real.expressions)).sum(1)),
        "expression_by_chance": compute_mean(
            (l2_normalize(output.expressions) * l2_normalize(shuffled_expressions)).sum(1)
        ),
        "same_sex": compute_fraction_above((real.traits[:, 0] - 0.5) * (output_traits[:, 0] - 0.5), 0),
        "age_error": compute_mean(np.abs(output_traits[:, 1] - real.traits[:, 1])),
    }
    for name, features in output.features.items():
        is_valid = ~np.isnan(features[:, 0])
        scores[name] = metrics.compute_frechet_distance(real.features[name][is_valid], features[is_valid])
    return scores
