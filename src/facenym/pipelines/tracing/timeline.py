"""Segmenting the watermark readings of one track by release, so that a spliced clip names every source copy."""

from dataclasses import dataclass
from itertools import batched, groupby

import numpy as np

from facenym.pipelines.tracing.accumulator import SoftBitAccumulator, WatermarkMatch
from facenym.pipelines.tracing.matcher import ReleaseMatcher
from facenym.types import Array, Box, Image
from facenym.watermark.signatures import MAX_P_VALUE

READ_INTERVAL_S = 0.15
"""The interval between watermark readings of a tracked face."""
_MIN_P_VALUE = 1e-300
_WINDOW_SIZES = 1, 4, 14, 40
"""The numbers of consecutive readings that are pooled for one test. The last is the size of a block."""
_SWITCH_PENALTY = 3
"""The summed z-score that a change of label must gain."""
_MEAN_Z_SCORES = 1.2, 4, 8, 12
_Z_THRESHOLDS = 0.6, 2, 2, 3
"""A reading supports a match above this z-score, by the match's mean. Only a barely compressed clip exceeds 8."""


@dataclass(frozen=True)
class Segment:
    """The seconds over which a face carries the watermark of `match`, or none. `box` is that of the first frame."""

    box: Box
    match: WatermarkMatch | None
    start: float
    end: float


@dataclass(frozen=True)
class _Reading:
    time: float
    box: Box
    soft_bits: SoftBitAccumulator


class WatermarkTimeline:
    """The readings of one face. P-values are corrected for all windows tested, so they bound the whole track."""

    def __init__(self, matcher: ReleaseMatcher):
        self._matcher, self._tested_count = matcher, 0
        self._readings: list[_Reading] = []
        self._detections: dict[str, tuple[WatermarkMatch, tuple[int, ...]]] = {}
        self.last_reading_time, self.end = -np.inf, 0.0

    def add_reading(self, time: float, box: Box, image: Image, mesh: Array) -> SoftBitAccumulator:
        """Read the face with `mesh` in `image` at `time` seconds, and return that reading."""
        soft_bits = self._matcher.decode_face(image, mesh)
        self._readings.append(_Reading(time, box, soft_bits))
        self.last_reading_time = time
        if len(self._readings) - self._tested_count == _WINDOW_SIZES[-1]:
            self._test_block()
        return soft_bits

    def get_segments(self) -> list[Segment]:
        """Return the segments up to `end`. Call it once, after the last reading."""
        self._test_block()
        matches, scores = [None, *(match for match, _ in self._detections.values())], [np.zeros(len(self._readings))]
        for match, indices in self._detections.values():
            p_values = np.clip(
                [reading.soft_bits.compute_p_value(match) for reading in self._readings], _MIN_P_VALUE, 1
            )
            z_scores = np.sqrt(-2 * np.log(p_values))
            scores.append(z_scores - np.interp(z_scores[list(indices)].mean(), _MEAN_Z_SCORES, _Z_THRESHOLDS))
        labels = _decode_labels(np.transpose(scores))
        for label, (_, indices) in enumerate(self._detections.values(), 1):
            if label not in labels:  # a significant match is reported however weak its single readings are
                labels[[index for index in indices if not labels[index]] or list(indices[:1])] = label
        times, segments = [*(reading.time for reading in self._readings), self.end], []
        for label, group in groupby(range(len(labels)), labels.__getitem__):
            run = list(group)
            segments.append(Segment(self._readings[run[0]].box, matches[label], times[run[0]], times[run[-1] + 1]))
        return segments

    def _test_block(self) -> None:
        """Test the new readings. Block k spends 1 / (k (k + 1)) of the error bound, split evenly over window sizes."""
        block = range(self._tested_count, len(self._readings))
        block_number, self._tested_count = self._tested_count // _WINDOW_SIZES[-1] + 1, len(self._readings)
        partitions = dict.fromkeys(tuple(batched(block, size, strict=False)) for size in _WINDOW_SIZES)
        for windows in partitions:
            correction = block_number * (block_number + 1) * len(partitions) * len(windows)
            for indices in windows:
                pooled = SoftBitAccumulator()
                for index in indices:
                    pooled.merge(self._readings[index].soft_bits)
                if any(pooled.compute_p_value(known) <= MAX_P_VALUE for known, _ in self._detections.values()):
                    continue
                if match := self._matcher.find_match(pooled, correction):
                    self._detections.setdefault(match.release.id, (match, indices))
        for index in block:
            self._readings[index].soft_bits.crop = None


def _decode_labels(scores: Array) -> Array:
    """Return the Viterbi path (N,) through `scores` (N, labels), with `_SWITCH_PENALTY` for each change of label."""
    totals = scores.copy()
    for index in range(1, len(totals)):
        totals[index] += np.maximum(totals[index - 1], totals[index - 1].max() - _SWITCH_PENALTY)
    labels = totals.argmax(1)
    for index in reversed(range(len(totals) - 1)):
        if totals[index, labels[index + 1]] >= totals[index].max() - _SWITCH_PENALTY:
            labels[index] = labels[index + 1]
    return labels
