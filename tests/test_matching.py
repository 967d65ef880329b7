"""Calibrated scores, joint assignment, and the decisions that use them."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from facenym import Facenym, Options
from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face, detect_faces
from facenym.errors import InputError
from facenym.generators.mesh.synthetic_subject import SyntheticSubject
from facenym.geometry import ARCFACE_POINTS, align_face, l2_normalize
from facenym.identity.comparator import CalibratedComparator, get_comparator
from facenym.identity.matching import DEFAULT_POLICY, STRICT_POLICY, assign_matches, rules_out_match
from facenym.models.registry import COMPARATORS, DEFAULT_RECOGNIZER, MODELS
from facenym.ownership.tokens import Token
from facenym.pipelines.enrollment.references import Reference, find_certain_matches, find_possible_matches
from facenym.pipelines.verification.claims import issue_token
from facenym.pipelines.verification.verifier import matches_owner
from facenym.tracking.clustering import TrackCluster
from facenym.tracking.track import Track
from facenym.vault.records import Template

MATCH_THRESHOLD = MODELS[DEFAULT_RECOGNIZER].match_threshold
SIBLING_COSINES = {"recogniser-1": 0.56, "recogniser-2": 0.5}


@pytest.fixture(scope="module")
def analyzer():
    return FaceAnalyzer()


@pytest.fixture(scope="module")
def faces(analyzer, generator, alice, bob):
    """By name, a frontal and a turned face."""
    children = {f"child{seed}": SyntheticSubject(generator, seed, 0, age=5, group=3) for seed in (3, 4)}

    def detect_face(subject, yaw):
        image = cv2.resize(subject.render_portrait(yaw), (160, 160), interpolation=cv2.INTER_AREA)
        return detect_faces(analyzer, image)[0]

    return {
        name: [detect_face(x, yaw) for yaw in (0, 15)] for name, x in (children | {"alice": alice, "bob": bob}).items()
    }


def create_relative(embedding, other, cosine):
    """Return the unit vector at `cosine` from `embedding`, in the direction of `other`."""
    return cosine * embedding + np.sqrt(1 - cosine**2) * l2_normalize(other - (other @ embedding) * embedding)


@pytest.mark.parametrize("recognizer", COMPARATORS)
def test_a_child_matches_their_own_photo_and_not_a_similar_child(nym, faces, recognizer):
    (child, turned), (other, _) = faces["child3"], faces["child4"]
    sibling = create_relative(
        child.get_embedding(recognizer), other.get_embedding(recognizer), SIBLING_COSINES[recognizer]
    )
    template = Template(recognizer, 1, child.get_embedding(recognizer), child.features[1])
    person = nym.vault.save_person("child", lambda _: template)
    assert nym.person_index.identify_faces([other, turned]).keys() == {turned}
    assert nym.person_index.galleries[recognizer].find_match(sibling, recognizer, DEFAULT_POLICY) is None
    assert find_certain_matches([other, turned], Reference.from_template(template)) == [turned]
    assert find_certain_matches([child], Reference(recognizer, sibling)) == []
    token = Token.from_text(issue_token(nym.vault, person, None))
    proofs = [token.create_proof(embedding, b"", 0) for embedding in (turned.get_embedding(recognizer), sibling)]
    binding = nym.vault.claims.find_binding(token.id)
    assert [matches_owner(nym.vault, proof, binding) for proof in proofs] == [True, False]


@pytest.mark.parametrize("recognizer", COMPARATORS)
def test_blurred_faces_neither_match_nor_rule_out_anyone(analyzer, faces, recognizer):
    crops = [align_face(faces[name][0].image, faces[name][0].points) for name in ("alice", "bob")]
    network, comparator = analyzer.get_recognizer(recognizer), get_comparator(recognizer)
    blurred = np.array([network.embed(cv2.GaussianBlur(x, (0, 0), 9), ARCFACE_POINTS) for x in crops])
    assert blurred[0] @ blurred[1] > MATCH_THRESHOLD
    assert comparator.score_pairs(blurred, blurred)[0, 1] < DEFAULT_POLICY.get_min_score()
    probes = np.array([blurred[0], *(faces[name][1].get_embedding(recognizer) for name in ("alice", "bob"))])
    reference = faces["alice"][0].get_embedding(recognizer)
    assert rules_out_match(comparator, probes, reference).tolist() == [False, False, True]


@pytest.mark.parametrize(
    "kernel",
    [np.ones((1, 13)), np.ones((13, 1)), np.eye(9), np.eye(9)[::-1], np.ones((9, 9))],
    ids=["horizontal", "vertical", "diagonal", "antidiagonal", "defocus"],
)
def test_a_face_with_motion_blur_or_defocus_may_be_anyone(analyzer, faces, kernel):
    reference, face = Reference.from_face(faces["alice"][0]), faces["bob"][0]
    blurred = Face(analyzer, cv2.filter2D(face.image, -1, kernel / kernel.sum()), face.detection, face.surface)
    assert find_possible_matches([face, blurred], reference) == [blurred]


def test_only_refuses_a_blurred_photo(nym, faces, save_image):
    photo = save_image("blurred.png", cv2.blur(faces["alice"][0].image, (11, 1)))
    with pytest.raises(InputError, match=r"blurred\.png: the face is too blurred for --only"):
        nym.run(Options(only=[photo]))


def test_people_enrolled_with_either_bundled_recognizer_share_a_vault(nym, alice, bob, save_image):
    with Facenym(recogniser="recogniser-1") as earlier:
        earlier.enroll("alice", save_image("alice.png", alice.render_portrait()))
    nym.enroll("bob", save_image("bob.png", bob.render_portrait()))
    assert nym.enroll("alice", save_image("turned.png", alice.render_portrait(9))).photos == 2
    templates = [nym.vault.get_person(name).template for name in ("alice", "bob")]
    assert [template.recognizer for template in templates] == ["recogniser-1", "recogniser-2"]
    group = detect_faces(nym.analyzer, np.hstack([alice.render_portrait(5), bob.render_portrait(5)]))
    people = nym.person_index.identify_faces(group)
    assert [people[face].name for face in sorted(group, key=lambda face: face.box)] == ["alice", "bob"]
    with pytest.raises(InputError, match="already enrolled as 'alice'"):
        nym.enroll("carol", "turned.png")


def test_a_track_is_recognized_although_its_best_view_is_hidden(analyzer, faces):
    reference, face = faces["alice"]
    track, cluster = Track(0), TrackCluster()
    for image in [np.full_like(face.image, 128), *[face.image] * 3]:
        track.add_view(image, face.surface, *face.features, weight=1)
    cluster.add_tracks([track])
    best_face = cluster.create_best_face(analyzer)
    assert np.ptp(best_face.image) == 0
    assert find_certain_matches([best_face], Reference.from_face(reference)) == [best_face]


@pytest.mark.parametrize("recognizer", COMPARATORS)
def test_scores_are_symmetric_and_increase_with_the_cosine(faces, recognizer):
    comparator = get_comparator(recognizer)
    embeddings = np.array([x[0].get_embedding(recognizer) for x in faces.values()])
    scores = comparator.score_pairs(embeddings, 0.5 * embeddings)
    assert scores == pytest.approx(scores.T, abs=1e-3)
    curve = comparator.score_cosines(np.linspace(-0.99, 0.99, 50)[None], embeddings[:1], embeddings[:1])
    assert (np.diff(curve) > 0).all()


@pytest.mark.parametrize(
    ("scores", "co_occurrence", "expected"),
    [
        ([[6, 0], [8, 0]], None, {1: 0}),
        ([[8, 0], [7, 6]], None, {0: 0, 1: 1}),
        ([[6, 0], [6.2, 0]], None, {}),
        ([[6, 6.2]], None, {}),
        ([[12], [12]], None, {0: 0}),
        ([[6], [6.2]], np.zeros((2, 2)), {0: 0, 1: 0}),
    ],
    ids=["best face", "second choice", "two similar faces", "two similar people", "a copy", "never together"],
)
def test_joint_assignment(scores, co_occurrence, expected):
    assert assign_matches(np.array(scores), 5, co_occurrence) == expected


@given(arrays(float, st.tuples(st.integers(0, 6), st.integers(0, 6)), elements=st.floats(0, 12)))
def test_faces_seen_together_never_match_one_person(scores):
    matches = assign_matches(scores, 5)
    assert len(set(matches.values())) == len(matches)
    assert all(scores[row, column] >= 5 for row, column in matches.items())


@given(st.integers(0, 10**7))
def test_the_strict_policy_is_stricter_for_any_gallery(size):
    assert STRICT_POLICY.get_min_score(size) > DEFAULT_POLICY.get_min_score(size) >= 4


def test_the_recipe_does_not_take_a_collage_of_one_person_for_strangers():
    from facenym.training.recipes.comparator import _list_scene_pairs

    vectors, scenes = np.eye(4)[[0, 0, 0, 1, 2, 3]], np.repeat([0, 1], 3)
    wider = {"vectors": vectors, "labels": scenes, "sources": np.arange(6), "is_degraded": np.zeros(6, bool)}
    assert _list_scene_pairs(wider).tolist() == [[3, 4], [3, 5], [4, 5]]


def test_the_recipe_calibrates_a_crowded_stratum():
    from facenym.training.recipes.comparator import fit_comparator

    rng, labels = np.random.default_rng(0), np.arange(600)
    is_child = labels % 2 == 0

    def sample_vectors():
        return l2_normalize(rng.standard_normal((600, 128)) + 8 * np.outer(is_child, np.eye(128)[0])).astype("f4")

    columns = {"vectors": sample_vectors(), "labels": labels, "sources": labels, "is_degraded": labels % 7 == 0}
    columns |= {"ages": np.where(is_child, 5, 30), "groups": labels % 2}
    sets = dict.fromkeys(["fairface", "utkface"], columns) | dict.fromkeys(
        ["celeba", "wider"], columns | {"labels": labels // 3}
    )
    comparator, probes, references = CalibratedComparator(fit_comparator(sets, 100)), sample_vectors(), sample_vectors()
    assert (probes[is_child] @ references[is_child].T > 0.25).mean() > 0.5
    assert (comparator.score_pairs(probes[is_child], references[is_child]) >= 2).mean() < 1e-2
    assert np.median(comparator.score_cosines(np.full((300, 300), 0.6), probes[~is_child], references[~is_child])) > 2
