import torch
from torch import Tensor

from .._chunks import sum_in_chunks
from .._segments import split


def _factored(a1: Tensor, g1: Tensor, a2: Tensor, g2: Tensor) -> Tensor:
    """Σ_n (Σ_c g₁ g₂ᵀ)[o, p] (a₁ a₂ᵀ)[i, j], as [(o, p), (i, j)]."""
    return (g1.mT @ g2).flatten(1).T @ (a1.mT * a2).flatten(1)


def _formed(a1: Tensor, g1: Tensor, a2: Tensor, g2: Tensor) -> Tensor:
    """J₁ᵀJ₂, as [(o, i), (p, j)]."""
    J1, J2 = ((g[..., None] * a[:, None]).flatten(2).flatten(0, 1) for a, g in ((a1, g1), (a2, g2)))
    return J1.T @ J2


def _block(a1: Tensor, g1: Tensor, a2: Tensor, g2: Tensor) -> Tensor:
    I1, O1, I2, O2 = (x.shape[2] for x in (a1, g1, a2, g2))
    if min(I1 * I2, O1 * O2) < 8:  # too few pairs for a matrix product to pay
        return sum_in_chunks(_formed, g1.shape[1] * (O1 * I1 + O2 * I2), a1, g1, a2, g2)
    sums = sum_in_chunks(_factored, O1 * O2 + I1 * I2, a1, g1, a2, g2)
    return sums.view(O1, O2, I1, I2).transpose(1, 2).reshape(O1 * I1, O2 * I2)


def outer_sum(a: Tensor, g: Tensor, layout: list[int]) -> Tensor:
    # A dense segment is one whose only input is 1.
    parts = [
        (x if x.shape[2] else x.sum(2, keepdim=True) + 1, y.squeeze(2))
        for x, y in split(a.double(), g.double(), layout)
    ]
    count = range(len(parts))
    lower = {(r, s): _block(*parts[r], *parts[s]) for r in count for s in range(r + 1)}
    rows = [torch.cat([lower[r, s] if s <= r else lower[s, r].T for s in count], 1) for r in count]
    return torch.cat(rows)
