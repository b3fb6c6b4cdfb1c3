"""The sum of (a₁a₂ᵀ) ⊙ (g₁g₂ᵀ) over all terms, with a tile of the Gram held in registers.

A term is one pair of positions of one segment. One launch packs each side into aligned rows of the
products' dtype, and another adds up every term. Dense segments and the
backward pass are plain products, which cuBLAS computes.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _triton
from .._autotune import select_fastest
from .._chunks import split_examples
from .._library import add_lower_gram, mirror_lower, multiply_rows
from .._triton import DEPTH, Tiling, count_tiles, define_kernel, get_table, launch, multiply_tiles
from ._library_backward import cross_gram_backward
from ._triton_tables import Plan, list_columns, list_terms, plan_layout

__all__ = ["cross_gram", "cross_gram_backward"]

_PACK_ROWS, _PACK_COLUMNS = 8, 128
_MIN_TERMS_PER_PROGRAM = 8
_TILINGS = {
    torch.float32: (Tiling(64, 32, 4),),
    torch.float64: (Tiling(64, 32, 4), Tiling(64, 64, 8)),
}


@define_kernel("out", "a", "g", "sources")
def _pack_kernel(
    out, a, g, sources, a_example_stride: tl.int64, a_stride: tl.int64, g_example_stride: tl.int64,
    g_output_stride: tl.int64, g_stride: tl.int64, N: tl.int32, C: tl.int32, a_width: tl.int32,
    g_width: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out[n] joins a[n] and the C rows of g[n], with zeros where `sources` is negative."""
    width = a_width + C.to(tl.int64) * g_width
    column_tiles = tl.cdiv(width, COLUMNS)
    lanes = tl.arange(0, ROWS * COLUMNS)
    n = tl.program_id(0) // column_tiles * ROWS + lanes // COLUMNS
    columns = tl.program_id(0) % column_tiles * COLUMNS + lanes % COLUMNS
    c = tl.maximum(columns - a_width, 0) // g_width
    source = tl.load(sources + columns - c * g_width, columns < width, other=-1)
    mask, is_input = (n < N) & (source >= 0), columns < a_width
    a += n * a_example_stride + source * a_stride
    g += n * g_example_stride + c * g_output_stride + source * g_stride
    inputs = tl.load(a, mask & is_input, other=0.0).to(out.dtype.element_ty)
    outputs = tl.load(g, mask & ~is_input, other=0.0).to(out.dtype.element_ty)
    tl.store(out + n * width + columns, inputs + outputs, (n < N) & (columns < width))


def _pack(a: Tensor, g: Tensor, layout: tuple[int, ...], plan: Plan, dtype: torch.dtype) -> Tensor:
    N, C, _ = g.shape
    a_width, g_width = plan.a_width * DEPTH.value, plan.g_width * DEPTH.value
    out = g.new_empty(N, a_width + C * g_width, dtype=dtype)
    launch(
        _pack_kernel, (count_tiles(N, _PACK_ROWS) * count_tiles(out.shape[1], _PACK_COLUMNS),),
        out, a, g, get_table(list_columns, g.device, layout), *a.stride(), *g.stride(),
        N, C, a_width, g_width, _PACK_ROWS, _PACK_COLUMNS,
    )  # fmt: skip
    return out


@triton.jit
def _point_to_rows(x, rows, N, C, width, g_width):
    """The first step of rows (n, c). Rows past the end repeat the last, so loads need no mask."""
    rows = tl.minimum(rows, N * C - 1)[:, None]
    steps = rows // C * width.to(tl.int64) + rows % C * g_width
    return x + steps * DEPTH + tl.arange(0, DEPTH)[None, :]


@triton.jit
def _multiply_factors(left, right, entry):
    """The product over the steps that an entry of the table of terms names."""
    total = tl.zeros((left.shape[0], right.shape[0]), left.dtype.element_ty)
    left_start, right_start = tl.load(entry) * DEPTH, tl.load(entry + 1) * DEPTH
    for k in range(0, tl.load(entry + 2) * DEPTH, DEPTH):
        x, y = tl.load(left + (left_start + k)), tl.load(right + (right_start + k))
        total = multiply_tiles(x, y, total)
    return total


