"""Self Gram J[n]J[n]ᵀ of a packed Jacobian: each example's block of the cross Gram."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _segments
from .._op import allocate_like, define, define_differentiable, get_accumulation_dtype
from .._segments import Segment


def _allocate(
    a: Tensor, g: Tensor, layout: list[int], diagonal: bool, dtype: torch.dtype
) -> Tensor:
    _segments.check("self_gram", a, g, layout, dtype)
    N, C, _ = g.shape
    return g.new_empty((N, C) if diagonal else (N, C, C), dtype=dtype)


def _allocate_gradients(
    grad: Tensor, a: Tensor, g: Tensor, layout: list[int]
) -> tuple[Tensor, Tensor]:
    return allocate_like(a), allocate_like(g)


# grad is [N, C] or [N, C, C], not symmetric in general; products are in its dtype.
_backward_op = define(
    __name__,
    "self_gram_backward(Tensor grad, Tensor a, Tensor g, SymInt[] layout) -> (Tensor, Tensor)",
    _allocate_gradients,
)


def _backward(
    args: Sequence[Any], _: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    return _backward_op(grads[0], *args[:3])


_op = define_differentiable(
    __name__,
    "self_gram(Tensor a, Tensor g, SymInt[] layout, bool diagonal, ScalarType dtype) -> Tensor",
    _allocate,
    _backward,
)


def self_gram(
    a: Tensor,
    g: Tensor,
    segments: Sequence[Segment],
    diagonal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """K[n, c, d] = Σ_segments Σ_{t,u} (a[n, t]·a[n, u]) (g[n, c, t]·g[n, d, u]).

    Takes a [N, A] and g [N, C, G], and returns [N, C, C], or its diagonal [N, C]. Products and
    the result are in `dtype`, by default g's, or float32 for half-precision factors.
    """
    return _op(a, g, _segments.flatten(segments), diagonal, dtype or get_accumulation_dtype(g))
