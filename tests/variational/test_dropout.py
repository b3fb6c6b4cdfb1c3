from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from problems import digits
from scipy.integrate import quad
from scipy.stats import norm
from torch import nn

from pylla import metrics
from pylla.variational import GaussianDropout, SparseVariationalDropout
from pylla.variational.dropout import log_uniform_kl, sparse_kl


@pytest.mark.parametrize("log_alpha", [-6.0, -2.0, 0.0, 1.0, 3.0, 8.0])
def test_the_kl_is_close_to_its_integral(log_alpha):
    # KL = E log|1/√α + ε| + constant, and E log|ε| = −(γ + log 2) / 2.
    shift = np.exp(-log_alpha / 2)
    edges = [shift - 10, shift + 10] if shift > 10 else [shift - 10, 0, shift + 10]
    parts = pairwise(edges)
    integral = sum(quad(lambda t: np.log(abs(t)) * norm.pdf(t - shift), *at)[0] for at in parts)
    expected = integral + (np.euler_gamma + np.log(2)) / 2
    assert log_uniform_kl(torch.tensor(log_alpha))[0].item() == pytest.approx(expected, abs=0.01)


@given(st.integers(0, 999))
def test_the_sparse_kls_gradients_are_its_slopes(seed):
    torch.manual_seed(seed)
    point, direction = 2 * torch.randn(2, 2, 6, dtype=torch.float64)
    fixed = point.new_tensor([1, 1, 1, 1, 0, 0]), point.new_full((6,), 0.01)
    above, below = (sparse_kl(*point + h * direction, *fixed)[0] for h in (1e-6, -1e-6))
    found = (torch.stack(sparse_kl(*point, *fixed)[1:]) * direction).sum()
    torch.testing.assert_close(found, (above - below) / 2e-6, rtol=1e-6, atol=1e-7)


def sparse_regression(device="cpu"):
    torch.manual_seed(0)
    x = torch.randn(200, 20, dtype=torch.float64).to(device)
    y = x[:, :3] @ x.new_tensor([[1.0], [-2.0], [0.5]]) + 0.1 * torch.randn(200, 1).to(x)
    model = nn.Linear(20, 1, bias=False).to(x)
    model.weight.data = torch.linalg.lstsq(x, y).solution.T.contiguous()
    return model, x, y


def test_a_fixed_rate_gives_ridge_regression(device):
    # E (y − xᵀw)² = (y − xᵀθ)² + α Σ x² θ² (Wager et al., 2013).
    model, x, y = sparse_regression(device)
    posterior = GaussianDropout(model, "regression", 1.0, rate=0.2)
    posterior.fit((x, y), iterations=500, lr=0.2, batch_size=200)
    gram = x.T @ x
    expected = torch.linalg.solve(gram + 0.25 * gram.diagonal().diag(), x.T @ y[:, 0])
    torch.testing.assert_close(posterior.mean, expected, rtol=0, atol=0.02)
    torch.testing.assert_close(posterior.posterior_scale, 0.5 * posterior.mean.abs())
    assert posterior.rates == {"weight": pytest.approx(0.2)}


def test_an_adaptive_rate_finds_the_elbos_optimum():
    # For a small α the loss is α Σ x² θ² / 2σ² − (P / 2) log α.
    model, x, y = sparse_regression()
    posterior = GaussianDropout(model, "regression", 0.1, rate=0.01, adaptive=True)
    posterior.fit((x, y), iterations=500, lr=0.05, batch_size=200)
    expected = 20 * 0.01 / (x.square() @ posterior.mean.square()).sum()
    assert posterior.rates["weight"] == pytest.approx(expected.item(), rel=0.2)


def test_the_default_rate_improves_an_overconfident_classifier():
    model, training, _, (x, y) = digits()
    posterior = GaussianDropout(model, "classification")
    posterior.fit(training)
    assert metrics.nll(posterior(x), y) < metrics.nll(model(x).detach().softmax(1), y)
    assert list(posterior.rates) == ["0.weight", "2.weight", "4.weight"]


def test_pruning_finds_the_inputs_that_matter(device):
    model, x, y = sparse_regression(device)
    posterior = SparseVariationalDropout(model, "regression", 0.1, threshold=0)
    posterior.fit((x, y), iterations=600, batch_size=200)
    mask, pruned = posterior.masks["weight"][0], posterior.mean_model()
    assert mask[:3].all()
    assert mask[3:].sum() <= 4
    assert posterior.sparsity == pytest.approx(1 - mask.sum().item() / 20)
    assert (pruned.weight[0] != 0).equal(mask)
    assert not posterior.sample(3)[:, ~mask].any()
    assert F.mse_loss(pruned(x), y) < 0.012


def test_most_of_a_classifier_is_pruned():
    model, training, _, (x, y) = digits()
    posterior = SparseVariationalDropout(model, "classification")
    posterior.fit(training, iterations=600, lr=0.03)
    assert posterior.sparsity > 0.7
    assert (posterior.mean_model()(x).argmax(1) == y).float().mean() > 0.9


def test_sparse_dropout_reaches_weights_far_from_its_start():
    torch.manual_seed(0)
    x = torch.randn(100, 2)
    posterior = SparseVariationalDropout(torch.nn.Linear(2, 1), "regression", 1.0)
    posterior.fit((x, 20 * x[:, :1] - 30 + torch.randn(100, 1)), iterations=450)
    torch.testing.assert_close(posterior.mean, torch.tensor([20.0, 0, -30]), atol=0.5, rtol=0)
