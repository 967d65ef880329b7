"""Recipe for the head model. Shape is the mesh variation between people, as opposed to within one person."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from scipy.linalg import eigh
from scipy.spatial import Delaunay

from facenym import landmarks
from facenym.analysis.mesh import MeshFitter
from facenym.generators.head import HeadModel, fit_pose, unroll_points
from facenym.geometry import l2_normalize
from facenym.training.data.datasets import Corpus, read_rgb
from facenym.training.data.meshes import find_mirror_indices, measure_mouth_gap
from facenym.types import Array

_MAX_PHOTO_COUNT = 10_000
_SUBSPACE_DIMENSIONS = 90
_SHAPE_COUNT = 40
_MAX_YAW_DEGREES = 35
_MIN_LAYOUT_MOUTH_GAP = 0.045
_MAX_LAYOUT_MOUTH_GAP = 0.085
_ALIGNMENT_ITERATIONS = 3
_LAYOUT_EYE_OPENING = 1.05
_OPENING_SHRINK_FACTOR = 0.3


def train(corpus: Corpus, output_directory: Path) -> None:
    """Fit the head model and write head-1.npz to `output_directory`."""
    meshes, people = _load_meshes(corpus)
    mean, vertex_weights = meshes[0], np.full(meshes.shape[1], 1 / meshes.shape[1])
    for _ in range(_ALIGNMENT_ITERATIONS):
        mean = _frontalize(mean, meshes, vertex_weights)
        aligned = np.array([fit_pose(mean, mesh, vertex_weights).to_head_space(mesh) for mesh in meshes])
        mean, vertex_weights = aligned.mean(0), 1 / aligned.var(0).sum(1)
        vertex_weights /= vertex_weights.sum()
    mirror_indices = find_mirror_indices(mean)
    layout = aligned[
        (measure_mouth_gap(aligned) > _MIN_LAYOUT_MOUTH_GAP) & (measure_mouth_gap(aligned) < _MAX_LAYOUT_MOUTH_GAP)
    ].mean(0)
    for upper, lower in landmarks.OPENINGS[:2]:  # smiling narrows the eyes, and the texture needs them fully open
        opening = _LAYOUT_EYE_OPENING * (mean[lower, 1] - mean[upper, 1])
        layout[lower, 1] = layout[upper, 1] + opening
    mean, layout = ((mesh + mesh[mirror_indices] * [-1, 1, 1]) / 2 for mesh in (mean, layout))
    deviations = (aligned - mean)[:, : landmarks.SURFACE_POINT_COUNT].reshape(len(aligned), -1)
    neutral = _remove_expression(deviations, aligned, people)
    to_shape, from_shape = _fit_shape_filter(neutral, people)
    to_shape = np.linalg.lstsq(deviations, neutral @ to_shape, 1e-3)[0]
    model = HeadModel(
        mean, layout, _triangulate(layout), vertex_weights, to_shape.astype("f4"), from_shape.astype("f4")
    )
    np.savez_compressed(output_directory / "head-1.npz", **asdict(model))


def _load_meshes(corpus: Corpus) -> tuple[Array, Array]:
    cache = corpus.work_directory / "meshes.npz"
    if not cache.exists():
        fitter, meshes, people = MeshFitter(), [], []
        for photo in corpus.load_photos("celeba")[:_MAX_PHOTO_COUNT]:
            image = read_rgb(photo.path)
            surface = fitter.fit_points(image, photo.points)
            if surface is not None and abs(landmarks.get_yaw_pitch(surface)[0]) < _MAX_YAW_DEGREES:
                meshes.append(fitter.refine_eyes(image, surface))
                people.append(photo.path.name.split("_")[0])
        np.savez(cache, meshes=meshes, people=np.unique(people, return_inverse=True)[1])
    with np.load(cache) as arrays:
        return arrays["meshes"], arrays["people"]


def _frontalize(mean: Array, meshes: Array, weights: Array) -> Array:
    """Return `mean` centered, scaled to unit width, and rotated to the average pitch of `meshes`."""
    right = mean[landmarks.RIGHT] - mean[landmarks.LEFT]
    back = np.cross(right, mean[landmarks.CHIN] - mean[landmarks.TOP])
    mean = mean @ l2_normalize(np.array([right, np.cross(back, right), back])).T
    down = np.mean([fit_pose(mean, mesh, weights).rotation[1] for mesh in meshes[:1000]], 0)
    cos, sin = down[1:] / np.linalg.norm(down[1:])
    mean = mean @ np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]])
    mean = mean - [*(mean[[landmarks.TOP, landmarks.CHIN], :2].mean(0)), mean[:, 2].mean()]
    return mean / landmarks.get_face_width(mean)


def _remove_expression(deviations: Array, aligned: Array, people: Array) -> Array:
    """Regress smile and mouth gap out of `deviations`; otherwise a habitual smile would count as shape."""
    corners = aligned[:, landmarks.MOUTH_CORNERS]
    expressions = np.column_stack(
        [
            aligned[:, landmarks.UPPER_LIP[5], 1]
            - corners[:, :, 1].mean(1)
            + 0.5 * (corners[:, 1, 0] - corners[:, 0, 0]),
            measure_mouth_gap(aligned),
        ]
    )
    slopes = np.linalg.lstsq(
        expressions - _compute_person_means(expressions, people), deviations - _compute_person_means(deviations, people)
    )[0]
    return deviations - (expressions - expressions.mean(0)) @ slopes


def _compute_person_means(values: Array, people: Array) -> Array:
    sums = np.zeros((people.max() + 1, values.shape[1]))
    np.add.at(sums, people, values)
    return sums[people] / np.bincount(people)[people, None]


def _fit_shape_filter(deviations: Array, people: Array) -> tuple[Array, Array]:
    """Return the Wiener filter that keeps between-person variance and removes within-person variance, and its basis."""
    basis = np.linalg.eigh(deviations.T @ deviations)[1][:, -_SUBSPACE_DIMENSIONS:]
    codes = deviations @ basis
    residuals = codes - _compute_person_means(codes, people)
    within = residuals.T @ residuals / (len(codes) - len(set(people)))
    total = np.cov(codes.T)
    fractions, directions = (x[..., -_SHAPE_COUNT:] for x in eigh(total - within, total))
    return basis @ directions * fractions, (basis @ total @ directions).T


def _triangulate(layout: Array) -> Array:
    flat = unroll_points(layout[: landmarks.SURFACE_POINT_COUNT])
    # Narrow each opening and space out its points, so that the Delaunay triangles follow its edges.
    for upper, lower in landmarks.OPENINGS:
        middle = (flat[upper] + flat[lower]) / 2
        for edge in (upper, lower):
            flat[edge] = middle + _OPENING_SHRINK_FACTOR * (flat[edge] - middle)
            flat[[edge[1], edge[-2]], 0] = (flat[[edge[0], edge[-1]], 0] + flat[[edge[2], edge[-3]], 0]) / 2
    triangles = Delaunay(flat).simplices
    for upper, lower in landmarks.OPENINGS:
        triangles = triangles[~np.isin(triangles, upper + lower).all(1)]
    return triangles
