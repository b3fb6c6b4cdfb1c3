"""The sparse variational posterior with a decoupled basis, and its closed-form optimum.

Everything here is at unit prior precision: for a precision δ, divide L by √δ and the covariance
by δ.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...linearize import Packed
from .. import algebra
from ..base import condition, gram_eigh
from .prior import conditioned

# Directions in which K_z is smaller than this, beside its largest, are rounding error.
_RANK = 1e-13
# How many times the mean weight a direction of A may get. Rounding in LᵀK_zL grows with it.
_LEVERAGE = 1e4


class DecoupledGP(NamedTuple):
    """Covariance K** − K*z L H⁻¹ Lᵀ Kz*, with H = I + LᵀK_zL.

    Attributes:
        inducing: The Jacobian of one output at each of M inducing inputs.
        root: L [M, M].
        chol: The lower Cholesky factor of H.
        kl: The KL divergence from the prior, less the mean's term.
    """

    inducing: Packed
    root: Tensor
    chol: Tensor
    kl: Tensor

    @classmethod
    def build(cls, inducing: Packed, root: Tensor) -> "DecoupledGP":
        kl, chol = kernels.decoupled_kl(root.T @ inducing_gram(inducing) @ root)
        return cls(inducing, root, chol, kl)

    def covariance(self, cross: Tensor, prior: Tensor) -> Tensor:
        """From K(X, Z) [N, C, M], in its dtype, and K(X, X), to its extent."""
        chol, root, prior = (part.to(cross.dtype) for part in (self.chol, self.root, prior))
        return condition(chol, cross @ root, prior)

    def colour(self, noise: Tensor, more: Tensor) -> Tensor:
        """Draws of the weights, less their mean, from standard normal noise [S, P] and [S, M]."""

        def solve(seen: Tensor) -> Tensor:
            return self.root @ algebra.solve(self.chol, self.root.T @ seen + more.T)

        return conditioned(self.inducing, noise, solve)


def inducing_gram(inducing: Packed) -> Tensor:
    """K_z [M, M]."""
    return inducing.gram().view(len(inducing), -1)


def cross_gram(jacobian: Packed, inducing: Packed, dtype: torch.dtype = torch.float64) -> Tensor:
    """K(X, Z) [N, C, M]."""
    return jacobian.gram(inducing, dtype).squeeze(3)


def is_well_conditioned(gram: Tensor) -> bool:
    """Whether float32's rounding in K(X, Z), which K_z⁻¹ amplifies by the root of its condition
    number, stays under about 1e-4 of a prior variance."""
    floor = 1e-6 * gram.trace() * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    return bool(torch.linalg.cholesky_ex(gram - floor).info == 0)


def closed_form(gram: Tensor, crosses: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """A root of the ELBO's best A = K_z⁺ K(Z, X) Λ K(X, Z) K_z⁺.

    K_z and A are often singular, so neither is given to a Cholesky factorisation, and rows are
    whitened before they are squared.

    Args:
        gram: K_z [M, M].
        crosses: Chunks [..., M] of SᵀK(X, Z), where Λ = SSᵀ.

    Returns:
        L [M, M], close to symmetric so that each column stays with its inducing point, and the
        eigenvalues of the GGN within the inducing points' span.
    """
    values, vectors = torch.linalg.eigh(gram)
    scales = torch.where(values > _RANK * values[-1], values.rsqrt(), 0)
    whiten, ggn = vectors * scales, torch.zeros_like(gram)
    for cross in crosses:
        features = cross.flatten(0, -2) @ whiten.to(cross.dtype)
        ggn += features.T @ features
    # Where the data reach far along a direction that Z barely spans, a shorter step is taken.
    weights = ggn.diagonal() * scales.square()
    limit = _LEVERAGE * ggn.trace() / gram.trace()
    shrink = torch.where(weights > limit, (limit / weights).sqrt(), 1)
    curvatures, axes = gram_eigh(shrink[:, None] * ggn * shrink)
    return (whiten @ axes * curvatures.sqrt()) @ (vectors @ axes).T, curvatures


class PriorSweep:
    """Variances under many prior precisions at once, from one eigendecomposition of LᵀK_zL."""

    def __init__(self, gram: Tensor, root: Tensor, precisions: Tensor) -> None:
        values, vectors = gram_eigh(root.T @ gram @ root)
        gains = (precisions[:, None] + values).reciprocal()
        self._parts = root @ vectors, gains, precisions[:, None]

    def variances(self, cross: Tensor, prior: Tensor) -> Tensor:
        """[precisions, N, C], from K(X, Z) [N, C, M] and the prior variances [N, C]."""
        basis, gains, precisions = (t.to(cross.dtype) for t in self._parts)
        squares = (cross.flatten(0, 1) @ basis).square_()
        left = torch.addmm(prior.flatten().to(cross.dtype), gains, squares.T, alpha=-1)
        return left.clamp_(min=0).div_(precisions).unflatten(1, prior.shape)
