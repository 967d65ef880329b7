"""Augmented batches for the inpainter."""

from collections.abc import Iterator

import cv2
import numpy as np
import torch

from facenym import landmarks
from facenym.generators.head import HeadModel, spread_offsets
from facenym.generators.inpaint import conditioning
from facenym.generators.inpaint.conditioning import CROP_SIZE_PX, GUIDE_INDICES, INPUT_SIZE_PX, CropLayout
from facenym.generators.inpaint.prior import IdentityPrior
from facenym.generators.protocols import IdentitySpec
from facenym.geometry import compose_affine, invert_affine, transform_points
from facenym.identity.sphere import sample_unit_vector
from facenym.training.data.cache import decode_image, unpack_images
from facenym.training.data.datasets import Corpus
from facenym.training.recipes.inpainter.crops import MASK_SIZE_PX, STORED_FACE_WIDTHS, get_pixel_matrix, load_crops
from facenym.types import Array, Image, Traits

_DATASET_FRACTIONS = {"sharp": 0.17, "synthetic": 0.17, "celeba": 0.37, "fairface": 0.22, "utkface": 0.07}
_YAW_DOUBLING_DEGREES = 22
"""A face that is turned this far is sampled twice as often as a frontal one."""
_GLASSES_WEIGHT = 3.5
_COMMON_AGE_RANGE = (13, 58)
_RARE_AGE_WEIGHT = 2
_RARE_OPENING_WEIGHT = 3
_RARE_OPENING_QUANTILE = 0.05
"""This fraction of a data set has the most closed eyes, and the same fraction the most open mouths."""
_MARGIN_RANGE = (0.035, 0.16)
_FOREHEAD_RANGE = (-0.1, 0.2)
"""Both are in face widths. A negative forehead adds nothing to the hole."""
_FOREHEAD_INDICES = landmarks.OVAL[-3:] + landmarks.OVAL[:4]
_ROLL_STD = 0.04
_ZOOM_RANGE = (0.95, 1.04)
_MAX_SHIFT = 0.03
_LOG_EXPOSURE_MEAN_STD = (-0.08, 0.17)
_LOG_WHITE_BALANCE_STD = 0.05
_LOG_GAMMA_STD = 0.12
_SATURATION_STD = 0.15
_GRAYSCALE_PROBABILITY = 0.03
_LOW_RESOLUTION_PROBABILITY = 0.09
_LOW_RESOLUTION_RANGE_PX = (28, 96)
_LENS_ATTRIBUTE_INDEX = 4
_LENS_BRIGHTNESSES = (-1.5, -0.6)
_LENS_IDENTITY_WEIGHTS = (0.1, 1)
"""At its full weight, the identity loss would remove sunglasses."""
_MIRRORED_FIVE_POINTS = [1, 0, 2, 4, 3]
_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


