import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facenym.geometry import l2_normalize
from facenym.identity.gallery import Gallery
from facenym.identity.matching import DEFAULT_POLICY
from facenym.identity.samplers import find_sampler
from facenym.identity.seeds import create_identity_rng
from facenym.identity.sphere import steer_vector
from facenym.identity.traits import fit_traits, sample_traits
from facenym.identity.vmf import COSINE_TOLERANCE, sample_at_cosine, sample_vmf
from facenym.models.registry import MODELS, STEERING_RECOGNIZER
from facenym.types import Traits


@pytest.mark.parametrize("kappa", [0.5, 4, 60])
def test_vmf_has_the_known_mean_in_three_dimensions(kappa):
    rng, center = np.random.default_rng(0), np.array([0, 0.6, 0.8])
    mean = np.mean([sample_vmf(center, kappa, rng) for _ in range(6000)], 0)
    assert mean == pytest.approx(center * (1 / np.tanh(kappa) - 1 / kappa), abs=0.025)


@given(st.integers(0, 2**32), st.integers(3, 600), st.floats(-0.6, 0.3))
def test_samples_are_unit_vectors_within_the_tolerance(seed, dimensions, cosine):
    rng = np.random.default_rng(seed)
    embedding = rng.standard_normal(dimensions)
    embedding /= np.linalg.norm(embedding)
    vector = sample_at_cosine(embedding, cosine, rng)
    assert np.linalg.norm(vector) == pytest.approx(1)
    assert abs(vector @ embedding - cosine) < COSINE_TOLERANCE


@given(st.integers(0, 2**32), st.floats(-0.9, 0.9))
def test_steering_sets_one_cosine_and_preserves_the_orthogonal_direction(seed, cosine):
    vector, axis = l2_normalize(np.random.default_rng(seed).standard_normal((2, 16)))
    steered = steer_vector(vector, axis, cosine)
    assert (steered @ steered, steered @ axis) == pytest.approx((1, cosine), abs=1e-9)
    assert steer_vector(steered, axis, vector @ axis) == pytest.approx(vector)


@pytest.mark.parametrize("name", ["vmf", "hsae", "mixer", "anchor"])
def test_every_sampler_is_keyed_anonymous_and_diverse(name, analyze_face, astronaut):
    sampler, embedding = find_sampler(name), analyze_face(astronaut).embedding
    samples = np.array([sampler(embedding, 0, np.random.default_rng(key)) for key in [*range(40), 0]])
    assert (samples[0] == samples[-1]).all()
    assert np.linalg.norm(samples, axis=1) == pytest.approx(1, abs=1e-5)
    assert np.abs(samples @ embedding).mean() < 0.15
    assert (samples @ embedding).max() < MODELS[STEERING_RECOGNIZER].match_threshold
    assert np.abs(samples[1:] @ samples[1:].T)[np.triu_indices(40, 1)].mean() < 0.15


def test_under_one_key_the_mixer_preserves_identity_similarity(analyze_face, alice, bob):
    embeddings = [
        analyze_face(photo).embedding
        for photo in (alice.render_portrait(), alice.render_portrait(12, smile=1), bob.render_portrait())
    ]
    first, same_person, other = (find_sampler("mixer")(face, 0, np.random.default_rng(0)) for face in embeddings)
    assert first @ same_person > 0.6 > 0.35 > first @ other


def test_an_anchor_is_chosen_at_the_requested_cosine(analyze_face, astronaut):
    embedding, anchors = analyze_face(astronaut).embedding, find_sampler("anchor")
    for cosine in (-0.1, 0.1):
        assert anchors(embedding, cosine, np.random.default_rng(0)) @ embedding == pytest.approx(cosine, abs=0.03)


@given(st.integers(0, 2**32), st.floats(13, 90))
def test_only_an_age_below_13_gives_a_childs_face(seed, age):
    assert sample_traits(np.random.default_rng(seed)).age > 20
    assert fit_traits(Traits(1, age, np.eye(7)[0])).age > 20
    assert fit_traits(Traits(1, 6, np.eye(7)[0])).age == 6


def test_each_input_changes_the_random_sequence_and_nothing_else_does():
    inputs = [
        (b"k", b"p", "c", 1),
        (b"K", b"p", "c", 1),
        (b"k", b"P", "c", 1),
        (b"k", b"p", "C", 1),
        (b"k", b"p", "c", 2),
    ]
    inputs += [(b"k", b"pc", "", 1), (b"k", b"p", "c1", 1), (b"k", b"p", "c", 11)]
    samples = [create_identity_rng(*arguments).random() for arguments in inputs]
    assert len(set(samples)) == len(inputs)
    assert samples == [create_identity_rng(*arguments).random() for arguments in inputs]


def test_a_gallery_finds_its_members_as_it_grows_and_no_one_else():
    vectors, gallery = np.eye(100), Gallery()
    assert gallery.find_match(vectors[0], "sface", DEFAULT_POLICY) is None
    for index in range(99):
        gallery.add(3 * vectors[index], index)
    labels = [gallery.find_match(vector, "sface", DEFAULT_POLICY) for vector in vectors]
    assert labels == [*range(99), None]


def test_an_update_replaces_the_vectors_of_known_labels():
    vectors, gallery = np.eye(6), Gallery()
    gallery.update(vectors[:2], ["a", "b"])
    gallery.update(2 * vectors[2:], ["c", "a", "d", "e"])
    labels = [gallery.find_match(vector, "sface", DEFAULT_POLICY) for vector in vectors]
    assert labels == [None, "b", "c", "a", "d", "e"]
