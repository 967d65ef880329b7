import json
import time
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from commands import invoke_cli
from hypothesis import given
from hypothesis import strategies as st
from seeded_vaults import create_seeded_vault, open_vault_copy
from synthetic_videos import make_scene, read_frames, write_video

import facenym
from facenym import InputError, Options, UsageError
from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import detect_faces
from facenym.evaluation.releases import anonymize_with_original
from facenym.landmarks import LASH_TOPS, LOWER_LIDS
from facenym.ownership.moves import MOVE_INSTRUCTIONS, Move, matches_challenge, sample_moves
from facenym.ownership.tokens import Proof, Token
from facenym.pipelines.verification import claims
from facenym.watermark.encoder import embed_watermark

CHALLENGE_MOVES = ("left", "mouth", "blink", "right", "mouth", "left")
POSES = {"left": {"yaw": -26}, "right": {"yaw": 26}, "mouth": {"jaw_opening": 1}}


@pytest.fixture(scope="module")
def owners_directory(tmp_path_factory, alice, bob):
    with create_seeded_vault(directory := tmp_path_factory.mktemp("owners")) as nym:
        for name, subject in [("alice", alice), ("bob", bob)]:
            PIL.Image.fromarray(subject.render_portrait()).save(f"{name}.png")
            PIL.Image.fromarray(subject.render_portrait(yaw=9, smile=0.7)).save(f"{name}-live.jpg")
            nym.enroll(name, f"{name}.png", f"{name}.token")
        PIL.Image.fromarray(alice.render_portrait(yaw=-6)).save("photo.png")
        nym.anonymize("photo.png", "virtual.jpg")
    return directory


@pytest.fixture
def owners(owners_directory):
    with open_vault_copy(owners_directory) as nym:
        yield nym


def get_verdict(nym, file="virtual.jpg", token="alice", live="alice", **options):
    return nym.verify(file, token=f"{token}.token", live=f"{live}-live.jpg", **options).verdict


def test_only_the_owner_with_their_token_and_face_is_genuine(owners):
    assert get_verdict(owners) == "genuine"
    assert get_verdict(owners, token="bob", live="bob") == "wrong_owner"
    assert get_verdict(owners, live="bob") == "wrong_owner"
    assert get_verdict(owners, token="bob") == "wrong_owner"
    assert get_verdict(owners, "photo.png") == "unmarked"
    assert owners.verify("virtual.jpg", token="alice.token", live="virtual.jpg").verdict == "wrong_owner"
    assert (
        owners.verify("virtual.jpg", token=Token.generate("x").to_text(), live="alice-live.jpg").verdict
        == "wrong_owner"
    )


def test_a_watermark_on_another_face_is_transplanted(owners, save_image, alice, bob, analyze_face):
    anonymize = partial(anonymize_with_original, owners.run(Options()))
    alice_result, bob_result = anonymize(alice.render_portrait(), "alice"), anonymize(bob.render_portrait(), "bob")
    for image in (bob_result.unmarked_image, bob.render_portrait(), alice.render_portrait()):
        embed_watermark(owners.watermarker.carriers[0], image, analyze_face(image).mesh, alice_result.release.signature)
        assert get_verdict(owners, save_image("moved.png", image)) == "transplanted"


def test_a_genuine_secondary_face_does_not_verify_the_main_face(owners, save_image, alice, bob):
    small = owners.anonymize_image(alice.render_portrait()).image
    assert (
        get_verdict(
            owners, save_image("both.png", make_scene((bob.render_portrait(), 260, 135, 260), (small, 70, 135, 150)))
        )
        == "unmarked"
    )


def test_a_proof_needs_no_vault_and_is_valid_once_for_one_file(owners, save_image, alice, monkeypatch):
    monkeypatch.setenv("FACENYM_VAULT", "elsewhere")
    proofs = [facenym.prove("virtual.jpg", "alice.token", f"{name}-live.jpg") for name in ("alice", "bob", "alice")]
    assert not Path("elsewhere").exists()
    other = save_image("other.png", owners.anonymize_image(alice.render_portrait()).image)
    assert owners.verify(other, proof=proofs[0]).verdict == "wrong_owner"
    verdicts = [owners.verify("virtual.jpg", proof=proofs[index]).verdict for index in (0, 0, 1)]
    assert verdicts == ["genuine", "replayed", "wrong_owner"]
    later = time.time() + 700
    monkeypatch.setattr(time, "time", lambda: later)
    assert owners.verify("virtual.jpg", proof=proofs[2]).verdict == "replayed"


