"""What a run over files does before and after them: pseudonymous paths, labels and the manifest."""

import os
from collections.abc import Container, Sequence
from pathlib import Path

from facenym.errors import UsageError
from facenym.media.paths import FileJob, get_file_id, get_input_target, is_same_file, plan_jobs
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.datasets.derived_files import DerivedFileWriter
from facenym.pipelines.datasets.labels.discovery import find_labels
from facenym.pipelines.datasets.labels.targets import rename_labels
from facenym.pipelines.datasets.pseudonymizer import Pseudonymizer
from facenym.pipelines.results import FileResult


class Publication:
    """The `jobs` and `labels` for writing `inputs` to `output` under `run`."""

    def __init__(self, run: Run, inputs: Sequence[Path], output: Path | None):
        self._run, self._file_writer = run, DerivedFileWriter(run.vault.releases, run.options)
        self.labels = find_labels(inputs, output) if run.options.mode == "inplace" else []
        self.jobs = plan_jobs(inputs, output, {label.source for label in self.labels}, run.options.codec)
        is_file_output = any(job.target == output for job in self.jobs)
        if run.options.rename and (output is None or is_file_output):
            raise UsageError("--rename chooses the file names, so -o must give an output directory")
        if output is None and len(inputs) == 1:
            output, is_file_output = get_input_target(inputs[0], 1, None), not inputs[0].is_dir()
        root = Path() if output is None else output.parent if is_file_output else output
        self._pseudonymizer = Pseudonymizer(run.vault, run.options.context, root)

    def rename_jobs(self, jobs: Sequence[FileJob]) -> Sequence[FileJob]:
        """Return `jobs`, which have their `person_name`, with pseudonymous targets if the run renames."""
        if not self._run.options.rename:
            return jobs
        report = self._run.options.report
        if report is not None and Path(report).resolve().is_relative_to(self._pseudonymizer.root.resolve()):
            raise UsageError(f"the report {report} shows real names, so with --rename it must be outside the output")
        renamed_jobs = self._pseudonymizer.rename_jobs(jobs)
        self.labels = rename_labels(self.labels, jobs, renamed_jobs, self._pseudonymizer) if jobs else []
        return renamed_jobs

    def check_manifest_path(self, jobs: Sequence[FileJob], protected_ids: Container[object]) -> None:
        """Raise UsageError if the run's manifest cannot be written, or would replace another file of the run."""
        if self._run.options.manifest is None:
            return
        path = Path(self._run.options.manifest)
        if get_file_id(path) in protected_ids:
            raise UsageError(f"the manifest {path} is one of the inputs, which are never overwritten")
        if is_same_file(path, [*(job.target for job in jobs), *(label.target for label in self.labels)]):
            raise UsageError(f"the manifest {path} is also one of the outputs")
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not (directory.is_dir() and os.access(directory, os.W_OK)):
            raise UsageError(f"the manifest {path} must be a file in a writable directory")
        if not self._file_writer.can_write(path):
            raise UsageError(f"{path} already exists; --overwrite replaces it")

    def write_files(
        self, jobs: Sequence[FileJob], results: Sequence[FileResult], protected_ids: Container[object]
    ) -> list[FileResult]:
        """Write the labels and the manifest of the finished `jobs`, and return a result for each label that failed."""
        options, pseudonymizer, failures = self._run.options, self._pseudonymizer, list[FileResult]()
        if self.labels:
            from facenym.pipelines.datasets.labels.writer import write_labels

            published_sources = {result.file for result in results if result.output}
            person_names = [name for name, _, _ in self._run.vault.names.list_names()]
            arguments = published_sources, person_names, pseudonymizer, self._file_writer, protected_ids
            failures += write_labels(self.labels, jobs, *arguments)
        if options.manifest is not None:
            from facenym.pipelines.datasets.manifest import encode_manifest

            if not options.rename:
                pseudonymizer.add_jobs(jobs)
            self._file_writer.write_file(Path(options.manifest), encode_manifest(self._run, results, pseudonymizer))
        pseudonymizer.link_people(results)
        return failures
