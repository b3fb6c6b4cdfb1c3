"""Cross Gram J₁J₂ᵀ of two packed Jacobians, over all their segments in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _segments
from .._chunks import get_scratch_size
from .._op import allocate_like, check_floats, define, define_differentiable, get_accumulation_dtype
from .._segments import Segment


def _allocate(
    a1: Tensor,
    g1: Tensor,
    a2: Tensor | None,
    g2: Tensor | None,
    layout: list[int],
    dtype: torch.dtype,
) -> Tensor:
    _segments.check("cross_gram", a1, g1, layout, dtype)
    if a2 is None and g2 is None:
        return g1.new_empty(*g1.shape[:2], *g1.shape[:2], dtype=dtype)
    if a2 is None or g2 is None:
        raise ValueError("cross_gram takes both of a2 and g2, or neither")
    _segments.check("cross_gram", a2, g2, layout, dtype)
    check_floats("cross_gram", g1, g2, same_dtype=False, allow_half=True)
    return g1.new_empty(*g1.shape[:2], *g2.shape[:2], dtype=dtype)


def _allocate_gradients(
    grad: Tensor,
    a1: Tensor,
    g1: Tensor,
    a2: Tensor,
    g2: Tensor,
    layout: list[int],
    sides: list[bool],
) -> tuple[Tensor, ...]:
    factors = zip(((a1, g1), (a2, g2)), sides, strict=True)
    return tuple(
        allocate_like(x) if is_required else allocate_like(x, 0)
        for side, is_required in factors
        for x in side
    )


# The gradients in those of the two Jacobians that `sides` selects, with products in grad's dtype.
_backward_op = define(
    __name__,
    "cross_gram_backward(Tensor grad, Tensor a1, Tensor g1, Tensor a2, Tensor g2, SymInt[] layout,"
    " bool[2] sides) -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_gradients,
)


def _backward(
    args: Sequence[Any], _: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    (a1, g1, a2, g2, layout, _dtype), grad = args, grads[0]
    if a2 is None:
        grad, a2, g2 = grad + grad.permute(2, 3, 0, 1), a1, g1
    sides = [any(needs[:2]), any(needs[2:4])]
    gradients = _backward_op(grad, a1, g1, a2, g2, layout, sides)
    return [gradient if sides[index // 2] else None for index, gradient in enumerate(gradients)]


def _is_reference_bounded(
    a1: Tensor, g1: Tensor, a2: Tensor | None, g2: Tensor | None, layout: list[int], _: torch.dtype
) -> bool:
    """The reference stores T² times the result for a segment with T positions."""
    entry_count = g1.shape[:2].numel() * (g1 if g2 is None else g2).shape[:2].numel()
    return entry_count * (max(layout[::3], default=1) ** 2 - 1) <= get_scratch_size(g1)


_op = define_differentiable(
    __name__,
    "cross_gram(Tensor a1, Tensor g1, Tensor? a2, Tensor? g2, SymInt[] layout, ScalarType dtype)"
    " -> Tensor",
    _allocate,
    _backward,
    is_reference_bounded=_is_reference_bounded,
)


def cross_gram(
    a1: Tensor,
    g1: Tensor,
    a2: Tensor | None,
    g2: Tensor | None,
    segments: Sequence[Segment],
    dtype: torch.dtype | None = None,
) -> Tensor:
    """K[n, c, m, d] = Σ_segments Σ_{t,u} (a1[n, t]·a2[m, u]) (g1[n, c, t]·g2[m, d, u]).

    Takes a1 [N, A], g1 [N, C, G], a2 [M, A] and g2 [M, D, G], and returns [N, C, M, D]. With a2
    and g2 None the second Jacobian is the first, and only one triangle is computed. The sides'
    dtypes may differ. Products and the result are in `dtype`: by default g1's, or float32 for
    half-precision factors.
    """
    return _op(a1, g1, a2, g2, _segments.flatten(segments), dtype or get_accumulation_dtype(g1))
