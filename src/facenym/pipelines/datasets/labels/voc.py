"""Pascal VOC annotations and segmentation masks."""

import io
import re

import PIL.Image
from lxml import etree

from facenym.errors import InputError
from facenym.media.paths import FileJob
from facenym.pipelines.datasets.labels.editor import LabelEditor
from facenym.pipelines.datasets.labels.names import is_person_field, is_sensitive_field

_MAX_MASK_COLORS = 64
"""An image with more colors may be a photo, and must not be copied."""
_ROOT_PATTERN = re.compile(rb"<annotation[\s>]")
_CLASS_PARENTS = frozenset(["object", "part", "attribute"])
"""In these, `name` is a class or an attribute, and not a person."""


def is_voc(content: bytes) -> bool:
    """Return whether `content`, in any common encoding, is meant as a Pascal VOC annotation."""
    return bool(_ROOT_PATTERN.search(content.replace(b"\0", b"")))


def _parse_annotation(content: bytes) -> etree._Element:
    return etree.fromstring(content, etree.XMLParser(resolve_entities="internal", remove_pis=True))


def read_image_reference(content: bytes) -> str:
    """Return the `filename` of the annotation `content`."""
    return _parse_annotation(content).findtext("filename", "")


def edit_voc(content: bytes, editor: LabelEditor, job: FileJob) -> bytes:
    """Return the annotation `content` of the image of `job` with new paths, and without names."""
    root = _parse_annotation(content)
    editor.label_sizes_wh[job] = root.findtext("size/width"), root.findtext("size/height")
    paths = {"filename": job.target.name, "path": editor.format_reference(str(job.source.absolute()), job)}
    if (root.findtext("folder") or "").strip() == job.source.absolute().parent.name != "":
        paths["folder"] = job.target.parent.name if job.target.parent != editor.root else "images"
    for element in [x for x in root.iterdescendants() if is_sensitive_field(_get_field_name(x))]:
        element.getparent().remove(element)
    for element in root.iter():
        parent = element.getparent()
        if element.text and element.text.strip():
            if parent is root and element.tag in paths:
                element.text = paths[element.tag]
            elif any(map(_holds_person, [element, *element.iterancestors()])):
                element.text = editor.scrubber.scrub_person(element.text)
            else:
                element.text = editor.edit_text(element.text, job)
        if element.tail and element.tail.strip():
            element.tail = editor.edit_text(element.tail, job)
        for name, value in element.items():
            if is_sensitive_field(name):
                del element.attrib[name]
            else:
                element.set(name, editor.edit_value(value, job, is_person_field(name)))
    return etree.tostring(root, encoding="utf-8") + b"\n"


def _get_field_name(element: etree._Element) -> str:
    if element.tag == "value" and element.getparent().tag == "attribute":
        return element.getparent().findtext("name", "")
    return element.tag if isinstance(element.tag, str) else ""  # a comment's tag is a function


def _holds_person(element: etree._Element) -> bool:
    if element.tag == "name":
        return element.getparent().tag not in _CLASS_PARENTS
    return is_person_field(_get_field_name(element))


def edit_mask(content: bytes, _editor: LabelEditor, _job: FileJob) -> bytes:
    """Return the PNG mask `content` with the same indices and palette, and without metadata."""
    with PIL.Image.open(io.BytesIO(content), formats=["PNG"]) as mask:
        if mask.getcolors(_MAX_MASK_COLORS) is None:
            raise InputError(f"it has more than {_MAX_MASK_COLORS} colors, so it is not a segmentation mask")
        mask.save(buffer := io.BytesIO(), "PNG", icc_profile=None)
    return buffer.getvalue()
