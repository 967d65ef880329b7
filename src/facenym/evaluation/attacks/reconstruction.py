"""The `reconstruction` protocol: FIVA's reconstruction attack, and its three defenses."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import count, islice
from pathlib import Path

import cv2
import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.errors import UsageError
from facenym.evaluation.attacks.black_boxes import CONTROLS, BlackBox, Query, iter_queries, open_black_box
from facenym.evaluation.attacks.reconstruction_network import ReconstructionNetwork, train_network
from facenym.evaluation.dataset import Dataset, load_dataset
from facenym.evaluation.metrics import compute_threshold
from facenym.evaluation.metrics.recognizers import EvaluationRecognizer
from facenym.evaluation.progress import ProgressTracker
from facenym.evaluation.reports.audit_result import AuditResult, TableRows
from facenym.evaluation.study import Study
from facenym.geometry import ARCFACE_POINTS
from facenym.types import Array

_MAX_DEFENDED_FACES = 100
_FIGURE_FACE_COUNT = 10
_MIN_MATCH_RATE_TO_RETRAIN = 0.1
_NOISE_LEVELS: dict[str, list[float]] = {"uniform": [4, 16, 48], "adversarial": [1, 4, 12], "parameter": [0.1, 0.3, 1]}
"""By defense, in gray levels for the first two. The adaptive attacker is retrained at the middle level."""
_DEFENSES_NOTE = "The fraction of {} reconstructions that match. PSNR compares the defended with the undefended crop."
_MATCHES_NOTE = (
    "The attacker has {} pairs from each anonymizer, and {} steps. Each recognizer's threshold is at a false accept"
    " rate of 0.001 on the real images. The control 'weak' is a blur plus a faint, filtered copy of the face. The"
    " control 'blank' fills the face with one color, so only its surroundings can leak."
)


def run_audit(dataset: Dataset, study: Study, track_progress: ProgressTracker) -> AuditResult:
    """Train an attack on `study.lessons` for each control and each of `study.generators`, and test it on `dataset`."""
    if study.lessons is None:
        raise UsageError("the reconstruction attack requires --lessons: a directory of images of other people")
    analyzer, result, match_rates = FaceAnalyzer(), AuditResult(), {}
    train_images = load_dataset(Path(study.lessons), Study(photos=2 * study.queries), dataset.directory).iter_images()
    train_queries = [*islice(iter_queries(analyzer, train_images, map("train {}".format, count())), study.queries)]
    test_images = track_progress(dataset.iter_images(), "real photos", len(dataset.files))
    test_queries = [*iter_queries(analyzer, test_images, dataset.people)]
    if not train_queries or len({query.person for query in test_queries}) < 2:
        raise UsageError(f"the attack needs usable faces in --lessons, and of two people in {dataset.directory}")
    matcher = _Matcher(study, test_queries)
    for name in [*CONTROLS, *study.generators]:
        with nullcontext(CONTROLS[name]) if name in CONTROLS else open_black_box(name) as box:
            attack = _Attack(name, box, train_queries, test_queries, study.steps, track_progress)
            reconstructed = attack.network.reconstruct(attack.test_crops)
            for stage, crops in [("as released", attack.test_crops), ("reconstructed", reconstructed)]:
                rates = matcher(crops, attack.test_indices, with_other_images=True)
                match_rates[f"{name}, {stage}"] = {"faces": len(crops), **rates}
            views = [matcher.sources[attack.test_indices], attack.test_crops, reconstructed]
            figure = np.vstack([np.hstack([*crops[:_FIGURE_FACE_COUNT]]) for crops in views])
            result.images[f"{name}: real, released, reconstructed"] = figure
            if name != "blank":
                note = _DEFENSES_NOTE.format(min(_MAX_DEFENDED_FACES, len(reconstructed)))
                result.add_table(f"Defences of {name}", note, attack.measure_defenses(matcher))
    result.add_table("True matches", _MATCHES_NOTE.format(len(train_queries), study.steps), match_rates)
    return result


def _crop_sources(source_queries: Sequence[Query]) -> Array:
    return np.array([query.crop_face() for query in source_queries])


def _embed_crops(recognizer: EvaluationRecognizer, crops: Array) -> Array:
    return np.array([recognizer(crop, ARCFACE_POINTS) for crop in crops])


class _Matcher:
    """Matches crops against the real faces of `test_queries`, under each recognizer of `study`."""

    def __init__(self, study: Study, test_queries: Sequence[Query]):
        people = np.array([query.person for query in test_queries])
        self.sources, self._is_genuine = _crop_sources(test_queries), people[:, None] == people
        self._galleries = {
            model: _embed_crops(model, self.sources) for model in map(EvaluationRecognizer, study.recognisers)
        }
        self._thresholds = [compute_threshold((x @ x.T)[~self._is_genuine]) for x in self._galleries.values()]

    def __call__(self, crops: Array, indices: Array, with_other_images: bool = False) -> dict[str, float]:
        """Return the match rate of `crops` with their sources at `indices`, and optionally with the person's others."""
        rates, is_source = {}, np.eye(len(self.sources), dtype=bool)[indices]
        for (recognizer, gallery), threshold in zip(self._galleries.items(), self._thresholds, strict=True):
            matches = _embed_crops(recognizer, crops) @ gallery.T > threshold
            rates[recognizer.name] = float(matches[is_source].mean())
            if with_other_images and (is_other_image := self._is_genuine[indices] & ~is_source).any():
                rates[f"{recognizer.name}, another photo"] = float(matches[is_other_image].mean())
        return rates


