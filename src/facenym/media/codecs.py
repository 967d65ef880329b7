"""The video codecs that can be written, and the containers that hold them. This module does not import PyAV."""

from typing import Literal, get_args

from facenym.errors import InputError

CodecName = Literal[
    "h264",
    "hevc",
    "av1",
    "vp9",
    "mpeg2",
    "ffv1",
    "prores",
    "prores-proxy",
    "prores-lt",
    "prores-422",
    "prores-hq",
    "prores-4444",
    "prores-4444xq",
    "dnxhr",
    "dnxhr-lb",
    "dnxhr-sq",
    "dnxhr-hq",
    "dnxhr-hqx",
    "dnxhr-444",
]
"""A codec family, optionally followed by a profile."""
MIN_QUALITY = 1
MAX_QUALITY = 100
FAMILIES_BY_MUXER = {
    "mp4": ("h264", "hevc", "av1", "vp9"),
    "mov": ("h264", "hevc", "prores", "dnxhr", "mpeg2"),
    "matroska": ("h264", "hevc", "av1", "vp9", "prores", "mpeg2", "ffv1"),
    "mxf": ("dnxhr", "prores", "h264", "mpeg2", "ffv1"),
    "webm": ("vp9", "av1"),
    "mpegts": ("h264", "hevc", "mpeg2"),
    "mpeg": ("h264", "mpeg2"),
    "avi": ("h264", "ffv1"),
    "asf": ("h264",),
    "flv": ("h264",),
    "gif": ("gif",),
}
"""The first family is the default for a source whose own family the container cannot hold."""
_MUXER_BY_PREFERRED_SUFFIX = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}


def get_family(codec: CodecName) -> str:
    """Return `codec` without its profile."""
    return codec.partition("-")[0]


def select_suffix(codec: CodecName | None) -> str:
    """Return the suffix of the most widely supported container that holds `codec`."""
    family = get_family(codec or "h264")
    return next(suffix for suffix, muxer in _MUXER_BY_PREFERRED_SUFFIX.items() if family in FAMILIES_BY_MUXER[muxer])


def can_hold_codec(muxer: str, codec: CodecName | None) -> bool:
    """Return whether `muxer` can write `codec`, which is None for any codec of its own."""
    return codec is None or get_family(codec) in FAMILIES_BY_MUXER[muxer]


def check_codec(codec: CodecName | None, muxer: str, suffix: str) -> None:
    """Raise InputError if `muxer`, which writes `suffix` files, cannot hold `codec`."""
    if not can_hold_codec(muxer, codec):
        choices = ", ".join(family for family in FAMILIES_BY_MUXER[muxer] if family in get_args(CodecName))
        advice = f"give -o the suffix {select_suffix(codec)}" + f", or --codec one of {choices}" * bool(choices)
        raise InputError(f"a {suffix} file cannot hold {codec}; {advice}")
