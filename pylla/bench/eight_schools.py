"""The non-centred eight-schools posterior (Rubin, 1981), and its exact moments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

EFFECTS = [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]
STANDARD_ERRORS = [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]
DIMENSION = 10
# μ ~ N(0, 5²) and τ ~ Cauchy⁺(0, 5).
_SQUARED_SCALE = 25


def build_log_prob(xp: Any, y: Any, sigma: Any) -> Callable[[Any], Any]:
    """The log-density of (z₁, ..., z₈, μ, log τ), with or without a leading axis of chains.

    Args:
        xp: `torch` or `jax.numpy`, in which `y` [8] and `sigma` [8] are arrays.
    """

    def log_prob(x: Any) -> Any:
        z, mu, log_tau = x[..., :8], x[..., 8], x[..., 9]
        tau = xp.exp(log_tau)
        residual = (y - mu[..., None] - tau[..., None] * z) / sigma
        prior = log_tau - xp.log1p(tau**2 / _SQUARED_SCALE) - mu**2 / (2 * _SQUARED_SCALE)
        return prior - (z**2 + residual**2).sum(-1) / 2

    return log_prob


def constrain_draws(x: Tensor) -> Tensor:
    """From (z₁, ..., z₈, μ, log τ) to (θ₁, ..., θ₈, μ, τ), with θ = μ + τ z."""
    mu, tau = x[..., 8:9], x[..., 9:].exp()
    return torch.cat([mu + tau * x[..., :8], mu, tau], -1)


def compute_exact_moments() -> tuple[Tensor, Tensor]:
    """The means and standard deviations of (θ₁, ..., θ₈, μ, τ), by quadrature over log τ.

    Given τ the model is Gaussian: yⱼ ~ N(μ, σⱼ² + τ²), and θⱼ shrinks yⱼ toward μ by the factor
    bⱼ = σⱼ² / (σⱼ² + τ²).
    """
    y, sigma = torch.tensor([EFFECTS, STANDARD_ERRORS], dtype=torch.float64)
    tau = torch.linspace(-15, 8, 2000, dtype=torch.float64).exp()[:, None]
    precisions = 1 / (sigma**2 + tau**2)
    mu_variance = 1 / (precisions.sum(1, keepdim=True) + 1 / _SQUARED_SCALE)
    mu_mean = mu_variance * (precisions * y).sum(1, keepdim=True)
    log_likelihood = (precisions.log() - precisions * y**2).sum(1, keepdim=True) / 2
    log_likelihood += (mu_variance.log() + mu_mean**2 / mu_variance) / 2
    weights = (log_likelihood + tau.log() - (tau**2 / _SQUARED_SCALE).log1p()).softmax(0)
    b = sigma**2 * precisions
    means = torch.cat([y + b * (mu_mean - y), mu_mean, tau], 1)
    variances = torch.cat([b * tau**2 + b**2 * mu_variance, mu_variance, 0 * tau], 1)
    mean = (weights * means).sum(0)
    return mean, (weights * (variances + (means - mean) ** 2)).sum(0).sqrt()
