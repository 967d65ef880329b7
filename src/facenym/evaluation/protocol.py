"""The entry point of an evaluation, and the `faces` protocol."""

import json
import math
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from facenym.atomic import atomic_write_bytes
from facenym.errors import UsageError
from facenym.evaluation.dataset import STILL_IMAGE, Dataset, load_dataset
from facenym.evaluation.methods import Method, build_methods, open_temporary_facenym
from facenym.evaluation.metrics.demographics import assign_groups, read_labels
from facenym.evaluation.metrics.measurements import BOX_COLUMNS, FaceMeasurer, Measurements
from facenym.evaluation.metrics.scores import Scorer
from facenym.evaluation.pipeline_adapter import PipelineAdapter
from facenym.evaluation.progress import ProgressTracker
from facenym.evaluation.reports.figures import build_contact_sheet, build_paper_figures, make_thumbnail
from facenym.evaluation.study import Study
from facenym.pipelines.options import Options
from facenym.types import Array, Image

_AUDIT_MODULES = {"watermark": "robustness", "accidents": "false_traces", "ownership": "impostors"}
"""The modules in `attacks` that are not named after their protocol."""
_CONTACT_SHEET_FACE_COUNT = 24


def evaluate(
    folder: str | Path, output: str | Path, study: Study | None = None, track_progress: ProgressTracker | None = None
) -> dict[str, Any]:
    """Run `study` on the media in `folder`, write results.json and report.html to `output`, and return the results."""
    from facenym.evaluation.reports import rendering  # `from facenym import *` must work without the extra

    study, track_progress = study or Study(), track_progress or (lambda items, *_: items)
    results_path, report_path = Path(output, "results.json"), Path(output, "report.html")
    if not study.overwrite and (results_path.exists() or report_path.exists()):
        raise UsageError(f"{output} already contains an evaluation; --overwrite replaces it")
    dataset = load_dataset(Path(folder), study, Path(output))
    Path(output).mkdir(parents=True, exist_ok=True)
    if study.protocol == "faces":
        results, contact_sheets, figures = _evaluate_faces(dataset, study, track_progress)
        html = rendering.render_faces_report(results, contact_sheets, figures)
    else:
        module = import_module(f"facenym.evaluation.attacks.{_AUDIT_MODULES.get(study.protocol, study.protocol)}")
        audit = module.run_audit(dataset, study, track_progress)
        results = {"folder": Path(folder).resolve().name, "protocol": study.protocol, "tables": audit.tables}
        html = rendering.render_audit_report(results := _replace_nan(results), audit)
    atomic_write_bytes(results_path, json.dumps(results, indent=1).encode())
    atomic_write_bytes(report_path, html.encode(errors="backslashreplace"))
    return results


def _evaluate_faces(
    full_dataset: Dataset, study: Study, track_progress: ProgressTracker
) -> tuple[dict[str, Any], dict[str, Image], dict[str, Image]]:
    """Return the results, each method's contact sheet, and the paper's figures."""
    methods = build_methods(study)
    labels = None if study.labels is None else _load_labels(full_dataset, Path(study.labels))
    with open_temporary_facenym(detector=study.detector) as nym:
        measurer, image_count = FaceMeasurer(PipelineAdapter(nym), study), len(full_dataset.files)
        real = measurer(track_progress(full_dataset.iter_images(), "real photos", image_count), image_count)
        usable = np.flatnonzero(real.detected == 1)
        if len(set(full_dataset.people[usable])) < 2:
            raise UsageError(f"{full_dataset.directory} must contain at least two people, with a subdirectory for each")
        dataset, real = full_dataset.select(usable), real.select(usable)
        groups = assign_groups(real.traits if labels is None else labels[usable], real.skin_tones)
        scorer = Scorer(real, dataset, groups)
        scores, contact_sheets = {"real photos": scorer([])}, {}
        for method in methods:
            outputs, contact_sheets[method.name] = _measure_method(method, dataset, real, measurer, track_progress)
            scores[method.name] = scorer(outputs)
    results = {
        "folder": dataset.directory.resolve().name,
        "photos": len(usable),
        "people": len(set(dataset.people)),
        "pairs": None if dataset.pairs is None else len(dataset.pairs),
        "left_out": sorted(map(str, {*full_dataset.files} - {*dataset.files})),
        "labels": study.labels and Path(study.labels).name,
        "judges": {x.name: {"file": x.filename, "threshold": scorer.thresholds[x.name]} for x in measurer.recognizers},
        "methods": scores,
    }
    figures = {}
    if study.modes and study.samplers and study.sampler_generator and real.angles.shape[1] > 1:
        poses = np.column_stack([real.angles[:, 2], np.linalg.norm(real.expressions, axis=1)])
        poses[dataset.frame_indices != STILL_IMAGE] = np.nan  # Options.drive takes only still images
        options = Options(
            mode="portrait", generator=study.sampler_generator, sampler=study.samplers[0], traits=study.traits
        )
        figures = build_paper_figures(dataset, real.locations, poses, options)
    return _replace_nan(results), contact_sheets, figures


def _load_labels(dataset: Dataset, path: Path) -> Array:
    """Return a row of `Traits` per sample. The table's file names may be relative to any ancestor directory."""
    labels, rows = {Path(name).parts: traits.to_row() for name, traits in read_labels(path).items()}, []
    for file in dataset.files:
        parts = (dataset.directory.resolve() / file).parts
        if not (matches := [labels[parts[start:]] for start in range(len(parts)) if parts[start:] in labels]):
            raise UsageError(f"{path} has no row for {file}")
        rows.append(matches[0])
    return np.array(rows)


def _measure_method(
    method: Method, dataset: Dataset, real: Measurements, measurer: FaceMeasurer, track_progress: ProgressTracker
) -> tuple[list[Measurements], Image]:
    """Return the measurements of the output of `method` under each key, and a contact sheet for the first key."""
    image_count, outputs = len(dataset.files), []
    sheet_indices = np.unique(np.linspace(0, image_count - 1, _CONTACT_SHEET_FACE_COUNT).astype(int))
    thumbnails: list[Image] = []

    def collect_thumbnails(images: Iterable[Image | None]) -> Iterator[Image | None]:
        for index, image in enumerate(images):
            if index in sheet_indices and len(thumbnails) < len(sheet_indices):
                thumbnails.append(make_thumbnail(image, real.locations[index]))
            yield image

    for key_index, anonymize in enumerate(method.anonymizers):
        images = collect_thumbnails(anonymize(dataset, real.locations[:, BOX_COLUMNS]))
        tracked = track_progress(images, method.name + ", second key" * key_index, image_count)
        outputs.append(measurer(tracked, image_count, real.locations, with_features=key_index == 0))
    sources, locations = dataset.select(sheet_indices).iter_images(), real.locations[sheet_indices]
    return outputs, build_contact_sheet([*map(make_thumbnail, sources, locations, strict=True)], thumbnails)


def _replace_nan(value: Any) -> Any:
    """Return `value` with None for each NaN in its nested dictionaries, because JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value
