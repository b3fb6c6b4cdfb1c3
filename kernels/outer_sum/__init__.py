"""Σ JᵀJ of a packed Jacobian, without storing J: the full generalised Gauss-Newton matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _segments
from .._op import define_differentiable
from .._segments import Segment


def _allocate(a: Tensor, g: Tensor, layout: list[int]) -> Tensor:
    _segments.check("outer_sum", a, g, layout, torch.float64)
    P = 0
    for T, I, O in _segments.unflatten(layout):
        if T != 1:
            raise ValueError(
                f"outer_sum needs T = 1 in every segment, got {T, I, O}; "
                "pass that segment's form_block as a dense one"
            )
        P += O * max(I, 1)
    return g.new_empty(P, P, dtype=torch.float64)


def _backward(
    args: Sequence[Any], _: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    """∂J = J (grad + gradᵀ), contracted in each segment with the other factor."""
    a, g, layout = args
    parts = list(_segments.split(a.double(), g.double(), layout))
    blocks = [(y.mT * x[:, None] if x.shape[2] else y).flatten(2) for x, y in parts]
    moved = torch.cat(blocks, 2) @ (grads[0] + grads[0].T)
    grad_a, grad_g = [], []
    for (x, y), part in zip(parts, moved.split([J.shape[2] for J in blocks], 2), strict=True):
        block = part.unflatten(2, (y.shape[3], max(x.shape[2], 1)))
        grad_a.append((y.mT * block).sum((1, 2)) if x.shape[2] else x[:, 0])
        grad_g.append((block * x[:, None]).sum(3) if x.shape[2] else part)
    return torch.cat(grad_a, 1), torch.cat(grad_g, 2)


_op = define_differentiable(
    __name__, "outer_sum(Tensor a, Tensor g, SymInt[] layout) -> Tensor", _allocate, _backward
)


def outer_sum(a: Tensor, g: Tensor, segments: Sequence[Segment]) -> Tensor:
    """Σ_{n,c} J[n, c] J[n, c]ᵀ, where J[n, c] joins g[n, c] ⊗ a[n] over segments with T = 1.

    Takes a [N, A] and g [N, C, G], and returns [P, P]: segment after segment, and within one,
    (o, i) at o·I + i. Products and the result are in float64.
    """
    return _op(a, g, _segments.flatten(segments))
