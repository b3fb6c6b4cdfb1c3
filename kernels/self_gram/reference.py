import torch
from torch import Tensor

from .._segments import split


def self_gram(
    a: Tensor, g: Tensor, layout: list[int], diagonal: bool, dtype: torch.dtype
) -> Tensor:
    terms = []
    for a_part, g_part in split(a.to(dtype), g.to(dtype), layout):
        _, T, I = a_part.shape
        left = g_part.flatten(2)
        right = ((a_part @ a_part.mT)[:, None] @ g_part).flatten(2) if T > 1 else left
        term = torch.linalg.vecdot(left, right)[..., None] if diagonal else left @ right.mT
        terms.append(term * (a_part @ a_part.mT) if I and T == 1 else term)
    total = sum(terms[1:], terms[0])
    return total.squeeze(2) if diagonal else total
