"""Video container formats, and distinguishing videos from images."""

from pathlib import Path

from facenym.errors import InputError
from facenym.media.images import IMAGE_FORMATS, open_image

MUXER_BY_SUFFIX = {
    **dict.fromkeys([".mp4", ".m4v", ".3gp"], "mp4"),
    **dict.fromkeys([".ts", ".mts", ".m2ts"], "mpegts"),
    **dict.fromkeys([".mpg", ".mpeg"], "mpeg"),
    **{f".{name}": name for name in ["mov", "webm", "avi", "flv", "gif", "mxf"]},
    ".mkv": "matroska",
    ".wmv": "asf",
}
"""The FFmpeg muxer for each writable suffix."""
READ_ONLY_SUFFIXES = {".ogv", ".dv", ".vob"}
_RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
UNSUPPORTED_IMAGE_SUFFIXES = {".jxl", ".jp2", ".ppm", ".tga", ".psd", *_RAW_SUFFIXES}
"""These formats can contain faces, so they are reported as errors rather than skipped like other files."""
MEDIA_SUFFIXES = {*IMAGE_FORMATS, *UNSUPPORTED_IMAGE_SUFFIXES, *MUXER_BY_SUFFIX, *READ_ONLY_SUFFIXES}
_HEADER_BYTES = 4096


def _has_video_stream(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            if b"\0" not in file.read(_HEADER_BYTES):  # text, such as a photo's sidecar file
                return False
        from facenym.media.video import open_container, select_video_stream  # PyAV is slow to load

        with open_container(path) as container:
            select_video_stream(container)
    except InputError, OSError:
        return False
    return True


def is_video(path: Path) -> bool:
    """Return whether `path` is a video: an animated GIF, or a non-image with a video's suffix or content."""
    try:
        with open_image(path) as file:
            return file.format == "GIF" and getattr(file, "is_animated", False)
    except InputError:  # the decoder reports the cause later
        if path.suffix.lower() not in MEDIA_SUFFIXES:
            return path.is_file() and _has_video_stream(path)
        return path.suffix.lower() in {*MUXER_BY_SUFFIX, *READ_ONLY_SUFFIXES} - {".gif"}
