"""Selects the generators' training faces: no glasses, no bangs, open eyes and natural color."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.sparse.linalg import svds
from scipy.stats import zscore

from facenym import landmarks
from facenym.generators.head import FACE_BOX, OUTLINE_CODE_SIZE, HeadModel
from facenym.training.data.attributes import ANTISYMMETRIC_ATTRIBUTES, ATTRIBUTES, load_portraits, load_wild_faces
from facenym.training.data.cache import load_or_build
from facenym.training.data.compositor import compute_uv_map
from facenym.training.data.datasets import Corpus
from facenym.training.data.meshes import find_mirror_indices
from facenym.training.regression import fit_ridge
from facenym.types import Array

HAIR_COMPONENT_COUNTS = (44, 12)
_BACKGROUND_COUNT = 1500
_SHAPE_COUNT = 20
_SHAPE_GAIN = 1.5
"""The shape filter and the mesh fit both shrink faces toward the mean; this gain restores their variance."""
_MAX_SIDE_LIGHT = 0.55
_MIN_SHARPNESS = -0.76
_MAX_GLASSES_SCORE = 0.33
_MAX_BANGS_SCORE = 0.5
_MIN_EYE_OPENING = 0.033
_SKIN_LOG_RED_GREEN = 0.3
_SKIN_LOG_RED_GREEN_TOLERANCE = 0.23
_SKIN_LOG_GREEN_BLUE = 0.2
_SKIN_LOG_GREEN_BLUE_TOLERANCE = 0.25
_MIN_SKIN_LOG_RED = 4.2
_MAX_SKIN_LOG_GREEN = 5.43
_SELF_TRAINING_QUANTILES = [(0.96, 0.7), (0.94, 0.8), (0.92, 0.84), (0.91, 0.85)]
_GLASSES_RIDGE = 30
_CONTRAST_OFFSET = 0.08
_HAIR_DEFECT_WEIGHT = 1.5
_MAX_SKIN_Z_SCORE = 1.5
_FLAWLESS_QUANTILE = 0.1
_NEUTRAL_ATTRIBUTES = {"smile": 0.05, "mouth_gap": 0.012}
_SMILING_ATTRIBUTES = {"smile": 1.0, "mouth_gap": 0.065}
_COMMON_ATTRIBUTES = {"bangs": 0.05, "pitch": 0}
_OUTLINE_PROBE = 0.3
_OUTLINE_GAIN = 0.7


def get_attribute(arrays: dict[str, Array], name: str) -> Array:
    """Return the (N,) column of attribute `name` in `arrays`."""
    return arrays["attributes"][:, ATTRIBUTES.index(name)]


def _extract_eye_edges(faces: Array) -> Array:
    """Return edge features of the eye region of `faces`, with the left and right halves summed."""
    rows = []
    for face in faces:
        gray = cv2.log(cv2.cvtColor(face[20:58], cv2.COLOR_RGB2GRAY).astype(np.float32) + 20)[:, 8:72]
        gray = (gray - gray.mean()) / (gray.std() + _CONTRAST_OFFSET)
        channels = cv2.merge([np.sqrt(np.abs(cv2.Sobel(gray, -1, dx, 1 - dx, ksize=1))) for dx in (0, 1)] + [gray / 3])
        rows.append(cv2.resize(channels[:, :32] + channels[:, :31:-1], (16, 19), interpolation=cv2.INTER_AREA).ravel())
    return np.array(rows)


def score_glasses(faces: Sequence[Array], initial_scores: Sequence[Array]) -> list[Array]:
    """Return glasses scores (about 0 to 1) for each set of `faces`, by self-training from `initial_scores`."""
    edges, score = np.vstack([_extract_eye_edges(dataset) for dataset in faces]), np.concatenate(initial_scores)
    edges = np.column_stack([edges - edges.mean(0), np.ones(len(edges), np.float32)])
    for positive_quantile, negative_quantile in _SELF_TRAINING_QUANTILES:
        label = score > np.quantile(score, positive_quantile)
        is_confident = label | (score < np.quantile(score, negative_quantile))
        score = edges @ fit_ridge(edges[is_confident], label[is_confident], _GLASSES_RIDGE)
    return np.split(score, np.cumsum([len(dataset) for dataset in faces[:-1]]))


def _is_usable(arrays: dict[str, Array], glasses_scores: Array) -> Array:
    red, green, blue = np.log(arrays["skin_colors"] + 5).T
    natural = (np.abs(red - green - _SKIN_LOG_RED_GREEN) < _SKIN_LOG_RED_GREEN_TOLERANCE) & (red > _MIN_SKIN_LOG_RED)
    natural &= (np.abs(green - blue - _SKIN_LOG_GREEN_BLUE) < _SKIN_LOG_GREEN_BLUE_TOLERANCE) & (
        green < _MAX_SKIN_LOG_GREEN
    )
    well_lit = (np.abs(get_attribute(arrays, "side_light")) < _MAX_SIDE_LIGHT) & (
        get_attribute(arrays, "sharpness") > _MIN_SHARPNESS
    )
    return (
        natural
        & well_lit
        & (glasses_scores < _MAX_GLASSES_SCORE)
        & (get_attribute(arrays, "bangs") < _MAX_BANGS_SCORE)
        & (get_attribute(arrays, "eye_opening") > _MIN_EYE_OPENING)
    )


def load_usable_indices(corpus: Corpus, head: HeadModel) -> dict[str, Array]:
    """Return the indices of the usable faces of `wild`, `synthetic` and `sharp`."""

    def build() -> dict[str, Array]:
        datasets = {"wild": load_wild_faces(corpus, head)} | {
            name: load_portraits(corpus, head, name) for name in ("synthetic", "sharp")
        }
        faces = [
            p["faces"] if "faces" in p else p["sketches"][(slice(None), *FACE_BOX, slice(3))] for p in datasets.values()
        ]
        glasses_scores = score_glasses(faces, [get_attribute(dataset, "glasses") for dataset in datasets.values()])
        return {
            name: np.flatnonzero(_is_usable(dataset, scores))
            for (name, dataset), scores in zip(datasets.items(), glasses_scores, strict=True)
        }

    return load_or_build(corpus.work_directory / "usable.npz", build)


def _fit_pca(rows: Array, count: int) -> tuple[Array, Array]:
    """Return the unit-variance codes of `rows` for `count` principal components, and the scaled components."""
    u, singular_values, vt = svds(rows, count, random_state=0)
    return u * len(rows) ** 0.5, singular_values[:, None] * vt / len(rows) ** 0.5


def compute_hair_codes(head: HeadModel, sketches: Array) -> Array:
    """Return PCA codes of the area around the face in `sketches`: symmetric components, then antisymmetric ones."""
    small = np.array([cv2.resize(sketch, (32, 32), interpolation=cv2.INTER_AREA) for sketch in sketches], np.float32)
    small *= 1 - cv2.erode(head.draw_region_mask(landmarks.OVAL, 32), np.ones((3, 3), np.uint8))[..., None]
    even, odd = ((small[:, :, :16] + sign * small[:, :, :15:-1]).reshape(len(small), -1) for sign in (1, -1))
    return np.hstack(
        [_fit_pca(even - even.mean(0), HAIR_COMPONENT_COUNTS[0])[0], _fit_pca(odd, HAIR_COMPONENT_COUNTS[1])[0]]
    )


def _score_defects(arrays: dict[str, Array], hair: Array) -> Array:
    """Return a defect score that is 0 for frontal, upright, evenly lit, uncropped portraits without bangs."""
    mattes = arrays["sketches"][:, :100, :, 3] / 255
    scores = (
        6 * np.abs(get_attribute(arrays, "yaw"))
        + 7 * np.abs(arrays["rolls"])
        + 3 * np.abs(get_attribute(arrays, "side_light"))
    )
    scores += 4 * mattes[:, :, [2, -3]].mean((1, 2)) + 6 * np.abs(mattes - mattes[:, :, ::-1]).mean((1, 2))
    scores += 5 * (1 - mattes[:, 16:24, 54:74].mean((1, 2)))  # the matte lacks the top of the head
    scores += (
        4 * get_attribute(arrays, "bangs")
        + _HAIR_DEFECT_WEIGHT * np.sqrt(np.mean(hair**2, 1))
        + 0.5 * ~arrays["has_plain_background"]
    )
    scores += (
        (np.abs(zscore(np.diff(np.log(arrays["skin_colors"] + 5)) @ [[1, 1], [1, -1]])) - _MAX_SKIN_Z_SCORE)
        .clip(0)
        .sum(1)
    )
    return (scores - np.quantile(scores, _FLAWLESS_QUANTILE)).clip(0)


def _compute_default_attributes(heads: dict[str, Array]) -> Array:
    medians = np.where([name in ANTISYMMETRIC_ATTRIBUTES for name in ATTRIBUTES], 0, np.median(heads["attributes"], 0))
    rows = []
    for changes in (_NEUTRAL_ATTRIBUTES | _COMMON_ATTRIBUTES, _SMILING_ATTRIBUTES | _COMMON_ATTRIBUTES):
        rows.append([changes.get(name, value) for name, value in zip(ATTRIBUTES, medians, strict=True)])
    return np.array(rows)


def load_selection(corpus: Corpus, head: HeadModel) -> dict[str, Array]:
    """Return unconstrained `faces` and synthetic `sketches`; shared arrays list them in that order.

    The first faces also have `uv_maps`, and serve as backgrounds for compositing.
    """

    def build() -> dict[str, Array]:
        usable = load_usable_indices(corpus, head)
        order = np.random.default_rng(0).permutation(usable["wild"])
        wild = {name: values[order] for name, values in load_wild_faces(corpus, head).items()}
        heads = {
            name: values[usable["synthetic"]] for name, values in load_portraits(corpus, head, "synthetic").items()
        }
        shared = {name: np.concatenate([wild[name], heads[name]]) for name in ("attributes", "skin_colors", "shapes")}
        # Symmetrize the basis, because an asymmetric shape looks like head rotation.
        basis = head.from_shape.reshape(-1, landmarks.SURFACE_POINT_COUNT, 3)
        mirrored = basis[:, find_mirror_indices(head.mean)[: landmarks.SURFACE_POINT_COUNT]] * [-1, 1, 1]
        basis = (basis + mirrored).reshape(len(basis), -1) / 2
        u, singular_values, vt = np.linalg.svd(basis, full_matrices=False)
        shared["shapes"], components = _fit_pca(shared["shapes"] @ u * singular_values, _SHAPE_COUNT)
        outlines = [
            head.decode_outline(_OUTLINE_PROBE * code) / _OUTLINE_PROBE * _OUTLINE_GAIN
            for code in np.eye(OUTLINE_CODE_SIZE)
        ]
        return shared | {
            "indices": wild["indices"],
            "faces": wild["faces"],
            "uv_maps": np.array(
                [compute_uv_map(head, mesh.astype(float)) for mesh in wild["meshes"][:_BACKGROUND_COUNT]]
            ),
            "sketches": heads["sketches"],
            "defect_scores": _score_defects(heads, compute_hair_codes(head, heads["sketches"])),
            "shape_basis": np.vstack([_SHAPE_GAIN * (components @ vt).reshape(_SHAPE_COUNT, -1, 3), outlines]),
            "default_attributes": _compute_default_attributes(heads),
        }

    return load_or_build(corpus.work_directory / "selection.npz", build)
