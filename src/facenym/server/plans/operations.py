"""Analyzing and rendering a plan, as jobs."""

import shutil
import zipfile
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from facenym.api import Facenym
from facenym.atomic import atomic_write_bytes
from facenym.errors import InputError
from facenym.pipelines.options import Options
from facenym.pipelines.plans.serialization import PLAN_FILE_MODE
from facenym.pipelines.plans.stored_plan import StoredPlan
from facenym.pipelines.results import FileProgressCallback, FileResult, ProgressFractionCallback
from facenym.server.models import Delivery
from facenym.server.plans.repository import MEDIA_DIRECTORY_NAME, PlanEntry

SNAPSHOT_NAME = "plan.json"


def analyze_plan(
    nym: Facenym,
    entry: PlanEntry,
    options: Options,
    on_progress: ProgressFractionCallback,
    format_error: Callable[[str], str],
) -> None:
    """Analyze the uploads of `entry`. Raise InputError if none of them can be analyzed."""
    with entry.use_files():
        directory = entry.files.path / MEDIA_DIRECTORY_NAME
        callbacks = _track_progress(sorted(directory.iterdir()), on_progress)
        results = nym.analyze(directory, entry.path, replace(options, overwrite=True), *callbacks)
        _require_success(results)
        entry.record.failed_files = {x.file.name: format_error(x.error) for x in results if x.error}
        for name in entry.record.failed_files:
            (directory / name).unlink()
        entry.save_plan(nym.open_plan(entry.path))


def render_plan(
    nym: Facenym, entry: PlanEntry, directory: Path, delivery: Delivery, on_progress: ProgressFractionCallback
) -> tuple[list[FileResult], str]:
    """Render the snapshot in `directory` to one file `output.*` there, and return the results and its download name."""
    output_directory = directory / "rendered"
    shutil.rmtree(output_directory, ignore_errors=True)  # an interrupted attempt
    # A plan's paths are relative to its directory, so the snapshot is read there.
    snapshot_path = entry.path.resolve().with_name(f".{entry.path.name}.rendering")
    with entry.use_files():
        try:
            atomic_write_bytes(snapshot_path, (directory / SNAPSHOT_NAME).read_bytes(), PLAN_FILE_MODE)
            results = _render_files(nym, nym.open_plan(snapshot_path), output_directory, delivery, on_progress)
        finally:
            snapshot_path.unlink(missing_ok=True)
            entry.save_files()  # later copies need the identities that this one has issued
    _require_success(results)
    paths = sorted(filter(Path.is_file, output_directory.rglob("*")))
    for path in paths:
        if delivery.markers and path.name.endswith(f"markers.{delivery.markers}"):
            _make_media_url_relative(path)
    if len(paths) == 1:
        paths[0].replace(directory / f"output{paths[0].suffix}")
        return results, paths[0].name
    with zipfile.ZipFile(directory / "output.zip", "w") as archive:
        for path in paths:
            archive.write(path, path.relative_to(output_directory).as_posix().encode(errors="replace").decode())
            path.unlink()
    return results, "anonymized.zip"


def _render_files(
    nym: Facenym, plan: StoredPlan, output_directory: Path, delivery: Delivery, on_progress: ProgressFractionCallback
) -> list[FileResult]:
    inputs = plan.list_inputs()
    # For one input file the library takes the paths of the sidecars, and otherwise the endings of their names.
    sidecar_directory = output_directory if len(inputs) == 1 and not inputs[0].is_dir() else Path()
    options = Options(
        **delivery.model_dump(exclude={"revision", "matte", "markers", "manifest"}),
        plan=plan.path,
        matte=sidecar_directory / "matte.mov" if delivery.matte else None,
        markers=sidecar_directory / f"markers.{delivery.markers}" if delivery.markers else None,
        manifest=output_directory / "manifest.jsonl" if delivery.manifest else None,
    )
    output_directory.mkdir()
    callbacks = _track_progress([plan.get_source(file.id) for file in plan.document.files], on_progress)
    return nym.anonymize(inputs, output_directory, options, *callbacks, workers=1)


def _make_media_url_relative(markers_path: Path) -> None:
    """The markers name their video by its URL in the spool, which the client neither has nor may learn."""
    directory_url = f"{markers_path.parent.resolve().as_uri()}/"
    markers_path.write_bytes(markers_path.read_bytes().replace(directory_url.encode(), b""))


def _require_success(results: list[FileResult]) -> None:
    if all(result.error for result in results):
        others = f"; the other {len(results) - 1} failed too" if len(results) > 1 else ""
        raise InputError(f"{results[0].file.name}: {results[0].error}{others}")


def _track_progress(
    inputs: list[Path], on_progress: ProgressFractionCallback
) -> tuple[FileProgressCallback, ProgressFractionCallback]:
    """Return the library's two callbacks, which report the fraction of the bytes of all `inputs` to `on_progress`."""
    sizes, done_count = [path.stat().st_size + 1 if path.exists() else 1 for path in inputs], 0
    starts = [0, *accumulate(sizes)]

    def on_fraction(fraction: float) -> None:
        on_progress((starts[done_count] + fraction * sum(sizes[done_count : done_count + 1])) / starts[-1])

    def on_file(_: FileResult, __: int) -> None:
        nonlocal done_count
        done_count = min(done_count + 1, len(sizes))
        on_fraction(0)

    return on_file, on_fraction
