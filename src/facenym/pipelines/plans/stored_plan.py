"""An opened plan: its document, its analysis and its media."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from facenym.errors import InputError, UsageError
from facenym.media.boxes import overlaps_image
from facenym.media.images import read_pages
from facenym.media.paths import get_file_id
from facenym.media.video import Clip
from facenym.pipelines.anonymization.regions import iter_frames_from, track_clip_box
from facenym.pipelines.options import Options
from facenym.pipelines.plans.document import Keyframe, PlanFile, select_keyframes
from facenym.pipelines.plans.identities import find_enrolled_id, find_forgotten_people
from facenym.pipelines.plans.records import FileRecord, compute_source_digest, read_box_rows, read_digest
from facenym.pipelines.plans.segments import PlanCheck, PlanSegment, get_frame_offset, iter_checks, list_segments
from facenym.pipelines.plans.serialization import read_document, write_document
from facenym.pipelines.plans.settings import apply_settings, read_settings
from facenym.pipelines.plans.store import PlanStore
from facenym.types import Array, Image
from facenym.vault.store import Vault


class StoredPlan:
    """The plan at `path`. To edit it, assign the result of a function in `plans.edits` to `document`, and `save`.

    Opening it reads no media, and drops the names of forgotten people. An invalid plan, or one of another vault,
    raises UsageError.
    """

    def __init__(self, path: Path, vault: Vault):
        self.path, self.document, self._vault = path, read_document(path), vault
        self._directory = path.resolve().parent
        self.store = PlanStore.open(self._directory / self.document.data, self.document.id, vault.storage.keys)
        self._read_record = cache(partial(FileRecord.read, self.store))
        self._verified_sources: dict[int, Path] = {}
        self.remove_forgotten_names()

    def remove_forgotten_names(self) -> bool:
        """Remove from `document` the names of forgotten people, and return whether it had one. They stay covered."""
        people = self.document.people
        if forgotten_ids := find_forgotten_people(self.store, self._vault, (x for x in people if x.name is not None)):
            people = tuple(
                replace(x, name=None, enrolled_id=forgotten_ids[x.id]) if x.id in forgotten_ids else x for x in people
            )
            self.document = replace(self.document, people=people)
        return bool(forgotten_ids)

    def save(self) -> None:
        """Write `document` to `path`."""
        write_document(self.path, self.document)

    def apply_settings(self, options: Options) -> Options:
        """Return `options` with the values that the analysis fixed. Raise UsageError if one contradicts them."""
        return apply_settings(self.store, options)

    def list_inputs(self) -> list[Path]:
        """Return the files and directories that were given to `analyze`."""
        return [self._resolve_path(path) for path in read_settings(self.store)[1]]

    def get_source(self, file_id: int) -> Path:
        """Return the path of the media of `file_id`."""
        return self._verified_sources.get(file_id) or self._resolve_path(self.document.get_file(file_id).path)

    def match_source(self, source: Path) -> PlanFile:
        """Return the file that has the content of `source`, wherever it is now. Raise InputError if there is none."""
        file_ids = self._file_ids_by_digest.get(compute_source_digest(source), [])
        if len(file_ids) > 1:  # equal files may have different edits
            file_ids = [x for x in file_ids if get_file_id(self.get_source(x)) == get_file_id(source)] or [
                x for x in file_ids if self.get_source(x).name == source.name
            ]
            if len(file_ids) != 1:
                raise InputError(f"it equals several files of {self.path}, and has the path of none")
        if not file_ids:
            is_listed = any(self.get_source(file.id).name == source.name for file in self.document.files)
            problem = "it has changed since the analysis" if is_listed else "it is not one of the files"
            raise InputError(f"{problem} of {self.path}; run `facenym analyze` again")
        self._verified_sources[file_ids[0]] = source
        return self.document.get_file(file_ids[0])

    def get_record(self, file_id: int) -> FileRecord:
        """Return the analysis of `file_id`. Raise UsageError if the document describes the file differently."""
        file, record = self.document.get_file(file_id), self._read_record(file_id)
        if (file.frame_count, file.size_wh, file.is_video) != (len(record.timeline), record.size_wh, record.is_video):
            raise UsageError(f"{self.path}: of file {file_id}, only the path may be edited")
        return record

    def get_frame_times(self, file_id: int) -> Array:
        """Return the (N,) start of each frame of `file_id`, in seconds of the source."""
        return np.array([start for start, _, _ in self.get_record(file_id).timeline])

    def read_boxes(
        self, file_id: int, first_frame: int, last_frame: int
    ) -> list[tuple[int, int | None, tuple[float, ...]]]:
        """Return (frame, track id or None, xyxy) for each face from `first_frame` to `last_frame`, inclusive."""
        file, record = self.document.get_file(file_id), self.get_record(file_id)
        frames = range(max(first_frame, 0), min(last_frame + 1, file.frame_count))
        if not frames:
            return []
        rows = read_box_rows(self.store, file_id, frames)
        return [
            (frame, track.id if (track := self.document.find_track(file_id, face_id, frame)) else None, (*xyxy,))
            for row in rows
            if (frame := int(row["frame"])) in frames
            for face_id, xyxy in [(int(row["face"]), (row["xyxy"] + get_frame_offset(file, record, frame)).tolist())]
        ]

    def get_region_boxes(self, file_id: int, frame: int) -> dict[int, Array]:
        """Return the xyxy box in `frame` of each region of `file_id` that is active there, by region id."""
        regions = (region for region in self.document.regions if region.file == file_id)
        return {x.id: np.array(xyxy) for x in regions if (xyxy := x.get_box(frame))}

    def list_segments(self, file_id: int) -> list[PlanSegment]:
        """Return what happens to each face of `file_id` over time."""
        person_ids = {track.person for track in self.document.get_file_tracks(file_id)}
        forgotten_ids = find_forgotten_people(self.store, self._vault, map(self.document.get_person, person_ids))
        return list_segments(self.document, file_id, self.get_record(file_id), forgotten_ids)

    def list_checks(self) -> list[PlanCheck]:
        """Return the frames to inspect in all files, the most likely to be wrong first."""
        checks = [
            check
            for file in self.document.files
            for check in iter_checks(self.document, file, self.get_record(file.id), self.list_segments(file.id))
        ]
        return sorted(checks, key=lambda x: (-x.priority, x.first_frame - x.last_frame, x.file, x.first_frame))

    def list_enrolled_ids(self) -> set[str]:
        """Return the vault ids of the enrolled people in the plan, including those forgotten since."""
        return {*filter(None, (find_enrolled_id(self.store, self._vault, person) for person in self.document.people))}

    def track_box(
        self, file_id: int, frame: int, xyxy: Sequence[float], first_frame: int = 0, last_frame: int | None = None
    ) -> list[Keyframe]:
        """Track the content of `xyxy` in `frame` both ways, at most to `first_frame` and `last_frame`.

        Return the keyframes for `edits.add_region`. In an image, the box stays on its page.
        """
        file, box = self.document.get_file(file_id), np.array(xyxy, float)
        stop = file.frame_count if last_frame is None else min(last_frame + 1, file.frame_count)
        limits = range(max(first_frame, 0), stop)
        if frame not in limits:
            raise UsageError(f"frame {frame} is outside frames {limits.start} to {limits.stop - 1} of file {file_id}")
        if box.shape != (4,) or not np.isfinite(box).all() or not overlaps_image(box, file.size_wh):
            raise UsageError(f"the box {box.tolist()} covers nothing of the {file.size_wh[0]}x{file.size_wh[1]} frame")
        positions = {frame: box}
        if file.is_video:
            positions = track_clip_box(self._open_clip(file_id), self.get_record(file_id).timeline, frame, box, limits)
        return select_keyframes(positions)

    def read_image(self, file_id: int, frame: int) -> Image:
        """Decode `frame` of `file_id`, at its own size."""
        if not self.document.get_file(file_id).is_video:
            return read_pages(self._verify_source(file_id))[frame].pixels
        with closing(iter_frames_from(self._open_clip(file_id), self.get_record(file_id).timeline, frame)) as frames:
            return next(frames).to_rgb()

    @cached_property
    def _file_ids_by_digest(self) -> dict[str, list[int]]:
        file_ids = defaultdict(list)
        for file in self.document.files:
            file_ids[read_digest(self.store, file.id)].append(file.id)
        return file_ids

    def _open_clip(self, file_id: int) -> Clip:
        options = read_settings(self.store)[0]
        return Clip.open(self._verify_source(file_id), options["start"], options["end"])

    def _verify_source(self, file_id: int) -> Path:
        source = self.get_source(file_id)
        if file_id not in self._verified_sources:
            try:
                if compute_source_digest(source) != read_digest(self.store, file_id):
                    raise InputError(f"it has changed since the analysis of {self.path}")
            except InputError as error:
                raise InputError(f"{source}: {error}") from error
        return self._verified_sources.setdefault(file_id, source)

    def _resolve_path(self, path: str) -> Path:
        return Path(os.path.normpath(self._directory / path))
