"""How each known operation's parameters enter the Jacobian.

A rule takes an operation's arguments and returns what a `Use` needs to turn the gradient at the
operation's output into terms, or None if it does not know this call. To add a layer, write its
rule and list it in `RULES`; the probes check it on every model.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.form_block import form_block
from ..factors.indexed import Indexed
from ..factors.terms import Bias, Dense, Outer, Patches, Term

Terms = Callable[[Tensor | None, Tensor], tuple[list[Term], list[Term]]]


class Recipe(NamedTuple):
    """A rule's reading of one call, whose output is [*rows, *rest].

    Attributes:
        weight, bias: The operands that this rule accounts for.
        row_axes: How many leading axes of the output, and of `a`, make up its rows.
        a: Gives what the weight multiplies, [*rows, ...].
        terms: Takes a [N, T, ...] and g [N, C, T, *rest], T being an example's rows, and gives the
            weight's terms and the bias's. If the weight is not wanted, a is None.
        is_factored: Whether the terms only hold a and g, and compute nothing from them.
    """

    weight: Any
    bias: Any
    row_axes: int
    a: Callable[[], Tensor | None]
    terms: Terms
    is_factored: bool = False


def _sum_rows(g: Tensor) -> Tensor:
    return g if g.shape[2] == 1 else g.sum(2)


def _sum_positions(g: Tensor) -> Tensor:
    return g.sum((2, *range(4, g.ndim)))


def _formed(
    block: Callable[[Tensor, Tensor], Tensor], bias: Any, add: Callable[[Tensor], Tensor]
) -> Terms:
    """The terms of a layer whose weight's block is `block(a, g)`, and whose bias's is `add(g)`."""

    def terms(a: Tensor | None, g: Tensor) -> tuple[list[Term], list[Term]]:
        weight: list[Term] = [] if a is None else [Dense(block(a, g))]
        return weight, [] if bias is None else [Dense(add(g))]

    return terms


def _linear_terms(
    a: Tensor | None, g: Tensor, transposed: bool = False
) -> tuple[list[Term], list[Term]]:
    return [] if a is None else [Outer(g, a, transposed=transposed)], [Bias(g)]


def _linear(_: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Recipe | None:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return Recipe(weight, bias, input.ndim - 1, lambda: input, _linear_terms, is_factored=True)


def _addmm(
    _: Any, input: Tensor | None, mat1: Tensor, mat2: Tensor, **scales: Any
) -> Recipe | None:
    """A linear layer whose weight is stored as [I, O], like GPT-2's Conv1D."""
    if scales or mat2.ndim != 2 or mat1.ndim < 2:
        return None
    bias = input if input is not None and input.shape == mat2.shape[1:] else None
    terms = partial(_linear_terms, transposed=True)
    return Recipe(mat2, bias, mat1.ndim - 1, lambda: mat1, terms, is_factored=True)


def _matmul(func: Any, *operands: Tensor, **options: Any) -> Recipe | None:
    return None if options else _addmm(func, None, *operands)