class _Attack:
    """The black box `box`, and a reconstruction network trained against it."""

    def __init__(
        self, name: str, box: BlackBox, train: list[Query], test: list[Query], steps: int, track: ProgressTracker
    ):
        self._name, self._box, self._step_count, self._track_progress = name, box, steps, track
        self._train_crops, train_indices = self._run_queries(train)
        self.test_crops, self.test_indices = self._run_queries(test)
        self._train_queries = [train[index] for index in train_indices]
        self._test_queries = [test[index] for index in self.test_indices[:_MAX_DEFENDED_FACES]]
        self.network = self._train_network(self._train_crops)

    def measure_defenses(self, matcher: _Matcher) -> TableRows:
        """Return match rates per defense and level. The defender has the network; a successful attacker retrains."""
        crops, indices = self.test_crops[:_MAX_DEFENDED_FACES], self.test_indices[:_MAX_DEFENDED_FACES]
        rows = {"none": matcher(self.network.reconstruct(crops), indices)}
        for defense, levels in _NOISE_LEVELS.items():
            for level in levels if defense != "parameter" or self._name in ("weak", "fiva") else []:
                defended, networks = self._apply_defense(defense, level, crops, self._test_queries), {"": self.network}
                if level == levels[1] and max(rows["none"].values()) > _MIN_MATCH_RATE_TO_RETRAIN:
                    train_crops = self._apply_defense(defense, level, self._train_crops, self._train_queries)
                    networks[", attacker adapts"] = self._train_network(train_crops)
                quality = {"PSNR": float(np.mean([*map(cv2.PSNR, crops, defended, strict=True)]))}
                for suffix, network in networks.items():
                    rows[f"{defense} {level}{suffix}"] = matcher(network.reconstruct(defended), indices) | quality
        return rows

    def _apply_defense(self, defense: str, level: float, crops: Array, source_queries: list[Query]) -> Array:
        if defense == "parameter":
            outputs = (self._box(query, level) for query in source_queries)
            return np.array([crop if output is None else output for crop, output in zip(crops, outputs, strict=True)])
        if defense == "uniform":
            noise = np.random.default_rng(0).random(crops.shape, np.float32) * 2 - 1
        else:
            noise = self.network.compute_adversarial_signs(crops, _crop_sources(source_queries))
        return (crops + np.float32(level) * noise).round().clip(0, 255).astype(np.uint8)

    def _run_queries(self, source_queries: list[Query]) -> tuple[Array, Array]:
        """Return the crops of the faces that the black box replaces, and their indices in `source_queries`."""
        crops = [self._box(query, 0) for query in self._track_progress(source_queries, self._name, len(source_queries))]
        indices = np.flatnonzero([crop is not None for crop in crops])
        return np.array([crops[index] for index in indices]), indices

    def _train_network(self, crops: Array) -> ReconstructionNetwork:
        return train_network(crops, _crop_sources(self._train_queries), self._step_count, self._track_progress)
