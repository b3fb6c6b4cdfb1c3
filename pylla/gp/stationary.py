"""A quicker way to evaluate GPyTorch's RBF and rational quadratic kernels, bare or scaled.

Its own formulas pass over the matrix about ten times, value and gradient, which costs as much as
a sparse GP's algebra. Here one product gives the exponent, and the variance rides along.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A squared distance by dot products is off by ε times the squared norms. This is the largest of
# those, in lengthscales; past it, the rows are subtracted.
_NEAR = 1e5


class Stationary(NamedTuple):
    """variance · exp(−r²/2), or variance · (1 + r²/2α)^−α, with r in units of the lengthscales."""

    scale: Any  # the ScaleKernel, or None
    base: Any
    rational: bool

    @classmethod
    def recognise(cls, function: Any) -> "Stationary | None":
        """Only the very classes: a subclass may compute anything."""
        if (known := sys.modules.get("gpytorch.kernels")) is None:
            return None
        scale = function if type(function) is known.ScaleKernel else None
        base = function if scale is None else function.base_kernel
        if type(base) not in (known.RBFKernel, known.RQKernel):
            return None
        if function.active_dims is not None or function.batch_shape:
            return None
        return cls(scale, base, type(base) is known.RQKernel)

    def takes(self, x: Tensor) -> bool:
        return self.base.ard_num_dims in (None, x.shape[1])

    def diagonal(self, x: Tensor) -> Tensor:
        return x.new_ones(len(x)) if self.scale is None else self.scale.outputscale.expand(len(x))

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        log_variance = x1.new_zeros(()) if self.scale is None else self.scale.outputscale.log()
        # Distances by dot products lose their digits far from the origin.
        both = (x1 if x2 is x1 else torch.cat([x1, x2])) - x2.detach().mean(0)
        both = both / self.base.lengthscale
        own = torch.linalg.vecdot(both, both)[:, None]
        squares = None if own.max() <= _NEAR else _squares(x1, x2, self.base.lengthscale)
        if self.rational:
            alpha = self.base.alpha
            if squares is None:
                ratio = _product(both, -0.5 * own, len(x1), len(x2), -1 / alpha)
            else:
                ratio = squares / (2 * alpha)
            return torch.addcmul(log_variance, ratio.log1p(), -alpha).exp_()
        if squares is not None:
            return (log_variance - 0.5 * squares).exp_()
        return _product(both, 0.5 * (log_variance - own), len(x1), len(x2), None).exp_()


def _squares(x1: Tensor, x2: Tensor, lengthscale: Tensor) -> Tensor:
    centre = x2.detach().median(0).values
    left, right = (x1 - centre) / lengthscale, (x2 - centre) / lengthscale
    return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist").square()


def _product(both: Tensor, own: Tensor, N: int, M: int, factor: Tensor | None) -> Tensor:
    """factor · (aᵀb + own(a) + own(b)), between the first N rows and the last M."""
    ones = torch.ones_like(own)
    left, right = torch.cat([both, own, ones], 1)[:N], torch.cat([both, ones, own], 1)[-M:]
    return left @ (right if factor is None else right * factor).T
