"""The generator `inpaint`: what reaches its network, key frames, small faces, and identities that keep their face."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from facenym import InputError, Options, UsageError, landmarks
from facenym.analysis.face import detect_faces
from facenym.generators.compositing.state import RenderState
from facenym.generators.inpaint.conditioning import CROP_SIZE_PX, build_conditioning
from facenym.generators.inpaint.generator import InpaintGenerator
from facenym.generators.inpaint.network import InpainterNetwork
from facenym.generators.inpaint.scene import build_scene
from facenym.generators.mean_mesh import pose_mean_mesh
from facenym.generators.mesh.synthetic_subject import SyntheticSubject
from facenym.generators.protocols import IdentitySpec
from facenym.geometry import align_face, crop_image, get_mesh_box, get_window_matrix, l2_normalize, transform_mesh
from facenym.identity.comparator import get_comparator
from facenym.models.registry import STEERING_RECOGNIZER
from facenym.pipelines.enrollment.candidate_scorer import CandidateScorer
from facenym.pipelines.verification.verifier import MIN_RERENDER_SIMILARITY
from facenym.types import MAX_CHILD_AGE, Appearance, Detection, LatentCode, Traits
from facenym.watermark.encoder import apply_pattern, compute_pattern

MESH = Options(generator="mesh")


@pytest.fixture(scope="module")
def inpainter(generator):
    return InpaintGenerator(generator)


@pytest.fixture(scope="module")
def appearance(inpainter):
    vector = l2_normalize(np.random.default_rng(3).standard_normal(512))
    return inpainter.create_appearance(IdentitySpec(vector, Traits(1, 35, np.eye(7)[0]), 3))


def render_photo(subject, size_px=200, **pose):
    return cv2.resize(subject.render_portrait(**pose), (size_px, size_px), interpolation=cv2.INTER_AREA)


def measure_mouth_gap(mesh):
    return (mesh[landmarks.LOWER_LIP[5], 1] - mesh[landmarks.UPPER_LIP[5], 1]) / landmarks.get_face_width(mesh)


@settings(max_examples=15)
@given(st.floats(-np.pi, np.pi), st.floats(20, 150), st.floats(10, 190), st.floats(10, 190))
def test_the_hole_covers_the_face_and_hides_it_from_the_network(inpainter, appearance, roll, width_px, x, y):
    to_image = cv2.invertAffineTransform(get_window_matrix(np.zeros(2), width_px, roll, 1)) + np.array(
        [[0, 0, x], [0, 0, y]]
    )
    mesh, image = transform_mesh(to_image, inpainter.head.mean), np.full((200, 200, 3), 40, np.uint8)
    face_mask = cv2.fillConvexPoly(np.zeros((200, 200), np.uint8), cv2.convexHull(mesh[:, :2].astype(np.int32)), 1)
    face_mask = cv2.erode(face_mask, np.ones((3, 3)))
    image[face_mask > 0] = 255
    scene = build_scene(inpainter.head, image.shape, mesh, None, appearance.shape)
    crop = crop_image(image, scene.get_matrix(CROP_SIZE_PX), CROP_SIZE_PX, cv2.BORDER_REPLICATE)
    planes, _ = build_conditioning(crop, scene.layout, scene.alpha)
    assert planes[:3].max() <= 128
    patch = inpainter._render_scene(image, scene, appearance, RenderState())
    layer, opacity = patch.layer.copy(), np.zeros_like(image)
    layer[..., :3] = layer[..., 3:]
    replace(patch, layer=layer).paste(opacity)
    assert opacity[face_mask > 0].min() > 240


def test_an_occluder_stays_in_front(inpainter, appearance, alice, analyze_face):
    photo = render_photo(alice)
    cv2.line(photo, (100, 150), (150, 199), (20, 40, 160), 22)
    face, output = analyze_face(photo), photo.copy()
    inpainter.render_in_place(photo, face.mesh, face.parsing, appearance).paste(output)
    assert np.abs(output[156:162, 106:112].astype(int) - (20, 40, 160)).max() < 12
    assert cv2.PSNR(output[80:130, 70:130], photo[80:130, 70:130]) < 25


def test_no_identity_is_drawn_as_a_caricature(inpainter, astronaut, analyze_face):
    face, contrasts, interiors = analyze_face(astronaut), [], []
    for seed in range(24):
        vector, image = l2_normalize(np.random.default_rng(seed).standard_normal(512)), astronaut.copy()
        draft = inpainter.create_draft(IdentitySpec(vector, face.traits, 0))
        inpainter.render_in_place(astronaut, face.mesh, face.parsing, draft).paste(image)
        interior = align_face(image, face.points)[35:100, 30:82, 1].astype(np.float32)
        contrasts.append(np.abs(interior - cv2.GaussianBlur(interior, (0, 0), 3)).mean())
        interiors.append(interior)
    assert max(contrasts) < 1.17 * np.median(contrasts)
    distances = (interiors - np.mean(interiors, 0)).std((1, 2))
    assert distances.max() < 1.4 * np.median(distances)


@pytest.mark.parametrize("light", [(0.15, 0.15, 0.15), (1, 0.2, 0.15), (0.1, 0.15, 0.5)])
def test_a_face_in_dim_or_colored_light_is_the_same_face(inpainter, appearance, astronaut, analyze_face, light):
    face, channels = analyze_face(astronaut), []
    for gains in [(1, 1, 1), light]:
        image = cv2.transform(astronaut, np.diag(gains).astype(float))
        inpainter.render_in_place(image, face.mesh, face.parsing, appearance).paste(image)
        channels.append(align_face(image, face.points)[35:100, 30:82].reshape(-1, 3).T)
    assert min(np.corrcoef(a, b)[0, 1] for a, b in zip(*channels, strict=True)) > 0.9


def test_the_256_px_output_is_the_same_face_with_more_detail(inpainter, appearance, astronaut, analyze_face):
    face = analyze_face(photo := astronaut)
    scene = build_scene(inpainter.head, photo.shape, face.mesh, face.parsing, appearance.shape)
    network = InpainterNetwork("inpainter-1")
    small, large = (network.draw_face(photo, scene, appearance.latent, size_px) for size_px in (128, 256))
    enlarged, large = (x[70:200, 70:186] for x in (cv2.resize(small, (256, 256), interpolation=cv2.INTER_CUBIC), large))
    assert cv2.PSNR(enlarged, large) > 32
    assert cv2.Laplacian(large, cv2.CV_32F).std() > 1.15 * cv2.Laplacian(enlarged, cv2.CV_32F).std()


@pytest.mark.parametrize("opening", [0, 0.5, 2])
def test_the_guide_exaggerates_openings_but_never_crosses_lids_or_lips(inpainter, opening):
    mesh = 100 * inpainter.head.mean + 100
    for upper, lower in landmarks.OPENINGS:
        mesh[lower] = mesh[upper] + opening * (mesh[lower] - mesh[upper])
    scene = build_scene(inpainter.head, (200, 200, 3), mesh, None, np.zeros((468, 3)))
    for upper, lower in landmarks.OPENINGS:
        plain, guide = (
            (x[lower] - x[upper])[1:-1, 1]
            for x in (transform_mesh(scene.matrix, scene.guide_mesh), scene.layout.guide_mesh)
        )
        assert guide.min() > -0.05
        assert guide.sum() == pytest.approx(0, abs=0.1) if not opening else (guide.sum() > plain.sum()) == (opening > 1)


def test_key_frames_follow_expression_and_are_carried_through_motion(
    inpainter, appearance, alice, analyze_face, monkeypatch
):
    draw_face, draw_counts, state, outputs = InpainterNetwork.draw_face, [0], RenderState(), []

    def count_drawing(*arguments):
        draw_counts[-1] += 1
        return draw_face(*arguments)

    monkeypatch.setattr(InpainterNetwork, "draw_face", count_drawing)
    photo, speaking = render_photo(alice), render_photo(alice, jaw_opening=0.8)
    face, shift = analyze_face(photo), np.array([[1.0, 0, 6], [0, 1, 0]])
    frames = [
        (photo, face.mesh, face.parsing),
        (np.roll(photo, 6, 1), transform_mesh(shift, face.mesh), analyze_face(np.roll(photo, 6, 1)).parsing),
        (speaking, analyze_face(speaking).mesh, analyze_face(speaking).parsing),
    ]
    for image, mesh, parsing in frames:
        outputs.append(image.copy())
        inpainter.render_in_place(image, mesh, parsing, appearance, state).paste(outputs[-1])
        draw_counts.append(0)
    assert draw_counts[:3] == [1, 0, 1]
    assert cv2.PSNR(np.roll(outputs[0], 6, 1)[70:170, 70:140], outputs[1][70:170, 70:140]) > 38
    closed, opened = (analyze_face(outputs[index]) for index in (0, 2))
    assert measure_mouth_gap(opened.mesh) > measure_mouth_gap(closed.mesh) + 0.05
    assert opened.embedding @ closed.embedding > 0.7
    state, draw_counts[:] = RenderState(), [0]
    for _, mesh, _ in frames:
        inpainter.render_portrait(mesh, appearance, 200, state=state)
        draw_counts.append(0)
    assert draw_counts[:3] == [1, 0, 1]


@pytest.mark.parametrize("yaw", [-35, 0, 35])
def test_the_mean_mesh_takes_the_pose_and_box_of_a_detection(inpainter, yaw):
    rotation = cv2.Rodrigues(np.radians([0.0, yaw, 0]))[0]
    expected = 20 * inpainter.head.mean @ rotation.T + [50, 60, 0]
    mesh = pose_mean_mesh(inpainter.head, Detection(get_mesh_box(expected), 1, landmarks.get_five_points(expected)))
    assert landmarks.get_yaw_pitch(mesh) == pytest.approx(landmarks.get_yaw_pitch(expected), abs=8)
    assert get_mesh_box(mesh) == pytest.approx(get_mesh_box(expected), abs=1)


def test_an_identity_keeps_its_generator_until_it_is_upgraded(nym, alice, bob, save_image, analyze_face):
    photo, path = render_photo(alice, 256), save_image("alice.png", alice.render_portrait(yaw=8), 256)
    token = nym.enroll("Alice", path, token=True).token
    with pytest.raises(UsageError, match="no face in this context"):
        nym.upgrade("Alice", path)
    before = nym.anonymize_image(photo, MESH)
    assert cv2.PSNR(before.image, nym.anonymize_image(photo).image) > 38
    with pytest.raises(InputError, match="not recognized as Alice"):
        nym.upgrade("Alice", save_image("bob.png", bob.render_portrait(), 256))
    identity_id = nym.upgrade("Alice", path)
    after, again = nym.anonymize_image(photo), nym.anonymize_image(photo, MESH)
    assert after.faces[0].identity == identity_id != before.faces[0].identity
    assert cv2.PSNR(after.image, again.image) > 38 > cv2.PSNR(after.image, before.image) + 5
    assert analyze_face(after.image).embedding @ analyze_face(photo).embedding < 0.25
    for index, result in enumerate([before, after]):
        assert nym.verify(save_image(f"{index}.png", result.image), token=token, live=path).verdict == "genuine"
    with pytest.raises(UsageError, match="already inpainted"):
        nym.upgrade("Alice", path)


def test_an_inpainted_face_traces_and_its_watermark_on_another_face_is_a_transplant(nym, alice, bob, save_image):
    photo, path = render_photo(alice, 256), save_image("alice.png", alice.render_portrait(yaw=8), 256)
    token = nym.enroll("Alice", path, token=True).token
    (result,) = (output := nym.anonymize_image(photo)).faces
    (traced,) = nym.trace_image(output.image)
    assert (traced.verdict, traced.release) == ("traced", result.release)
    (release,) = nym.vault.releases.list_releases(1, None, None)
    other = render_photo(bob, 256)
    mesh = nym.analyzer.fitter.fit_points(other, np.array(result.landmarks))
    apply_pattern(other, mesh, compute_pattern(nym.watermarker.carriers[0], other, mesh, release.signature))
    assert nym.verify(save_image("forged.png", other), token=token, live=path).verdict == "transplanted"


def test_an_unenrolled_person_has_the_same_face_in_place_and_in_a_portrait(nym, alice, analyze_face):
    run = nym.run()
    first, second = (run.anonymize(render_photo(alice, 220, yaw=yaw)) for yaw in (-8, 8))
    assert first.faces[0].identity == second.faces[0].identity
    stored = nym.vault.get_appearance(first.faces[0].identity)
    assert not stored.has_textures
    generator = nym.generators.get_portrait_generator("inpaint")
    portrait, _ = generator.render_portrait(generator.head.mean, stored, 200)
    embeddings = np.array([analyze_face(x).embedding for x in (first.image, second.image, portrait)])
    assert (embeddings @ embeddings.T).min() > 0.5


@pytest.mark.parametrize("size_px", [64, 96, 128])
def test_a_tiny_face_is_replaced_by_default_and_is_still_a_face(nym, astronaut, size_px):
    photo = cv2.resize(astronaut, (size_px, size_px), interpolation=cv2.INTER_AREA)
    first, second = (nym.anonymize_image(photo, Options(seed=1)) for _ in range(2))
    (face,) = first.faces
    assert (face.verdict, face.person) == ("replaced", None) and np.array_equal(first.image, second.image)
    x0, y0, x1, y1 = face.box
    assert cv2.PSNR(first.image[y0:y1, x0:x1], photo[y0:y1, x0:x1]) < 25
    assert max(detection.score for detection in nym.analyzer.detector(first.image)) > 0.7


def test_a_profile_is_replaced_unless_its_person_has_a_mesh_identity(nym, alice, monkeypatch):
    monkeypatch.setattr("facenym.analysis.cover_reasons._MAX_IN_PLACE_YAW_DEGREES", 15)
    profile = render_photo(alice, yaw=30)
    assert nym.anonymize_image(profile).faces[0].verdict == "replaced"
    nym.run(MESH).anonymize(render_photo(alice), "Alice")
    assert nym.run().anonymize(profile, "Alice").faces[0].reason == "turned too far"


def test_a_small_profile_is_inpainted_under_mesh_too_unless_its_person_is_known(nym, alice, save_image, monkeypatch):
    monkeypatch.setattr("facenym.analysis.cover_reasons._MAX_IN_PLACE_YAW_DEGREES", 15)
    small, large = (cv2.resize(alice.render_portrait(yaw=25), (size_px, size_px)) for size_px in (130, 300))
    assert nym.anonymize_image(small, MESH).faces[0].verdict == "replaced"
    assert nym.anonymize_image(large, MESH).faces[0].reason == "turned too far"
    assert nym.run(MESH).anonymize(small, "Alice").faces[0].reason == "turned too far"
    nym.enroll("Alice", save_image("alice.png", alice.render_portrait(yaw=10)))
    assert nym.anonymize_image(small, MESH).faces[0].reason == "turned too far"


def test_a_child_gets_the_face_of_another_child(nym, generator):
    photos = [render_photo(SyntheticSubject(generator, seed, 0, age=4, group=3)) for seed in (0, 2, 4)]
    ages = []
    for photo in photos:
        result = nym.anonymize_image(photo, Options(seed=1))
        (real, real_traits), (drawn, traits) = (
            detect_faces(nym.analyzer, x)[0].features for x in (photo, result.image)
        )
        assert result.faces[0].verdict == "replaced" and real_traits.age < MAX_CHILD_AGE
        assert get_comparator(STEERING_RECOGNIZER).score_pairs(real[None], drawn[None]) < 2
        assert real @ drawn < 0.35
        ages.append(traits.age)
    assert np.median(ages) < MAX_CHILD_AGE, ages


def test_the_similarity_of_any_two_young_children_does_not_pass_the_transplant_check(nym, generator, monkeypatch):
    result = nym.anonymize_image(render_photo(SyntheticSubject(generator, 4, 0, age=4, group=3)))
    release = SimpleNamespace(identity=result.faces[0].identity, generator="inpaint")
    views = [CandidateScorer(detect_faces(nym.analyzer, result.image)[0], True)]
    assert nym.matcher.compute_release_similarity(release, views) > MIN_RERENDER_SIMILARITY
    monkeypatch.setattr(CandidateScorer, "compute_rerender_similarity", lambda *_: 0.7)  # as real infants reach
    assert nym.matcher.compute_release_similarity(release, views) < MIN_RERENDER_SIMILARITY


def render_stored_identity(inpainter):
    """Draw a fixed latent code on a drawn head, with no analysis that a later release could change."""
    vector = l2_normalize(np.sin(np.arange(128, dtype=np.float32) ** 2))
    latent = LatentCode("inpainter-1", vector, Traits(0, 40, np.eye(7)[2]), 0)
    stored = Appearance(np.zeros((468, 3)), np.zeros((2, 1, 1, 4), np.uint8), latent=latent)
    image = cv2.ellipse(np.full((112, 112, 3), 90, np.uint8), ((56, 54), (74, 96), 0), (200, 150, 125), -1)
    scene = build_scene(inpainter.head, image.shape, 66 * inpainter.head.mean + [56, 56, 0], None, stored.shape)
    inpainter._render_scene(image, scene, stored, RenderState()).paste(image)
    return image


def test_an_issued_identity_is_drawn_as_when_it_was_released(inpainter):
    expected = cv2.imread(str(Path(__file__).parent / "format-2/inpainted.png"), cv2.IMREAD_COLOR_RGB)
    assert cv2.PSNR(render_stored_identity(inpainter), expected) > 45
