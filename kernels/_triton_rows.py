"""Products among the few rows of each example, which are bound by memory.

A warp streams through one example's rows with its lanes across the columns. Each pair of rows has
an accumulator of its own, so nothing crosses lanes until the end and no tensor core is needed.
"""

from collections.abc import Iterator, Sequence
from typing import no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _triton
from ._segments import locate_segments
from ._triton import IS_INTERPRETED, count_tiles, define_kernel, get_table, launch

# The most rows whose pairs' float64 accumulators fit in a thread's registers.
MAX_ROW_COUNT = 10
# Dense segments are cut into terms of this width, which several programs may then share.
_DENSE_TERM_WIDTH = 512


def list_terms(layout: Sequence[int]) -> Tensor:
    """[terms, 4]: the first column and the width in a and in g, for segments with T = 1."""

    def iterate_terms() -> Iterator[tuple[int, int, int, int]]:
        for (T, I, O), a_columns, g_columns in locate_segments(layout):
            width = O if I else _DENSE_TERM_WIDTH
            for start in range(0, O if T == 1 else 0, width):
                yield a_columns.start, I, g_columns.start + start, min(width, O - start)

    return torch.tensor(list(iterate_terms()), dtype=torch.int64).view(-1, 4)


@triton.jit
def load_term(terms, index):
    term = terms + 4 * index
    I, O = tl.load(term + 1).to(tl.int32), tl.load(term + 3).to(tl.int32)
    return tl.load(term), I, tl.load(term + 2), O


@triton.jit
def compute_scale(a, stride, I, DTYPE: tl.constexpr):
    """The squared norm of I entries of a, or 1 for a dense term."""
    total = tl.zeros((256,), DTYPE)
    for start in range(0, I, 256):
        i = start + tl.arange(0, 256)
        values = tl.load(a + i.to(tl.int64) * stride, i < I, other=0.0).to(DTYPE)
        total += values * values
    return tl.where(I > 0, tl.sum(total), 1.0)


@define_kernel("out", "a", "g")
@no_type_check
def _row_gram_kernel(
    out, a, g, terms, term_count: tl.int32, term_width: tl.int64, g_width: tl.int64,
    a_example_stride: tl.int64, a_stride: tl.int64,
    g_example_stride: tl.int64, g_output_stride: tl.int64, g_stride: tl.int64,
    N: tl.int32, C: tl.int32, DIAGONAL: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """out[split, n] = Σ |a|² g gᵀ over that split's terms. Without `terms`, g is dense."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    row_tiles = tl.cdiv(C, ROWS)
    n, first_row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * ROWS
    n, g_output_stride = n.to(tl.int64), g_output_stride.to(tl.int64)
    a += n * a_example_stride
    g += n * g_example_stride + first_row * g_output_stride

    totals = ()
    for _ in tl.static_range(ROWS if DIAGONAL else ROWS * (ROWS + 1) // 2):
        totals += (tl.zeros((WIDTH,), DTYPE),)
    for index in range(tl.program_id(1), term_count, tl.num_programs(1)):
        if terms is None:
            g_start, scale = index * term_width.to(tl.int64), 1.0
            O = tl.minimum(term_width, g_width - g_start).to(tl.int32)
        else:
            a_start, I, g_start, O = load_term(terms, index)
            scale = compute_scale(a + a_start * a_stride, a_stride, I, DTYPE)
        for start in range(0, O, WIDTH):
            o = start + tl.arange(0, WIDTH)
            pointers, rows, updated = g + (g_start + o) * g_stride, (), ()
            for c in tl.static_range(ROWS):
                mask = o < (tl.where(first_row + c < C, O, 0) if DIAGONAL else O)
                rows += (tl.load(pointers + c * g_output_stride, mask, other=0.0).to(DTYPE),)
            for c in tl.static_range(ROWS):
                for d in tl.static_range(c if DIAGONAL else 0, c + 1):
                    updated += (totals[len(updated)] + scale * rows[c] * rows[d],)
            totals = updated

    out += ((tl.program_id(1).to(tl.int64) * N + n) * C + first_row) * (1 if DIAGONAL else ROWS)
    for c in tl.static_range(ROWS):
        if DIAGONAL:
            tl.store(out + c, tl.sum(totals[c]), first_row + c < C)
        else:
            for d in tl.static_range(c + 1):
                total = tl.sum(totals[c * (c + 1) // 2 + d])
                tl.store(out + c * ROWS + d, total)
                tl.store(out + d * ROWS + c, total)


def sum_term_grams(a: Tensor, g: Tensor, layout: Sequence[int], out: Tensor) -> None:
    """Fill out [N, C], or [N, C, C] for C ≤ MAX_ROW_COUNT, from the segments with T = 1."""
    (N, C, _), diagonal = g.shape, out.ndim == 2 or g.shape[1] == 1
    if not out.numel():
        return
    # A dense width may follow the batch size, so it must not need a table.
    terms = get_table(list_terms, g.device, tuple(layout)) if a.shape[1] else None
    term_count = count_tiles(g.shape[2], _DENSE_TERM_WIDTH) if terms is None else len(terms)
    rows = min(C, MAX_ROW_COUNT)
    # The interpreter's time follows the number of steps, whatever their width.
    width = 256 if IS_INTERPRETED else 128 if rows < 4 else 32
    program_count = N * count_tiles(C, rows)
    # A program is one warp. A few terms are not worth the second launch that adds the splits.
    split_count = max(1, min(term_count // 4, 4 * _triton.TARGET_PROGRAM_COUNT // program_count))
    partial_sums = out if split_count == 1 else out.new_empty(split_count, *out.shape)
    launch(
        _row_gram_kernel, (program_count, split_count), partial_sums, a, g, terms, term_count,
        _DENSE_TERM_WIDTH, g.shape[2],
        *a.stride(), *g.stride(), N, C, diagonal, rows, width, num_warps=1,
    )  # fmt: skip
    if split_count > 1:
        torch.sum(partial_sums, 0, out=out)


def compute_row_grams(rows: Tensor, diagonal: bool, dtype: torch.dtype) -> Tensor:
    """The products [N, C, C] of each example's rows [N, C, K], or their diagonal [N, C]."""
    N, C, K = rows.shape
    if not diagonal and C > MAX_ROW_COUNT:
        rows = rows.to(dtype)
        return rows @ rows.mT
    out = rows.new_empty((N, C) if diagonal else (N, C, C), dtype=dtype)
    sum_term_grams(rows.new_empty(N, 0), rows, (1, 0, K), out)
    return out
