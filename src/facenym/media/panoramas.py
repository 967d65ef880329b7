"""The GPano XMP properties that a viewer needs to project a 360-degree photo."""

import re

_PIXEL_COUNT = r"-?[0-9]{1,6}"
_VALUE_PATTERNS = {
    "ProjectionType": "equirectangular|cylindrical",
    "UsePanoramaViewer": "[Tt]rue|[Ff]alse",
    "FullPanoWidthPixels": _PIXEL_COUNT,
    "FullPanoHeightPixels": _PIXEL_COUNT,
    "CroppedAreaImageWidthPixels": _PIXEL_COUNT,
    "CroppedAreaImageHeightPixels": _PIXEL_COUNT,
    "CroppedAreaLeftPixels": _PIXEL_COUNT,
    "CroppedAreaTopPixels": _PIXEL_COUNT,
}


def read_projection(xmp: object) -> dict[str, str]:
    """Return the valid projection properties in the packet `xmp`, as attributes or elements; none without a type."""
    text = xmp.decode("latin-1") if isinstance(xmp, bytes) else str(xmp)
    if "GPano:" not in text:
        return {}
    properties = {
        name: match[1]
        for name, pattern in _VALUE_PATTERNS.items()
        if (match := re.search(rf"""GPano:{name}\s*(?:=\s*["']|>)\s*({pattern})\s*["'<]""", text))
    }
    return properties if "ProjectionType" in properties else {}
