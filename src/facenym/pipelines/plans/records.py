"""The records of a plan's data file: the faces of each frame, and a summary of each input."""

import json
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenym import landmarks
from facenym.errors import InputError
from facenym.media.frames import compute_canvas_size
from facenym.models.registry import compute_file_digest
from facenym.pipelines.plans.store import PlanStore
from facenym.types import Array, TrackedFace

CHUNK_FRAME_COUNT = 32
_BOX_ROW = np.dtype([("frame", "<i4"), ("face", "<i4"), ("xyxy", "<f8", 4)])
_STATE_ROW = np.dtype([("mesh_version", "<i8"), ("motion", "<f8", (2, 3))])
_MESH_ROW = np.dtype([("version", "<i8"), ("origin", "<f4", 3), ("step", "<f4"), ("vertices", "<u2", (470, 3))])
_MAX_QUANTIZED = 2**16 - 1


class FaceSegment(NamedTuple):
    """Consecutive frames, inclusive, in which the analyzed `face` has one state."""

    face: int
    first_frame: int
    last_frame: int
    cover_reason: str | None
    is_confirmed: bool


@dataclass(frozen=True)
class FileRecord:
    """What was found in one input, apart from the geometry of its faces."""

    sha256: str
    is_video: bool
    timeline: list[tuple[float, float, tuple[int, int]]]
    """Each frame's start and end in seconds, and its width and height. Pages have no duration."""
    segments: list[FaceSegment]
    max_widths_px: dict[int, float]
    """By face."""
    damaged_frames: list[int] = field(default_factory=list)

    @cached_property
    def size_wh(self) -> tuple[int, int]:
        """The largest width and height of the frames."""
        return compute_canvas_size(size_wh for _, _, size_wh in self.timeline)

    def write(self, store: PlanStore, file_id: int) -> None:
        """Add this record to `store`. The digest is separate, so that matching inputs reads little."""
        store.add_record(f"digest {file_id}", self.sha256.encode())
        widths = [*self.max_widths_px.items()]
        content = json.dumps([self.is_video, self.timeline, self.segments, widths, self.damaged_frames])
        store.add_record(f"file {file_id}", content.encode())

    @staticmethod
    def read(store: PlanStore, file_id: int) -> FileRecord:
        """Return the record of `file_id`."""
        is_video, timeline, segments, widths, damaged_frames = json.loads(store.read_record(f"file {file_id}"))
        timeline = [(start, end, tuple(size_wh)) for start, end, size_wh in timeline]
        return FileRecord(
            read_digest(store, file_id),
            is_video,
            timeline,
            [*map(FaceSegment._make, segments)],
            dict(widths),
            damaged_frames,
        )


def compute_source_digest(path: Path) -> str:
    """Return the SHA-256 of the input at `path`, or raise InputError."""
    try:
        if path.stat() and not path.is_file():
            raise InputError("not a regular file")
        return compute_file_digest(path)
    except OSError as error:
        raise InputError(error.strerror) from error


def read_digest(store: PlanStore, file_id: int) -> str:
    """Return the SHA-256 that `file_id` had when it was analyzed."""
    return store.read_record(f"digest {file_id}").decode()


