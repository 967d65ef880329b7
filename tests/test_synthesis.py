"""Rendering and compositing of the mesh generator."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facenym import landmarks
from facenym.analysis.parser import FaceParser
from facenym.generators.compositing.occlusion import compute_visibility_mask
from facenym.generators.protocols import IdentitySpec
from facenym.generators.rasterizer import Surface, rasterize_surface, triangulate_grid
from facenym.geometry import crop_image, fit_similarity, get_window_matrix, transform_points
from facenym.types import Traits

seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def appearance(generator):
    return generator.upscale_appearance(
        generator.create_appearance(IdentitySpec(np.eye(512)[0], Traits(1, 40, np.eye(7)[0]), 0))
    )


def test_no_source_detail_reaches_the_output(generator, appearance, astronaut, analyze_face):
    """A checkerboard on the real face has zero mean, so it can only reach the output by being copied."""
    mesh = analyze_face(astronaut).mesh
    checkerboard = (np.indices(astronaut.shape[:2]).sum(0) % 2 * 2 - 1)[..., None]
    rendered = astronaut.clip(20, 235).astype(int) + 20 * checkerboard
    result = rendered.astype(np.uint8)
    generator.render_in_place(result, mesh, analyze_face(astronaut).parsing, appearance).paste(result)
    (left, top), right, bottom = mesh[70, :2].astype(int), int(mesh[291, 0]), int(mesh[17, 1])
    assert abs((result * checkerboard)[top:bottom, left + 8 : right].mean()) < 0.5


def replace_face(generator, appearance, photo, face):
    result = photo.copy()
    generator.render_in_place(photo, face.mesh, face.parsing, appearance).paste(result)
    return result


def test_an_occluder_is_preserved(generator, appearance, astronaut, analyze_face):
    x, y = analyze_face(astronaut).mesh[landmarks.MOUTH_CORNERS[1], :2].astype(int)
    cv2.line(astronaut, (x, y), (x + 40, y + 90), (25, 25, 30), 12)
    cv2.circle(astronaut, (x, y), 13, (25, 25, 30), cv2.FILLED)
    result = replace_face(generator, appearance, astronaut, analyze_face(astronaut))
    assert result[y - 3 : y + 4, x - 3 : x + 4].max() < 45


@pytest.mark.parametrize("masked_region", [np.s_[:], np.s_[46:56, 42:54]], ids=["the whole face", "an island"])
def test_the_face_is_replaced_where_the_parser_fails(generator, appearance, astronaut, analyze_face, masked_region):
    face = analyze_face(astronaut)
    face.parsing.face[masked_region] = face.parsing.glasses[masked_region] = 0
    x, y = face.mesh[landmarks.NOSE_TIP, :2].astype(int)
    astronaut[y - 2 : y + 3, x - 2 : x + 3] = [0, 0, 255]
    nose = replace_face(generator, appearance, astronaut, face)[y - 9 : y + 10, x - 9 : x + 10].astype(int)
    assert (nose[..., 2] - nose[..., 0]).max() < 30


def test_occluders_are_ignored_at_large_yaw(generator, appearance):
    def is_nose_occluded(yaw):
        image, mesh = generator.render_portrait(
            generator.head.mean @ cv2.Rodrigues(np.radians([0, yaw, 0]))[0], appearance
        )
        parsing = FaceParser()(image, mesh)
        x, y = transform_points(parsing.matrix, mesh[landmarks.NOSE_TIP, :2]).astype(int)
        parsing.face[y - 4 :, x - 4 : x + 5] = 0
        return compute_visibility_mask(mesh, parsing)[y, x] < 128

    assert (is_nose_occluded(10), is_nose_occluded(50)) == (True, False)


def test_glasses_are_removed_outside_the_face(generator, appearance, bob, analyze_face):
    photo, blue = bob.render_portrait(), (20, 20, 130)
    mesh = analyze_face(photo).mesh[:, :2].astype(int)
    for iris, ear in zip(landmarks.IRISES, (127, 356), strict=True):
        cv2.line(photo, mesh[168], mesh[ear], blue, 6)
        cv2.ellipse(photo, mesh[iris], (54, 34), 0, 0, 360, blue, cv2.FILLED)

    def count_blue_pixels(image):
        return (image[..., 2] > image[..., 0].astype(int) + 60).sum()

    assert count_blue_pixels(
        replace_face(generator, appearance, photo, analyze_face(photo))
    ) < 0.01 * count_blue_pixels(photo)


def test_grain_matches_the_scene(generator, appearance, bob, analyze_face):
    def measure_grain(noise_std):
        photo = (
            (bob.render_portrait() + np.random.default_rng(0).normal(0, noise_std, (512, 512, 1)))
            .clip(0, 255)
            .astype("u1")
        )
        x, y = face.mesh[205, :2].astype(int)
        return np.diff(
            replace_face(generator, appearance, photo, face)[y - 20 : y, x - 10 : x + 10, 1].astype(int)
        ).std()

    face = analyze_face(bob.render_portrait())
    assert measure_grain(8) > 6 > 4 > measure_grain(0)


def test_eyes_close_with_the_source(generator, appearance):
    def count_dark_pixels(mesh):
        image, rendered = generator.render_portrait(mesh, appearance)
        x, y = rendered[landmarks.IRISES[0], :2].astype(int)
        return (image[y - 7 : y + 2, x - 7 : x + 7, 0] < 90).sum()

    closed = generator.head.mean.copy()
    closed[landmarks.UPPER_LIDS] = closed[landmarks.LOWER_LIDS] - [0, 0.01, 0]
    assert count_dark_pixels(closed) < 0.5 * count_dark_pixels(generator.head.mean)


def test_teeth_keep_their_height_as_the_mouth_opens(generator, appearance):
    def measure_teeth(gap):
        mesh = generator.head.layout.copy()
        mesh[mesh[:, 1] >= mesh[landmarks.LOWER_LIP[3], 1], 1] += gap
        image, rendered = generator.render_portrait(mesh, appearance)
        (x, top), (_, bottom) = rendered[[landmarks.UPPER_LIP[5], landmarks.LOWER_LIP[5]], :2].astype(int)
        return (image[top:bottom, x - 8 : x + 8, 1].mean(1) > 110).sum(), bottom - top

    (narrow_teeth_px, narrow), (wide_teeth_px, wide) = measure_teeth(0.04), measure_teeth(0.14)
    assert wide > narrow + 20
    assert 4 < wide_teeth_px < narrow_teeth_px + 8


def test_shape_is_replaced_and_a_closed_mouth_stays_closed(generator, appearance):
    head = generator.head
    mesh = head.mean * 200
    mesh[landmarks.LOWER_LIP] = mesh[landmarks.UPPER_LIP]
    swapped = head.replace_shape(mesh, head.estimate_pose(mesh), appearance.shape)
    assert np.abs(swapped - mesh).max() > 2
    assert swapped[landmarks.LOWER_LIP] == pytest.approx(swapped[landmarks.UPPER_LIP])


def test_the_iris_follows_the_source_gaze(generator, appearance):
    def measure_eye_profile(gaze):
        mesh = generator.head.mean.copy()
        mesh[landmarks.IRISES, 0] += gaze
        image, rendered = generator.render_portrait(mesh, appearance)
        left, right = rendered[landmarks.UPPER_LIDS[0]][[0, -1], 0].astype(int)
        y = int(rendered[landmarks.IRISES[0], 1])
        return np.convolve(image[y : y + 3, left:right].mean((0, 2)), np.ones(7), "valid")

    change = measure_eye_profile(0.035) - measure_eye_profile(-0.035)
    assert change.argmin() - change.argmax() > 10


@given(seeds)
def test_a_deformed_grid_is_rasterized_without_holes(seed):
    ticks = np.linspace(-10, 50, 7)
    xy = np.stack(np.meshgrid(ticks, ticks), -1).reshape(-1, 2) + np.random.default_rng(seed).uniform(-3, 3, (49, 2))
    triangles = triangulate_grid(np.arange(49).reshape(7, 7))
    surface = Surface(np.pad(xy, [(0, 0), (0, 1)]), xy / 40, np.ones((49, 4)), triangles)
    assert (rasterize_surface(surface, np.full((8, 8, 4), 255, np.uint8), (40, 30)) == 255).all()


@given(seeds, st.floats(20, 400), st.floats(-3.1, 3.1))
def test_crop_pixels_agree_with_the_transform(seed, size_px, angle):
    rng = np.random.default_rng(seed)
    matrix, points = get_window_matrix(rng.uniform(290, 310, 2), size_px, angle, 32), rng.uniform(0, 600, (5, 2))
    assert fit_similarity(points, transform_points(matrix, points)) == pytest.approx(matrix, abs=1e-6)
    coordinates = np.dstack(np.mgrid[:600, :600][::-1]).astype(np.float32)
    assert transform_points(matrix, crop_image(coordinates, matrix, 32)[20, 9]) == pytest.approx([9, 20], abs=0.1)
