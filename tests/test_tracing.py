from functools import partial
from itertools import groupby

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_videos import make_scene, write_video

from facenym import Facenym, Options
from facenym.evaluation.releases import anonymize_with_original
from facenym.geometry import transform_mesh
from facenym.pipelines.verification.inputs import load_verification_input
from facenym.watermark.carrier import Carrier
from facenym.watermark.decoder import decode_watermark
from facenym.watermark.encoder import apply_pattern, compute_pattern, embed_watermark
from facenym.watermark.signatures import CODEBOOK_COUNT, compute_signature, find_best_match, unpack_signs


def compress_jpeg(image, quality):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_COLOR)


DISTORTIONS = {
    "jpeg 50": lambda x: compress_jpeg(x, 50),
    "half size": lambda x: cv2.resize(x, (256, 256), interpolation=cv2.INTER_AREA),
    "mirrored": lambda x: x[:, ::-1],
    "tilted": lambda x: cv2.warpAffine(x, cv2.getRotationMatrix2D((256, 256), 25, 1), (512, 512)),
    "on its side": np.rot90,
    "upside down and slanted": lambda x: cv2.warpAffine(x, cv2.getRotationMatrix2D((256, 256), 140, 1), (512, 512)),
    "cropped": lambda x: x[101:480, 93:430],
    "tight crop and jpeg 60": lambda x: compress_jpeg(x[150:450, 135:385], 60),
    "grey": lambda x: np.dstack([cv2.cvtColor(x, cv2.COLOR_RGB2GRAY)] * 3),
    "gamma": lambda x: (255 * (x / 255) ** 1.5).astype(np.uint8),
}


def test_each_copy_traces_to_its_own_release_after_distortion(nym, alice):
    run = nym.run()
    for copy in [run.anonymize(alice.render_portrait(yaw=8)) for _ in range(2)]:
        releases = {name: nym.trace_image(distort(copy.image))[0].release for name, distort in DISTORTIONS.items()}
        assert releases == dict.fromkeys(DISTORTIONS, copy.faces[0].release)


def test_faces_of_48_px_trace_after_jpeg_70(nym, alice, bob):
    for subject, yaw in [(alice, 0), (alice, 15), (bob, -10), (bob, 5)]:
        photo = cv2.resize(subject.render_portrait(yaw=yaw), (96, 96), interpolation=cv2.INTER_AREA)
        result = nym.anonymize_image(np.pad(photo, [(30, 30), (30, 30), (0, 0)], "edge"))
        assert nym.trace_image(compress_jpeg(result.image, 70))[0].release == result.faces[0].release is not None


def test_another_vaults_watermark_is_unmarked(nym, alice):
    nym.anonymize_image(alice.render_portrait())
    for key in ["config/key", "other-key"]:
        with Facenym(f"vault-of-{len(key)}", key) as other:
            assert nym.trace_image(other.anonymize_image(alice.render_portrait()).image)[0].verdict == "unmarked"


def test_the_watermark_has_high_psnr_and_every_bit_decodes(bob, analyze_face):
    image, signature, carrier = (
        bob.render_portrait(),
        compute_signature(b"secret", "release", "identity", None, None),
        Carrier(b"secret"),
    )
    marked = image.copy()
    embed_watermark(carrier, marked, analyze_face(image).mesh, signature)
    reading = decode_watermark(carrier, marked, analyze_face(marked).mesh)
    assert cv2.PSNR(image, marked) > 43
    assert (reading.codebook, np.sign(reading.bits).tolist()) == (signature[0], unpack_signs(signature).tolist())


@pytest.mark.parametrize(
    ("yaw", "degrees", "zoom", "shift"), [(38, -5, 1, 0), (38, 5, 1, 0), (0, 0, 1.09, 0), (0, 0, 1.05, 0.05)]
)
def test_the_watermark_decodes_with_a_misaligned_mesh(bob, analyze_face, yaw, degrees, zoom, shift):
    image, signature, carrier = (
        bob.render_portrait(yaw=yaw),
        compute_signature(b"secret", "r", "i", None, None),
        Carrier(b"secret"),
    )
    mesh = analyze_face(image).mesh
    embed_watermark(carrier, image, mesh, signature)
    error = cv2.getRotationMatrix2D(mesh[:, :2].mean(0), degrees, zoom)
    error[0, 2] += shift * np.ptp(mesh[:, 0])
    reading = decode_watermark(carrier, image, transform_mesh(error, mesh))
    assert (reading.codebook, np.sign(reading.bits).tolist()) == (signature[0], unpack_signs(signature).tolist())


def test_each_face_of_a_group_traces_to_its_own_release(nym, alice, bob):
    result = nym.anonymize_image(
        make_scene((alice.render_portrait(), 130, 135, 230), (bob.render_portrait(), 350, 135, 200))
    )
    assert len({face.release for face in result.faces}) == 2
    assert [face.release for face in nym.trace_image(compress_jpeg(result.image, 80))] == [
        face.release for face in result.faces
    ]
    assert [face.release for face in nym.trace_image(result.image[:, 240:])] == [result.faces[1].release]


def test_a_weak_watermark_is_accepted_on_its_own_face_only(nym, alice, bob):
    anonymize = partial(anonymize_with_original, nym.run(Options()))
    alice_face, bob_face = anonymize(alice.render_portrait(), "alice"), anonymize(bob.render_portrait(), "bob")

    def decode_at_strength(face, strength):
        image, carrier = face.unmarked_image.copy(), nym.watermarker.carriers[0]
        apply_pattern(
            image, face.mesh, strength * compute_pattern(carrier, image, face.mesh, alice_face.release.signature)
        )
        return nym.matcher.decode_face(image, face.mesh)

    weakest = [
        next(x for k in range(5, 40) if nym.matcher.search_signatures(x := decode_at_strength(face, k / 40))[0] < 1e-9)
        for face in (alice_face, bob_face)
    ]
    assert (nym.matcher.find_match(weakest[0]).release.id, nym.matcher.find_match(weakest[1])) == (
        alice_face.release.id,
        None,
    )
    nym.forget("alice")
    assert (
        nym.matcher.find_match(weakest[0]),
        nym.matcher.find_match(decode_at_strength(alice_face, 1)).release.id,
    ) == (None, alice_face.release.id)


