"""The tangent kernel at unit prior precision."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...linearize import Packed
from ..base import Extent


def prior_covariance(jacobian: Packed, extent: Extent) -> Tensor:
    return jacobian.gram() if extent == "joint" else jacobian.self_gram(extent == "variance")


def conditioned(data: Packed, draws: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
    """ε − Jᵀ solve(Jε) for the prior's draws of the weights ε [S, P]: Matheron's rule."""
    jacobian = data.to(torch.float64).unpack()
    seen = jacobian.jvp(draws)
    return jacobian.add_vjp(-solve(seen.flatten(0, 1)).reshape(seen.shape), draws.clone())
