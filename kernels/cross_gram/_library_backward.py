"""The cross Gram's backward pass as library products, which both sides' gradients share.

With A = a₁a₂ᵀ and B = Σ_{c,d} grad ⊙ g₁g₂ᵀ, a segment has ∂a₁ = B a₂ and ∂g₁ = (grad ⊙ A) g₂. The
second side's gradients take the transposes.
"""

from collections.abc import Sequence
from itertools import repeat

import torch
from torch import Tensor

from .._chunks import split_examples
from .._library import multiply_rows
from .._segments import split

# One segment of one side: a [N, T, I] and g [N, C, T, O].
_Factors = Sequence[Tensor]


def _add_segment_gradients(
    grad: Tensor, first: _Factors, second: _Factors, targets: Sequence[_Factors | None]
) -> None:
    (N, C, M, D), (_, T, I) = grad.shape, first[0].shape
    a1, g1, a2, g2 = (x.flatten(0, -2) for x in (*first, *second))

    def add_products(factor: int, weights: Tensor, *others: Tensor) -> None:
        for target, matrix, other in zip(targets, (weights, weights.T), others, strict=True):
            if target is not None:
                target[factor].add_(multiply_rows(matrix, other.T).view(target[factor].shape))

    grad = grad[:, :, None, :, :, None]
    if I:
        B = torch.mm(g1, g2.T).view(N, C, T, M, D, T).mul_(grad)
        add_products(0, (B if C * D == 1 else B.sum((1, 4))).view(N * T, M * T), a2, a1)
        del B
        grad = grad * torch.mm(a1, a2.T).view(N, 1, T, M, 1, T)
    add_products(1, grad.reshape(len(g1), len(g2)), g2, g1)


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
    torch._foreach_zero_(gradients)
    second = list(split(a2.to(grad.dtype), g2.to(grad.dtype), layout))
    entry_count = grad.shape[1] * (grad.shape[2:].numel() * max(layout[::3]) ** 2 + g1.shape[2])
    first_gradients = gradients[:2] if sides[0] else ()
    for chunk, a, g, *out in split_examples(entry_count, grad, a1, g1, *first_gradients):
        first = split(a.to(grad.dtype), g.to(grad.dtype), layout)
        targets = [
            split(side[0], side[1], layout) if is_required else repeat(None)
            for side, is_required in zip((out, gradients[2:]), sides, strict=True)
        ]
        for one, two, *segment_targets in zip(first, second, *targets, strict=False):
            _add_segment_gradients(chunk, one, two, segment_targets)