def _per_axis(weight: Tensor, value: int | Sequence[int]) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * ((weight.ndim - 2) // len(values))


def _convolution(
    _: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Recipe | None:
    if input.ndim != weight.ndim:
        return None
    kernel_size, per_axis = tuple(weight.shape[2:]), partial(_per_axis, weight)
    strides, dilations = per_axis(stride), per_axis(dilation)
    if padding == "same":
        totals = [d * (k - 1) for d, k in zip(dilations, kernel_size, strict=True)]
    else:
        totals = [2 * p for p in per_axis(0 if isinstance(padding, str) else padding)]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]

    def terms(a: Tensor | None, g: Tensor) -> tuple[list[Term], list[Term]]:
        frames, geometry = g.unbind(2), (kernel_size, strides, dilations, groups)
        pairs = [] if a is None else zip(frames, a.unbind(1), strict=True)
        return [Patches(h, x, *geometry) for h, x in pairs], [Bias(h, True) for h in frames]

    padded = partial(F.pad, input, sides) if any(sides) else lambda: input
    return Recipe(weight, bias, 1, padded, terms, is_factored=True)


def _transposed_convolution(
    _: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Recipe | None:
    """Its weight's block is that of the convolution which it transposes, with a and g swapped."""
    if input.ndim != weight.ndim:
        return None
    per_axis = partial(_per_axis, weight)
    geometry = weight.shape[2:], per_axis(stride), per_axis(dilation), groups
    margins = list(zip(per_axis(padding), per_axis(output_padding), strict=True))
    sides = [side for cut, added in reversed(margins) for side in (cut, cut - added)]

    def block(a: Tensor, g: Tensor) -> Tensor:
        N, C, T = g.shape[:3]
        repeated = a[:, None].expand(N, C, *a.shape[1:]).flatten(0, 2)
        frames = form_block(F.pad(g.flatten(0, 2), sides), repeated[:, None], *geometry)
        return _sum_rows(frames.view(N, C, T, -1))

    return Recipe(weight, bias, 1, lambda: input, _formed(block, bias, _sum_positions))


def _scaled_rows(a: Tensor, g: Tensor) -> Tensor:
    return _sum_rows(g * a[:, None])


def _scaled_positions(a: Tensor, g: Tensor) -> Tensor:
    if a.shape[1] > 1 or not 4 <= a.ndim <= 6:
        return _sum_positions(g * a[:, None])
    ones = [1] * (a.ndim - 3)  # a depthwise convolution of size one, whose products are not stored
    return form_block(a[:, 0], g[:, :, 0], ones, ones, ones, a.shape[2])


def _elementwise(weight: Any, bias: Any, row_axes: int | None, a: Callable[[], Tensor]) -> Recipe:
    """A norm's scale and shift: along the last axes, or without `row_axes`, along the channels."""
    if row_axes is None:
        return Recipe(weight, bias, 1, a, _formed(_scaled_positions, bias, _sum_positions))
    return Recipe(weight, bias, row_axes, a, _formed(_scaled_rows, bias, _sum_rows))


def _layer_norm(
    norm: Callable[..., Tensor],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Recipe:
    a = partial(norm, input, normalized_shape, eps=eps)
    return _elementwise(weight, bias, input.ndim - len(normalized_shape), a)


def _rms_norm(
    norm: Callable[..., Tensor],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: Any = None,
) -> Recipe:
    return _layer_norm(norm, input, normalized_shape, weight, None, eps)


def _group_norm(
    norm: Callable[..., Tensor],
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Recipe:
    return _elementwise(weight, bias, None, partial(norm, input, num_groups, eps=eps))


def _running_norm(
    norm: Callable[..., Tensor],
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Recipe:
    a = partial(norm, input, running_mean, running_var, None, None, *args, **kwargs)
    return _elementwise(weight, bias, None, a)


def _embedding(
    _: Any,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Recipe | None:
    def terms(ids: Tensor | None, g: Tensor) -> tuple[list[Term], list[Term]]:
        assert ids is not None
        if padding_idx is not None:  # that row is not trained, so it is a constant
            g = g * (ids != padding_idx % len(weight))[:, None, :, None]
        return [Indexed(g, ids.long(), len(weight))], []

    if scale_grad_by_freq:  # a module's is off by now
        raise ValueError(
            "F.embedding's scale_grad_by_freq makes its gradient no derivative; pass it only while "
            "the model trains, or freeze the table"
        )
    if max_norm is not None:
        return None
    return Recipe(weight, None, input.ndim, lambda: input, terms)


def summed_terms(_: Tensor | None, g: Tensor) -> tuple[list[Term], list[Term]]:
    """Those of a parameter that was broadcast over g's rows."""
    return [Dense(_sum_rows(g))], []


def _functions(*names: str) -> set[Callable[..., Any]]:
    return {
        getattr(owner, name) for owner in (torch, Tensor) for name in names if hasattr(owner, name)
    }


# A weight among the operands of these is broadcast beforehand, and its gradient taken there.
BROADCASTS = _functions(
    *("add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_", "pow", "addcmul"),
    *("__rsub__", "__rdiv__", "__pow__"),
)
EXPANDS: set[Callable[..., Any]] = _functions("expand", "expand_as", "repeat", "broadcast_to")

RULES: dict[Callable[..., Any], Callable[..., Recipe | None]] = {
    F.linear: _linear,
    F.conv1d: _convolution,
    F.conv2d: _convolution,
    F.conv3d: _convolution,
    F.conv_transpose1d: _transposed_convolution,
    F.conv_transpose2d: _transposed_convolution,
    F.conv_transpose3d: _transposed_convolution,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    F.batch_norm: _running_norm,
    F.instance_norm: _running_norm,
    F.embedding: _embedding,
    **dict.fromkeys(_functions("matmul", "mm"), _matmul),
    **dict.fromkeys(_functions("addmm"), _addmm),
}
