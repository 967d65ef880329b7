"""COCO JSON files."""

import json
from typing import Any

from facenym.media.tables import decode_text
from facenym.pipelines.datasets.labels.editor import LabelEditor


def is_coco(content: bytes) -> bool:
    """Return whether `content` is meant as a COCO file. It may be malformed."""
    text = decode_text(content)
    return '"images"' in text and '"file_name"' in text


def edit_coco(content: bytes, editor: LabelEditor) -> bytes:
    """Return the COCO file `content` with new paths, and without names or the images that were not published."""
    document = json.loads(decode_text(content))
    jobs_by_id, images = {}, []
    for image in document["images"]:
        if job := editor.find_published_job(image["file_name"]):
            jobs_by_id[image["id"]], editor.label_sizes_wh[job] = job, (image.get("width"), image.get("height"))
            file_name = editor.format_reference(image["file_name"], job)
            images.append(editor.edit_value(image | {"file_name": ""}, job) | {"file_name": file_name})
    edited: dict[str, Any] = {}
    for key, value in document.items():
        if key == "images":
            edited[key] = sorted(images, key=lambda image: image["file_name"])  # the source order is alphabetical
        elif key == "annotations":
            edited[key] = [editor.edit_value(x, job) for x in value if (job := jobs_by_id.get(x["image_id"]))]
        elif key == "licenses":  # "Attribution License" is not a person
            edited[key] = [
                {name: editor.scrubber.scrub_known_names(x) if isinstance(x, str) else x for name, x in item.items()}
                for item in value
            ]
        else:
            edited |= editor.edit_value({key: value})
    return json.dumps(edited).encode()
