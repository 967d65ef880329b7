"""Enrolling, renaming and forgetting people, and the identities that are issued to them."""

from pathlib import Path

import numpy as np
import pytest

from facenym import Facenym, InputError, Options, UsageError, VaultError
from facenym.analysis.face import detect_faces
from facenym.models.registry import MODELS, STEERING_RECOGNIZER
from facenym.pipelines.anonymization.assignment import IdentityAssigner
from facenym.pipelines.enrollment.offers import MAX_OFFERS

MATCH_THRESHOLD = MODELS[STEERING_RECOGNIZER].match_threshold


@pytest.fixture
def photos(save_image, alice, bob):
    """Two photos of alice, then two of bob."""
    subjects = {"alice": alice, "bob": bob}
    return [
        save_image(f"{name}{yaw}.png", subject.render_portrait(yaw))
        for name, subject in subjects.items()
        for yaw in (0, 9)
    ]


def get_photo_counts(nym):
    return {person.name: person.photos for person in nym.people()}


def test_photos_of_another_person_never_enter_a_template(nym, photos):
    for mixed_photos in (photos, photos[1:3]):
        with pytest.raises(InputError, match="does not look like"):
            nym.enroll("alice", mixed_photos)
    assert get_photo_counts(nym) == {}
    nym.enroll("alice", photos[0])
    for new_photos in (photos[2:3], photos[2:], photos[1:]):
        with pytest.raises(InputError, match=r"bob\d.png: this does not look like"):
            nym.enroll("alice", new_photos)
    nym.enroll("alice", photos[1])
    nym.enroll("bob", photos[2:])
    assert get_photo_counts(nym) == {"alice": 2, "bob": 2}


def test_one_person_cannot_be_enrolled_under_two_names(nym, photos):
    with Facenym() as other:
        other.enroll("alice", photos[0])
    with pytest.raises(InputError, match="already enrolled as 'alice'"):
        nym.enroll("alicia", photos[1])
    assert get_photo_counts(nym) == {"alice": 1}


def test_rename_keeps_the_identity_token_and_releases(nym, photos):
    nym.enroll("alice", photos[0], "token")
    nym.enroll("bob", photos[2])
    (before,) = nym.anonymize(photos[0], "old.png")[0].faces
    nym.revoke("bob")
    with pytest.raises(UsageError, match="already in use"):
        nym.rename("alice", "bob")
    nym.forget("bob")
    nym.rename("alice", "bob")
    (after,) = nym.anonymize(photos[1], "new.png")[0].faces
    assert (after.person, after.identity) == ("bob", before.identity)
    assert [(release.person, release.revoked) for release in nym.releases()] == [("bob", False)] * 2
    assert nym.verify("old.png", token="token", live=photos[1]).verdict == "genuine"


def test_no_two_holders_of_a_name_share_a_seed(nym):
    vault = nym.vault
    vault.save_person("b")
    versions = [vault.save_person("a").version, vault.revoke_person("a").version]
    vault.rename_person("a", "c")
    versions.append(vault.save_person("a").version)
    vault.forget_person("a")
    versions.append(vault.rename_person("b", "a").version)
    for _ in range(70):  # a version that doubled each time would overflow its column
        vault.forget_person("a")
        versions.append(vault.save_person("a").version)
    assert len(set(versions)) == len(versions)


def test_an_open_run_follows_changes_by_another_process(nym, photos, alice):
    nym.enroll("alice", photos[0])
    run, vault = nym.run(Options(as_name="alice")), nym.vault
    (first,) = run.anonymize(alice.render_portrait()).faces
    assert vault.find_stale_identities({first.identity: "alice"}) == set()
    with Facenym() as other:
        other.rename("alice", "alicia")
        assert vault.find_stale_identities({first.identity: "alice"}) == {first.identity}
        assert run.anonymize(alice.render_portrait()).faces[0].person == "alicia"
        other.revoke("alicia")
        (second,) = run.anonymize(alice.render_portrait()).faces
        assert vault.find_stale_identities({first.identity: "alicia", second.identity: "alicia"}) == {first.identity}
        other.forget("alicia")
    with pytest.raises(VaultError, match="forgotten"):
        vault.get_appearance(second.identity)
    with pytest.raises(VaultError, match="forgotten"):
        run.anonymize(alice.render_portrait())
    assert vault.find_stale_identities({second.identity: "alicia"}) == {second.identity}
    assert len(nym.person_index.get_issued_faces("")) == 0


@pytest.mark.parametrize(("name", "sampler"), [(None, "vmf"), (None, "mixer"), ("alice", "vmf")])
def test_a_taken_identity_is_never_released_again(nym, alice, name, sampler):
    (face,) = detect_faces(nym.analyzer, alice.render_portrait())
    workers = [
        IdentityAssigner(nym.analyzer, nym.generators, nym.vault, nym.person_index, Options(sampler=sampler), bytes(32))
        for _ in range(2)
    ]
    assignments = []
    for assigner in workers:
        assignments.append(first := assigner.assign_identity(face, name, True))
        assignments.append(assigner.assign_identity(face, name, False, {first.release.identity}))
    identities = [assignment.release.identity for assignment in assignments]
    assert identities[:2] == identities[2:]
    first, second = (
        x.vectors.rendered if x.vectors else nym.vault.get_appearance(x.release.identity).vectors[STEERING_RECOGNIZER]
        for x in assignments[:2]
    )
    assert first @ second < MATCH_THRESHOLD


def test_the_maximum_number_of_offers_are_distinct(nym, save_image, astronaut, analyze_face, monkeypatch):
    rng, create_rng = np.random.default_rng(0), np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=rng: create_rng(seed))
    nym.enroll("eileen", photo := save_image("photo.png", astronaut))
    embeddings = np.array(
        [analyze_face(offer.portrait).embedding for offer in nym.offer("eileen", photo, count=MAX_OFFERS)]
    )
    assert len(embeddings) == MAX_OFFERS
    assert np.triu(embeddings @ embeddings.T, 1).max() < MATCH_THRESHOLD


@pytest.mark.parametrize(
    ("verb", "arguments"),
    [
        ("trace", ["a.png"]),
        ("trace_image", [np.zeros((8, 8, 3), np.uint8)]),
        ("verify", ["a.png"]),
        ("challenge", []),
        ("people", []),
        ("releases", []),
        ("backup", ["backup", "secret"]),
        ("revoke", ["alice"]),
        ("forget", ["alice"]),
        ("rename", ["alice", "bob"]),
        ("offer", ["alice", "a.png"]),
        ("choose", ["alice", "ticket"]),
        ("rotate_key", []),
    ],
)
@pytest.mark.parametrize("location", ["vault", "sqlite:///vault.sqlite"])
def test_a_verb_that_needs_existing_data_creates_no_vault(verb, arguments, location):
    with Facenym(location) as nym, pytest.raises(VaultError, match="there is no vault"):
        getattr(nym, verb)(*arguments)
    assert list(Path().iterdir()) == []


def test_the_first_enrollment_creates_the_vault(photos):
    with Facenym() as writer, Facenym() as reader:
        writer.enroll("alice", photos[0])
        assert get_photo_counts(reader) == {"alice": 1}
