"""The edits that all label formats share: image references, directories and free text."""

import os
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from facenym.media.formats import MEDIA_SUFFIXES
from facenym.media.paths import FileJob, get_absolute_path
from facenym.pipelines.datasets.labels.names import NameScrubber, is_person_field, is_sensitive_field
from facenym.pipelines.datasets.labels.references import ImageIndex, split_reference
from facenym.pipelines.datasets.vocabulary import is_generic_text

_GEOMETRY_FIELDS = frozenset(["bbox", "keypoints", "segmentation", "skeleton"])
"""These are not edited, unless they hold text such as the path of a mask."""
_SCHEMA_FIELDS_TEXT = """
area attributes caption categories category_id date_captured description file_name height id image_id info iscrowd
license licenses name nc num_keypoints path score size supercategory url version width year
"""
_SCHEMA_FIELDS = frozenset(_SCHEMA_FIELDS_TEXT.split())
_CLASS_FIELDS = frozenset(["categories", "names"])
"""In these, `name` is a class and not a person, unless its `supercategory` says so."""


@dataclass
class LabelEditor:
    """Edits the values of the label file `source`, which is written to `target` under the output directory `root`."""

    source: Path
    target: Path
    root: Path
    images: ImageIndex
    published_sources: Container[Path]
    path_targets: Mapping[Path, Path]
    """The output of each directory and label file, by its absolute path."""
    scrubber: NameScrubber
    dropped_references: list[str] = field(default_factory=list)
    """The images that the label lists and the output lacks."""
    label_sizes_wh: dict[FileJob, tuple[Any, Any]] = field(default_factory=dict)
    """The image sizes that the label states."""

    def find_published_job(self, reference: str) -> FileJob | None:
        """Return the job of the image `reference` if it has an output. Otherwise record it as dropped."""
        job = self.images.find_job(reference, self.source)
        if job and job.source in self.published_sources:
            return job
        self.dropped_references.append(reference)
        return None

    def format_reference(self, reference: str, job: FileJob) -> str:
        """Return the output of `job` in the form of `reference`: with as many directories, and a suffix if it has."""
        target, root = get_absolute_path(job.target), get_absolute_path(self.root)
        if reference.startswith(("./", "../")):
            return "./" + Path(os.path.relpath(target, self.target.parent)).as_posix()
        parts = split_reference(reference)
        has_suffix = parts[-1] != job.source.stem or not job.source.suffix
        new_parts = (target if has_suffix else target.with_suffix("")).parts
        depth = len(new_parts) - len(root.parts) if root in target.parents else 1
        return "/".join(new_parts[-min(len(parts), depth) :])

    def edit_text(self, text: str, job: FileJob | None = None) -> str:
        """Return `text` without names. A path or URL of an image becomes that of `job`, since it finds the source."""
        path = unquote(text).partition("?")[0].strip()
        if "." + path.rpartition(".")[2].lower() in MEDIA_SUFFIXES:
            is_url = "://" in path
            named_job = job if job and split_reference(path)[-1] == job.source.name else None
            if job := named_job or self.images.find_job(path, self.source) or (job if is_url else None):
                return job.target.name if is_url else self.format_reference(path, job)
            if not is_generic_text(stem := path.rpartition(".")[0]) and (is_url or " " not in path or "/" in path):
                return self.scrubber.scrub_person(stem) + path[len(stem) :]
        return self.scrubber.scrub_text(text)

    def edit_value(self, value: Any, job: FileJob | None = None, is_person: bool = False, parent_key: str = "") -> Any:
        """Return the JSON or YAML `value` with all its text edited. `is_person` is set inside a person's field."""
        if isinstance(value, str):
            return self.scrubber.scrub_person(value) if is_person else self.edit_text(value, job)
        if isinstance(value, list):
            return [self.edit_value(item, job, is_person, parent_key) for item in value]
        if not isinstance(value, dict):
            return value
        edited = {}
        is_attribute = isinstance(value.get("name"), str) and "value" in value  # {"name": "pose", "value": "left"}
        is_object_class = parent_key in _CLASS_FIELDS and not is_person_field(str(value.get("supercategory")))
        for key, item in value.items():
            if key == "counts" or (key in _GEOMETRY_FIELDS and not isinstance(item, str)):
                edited[key] = item
                continue
            field_name = value["name"] if is_attribute and key == "value" else str(key)
            if is_sensitive_field(field_name):
                continue
            is_class_name = key == "name" and (is_attribute or is_object_class)
            holds_person = (is_person or is_person_field(field_name)) and not is_class_name
            is_fixed_key = not isinstance(key, str) or key in _SCHEMA_FIELDS
            new_key = key if is_fixed_key else self.scrubber.scrub_known_names(key)
            edited[new_key] = self.edit_value(item, job, holds_person, str(key))
        return edited
