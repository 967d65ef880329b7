"""The files that accompany a video's output: its matte and its markers."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from facenym.analysis.cover_reasons import CoverReason
from facenym.atomic import atomic_write
from facenym.errors import InputError, UsageError
from facenym.media.formats import is_video
from facenym.media.paths import FileJob
from facenym.pipelines.options import Options
from facenym.pipelines.results import FaceResult

if TYPE_CHECKING:
    from facenym.media.markers import Marker

_SUFFIXES_BY_OPTION = {"matte": (".mov", ".mkv"), "markers": (".otio", ".edl", ".xml", ".fcpxml")}
_ROUTINE_REASONS = {CoverReason.TOO_SMALL, CoverReason.NO_MESH, CoverReason.EXTREME_POSE, CoverReason.TRUNCATED}
"""Such a cover lies on a detected face. Any other may be misplaced or needless, so its marker is urgent."""


def assign_sidecars(jobs: Sequence[FileJob], inputs: Sequence[Path], options: Options) -> list[FileJob]:
    """Return `jobs` with the paths of `options.matte` and `options.markers` on each video.

    For one input file these are the paths themselves. Otherwise they are names, appended to each output's stem.
    """
    paths = {name: Path(path) for name in _SUFFIXES_BY_OPTION if (path := getattr(options, name)) is not None}
    if not paths:
        return list(jobs)
    is_single_file = len(inputs) == 1 and not inputs[0].is_dir()
    for name, path in paths.items():
        if path.suffix.lower() not in (suffixes := _SUFFIXES_BY_OPTION[name]):
            raise UsageError(f"--{name} takes a name that ends in {', '.join(suffixes)}, not {path}")
        if not is_single_file and len(path.parts) > 1:
            raise UsageError(f"with several inputs, --{name} is appended to each output's name: omit the directory")
    video_sources = {job.source for job in jobs if is_video(job.source)}
    if not video_sources:
        raise UsageError(f"--{next(iter(paths))} goes with videos only")

    def get_path(job: FileJob, name: str) -> Path | None:
        if name not in paths or job.source not in video_sources:
            return None
        return paths[name] if is_single_file else job.target.with_name(f"{job.target.stem}.{paths[name].name}")

    if any(job.target == get_path(job, "matte") for job in jobs):
        raise UsageError(f"--matte and -o both name {paths['matte']}")
    return [replace(job, matte=get_path(job, "matte"), markers=get_path(job, "markers")) for job in jobs]


@dataclass(frozen=True)
class Sidecars:
    """The temporary path and the final suffix of each sidecar of `job`."""

    job: FileJob
    matte: tuple[Path, str] | None
    markers: tuple[Path, str] | None

    def write_markers(self, video_path: Path, faces: Iterable[FaceResult], start: float) -> None:
        """Mark the `faces` to check on `video_path`, the output for the source's range from `start` seconds."""
        if not self.markers:
            return
        from facenym.media.encoding import get_output_origin  # PyAV is slow to load
        from facenym.media.markers import MARKER_FORMATTERS, MarkedVideo
        from facenym.media.timecodes import Timecode, get_nominal_rate
        from facenym.media.video import Clip

        source, output = Clip.open(self.job.source, start), Clip.open(video_path)
        first_frame, frame_rate = output.read_first_frame(), source.frame_rate
        origin = get_output_origin(source, source.read_first_frame())
        video = MarkedVideo(
            self.job.target,
            first_frame.size_wh,
            frame_rate,
            round((output.duration or first_frame.duration) * frame_rate),
            output.timecode or Timecode(0, get_nominal_rate(frame_rate)),
            output.audio_channel_count,
            create_markers(faces, origin, float(frame_rate)),
        )
        path, suffix = self.markers
        path.write_bytes(MARKER_FORMATTERS[suffix.lower()](video).encode())


def create_markers(faces: Iterable[FaceResult], origin: float, frame_rate: float) -> list[Marker]:
    """Return a marker for each run of frames, counted from `origin` seconds, in which `faces` needs a check.

    These are covers, but for those that the user chose, and short gaps between a person's segments. Editing programs
    keep one marker per frame, so the reasons of runs that start together share one.
    """
    from facenym.media.markers import Marker
    from facenym.pipelines.plans.identities import PLAN_COVER_REASON
    from facenym.pipelines.plans.segments import GAP_REASON, MAX_GAP_S

    runs: list[tuple[str, int, int]] = []
    segments: list[tuple[str, float, float]] = []
    end_by_identity: dict[str, float] = {}
    for face in sorted(faces, key=lambda face: face.start or 0):
        start_time, end_time = face.start or 0, face.end or 0
        if face.verdict == "covered" and face.reason != PLAN_COVER_REASON:
            segments.append((face.reason or "", start_time, end_time))
        if face.identity:
            last_end = end_by_identity.get(face.identity, start_time)
            if 0 < start_time - last_end < MAX_GAP_S:
                segments.append((GAP_REASON, last_end, start_time))
            end_by_identity[face.identity] = max(last_end, end_time)
    for reason, start_time, end_time in sorted(segments):
        start, end = (round((time - origin) * frame_rate) for time in (start_time, end_time))
        if runs and runs[-1][0] == reason and start <= runs[-1][2]:
            _, start, previous_end = runs.pop()
            end = max(end, previous_end)
        runs.append((reason, start, max(end, start + 1)))
    ends_by_start: dict[int, dict[str, int]] = {}
    for reason, start, end in runs:
        ends_by_start.setdefault(start, {})[reason] = end
    return [
        Marker(start, max(ends.values()) - start, "; ".join(ends), not ends.keys() <= _ROUTINE_REASONS)
        for start, ends in sorted(ends_by_start.items())
    ]


@contextmanager
def open_sidecars(job: FileJob, overwrite: bool) -> Iterator[Sidecars]:
    """Yield the temporary files of the sidecars of `job`, which get their final names if the block succeeds."""
    with ExitStack() as stack:

        def open_file(path: Path | None) -> tuple[Path, str] | None:
            if path is None:
                return None
            if (exists := os.path.lexists(path)) and not overwrite:
                raise InputError(f"{path} already exists; --overwrite replaces it")
            try:
                return stack.enter_context(atomic_write(path, overwrite=exists)), path.suffix
            except OSError as error:
                raise InputError(f"cannot write {path} ({error.strerror})") from error

        yield Sidecars(job, open_file(job.matte), open_file(job.markers))
