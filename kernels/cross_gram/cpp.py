import torch
from torch import Tensor

from .._cpp import call, native


def cross_gram(
    a1: Tensor,
    g1: Tensor,
    a2: Tensor | None,
    g2: Tensor | None,
    layout: list[int],
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    call(native.cross_gram, a1, g1, a2, g2, layout, out)


def cross_gram_backward(
    grad: Tensor,
    a1: Tensor,
    g1: Tensor,
    a2: Tensor,
    g2: Tensor,
    layout: list[int],
    sides: list[bool],
    *gradients: Tensor,
) -> None:
    if sides[0]:
        call(native.cross_gram_backward, grad, a1, g1, a2, g2, layout, *gradients[:2])
    if sides[1]:
        swapped = grad.permute(2, 3, 0, 1)
        call(native.cross_gram_backward, swapped, a2, g2, a1, g1, layout, *gradients[2:])
