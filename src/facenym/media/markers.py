"""Timeline markers in the interchange formats of editing programs.

OpenTimelineIO has no wheel for this version of Python, so its JSON schema is written directly.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from facenym.media.timecodes import Timecode


@dataclass(frozen=True)
class Marker:
    """A range of `frame_count` frames from `frame_index`, which counts from the first frame of the video."""

    frame_index: int
    frame_count: int
    name: str
    is_urgent: bool


@dataclass(frozen=True)
class MarkedVideo:
    """The video at `path`, whose first frame has `timecode`, with its `markers`."""

    path: Path
    size_wh: tuple[int, int]
    frame_rate: Fraction
    frame_count: int
    timecode: Timecode
    audio_channel_count: int
    markers: Sequence[Marker]

    @property
    def name(self) -> str:
        """The file name, without the characters that XML and EDL cannot hold."""
        return "".join(character if character.isprintable() else "_" for character in self.path.name)

    @property
    def url(self) -> str:
        """The file URL, by which an editing program links the media."""
        return self.path.resolve().as_uri()


def _format_otio(video: MarkedVideo) -> str:
    first_index = video.timecode.frame_index

    def create_object(schema: str, **fields: object) -> dict[str, object]:
        return {"OTIO_SCHEMA": schema, **fields}

    def create_time(frame_count: int) -> object:
        return create_object("RationalTime.1", rate=float(video.frame_rate), value=float(frame_count))

    def create_range(frame_index: int, frame_count: int) -> object:
        return create_object("TimeRange.1", start_time=create_time(frame_index), duration=create_time(frame_count))

    def create_item(schema: str, name: str, **fields: object) -> object:
        return create_object(schema, name=name, metadata={}, source_range=None, effects=[], markers=[]) | fields

    def create_track(kind: str, markers: Sequence[object] = ()) -> object:
        media_range = create_range(first_index, video.frame_count)
        reference = create_object(
            "ExternalReference.1", name=video.name, metadata={}, target_url=video.url, available_range=media_range
        )
        clip = create_item("Clip.1", video.name, source_range=media_range, media_reference=reference, markers=markers)
        return create_item("Track.1", kind, kind=kind, children=[clip])

    markers = [
        create_object(
            "Marker.2",
            name=marker.name,
            metadata={},
            color="RED" if marker.is_urgent else "YELLOW",
            marked_range=create_range(first_index + marker.frame_index, marker.frame_count),
        )
        for marker in video.markers
    ]
    tracks = [create_track("Video", markers), *[create_track("Audio")] * bool(video.audio_channel_count)]
    timeline = create_object(
        "Timeline.1",
        name=video.name,
        metadata={},
        global_start_time=create_time(first_index),
        tracks=create_item("Stack.1", "tracks", children=tracks),
    )
    return json.dumps(timeline, indent=2) + "\n"


def _format_edl(video: MarkedVideo) -> str:
    """Return a CMX 3600 list in DaVinci Resolve's marker layout: a one-frame event and a note for each marker."""
    lines = [f"TITLE: {video.name}", f"FCM: {'DROP' if video.timecode.is_drop_frame else 'NON-DROP'} FRAME", ""]
    for number, marker in enumerate(video.markers, 1):
        start = video.timecode.add_frames(marker.frame_index)
        times, color = f"{start} {start.add_frames(1)}", "Red" if marker.is_urgent else "Yellow"
        lines.append(f"{number:03}  001      V     C        {times} {times}  ")
        lines += [f" |C:ResolveColor{color} |M:{marker.name} |D:{marker.frame_count}", ""]
    return "\r\n".join(lines)


def _add_fields(parent: Element, tag: str, attributes: dict[str, str] | None = None, /, **fields: object) -> Element:
    """Add and return the element `tag`, with a child that holds the text of each of `fields`."""
    element = SubElement(parent, tag, attributes or {})
    for name, value in fields.items():
        SubElement(element, name).text = str(value)
    return element


def _serialize_xml(root: Element) -> str:
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE {root.tag}>\n{ElementTree.tostring(root, "unicode")}\n'


