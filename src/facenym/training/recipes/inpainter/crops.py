"""The inpainter's training data: stored crops with their meshes, masks and model-labelled traits."""

import logging
from collections.abc import Iterator

import cv2
import numpy as np

from facenym import landmarks
from facenym.analysis.analyzer import FaceAnalyzer
from facenym.generators.compositing.occlusion import compute_visibility_mask
from facenym.generators.head import HeadModel
from facenym.generators.inpaint.conditioning import GUIDE_INDICES, get_crop_matrix
from facenym.geometry import compose_affine, crop_image, invert_affine, transform_points
from facenym.training.data.cache import encode_webp, load_or_build, pack_images
from facenym.training.data.datasets import Corpus, Photo, read_rgb
from facenym.types import Array, Image

log = logging.getLogger(__name__)

STORED_FACE_WIDTHS = 1.8
"""The side of a stored crop. The excess over the network's crop is for augmentation."""
MASK_SIZE_PX = 96
_SIZES_PX = {"sharp": 320, "synthetic": 320, "celeba": 160, "fairface": 176, "utkface": 224}
_WEBP_QUALITIES = {"sharp": 91, "synthetic": 89, "celeba": 85, "fairface": 82, "utkface": 78}
"""A lower quality would smooth away the skin texture of the sharp sets."""
_MIN_DETAIL_RATIOS = {"fairface": 0.15, "utkface": 0.1}
"""Many photos of these sets are enlarged from a few pixels. This is the Laplacian's std over the image's."""
_FRONTAL_MAX_YAW_DEGREES = 25
_MIN_VISIBLE_FRACTION_FRONTAL = 0.75
_MIN_VISIBLE_FRACTION_TURNED = 0.55


def load_crops(corpus: Corpus, head: HeadModel, name: str) -> dict[str, Array]:
    """Return the records of data set `name` as arrays by field. They are computed once and cached."""

    def build_arrays() -> dict[str, Array]:
        log.info("cropping the faces of %s", name)
        records = [*_iter_records(corpus.load_photos(name), head, name)]
        images = pack_images("images", [record.pop("image") for record in records]) if records else {}
        return images | {key: np.stack([record[key] for record in records]) for key in next(iter(records), {})}

    return load_or_build(corpus.work_directory / f"inpainter-{name}.npz", build_arrays)


def get_pixel_matrix(width: int, height: int) -> Array:
    """Return the (2, 3) transform from coordinates between -1 and 1 to the pixels of an image of that size."""
    return np.array([[width, 0, width - 1], [0, height, height - 1]]) / 2


def _iter_records(photos: list[Photo], head: HeadModel, name: str) -> Iterator[dict[str, Array]]:
    analyzer = FaceAnalyzer()
    for photo in photos:
        image = read_rgb(photo.path)
        gray = image[..., 1]
        if cv2.Laplacian(gray, cv2.CV_32F).std() < _MIN_DETAIL_RATIOS.get(name, 0) * gray.std():
            continue
        if (surface := analyzer.fitter.fit_points(image, photo.points)) is None:
            continue
        is_frontal = abs(landmarks.get_yaw_pitch(surface)[0]) < _FRONTAL_MAX_YAW_DEGREES
        min_fraction = _MIN_VISIBLE_FRACTION_FRONTAL if is_frontal else _MIN_VISIBLE_FRACTION_TURNED
        if analyzer.parser.get_visible_fraction(image, surface) >= min_fraction:
            yield _create_record(analyzer, head, image, analyzer.fitter.refine_eyes(image, surface), name)


def _create_record(analyzer: FaceAnalyzer, head: HeadModel, image: Image, mesh: Array, name: str) -> dict[str, Array]:
    """Return one face's fields. Their coordinates run from -1 to 1, across the crop and across `image`."""
    pose, parsing, size_px = head.estimate_pose(mesh), analyzer.parser(image, mesh), _SIZES_PX[name]
    to_pixels, to_mask = (
        get_crop_matrix(mesh, pose.scale, pose.roll, size, STORED_FACE_WIDTHS) for size in (size_px, MASK_SIZE_PX)
    )
    to_crop = compose_affine(invert_affine(get_pixel_matrix(size_px, size_px)), to_pixels)
    masks = [
        crop_image(mask, compose_affine(to_mask, invert_affine(parsing.matrix)), MASK_SIZE_PX, cv2.BORDER_REPLICATE)
        for mask in (255 - compute_visibility_mask(mesh, parsing), 255 * parsing.glasses)
    ]
    shape_code = head.encode_shape(mesh, pose)
    own_guide = head.replace_shape(mesh, pose, head.decode_shape(shape_code))
    return {
        "image": encode_webp(crop_image(image, to_pixels, size_px, cv2.BORDER_REPLICATE), _WEBP_QUALITIES[name]),
        "masks": np.packbits(np.array(masks) > 127),
        "points": transform_points(to_crop, own_guide[GUIDE_INDICES, :2]).astype(np.float32),
        "head_to_crop": pose.scale * pose.rotation[:, :2] @ to_crop[:, :2].T,
        "source_to_crop": compose_affine(to_crop, get_pixel_matrix(*image.shape[1::-1])),
        "shape_code": shape_code.astype(np.float32),
        "angles": np.array(landmarks.get_yaw_pitch(mesh)),
        "has_glasses": np.array(parsing.glasses.any()),
        "traits": analyzer.steering_recognizer.embed_with_traits(image, landmarks.get_five_points(mesh))[1].to_row(),
    }
