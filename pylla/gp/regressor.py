"""Exact regression."""

from dataclasses import dataclass
from math import log, pi

import torch
from torch import Tensor

from ..curvature.algebra import checked_cholesky, independent, solve
from ..curvature.base import Extent, condition
from .evidence import DenseGP, WithGradients
from .functions import CovarianceLike, MeanLike

# Noise-free targets drive a learned σ to zero. It stays above this share of tr K, which keeps
# the condition number of K + σ²I under the share's inverse.
_NOISE_FLOOR = 1e-11


@dataclass
class _Regression:
    basis: Tensor
    weights: Tensor  # (K + σ²I)⁻¹ (y − mean)
    chol: Tensor  # of K + σ²I

    def covariance(self, cross: Tensor, prior: Tensor, extent: Extent) -> Tensor:
        return independent([condition(self.chol, cross, prior)] * self.weights.shape[1], extent)


class GPRegressor(DenseGP):
    """y = f(x) + N(0, σ²), for targets [N] or [N, C].

    Args:
        covariance: A GPyTorch kernel, or a module or function k(x1 [N, D], x2 [M, D]) -> [N, M].
        mean: The prior mean: a number, or a fixed function such as a trained model.
        sigma_noise: Where σ starts; by default at a third of the targets' spread.
        learn_noise: Whether `fit` moves σ.
    """

    def __init__(
        self,
        covariance: CovarianceLike,
        *,
        mean: MeanLike = 0.0,
        sigma_noise: float | None = None,
        learn_noise: bool = True,
    ) -> None:
        super().__init__(covariance, "regression", mean, sigma_noise, learn_noise)

    def _matrices(self, outputs: int) -> int:
        return 8

    def _solve(self, gram: Tensor, variance: Tensor) -> _Regression:
        x, offset, y = self._data
        chol = checked_cholesky(gram, variance.detach())
        return _Regression(x, solve(chol, y - offset), chol)

    def _variance(self) -> Tensor:
        return (2 * self._log_noise).exp().to(self._data.x.device)

    def _condition(self) -> _Regression:
        return self._solve(self._gram(), self._variance())

    def _evidence(self, gram: Tensor, floor: Tensor | float = 0.0) -> Tensor:
        variance = self._variance() + floor
        solved, (N, C) = self._solve(gram, variance), self._data.y.shape
        chol, weights = solved.chol, solved.weights
        fit = ((self._data.y - self._data.offset) * weights).sum()
        value = -0.5 * fit - C * (chol.diagonal().log().sum() + 0.5 * N * log(2 * pi))
        if not (gram.requires_grad or variance.requires_grad):
            return value
        # ½ (aaᵀ − C (K + σ²I)⁻¹), whose trace is the derivative in σ².
        gradient = torch.cholesky_inverse(chol).T.addmm_(weights, weights.T, beta=-C / 2, alpha=0.5)
        return WithGradients.apply(value, [gradient, gradient.trace()], gram, variance)

    def _floor(self) -> Tensor | float:
        if not self._log_noise.requires_grad:
            return 0.0
        return _NOISE_FLOOR * self._covariance.diagonal(self._data.x).sum()

    def _objective(self) -> Tensor:
        return self._evidence(self._gram(), self._floor()) + self._covariance.log_prior()

    def _maximise(self, max_iterations: int) -> bool:
        stopped = super()._maximise(max_iterations)
        self.sigma_noise = (self._variance() + self._floor()).sqrt().item()
        return stopped
