"""Outputs with an axis of classes and axes of positions: tokens, pixels."""

import exact
import oracle
import pytest
import torch
from torch import nn
from zoo import Net, mlp

import pylla
from pylla import Laplace


def tokens():
    """[N, 3, C], each position seeing the others."""
    model = Net(
        lambda m, x: m.head(m.body(x).cumsum(1).tanh()), body=mlp(2, 3), head=nn.Linear(3, 4)
    )
    return model.double(), torch.randn(5, 3, 2).double(), -1, (3,)


def pixels():
    """[N, C, 2, 3]."""
    model = nn.Sequential(nn.Conv2d(1, 3, (2, 1)), nn.Tanh(), nn.Conv2d(3, 4, 1))
    return model.double(), torch.randn(5, 1, 3, 3).double(), 1, (2, 3)


@pytest.fixture(params=[tokens, pixels])
def task(request):
    torch.manual_seed(0)
    model, x, axis, positions = request.param()
    y = torch.randint(4, (5, *positions))
    y[0], y[1:3, 0] = -100, -100
    return model, exact.plain(model, lambda m, x: m(x).movedim(axis, -1)), x, y, axis


@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize(
    ("structure", "subset"),
    [(name, "all") for name in exact.STRUCTURES]
    + [(name, "last_layer") for name in exact.STRUCTURES[:6]],
)
def test_each_position_is_an_observation(task, structure, subset, budget):
    model, reference, x, y, axis = task
    options = {"class_axis": axis, "memory_budget": budget}
    posterior = exact.fit(structure, model, "classification", (x, y), subset, **options)
    f, J = exact.rows(reference, x, 4, slice(-posterior.n_params, None))
    counted = y.flatten() >= 0
    H = exact.ggn("classification", f[counted], J[counted])
    covariance = exact.covariance_of_weights(structure, posterior, H, reference)
    exact.assert_predicts(posterior, x[:2], J[: 2 * y[0].numel()], covariance)
    if structure != "valla":
        expected = nn.functional.cross_entropy(f, y.flatten(), reduction="sum")
        oracle.assert_close(posterior.loss, expected)


def test_results_keep_the_models_layout(task, tmp_path):
    model, _, x, y, axis = task
    exact.fit("kron", model, "classification", (x, y), class_axis=axis).save(tmp_path / "saved")
    la, f = pylla.load(tmp_path / "saved", model), model(x).detach()
    mean, covariance = la.predictive_moments(x)
    assert covariance.shape == (*y.shape, 4, 4)
    torch.testing.assert_close(mean, f)
    variance = covariance.diagonal(0, -2, -1).movedim(-1, axis)
    torch.testing.assert_close(la(x), (f / (1 + torch.pi / 8 * variance).sqrt()).softmax(axis))
    la.prior_precision = 1e16
    for options in ({}, {"pred_type": "nn"}, {"joint": True}, {"diagonal_output": True}):
        for count in (1, 30):  # by forward mode, and from covariances
            draws = la.predictive_samples(x, n_samples=count, **options)
            oracle.assert_close(draws, f.softmax(axis).expand(count, *f.shape), 1e-6)
    for kind in ("glm", "nn"):
        oracle.assert_close(la(x, kind, link_approx="mc", n_samples=2), f.softmax(axis), 1e-6)


def test_regression_targets_have_the_outputs_shape(task):
    model, reference, x, _, axis = task
    y = torch.randn_like(model(x))
    la = exact.fit("full", model, "regression", (x, y), class_axis=axis)
    oracle.assert_close(la.H, exact.ggn("regression", *exact.rows(reference, x, 4)))
    expected = oracle.log_likelihood("regression", model(x).detach(), y)
    oracle.assert_close(la.log_likelihood, expected)
    assert la(x, diagonal_output=True)[1].shape == y.shape


def test_the_empirical_fisher_sums_an_examples_gradient_over_its_positions(task):
    model, reference, x, y, axis = task
    la = exact.fit("full", model, "classification", (x, y), class_axis=axis, fisher="empirical")
    f, J = exact.rows(reference, x, 4)
    slopes = (f.softmax(1) - torch.eye(4)[y.flatten().clamp(min=0)]) * (y.view(-1, 1) >= 0)
    gradients = (slopes[..., None] * J).view(5, -1, J.shape[2]).sum(1)
    oracle.assert_close(la.H, gradients.T @ gradients)


def test_the_monte_carlo_fisher_is_unbiased(task):
    model, _, x, y, axis = task
    found, expected = (
        exact.fit("full", model, "classification", (x, y), class_axis=axis, **options).H
        for options in ({"fisher": "mc", "fisher_samples": 400}, {})
    )
    oracle.assert_close(found, expected, 0.1)


@pytest.mark.parametrize("pred_type", ["glm", "nn"])
def test_a_grid_scores_the_positions_that_count(task, pred_type):
    model, _, x, y, axis = task
    la = exact.fit("diag", model, "classification", (x, y), class_axis=axis)
    seen = []

    def loss(probabilities, labels):
        seen.append(labels)
        return -probabilities[range(len(labels)), labels].log().mean()

    options = {"link_approx": "mc", "n_samples": 3, "grid_size": 2, "loss": loss}
    la.optimize_prior_precision(pred_type, "gridsearch", val_loader=(x, y), **options)
    assert seen[0].equal(y[y >= 0])
    (score,) = la.optimize_hyperparameters((x, y), [2.0])
    assert score == pytest.approx(nn.functional.nll_loss(la(x).movedim(axis, 1).log(), y).item())


def test_the_axis_must_be_stated_and_fit(task):
    model, _, x, y, axis = task
    with pytest.raises(ValueError, match="with class_axis"):
        Laplace(model, "classification").fit((x, y))
    with pytest.raises(ValueError, match="class_axis is 4"):
        Laplace(model, "classification", class_axis=4).fit((x, y))
    with pytest.raises(ValueError, match="other than the first"):
        Laplace(model, "classification", class_axis=0)
    with pytest.raises(ValueError, match="have positions"):
        Laplace(model, "classification", class_axis=axis).fit((x, y[:, 1:]))
