"""The variational posterior over whitened inducing values, and its gradients in closed form.

With K_z = RRᵀ, the values at Z are Rv, where v ~ N(0, I) under the prior. For each output,
q(v) = N(m, H⁻¹) with H = I + inner. That is `DecoupledGP` with LLᵀ = R⁻ᵀ inner R⁻¹, in the
coordinates where q need not change much when the hyperparameters do. With φ = R⁻¹K(Z, x),

    μ = φᵀm    and    v = K(x, x) − φᵀ(I − H⁻¹)φ.

The mean may have more inducing inputs, after the M shared ones. Their φ is what Z leaves
unexplained (Salimbeni et al., 2018), and their q has the prior's covariance.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from .. import kernels
from ..curvature.algebra import checked_cholesky, independent, solve
from ..curvature.base import Extent, condition

# The inducing values are f(Z) plus noise of this share of its variance, so that K_z always has a
# factor. The objective remains a bound for the model as it was given.
JITTER = 1e-8
# Lower triangular results are formed this many rows at a time, to skip most of the zeros.
_PANEL = 128


def inducing_factor(gram: Tensor) -> Tensor:
    return checked_cholesky(gram, JITTER * gram.diagonal().mean())


class Slopes(NamedTuple):
    """The natural gradient's part of a data term ℓ."""

    mean: Tensor  # Σ φ ∂ℓ/∂μ, for the whole basis
    curvature: Tensor  # −2 Σ φφᵀ ∂ℓ/∂v [C, M, M]
    concave: bool  # whether no ∂ℓ/∂v is positive
    whole: Tensor | None = None  # the curvature of the whole basis, from the rows that are concave

    def plus(self, other: "Slopes") -> "Slopes":
        both = self.concave and other.concave
        whole = None if self.whole is None or other.whole is None else self.whole + other.whole
        return Slopes(self.mean + other.mean, self.curvature + other.curvature, both, whole)

    def stepped_mean(self, mean: Tensor, rate: float) -> Tensor:
        """Newton's step for m of the whole basis, which at rate 1 is exact for a Gaussian ELBO."""
        assert self.whole is not None
        chols = torch.stack([kernels.decoupled_kl(part)[1] for part in self.whole])
        return mean + rate * solve(chols, (self.mean - mean).T[..., None])[..., 0].T


class Whitened:
    """q, from m [M, C] and inner [C, M, M]."""

    def __init__(self, mean: Tensor, inner: Tensor) -> None:
        self.mean, self.inner = mean, inner
        self._kls, self.chols = zip(*map(kernels.decoupled_kl, inner), strict=True)

    @property
    def kl(self) -> Tensor:
        return sum(self._kls, 0.5 * self.mean.square().sum())

    def gains(self) -> list[Tensor]:
        """I − H⁻¹, for each output."""
        gains = [torch.cholesky_inverse(chol.T, upper=True).neg_() for chol in self.chols]
        for gain in gains:
            gain.diagonal().add_(1)
        return gains

    def stepped(self, slopes: Slopes, rate: float, elbo: bool) -> "Whitened":
        """One step along the natural gradient. At rate 1 a Gaussian ELBO is at its optimum.

        Other objectives leave m alone. They curve about N/M times more than the KL does, so
        their steps are bounded, as is any step that might make H indefinite.
        """
        curvature, M = slopes.curvature, len(self.mean)
        definite = (kernels.decoupled_kl(part)[0].isfinite() for part in curvature)
        if not (elbo and (slopes.concave or all(definite))):
            chols = torch.stack(self.chols)
            half = solve_triangular(chols, curvature - self.inner, upper=False)
            change = torch.linalg.eigvalsh(solve_triangular(chols, half.mT, upper=False))
            rate /= max(1, 2 * rate**0.5 * change.abs().max().item())  # to √rate / 2 of H
        new = Whitened(self.mean, self.inner.lerp(curvature, rate))
        if elbo:
            pairs = zip(new.chols, (slopes.mean[:M] - self.mean).split(1, 1), strict=True)
            new.mean = self.mean + rate * torch.cat([solve(*pair) for pair in pairs], 1)
        return new


