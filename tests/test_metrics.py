from math import inf, log, nan

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

import pylla
from pylla import metrics

GAUSSIAN = [metrics.gaussian_nll, metrics.crps, metrics.coverage]
LABELLED = [metrics.nll, metrics.brier, metrics.ece]
seeds = st.integers(0, 2**16)


def classification(seed, N=37, C=4):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(C), N), rng.integers(C, size=N)


def regression(seed, N=7, C=3):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(N, C, C))
    return rng.normal(size=(N, C)), root @ root.mT, 2 * rng.normal(size=(N, C))


@given(seeds, st.integers(2, 6))
def test_class_scores_match_scikit_learn_and_scipy(seed, C):
    p, y = classification(seed, C=C)
    assert metrics.nll(p, y) == pytest.approx(log_loss(y, p, labels=range(C)), rel=1e-12)
    expected = brier_score_loss(y, p, labels=range(C), scale_by_half=False)
    assert metrics.brier(p, y) == pytest.approx(expected, rel=1e-12)
    assert metrics.entropy(p).numpy() == pytest.approx(stats.entropy(p, axis=1), rel=1e-12)


@given(seeds, st.integers(1, 20))
def test_reliability_matches_scikit_learn(seed, bins):
    p, y = classification(seed)
    accuracy, confidence = calibration_curve(p.argmax(1) == y, p.max(1), n_bins=bins)
    counts = np.histogram(p.max(1), bins, (0, 1))[0]
    expected = np.stack([confidence, accuracy, counts[counts > 0] / len(y)])
    assert torch.stack(metrics.reliability(p, y, bins)).numpy() == pytest.approx(
        expected, rel=1e-12
    )


def test_ece_weighs_bins_that_are_closed_below_and_include_one():
    p, y = [[0.5, 0.5], [0.75, 0.25], [1.0, 0.0]], [0, 0, 1]
    assert metrics.ece(p, y, bins=4) == pytest.approx(1 / 3 * 0.5 + 2 / 3 * (0.875 - 0.5))


def test_certainty_is_not_clipped():
    assert metrics.nll([[1.0, 0.0]], [0]) == metrics.bernoulli_nll([1.0, 0.0], [1.0, 0.0]) == 0
    assert metrics.nll([[1.0, 0.0]], [1]) == metrics.bernoulli_nll([1.0], [0.0]) == inf
    assert metrics.bernoulli_nll([1e-200], [1.0]) == pytest.approx(200 * log(10))
    assert metrics.entropy([[1.0, 0.0]]).tolist() == [0]


def test_bernoulli_nll_sums_over_outputs():
    rng = np.random.default_rng(0)
    p, y = rng.random((20, 3)), rng.integers(2, size=(20, 3)).astype(float)
    by_output = [log_loss(y[:, c], p[:, c]) for c in range(3)]
    assert metrics.bernoulli_nll(p, y) == pytest.approx(sum(by_output))
    assert metrics.bernoulli_nll(p[:, :1], y[:, 0]) == pytest.approx(by_output[0])
    assert metrics.bernoulli_nll([0.2], [0.25]) == pytest.approx(-0.25 * log(0.2) - 0.75 * log(0.8))


@given(*[st.lists(st.integers(0, 4), min_size=1, max_size=30)] * 2)
def test_ood_auc_with_ties_matches_scikit_learn(inside, outside):
    expected = roc_auc_score([0] * len(inside) + [1] * len(outside), inside + outside)
    assert metrics.ood_auc(inside, outside) == pytest.approx(expected, abs=1e-14)


@given(seeds, st.integers(1, 3))
def test_gaussian_nll_matches_scipy(seed, C):
    mean, covariance, y = regression(seed, N=3, C=C)
    rows = zip(y, mean, covariance + 0.09 * np.eye(C), strict=True)
    full = -np.mean([stats.multivariate_normal.logpdf(*row) for row in rows])
    assert metrics.gaussian_nll(mean, covariance, y, sigma_noise=0.3) == pytest.approx(
        full, rel=1e-10
    )
    variance = covariance.diagonal(0, 1, 2)
    diagonal = -stats.norm.logpdf(y, mean, np.sqrt(variance + 0.09)).sum(1).mean()
    assert metrics.gaussian_nll(mean, variance, y, sigma_noise=0.3) == pytest.approx(
        diagonal, rel=1e-10
    )


def test_crps_matches_quadrature():
    def score(mean, std, y):
        below = integrate.quad(lambda t: stats.norm.cdf(t, mean, std) ** 2, -inf, y)[0]
        return below + integrate.quad(lambda t: stats.norm.sf(t, mean, std) ** 2, y, inf)[0]

    mean, covariance, y = regression(0, N=2, C=2)
    expected = np.vectorize(score)(mean, np.sqrt(covariance.diagonal(0, 1, 2) + 0.25), y).mean()
    assert metrics.crps(mean, covariance, y, sigma_noise=0.5) == pytest.approx(expected)


def test_without_variance_crps_is_the_absolute_error_and_there_is_no_density():
    arguments = [1.0, 1.0, 1.0], [0.0, 0.0, 0.0], [1.0, 3.0, -3.0]
    assert metrics.crps(*arguments, sigma_noise=0) == pytest.approx(2)
    with pytest.raises(ValueError, match="no density"):
        metrics.gaussian_nll(*arguments, sigma_noise=0)


