"""Measure the CPU time of a plain run, of analysis and of rendering from the plan, and of opening a long plan.

Usage: python benchmarks/plan_speed.py [MEDIA...] [--end SECONDS] [--generator NAME]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from facenym import Facenym, Options, edits
from facenym.pipelines.plans.document import PLAN_VERSION, PlanDocument, PlanFile, PlanPerson, PlanTrack
from facenym.pipelines.plans.records import CHUNK_FRAME_COUNT, FaceSegment, FileRecord, FrameWriter
from facenym.pipelines.plans.serialization import write_document
from facenym.pipelines.plans.store import PlanStore
from facenym.types import TrackedFace

FRAME_COUNT = 18_000
PERSON_COUNT = 30
TRACK_FRAME_COUNT = 300
SEGMENT_FRAME_COUNT = 60


def measure_cpu_s(function: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def measure_rendering(nym: Facenym, source: Path, directory: Path, options: Options) -> None:
    def anonymize(options: Options) -> None:
        results = nym.anonymize(source, directory / f"output{source.suffix}", options, workers=1)
        assert any(result.error is None for result in results), results[0].error

    plan = directory / "plan.json"
    anonymize(replace(options, end=1, allow_no_face=True))  # loads the models
    plain_s, analysis_s = measure_cpu_s(anonymize, options), measure_cpu_s(nym.analyze, source, plan, options)
    first_s, later_s = (measure_cpu_s(anonymize, Options(plan=plan, overwrite=True)) for _ in range(2))
    size_mb = (directory / nym.open_plan(plan).document.data).stat().st_size / 1e6
    print(
        f"{source.name}: plain {plain_s:.2f} s, analyze {analysis_s:.2f} s, first render {first_s:.2f} s"
        f" ({plain_s / first_s:.1f}x), next {later_s:.2f} s ({plain_s / later_s:.1f}x), data {size_mb:.1f} MB",
        flush=True,
    )


def measure_opening(nym: Facenym, directory: Path) -> None:
    """Ten minutes of 1080p in which 30 people are always visible, with a cut every 10 s and a cover every 4 s."""
    (data_path := directory / "long.data").touch()
    store, tracks, segments = PlanStore.create(data_path, "long", nym.vault.key), [], []
    for first in range(0, FRAME_COUNT, TRACK_FRAME_COUNT):
        for person in range(PERSON_COUNT):
            tracks.append(PlanTrack(face := len(tracks), person, 1, face, first, first + TRACK_FRAME_COUNT - 1, first))
            for index, start in enumerate(range(first, first + TRACK_FRAME_COUNT, SEGMENT_FRAME_COUNT)):
                reason = "turned too far" if index % 2 else None
                segments.append(FaceSegment(face, start, start + SEGMENT_FRAME_COUNT - 1, reason, True))
    writer = FrameWriter(store, 1)
    for _ in range(CHUNK_FRAME_COUNT):  # a seek reads one chunk
        writer.add_frame([TrackedFace(x, np.array([0, 0, 99.0, 99]), "too small", True) for x in range(PERSON_COUNT)])
    timeline = [(frame / 30, (frame + 1) / 30, (1920, 1080)) for frame in range(FRAME_COUNT)]
    FileRecord("", True, timeline, segments, {}).write(store, 1)
    people = tuple(PlanPerson(person, "replace") for person in range(PERSON_COUNT))
    files, path = (PlanFile(1, "long.mp4", True, FRAME_COUNT, (1920, 1080)),), directory / "long.json"
    write_document(path, PlanDocument(PLAN_VERSION, "long", data_path.name, files, people, tuple(tracks), ()))
    open_s = measure_cpu_s(lambda: nym.open_plan(path).list_checks())
    plan = nym.open_plan(path)
    plan.get_frame_times(1)
    seek_s = measure_cpu_s(plan.read_boxes, 1, 5, 5)
    edit_s = measure_cpu_s(lambda: write_document(path, edits.merge_people(plan.document, 0, [1])))
    print(f"{len(tracks)} tracks: open and list checks {open_s:.3f} s, boxes {seek_s:.4f} s, edit {edit_s:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("media", type=Path, nargs="*")
    parser.add_argument("--end", type=float)
    parser.add_argument("--generator", default=Options.generator)
    arguments = parser.parse_args()
    options = Options(end=arguments.end, generator=arguments.generator, overwrite=True)
    with tempfile.TemporaryDirectory() as name, Facenym(Path(name, "vault"), Path(name, "key")) as nym:
        for source in arguments.media:
            measure_rendering(nym, source, Path(name), options)
        measure_opening(nym, Path(name))


if __name__ == "__main__":
    main()