def test_revoking_invalidates_face_and_token_and_old_media_still_traces(owners, analyze_face):
    old = owners.trace("virtual.jpg")[0].faces[0]
    owners.revoke("alice", "new.token")
    (new,) = owners.anonymize("photo.png", "renewed.png")[0].faces
    assert (new.person, new.identity != old.identity) == ("alice", True)
    assert [get_verdict(owners, token=name) for name in ("alice", "new")] == ["revoked", "revoked"]
    assert [get_verdict(owners, "renewed.png", name) for name in ("alice", "new")] == ["revoked", "genuine"]
    assert owners.trace("virtual.jpg")[0].faces[0].release == old.release
    first, second = owners.vault.list_person_vectors(owners.vault.find_person("alice"))
    assert abs(first.rendered @ second.rendered) < 0.2


def test_a_new_token_invalidates_the_old_and_overwrites_nothing(owners):
    with pytest.raises(UsageError, match="already exists"):
        owners.enroll("alice", "alice.png", "bob.token")
    with pytest.raises(OSError):
        owners.enroll("alice", "alice.png", "photo.png/token")
    assert get_verdict(owners) == "genuine"
    owners.enroll("alice", "alice.png", "new.token")
    assert [get_verdict(owners, token=name) for name in ("alice", "new")] == ["revoked", "genuine"]
    assert Path("new.token").stat().st_mode & 0o777 == 0o600


def test_forgetting_leaves_no_byte_of_the_person(owners, alice):
    vault = owners.vault
    person, before = vault.find_person("alice"), owners.trace("virtual.jpg")[0].faces[0]
    face = vault.get_appearance(before.identity).vectors["recogniser-1"]
    with vault.storage.database.begin_read() as connection:
        ciphertexts = [
            value
            for table, column in [("people", "id"), ("identities", "person"), ("tokens", "person")]
            for row in connection.exec_driver_sql(f"SELECT * FROM {table} WHERE {column} = ?", (person.id,))
            for value in row
            if isinstance(value, bytes) and len(value) > 32
        ]
    owners.forget("alice")
    stored = b"".join(path.read_bytes() for path in Path("vault").iterdir())
    assert len(ciphertexts) == 5
    assert not [value for value in [*ciphertexts, person.id.encode()] if value[-24:] in stored]
    after = owners.trace("virtual.jpg")[0].faces[0]
    assert (after.release, after.person, get_verdict(owners)) == (before.release, None, "revoked")
    assert owners.anonymize_image(alice.render_portrait()).faces[0].person is None
    owners.enroll("alice", "alice.png")
    assert (
        abs(
            vault.get_appearance(owners.anonymize_image(alice.render_portrait(yaw=-6)).faces[0].identity).vectors[
                "recogniser-1"
            ]
            @ face
        )
        < 0.5
    )


def close_eyes(portrait):
    mesh, mask = detect_faces(FaceAnalyzer(), portrait)[0].mesh[:, :2], np.zeros(portrait.shape[:2], np.uint8)
    for upper, lower in zip(LASH_TOPS, LOWER_LIDS, strict=True):
        cv2.fillConvexPoly(mask, cv2.convexHull(mesh[upper + lower].astype(np.int32)), 255)
    mask = cv2.GaussianBlur(cv2.dilate(mask, np.ones((9, 9), np.uint8)), (0, 0), 2)[..., None] / 255
    closed = (portrait + mask * (0.95 * portrait[*mesh[50, ::-1].astype(int)] - portrait)).astype(np.uint8)
    return cv2.polylines(closed, mesh[LOWER_LIDS].astype(np.int32), False, (45, 30, 25), 3, cv2.LINE_AA)


@cache
def render_views(subject):
    views = {name: subject.render_portrait(**pose) for name, pose in POSES.items()} | {
        "blink": close_eyes(subject.render_portrait())
    }
    views["neutral"] = subject.render_portrait()
    return {name: make_scene((view, 160, 150, 300), size_wh=(320, 300)) for name, view in views.items()}


def render_moves(subject, moves):
    neutral = (views := render_views(subject))["neutral"]
    return [neutral] * 8 + [image for move in moves for image in [views[move]] * 8 + [neutral] * 4]


