"""The sketcher's batches. Each face is paired with a style: the hair, ears and neck of a clean portrait."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import zscore
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym import landmarks
from facenym.analysis.recognizer import decode_traits
from facenym.generators.head import FACE_BOX, HeadModel
from facenym.generators.mesh.texture import encode_traits
from facenym.nn.tensors import to_tensor
from facenym.training.data.attributes import ANTISYMMETRIC_ATTRIBUTES, ATTRIBUTES, MAX_CLOSED_MOUTH_GAP, shows_teeth
from facenym.training.data.cache import decode_images, unpack_images
from facenym.training.data.compositor import DifferentiableCompositor, compute_shape_flows
from facenym.training.data.crops import load_labeled_crops
from facenym.training.data.datasets import Corpus
from facenym.training.data.masks import build_face_masks, build_opening_mask
from facenym.training.data.sampling import (
    MAX_CHILD_AGE,
    assign_strata,
    compute_sampling_weights,
    fit_identity_axes,
    sample_indices,
)
from facenym.training.data.selection import HAIR_COMPONENT_COUNTS, compute_hair_codes, get_attribute, load_selection
from facenym.training.data.tensor_augmentation import BLACK_OFFSET
from facenym.training.trainer import DEVICE, autocast_bf16
from facenym.types import Array, Traits

_WILD_BATCH_SIZE = 30 if DEVICE.type == "cuda" else 3
_HEAD_BATCH_SIZE = 10 if DEVICE.type == "cuda" else 1
BATCH_SIZE = _WILD_BATCH_SIZE + _HEAD_BATCH_SIZE
"""A batch has unconstrained faces, then the faces of synthetic heads."""
STYLE_COUNT = 176
IDENTITY_DIMENSIONS = 160
"""The number of directions of the embedding space that the sketcher reproduces."""
_STYLE_MATCH_WEIGHTS = [0, 14, 8, 6, 0, 0, *[5] * 7, *[0] * 7]
"""The weight of each trait feature when a style is matched to a face."""
_SIDE_LIGHT_COLUMN = ATTRIBUTES.index("side_light")
_MOUTH_GAP_COLUMN = ATTRIBUTES.index("mouth_gap")
_CONTRAST_PENALTY = 4
_MAX_CONTRAST_Z_SCORE = 1.2
_STRATUM_RANK_PENALTY = 0.16
_CHILD_PENALTY = 0.8
_MEAN_EYE_WEIGHT = 0.2
_MEAN_TEETH_WEIGHT = 0.7
_MAX_ATTRIBUTE_Z_SCORE = 3.5
_SKIN_TONE_MATCH_WEIGHT = 6
_MEAN_LOG_TONE = 5.2
_CHROMA_OFFSET = 2.5


class StyleBank(nn.Module):
    """The buffers that the exported sketcher needs in addition to its network."""

    axes: Tensor
    """(512, IDENTITY_DIMENSIONS)."""
    shapes: Tensor
    """(K, 468, 3)."""
    styles: Tensor
    """Each style's skin color and the code of its hair, ears and neck."""
    style_logits: Tensor
    """The matrix that maps a face's trait features to a logit for each style."""
    openings: Tensor
    """(4, 128, 128): the mean eyes and teeth, and their blend weight. Generated ones lack contrast."""
    default_attributes: Tensor
    """(2, C): the attributes of a good portrait with a neutral and with a smiling expression."""

    def __init__(self, **buffers: Tensor):
        super().__init__()
        for name, values in buffers.items():
            self.register_buffer(name, values)
        self.condition_count = len(self.style_logits) + self.default_attributes.shape[1] + self.styles.shape[1]


@dataclass(frozen=True)
class Batch:
    """One training batch. Every field has one row per face."""

    faces: Tensor
    heads: Tensor
    vectors: Tensor
    conditions: Tensor
    traits: Tensor
    shapes: Tensor
    skin_colors: Tensor


def _choose_styles(traits: Array, defect_scores: Array, contrast: Array) -> Array:
    """Return the heads with the lowest `defect_scores` in each stratum. More styles would be generated blurred."""
    strata = assign_strata(traits)
    defect_scores = defect_scores + _CONTRAST_PENALTY * (zscore(contrast) - _MAX_CONTRAST_Z_SCORE).clip(0)
    ranks = np.empty(len(strata))
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        ranks[members[np.argsort(defect_scores[members])]] = np.arange(len(members))
    return np.argsort(defect_scores + _STRATUM_RANK_PENALTY * ranks + _CHILD_PENALTY * (traits[:, 1] < MAX_CHILD_AGE))[
        :STYLE_COUNT
    ]


