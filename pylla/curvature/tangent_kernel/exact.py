"""The exact posterior, in function space."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from ...linearize import Packed
from ..algebra import solve
from ..base import Extent, Scale, check_resolved, condition, inner, variances
from ..dense import DenseSolver
from .prior import conditioned, prior_covariance


class ExactGP(DenseSolver):
    """Conditions on Jacobians SᵀJ, taken along roots of the likelihood's Hessian Λ = SSᵀ.

    The covariance is K** − K*ₓ S (SᵀKS + δ/gain)⁻¹ Sᵀ Kₓ*, over δ, which never inverts Λ: the
    softmax's is singular.
    """

    def __init__(self, data: Packed) -> None:
        super().__init__(data.gram().flatten(2).flatten(0, 1))
        self.data = data

    def covariance(self, jacobian: Packed, scale: Scale, extent: Extent) -> Tensor:
        chol = self.cholesky(scale, jacobian.g.dtype, exact=extent == "joint")
        prior, cross = prior_covariance(jacobian, extent), jacobian.gram(self.data, chol.dtype)
        posterior = condition(chol, cross.flatten(2), prior.to(chol.dtype)).double()
        check_resolved(variances(posterior), variances(prior), jacobian.g.dtype)
        return posterior / scale.prior

    def colour(self, noise: Tensor, more: Tensor, scale: Scale) -> Tensor:
        """Draws of the weights, less their mean, from standard normal noise [S, P] and [S, D]."""
        chol, ridge = self.cholesky(scale, self.data.g.dtype), scale.prior / scale.gain
        draws = conditioned(
            self.data, noise, lambda seen: solve(chol, seen + ridge.sqrt() * more.T)
        )
        return draws * scale.prior.rsqrt()

    def covariances(
        self, jacobian: Packed, scales: Iterable[Scale], extent: Extent
    ) -> Iterator[Tensor]:
        values, vectors = self._eigenbasis
        kernel = prior_covariance(jacobian, extent)
        cross = jacobian.gram(self.data).flatten(2) @ vectors
        for prior, gain, _ in scales:
            yield (kernel - inner(cross * (values + prior / gain).rsqrt(), extent)) / prior
