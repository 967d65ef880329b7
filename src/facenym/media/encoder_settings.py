"""Choosing the encoder, its profile, its pixel format and its options for a video."""

import struct
from dataclasses import dataclass, field

import av
import numpy as np

from facenym.errors import InputError
from facenym.media.codecs import FAMILIES_BY_MUXER, MAX_QUALITY, MIN_QUALITY, CodecName, get_family
from facenym.media.frames import Frame, get_pixel_format_name
from facenym.media.video import Clip

DEFAULT_QUALITY = 70
MASTER_QUALITY = 85
"""The default for MXF and for kept 4:2:2 or 4:4:4 chroma: such footage is edited and encoded again."""
H264_OPTIONS = {"preset": "superfast", "crf": "21", "x264-params": "b-adapt=0:scenecut=0:weightp=0"}
"""The `x264-params` disable the lookahead's motion search, at no loss of PSNR."""
_MPEG2_OPTIONS = {"g": "12", "strict": "experimental"}  # allows any frame rate


@dataclass(frozen=True)
class _Encoder:
    name: str
    depths: tuple[int, ...] = (8,)
    chromas: tuple[str, ...] = ("420", "422", "444")
    options: dict[str, str] = field(default_factory=dict)
    quantizer_options: tuple[str, ...] = ("crf",)
    quantizers: tuple[int, int, int] | None = None
    """The values of `quantizer_options` at the minimum, default and maximum quality."""
    has_full_range: bool = True


_ENCODERS = {
    "h264": _Encoder("libx264", (8, 10), options=H264_OPTIONS, quantizers=(40, 21, 5)),
    "hevc": _Encoder(
        "libx265", (8, 10, 12), options={"preset": "superfast", "x265-params": "log-level=none"}, quantizers=(40, 20, 4)
    ),
    "av1": _Encoder("libsvtav1", (8, 10), ("420",), {"preset": "11"}, quantizers=(58, 26, 4)),
    "vp9": _Encoder(
        "libvpx-vp9", options={"deadline": "realtime", "cpu-used": "7", "b": "0", "row-mt": "1"}, quantizers=(56, 22, 2)
    ),
    "mpeg2": _Encoder("mpeg2video", (8,), ("420", "422"), _MPEG2_OPTIONS, ("qmin", "qmax"), (20, 3, 1), False),
    "ffv1": _Encoder("ffv1", (8, 10, 12, 16), options={"level": "3", "g": "1"}),
    "prores": _Encoder("prores_aw", has_full_range=False),
    "dnxhr": _Encoder("dnxhd", has_full_range=False),
    "gif": _Encoder("gif"),
}
_TEN_BIT_FAMILIES = {"webm": "av1", **dict.fromkeys(["mp4", "mov", "matroska", "mpegts"], "hevc")}
"""That default above 8 bits. Phones do not play 10-bit H.264, and PyAV's VP9 encoder cannot write 10 bits."""
_FAMILY_BY_SOURCE_CODEC = {
    **{name: name for name in ("h264", "hevc", "av1", "vp9", "ffv1")},
    "mpeg2video": "mpeg2",
    "dnxhd": "dnxhr",
    **dict.fromkeys(
        ["prores", "cfhd", "jpeg2000", "apv", "aic", "hqx", "v210", "rawvideo", "r210", "qtrle", "png"], "prores"
    ),
    **dict.fromkeys(["huffyuv", "ffvhuff", "utvideo", "magicyuv", "lagarith"], "ffv1"),
}
"""Other intermediate and lossless codecs map to the nearest family that can be written."""
_DISTRIBUTION_FAMILIES = {"h264", "hevc", "av1", "vp9", "mpeg2"}
"""Most players show these only at 4:2:0, so a conversion to them subsamples the chroma."""


@dataclass(frozen=True)
class _Profile:
    source_name: str
    """The name that the decoder reports."""
    option_value: str
    pixel_format: str


_PROFILES = {
    "prores-proxy": _Profile("Proxy", "0", "yuv422p10le"),
    "prores-lt": _Profile("LT", "1", "yuv422p10le"),
    "prores-422": _Profile("Standard", "2", "yuv422p10le"),
    "prores-hq": _Profile("HQ", "3", "yuv422p10le"),
    "prores-4444": _Profile("4444", "4", "yuv444p10le"),
    "prores-4444xq": _Profile("XQ", "5", "yuv444p10le"),
    "dnxhr-lb": _Profile("DNXHR LB", "dnxhr_lb", "yuv422p"),
    "dnxhr-sq": _Profile("DNXHR SQ", "dnxhr_sq", "yuv422p"),
    "dnxhr-hq": _Profile("DNXHR HQ", "dnxhr_hq", "yuv422p"),
    "dnxhr-hqx": _Profile("DNXHR HQX", "dnxhr_hqx", "yuv422p10le"),
    "dnxhr-444": _Profile("DNXHR 444", "dnxhr_444", "yuv444p10le"),
}
"""By increasing bit rate within each family."""
_MXF_GOP_SIZE = "12"
"""An MXF index cannot refer to a keyframe that is far back."""
_DNXHR_MIN_SIZE_WH = 256, 120
_HDR_CHROMATICITY_SCALE = 50_000
_HDR_LUMINANCE_SCALE = 10_000
_HDR_OPTION_NAMES = {
    "libx264": ("x264-params", "mastering-display", "cll"),
    "libx265": ("x265-params", "master-display", "max-cll"),
    "libsvtav1": ("svtav1-params", "mastering-display", "content-light"),
}


