"""Anonymizing every page of an image, and any face in its alpha channel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from facenym.errors import NoFaceError
from facenym.geometry import get_pixel_box
from facenym.media.boxes import UserBox, overlaps_image
from facenym.media.image_encoding import replace_pixels
from facenym.media.images import ImagePage, convert_samples_to_rgb
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.results import FaceResult
from facenym.types import Array

if TYPE_CHECKING:
    from facenym.pipelines.plans.rendering import StoredFile

WITHHELD_HINT = ", so nothing was written; check it, then give --boxes or --allow-no-face"
_DITHER_BLUR_SIGMA_PX = 1.2
"""Turns dithered 1-bit alpha into gray levels."""
_MIN_ALPHA_FACE_SCORE = 0.7
_ALPHA_CENTER_INSET = 0.25
_ALPHA_COVER_MARGIN = 0.15
"""Both as a fraction of the face's size."""


def anonymize_pages(
    run: Run, pages: list[ImagePage], name: str | None, boxes: Sequence[UserBox], stored: StoredFile | None = None
) -> tuple[list[ImagePage], tuple[FaceResult, ...]]:
    """Return the anonymized `pages` and their faces. Each of `boxes` must overlap at least one page.

    No tracker bridges a missed detection here, so any page or frame with no face and no box raises NoFaceError.
    With `stored`, the faces come from a plan.
    """
    sizes_wh = [(page.pixels.shape[1], page.pixels.shape[0]) for page in pages]
    for box in boxes:
        box.check_coverage(next((size for size in sizes_wh if overlaps_image(box.xyxy, size)), sizes_wh[0]))
    output_pages, faces = [], []
    for number, page in enumerate(pages, 1):
        page_boxes = [box.xyxy for box in boxes if overlaps_image(box.xyxy, sizes_wh[number - 1])]
        result = run.anonymize_page(page.pixels, name, page_boxes, stored.read_frame(number - 1) if stored else None)
        page_faces = [*result.faces]
        if run.options.mode == "portrait":
            output_pages.append(ImagePage(result.image, duration_ms=page.duration_ms, loop_count=page.loop_count))
        else:
            output_pages.append(replace_pixels(page, result.image))
            page_faces += _cover_faces_in_alpha(run, output_pages[-1].alpha)
        is_planned = stored and stored.has_content(range(number - 1, number))
        if not (page_faces or page_boxes or is_planned or run.options.allow_no_face):
            location = f" on page or frame {number} of {len(pages)}" if len(pages) > 1 else ""
            raise NoFaceError(f"no face found{location}{WITHHELD_HINT}")
        faces += [replace(face, page=number) for face in page_faces] if len(pages) > 1 else page_faces
    return output_pages, tuple(faces)


def _cover_faces_in_alpha(run: Run, alpha: Array | None) -> list[FaceResult]:
    """Flatten the faces that `alpha` depicts, in place. A cutout's outline is none: its center is uniformly opaque."""
    if alpha is None or not np.ptp(alpha):
        return []
    plane, covered = cv2.GaussianBlur(convert_samples_to_rgb(alpha[..., None]), (0, 0), _DITHER_BLUR_SIGMA_PX), []
    for face in (*run.analyzer.detector(plane), *run.analyzer.detector(~plane)):
        corners = face.xyxy.reshape(2, 2)
        left, top, right, bottom = get_pixel_box(corners, alpha.shape, -_ALPHA_CENTER_INSET * np.ptp(corners, 0).min())
        if face.score < _MIN_ALPHA_FACE_SCORE or len(np.unique(alpha[top:bottom, left:right])) == 1:
            continue
        left, top, right, bottom = box = get_pixel_box(corners, alpha.shape, _ALPHA_COVER_MARGIN * face.size)
        alpha[top:bottom, left:right] = alpha[top:bottom, left:right].mean()
        covered.append(FaceResult(box, "covered", reason="drawn in the transparency"))
    return covered
