"""Connecting a live source to its outputs."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from facenym.errors import UsageError
from facenym.media.formats import MUXER_BY_SUFFIX
from facenym.media.frames import Frame
from facenym.media.labels import SOURCE_TYPES
from facenym.media.live_recording import record_live
from facenym.media.paths import is_same_file
from facenym.media.preview import serve_preview
from facenym.media.sources import LiveSource
from facenym.media.virtual_camera import open_virtual_camera
from facenym.pipelines.anonymization.live import Live
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.results import LiveResult
from facenym.pipelines.threads import limit_stage_threads
from facenym.prefetch import prefetch

_C2PA_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".gif")
_DELAY_QUANTILES = (0.5, 0.95)


def run_broadcast(
    run: Run, source_name: str, output: Path | None, preview: Callable[[str], None] | None, use_virtual_camera: bool
) -> LiveResult:
    """Anonymize `source_name` until it ends, `Options.end` seconds pass, or Ctrl-C. `preview` gets the page's URL."""
    options, delay_counts = run.options, Counter[int]()
    if output is None and preview is None and not use_virtual_camera:
        raise UsageError("live video needs an output: a preview, a file or a virtual camera")
    if output and output.suffix.lower() not in MUXER_BY_SUFFIX:
        raise UsageError(f"{output}: the output must end in one of {', '.join(MUXER_BY_SUFFIX)}")
    if output and output.exists() and is_same_file(output, [Path(source_name), *options.input_paths]):
        raise UsageError(f"{output} is an input or the source, and cannot be the output")
    if output and output.exists() and not options.overwrite:
        raise UsageError(f"{output} already exists; --overwrite replaces it")
    if output and run.credentials and output.suffix.lower() not in _C2PA_SUFFIXES:
        raise UsageError(f"--c2pa cannot sign {output.suffix} files; choose one of {', '.join(_C2PA_SUFFIXES)}")
    with ExitStack() as stack:
        stack.enter_context(limit_stage_threads())
        sinks: list[Callable[[Frame], None]] = (
            [stack.enter_context(open_virtual_camera())] if use_virtual_camera else []
        )
        live = Live(run)
        sinks += [stack.enter_context(serve_preview(preview))] if preview else []
        if output:
            sinks.append(stack.enter_context(record_live(output, SOURCE_TYPES[options.mode], options.overwrite)))
        source, first_time, last_time = stack.enter_context(LiveSource(source_name, options.end)), None, 0.0
        scanned_frames = prefetch(((live.scan_frame(frame), arrival_time) for frame, arrival_time in source), 1)
        for scanned, arrival_time in stack.enter_context(closing(scanned_frames)):
            frame = live.anonymize_frame(scanned)
            for sink in sinks:
                sink(frame)
            first_time, last_time = first_time or arrival_time, time.monotonic()
            delay_counts[round(1000 * (last_time - arrival_time))] += 1
    if output and run.credentials and delay_counts:
        run.credentials.sign_file(output, output.suffix, SOURCE_TYPES[options.mode])
    if source.failure:  # raised only now, so that what was recorded before it is kept
        raise source.failure
    median_ms, p95_ms = np.quantile(
        [*delay_counts] or [0], _DELAY_QUANTILES, method="inverted_cdf", weights=[*delay_counts.values()] or [1]
    )
    return LiveResult(
        delay_counts.total(),
        source.frame_count - delay_counts.total(),
        last_time - (first_time or last_time),
        int(median_ms),
        int(p95_ms),
    )
