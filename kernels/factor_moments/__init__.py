"""The second moments of patches or rows: the factors of a Kronecker approximation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._convolution import SCHEMA, Convolution
from .._op import define_differentiable
from ..form_block import block_gradients


def _allocate(a: Tensor, *geometry: Any) -> Tensor:
    convolution = Convolution(*geometry)
    convolution.check("factor_moments", a)
    I = convolution.inputs(a)
    return a.new_empty(convolution.groups, I, I, dtype=torch.float64)


def _backward(
    args: Sequence[Any], _: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    """An example's moments are the block whose g is its own patches."""
    a, geometry = args[0].double(), args[1:]
    patches = Convolution(*geometry).patches(a).flatten(1, a.ndim)[:, None]
    weights = (grads[0] + grads[0].mT).flatten(0, 1).expand(a.shape[0], 1, -1, -1)
    return block_gradients(weights, (a, patches, *geometry), (True, False))[:1]


_op = define_differentiable(
    __name__, f"factor_moments(Tensor a, {SCHEMA}) -> Tensor", _allocate, _backward
)


def factor_moments(
    a: Tensor,
    kernel_size: Sequence[int] = (1,),
    stride: Sequence[int] = (1,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """Σ_{n,t} p pᵀ in each group, where p is the patch of a[n] under position t.

    Takes a convolution's padded input a [N, channels, *size], with any strides, and returns
    [groups, I, I], with I as in `form_block`. Products and the result are in float64. The defaults
    describe a [N, I, T], so rows x [R, I] are passed as `x.T[None]`; there R may be zero.
    """
    return _op(a, kernel_size, stride, dilation, groups)
