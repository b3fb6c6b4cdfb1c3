"""Float64 moments of unfolded patches.

Wide moments are cuBLAS products of a float64 copy. Narrow ones are bound by memory, so a kernel
widens the patches in registers instead.
"""

from math import prod
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .. import _triton
from .._autotune import run_fastest
from .._chunks import split_examples, sum_in_chunks
from .._convolution import Convolution
from .._library import add_lower_gram, mirror_lower
from .._triton import DEPTH, Tiling, count_tiles, define_kernel, fit_tile, launch, multiply_tiles
from .._triton_operands import align_stride, as_operand, get_patches, load_tile, point_to_tile
from .._triton_patches import unfold_patches
from .._triton_rows import MAX_ROW_COUNT, compute_row_grams

# The fewest steps that are worth a program of their own.
_MIN_STEP_COUNT = 8


@define_kernel()
def _moments_kernel(
    out, a, example_stride: tl.int64, output_stride: tl.int64, group_stride: tl.int64,
    stride: tl.int64, depth: tl.int32, IS_ROW_MAJOR: tl.constexpr,
    groups: tl.int32, I: tl.int32, total_step_count: tl.int64, steps_per_program: tl.int64,
    IS_SINGLE_TILE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out[split, group] gets the tiles of one triangle, summed over that split's steps."""
    tile_count = tl.cdiv(I, ROWS)
    j, index = tl.program_id(0) % tile_count, tl.program_id(0) // tile_count
    i, index = index % tile_count, index // tile_count
    if j > i:
        return
    rows, columns = i * ROWS + tl.arange(0, ROWS), j * COLUMNS + tl.arange(0, COLUMNS)
    a += index % groups * align_stride(group_stride, a)
    left_tile = point_to_tile(a, rows, 1, I, output_stride, stride, depth, IS_ROW_MAJOR)
    right_tile = point_to_tile(a, columns, 1, I, output_stride, stride, depth, IS_ROW_MAJOR)

    first_step, steps_per_example = index // groups * steps_per_program, tl.cdiv(depth, DEPTH)
    example_stride = align_stride(example_stride, a)
    offset = first_step // steps_per_example * example_stride
    start = (first_step % steps_per_example).to(tl.int32) * DEPTH
    total = tl.zeros((ROWS, COLUMNS), tl.float64)
    for _ in range(tl.minimum(steps_per_program, total_step_count - first_step).to(tl.int32)):
        left = load_tile(left_tile, offset, start)
        right = left if IS_SINGLE_TILE else load_tile(right_tile, offset, start)
        total = multiply_tiles(left, right, total)
        is_complete = start + DEPTH >= depth
        offset += tl.where(is_complete, example_stride, 0)
        start = tl.where(is_complete, 0, start + DEPTH)
    out += (index.to(tl.int64) * I + rows[:, None]) * I + columns[None, :]
    tl.store(out, total, (rows < I)[:, None] & (columns < I)[None, :])


def _compute_with_kernel(a: Tensor, convolution: Convolution) -> Tensor:
    patches = get_patches(a, convolution)
    N, _, groups, I, _ = patches.shape
    if I <= MAX_ROW_COUNT:
        grams = compute_row_grams(patches.flatten(0, 2), False, torch.float64)
        return grams.view(N, groups, I, I).sum(0)
    operand, size = as_operand(patches), fit_tile(I, 64)
    tiling, side = Tiling(size, size, 8 if size == 64 else 1), count_tiles(I, size)
    step_count = N * count_tiles(operand.depth, DEPTH.value)
    program_count = _triton.TARGET_PROGRAM_COUNT * 2 // tiling.warp_count
    split_count = count_tiles(program_count, groups * side * (side + 1) // 2)
    steps_per_program = max(_MIN_STEP_COUNT, count_tiles(step_count, split_count))
    split_count = count_tiles(step_count, steps_per_program)
    partial_sums = a.new_empty(split_count, groups, I, I, dtype=torch.float64)
    launch(
        _moments_kernel, (split_count * groups * side**2,), partial_sums, *operand,
        groups, I, step_count, steps_per_program, side == 1, **tiling.get_options(),
    )  # fmt: skip
    return partial_sums.sum(0)


def _compute_with_cublas(a: Tensor, convolution: Convolution) -> Tensor:
    groups, I, T = convolution.groups, convolution.inputs(a), prod(convolution.positions(a))
    total = a.new_zeros(groups, I, I, dtype=torch.float64)
    for (chunk,) in split_examples(groups * I * T, a):
        if convolution.is_pointwise and chunk.stride(1) == 1:
            rows = chunk.movedim(1, -1).double().reshape(-1, groups * I).T
        else:
            rows = total.new_empty(groups * I, len(chunk), T)
            unfold_patches(chunk, convolution, rows.transpose(0, 1))
        add_lower_gram(rows.reshape(groups, I, -1).squeeze(0), total.squeeze(0))
    return total


def factor_moments(a: Tensor, *args: Any) -> None:
    convolution, out = Convolution(*args[:-1]), args[-1]
    if not a.numel():
        out.zero_()
        return
    # Triton's float64 product takes no half-precision operands.
    a, I = a.float() if a.itemsize == 2 else a, out.shape[1]
    entry_count = 0 if convolution.is_pointwise else len(out) * I * prod(convolution.positions(a))

    def run(method: str) -> Tensor:
        if method == "cublas":
            return _compute_with_cublas(a, convolution)
        return sum_in_chunks(lambda chunk: _compute_with_kernel(chunk, convolution), entry_count, a)

    methods = ("kernel",) if I <= 32 else ("kernel", "cublas") if I <= 1024 else ("cublas",)
    mirror_lower(run_fastest("moments", (a, *convolution), methods, run), out)
