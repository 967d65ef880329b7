"""The output paths of label files under `--rename`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from facenym.media.paths import FileJob
from facenym.pipelines.datasets.labels.discovery import LabelFile
from facenym.pipelines.datasets.pseudonymizer import Pseudonymizer
from facenym.pipelines.datasets.vocabulary import is_layout_name


def rename_labels(
    labels: Sequence[LabelFile], jobs: Sequence[FileJob], renamed_jobs: Sequence[FileJob], pseudonymizer: Pseudonymizer
) -> list[LabelFile]:
    """Return `labels` with targets that pair with `renamed_jobs` as their sources paired with `jobs`."""
    targets_by_source = {job.source: (job.target, new.target) for job, new in zip(jobs, renamed_jobs, strict=True)}
    directories = {
        directory: new_directory
        for target, new_target in targets_by_source.values()
        for directory, new_directory in zip(target.parents, new_target.parents, strict=True)
    }

    def rename_directory(directory: Path, image_directories: dict[str, str], salt_path: Path) -> Path:
        if directory in directories:
            return directories[directory]
        name = image_directories.get(directory.name) or directory.name
        if directory.name not in image_directories and not is_layout_name(name):
            name = pseudonymizer.directory_pseudonyms.get(name) or pseudonymizer.get_name_pseudonym(name, salt_path)
        return rename_directory(directory.parent, image_directories, salt_path) / name

    def rename_label(label: LabelFile) -> LabelFile:
        image_directories, stem = {}, label.target.stem
        if label.image_source:
            target, new_target = targets_by_source[label.image_source]
            image_directories = dict(zip(target.parent.parts, new_target.parent.parts, strict=True))
            stem = new_target.stem
        elif not is_layout_name(stem):
            name, separator, split = stem.rpartition("_")  # VOC lists a class's images in CLASS_SPLIT.txt
            name, split = (name, separator + split) if name and is_layout_name(split) else (stem, "")
            pseudonym = pseudonymizer.directory_pseudonyms.get(name)
            stem = (pseudonym or pseudonymizer.get_name_pseudonym(name, label.source)) + split
        directory = rename_directory(label.target.parent, image_directories, label.source)
        return replace(label, target=directory / (stem + label.target.suffix))

    return [*map(rename_label, labels)]
