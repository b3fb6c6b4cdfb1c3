"""A Laplace posterior as the starting point and the mass matrix of a sampler."""

from functools import cached_property, partial

import torch
from torch import Tensor

from ..._utils.arguments import check_count
from ...posteriors import ParametricLaplace
from .draws import check_laplace

# Up to this many weights, one product with the formed root beats any structure's many calls.
_FORMED = 1024
# The most that rounding the covariance may change its least eigenvalue, as a fraction.
_ROUNDING = 1e-3


class LaplaceMetric:
    """The covariance LLᵀ of a Laplace posterior of any structure, as an `inverse_mass_matrix`.

    Args:
        damping: Added to the prior precision. A network is far from quadratic along the directions
            that only the prior holds, and this shortens the steps there.
    """

    def __init__(self, laplace: ParametricLaplace, damping: float = 0.0) -> None:
        check_laplace(laplace)
        if not 0 <= damping < torch.inf:
            raise ValueError(f"damping must be at least 0 and finite, got {damping}")
        with torch.inference_mode(False):
            scale, self._centre = laplace._scale().detach(), laplace._linearizer.vector()
            scale = scale._replace(prior=scale.prior + damping)
            self._colour = partial(laplace._solver.colour, scale=scale)
            self._root: Tensor | None = None  # Lᵀ
            if len(self._centre) <= _FORMED:
                self._root = self._exact = self._colour(
                    torch.ones_like(self._centre).double().diag()
                )

    def _formed(self, rows: Tensor) -> Tensor | None:
        if rows.shape[-1] != len(self._centre):
            raise ValueError(
                f"the Laplace posterior is over {len(self._centre)} weights, but the position has "
                f"{rows.shape[-1]}; give both the same subset_of_weights"
            )
        if self._root is not None and self._root.dtype != rows.dtype:
            self._root = self._exact.to(rows.dtype).contiguous()
        return self._root

    @cached_property
    def _covariance(self) -> tuple[Tensor, float]:
        """LLᵀ, and its condition number."""
        covariance = self._exact.T @ self._exact
        values = torch.linalg.eigvalsh(covariance)
        return covariance, float(values[-1] / values[0].clamp(min=0))

    def formed_covariance(self, like: Tensor) -> Tensor | None:
        """LLᵀ in `like`'s dtype, unless it is too large, or too ill-conditioned for that dtype."""
        if self._formed(like) is None:
            return None
        covariance, condition = self._covariance
        return covariance.to(like) if condition * torch.finfo(like.dtype).eps < _ROUNDING else None

    def velocity(self, momentum: Tensor) -> Tensor:
        """L p, for rows [R, P]."""
        if (root := self._formed(momentum)) is not None:
            return momentum @ root
        return self._colour(momentum.double()).to(momentum.dtype)

    def force(self, gradient: Tensor) -> Tensor:
        """Lᵀ g, for rows [R, P]."""
        if (root := self._formed(gradient)) is not None:
            return gradient @ root.T
        with torch.inference_mode(False), torch.enable_grad():  # L is linear: this transposes it
            rows = torch.zeros_like(gradient, dtype=torch.float64, requires_grad=True)
            (pulled,) = torch.autograd.grad(self._colour(rows), rows, gradient.double())
        return pulled.to(gradient.dtype)

    def start(self, chains: int, spread: float = 1.0, seed: int = 0) -> Tensor:
        """Draws [chains, P] from this Gaussian, `spread` times as far from its mean."""
        generator = torch.Generator(self._centre.device).manual_seed(check_count("seed", seed, 0))
        noise = self._centre.new_empty(check_count("chains", chains), len(self._centre))
        return self._centre + spread * self.velocity(noise.normal_(generator=generator))
