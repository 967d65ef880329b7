"""The `accidents` protocol: the calibration of trace p-values on faces without a watermark of the vault."""

import os
from collections import defaultdict

import numpy as np

from facenym.errors import UsageError
from facenym.evaluation.dataset import Dataset
from facenym.evaluation.methods import open_temporary_facenym
from facenym.evaluation.pipeline_adapter import PipelineAdapter
from facenym.evaluation.progress import ProgressTracker
from facenym.evaluation.releases import DECOY_BATCH_SIZE, add_decoy_releases, anonymize_with_original
from facenym.evaluation.reports.audit_result import AuditResult, TableRows
from facenym.evaluation.study import Study
from facenym.pipelines.options import Options
from facenym.watermark.carrier import Carrier
from facenym.watermark.encoder import embed_watermark
from facenym.watermark.signatures import MAX_P_VALUE, compute_signature

_SIGNIFICANCE_LEVELS = [0.3, 0.1, 0.01, 1e-3, 1e-4, MAX_P_VALUE]
_OTHER_KEY_INTERVAL = 5
"""Every fifth face is also tested with a watermark under a random key."""
_NOTE = (
    "The fraction of faces whose best match among {:,} releases has at most this p-value."
    " The bound holds if no fraction exceeds its column's level."
)


def run_audit(dataset: Dataset, study: Study, track_progress: ProgressTracker) -> AuditResult:
    """Match each main face of `dataset` against `study.releases` unrelated releases, and tabulate the p-values."""
    p_values, result = defaultdict(list), AuditResult()
    with open_temporary_facenym() as nym:
        pipeline, run = PipelineAdapter(nym), nym.run(Options())
        first = next(
            filter(
                None,
                (anonymize_with_original(run, image, "one") for image in dataset.iter_images() if image is not None),
            ),
            None,
        )
        if first is None:
            raise UsageError(f"{dataset.directory} has no face that can be replaced")
        batches = add_decoy_releases(nym.vault, first.release.identity, study.releases)
        list(track_progress(batches, "filling the vault", -(-study.releases // DECOY_BATCH_SIZE)))
        for index, image in enumerate(track_progress(dataset.iter_images(), "decoding", len(dataset.files))):
            faces = [] if image is None else pipeline.detect_faces(image)
            if not faces or (mesh := faces[0].surface) is None:
                continue
            p_values["real faces"].append(pipeline.compute_best_p_value(image, mesh))
            if index % _OTHER_KEY_INTERVAL == 0:
                secret, marked = os.urandom(32), image.copy()
                embed_watermark(Carrier(secret), marked, mesh, compute_signature(secret, "", "", None, None))
                p_values["marked under other keys"].append(pipeline.compute_best_p_value(marked, mesh))
    rows: TableRows = {}
    for name, values in p_values.items():
        fractions = {f"{level:g}": float(np.mean(np.less_equal(values, level))) for level in _SIGNIFICANCE_LEVELS}
        rows[name] = {"faces": len(values), **fractions, "least": float(min(values))}
    result.add_table("False traces", _NOTE.format(study.releases), rows)
    return result
