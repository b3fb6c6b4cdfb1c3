"""The covariance functions that GPyTorch lacks, as kernels that combine with its own.

This module needs the `gp` extra.
"""

from math import pi
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.arguments import check_choice, check_count, positive_scalar

# Inputs whose cosine is this near ±1 are parallel but for rounding, in units of the dtype's ε.
_PARALLEL = 16


def _refuse_batched_features(params: dict[str, Any]) -> None:
    if params.get("last_dim_is_batch"):
        raise ValueError("last_dim_is_batch is not supported; use active_dims")


class WhiteNoiseKernel(Kernel):
    """1 where two inputs are equal, and 0 elsewhere. `ScaleKernel` gives it a variance.

    It is part of the latent function, so repeated inputs share its value. Noise that differs
    between observations is `sigma_noise`.
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        _refuse_batched_features(params)
        if diag:
            return (x1 == x2).all(-1).to(x1.dtype)
        return (torch.cdist(x1.detach(), x2.detach(), p=1) == 0).to(x1.dtype)


def _relu(cross: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """E[φ(u) φ(v)] and E[φ'(u) φ'(v)], from cov(u, v), var u and var v (Cho and Saul, 2009)."""
    scale = left.sqrt() * right.sqrt()
    cosine = cross / scale
    # The arc cosine's slope is infinite at ±1, where the angle is least or greatest, so flat.
    inside = cosine.abs() < 1 - _PARALLEL * torch.finfo(cosine.dtype).eps
    angle = cosine.where(inside, cosine.detach().sign()).acos()
    return (scale * angle.sin() + (pi - angle) * cross) / (2 * pi), (pi - angle) / (2 * pi)


def _erf(cross: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """As `_relu` (Williams, 1997)."""
    product = (0.5 + left) * (0.5 + right)
    slopes = 2 / pi * (product - cross.square()).rsqrt()
    return 2 / pi * (cross * product.rsqrt()).asin(), slopes


_ACTIVATIONS = {"relu": _relu, "erf": _erf}


class InfiniteWidthKernel(Kernel):
    """The covariance of a fully connected network's output, as its hidden layers widen.

    Weights are N(0, weight_variance / fan-in) and biases N(0, bias_variance). Both variances are
    hyperparameters, learned as their logarithms.

    Args:
        depth: The number of hidden layers.
        activation: "relu" or "erf".
        tangent: Give the limit of the tangent kernel instead, in standardised weights.
    """

    def __init__(
        self,
        depth: int = 1,
        activation: str = "relu",
        weight_variance: float = 2.0,
        bias_variance: float = 0.1,
        *,
        tangent: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_choice("activation", activation, _ACTIVATIONS)
        self.depth, self.activation = check_count("depth", depth, least=0), activation
        self.tangent = tangent
        weight = positive_scalar("weight_variance", weight_variance)
        bias = positive_scalar("bias_variance", bias_variance)
        self.log_weight_variance = nn.Parameter(weight.log())
        self.log_bias_variance = nn.Parameter(bias.log())

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        _refuse_batched_features(params)
        weight, bias = self.log_weight_variance.exp(), self.log_bias_variance.exp()
        left, right = x1.square().mean(-1), x2.square().mean(-1)
        if diag:
            cross = (x1 * x2).mean(-1)
        else:
            cross, left, right = x1 @ x2.mT / x1.shape[-1], left[..., None], right[..., None, :]
        moments = _ACTIVATIONS[self.activation]
        cross, left, right = (weight * part + bias for part in (cross, left, right))
        tangent = cross
        for _ in range(self.depth):
            values, slopes = moments(cross, left, right)
            left, right = (weight * moments(own, own, own)[0] + bias for own in (left, right))
            cross = weight * values + bias
            if self.tangent:
                tangent = cross + weight * slopes * tangent
        return tangent if self.tangent else cross
