"""Posteriors made of draws, the Laplace metric, and sample-then-optimise."""

import copy

import oracle
import pytest
import torch
from problems import LIKELIHOODS, fitted, problem
from torch.nn.utils import vector_to_parameters
from zoo import CASES

import pylla
from pylla.samplers.network import LaplaceMetric, LogPosterior, metric, sample_then_optimise

STRUCTURES = ["diag", "kron", "ekfac", "full", "lowrank"]


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("linearised", [False, True])
@pytest.mark.parametrize("budget", [2000, 1 << 20])
def test_predictions_are_the_draws_statistics(likelihood, linearised, budget, device, tmp_path):
    model, x, y, x_test = problem(likelihood, device=device)
    target = LogPosterior(model, likelihood, (x, y), linearised=linearised, memory_budget=budget)
    draws = target.start(6) + torch.randn_like(target.start(6))
    target.posterior(draws.view(2, 3, -1)).save(tmp_path / "draws")
    posterior, other, outputs = pylla.load(tmp_path / "draws", model), copy.deepcopy(model), []
    f, J = oracle.jacobian(model, x_test)
    for vector in draws:
        vector_to_parameters(vector, other.parameters())
        outputs.append(f + J @ (vector - target.start(1)[0]) if linearised else other(x_test))
    outputs = torch.stack(outputs)
    oracle.assert_close(posterior.functional_samples(x_test), outputs)
    mean, joint = posterior.predictive_moments(x_test, joint=True)
    oracle.assert_close(mean, outputs.mean(0).flatten())
    oracle.assert_close(joint, outputs.flatten(1).T.cov())
    if likelihood == "regression":
        oracle.assert_close(posterior(x_test)[1], oracle.marginals(joint.view(5, 3, 5, 3)))
    else:
        oracle.assert_close(posterior(x_test), outputs.softmax(2).mean(0))
        probit = (outputs.mean(0) / (1 + torch.pi / 8 * outputs.var(0)).sqrt()).softmax(1)
        oracle.assert_close(posterior(x_test, link_approx="probit"), probit)
    some = posterior.sample(4)
    assert torch.cdist(some, draws).argmin(1).unique().numel() == 4


def test_bad_draws_and_a_changed_model_are_refused():
    model, x, y, x_test = problem("regression")
    target = LogPosterior(model, "regression", (x, y))
    with pytest.raises(ValueError, match=r"\[chains, draws, 67\]"):
        target.posterior(torch.zeros(2, 3, 5))
    with pytest.raises(ValueError, match="NaN"):
        target.posterior(target.start(2) / 0)
    with pytest.raises(ValueError, match="only 2 draws"):
        target.posterior(target.start(2))(x_test, n_samples=3)
    with pytest.raises(ValueError, match="pred_type"):
        target.posterior(target.start(2))(x_test, "glm")
    model[0].bias.data += 1
    with pytest.raises(RuntimeError, match="has changed"):
        target.posterior(target.start(2))


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("formed", [0, 1024])
def test_the_metric_is_a_root_of_laplaces_covariance(structure, formed, monkeypatch, device):
    monkeypatch.setattr(metric, "_FORMED", formed)
    model, x, y, _ = problem("regression", device=device)
    la = fitted(model, "regression", x, y, structure, sigma_noise=0.5, prior_precision=2.0)
    found, identity = LaplaceMetric(la, damping=3.0), torch.eye(67).to(x)
    la.prior_precision = 5.0
    with torch.inference_mode():
        root = found.velocity(identity).T
        oracle.assert_close(found.force(identity), root)
    expected = la.functional_covariance(identity[None])
    oracle.assert_close(root @ root.T, expected, 1e-7)
    starts = found.start(4000, spread=0.5)
    oracle.assert_close(starts.mean(0), la.mean, 0.05)
    oracle.assert_close(starts.T.cov(), expected / 4, 0.1)


@pytest.mark.parametrize("predicts_first", [False, True])
def test_damping_reaches_the_metric_and_not_the_posterior(predicts_first):
    model, x, y, x_test = problem("regression")
    la, identity = fitted(model, "regression", x, y, "full"), torch.eye(67).to(x)
    if predicts_first:
        la(x_test)
    root = LaplaceMetric(la, damping=3.0).velocity(identity).T
    expected = (oracle.ggn(model, "regression", x) + 4 * identity).inverse()
    oracle.assert_close(root @ root.T, expected)
    expected = oracle.marginals(oracle.lla_covariance(model, "regression", x, x_test))
    oracle.assert_close(la(x_test)[1], expected)


def test_the_metric_needs_a_fitted_posterior_over_the_same_weights():
    model, x, y, _ = problem("regression")
    with pytest.raises(RuntimeError, match="call fit"):
        LaplaceMetric(pylla.Laplace(model, "regression"))
    with pytest.raises(TypeError, match="weight space"):
        LaplaceMetric(pylla.FunctionalLaplace(model, "regression", 5))
    with pytest.raises(ValueError, match="same subset_of_weights"):
        LaplaceMetric(fitted(model, "regression", x, y, "kron", "last_layer")).force(x)


@pytest.mark.parametrize(
    ("likelihood", "structure", "options"),
    [
        ("regression", "kron", {"sigma_noise": 0.1, "prior_precision": torch.arange(1, 5)}),
        ("classification", "diag", {"temperature": 0.05, "fisher": "mc"}),
        ("classification", "lowrank", {"prior_precision": 0.1}),
    ],
)
def test_sample_then_optimise_agrees_with_full_laplace(likelihood, structure, options, device):
    model, x, y, x_test = problem(likelihood, device=device)
    x_test = torch.cat([x_test, x[:3]])
    la = fitted(model, likelihood, x, y, structure, **options)
    full = fitted(model, likelihood, x, y, **options | {"fisher": "ggn"})
    mean, found = sample_then_optimise(la, (x, y), 3000, rank=10).predictive_moments(
        x_test, joint=True, n_samples=3000
    )
    expected = full.predictive_moments(x_test, joint=True)
    oracle.assert_close(mean, expected[0])
    # In whitened outputs, each entry's standard error is at most √(2 / 3000).
    whiten = torch.linalg.cholesky(expected[1]).inverse()
    oracle.assert_close(whiten @ found @ whiten.T, torch.eye(24).to(x), 0.1)


def test_the_tolerance_bounds_each_draws_error():
    model, x = CASES["conv2d"].build(20)
    y = torch.randn(20, 3, dtype=torch.float64)
    la = fitted(model, "regression", x, y, "kron", sigma_noise=0.1, memory_budget=200_000)
    exact = sample_then_optimise(la, (x, y), 4, tolerance=1e-4).draws
    errors = sample_then_optimise(la, (x, y), 4, tolerance=0.3).draws - exact
    precision = oracle.ggn(model, "regression", x, 0.1) + torch.eye(exact.shape[1])
    assert 0 < (errors @ precision * errors).sum(1).max().sqrt() <= 0.3


def test_a_preconditioner_of_full_rank_takes_one_pass_and_too_few_passes_are_an_error(tmp_path):
    model, x, y, x_test = problem("regression", dtype=torch.float32)
    la = fitted(
        model, "regression", x, y, "diag", sigma_noise=0.1, prior_precision=torch.arange(1, 5)
    )
    sample_then_optimise(la, (x, y), rank=40, max_iterations=1).save(tmp_path / "draws")
    assert pylla.load(tmp_path / "draws", model)(x_test)[0].equal(model(x_test))
    with pytest.raises(RuntimeError, match="after 2 passes"):
        sample_then_optimise(la, (x, y), rank=3, max_iterations=2)
