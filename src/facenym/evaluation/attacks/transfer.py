"""The `transfer` protocol: FIVA's face swap, which renders one person's identity on another's image."""

from collections import defaultdict

import numpy as np

from facenym.errors import UsageError
from facenym.evaluation.dataset import Dataset
from facenym.evaluation.methods import open_temporary_facenym
from facenym.evaluation.metrics.recognizers import EvaluationRecognizer
from facenym.evaluation.pipeline_adapter import PipelineAdapter
from facenym.evaluation.progress import ProgressTracker
from facenym.evaluation.reports.audit_result import AuditResult
from facenym.evaluation.reports.figures import make_thumbnail
from facenym.evaluation.study import Study
from facenym.landmarks import get_five_points
from facenym.types import Traits

_FIGURE_SWAP_COUNT = 8
_NOTE = (
    "One image of each person is the target for the next person's identity. Retrieval is the fraction whose nearest"
    " real face is the source's. Sex and group are model-labeled, and counted where target and source differ in them."
)


def run_audit(dataset: Dataset, study: Study, track_progress: ProgressTracker) -> AuditResult:
    """Swap identities between the people of `dataset` with each of `study.generators`, and measure retrieval."""
    result, rows, recognizers = AuditResult(), {}, [*map(EvaluationRecognizer, study.recognisers)]
    dataset = dataset.select(np.unique(dataset.people, return_index=True)[1])
    with open_temporary_facenym() as nym:
        pipeline, images = PipelineAdapter(nym), (image for image in dataset.iter_images() if image is not None)
        faces = [
            face for image in images for face in pipeline.detect_faces(image)[:1] if not face.in_place_cover_reason
        ]
        if len(faces) < 2:
            raise UsageError(f"{dataset.directory} must contain at least two people")
        pairs = [*zip(faces, faces[1:] + faces[:1], strict=True)]
        galleries = [np.array([model(source.image, source.points) for _, source in pairs]) for model in recognizers]
        for name in study.generators:
            scores, columns = defaultdict(list), []
            for index, (target, source) in enumerate(track_progress(pairs, name, len(pairs))):
                image, mesh = pipeline.swap_identity(name, target, source)
                keypoints = get_five_points(mesh)
                for model, gallery in zip(recognizers, galleries, strict=True):
                    scores[f"retrieval, {model.name}"].append((gallery @ model(image, keypoints)).argmax() == index)
                traits = pipeline.estimate_traits(image, keypoints), target.features[1], source.features[1]
                swap_labels, target_labels, source_labels = map(_classify_traits, traits)
                for trait, label in target_labels.items():
                    scores[f"target's {trait} kept"] += [swap_labels[trait] == label] * (label != source_labels[trait])
                if index < _FIGURE_SWAP_COUNT:
                    columns.append(np.vstack([*map(make_thumbnail, (target.image, source.image, image))]))
            rows[name] = {"swaps": len(pairs), **{metric: float(np.mean(x)) for metric, x in scores.items() if x}}
            result.images[f"{name}: target, source, watermarked swap"] = np.hstack(columns)
    result.add_table("Identity transfer", _NOTE, rows)
    return result


def _classify_traits(traits: Traits) -> dict[str, int]:
    return {"sex": int(traits.feminine > 0.5), "group": int(traits.groups.argmax())}
