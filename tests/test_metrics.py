from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import sqrtm
from scipy.stats import mannwhitneyu, norm

from facenym.evaluation import metrics
from facenym.evaluation.dataset import Dataset
from facenym.evaluation.metrics.measurements import Measurements
from facenym.evaluation.metrics.scores import Scorer
from facenym.geometry import l2_normalize

seeds = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize("separation", [0, 1, 4])
def test_eer_and_roc_of_two_gaussians_match_the_closed_form(separation):
    genuine, impostor = np.random.default_rng(0).normal([[separation / 20], [0]], 1 / 20, (2, 40_000))
    assert metrics.compute_eer(genuine, impostor) == pytest.approx(norm.cdf(-separation / 2), abs=0.005)
    far, tar = np.array(metrics.compute_roc(genuine, impostor))[15:-1].T
    assert tar == pytest.approx(norm.sf(norm.isf(far) - separation), abs=0.02)


def test_eer_is_zero_for_separable_scores_and_half_for_equal_scores():
    assert metrics.compute_eer(np.array([0.8, 0.9]), np.array([0.1, 0.2, 0.7])) == 0
    assert metrics.compute_eer(np.ones(5), np.ones(9)) == 0.5


@given(seeds)
def test_auc_equals_the_mann_whitney_statistic_with_ties(seed):
    genuine, impostor = np.split(np.random.default_rng(seed).integers(8, size=50), [20])
    assert metrics.compute_auc(genuine, impostor) == pytest.approx(mannwhitneyu(genuine, impostor)[0] / 600)


@given(seeds)
def test_frechet_distance_matches_the_matrix_square_root_formula(seed):
    rng = np.random.default_rng(seed)
    first, second = (rng.normal(k, 1, (40 + k, 6)) @ rng.normal(size=(6, 6)) for k in (0, 1))
    a, b = np.cov(first.T), np.cov(second.T)
    expected = ((first.mean(0) - second.mean(0)) ** 2).sum() + np.trace(a + b - 2 * sqrtm(a @ b).real)
    assert metrics.compute_frechet_distance(first, second) == pytest.approx(expected, rel=1e-5)


def test_odv_ignores_the_source():
    source, x, y = np.eye(3)[:, None]
    assert metrics.compute_orthogonal_angles(
        l2_normalize(x + 5 * source), l2_normalize(y + 5 * source), source
    ) == pytest.approx(90)


def test_scores_distinguish_perfect_leaking_and_inverting_anonymizers():
    rng, people = np.random.default_rng(0), np.arange(400) // 2

    def sample_embeddings():
        return l2_normalize(rng.normal(size=(200, 64))[people] + 0.3 * rng.normal(size=(400, 64)))

    def make_measurements(embeddings):
        ones = np.ones((400, 9))
        return Measurements({"recognizer": embeddings}, {}, ones[:, 0], ones, ones[:, :3], ones, ones, ones[:, 0])

    real = sample_embeddings()
    dataset = Dataset(Path(), [Path(str(person)) for person in people], people, None, np.arange(400))
    scorer = Scorer(make_measurements(real), dataset, {"half": np.where(people < 100, "first", "second")})
    perfect, leaking, inverting = (
        scorer(list(map(make_measurements, outputs)))["judges"]["recognizer"]
        for outputs in ([sample_embeddings(), sample_embeddings()], [real, real], [-real])
    )
    assert (perfect["eer"], leaking["iar"], leaking["div"], inverting["iar"]) == (0, 0, 0, 1)
    assert min(perfect["iar"], perfect["div"]) > 0.99
    assert perfect["excess_sim"] == pytest.approx(0, abs=0.03)
    assert perfect["false_match"] == pytest.approx(metrics.FALSE_ACCEPT_RATE, abs=0.001)
    assert [x["link_auc"] for x in (perfect, leaking, inverting)] == pytest.approx([0.5, 1, 0], abs=0.06)
    assert [(x["retrieval"], x["negated_retrieval"]) for x in (leaking, inverting)] == [(1, 0), (0, 1)]
    assert perfect["retrieval"] < 0.01
    assert leaking["temporal_mean"] == pytest.approx(1 - np.vecdot(real[::2], real[1::2]).mean())

    half_leaking = scorer([make_measurements(np.where(people[:, None] < 100, real, -real))])["groups"]["half"]
    assert [(x["photos"], x["judges"]["recognizer"]["iar"]) for x in half_leaking.values()] == [(200, 0), (200, 1)]
