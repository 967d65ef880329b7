"""Embedding a synthetic face as it would be rendered on a photo."""

from copy import copy
from dataclasses import replace
from typing import cast

import cv2
import numpy as np

from facenym import landmarks
from facenym.analysis.face import Face
from facenym.generators.protocols import IdentityGenerator, InPlaceGenerator, PortraitGenerator
from facenym.geometry import compose_affine, crop_image, get_window_matrix, invert_affine, transform_mesh
from facenym.types import Appearance, Array, Traits

_CROP_SIZE_PX = 144
_CROP_FACE_WIDTHS = 1.8


class CandidateScorer:
    """Renders candidates on a small crop of `face` if `in_place`, and else as portraits."""

    def __init__(self, face: Face, in_place: bool):
        self._recognizer = face.analyzer.steering_recognizer
        matrix = get_window_matrix(
            face.mesh[:, :2].mean(0), _CROP_FACE_WIDTHS * landmarks.get_face_width(face.mesh), 0, _CROP_SIZE_PX
        )
        self._crop = crop_image(face.image, matrix, _CROP_SIZE_PX, cv2.BORDER_REPLICATE)
        self._mesh = transform_mesh(matrix, face.mesh)
        self._parsing = in_place and replace(
            face.parsing, matrix=compose_affine(face.parsing.matrix, invert_affine(matrix))
        )

    def __call__(self, generator: IdentityGenerator, draft: Appearance) -> tuple[Array, Traits]:
        """Return the unit embedding and the traits of `draft` as `generator` renders it."""
        if not self._parsing:
            rendered, mesh = cast(PortraitGenerator, generator).render_portrait(
                generator.head.mean, draft, _CROP_SIZE_PX
            )
        else:
            patch, rendered = (
                cast(InPlaceGenerator, generator).render_in_place(self._crop, self._mesh, self._parsing, draft),
                self._crop.copy(),
            )
            patch.paste(rendered)
            mesh = patch.mesh
        return self._recognizer.embed_with_traits(rendered, landmarks.get_five_points(mesh))

    def compute_rerender_similarity(self, generator: InPlaceGenerator, appearance: Appearance) -> float:
        """Return the cosine between the face and the same face with `appearance` rendered over it.

        Occluders add similarity under any identity, so this averages renderings with and without them.
        """
        assert self._parsing
        unoccluded = copy(self)
        unoccluded._parsing = replace(self._parsing, face=np.ones_like(self._parsing.face))
        embedding = self._recognizer.embed(self._crop, landmarks.get_five_points(self._mesh))
        return float(np.mean([scorer(generator, appearance)[0] @ embedding for scorer in (self, unoccluded)]))