class FaceSampler:
    """Samples and augments the faces of `corpus`. `records` holds their fields."""

    def __init__(self, corpus: Corpus, head: HeadModel):
        self.head = head
        datasets = {name: arrays for name in _DATASET_FRACTIONS if (arrays := load_crops(corpus, head, name))}
        self._images = [image for arrays in datasets.values() for image in unpack_images(arrays, "images")]
        keys = {key for arrays in datasets.values() for key in arrays if not key.startswith("images")}
        self.records = {key: np.concatenate([arrays[key] for arrays in datasets.values()]) for key in keys}
        weights = np.concatenate([_DATASET_FRACTIONS[name] * _compute_weights(x) for name, x in datasets.items()])
        self._cumulative_weights = weights.cumsum()[:-1] / weights.sum()

    def sample_indices(self, count: int, rng: np.random.Generator) -> Array:
        """Return the indices of `count` faces, with rare kinds oversampled."""
        return np.searchsorted(self._cumulative_weights, rng.random(count))

    def create_sample(self, index: int, rng: np.random.Generator, shape: Array | None = None) -> dict[str, Array]:
        """Return the face `index`, augmented by `rng`. Its guide has the (468, 3) `shape`, or with None its own."""
        record = {key: values[index] for key, values in self.records.items()}
        mirror, angle = rng.choice([-1, 1]), rng.normal(0, _ROLL_STD)
        zoom = STORED_FACE_WIDTHS / conditioning.CROP_FACE_WIDTHS * rng.uniform(*_ZOOM_RANGE)
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        augmentation = np.column_stack([zoom * rotation * [mirror, 1], rng.uniform(-_MAX_SHIFT, _MAX_SHIFT, 2)])
        to_input = compose_affine(get_pixel_matrix(INPUT_SIZE_PX, INPUT_SIZE_PX), augmentation)

        image = _warp_stored(decode_image(self._images[index]), augmentation, CROP_SIZE_PX, cv2.INTER_CUBIC)
        image, resolution_px = _degrade_image(_jitter_colors(image, rng), rng)
        masks = 255 * np.unpackbits(record["masks"]).reshape(2, MASK_SIZE_PX, MASK_SIZE_PX)
        non_face, glasses = ((_warp_stored(x, augmentation, INPUT_SIZE_PX) > 127) * np.uint8(255) for x in masks)
        corners = transform_points(compose_affine(to_input, record["source_to_crop"]), _CORNERS)
        padding = cv2.fillConvexPoly(np.full_like(glasses, 255), corners.round().astype(np.int32), 0)
        mesh, guide_mesh = np.zeros((2, len(self.head.mean), 2))
        mesh[GUIDE_INDICES] = guide_mesh[GUIDE_INDICES] = transform_points(to_input, record["points"])
        if shape is not None:
            change = spread_offsets(shape - self.head.decode_shape(record["shape_code"]))
            guide_mesh += change @ record["head_to_crop"] @ to_input[:, :2].T
        offsets = (guide_mesh - mesh)[: landmarks.SURFACE_POINT_COUNT]
        layout = CropLayout(mesh, guide_mesh, record["angles"] * [mirror, 1], padding, non_face, glasses)
        forehead = mesh[_FOREHEAD_INDICES] - [0, conditioning.FACE_WIDTH_PX * rng.uniform(*_FOREHEAD_RANGE)]
        alpha = conditioning.compute_alpha(layout, forehead, rng.uniform(*_MARGIN_RANGE))
        planes, attributes = conditioning.build_conditioning(image, layout, alpha)
        five_points = np.array([landmarks.get_five_points(x) for x in (mesh, guide_mesh)])
        five_points = five_points if mirror > 0 else five_points[:, _MIRRORED_FIVE_POINTS]
        lens_weight = np.interp(attributes[_LENS_ATTRIBUTE_INDEX], _LENS_BRIGHTNESSES, _LENS_IDENTITY_WEIGHTS)
        return {
            "image": image,
            "planes": planes,
            "attributes": attributes,
            "traits": record["traits"].astype(np.float32),
            "alpha": alpha[None],
            "mouth_masks": np.array([conditioning.draw_mouth_mask(x) for x in (mesh, guide_mesh)]),
            "five_points": ((five_points + 0.5) * 2 / INPUT_SIZE_PX - 1).astype(np.float32),
            "mirror": np.array(mirror, np.float32),
            "offsets": (offsets * [mirror, 1] / INPUT_SIZE_PX).astype(np.float32),
            "identity_weight": np.array(lens_weight * min(resolution_px / INPUT_SIZE_PX, 1), np.float32),
        }