def compute_mean_openings(head: HeadModel, sketches: Tensor) -> Tensor:
    """Return (4, 128, 128): the mean RGB of `sketches`, and its blend weight in the eyes and mouth."""
    left, right, mouth = (build_opening_mask(head, opening) for opening in landmarks.OPENINGS)
    return torch.cat(
        [
            to_tensor(sketches).mean(0)[:3],
            _to_device(_MEAN_EYE_WEIGHT * (left + right) + _MEAN_TEETH_WEIGHT * mouth)[None],
        ]
    )


def _to_device(values: Array) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None, device=DEVICE)


class SketcherBatches:
    """Samples training batches, and holds the `style_bank` and `compositor` fitted to the same faces."""

    def __init__(self, corpus: Corpus, head: HeadModel, teachers: nn.Module, student: nn.Module):
        arrays, encoded = load_selection(corpus, head), unpack_images(load_labeled_crops(corpus), "crops")
        crops = decode_images([encoded[index] for index in arrays["indices"]])
        self.face_mask, self.head_mask, self._mouth = map(_to_device, build_face_masks(head))
        self._heads, self._wild_count = _to_device(arrays["sketches"]), len(crops)
        self._faces = torch.cat([_to_device(arrays["faces"]), self._heads[(slice(None), *FACE_BOX, slice(3))]])
        self._skin_colors, self._shapes = _to_device(arrays["skin_colors"]), _to_device(arrays["shapes"])
        raw, backgrounds = _to_device(arrays["attributes"]), slice(len(arrays["uv_maps"]))
        flows = compute_shape_flows(head, arrays["shape_basis"])
        self.compositor = DifferentiableCompositor(
            arrays["uv_maps"], crops[backgrounds], arrays["skin_colors"][backgrounds].astype("f4"), flows
        ).to(DEVICE)
        self._teeth_indices = _to_device(np.flatnonzero(shows_teeth(arrays["attributes"][:, _MOUTH_GAP_COLUMN])))
        self._is_mouth_closed = raw[:, _MOUTH_GAP_COLUMN] < MAX_CLOSED_MOUTH_GAP
        self._teeth_indices = self._teeth_indices[self._teeth_indices >= self._wild_count]
        self._mirror_signs = _to_device(
            np.array([-1.0 if name in ANTISYMMETRIC_ATTRIBUTES else 1.0 for name in ATTRIBUTES])
        )
        self._hair_mirror_signs = _to_device(np.repeat([1.0, -1.0], HAIR_COMPONENT_COUNTS))
        center, std = raw.mean(0) * (self._mirror_signs > 0), raw.std(0)
        self._attributes = ((raw - center) / std).clamp(-_MAX_ATTRIBUTE_Z_SCORE, _MAX_ATTRIBUTE_Z_SCORE)

        vectors, traits = self._embed_faces(crops, teachers, student)
        features = np.array([encode_traits(Traits.from_row(row)) for row in traits])
        self._traits = _to_device(traits)
        self._features = _to_device(features)
        sampling_weights = _to_device(compute_sampling_weights(traits))
        styles = _choose_styles(
            traits[self._wild_count :], arrays["defect_scores"], get_attribute(arrays, "contrast")[self._wild_count :]
        )
        self._style_heads = _to_device(self._wild_count + styles)
        self._hair = _to_device(compute_hair_codes(head, arrays["sketches"][styles]))
        # A style's logit is the negative squared distance between its traits and the face's, up to a constant.
        style_logits = (2 * features[self._wild_count + styles] * _STYLE_MATCH_WEIGHTS).T
        style_logits[0] = -(features[self._wild_count + styles] ** 2) @ _STYLE_MATCH_WEIGHTS
        self.style_bank = StyleBank(
            axes=fit_identity_axes(vectors.cpu(), self._features.cpu(), IDENTITY_DIMENSIONS).to(DEVICE),
            shapes=_to_device(arrays["shape_basis"]),
            styles=self._build_style_codes(self._style_heads, self._hair),
            style_logits=_to_device(style_logits),
            openings=compute_mean_openings(head, self._heads[self._teeth_indices - self._wild_count]),
            default_attributes=(_to_device(arrays["default_attributes"]) - center) / std,
        )
        self._vectors = fn.normalize(vectors @ self.style_bank.axes)
        self._cumulative_weights = [
            weights.cumsum(0) / weights.sum() for weights in sampling_weights.tensor_split([self._wild_count])
        ]

    def _embed_faces(self, crops: Array, teachers: nn.Module, student: nn.Module) -> tuple[Tensor, Array]:
        """Return the embedding and traits of each unconstrained face, then of each synthetic head."""
        shapes = fn.pad(self._shapes, (0, len(self.compositor.flows) - self._shapes.shape[1]))
        vectors, traits = [], []
        for is_wild, size in [(True, self._wild_count), (False, len(self._heads))]:
            for rows in torch.arange(size).split(8 * BATCH_SIZE):
                if is_wild:
                    inputs = to_tensor(_to_device(crops[rows.numpy(), :112]))
                else:
                    head_rows = self._wild_count + rows
                    inputs = self.compositor(
                        to_tensor(self._heads[rows]), shapes[head_rows], self._skin_colors[head_rows], 0
                    )
                with autocast_bf16(DEVICE):
                    vectors.append(teachers(inputs).float())
                    traits += [decode_traits(row).to_row() for row in student(inputs)[1].float().cpu().numpy()]
        return torch.cat(vectors), np.array(traits)

    def _build_style_codes(self, style_heads: Tensor, hair: Tensor) -> Tensor:
        tone = self._skin_colors[style_heads].log()
        return torch.cat(
            [4 * (tone[:, :1] - _MEAN_LOG_TONE), 12 * (tone[:, :2] - tone[:, 1:]) - _CHROMA_OFFSET, hair], 1
        )

    def iter_examples(self, count: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield batches of codes, whole heads and shapes, with at least `count` rows in total."""
        batch_count = 256 // BATCH_SIZE
        for _ in range(0, count, batch_count * BATCH_SIZE):
            batch, box = self(batch_count), (slice(None), slice(3), *FACE_BOX)
            batch.heads[box] = torch.lerp(batch.heads[box], batch.faces, self.face_mask)
            yield torch.cat([batch.vectors * IDENTITY_DIMENSIONS**0.5, batch.conditions], 1), batch.heads, batch.shapes

    def _estimate_lighting(self, faces: Tensor) -> Tensor:
        small = fn.avg_pool2d(faces * self.face_mask, 8)
        for _ in range(3):
            small = fn.avg_pool2d(small, 3, 1, 1)
        return small + 1e-6

    def __call__(self, batch_count: int = 1) -> Batch:
        """Return `batch_count` random batches, concatenated."""
        wild, head_rows = (
            sample_indices(cumulative, batch_count * count)
            for cumulative, count in zip(self._cumulative_weights, (_WILD_BATCH_SIZE, _HEAD_BATCH_SIZE), strict=True)
        )
        rows, tones = torch.cat([wild, self._wild_count + head_rows]), self._skin_colors[:, 0].log()
        logits = (
            self._features[rows] @ self.style_bank.style_logits
            - _SKIN_TONE_MATCH_WEIGHT * (tones[rows, None] - tones[self._style_heads]).square()
        )
        styles = (logits - torch.empty_like(logits).exponential_().log()).argmax(1)
        style_heads = self._style_heads[styles]

        # Transfer the color and low-frequency lighting of the style's head, and add teeth to closed mouths.
        faces = to_tensor(self._faces[rows]) + BLACK_OFFSET
        style_faces = to_tensor(self._faces[style_heads]) + BLACK_OFFSET
        gain = fn.interpolate(
            self._estimate_lighting(style_faces) / self._estimate_lighting(faces), scale_factor=8, mode="bilinear"
        )
        faces = (faces * gain - BLACK_OFFSET).clamp(-1, 1)
        teeth = to_tensor(
            self._faces[self._teeth_indices[torch.randint(len(self._teeth_indices), rows.shape, device=DEVICE)]]
        )
        faces = torch.lerp(faces, teeth, self._is_mouth_closed[rows, None, None, None] * self._mouth)
        attributes = self._attributes[rows]
        attributes[:, _SIDE_LIGHT_COLUMN] = self._attributes[style_heads, _SIDE_LIGHT_COLUMN]

        mirrored = torch.rand(len(rows), 1, device=DEVICE) < 0.5
        faces, heads = (
            torch.where(mirrored[..., None, None], x.flip(3), x)
            for x in (faces, to_tensor(self._heads[style_heads - self._wild_count]))
        )
        attributes = torch.where(mirrored, attributes * self._mirror_signs, attributes)
        hair = torch.where(mirrored, self._hair[styles] * self._hair_mirror_signs, self._hair[styles])
        conditions = torch.cat([2 * self._features[rows], attributes, self._build_style_codes(style_heads, hair)], 1)
        return Batch(
            faces,
            heads,
            self._vectors[rows],
            conditions,
            self._traits[rows],
            self._shapes[rows],
            self._skin_colors[style_heads],
        )