def test_a_challenge_accepts_only_its_own_moves_and_watermark_once(owners, alice, monkeypatch):
    monkeypatch.setattr(claims, "sample_moves", lambda: CHALLENGE_MOVES)

    def answer_challenge(name, moves):
        challenge = owners.challenge().id
        owners.anonymize(
            write_video(f"real-{name}", render_moves(alice, moves), 10), name, Options(challenge=challenge)
        )
        return challenge

    first, second = answer_challenge("right.mp4", CHALLENGE_MOVES), answer_challenge("wrong.mp4", CHALLENGE_MOVES[:3])
    assert get_verdict(owners, "right.mp4", challenge=second) == "replayed"
    assert [get_verdict(owners, "right.mp4", challenge=first.upper()) for _ in range(2)] == ["genuine", "replayed"]
    assert get_verdict(owners, "wrong.mp4", challenge=second) == "not_performed"
    third = answer_challenge("short.mp4", CHALLENGE_MOVES[:2])
    spliced = write_video("spliced.mp4", read_frames("short.mp4") * 3 + read_frames("right.mp4")[32:], 10)
    assert get_verdict(owners, spliced, challenge=third) == "unmarked"
    monkeypatch.setattr(claims, "CLAIM_LIFETIME", timedelta(seconds=-1))
    with pytest.raises(UsageError, match="no open challenge"):
        owners.run(Options(challenge=owners.challenge().id))


def test_moves_vary_and_only_the_same_or_the_mirrored_ones_pass():
    sequences = {sample_moves() for _ in range(200)}
    assert len(sequences) > 120
    assert set().union(*sequences) == set(MOVE_INSTRUCTIONS)
    mirrored = ("right", "mouth", "blink", "left", "mouth", "right")
    for moves in [*sequences, CHALLENGE_MOVES, mirrored, CHALLENGE_MOVES[:-1], (*CHALLENGE_MOVES, "blink")]:
        assert matches_challenge([Move(name, 0, 1) for name in moves], CHALLENGE_MOVES) == (
            moves in (CHALLENGE_MOVES, mirrored)
        )


@given(st.integers(0, 2**32), st.sampled_from([128, 512]))
def test_a_token_preserves_angles_and_hides_the_vector(seed, size):
    rng = np.random.default_rng(seed)
    (a, b), (first, second) = rng.standard_normal((2, size)) / size**0.5, (Token(rng.bytes(32), "r") for _ in range(2))
    assert first.rotate_vector(a) @ first.rotate_vector(b) == pytest.approx(a @ b)
    assert max(abs(first.rotate_vector(a) @ a), abs(first.rotate_vector(a) @ second.rotate_vector(a))) < 0.45


@given(st.integers(0, 10**6))
def test_any_change_to_a_proof_invalidates_it(index):
    proof = Token(bytes(32), "r").create_proof(np.ones(8), b"subject", 0)
    changed = bytearray(proof.body + proof.signature)
    changed[index % len(changed)] ^= 1
    assert Proof.from_text(proof.to_text()).verify_signature(b"subject")
    assert not Proof(bytes(changed[:-64]), bytes(changed[-64:])).verify_signature(b"subject")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_token_parses_in_windows_encodings(encoding):
    token = Token.generate("recogniser-1")
    assert Token.from_text(token.to_text().replace("\n", "\r\n").encode(encoding)) == token
    with pytest.raises(InputError, match="not a token"):
        Token.from_text(token.to_text()[:30].encode(encoding))


def test_the_commands_exit_with_0_only_for_genuine(owners, run_cli):
    genuine = run_cli("verify", "virtual.jpg", "--token", "alice.token", "--live", "alice-live.jpg", "--json")
    assert (genuine.returncode, genuine.rows[0]["faces"][0]["verdict"], genuine.rows[0]["faces"][0]["person"]) == (
        0,
        "genuine",
        "alice",
    )
    proof = invoke_cli("prove", "virtual.jpg", "--token", "alice.token", "--live", "bob-live.jpg").stdout
    Path("proof").write_text(proof)
    stolen = invoke_cli("verify", "virtual.jpg", "--proof", "proof")
    assert (stolen.exit_code, "wrong_owner" in stolen.stdout) == (1, True)
    assert run_cli("verify", "virtual.jpg", "--token", "alice.token").returncode == 2
    assert len(json.loads(invoke_cli("challenge", "--json").stdout)["moves"]) == 6
    assert [invoke_cli(verb, "bob").exit_code for verb in ("revoke", "forget")] == [0, 0]
    with pytest.raises(UsageError, match="nobody is enrolled"):
        invoke_cli("forget", "bob")
