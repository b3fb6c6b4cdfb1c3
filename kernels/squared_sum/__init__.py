"""The diagonal of Σ JᵀJ for a weight that is shared over positions, without storing J."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._convolution import SCHEMA, Convolution
from .._op import define_differentiable
from ..form_block import block_gradients, form_block


def _allocate(a: Tensor, g: Tensor, *geometry: Any) -> Tensor:
    convolution = Convolution(*geometry)
    convolution.check("squared_sum", a, g)
    return g.new_empty(g.shape[2], convolution.inputs(a), dtype=torch.float64)


def _backward(
    args: Sequence[Any], _: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    block = form_block(*args)
    return block_gradients(block.mul_(2 * grads[0].to(block.dtype)), args, needs)


_op = define_differentiable(
    __name__, f"squared_sum(Tensor a, Tensor g, {SCHEMA}) -> Tensor", _allocate, _backward
)


def squared_sum(
    a: Tensor,
    g: Tensor,
    kernel_size: Sequence[int] = (1,),
    stride: Sequence[int] = (1,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """Σ_{n,c} J[n, c]², entry by entry, where J is `form_block` of the same arguments.

    Returns [O, I] in float64. Blocks are formed and squared in `form_block`'s dtype, and the error
    does not grow with the number of examples.
    """
    return _op(a, g, kernel_size, stride, dilation, groups)