class InpainterBatches(torch.utils.data.IterableDataset[dict[str, torch.Tensor]]):
    """Endless batches. The first `own_count` rows keep their shape, and `pair_count` more scenes follow twice.

    Each of those rows has an identity and a shape from `prior`, as a new virtual face has.
    """

    def __init__(self, sampler: FaceSampler, prior: IdentityPrior, own_count: int, pair_count: int):
        self._sampler, self._prior, self._own_count, self._pair_count = sampler, prior, own_count, pair_count

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        while True:
            indices = self._sampler.sample_indices(self._own_count + self._pair_count, rng)
            scenes, samples = [(index, rng.integers(2**62)) for index in indices], []
            for row, (index, seed) in enumerate(scenes + scenes[self._own_count :]):
                vector = sample_unit_vector(len(self._prior.projection), rng)
                traits = Traits.from_row(self._sampler.records["traits"][index])
                spec = IdentitySpec(vector, traits, int(rng.integers(2**62)))
                shape = self._prior.sample_shape(spec, self._sampler.head) if row >= self._own_count else None
                sample = self._sampler.create_sample(index, np.random.default_rng(seed), shape)
                samples.append(sample | {"identity": self._prior.sample_vector(spec).astype(np.float32)})
            yield stack_samples(samples)


def stack_samples(samples: list[dict[str, Array]]) -> dict[str, torch.Tensor]:
    """Return the batch of `samples`."""
    return {name: torch.from_numpy(np.stack([x[name] for x in samples])) for name in samples[0]}


def _compute_weights(arrays: dict[str, Array]) -> Array:
    ages = arrays["traits"][:, 1]
    weights = (1 + np.abs(arrays["angles"][:, 0]) / _YAW_DOUBLING_DEGREES) * _GLASSES_WEIGHT ** arrays["has_glasses"]
    weights *= _RARE_AGE_WEIGHT ** (ages != ages.clip(*_COMMON_AGE_RANGE))
    points = np.zeros((len(ages), max(GUIDE_INDICES) + 1, 2))
    points[:, GUIDE_INDICES] = arrays["points"]
    left, right, mouth = ((points[:, lower] - points[:, upper])[..., 1].mean(1) for upper, lower in landmarks.OPENINGS)
    for values in (left + right, -mouth):
        weights *= _RARE_OPENING_WEIGHT ** (values < np.quantile(values, _RARE_OPENING_QUANTILE))
    return weights / weights.sum()


def _warp_stored(stored: Array, augmentation: Array, size_px: int, interpolation: int = cv2.INTER_LINEAR) -> Array:
    matrix = compose_affine(augmentation, invert_affine(get_pixel_matrix(len(stored), len(stored))))
    matrix = compose_affine(get_pixel_matrix(size_px, size_px), matrix)
    return cv2.warpAffine(stored, matrix, (size_px, size_px), None, interpolation, cv2.BORDER_REPLICATE)


def _jitter_colors(image: Image, rng: np.random.Generator) -> Image:
    """Change exposure, white balance, gamma and saturation."""
    strength = rng.random()
    gain = np.exp(strength * (rng.normal(*_LOG_EXPOSURE_MEAN_STD) + rng.normal(0, _LOG_WHITE_BALANCE_STD, 3)))
    table = 255 * gain * np.linspace(0, 1, 256)[:, None, None] ** np.exp(strength * rng.normal(0, _LOG_GAMMA_STD))
    saturation = rng.normal(1, _SATURATION_STD * strength) * (rng.random() > _GRAYSCALE_PROBABILITY)
    image = cv2.LUT(image, table.clip(0, 255).round().astype(np.uint8))
    return cv2.transform(image, saturation * np.eye(3) + (1 - saturation) / 3)


def _degrade_image(image: Image, rng: np.random.Generator) -> tuple[Image, int]:
    """Return `image`, sometimes enlarged from a few pixels as a small face is, and its true resolution."""
    if rng.random() >= _LOW_RESOLUTION_PROBABILITY:
        return image, len(image)
    resolution_px = int(rng.integers(*_LOW_RESOLUTION_RANGE_PX))
    small = cv2.resize(image, (resolution_px, resolution_px), interpolation=cv2.INTER_AREA)
    return cv2.resize(small, image.shape[:2], interpolation=cv2.INTER_CUBIC), resolution_px