class Basis:
    """q at the hyperparameters of one step.

    Args:
        gram: K(basis, basis).
        mean: m, of the whole basis.
    """

    def __init__(self, q: Whitened, gram: Tensor, mean: Tensor) -> None:
        M, self.mean, self.gains = len(q.mean), mean, q.gains()
        self.chol = inducing_factor(gram)
        self.shared = self.chol[:M, :M]
        self.weights = solve_triangular(self.chol.T, mean, upper=True)
        self.returns = [solve_triangular(self.shared.T, gain, upper=True) for gain in self.gains]


def _moments(features: Tensor, weights: Tensor, positive: bool) -> Tensor:
    """Σ wφφᵀ for each column of weights [N, C]."""
    columns = weights.split(1, 1)
    if positive:
        return torch.cat([kernels.factor_moments((features * w.sqrt()).T[None]) for w in columns])
    return torch.stack([(features * w).T @ features for w in columns])


class Marginals:
    """The latent means and variances [N, C] on a batch, and the way back from their gradients.

    Args:
        cross: K(x, basis).
        prior: K(x, x) [N].
    """

    def __init__(self, basis: Basis, cross: Tensor, prior: Tensor) -> None:
        self._basis, self._cross, shared = basis, cross, cross[:, : len(basis.shared)]
        self._features = solve_triangular(basis.shared, shared.T, upper=False).T
        # Rows R⁻ᵀ(I − H⁻¹)φ give both v and its gradient.
        self._returned = [self._features @ part.T for part in basis.returns]
        explained = torch.stack([torch.linalg.vecdot(shared, part) for part in self._returned], 1)
        self.mean, self.variance = cross @ basis.weights, prior[:, None] - explained

    def slopes(self, by_mean: Tensor, by_variance: Tensor, whole: bool = False) -> Slopes:
        chol, weights, concave = self._basis.chol, -2 * by_variance, bool(by_variance.max() <= 0)
        slope = solve_triangular(chol, self._cross.T @ by_mean, upper=False)
        slopes = Slopes(slope, _moments(self._features, weights, concave), concave)
        if not whole:
            return slopes
        features = solve_triangular(chol, self._cross.T, upper=False).T
        return slopes._replace(whole=_moments(features, weights.clamp(min=0), True))

    def by_kernel(self, by_mean: Tensor, by_variance: Tensor, slopes: Slopes) -> Tensor:
        """∂ℓ/∂K at a fixed q, for K(basis, basis) above K(x, basis).

        With G = ∂ℓ/∂φ, they are −R⁻ᵀ Φ(Σ Gφᵀ) R⁻¹ and R⁻ᵀG, where Φ takes the lower triangle
        and half of the diagonal. The sum over rows is in `slopes` already.
        """
        basis, chol = self._basis, self._basis.chol
        M, size = len(basis.shared), len(chol)
        out = chol.new_empty(size + len(by_mean), size)
        by_gram = torch.mm(-basis.mean, slopes.mean.T, out=out[:size])
        by_cross = torch.mm(by_mean, basis.weights.T, out=out[size:])
        parts = basis.gains, slopes.curvature, self._returned, by_variance.split(1, 1)
        for gain, curvature, returned, weights in zip(*parts, strict=True):
            by_cross[:, :M].addcmul_(returned, weights, value=-2)
            for start in range(0, M, _PANEL):
                end = min(M, start + _PANEL)
                by_gram[start:end, :end].addmm_(gain[start:end], curvature[:, :end], alpha=-1)
        by_gram.tril_().diagonal().mul_(0.5)
        for start in range(0, size, _PANEL):
            rows = by_gram[start : (end := start + _PANEL), :end]
            rows.copy_(solve_triangular(chol[:end, :end], rows, upper=False, left=False))
        solve_triangular(chol.T, by_gram, upper=True, out=by_gram)
        by_gram.diagonal().add_(JITTER * by_gram.diagonal().mean())
        return out


@dataclass
class Projected:
    """q at fixed hyperparameters, for predictions."""

    basis: Tensor
    weights: Tensor
    chol: Tensor  # R, of the shared inducing inputs
    products: list[Tensor]  # R times H's factor, for each output

    def covariance(self, cross: Tensor, prior: Tensor, extent: Extent) -> Tensor:
        cross = cross[..., : len(self.chol)]
        negated = -condition(self.chol, cross, prior)
        return independent([-condition(chol, cross, negated) for chol in self.products], extent)
