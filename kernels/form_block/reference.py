from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from .._convolution import Convolution


def patches(
    a: Tensor, kernel_size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """A copy of every patch of a [N, channels, *size], as [N, channels × kernel, T]."""
    return Convolution(kernel_size, stride, dilation, 1).unfolded(a).squeeze(1)


def form_block(a: Tensor, g: Tensor, *geometry: Any) -> Tensor:
    convolution = Convolution(*geometry)
    N, C, O = g.shape[:3]
    groups, T, I = convolution.groups, prod(g.shape[3:]), convolution.inputs(a)
    rows = g.reshape(N, C, groups, O // groups, T).transpose(1, 2).flatten(2, 3)
    block = rows @ convolution.unfolded(a).mT
    return block.unflatten(2, (C, O // groups)).transpose(1, 2).reshape(N, C, O, I).contiguous()