@define_kernel("terms")
def _scale_kernel(
    scales, left, right, terms, N: tl.int32, M: tl.int32, left_width: tl.int64,
    right_width: tl.int64, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """scales[term] = a₁a₂ᵀ."""
    row_tiles, column_tiles = tl.cdiv(N, ROWS), tl.cdiv(M, COLUMNS)
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    index = tl.program_id(0) // column_tiles
    rows, term = index % row_tiles * ROWS + tl.arange(0, ROWS), (index // row_tiles).to(tl.int64)
    left = _point_to_rows(left, rows, N, 1, left_width, 0)
    right = _point_to_rows(right, columns, M, 1, right_width, 0)
    scales += (term * N + rows[:, None]) * M + columns[None, :]
    mask = (rows < N)[:, None] & (columns < M)[None, :]
    tl.store(scales, _multiply_factors(left, right, terms + 6 * term), mask)


@define_kernel("terms")
def _gram_kernel(
    out, scales, left, right, terms, term_count: tl.int32, N: tl.int32, C: tl.int32, M: tl.int32,
    D: tl.int32, left_width: tl.int64, right_width: tl.int64, g_width: tl.int64,
    is_symmetric: tl.int32, accumulates: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out[split] sums that split's terms. Without `scales`, a₁a₂ᵀ is formed in registers too."""
    row_tiles, column_tiles = tl.cdiv(N * C, ROWS), tl.cdiv(M * D, COLUMNS)
    # Concurrent programs cover a nearly square region, whose operands fit in the L2 cache.
    tile = tl.program_id(0)
    i, j = tl.swizzle2d(tile // column_tiles, tile % column_tiles, row_tiles, column_tiles, 8)
    if (is_symmetric != 0) & (j * COLUMNS >= (i + 1) * ROWS):
        return
    rows, columns = i * ROWS + tl.arange(0, ROWS), j * COLUMNS + tl.arange(0, COLUMNS)
    left = _point_to_rows(left, rows, N, C, left_width, g_width)
    right = _point_to_rows(right, columns, M, D, right_width, g_width)
    rows, columns = rows[:, None], columns[None, :]

    total = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    for term in range(tl.program_id(1), term_count, tl.num_programs(1)):
        product = _multiply_factors(left, right, terms + 6 * term + 3)
        if scales is None:
            total += product * _multiply_factors(left, right, terms + 6 * term)
        else:
            n, m = tl.minimum(rows // C, N - 1), tl.minimum(columns // D, M - 1)
            total += product * tl.load(scales + (term * N.to(tl.int64) + n) * M + m)

    column_count, mask = M.to(tl.int64) * D, (rows < N * C) & (columns < M * D)
    out += tl.program_id(1) * column_count * N * C
    if accumulates != 0:
        total += tl.load(out + rows * column_count + columns, mask, other=0.0)
        tl.debug_barrier()  # the mirrored store overwrites what other threads have loaded
    if is_symmetric != 0:
        mask &= columns <= rows
        tl.store(out + columns * column_count + rows, total, mask & (columns < rows))
    tl.store(out + rows * column_count + columns, total, mask)


def _add_terms(
    sides: tuple[Tensor, Tensor], terms: Tensor, plan: Plan, out: Tensor, accumulates: bool
) -> None:
    """Write the sum of some terms of the packed sides into `out`, or add it to `out`."""
    (N, C, M, D), tilings, scales = out.shape, _TILINGS[out.dtype], None
    widths = plan.a_width + C * plan.g_width, plan.a_width + D * plan.g_width
    # The inputs' products are C·D times smaller than the Gram, so they are stored and shared.
    if C * D > 1:
        scales, tiling = out.new_empty(len(terms), N, M), tilings[0]
        grid = (len(terms) * tiling.count_tiles(N, M),)
        launch(_scale_kernel, grid, scales, *sides, terms, N, M, *widths, **tiling.get_options())

    is_symmetric = sides[0] is sides[1]

    def run(tiling: Tiling, target: Tensor) -> None:
        tile_count = tiling.count_tiles(N * C, M * D)
        split_count = _triton.TARGET_PROGRAM_COUNT // (2 * tile_count)
        split_count = max(1, min(split_count, len(terms) // _MIN_TERMS_PER_PROGRAM))
        sums = target if split_count == 1 else out.new_empty(split_count, *out.shape)
        launch(
            _gram_kernel, (tile_count, split_count), sums, scales, *sides, terms, len(terms),
            N, C, M, D, *widths, plan.g_width, int(is_symmetric),
            int(accumulates and split_count == 1), **tiling.get_options(),
        )  # fmt: skip
        if split_count > 1:
            (target if accumulates else target.zero_()).add_(sums.sum(0))
            if is_symmetric:
                mirror_lower(matrix := target.view(N * C, M * D), matrix)

    def run_timed(tiling: Tiling) -> None:
        run(tiling, out.clone() if accumulates else out)

    run(select_fastest("gram", (out, sides[0], is_symmetric), tilings, run_timed), out)


def _add_dense(g1: Tensor, g2: Tensor | None, out: Tensor) -> None:
    """Add g₁g₂ᵀ to out [N·C, M·D], or without g2 to its lower triangle, by chunks of columns."""
    sides = [g.movedim(2, 0) for g in (g1, g2) if g is not None]
    for chunks in split_examples(sum(out.shape), *sides):
        rows = [chunk.movedim(0, 2).to(out.dtype).flatten(0, 1) for chunk in chunks]
        if g2 is None:
            add_lower_gram(rows[0], out)
        else:
            out += multiply_rows(*rows)


def cross_gram(
    a1: Tensor,
    g1: Tensor,
    a2: Tensor | None,
    g2: Tensor | None,
    layout: Sequence[int],
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    if not out.numel():
        return
    layout = tuple(layout)
    plan = plan_layout(layout)
    if plan.dense_columns:
        matrix = out.zero_().flatten(2).flatten(0, 1)
        for columns in plan.dense_columns:
            _add_dense(g1[..., columns], None if g2 is None else g2[..., columns], matrix)
        if g2 is None and not plan.term_count:
            mirror_lower(matrix, matrix)
    if plan.term_count:
        left = _pack(a1, g1, layout, plan, dtype)
        right = left if a2 is None or g2 is None else _pack(a2, g2, layout, plan, dtype)
        terms, (N, C, M, D) = get_table(list_terms, out.device, layout), out.shape
        for index, (chunk,) in enumerate(split_examples(N * M * (C * D > 1), terms)):
            _add_terms((left, right), chunk, plan, out, bool(index or plan.dense_columns))
