"""Writing the labels of a finished run."""

import logging
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path

import yaml

from facenym.errors import InputError
from facenym.media.images import open_image
from facenym.media.paths import FileJob, get_absolute_path, get_file_id
from facenym.pipelines.datasets.derived_files import DerivedFileWriter
from facenym.pipelines.datasets.labels import coco, voc, yolo
from facenym.pipelines.datasets.labels.discovery import LabelFile
from facenym.pipelines.datasets.labels.editor import LabelEditor
from facenym.pipelines.datasets.labels.names import NameScrubber
from facenym.pipelines.datasets.labels.references import ImageIndex
from facenym.pipelines.datasets.pseudonymizer import Pseudonymizer
from facenym.pipelines.results import FileResult

log = logging.getLogger(__name__)

_IMAGE_LABEL_EDITORS: dict[str, Callable[[bytes, LabelEditor, FileJob], bytes]] = {
    "voc": voc.edit_voc,
    "mask": voc.edit_mask,
    "yolo": yolo.edit_yolo_label,
}
_SHARED_LABEL_EDITORS: dict[str, Callable[[bytes, LabelEditor], bytes]] = {
    "coco": coco.edit_coco,
    "description": yolo.edit_description,
    "darknet": yolo.edit_darknet_data,
    "classes": yolo.edit_class_list,
    "images": yolo.edit_image_list,
}
_PARSE_ERRORS = AttributeError, LookupError, OSError, RecursionError, SyntaxError, TypeError, ValueError, yaml.YAMLError


def write_labels(
    labels: Sequence[LabelFile],
    jobs: Sequence[FileJob],
    published_sources: Container[Path],
    person_names: Sequence[str],
    pseudonymizer: Pseudonymizer,
    file_writer: DerivedFileWriter,
    protected_ids: Container[object],
) -> Iterator[FileResult]:
    """Write those of `labels` that describe `published_sources`, and yield a result for each one that fails.

    `person_names` are replaced in their text, as are the names that `pseudonymizer` has replaced in paths.
    """
    images, jobs_by_source = ImageIndex(jobs), {job.source: job for job in jobs}
    path_targets, written_targets = _map_paths([*jobs, *labels], pseudonymizer.root), set()
    pseudonyms = (_map_unique_stems(jobs) | pseudonymizer.directory_pseudonyms) if file_writer.options.rename else {}
    scrubber = NameScrubber(pseudonyms, person_names, lambda name: pseudonymizer.get_name_pseudonym(name, label.source))
    for label in sorted(labels, key=lambda label: label.target):
        if label.image_source and label.image_source not in published_sources:
            continue
        editor = LabelEditor(
            label.source, label.target, pseudonymizer.root, images, published_sources, path_targets, scrubber
        )
        try:
            if get_file_id(label.target) in protected_ids:
                raise InputError(f"its output {label.target} is one of the inputs, which are never overwritten")
            if label.target in written_targets:
                raise InputError(f"{label.target} already exists; another label file has the same output")
            content = _edit_label(label, editor, jobs_by_source[label.image_source] if label.image_source else None)
            file_writer.write_file(label.target, content)
        except InputError as error:
            yield FileResult(label.source, error=str(error))
        else:
            written_targets.add(label.target)
            _log_mismatches(editor)


def _edit_label(label: LabelFile, editor: LabelEditor, job: FileJob | None) -> bytes:
    try:
        content = label.source.read_bytes()
        if job:
            return _IMAGE_LABEL_EDITORS[label.format](content, editor, job)
        return _SHARED_LABEL_EDITORS[label.format](content, editor)
    except _PARSE_ERRORS as error:
        cause = f"no field {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(f"not a valid {label.format} label file ({cause})") from error


def _map_paths(files: Sequence[FileJob | LabelFile], root: Path) -> dict[Path, Path]:
    """Return the output of each of `files` and of its directories up to `root`, by absolute source path."""
    path_targets = {}
    for file in files:
        source, target = get_absolute_path(file.source), file.target
        while source not in path_targets and (target == root or root in target.parents):
            path_targets[source], source, target = target, source.parent, target.parent
    return path_targets


def _map_unique_stems(jobs: Sequence[FileJob]) -> dict[str, str]:
    """Return the pseudonym of each source stem. One that several files have maps to "", and gets its own."""
    counts = Counter(job.source.stem for job in jobs)
    stems = {job.source.stem: job.target.stem if counts[job.source.stem] == 1 else "" for job in jobs}
    return dict(sorted(stems.items()))


def _log_mismatches(editor: LabelEditor) -> None:
    if dropped := editor.dropped_references:
        message = "%s: %d of its images have no output, and were left out with their annotations, such as %r"
        log.warning(message, editor.source, len(dropped), dropped[0])
    for job, (width, height) in editor.label_sizes_wh.items():
        if width != height and _read_image_size(job.target) == (str(height).strip(), str(width).strip()):
            message = "%s: %s is written upright, but is labelled as %sx%s; check that its labels follow the EXIF tag"
            log.warning(message, editor.source, job.source, width, height)


def _read_image_size(path: Path) -> tuple[str, ...]:
    try:
        with open_image(path) as image:
            return tuple(map(str, image.size))
    except InputError:  # a video
        return ()
