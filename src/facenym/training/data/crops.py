"""Aligned crops of unconstrained photos, with a mesh for the frontal ones."""

from typing import Any

import numpy as np

from facenym import landmarks
from facenym.analysis.mesh import MeshFitter
from facenym.geometry import ARCFACE_POINTS, crop_image, fit_similarity, get_scale, transform_points
from facenym.training.data.cache import encode_webp, load_or_build, pack_images, unpack_images
from facenym.training.data.datasets import Corpus, Photo, read_rgb
from facenym.types import Array

CROP_HEIGHT = 128
CROP_WIDTH = 112
"""The recognizer's input is the top 112 rows. The rest holds the chin."""
_WEBP_QUALITY = 72
_MAX_POSE_DEGREES = 24
_MAX_NOSE_OFFSET = 0.27


def load_crops(corpus: Corpus, name: str) -> dict[str, Array]:
    """Return the `crops` of data set `name`, and `meshes` in crop pixels for the photos in `mesh_indices`."""
    return load_or_build(
        corpus.work_directory / f"crops-{name}.npz", lambda: _build_crops(corpus.load_photos(name), name != "utkface")
    )


def _build_crops(photos: list[Photo], fit_meshes: bool) -> dict[str, Any]:
    fitter, crops, mesh_indices, meshes = MeshFitter(), [], [], []
    for index, photo in enumerate(photos):
        image, points = read_rgb(photo.path), photo.points
        surface = fitter.fit_points(image, points) if fit_meshes and _may_be_frontal(points) else None
        matrix = fit_similarity(points if surface is None else landmarks.get_five_points(surface), ARCFACE_POINTS)
        crops.append(encode_webp(crop_image(image, matrix, CROP_HEIGHT)[:, :CROP_WIDTH], _WEBP_QUALITY))
        if surface is not None and np.abs(landmarks.get_yaw_pitch(surface)).max() < _MAX_POSE_DEGREES:
            mesh = fitter.refine_eyes(image, surface)
            mesh_indices.append(index)
            meshes.append(
                np.column_stack([transform_points(matrix, mesh[:, :2]), mesh[:, 2] * get_scale(matrix)]).astype("f2")
            )
    return {
        **pack_images("crops", crops),
        "mesh_indices": np.array(mesh_indices, int),
        "meshes": np.reshape(meshes, (-1, 470, 3)),
    }


def _may_be_frontal(points: Array) -> bool:
    eye_axis = points[1] - points[0]
    return bool(abs((points[2] - points[[0, 1, 3, 4]].mean(0)) @ eye_axis) < _MAX_NOSE_OFFSET * eye_axis @ eye_axis)


def load_labeled_crops(corpus: Corpus) -> dict[str, Array]:
    """Return the `crops` of celeba, fairface and utkface in order, the first's `people`, and the others' `traits`."""

    def build() -> dict[str, Array]:
        datasets, traits = ("celeba", "fairface", "utkface"), corpus.load_traits()
        names = [photo.path.name.split("_")[0] for photo in corpus.load_photos(datasets[0])]
        return {
            **pack_images(
                "crops", [encoded for name in datasets for encoded in unpack_images(load_crops(corpus, name), "crops")]
            ),
            "people": np.unique(names, return_inverse=True)[1],
            "traits": np.array(
                [traits[photo.path] for name in datasets[1:] for photo in corpus.load_photos(name)], "f4"
            ),
        }

    return load_or_build(corpus.work_directory / "labelled.npz", build)
