import torch
from torch import Tensor

from .._segments import split


def cross_gram(
    a1: Tensor,
    g1: Tensor,
    a2: Tensor | None,
    g2: Tensor | None,
    layout: list[int],
    dtype: torch.dtype,
) -> Tensor:
    first = list(split(a1.to(dtype), g1.to(dtype), layout))
    second = first if a2 is None or g2 is None else split(a2.to(dtype), g2.to(dtype), layout)
    total = None
    for (a, g), (b, h) in zip(first, second, strict=True):
        term = torch.tensordot(g, h, ([3], [3]))  # [N, C, T, M, D, T]
        if a.shape[2]:
            term = term * torch.tensordot(a, b, ([2], [2]))[:, None, :, :, None]
        term = term.sum((2, 5)) if a.shape[1] > 1 else term.squeeze((2, 5))
        total = term if total is None else total + term
    assert total is not None
    return total
