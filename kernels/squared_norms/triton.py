"""A tile of the inputs' T × T Gram stays in registers, and multiplies each output's tile."""

from math import prod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._chunks import split_examples
from .._convolution import Convolution
from .._triton import DEPTH, Tiling, define_kernel, launch, multiply_tiles
from .._triton_operands import (
    Operand,
    align_stride,
    as_operand,
    get_patches,
    load_tile,
    point_to_tile,
    unify_dtypes,
    view_gradients,
)
from .._triton_rows import sum_term_grams
from ..form_block.triton import count_scratch_entries
from ..weighted_squares.triton import weighted_squares
from .route import should_use_grams

_TILINGS = {torch.float32: Tiling(64, 64, 4), torch.float64: Tiling(64, 64, 8)}


@triton.jit
def _compute_gram(
    x, rows, columns, T, stride, depth, IS_ROW_MAJOR: tl.constexpr, DTYPE: tl.constexpr
):
    left = point_to_tile(x, rows, 1, T, stride, stride, depth, IS_ROW_MAJOR)
    right = point_to_tile(x, columns, 1, T, stride, stride, depth, IS_ROW_MAJOR)
    total = tl.zeros((rows.shape[0], columns.shape[0]), DTYPE)
    for start in range(0, depth, DEPTH):
        total = multiply_tiles(load_tile(left, 0, start), load_tile(right, 0, start), total)
    return total


@define_kernel()
def _norm_kernel(
    out,
    g, g_example_stride: tl.int64, g_output_stride: tl.int64, g_group_stride: tl.int64,
    g_stride: tl.int64, O: tl.int32, G_IS_ROW_MAJOR: tl.constexpr,
    a, a_example_stride: tl.int64, a_output_stride: tl.int64, a_group_stride: tl.int64,
    a_stride: tl.int64, I: tl.int32, A_IS_ROW_MAJOR: tl.constexpr,
    C: tl.int32, groups: tl.int32, T: tl.int32, a_row_count: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out [N, groups, tiles, tiles, C] gets the sums of the tiles of one triangle, and zeros."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    tile_count = tl.cdiv(T, ROWS)
    j, index = tl.program_id(0) % tile_count, tl.program_id(0) // tile_count
    i, index = index % tile_count, index // tile_count
    group, n = index % groups, index // groups
    if j > i:
        return
    rows, columns = i * ROWS + tl.arange(0, ROWS), j * COLUMNS + tl.arange(0, COLUMNS)
    a += n * align_stride(a_example_stride, a) + group * align_stride(a_group_stride, a)
    g += n * align_stride(g_example_stride, g) + group * align_stride(g_group_stride, g)
    inputs = _compute_gram(a, rows, columns, a_row_count, a_stride, I, A_IS_ROW_MAJOR, DTYPE)
    for c in range(C):
        output = g + c * align_stride(g_output_stride, g)
        outputs = _compute_gram(output, rows, columns, T, g_stride, O, G_IS_ROW_MAJOR, DTYPE)
        total = tl.sum(inputs * outputs) * tl.where(i == j, 1, 2)
        tl.store(out + tl.program_id(0).to(tl.int64) * C + c, total)


def _sum_grams(g: Operand, patches: Operand, out: Tensor) -> None:
    """From g [N, C, groups, T, O] and patches [N, 1, groups, T or more, I]."""
    N, C, groups, T, _ = g.tensor.shape
    tiling = _TILINGS[out.dtype]
    tile_count = groups * tiling.count_tiles(T, T)
    partial_sums = out.new_zeros(N, tile_count, C)
    launch(
        _norm_kernel, (N * tile_count,), partial_sums, *g, *patches,
        C, groups, T, patches.tensor.shape[3], **tiling.get_options(),
    )  # fmt: skip
    torch.sum(partial_sums, 1, out=out)


def squared_norms(a: Tensor, g: Tensor, *args: Any) -> None:
    convolution, out = Convolution(*args[:-1]), args[-1]
    if not (a.numel() and g.numel()):
        out.zero_()
        return
    if prod(a.shape[2:]) == prod(convolution.kernel_size) == convolution.groups == 1:
        sum_term_grams(a.flatten(1), g.flatten(2), (1, a.shape[1], g.shape[2]), out)
        return
    if not should_use_grams(a, g, convolution):
        weighted_squares(a, g, None, *args)
        return
    entry_count = count_scratch_entries(a, g, convolution)
    for a_chunk, g_chunk, out_chunk in split_examples(entry_count, *unify_dtypes(a, g), out):
        patches = get_patches(a_chunk, convolution)
        gradients = view_gradients(g_chunk, convolution.groups)
        _sum_grams(as_operand(gradients.mT), as_operand(patches.mT), out_chunk)
    out.clamp_(min=0)