def _format_xmeml(video: MarkedVideo) -> str:
    """Return Final Cut Pro 7 XML, which Premiere Pro imports as a sequence with markers."""
    timecode, count = video.timecode, video.frame_count

    def add_rate(parent: Element) -> Element:
        is_ntsc = video.frame_rate.denominator == 1001
        _add_fields(parent, "rate", timebase=timecode.nominal_rate, ntsc=str(is_ntsc).upper())
        return parent

    def add_video(parent: Element) -> tuple[Element, Element]:
        display_format = "DF" if timecode.is_drop_frame else "NDF"
        add_rate(
            _add_fields(parent, "timecode", string=timecode, frame=timecode.frame_index, displayformat=display_format)
        )
        media = SubElement(add_rate(parent), "media")
        return media, SubElement(media, "video")

    def add_clip_item(track: Element, item_id: str) -> Element:
        extent = {"duration": count, "start": 0, "end": count, "in": 0, "out": count}
        return add_rate(_add_fields(track, "clipitem", {"id": item_id}, name=video.name, **extent))

    root, size = Element("xmeml", version="4"), {"width": video.size_wh[0], "height": video.size_wh[1]}
    sequence = _add_fields(root, "sequence", {"id": "sequence"}, name=video.name, duration=count)
    sequence_media, sequence_video = add_video(sequence)
    add_rate(_add_fields(SubElement(sequence_video, "format"), "samplecharacteristics", **size))
    item = add_clip_item(SubElement(sequence_video, "track"), "video")
    file = _add_fields(item, "file", {"id": "file"}, name=video.name, pathurl=video.url, duration=count)
    file_media, file_video = add_video(file)
    _add_fields(file_video, "samplecharacteristics", **size)
    sequence_audio = SubElement(sequence_media, "audio")
    if channel_count := video.audio_channel_count:
        _add_fields(file_media, "audio", channelcount=channel_count)
    for number in range(1, channel_count + 1):
        item = add_clip_item(SubElement(sequence_audio, "track"), f"audio-{number}")
        SubElement(item, "file", id="file")
        _add_fields(item, "sourcetrack", mediatype="audio", trackindex=number)
    for marker in video.markers:
        extent = {"in": marker.frame_index, "out": marker.frame_index + marker.frame_count}
        _add_fields(sequence, "marker", None, name=marker.name, comment="", **extent)
    return _serialize_xml(root)


def _format_fcpxml(video: MarkedVideo) -> str:
    """Return FCPXML for Final Cut Pro, in which urgent markers are to-do items."""

    def format_duration(frame_count: int) -> str:
        return f"{frame_count * video.frame_rate.denominator}/{video.frame_rate.numerator}s"

    first_index, (width, height) = video.timecode.frame_index, map(str, video.size_wh)
    start, duration = format_duration(first_index), format_duration(video.frame_count)
    timing = {"format": "r1", "duration": duration, "tcFormat": "DF" if video.timecode.is_drop_frame else "NDF"}
    resources = SubElement(root := Element("fcpxml", version="1.8"), "resources")
    SubElement(resources, "format", id="r1", frameDuration=format_duration(1), width=width, height=height)
    asset = SubElement(resources, "asset", id="r2", name=video.name, src=video.url, start=start, duration=duration)
    asset.attrib |= {"format": "r1", "hasVideo": "1", "hasAudio": str(int(bool(video.audio_channel_count)))}
    project = SubElement(SubElement(SubElement(root, "library"), "event", name="facenym"), "project", name=video.name)
    spine = SubElement(SubElement(project, "sequence", timing, tcStart=start), "spine")
    clip = SubElement(spine, "asset-clip", timing, name=video.name, ref="r2", offset=start, start=start)
    for marker in video.markers:
        attributes = {
            "start": format_duration(first_index + marker.frame_index),
            "duration": format_duration(marker.frame_count),
            "value": marker.name,
        }
        SubElement(clip, "marker", attributes | ({"completed": "0"} if marker.is_urgent else {}))
    return _serialize_xml(root)


MARKER_FORMATTERS: dict[str, Callable[[MarkedVideo], str]] = {
    ".otio": _format_otio,
    ".edl": _format_edl,
    ".xml": _format_xmeml,
    ".fcpxml": _format_fcpxml,
}
"""By suffix, the function that returns the text of the marker file."""