def test_a_small_face_in_a_large_image_traces_upside_down(nym, alice):
    result = nym.anonymize_image(make_scene((alice.render_portrait(), 900, 500, 110), size_wh=(1920, 1080)))
    assert [x.release for x in nym.trace_image(result.image[::-1, ::-1]) if x.release] == [result.faces[0].release]


def test_the_mean_of_many_watermarks_has_no_residual_pattern():
    carrier, rings = Carrier(b"secret"), np.ones(24)
    signatures = [compute_signature(b"secret", str(index), "", None, None) for index in range(400)]
    patterns = np.array(
        [carrier.modulate(signature[0], unpack_signs(signature), rings).ravel() for signature in signatures]
    )
    assert {signature[0] for signature in signatures} == set(range(CODEBOOK_COUNT))
    assert patterns.mean(0).std() < 1.2 * patterns.std() / 400**0.5


@given(st.binary(min_size=17, max_size=17), st.integers(0, 2**32))
def test_a_noisy_reading_finds_its_signature_among_many(signature, seed):
    rng = np.random.default_rng(seed)
    issued = np.vstack([rng.integers(256, size=(2000, 17)), list(signature)]).astype(np.uint8)
    match = find_best_match(unpack_signs(signature) + rng.normal(0, 0.5, 128), issued)
    assert match.signature == signature
    assert match.p_value < 1e-9


@pytest.mark.parametrize("noise", ["standard_normal", "standard_cauchy"])
def test_the_p_value_bounds_the_false_match_rate(noise):
    rng = np.random.default_rng(0)
    trials = [
        find_best_match(getattr(rng, noise)(128), rng.integers(256, size=(20, 17), dtype=np.uint8)) for _ in range(1500)
    ]
    for level in (0.5, 0.05, 0.005):
        assert np.mean([match.p_value <= level for match in trials]) <= level


def test_a_blank_reading_or_an_empty_vault_matches_nothing():
    assert find_best_match(np.zeros(128), np.zeros((3, 17), np.uint8)) is None
    assert find_best_match(np.ones(128), np.zeros((0, 17), np.uint8)) is None


@pytest.mark.parametrize(
    ("recipients", "quarter_turns"), [("a" * 8 + "b-ab", 0), ("ab", 1)], ids=["upright", "sideways"]
)
def test_a_spliced_clip_traces_to_each_release_with_its_time_range(nym, alice, save_image, recipients, quarter_turns):
    image = make_scene((alice.render_portrait(), 160, 135, 240), size_wh=(320, 270))
    nym.enroll("alice", save_image("alice.jpg", alice.render_portrait()))
    copies = {name: nym.anonymize_image(image, Options(recipient=name)).image for name in "ab"}
    copies["-"] = image
    frames = [np.ascontiguousarray(np.rot90(copies[name], quarter_turns)) for name in recipients for _ in range(6)]
    faces = nym.trace(write_video("spliced.mp4", frames, frame_rate=6))[0].faces
    runs = [(name, list(group)) for name, group in groupby(range(len(recipients)), recipients.__getitem__)]
    assert [face.recipient or "-" for face in faces] == [name for name, _ in runs]
    expected = [(seconds[0], seconds[-1] + 1) for _, seconds in runs]
    assert np.array([(face.start, face.end) for face in faces]) == pytest.approx(np.array(expected), abs=0.2)


def test_a_clip_with_a_short_splice_of_another_release_does_not_verify(nym, alice):
    image = make_scene((alice.render_portrait(), 160, 135, 240), size_wh=(320, 270))
    run = nym.run(Options())
    first, second = (run.anonymize(image).image for _ in range(2))
    video = write_video("spliced.mp4", [first] * 8 + [second] * 2 + [first] * 8, frame_rate=6)
    assert load_verification_input(nym.matcher, video).gap_s == pytest.approx(8 / 6, abs=0.01)


def test_a_clip_with_a_short_insert_of_an_unmarked_face_does_not_verify(nym, alice, bob):
    source, insert = (make_scene((x.render_portrait(), 160, 135, 240), size_wh=(320, 270)) for x in (alice, bob))
    marked = nym.anonymize_image(source).image
    assert load_verification_input(nym.matcher, write_video("whole.mp4", [marked] * 18, frame_rate=6)).gap_s is None
    video = write_video("spliced.mp4", [marked] * 8 + [insert] * 2 + [marked] * 8, frame_rate=6)
    assert load_verification_input(nym.matcher, video).gap_s == pytest.approx(8 / 6, abs=0.01)


def test_a_short_upside_down_shot_between_probes_is_traced(nym, alice):
    result = nym.anonymize_image(make_scene((alice.render_portrait(), 160, 135, 240), size_wh=(320, 270)))
    gradient = np.broadcast_to(np.linspace(0, 255, 320, dtype=np.uint8)[:, None], (270, 320, 3)).copy()
    frames = [gradient] * 18 + [result.image[::-1, ::-1].copy()] * 3 + [gradient] * 3
    faces = nym.trace(write_video("insert.mp4", frames, frame_rate=6))[0].faces
    assert [(x.release, x.start) for x in faces if x.release] == [(result.faces[0].release, pytest.approx(3, abs=0.2))]
