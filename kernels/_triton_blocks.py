"""The blocks J[n] = g[n] patches[n]ᵀ on tensor cores, stored or reduced tile by tile.

The C outputs of an example are folded into a tile's rows, so they share its patches and a narrow
layer still fills the tile. A program runs one pipelined loop over the steps of several examples,
since the reduction over positions alone may be only one step long.
"""

from typing import Literal

import triton.language as tl
from torch import Tensor

from . import _triton
from ._autotune import run_fastest
from ._op import allocate_like
from ._triton import DEPTH, Tiling, count_tiles, define_kernel, fit_tile, launch, multiply_tiles
from ._triton_operands import Operand, align_stride, load_tile, point_to_tile

Epilogue = Literal["store", "squared_sum", "weighted_squares"]

# The most squares that one float32 accumulator adds.
MAX_EXAMPLES_PER_PROGRAM = 64


@define_kernel()
def _block_kernel(
    out, weights,
    g, g_example_stride: tl.int64, g_output_stride: tl.int64, g_group_stride: tl.int64,
    g_stride: tl.int64, g_depth: tl.int32, G_IS_ROW_MAJOR: tl.constexpr,
    a, a_example_stride: tl.int64, a_output_stride: tl.int64, a_group_stride: tl.int64,
    a_stride: tl.int64, a_depth: tl.int32, A_IS_ROW_MAJOR: tl.constexpr,
    N: tl.int32, C: tl.int32, groups: tl.int32, O: tl.int32, I, examples_per_program: tl.int32,
    EPILOGUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The last axis of out [N or splits, C, groups, O, ·] runs over I or over its tiles."""
    column_tiles, row_tiles = tl.cdiv(I, COLUMNS), tl.cdiv(C * O, ROWS)
    column_tile, index = tl.program_id(0) % column_tiles, tl.program_id(0) // column_tiles
    rows, index = index % row_tiles * ROWS + tl.arange(0, ROWS), index // row_tiles
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    group, split = index % groups, index // groups
    g += group * align_stride(g_group_stride, g)
    a += group * align_stride(a_group_stride, a)
    g_tile = point_to_tile(g, rows, C, O, g_output_stride, g_stride, g_depth, G_IS_ROW_MAJOR)
    a_tile = point_to_tile(a, columns, 1, I, a_output_stride, a_stride, a_depth, A_IS_ROW_MAJOR)
    g_example_stride, a_example_stride = (
        align_stride(g_example_stride, g),
        align_stride(a_example_stride, a),
    )
    out_rows = ((rows // O * groups + group) * O + rows % O).to(tl.int64)
    out_row_count = C.to(tl.int64) * groups * O
    mask = (rows < C * O)[:, None] & (columns < I)[None, :]

    block, total = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    if EPILOGUE == "weighted_squares":
        out += out_rows * column_tiles + column_tile
        if weights is not None:
            weight_rows = (group * O + rows % O).to(tl.int64)
            scales = tl.load(weights + weight_rows[:, None] * I + columns[None, :], mask, other=0.0)
    else:
        out += out_rows[:, None] * I + columns[None, :]

    n, start, depth = split * examples_per_program, 0, tl.minimum(g_depth, a_depth)
    for _ in range(tl.minimum(examples_per_program, N - n) * tl.cdiv(depth, DEPTH)):
        left = load_tile(g_tile, n * g_example_stride, start)
        block = multiply_tiles(left, load_tile(a_tile, n * a_example_stride, start), block)
        is_complete = start + DEPTH >= depth
        if is_complete:
            if EPILOGUE == "store":
                tl.store(out + n * out_row_count * I, block, mask)
            elif EPILOGUE == "squared_sum":
                total += block * block
            else:
                squares = block * block if weights is None else block * block * scales
                tl.store(out + n * out_row_count * column_tiles, tl.sum(squares, 1), rows < C * O)
            block = tl.zeros((ROWS, COLUMNS), tl.float32)
        n, start = n + is_complete.to(tl.int32), tl.where(is_complete, 0, start + DEPTH)
    if EPILOGUE == "squared_sum":
        tl.store(out + split * out_row_count * I, total, mask)


def _list_tilings(row_count: int, I: int) -> tuple[Tiling, ...]:
    rows, columns = fit_tile(row_count, 64), fit_tile(I, 64)
    larger = [Tiling(128, columns, 8)] if row_count > 64 else []
    return Tiling(rows, columns, 4), *larger


def compute_blocks(
    g: Operand,
    patches: Operand,
    epilogue: Epilogue,
    out: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Multiply g [N, C, groups, O, T] by patches [N, 1, groups, I, T], and apply an epilogue.

    Returns:
        For "store", `out` [N, C, groups·O, I]. For "squared_sum", partial sums [S, C, groups·O, I]
        over examples. For "weighted_squares", partial sums [N, C, groups·O, S] over columns.
    """
    (N, C, groups, O, _), I = g.tensor.shape, patches.tensor.shape[3]

    def run(tiling: Tiling) -> Tensor:
        column_tiles = count_tiles(I, tiling.columns)
        tile_count = groups * count_tiles(C * O, tiling.rows) * column_tiles
        example_count = N * tile_count // _triton.TARGET_PROGRAM_COUNT
        example_count = max(1, min(example_count, MAX_EXAMPLES_PER_PROGRAM))
        split_count, result = count_tiles(N, example_count), out
        if result is None:
            count, width = (split_count, I) if epilogue == "squared_sum" else (N, column_tiles)
            result = allocate_like(g.tensor, count, C, groups * O, width)
        launch(
            _block_kernel, (tile_count * split_count,), result, weights, *g, *patches,
            N, C, groups, O, I, example_count, epilogue, **tiling.get_options(),
        )  # fmt: skip
        return result

    key = g.tensor, patches.tensor, epilogue
    return run_fastest("blocks", key, _list_tilings(C * O, I), run)