class FrameWriter:
    """Writes the faces of the consecutive frames of `file_id` to `store`, and summarizes them."""

    def __init__(self, store: PlanStore, file_id: int):
        self._store, self._file_id, self._frame_count = store, file_id, 0
        self._chunk: list[tuple[int, TrackedFace]] = []
        self._open_segments: dict[int, int] = {}
        self._is_marginal_segment: list[bool] = []
        self._mesh_versions: dict[int, int] = {}
        self.segments: list[FaceSegment] = []
        self.max_widths_px: dict[int, float] = {}
        self.damaged_frames: list[int] = []
        self.best_views: dict[int, tuple[float, int]] = {}
        """By face: the quality and the frame of its largest, most frontal view."""

    def add_frame(self, faces: Sequence[TrackedFace], is_damaged: bool = False) -> None:
        """Append a frame with `faces`."""
        frame, open_segments = self._frame_count, {}
        if is_damaged:
            self.damaged_frames.append(frame)
        for face in faces:
            state = face.cover_reason, bool(face.is_confirmed)
            index = self._open_segments.get(face.track_id)
            if (
                index is None
                or self.segments[index][3:] != state
                or self._is_marginal_segment[index] != face.is_marginal
            ):
                index = len(self.segments)
                self._is_marginal_segment.append(face.is_marginal)
                self.segments.append(FaceSegment(face.track_id, frame, frame, *state))
            self.segments[index] = self.segments[index]._replace(last_frame=frame)
            open_segments[face.track_id] = index
            self._chunk.append((frame, face))
            self._update_best_view(face)
        self._open_segments, self._frame_count = open_segments, frame + 1
        if self._frame_count % CHUNK_FRAME_COUNT == 0:
            self.flush()

    def mark_inpainted(self, face_ids: Container[int]) -> None:
        """Clear the cover reason of the marginal segments of `face_ids`. Call it after the last frame."""
        self.segments = [
            segment._replace(cover_reason=None) if is_marginal and segment.face in face_ids else segment
            for segment, is_marginal in zip(self.segments, self._is_marginal_segment, strict=True)
        ]

    def flush(self) -> None:
        """Write the current chunk. Call it after the last frame."""
        name, faces = f"{self._file_id} {(self._frame_count - 1) // CHUNK_FRAME_COUNT}", [x for _, x in self._chunk]
        boxes = np.array([(frame, face.track_id, face.xyxy) for frame, face in self._chunk], _BOX_ROW)
        states = [(-1, np.eye(2, 3)) if x.mesh is None else (x.mesh_version, x.motion) for x in faces]
        meshes = {face.mesh_version: face.mesh for face in faces if face.mesh is not None}
        mesh_rows = np.array([(version, *_quantize_mesh(mesh)) for version, mesh in meshes.items()], _MESH_ROW)
        flags = json.dumps([(face.cover_reason, bool(face.is_confirmed)) for face in faces]).encode()
        self._store.add_record(f"boxes {name}", boxes.tobytes())
        content = flags + b"\n" + np.array(states, _STATE_ROW).tobytes() + mesh_rows.tobytes()
        self._store.add_record(f"meshes {name}", content)
        self._chunk = []

    def _update_best_view(self, face: TrackedFace) -> None:
        quality = -np.inf
        if face.mesh is None:
            quality = -1 / float((face.xyxy[2:] - face.xyxy[:2]).prod() + 1)  # any mesh outranks the largest box
        elif self._mesh_versions.get(face.track_id) != face.mesh_version:
            self._mesh_versions[face.track_id], width_px = face.mesh_version, float(landmarks.get_face_width(face.mesh))
            self.max_widths_px[face.track_id] = max(width_px, self.max_widths_px.get(face.track_id, 0))
            quality = width_px * float(np.cos(np.radians(landmarks.get_yaw_pitch(face.mesh))).prod()) ** 3
        if quality > self.best_views.get(face.track_id, (-np.inf, 0))[0]:
            self.best_views[face.track_id] = quality, self._frame_count


def read_box_rows(store: PlanStore, file_id: int, frames: range) -> Array:
    """Return the rows (frame, face, xyxy) of all chunks that overlap `frames`, without decrypting a mesh."""
    content = b"".join(store.read_record(f"boxes {file_id} {chunk}") for chunk in _list_chunks(frames))
    return np.frombuffer(content, _BOX_ROW)


def iter_frame_faces(store: PlanStore, file_id: int, frames: range) -> Iterator[list[TrackedFace]]:
    """Yield the faces of each of `frames`. Their `track_id` is the analyzed face."""
    for chunk in _list_chunks(frames):
        chunk_frames = range(chunk * CHUNK_FRAME_COUNT, (chunk + 1) * CHUNK_FRAME_COUNT)
        boxes = read_box_rows(store, file_id, chunk_frames)
        flags, content = store.read_record(f"meshes {file_id} {chunk}").split(b"\n", 1)
        states = np.frombuffer(content, _STATE_ROW, len(boxes))
        meshes = {
            int(row["version"]): row["origin"] + row["step"] * row["vertices"].astype(np.float32)
            for row in np.frombuffer(content[states.nbytes :], _MESH_ROW)
        }
        faces: dict[int, list[TrackedFace]] = {frame: [] for frame in chunk_frames}
        for (frame, face_id, xyxy), state, flag in zip(boxes, states, json.loads(flags), strict=True):
            version, motion = int(state["mesh_version"]), state["motion"]
            geometry = (version, meshes[version], motion.copy()) if version >= 0 else (-1, None, None)
            faces[frame].append(TrackedFace(int(face_id), xyxy.copy(), flag[0], flag[1], *geometry))
        yield from (faces[frame] for frame in chunk_frames if frame in frames)


def _list_chunks(frames: range) -> range:
    return range(frames.start // CHUNK_FRAME_COUNT, (frames.stop - 1) // CHUNK_FRAME_COUNT + 1)


def _quantize_mesh(mesh: Array) -> tuple[Array, float, Array]:
    origin, step = mesh.min(0), float(np.ptp(mesh, 0).max()) / _MAX_QUANTIZED
    return origin, step, ((mesh - origin) / step).round().clip(0, _MAX_QUANTIZED).astype(np.uint16)
