"""Container features that the decoders ignore: a clean aperture, and audio streams without a decoder."""

import io
import struct
import subprocess
from pathlib import Path

import av
import numpy as np
import PIL.Image
import pillow_heif
import pytest

from facenym.errors import InputError
from facenym.media.audio import AudioWriter
from facenym.media.images import read_image
from facenym.media.video import Clip


def add_clean_aperture(content, width, height, offset_x):
    """Return the single-item HEIF `content` with a `clap` property, placed before any rotation."""
    content = bytearray(content)
    clap = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, offset_x, 1, 0, 1)

    def add_to_field(position, amount):
        struct.pack_into(">I", content, position, struct.unpack_from(">I", content, position)[0] + amount)

    ipco, ipma, iloc = (content.index(box_type) - 4 for box_type in (b"ipco", b"ipma", b"iloc"))
    position, property_types = ipco + 8, []
    while position < ipma:
        property_types.append(bytes(content[position + 4 : position + 8]))
        position += struct.unpack_from(">I", content, position)[0]
    has_base_offset = content[iloc + 13] >> 4
    add_to_field(iloc + 20 + 2 * content[iloc + 8] + 2 * (not has_base_offset), len(clap) + 1)
    for box_type, amount in {b"meta": 41, b"iprp": 41, b"ipco": 40, b"ipma": 1}.items():
        add_to_field(content.index(box_type) - 4, amount)
    content.insert(ipma + 19 + content[ipma + 18] - (b"irot" in property_types), 0x80 | len(property_types) + 1)
    content[ipma + 18] += 1
    return content[:ipma] + clap + content[ipma:]


@pytest.mark.parametrize(
    ("image_format", "orientation", "shape"), [("AVIF", 1, (128, 96)), ("AVIF", 6, (96, 128)), ("HEIF", 1, (128, 96))]
)
def test_pixels_outside_the_clean_aperture_are_dropped(image_format, orientation, shape):
    pillow_heif.register_heif_opener()
    pixels, file, exif = np.zeros((128, 256, 3), np.uint8), io.BytesIO(), PIL.Image.Exif()
    pixels[:, :96], exif[PIL.ExifTags.Base.Orientation] = 255, orientation
    PIL.Image.fromarray(pixels).save(file, image_format, **({"exif": exif} if orientation != 1 else {}))
    Path("image").write_bytes(add_clean_aperture(file.getvalue(), 96, 128, -80))
    decoded = read_image(Path("image")).pixels
    assert decoded.shape[:2] == shape
    assert decoded.min() > 200


def test_an_undecodable_audio_stream_is_dropped_only_if_it_is_spatial_audio():
    inputs = "-f lavfi -i testsrc=d=0.2:s=64x64 -f lavfi -i sine=d=0.2 -map 0 -map 1 -map 1"
    subprocess.run(f"ffmpeg -v error {inputs} -c:a:0 aac -c:a:1 alac source.mov".split(), check=True)

    def count_output_streams(codec_tag):
        (path := Path("retagged.mov")).write_bytes(Path("source.mov").read_bytes().replace(b"alac", codec_tag))
        with av.open(path) as source, av.open("output.mov", "w") as output:
            AudioWriter(Clip.open(path), source, output)
            return len(output.streams.audio)

    assert (count_output_streams(b"alac"), count_output_streams(b"apac")) == (2, 1)
    with pytest.raises(InputError, match="stream 2; --mute"):
        count_output_streams(b"zzzz")
