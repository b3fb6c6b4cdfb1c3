"""The packed layout that the Gram ops read.

A whole Jacobian is two tensors, a [N, A] and g [N, C, G], cut along their last axis into
segments. A segment holds a [N, T, I] and g [N, C, T, O], flattened, and stands for the block

    J[n, c] = Σ_t g[n, c, t] ⊗ a[n, t].

A segment with I = 0 is dense: T is 1, it has no columns in a, and J[n, c] = g[n, c].
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._op import check_floats


class Segment(NamedTuple):
    """One block's sizes T, I and O within a packed Jacobian."""

    positions: int
    inputs: int
    outputs: int


def flatten(segments: Sequence[Segment]) -> list[int]:
    """The layout as an op's schema carries it: T, I and O of each segment in turn."""
    try:
        return [size for T, I, O in segments for size in (T, I, O)]
    except (TypeError, ValueError):
        raise TypeError(f"segments must be a list of Segment(T, I, O), got {segments!r}") from None


def unflatten(layout: Sequence[int]) -> list[Segment]:
    return [Segment(*layout[at : at + 3]) for at in range(0, len(layout), 3)]


def locate_segments(layout: Sequence[int]) -> Iterator[tuple[Segment, slice, slice]]:
    """Each segment, and its columns in a and in g."""
    a_start = g_start = 0
    for segment in unflatten(layout):
        T, I, O = segment
        yield segment, slice(a_start, a_start + T * I), slice(g_start, g_start + T * O)
        a_start, g_start = a_start + T * I, g_start + T * O


def split(a: Tensor, g: Tensor, layout: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each segment's a [N, T, I] and g [N, C, T, O], as views."""
    segments = unflatten(layout)
    a_parts = a.split([T * I for T, I, _ in segments], -1)
    g_parts = g.split([T * O for T, _, O in segments], -1)
    for (T, I, O), a_part, g_part in zip(segments, a_parts, g_parts, strict=True):
        yield a_part.unflatten(-1, (T, I)), g_part.unflatten(-1, (T, O))


def check(op: str, a: Tensor, g: Tensor, layout: Sequence[int], dtype: torch.dtype) -> None:
    check_floats(op, a, g, allow_half=True)
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{op} multiplies in float32 or float64, got {dtype}")
    if not layout or len(layout) % 3:
        raise ValueError(f"{op} needs at least one segment of three sizes, got {list(layout)}")
    a_width = g_width = 0
    for at in range(0, len(layout), 3):
        T, I, O = layout[at : at + 3]
        if T < 1 or O < 1 or I < 0 or (I == 0 and T > 1):
            raise ValueError(f"{op}: a segment needs T, O, I ≥ 1, or I = 0 and T = 1: {T, I, O}")
        a_width, g_width = a_width + T * I, g_width + T * O
    if g.ndim != 3 or g.shape[2] != g_width or a.shape != (g.shape[0], a_width):
        raise ValueError(
            f"{op}: these segments need a [N, {a_width}] and g [N, C, {g_width}], "
            f"got {list(a.shape)} and {list(g.shape)}"
        )
