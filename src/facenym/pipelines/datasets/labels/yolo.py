"""YOLO labels and data set descriptions, and the text files that list a split's images or the classes."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from facenym.media.paths import FileJob, get_absolute_path
from facenym.media.tables import decode_text
from facenym.pipelines.datasets.labels.editor import LabelEditor
from facenym.pipelines.datasets.labels.references import split_reference

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_ROW_PATTERN = re.compile(rf"\S+(?:\s+{_NUMBER}){{4,}}(?:\s*#.*)?|#.*")
_NUMBERS_PATTERN = re.compile(r"[-+.\deE\s]+")
_FLAGGED_IMAGE_PATTERN = re.compile(r"(.*?\S)((?:\s+-?\d+){1,2})")
"""A line of a VOC image set, such as "2008_000002 -1"."""
_SPLIT_KEYS = frozenset(["train", "val", "valid", "validation", "test", "minival"])


def read_lines(content: bytes) -> list[str]:
    """Return the stripped lines of the text `content` that are not empty."""
    return [stripped for line in decode_text(content).splitlines() if (stripped := line.strip())]


def _encode_lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")


def is_yolo_label(content: bytes) -> bool:
    """Return whether each line of `content` has a class and at least four numbers: a box, a polygon or a pose."""
    return all(map(_ROW_PATTERN.fullmatch, read_lines(content)))


def edit_yolo_label(content: bytes, editor: LabelEditor, _job: FileJob) -> bytes:
    """Return the rows of `content` with every number as it was written."""
    lines = read_lines(content)
    return _encode_lines([x if _NUMBERS_PATTERN.fullmatch(x) else editor.scrubber.scrub_text(x) for x in lines])


def edit_class_list(content: bytes, editor: LabelEditor) -> bytes:
    """Return the class names in `content`, in their order, with pseudonyms for people."""
    return _encode_lines([editor.scrubber.scrub_text(line) for line in decode_text(content).splitlines()])


def split_image_line(line: str) -> list[tuple[str, str]]:
    """Return the readings of `line` as an image and its trailing flags, the one without flags first."""
    match = _FLAGGED_IMAGE_PATTERN.fullmatch(line)
    return [(line, ""), (match[1], match[2])] if match else [(line, "")]


def edit_image_list(content: bytes, editor: LabelEditor) -> bytes:
    """Return the published images among those that `content` lists, sorted by their new names."""
    lines = []
    for line in read_lines(content):
        readings = split_image_line(line)
        reference, flags = next((x for x in readings if editor.images.find_job(x[0], editor.source)), readings[0])
        if job := editor.find_published_job(reference):
            lines.append(editor.format_reference(reference, job) + flags)
    return _encode_lines(sorted(lines))


def is_description(content: bytes) -> bool:
    """Return whether `content` is meant as the YAML description of an Ultralytics data set."""
    keys = set(re.findall(r"^(\w+)\s*:", decode_text(content), re.MULTILINE))
    return bool(keys & {"names", "nc"} and keys & _SPLIT_KEYS)


def edit_description(content: bytes, editor: LabelEditor) -> bytes:
    """Return the YAML `content` with its splits relative to the new file, and without names."""
    document: dict[str, Any] = yaml.safe_load(decode_text(content))
    base_directory, edited = editor.source.parent / str(document.get("path") or ""), dict[str, Any]()
    for key, value in document.items():
        if key == "path":
            edited[key] = ""  # Ultralytics then resolves the splits against the directory of this file
        elif key in _SPLIT_KEYS and isinstance(value, str):
            edited[key] = _edit_path(value, base_directory, editor)
        elif key in _SPLIT_KEYS and isinstance(value, list):
            edited[key] = [_edit_path(str(item), base_directory, editor) for item in value]
        else:
            edited |= editor.edit_value({key: value})
    return yaml.safe_dump(edited, sort_keys=False, allow_unicode=True).encode()


def edit_darknet_data(content: bytes, editor: LabelEditor) -> bytes:
    """Return the `key = value` lines of a Darknet `.data` file with new paths."""
    pairs = [line.partition("=") for line in read_lines(content) if not line.startswith("#")]
    return _encode_lines(
        [f"{key.strip()} = {_edit_path(value.strip(), editor.source.parent, editor)}" for key, _, value in pairs]
    )


def _edit_path(reference: str, base_directory: Path, editor: LabelEditor) -> str:
    """Exported data sets often have paths from another machine, so their ends are tried beside the label too."""
    parts = split_reference(reference)
    trailing_paths = (editor.source.parent.joinpath(*parts[start:]) for start in range(len(parts)))
    for path in base_directory / reference, *trailing_paths:
        if target := editor.path_targets.get(get_absolute_path(path)):
            return Path(os.path.relpath(target, editor.target.parent)).as_posix()
    return "/".join(map(editor.scrubber.scrub_person, parts[-2:])) if "/" in reference else editor.edit_text(reference)
