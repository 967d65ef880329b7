"""Large portraits warped to the shape-normalized texture frame, with alpha mattes."""

from typing import Any

import cv2
import numpy as np

from facenym import landmarks
from facenym.analysis.mesh import MeshFitter
from facenym.generators.head import FACE_WIDTH_FRACTION, TEXTURE_SIZE_PX, HeadModel
from facenym.generators.mesh.unwrap import extract_foreground, unwrap_head
from facenym.models.registry import MODELS
from facenym.models.runtime import LiteNetwork
from facenym.training.data.cache import load_or_build, pack_images
from facenym.training.data.datasets import Corpus, Photo, read_rgb
from facenym.training.data.meshes import find_mirror_indices
from facenym.types import Array, Image

_MAX_UPSCALE = 1.9
_MAX_POSE_SINE = 0.3
_JPEG_QUALITY = 97
_BOX_HEIGHT_FACE_WIDTHS = 1.4
_MIN_WARP_SCALE = 0.75
_MAX_WARP_SCALE = 1.05


def load_heads(corpus: Corpus, head: HeadModel, name: str) -> dict[str, Array]:
    """Return the frontal portraits of data set `name`: their indices, `meshes`, JPEG `textures` and 128 px `mattes`.

    `has_plain_background` is true where a photo shows the whole head on a uniform background.
    """
    return load_or_build(
        corpus.work_directory / f"heads-{name}.npz", lambda: _warp_portraits(corpus.load_photos(name), head)
    )


def _warp_portraits(photos: list[Photo], head: HeadModel) -> dict[str, Any]:
    fitter, segmenter, mirror_indices = MeshFitter(), LiteNetwork(MODELS["selfie"]), find_mirror_indices(head.mean)
    rows = []
    for index, photo in enumerate(photos):
        scale = (
            _BOX_HEIGHT_FACE_WIDTHS * FACE_WIDTH_FRACTION * TEXTURE_SIZE_PX / (photo.faces[0, 3] - photo.faces[0, 1])
        )
        if scale > _MAX_UPSCALE:
            continue
        image = read_rgb(photo.path)
        mesh = _fit_symmetrized_mesh(fitter, image, photo.points, mirror_indices)
        if mesh is None or np.abs(head.estimate_pose(mesh).rotation[:2, 2]).max() > _MAX_POSE_SINE:
            continue
        if not _MIN_WARP_SCALE < scale < _MAX_WARP_SCALE:
            image = cv2.resize(
                image, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA
            )
            mesh = (mesh + 0.5) * scale - 0.5
        has_plain_background = "generated-faces" in photo.path.parts
        color, matte = unwrap_head(head, extract_foreground(segmenter, image, has_plain_background), mesh)
        texture = cv2.imencode(
            ".jpg", cv2.cvtColor(color, cv2.COLOR_RGBA2BGR), [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY]
        )[1]
        rows.append((index, mesh.astype("f4"), texture, matte, has_plain_background))
    indices, meshes, textures, mattes, plain_flags = zip(*rows, strict=True)
    return {
        "indices": indices,
        "meshes": meshes,
        **pack_images("textures", textures),
        "mattes": mattes,
        "has_plain_background": plain_flags,
    }


def _fit_symmetrized_mesh(fitter: MeshFitter, image: Image, points: Array, mirror_indices: Array) -> Array | None:
    """Return the mean of the mesh fits to `image` and to its horizontal flip, or None if either fails."""
    flipped, flip_offset = cv2.flip(image, 1), np.array([image.shape[1] - 1, 0, 0])
    first = fitter.fit_points(image, points)
    second = fitter.fit_points(flipped, points[[1, 0, 2, 4, 3]] * [-1, 1] + flip_offset[:2])
    if first is None or second is None:
        return None
    return fitter.refine_eyes(
        image, (first + second[mirror_indices[: landmarks.SURFACE_POINT_COUNT]] * [-1, 1, 1] + flip_offset) / 2
    )
