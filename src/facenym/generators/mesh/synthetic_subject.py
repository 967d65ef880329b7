"""Portraits of synthetic people, rendered without any photo. The demo and the tests use them as input."""

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.compositing.blending import smoothstep
from facenym.generators.mesh.generator import MeshGenerator
from facenym.generators.protocols import IdentitySpec
from facenym.types import Image, Traits

_MAX_JAW_DROP = 0.16


class SyntheticSubject:
    """The person that `generator` derives from `seed`, with `age` in years and `group` as an index into GROUPS."""

    def __init__(self, generator: MeshGenerator, seed: int, feminine: float, age: float = 35, group: int = 0):
        vector = np.random.default_rng(seed).standard_normal(512)
        spec = IdentitySpec(vector / np.linalg.norm(vector), Traits(feminine, age, np.eye(7)[group]), seed)
        self._generator, self._appearance = generator, generator.upscale_appearance(generator.create_appearance(spec))

    def render_portrait(
        self, yaw: float = 0, pitch: float = 0, roll: float = 0, smile: float = 0, jaw_opening: float = 0
    ) -> Image:
        """Return a 512 px portrait. Angles are in degrees; `smile` and `jaw_opening` run from 0 to 1."""
        head = self._generator.head
        mesh = head.build_smile_mesh(smile)
        lips = head.layout[[landmarks.UPPER_LIP[5], landmarks.LOWER_LIP[5]], 1]
        mesh[:, 1] += (
            _MAX_JAW_DROP
            * jaw_opening
            * smoothstep(head.layout[:, 1], lips.mean(), lips[1])
            * smoothstep(np.abs(head.layout[:, 0]), 0.5, 0)
        )
        rotation = cv2.Rodrigues(np.radians([pitch, yaw, roll]))[0]
        return self._generator.render_portrait(mesh @ rotation.T, self._appearance)[0]
