"""The IPTC digital source type: public XMP metadata that declares the faces in a file synthetic."""

import os
import struct
from pathlib import Path
from typing import Any

from PIL.PngImagePlugin import PngInfo

_IPTC_URI_PREFIX = "http://cv.iptc.org/newscodes/digitalsourcetype/"
SOURCE_TYPES = {
    "inplace": _IPTC_URI_PREFIX + "compositeWithTrainedAlgorithmicMedia",
    "portrait": _IPTC_URI_PREFIX + "trainedAlgorithmicMedia",
}

_IPTC_NAMESPACE = "http://iptc.org/std/Iptc4xmpExt/2008-02-29/"
_GPANO_NAMESPACE = "http://ns.google.com/photos/1.0/panorama/"
_XMP_BOX_TYPE = b"uuid" + bytes.fromhex("BE7ACFCB97A942E89C71999491E3AFAC")
TIFF_XMP_TAG = 700


def build_xmp_packet(source_type: str | None, projection: dict[str, str] | None = None) -> bytes:
    """Return an XMP packet with the `source_type` URI and the GPano properties in `projection`; empty without both."""
    attributes: dict[str, str] = {}
    if source_type:
        attributes |= {"xmlns:Iptc4xmpExt": _IPTC_NAMESPACE, "Iptc4xmpExt:DigitalSourceType": source_type}
    if projection:
        attributes |= {"xmlns:GPano": _GPANO_NAMESPACE} | {f"GPano:{name}": value for name, value in projection.items()}
    if not attributes:
        return b""
    attribute_text = "".join(f' {name}="{value}"' for name, value in attributes.items())
    return (
        '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description rdf:about=""'
        f"{attribute_text}/>"
        '</rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
    ).encode()


def build_xmp_save_options(image_format: str, xmp: bytes) -> dict[str, Any]:
    """Return Pillow `save` arguments that embed the packet `xmp` in `image_format`. BMP and GIF ignore them."""
    if image_format == "PNG":
        (png_info := PngInfo()).add_itxt("XML:com.adobe.xmp", xmp.decode())
        return {"pnginfo": png_info}
    return {"tiffinfo": {TIFF_XMP_TAG: xmp}} if image_format == "TIFF" else {"xmp": xmp}


def build_gif_xmp_trailer(xmp: bytes) -> bytes:
    """Return an extension with the packet `xmp` and the trailer, to replace a GIF's last byte.

    The descending bytes lead a reader that parses the XMP as sub-blocks to the block terminator.
    """
    return b"\x21\xff\x0bXMP DataXMP" + xmp + bytes([1, *range(255, -1, -1), 0]) + b";"


def append_xmp_to_video(path: Path, container: str, source_type: str) -> None:
    """Append XMP with `source_type` to the file at `path`, if `container` is mp4, mov or gif."""
    with path.open("r+b") as file:
        if container in ("mp4", "mov"):
            file.seek(0, os.SEEK_END)
            file.write(struct.pack(">I", 4 + len(box := _XMP_BOX_TYPE + build_xmp_packet(source_type))) + box)
        elif container == "gif":
            file.seek(-1, os.SEEK_END)
            file.write(build_gif_xmp_trailer(build_xmp_packet(source_type)))
