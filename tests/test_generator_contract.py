"""The contract of every registered generator. Diffusion has tiny random weights, so its faces are noise."""

import subprocess
import sys
from dataclasses import replace
from typing import get_args

import cv2
import numpy as np
import pytest

from facenym import UsageError, landmarks
from facenym.generators.compositing.patch import Patch
from facenym.generators.compositing.state import RenderState
from facenym.generators.head import FACE_WIDTH_FRACTION, SMALL_TEXTURE_SIZE_PX
from facenym.generators.protocols import IdentityGenerator, IdentitySpec, InPlaceGenerator, PortraitGenerator
from facenym.generators.registry import GENERATORS, SKETCH_MAX_WIDTH_PX, GeneratorName, GeneratorRegistry
from facenym.types import Traits

MAX_POSE_ERROR_DEG = 3
MAX_SOURCE_SIMILARITY = 0.3
MAX_LEAKED_FRACTION = 0.02


@pytest.fixture
def registry():
    return GeneratorRegistry(refit_mesh=lambda _, mesh: mesh, get_embedder=lambda _: None)


def create_spec(seed):
    vector = np.random.default_rng(seed).standard_normal(512)
    return IdentitySpec(vector / np.linalg.norm(vector), Traits(1, 35, np.eye(7)[0]), seed)


def paste_copy(patch, image):
    output = image.copy()
    return output, patch.paste(output)


@pytest.mark.parametrize("info", GENERATORS.values(), ids=GENERATORS)
def test_generator_contract(info, registry, alice, analyze_face, request):
    has_random_weights = info.extra == "diffusion"
    if has_random_weights:
        request.getfixturevalue("tiny_diffusion")
    generator = registry.get_generator(info.name)
    assert generator is registry.get_generator(info.name)
    assert isinstance(generator, IdentityGenerator) and type(generator).__bases__ == (object,)
    assert isinstance(generator, InPlaceGenerator) == ("inplace" in info.modes)
    assert isinstance(generator, PortraitGenerator) == ("portrait" in info.modes)

    appearance, other = (generator.create_appearance(create_spec(seed)) for seed in (10, 11))
    repeated = generator.create_appearance(create_spec(10), generator.create_draft(create_spec(10)))
    assert np.array_equal(appearance.textures, repeated.textures) and info.embedding_space in appearance.vectors
    assert isinstance(registry.get_verifier(info.name, appearance), InPlaceGenerator)
    image = np.pad(cv2.resize(alice.render_portrait(yaw=12), (192, 192)), [(40, 40), (40, 40), (0, 0)], "edge").clip(
        30, 225
    )
    face, original = analyze_face(image), image.copy()
    expected_angles = pytest.approx(landmarks.get_yaw_pitch(face.mesh), abs=MAX_POSE_ERROR_DEG)

    if "portrait" in info.modes:
        (portrait, mesh), (same, _), (different, _) = (
            generator.render_portrait(face.mesh, x, 128) for x in (appearance, repeated, other)
        )
        assert portrait.shape == (128, 128, 3) and np.array_equal(portrait, same)
        assert not np.array_equal(portrait, different)
        assert landmarks.get_yaw_pitch(mesh) == expected_angles
    if "inplace" not in info.modes:
        return

    patch = generator.render_in_place(image, face.mesh, face.parsing, appearance)
    assert np.array_equal(image, original)
    output, (x0, y0, x1, y1) = paste_copy(patch, image)
    same, _ = paste_copy(generator.render_in_place(image, face.mesh, face.parsing, repeated, RenderState()), image)
    different, _ = paste_copy(generator.render_in_place(image, face.mesh, face.parsing, other), image)
    assert np.array_equal(output, same) and not np.array_equal(output, different)
    is_outside = np.ones(image.shape[:2], bool)
    is_outside[y0:y1, x0:x1] = False
    assert is_outside.any() and np.array_equal(output[is_outside], image[is_outside])
    assert landmarks.get_yaw_pitch(patch.mesh) == expected_angles
    if not has_random_weights:
        rendered = analyze_face(output)
        assert rendered.embedding @ face.embedding < MAX_SOURCE_SIMILARITY
        assert landmarks.get_yaw_pitch(rendered.mesh) == pytest.approx(landmarks.get_yaw_pitch(face.mesh), abs=6)

    # The two patterns have the same mean, blur and grain. A generator that reads the face gets the finest one only.
    cell_px = 1 if info.reads_face_pixels else 4
    (left, top), right, bottom = face.mesh[70, :2].astype(int), int(face.mesh[291, 0]), int(face.mesh[17, 1])
    pattern, interior = np.zeros(image.shape, int), np.s_[top:bottom, left + 8 : right]
    pattern[interior] = 20 * ((np.indices(image.shape[:2]) // cell_px).sum(0) % 2 * 2 - 1)[interior][..., None]
    positive, negative = (
        paste_copy(generator.render_in_place(source, face.mesh, face.parsing, appearance), source)[0].astype(int)
        for source in ((image + sign * pattern).astype(np.uint8) for sign in (1, -1))
    )
    assert abs(((positive - negative) * pattern).sum() / (2 * pattern**2).sum()) < MAX_LEAKED_FRACTION


def test_importing_the_registry_does_not_import_numpy():
    code = "import sys, facenym.generators.registry; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_registry_constants_match_their_sources():
    assert get_args(GeneratorName) == tuple(GENERATORS)
    assert pytest.approx(1.15 * FACE_WIDTH_FRACTION * SMALL_TEXTURE_SIZE_PX) == SKETCH_MAX_WIDTH_PX


def test_errors_name_the_generator_mode_or_extra(registry, monkeypatch):
    with pytest.raises(UsageError, match=r"one of mesh, .* not 'gan'"):
        registry.get_generator("gan")
    with pytest.raises(UsageError, match="inplace only"):
        registry.get_portrait_generator("fiva")
    monkeypatch.delitem(sys.modules, "facenym.generators.diffusion.generator", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match="needs torch; install facenym's extra 'diffusion'"):
        registry.get_generator("diffusion")


def test_the_verifier_depends_on_the_generator_and_the_stored_vector(registry):
    mesh_generator = registry.get_mesh_generator()
    appearance = mesh_generator.create_draft(create_spec(0))
    assert registry.get_verifier("fiva", appearance) is registry.get_generator("fiva")
    assert registry.get_verifier("fiva", replace(appearance, vectors={})) is mesh_generator
    assert registry.get_verifier("diffusion", appearance) is mesh_generator


def test_a_patch_without_a_warp_is_pasted_and_moved():
    layer = np.pad(np.full((4, 6, 4), 255, np.uint8), [(2, 2), (2, 2), (0, 0)])
    patch, image = Patch(layer, np.array([10, 20]), np.zeros((470, 3))), np.zeros((40, 40, 3), np.uint8)
    output, box = paste_copy(patch, image)
    assert box == (10, 20, 20, 28) and (output[22:26, 12:18] == 255).all() and np.count_nonzero(output) == 72
    moved = patch.apply_motion(np.array([[1.0, 0, 3], [0, 1, -2]]), image.shape)
    assert np.array_equal(paste_copy(moved, image)[0], np.roll(output, (-2, 3), (0, 1)))
    assert patch.apply_motion(np.array([[1.0, 0, 21], [0, 1, 0]]), image.shape) is None


def test_measurements_are_cached_until_invalidated_and_then_smoothed():
    state = RenderState()
    assert [state.blur.get_or_measure(lambda value=value: value) for value in (0.0, 5.0)] == [0, 0]
    state.invalidate()
    assert state.blur.get_or_measure(lambda: 1.0) == pytest.approx(0.35)
