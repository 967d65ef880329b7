"""The HTML review page of a run. Its thumbnails are cropped from the outputs, never from the sources."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os.path import relpath
from pathlib import Path
from urllib.parse import quote

import cv2
import jinja2
import numpy as np

from facenym.analysis.cover_reasons import CoverReason
from facenym.atomic import atomic_write_bytes
from facenym.geometry import crop_image, get_window_matrix
from facenym.media.formats import is_video
from facenym.media.image_encoding import encode_image
from facenym.media.images import read_pages
from facenym.media.times import format_time
from facenym.media.video import Clip
from facenym.pipelines.results import DAMAGE_REASON, FaceResult, FileResult
from facenym.types import Image

_THUMBNAIL_SIZE_PX = 112
_MIN_FACE_SIZE_PX = 16
_FACE_CROP_SCALE = 1.5
_COVER_CROP_SCALE = 2.4
_UNCERTAIN_REASONS = {
    CoverReason.LOST,
    CoverReason.LOW_SCORE,
    CoverReason.UNCONFIRMED_KEPT,
    CoverReason.OCCLUDED,
    DAMAGE_REASON,
}


@dataclass(frozen=True)
class _Row:
    """One person, or all the faces without an identity."""

    name: str
    thumbnail: str
    faces: list[FaceResult]


def write_review(page: Path, results: Sequence[FileResult], start: float, overwrite: bool) -> None:
    """Write the review of `results` to `page`. Each output video begins at `start` seconds of its source."""
    unenrolled_numbers: dict[str, int] = {}
    files: list[dict[str, object]] = []
    for result in results:
        if result.output is None:
            files.append({"name": str(result.file), "error": result.error})
            continue
        video = Clip.open(result.output) if is_video(result.file) else None
        thumbnails = dict(_iter_thumbnails(result.output, result.faces, video, start))
        files.append(
            {
                "name": str(result.file),
                "link": _create_link(result.output, page),
                "duration": video and (video.duration or max((face.end or 0 for face in result.faces), default=1)),
                "is_playable": video and result.output.suffix.lower() != ".gif",
                "rows": _group_rows(result.faces, thumbnails, unenrolled_numbers),
                "covered": [(face, thumbnails.get(face, "")) for face in result.faces if face.verdict == "covered"],
            }
        )
    environment = jinja2.Environment(loader=jinja2.PackageLoader("facenym.pipelines.batch", ""), autoescape=True)
    text = environment.get_template("review.html").render(
        files=files, start=start, format_time=format_time, uncertain=_UNCERTAIN_REASONS
    )
    atomic_write_bytes(page, text.encode(errors="backslashreplace"), overwrite=overwrite)


def _group_rows(
    faces: Sequence[FaceResult], thumbnails: dict[FaceResult, str], unenrolled_numbers: dict[str, int]
) -> list[_Row]:
    groups = defaultdict(list)
    for face in faces:
        if face.identity:
            name = (
                face.person or f"Stranger {unenrolled_numbers.setdefault(face.identity, len(unenrolled_numbers) + 1)}"
            )
        else:
            name = "Kept real" if face.verdict == "kept" else "Only covered"
        groups[face.identity is None, name, face.identity].append(face)
    rows = []
    for (_, name, _), group in sorted(groups.items(), key=lambda item: item[0][0]):
        best = max(group, key=lambda face: (face.verdict != "covered", (face.end or 0) - (face.start or 0)))
        rows.append(_Row(name, thumbnails.get(best, ""), group))
    return rows


def _iter_thumbnails(
    output: Path, faces: Sequence[FaceResult], video: Clip | None, start: float
) -> Iterator[tuple[FaceResult, str]]:
    if not faces:
        return
    if video is None:
        pages = read_pages(output)  # a format may merge frames that are equal
        yield from (
            (face, _encode_thumbnail(pages[min(face.page or 1, len(pages)) - 1].pixels, face)) for face in faces
        )
        return
    pending_faces = list(reversed(faces))
    for frame in video.iter_frames():
        pixels = None
        while pending_faces and (pending_faces[-1].start or 0) - start < frame.time + frame.duration / 2:
            pixels = frame.to_rgb() if pixels is None else pixels
            yield pending_faces[-1], _encode_thumbnail(pixels, pending_faces.pop())
        if not pending_faces:
            return


def _encode_thumbnail(image: Image, face: FaceResult) -> str:
    corners = np.reshape(face.box, (2, 2))
    scale = _COVER_CROP_SCALE if face.verdict == "covered" else _FACE_CROP_SCALE
    size_px = scale * max(np.ptp(corners, axis=0).max(), _MIN_FACE_SIZE_PX)
    crop = crop_image(
        image,
        get_window_matrix(corners.mean(0), size_px, 0, _THUMBNAIL_SIZE_PX),
        _THUMBNAIL_SIZE_PX,
        cv2.BORDER_CONSTANT,
    )
    return "data:image/jpeg;base64," + b64encode(encode_image(crop, ".jpg")).decode()


def _create_link(output: Path, page: Path) -> str:
    try:
        return quote(Path(relpath(output, page.parent)).as_posix(), errors="surrogateescape")
    except ValueError:  # on Windows, paths on two drives have no relative form
        return output.absolute().as_uri()
