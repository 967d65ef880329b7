"""Every later version must pass these with format-1 and format-2 unchanged. Their keys protect nothing."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from facenym import Facenym, Options, restore, verify_log_export
from facenym.ownership.tokens import Proof, Token
from facenym.vault.keys import Key
from facenym.watermark.carrier import Carrier
from facenym.watermark.signatures import compute_signature, unpack_signs

FORMAT_1_DIRECTORY = Path(__file__).with_name("format-1")
EXPECTED = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("source", ["key", "locked-key", "backup"])
def test_format_1_data_opens_unchanged(source):
    shutil.copytree(FORMAT_1_DIRECTORY, ".", dirs_exist_ok=True)
    if source == "backup":
        restore("backup", "fixture", "restored", "restored-key")
    with Facenym(
        *(["restored", "restored-key"] if source == "backup" else ["vault", source]), passphrase="fixture"
    ) as nym:
        for file in ("photo.jpg", "clip.mp4"):
            face = nym.verify(file, token="token", live="live.jpg")
            assert (face.verdict, face.person, face.recipient, face.release) == (
                "genuine",
                "Zoë",
                "The Gazette",
                EXPECTED[file],
            )
        assert nym.anonymize("live.jpg", options=Options(context="clinic"))[0].faces[0].identity == EXPECTED["identity"]
        assert nym.vault.access.find_key(EXPECTED["api key"]).roles == ("verify",)


def test_the_cryptographic_test_vectors_are_reproduced():
    key, token, vectors = Key(bytes(range(32))), Token(bytes(range(32)), "recogniser-1"), EXPECTED["vectors"]
    signature, proof = (
        compute_signature(key.derive_subkey("signature"), "release", "identity", "owner", "challenge"),
        Proof.from_text(vectors["proof"]),
    )
    assert [key.fingerprint.hex(), key.compute_blind_index("name", "Zoë").hex(), signature.hex()] == [
        vectors[name] for name in ("check", "name", "signature")
    ]
    assert key.decrypt_value(bytes.fromhex(vectors["sealed"]), "place") == b"content"
    wave = Carrier(key.derive_subkey("watermark")).modulate(signature[0], unpack_signs(signature), np.ones(24))
    assert wave[64, 60:66] == pytest.approx(vectors["wave"], abs=1e-3)
    assert token.rotate_vector(np.arange(8.0)) == pytest.approx(vectors["turned"], abs=1e-5)
    assert (proof.token, proof.time, proof.verify_signature(b"subject")) == (token.id, 1_800_000_000, True)
    assert (token.id, proof.compute_similarity(np.array(vectors["turned"]))) == (vectors["token"], pytest.approx(1))


def assert_contains(actual, expected):
    """Assert that `actual` equals `expected`, except that its dictionaries may have more keys."""
    if isinstance(expected, dict | list):
        assert isinstance(expected, dict) or len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_contains(actual[key], expected[key])
    else:
        assert actual == expected


@pytest.mark.parametrize("source", ["vault", "backup"])
def test_format_2_data_opens_unchanged(source):
    shutil.copytree(FORMAT_1_DIRECTORY.with_name("format-2"), ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text("utf-8"))
    if source == "backup":  # it predates the erasure in key.erasures
        assert restore("backup", "fixture", "restored", "key") == 1
    with Facenym("restored" if source == "backup" else "vault", "key") as nym:
        assert [(person.name, person.photos) for person in nym.people()] == [("Zoë", 2)]
        assert [release.person for release in nym.releases(recipient="Radio")] == [None]
        assert_contains(nym.export_person("Zoë"), expected["person"])
        assert len(nym.log(name="Zoë", actor="fixture", action="anonymize")) == 2
        assert nym.verify_log(anchor=expected["head"] if source == "vault" else None).is_valid
        assert nym.verify_receipt("receipt.json").is_valid
    assert verify_log_export("log.jsonl", expected["public key"], expected["head"]).is_valid
