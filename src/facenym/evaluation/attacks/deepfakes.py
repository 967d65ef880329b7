"""The `deepfakes` protocol: the accuracy of `facenym detect`."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from facenym.analysis.synthetic_score import MIN_SYNTHETIC_SCORE, SyntheticFaceScorer
from facenym.evaluation.attacks.distortions import compress_image, resize_image
from facenym.evaluation.dataset import Dataset
from facenym.evaluation.methods import open_temporary_facenym, read_external_output
from facenym.evaluation.metrics import compute_auc
from facenym.evaluation.pipeline_adapter import PipelineAdapter
from facenym.evaluation.progress import ProgressTracker
from facenym.evaluation.releases import anonymize_with_original
from facenym.evaluation.reports.audit_result import AuditResult, TableRows
from facenym.evaluation.study import Study
from facenym.pipelines.options import Options

_DEGRADATIONS = {"JPEG 95": (1, 95), "0.8 of the size, JPEG 75": (0.8, 75), "0.6 of the size, JPEG 50": (0.6, 50)}
"""The scale and the JPEG quality of each."""


def run_audit(dataset: Dataset, study: Study, track_progress: ProgressTracker) -> AuditResult:
    """Score the real faces of `dataset`, and their replacements by `study.generators` and `study.others`."""
    scores: dict[tuple[str, str], list[float]] = defaultdict(list)
    with open_temporary_facenym() as nym:
        # An issued identity keeps its generator, so each generator needs a context of its own.
        runs = {name: nym.run(Options(generator=name, context=name)) for name in study.generators}
        pipeline = PipelineAdapter(nym)
        detector = SyntheticFaceScorer(nym.analyzer)
        external = [read_external_output(Path(directories[0]), dataset) for directories in study.others.values()]
        samples = zip(dataset.people, dataset.iter_images(), *external, strict=True)
        for person, source, *external_images in track_progress(samples, "faces", len(dataset.files)):
            images = {"real": source, **dict(zip(study.others, external_images, strict=True))}
            for name, run in runs.items() if source is not None else []:
                if output := anonymize_with_original(run, source, str(person)):
                    images |= {name: output.image, f"{name} without its mark": output.unmarked_image}
            for name, image in images.items():
                for degradation, (scale, quality) in _DEGRADATIONS.items() if image is not None else []:
                    for face in pipeline.detect_faces(compress_image(resize_image(image, scale), "JPEG", quality))[:1]:
                        scores[name, degradation].append(detector(face.image, face.points))
    rows: TableRows = {}
    for (name, degradation), values in sorted(scores.items()):
        positive_rate = float(np.mean(np.greater_equal(values, MIN_SYNTHETIC_SCORE)))
        row = rows[f"{name}: {degradation}"] = {"faces": len(values), "looks drawn": positive_rate}
        if name != "real":
            row["AUC"] = compute_auc(np.array(values), np.array(scores["real", degradation]))
    result = AuditResult()
    result.add_table("Detection", "Real and synthetic faces get the same resizing and compression.", rows)
    return result