@pytest.mark.parametrize("level", [0.1, 0.5, 0.95])
def test_exact_quantiles_are_covered_at_the_level(level):
    y = stats.norm.ppf((np.arange(200) + 0.5) / 200, 1, 5)
    found = metrics.coverage(np.ones(200), np.full(200, 9), y, sigma_noise=4, level=level)
    assert found == pytest.approx(level)


@pytest.mark.parametrize("score", GAUSSIAN)
def test_a_posterior_s_prediction_goes_in_as_it_is(score):
    torch.manual_seed(0)
    x, y = torch.randn(9, 2), torch.randn(9, 1)
    posterior = pylla.FunctionalLaplace(torch.nn.Linear(2, 1), "regression", sigma_noise=0.5)
    posterior.fit((x, y))
    mean, covariance = posterior(x)
    expected = score(mean[:, 0], covariance[:, 0, 0] + 0.25, y[:, 0], sigma_noise=0)
    for prediction in (mean, covariance), posterior(x, diagonal_output=True):
        for targets in y, y[:, 0]:
            found = score(*prediction, targets, sigma_noise=posterior.sigma_noise)
            assert found == pytest.approx(expected, rel=1e-5)
    with pytest.raises(TypeError, match="sigma_noise"):
        score(mean, covariance, y)
    with pytest.raises(ValueError, match="joint=True"):
        score(*posterior(x, joint=True), y, sigma_noise=0.5)


@pytest.mark.parametrize("score", GAUSSIAN)
@pytest.mark.parametrize(("C", "shape"), [(3, (3,)), (7, (7,)), (3, (7, 3)), (1, (7,))])
def test_noise_may_differ_between_outputs_and_rows(score, C, shape):
    (mean, covariance, y), noise = regression(0, C=C), np.random.default_rng(1).random(shape)
    scatter = np.broadcast_to(noise.reshape(-1, C) ** 2, (7, C))
    for spread, added in (
        (covariance, scatter[:, None] * np.eye(C)),
        (covariance.diagonal(0, 1, 2), scatter),
    ):
        expected = score(mean, spread + added, y, sigma_noise=0)
        assert score(mean, spread, y, sigma_noise=noise) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_any_tensor_is_scored_in_float64(dtype, device):
    p, y = map(torch.tensor, classification(0))
    p = p.to(device, dtype).requires_grad_()
    found = metrics.nll(p, y.to(torch.uint8))
    assert type(found) is float
    assert found == pytest.approx(-np.log(p.tolist())[range(len(y)), y].mean(), rel=1e-13)


@pytest.mark.parametrize("score", LABELLED)
@pytest.mark.parametrize(
    ("p", "y", "message"),
    [
        ([[2.0, -1.0]], [0], "logits"),
        ([[0.2, 0.3]], [0], "row 0 sums to 0.5"),
        ([[0.5, 0.5]], [2], "label 2"),
        ([[0.5, 0.5]], [-100], "label -100"),
        ([[0.5, 0.5]], [0.0], "integer"),
        ([[0.5, 0.5]] * 2, [[0], [1]], r"\[2, 1\]"),
        ([[0.5, 0.5]] * 2, [0], r"\[1\]"),
        ([[0.5, 0.5]] * 2, [[0.0, 1.0]] * 2, "argmax"),
        ([[1.0]], [0], "binary"),
        ([[nan, 0.5]], [0], "NaN"),
        ([[0.5j, 0.5]], [0], "real"),
        (np.empty((0, 2)), [], "empty"),
    ],
)
def test_bad_classification_input(score, p, y, message):
    with pytest.raises(ValueError, match=message):
        score(p, y)


@pytest.mark.parametrize("score", GAUSSIAN)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variance": [[1, 1], [1, -0.1]]}, "negative, got -0.1"),
        ({"variance": [1, 1]}, "variance must have shape"),
        ({"variance": [[[1, 0], [0.5, 1]]] * 2}, "symmetric"),
        ({"targets": [0, 0]}, r"shape \[2, 2\], got \[2\]"),
        ({"targets": [[0, nan]] * 2}, "NaN or infinity in targets"),
        ({"mean": []}, "mean must not be empty"),
        ({"sigma_noise": -1}, "sigma_noise"),
        ({"sigma_noise": [1, 1, 1]}, r"sigma_noise.*got \[3\]"),
    ],
)
def test_bad_regression_input(score, change, message):
    good = dict.fromkeys(["mean", "variance", "targets"], np.ones((2, 2))) | {"sigma_noise": 1}
    with pytest.raises(ValueError, match=message):
        score(**good | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.bernoulli_nll([1.5], [1.0]), "logits"),
        (lambda: metrics.bernoulli_nll([0.5], [-1.0]), "targets must lie in"),
        (lambda: metrics.bernoulli_nll([[0.5, 0.5]] * 2, [0, 1]), "targets must have shape"),
        (lambda: metrics.ece([[0.5, 0.5]], [0], bins=0), "bins"),
        (lambda: metrics.coverage([0], [1], [0], sigma_noise=0, level=95), "level"),
        (lambda: metrics.ood_auc([[0.5, 0.5]], [1.0]), "one number a row"),
        (lambda: metrics.ood_auc([1.0], [nan]), "NaN or infinity in out_scores"),
    ],
)
def test_other_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
