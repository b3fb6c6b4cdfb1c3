"""From a model to predictions, on Bayesian linear regression, where the posterior is known."""

import warnings
from types import SimpleNamespace

import oracle
import pytest
import torch
import torch.nn.functional as F
from problems import fitted, problem
from torch import nn
from zoo import Net

from pylla import samplers
from pylla.samplers.base import State
from pylla.samplers.mcmc.integrator import leapfrog
from pylla.samplers.network import LaplaceMetric, LogPosterior


@pytest.mark.parametrize("sampler", ["nuts", "hmc", "sghmc"])
def test_draws_predict_as_the_exact_posterior(sampler, device):
    torch.manual_seed(0)
    x = (torch.randn(40, 3) + 3 * torch.randn(40, 1)).double().to(device)
    y, X = x.sum(1, keepdim=True) + 0.5 * torch.randn(40, 1).to(x), F.pad(x, (0, 1), value=1)
    covariance = (4 * X.T @ X + 2 * torch.eye(4).to(x)).inverse()
    mean, model = 4 * covariance @ X.T @ y[:, 0], nn.Sequential(nn.Linear(3, 1)).to(x)
    nn.utils.vector_to_parameters(mean + 0.1, model.parameters())
    la = fitted(model, "regression", x, y, sigma_noise=0.5, prior_precision=2.0)
    target, metric = LogPosterior.from_laplace(la, (x, y)), LaplaceMetric(la)
    arguments, options = [target, metric.start(128)], {"inverse_mass_matrix": metric}
    if sampler == "sghmc":
        arguments += [target.batches(20), 300, 300]
        options |= {"step_size": 0.1, "friction": 2.0}
    else:
        arguments += [25, 25]
        options |= {"num_steps": 3} if sampler == "hmc" else {}
    draws = getattr(samplers, sampler)(*arguments, **options).draws
    x_test = F.pad(torch.eye(3).to(x), (0, 0, 0, 1))
    design = F.pad(x_test, (0, 1), value=1)
    found, spread = target.posterior(draws).predictive_moments(x_test, joint=True)
    whiten = torch.linalg.cholesky(design @ covariance @ design.T).inverse()
    assert (whiten @ (found - design @ mean)).abs().max() < 0.15
    oracle.assert_close(whiten @ spread @ whiten.T, torch.eye(4).to(x), 0.2)


def test_an_epochs_remainder_does_not_heat_the_chains():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(1, 1)), torch.randn(65, 1)
    target = LogPosterior(model, "regression", (x, x + torch.randn(65, 1)))
    result = samplers.sgld(target, target.start(16), target.batches(64), 100, 400, step_size=2e-3)
    X = F.pad(x, (0, 1), value=1)
    expected = (X.T @ X + torch.eye(2)).inverse().diagonal()
    torch.testing.assert_close(result.draws.var((0, 1)), expected, rtol=0.2, atol=0)
    assert len(next(target.batches(100)).y) == 65


def test_entries_are_compared_between_chains_only_if_the_network_is_linearised():
    model, x, y, _ = problem("regression")

    def run(linearised):  # the weights of an unused layer hardly move from far apart
        net = Net(lambda m, x: m.body(x), body=model, spare=(1,)).double()
        target = LogPosterior(net, "regression", (x, y), 1e3, prior, linearised=linearised)
        start = torch.randn_like(target.start(2))
        start[:, 0] = torch.tensor([-100, 100])
        samplers.hmc(target, start, 0, 100, num_steps=2, step_size=0.4)

    prior = torch.tensor([1e-8] + [1.0] * len(list(model.parameters())))
    with pytest.warns(samplers.SamplingWarning, match="entry 0"):
        run(linearised=True)
    with warnings.catch_warnings(action="error", category=samplers.SamplingWarning):
        run(linearised=False)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_formed_covariance_gives_the_trajectory_of_its_root(steps):
    model, x, y, _ = problem("regression")
    la = fitted(model, "regression", x, y, sigma_noise=0.01)
    target, metric = LogPosterior.from_laplace(la, (x, y)), LaplaceMetric(la)
    state = State(position := target.start(2), *target.value_and_grad(position))
    assert metric.formed_covariance(position) is not None
    assert metric.formed_covariance(position.float()) is None
    root = SimpleNamespace(velocity=metric.velocity, force=metric.force)
    rest = state, torch.randn_like(position), position.new_tensor([[1e-4], [3e-4]]), steps
    (end, momentum), (expected, its) = (leapfrog(target, m, *rest) for m in (metric, root))
    oracle.assert_close(end.position, expected.position, 1e-8)
    oracle.assert_close(momentum, its, 1e-8)
