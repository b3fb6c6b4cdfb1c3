"""The packed rows that the Triton cross Gram reads, and its terms, as index tables.

A packed row holds the inputs of every factored segment and then its gradients, with each position
padded to whole steps of DEPTH columns.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._segments import locate_segments
from .._triton import DEPTH, count_tiles


class Plan(NamedTuple):
    """The packed widths of a and of one row of g in steps, and g's dense columns."""

    a_width: int
    g_width: int
    term_count: int
    dense_columns: tuple[slice, ...]


def _iterate_factors(layout: tuple[int, ...], factor: int) -> Iterator[tuple[int, int, int, int]]:
    """For a (`factor` 0) or g (1), each factored segment's T, width, steps and first column."""
    for segment, *columns in locate_segments(layout):
        if segment.inputs:
            width = segment[1 + factor]
            yield segment.positions, width, count_tiles(width, DEPTH.value), columns[factor].start


@lru_cache(maxsize=1024)
def plan_layout(layout: tuple[int, ...]) -> Plan:
    a_width, g_width = (
        sum(T * step_count for T, _, step_count, _ in _iterate_factors(layout, factor))
        for factor in (0, 1)
    )
    term_count = sum(T * T for T, *_ in _iterate_factors(layout, 0))
    dense = (columns for segment, _, columns in locate_segments(layout) if not segment.inputs)
    return Plan(a_width, g_width, term_count, tuple(dense))


def list_columns(layout: tuple[int, ...]) -> Tensor:
    """The column of a or g that each column of a packed row copies, or −1 for padding."""
    parts = [
        F.pad(start + torch.arange(T * width).view(T, width), (0, -width % DEPTH.value), value=-1)
        for factor in (0, 1)
        for T, width, _, start in _iterate_factors(layout, factor)
    ]
    return torch.cat([part.flatten() for part in parts])


def list_terms(layout: tuple[int, ...]) -> Tensor:
    """[terms, 2, 3]: for a and for g, the first step in either side's row, and the step count."""
    factors, offset = [], 0
    for factor in (0, 1):
        parts = []
        for T, _, step_count, _ in _iterate_factors(layout, factor):
            starts = offset + step_count * torch.arange(T)
            parts.append(F.pad(torch.cartesian_prod(starts, starts), (0, 1), value=step_count))
            offset += T * step_count
        factors.append(torch.cat(parts))
    return torch.stack(factors, 1).int()
