"""Finding the label files among the inputs, and the format of each."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from facenym.errors import InputError
from facenym.media.formats import MEDIA_SUFFIXES
from facenym.media.paths import FileJob, get_input_target, walk_files
from facenym.pipelines.datasets.labels.references import ImageIndex

type LabelFormat = Literal["coco", "voc", "mask", "yolo", "description", "darknet", "classes", "images"]

_TEXT_SUFFIXES = frozenset([".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".data", ".labels"])
_MASK_DIRECTORIES = frozenset(["SegmentationClass", "SegmentationObject"])
_CLASS_LIST_NAMES = frozenset(["classes.txt", "labels.txt", "labelmap.txt", "predefined_classes.txt"])
_SAMPLED_LINE_COUNT = 100


@dataclass(frozen=True)
class LabelFile:
    """A label file, and its output path before any renaming."""

    source: Path
    target: Path
    format: LabelFormat
    image_source: Path | None = None
    """The one image that it describes, in the formats with a file for each."""


def find_labels(inputs: Sequence[Path], output: Path | None) -> list[LabelFile]:
    """Return the label files in `inputs`, or beside an input file. A malformed one is included, and fails later."""
    targets: dict[Path, Path] = {}
    for path in inputs:
        target = get_input_target(path, len(inputs), output)
        if path.is_dir():
            targets |= {file: target / file.relative_to(path) for file in walk_files(path, output)}
        else:
            sidecars = (path.with_suffix(suffix) for suffix in (".txt", ".xml"))
            targets |= {file: target.with_suffix(file.suffix) for file in sidecars if file.is_file()} | {path: target}
    candidates = {source: target for source, target in targets.items() if _is_candidate(source)}
    if not candidates:
        return []
    media = (source for source in targets if source.suffix.lower() in MEDIA_SUFFIXES and source not in candidates)
    images, labels = ImageIndex(FileJob(source, targets[source]) for source in media), []
    for source, target in candidates.items():
        with suppress(OSError, UnicodeError):
            if source.is_file() and (identified := _identify_format(source, images)):
                label_format, job = identified
                labels.append(LabelFile(source, target, label_format, job.source if job else None))
    return labels


def _is_candidate(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in _TEXT_SUFFIXES or (suffix == ".png" and path.parent.name in _MASK_DIRECTORIES)


def _identify_format(source: Path, images: ImageIndex) -> tuple[LabelFormat, FileJob | None] | None:
    from facenym.pipelines.datasets.labels import coco, voc, yolo  # most runs have no labels, and need no parser

    content, job = source.read_bytes(), images.find_paired_job(source)
    match source.suffix.lower():
        case ".json" if coco.is_coco(content):
            return "coco", None
        case ".xml" if voc.is_voc(content):
            with suppress(InputError, SyntaxError):
                job = job or images.find_job(voc.read_image_reference(content), source)
            return ("voc", job) if job else None
        case ".png":
            return ("mask", job) if job else None
        case ".yaml" | ".yml" if yolo.is_description(content):
            return "description", None
        case ".data" if b"classes" in content:
            return "darknet", None
        case ".names" | ".labels":
            return "classes", None
        case ".txt" if source.name in _CLASS_LIST_NAMES and not job:
            return "classes", None
        case ".txt" if job and yolo.is_yolo_label(content):
            return "yolo", job
        case ".txt" if not job:
            lines = yolo.read_lines(content)[:_SAMPLED_LINE_COUNT]
            found_count = sum(any(images.has_reference(x) for x, _ in yolo.split_image_line(line)) for line in lines)
            if "ImageSets" in source.parts or 2 * found_count > len(lines) or (found_count and "." in lines[0]):
                return "images", None
    return None