@dataclass(frozen=True)
class EncoderSettings:
    """FFmpeg's encoder `name`, with its input format and its options."""

    name: str
    pixel_format: str
    options: dict[str, str]
    has_full_range: bool = True
    """Whether the codec can signal full-range samples."""


def select_encoder_settings(
    muxer: str, frame: Frame, clip: Clip | None, codec: CodecName | None = None, quality: int | None = None
) -> EncoderSettings:
    """Return the settings for frames like `frame` in `muxer`: `codec`, or else the nearest to the codec of `clip`."""
    color_space, source_family = frame.color_space, _FAMILY_BY_SOURCE_CODEC.get(clip.codec_name if clip else "")
    if clip and muxer == "mp4" and clip.path.suffix.lower() == ".webm":  # it is converted so that it plays anywhere
        source_family = None
    family = get_family(codec) if codec else _select_family(muxer, source_family, color_space.depth)
    encoder = _ENCODERS[family]
    if family == "dnxhr" and np.less(frame.size_wh, _DNXHR_MIN_SIZE_WH).any():
        raise InputError("DNxHR needs frames of at least {} x {} pixels; give --codec".format(*_DNXHR_MIN_SIZE_WH))
    if family in ("prores", "dnxhr"):
        profile = _PROFILES.get(codec or "") or _select_profile(family, frame, clip, quality)
        name = "prores_ks" if family == "prores" and frame.size_wh[0] % 2 else encoder.name  # slower, but of any width
        return EncoderSettings(name, profile.pixel_format, {"profile": profile.option_value}, False)
    depth, chroma = color_space.depth, color_space.chroma
    if family != source_family and family in _DISTRIBUTION_FAMILIES:
        depth = min(depth, 8 if family == "h264" and muxer != "mxf" and not color_space.tone_tables else 10)
        chroma = min(chroma, "422" if muxer == "mxf" else "420")
    if depth > encoder.depths[-1] == 8 and color_space.tone_tables and family != "gif":
        raise InputError(f"{family} is written with 8 bits, which is too few for HDR; give another --codec")
    quality = quality or (MASTER_QUALITY if muxer == "mxf" or chroma != "420" else DEFAULT_QUALITY)
    if family in ("h264", "hevc") and (frame.size_wh[0] % 2 or frame.size_wh[1] % 2):
        chroma = "444"
    options = dict(encoder.options)
    if muxer == "mxf" and family == "h264":
        options["g"] = _MXF_GOP_SIZE
    if family == source_family and clip and "Intra" in (clip.codec_profile or ""):
        options["g"] = "1"
    if encoder.quantizers:
        quantizer = np.interp(quality, [MIN_QUALITY, DEFAULT_QUALITY, MAX_QUALITY], encoder.quantizers)
        options |= dict.fromkeys(encoder.quantizer_options, str(round(quantizer)))
    pixel_format = get_pixel_format_name(min(chroma, encoder.chromas[-1]), min(depth, encoder.depths[-1]))
    return EncoderSettings(encoder.name, "pal8" if family == "gif" else pixel_format, options, encoder.has_full_range)


def _select_family(muxer: str, source_family: str | None, depth: int) -> str:
    if source_family and source_family in FAMILIES_BY_MUXER[muxer] and not (source_family == "vp9" and depth > 8):
        return source_family
    return _TEN_BIT_FAMILIES[muxer] if depth > 8 and muxer in _TEN_BIT_FAMILIES else FAMILIES_BY_MUXER[muxer][0]


def _select_profile(family: str, frame: Frame, clip: Clip | None, quality: int | None) -> _Profile:
    """Return the profile of `family` for `quality`, or that of `clip`, or one that holds the samples of `frame`."""
    profiles = [profile for name, profile in _PROFILES.items() if name.startswith(family)]
    subsampled_profiles = [profile for profile in profiles if "422" in profile.pixel_format]
    if quality:
        return subsampled_profiles[(quality - MIN_QUALITY) * len(subsampled_profiles) // MAX_QUALITY]
    if source_profile := next((x for x in profiles if clip and x.source_name == clip.codec_profile), None):
        return source_profile
    if frame.color_space.chroma == "444":
        return profiles[len(subsampled_profiles)]
    return _PROFILES["dnxhr-hq"] if family == "dnxhr" and frame.color_space.depth == 8 else subsampled_profiles[-1]


def add_hdr_options(settings: EncoderSettings, av_frame: av.VideoFrame) -> None:
    """Add the mastering display and the content light level of `av_frame` to the options of `settings`."""
    if settings.name not in _HDR_OPTION_NAMES:
        return
    option, display_name, light_name = _HDR_OPTION_NAMES[settings.name]
    parameters = [settings.options[option]] if option in settings.options else []
    if (side_data := av_frame.side_data.get("MASTERING_DISPLAY_METADATA")) is not None:
        rationals = struct.unpack_from("20i", bytes(side_data))
        values = np.divide(rationals[::2], np.maximum(rationals[1::2], 1))
        if settings.name != "libsvtav1":
            values = np.rint(values * ([_HDR_CHROMATICITY_SCALE] * 8 + [_HDR_LUMINANCE_SCALE] * 2)).astype(int)
        parameters.append(display_name + "=G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(*values))
    if (side_data := av_frame.side_data.get("CONTENT_LIGHT_LEVEL")) is not None:
        parameters.append(light_name + "={},{}".format(*struct.unpack_from("2I", bytes(side_data))))
    if parameters:
        settings.options[option] = ":".join(parameters)
