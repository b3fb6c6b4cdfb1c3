"""Operands of the matrix kernels, which load nothing but aligned 16-byte vectors.

An operand is a tensor [N, C, groups, R, K]: for each example and group, a matrix of C·R rows whose
reduction runs along K. It is contiguous along K or along R, so that both of torch's memory formats
are read in place. Any other tensor is copied.
"""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ._convolution import Convolution
from ._triton import DEPTH
from ._triton_patches import unfold_patches


class Operand(NamedTuple):
    """`stride` is that of R if the tensor is contiguous along K, and otherwise that of K."""

    tensor: Tensor
    example_stride: int
    output_stride: int
    group_stride: int
    stride: int
    depth: int
    is_row_major: bool


def _match_layout(x: Tensor) -> Operand | None:
    width, sizes, strides = 16 // x.itemsize, x.shape, x.stride()
    if x.data_ptr() % 16:
        return None
    for axis in (3, 4):
        other_strides = (strides[dim] for dim in range(5) if dim != axis and sizes[dim] > 1)
        if strides[axis] == 1 and not any(n % width for n in (sizes[axis], *other_strides)):
            return Operand._make((x, *strides[:3], strides[7 - axis], sizes[4], axis == 4))
    return None


def _pad_depth(depth: int, x: Tensor) -> int:
    return depth + -depth % (16 // x.itemsize)


def as_operand(x: Tensor) -> Operand:
    """x [N, C, groups, R, K], or a copy with rows that zeros pad to 16 bytes."""
    if operand := _match_layout(x):
        return operand
    padded = x.new_zeros(*x.shape[:4], _pad_depth(x.shape[4], x))
    padded[..., : x.shape[4]].copy_(x)
    return Operand._make((padded, *padded.stride()[:4], padded.shape[4], True))


def view_gradients(g: Tensor, groups: int) -> Tensor:
    """g [N, C, O, *positions] as [N, C, groups, O / groups, T]."""
    return g.reshape(*g.shape[:2], groups, g.shape[2] // groups, -1)


def get_patches(a: Tensor, convolution: Convolution) -> Tensor:
    """The patches [N, 1, groups, I, T] of a, perhaps followed by zeros along T."""
    shape = len(a), 1, convolution.groups, convolution.inputs(a)
    if convolution.is_pointwise:
        return a.reshape(*shape, -1)
    patches = a.new_empty(*shape, _pad_depth(prod(convolution.positions(a)), a))
    unfold_patches(a, convolution, patches.view(len(a), -1, patches.shape[4]))
    return patches


def unify_dtypes(a: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Tensor cores multiply half-precision factors only if both have the same dtype."""
    return (a, g) if a.dtype == g.dtype else (a.float(), g.float())


@triton.jit
def _align(size, x):
    """`size`, which the compiler then knows to be a whole number of x's 16-byte vectors."""
    WIDTH: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    return size // WIDTH * WIDTH


@triton.jit
def align_stride(stride, x):
    return _align(stride.to(tl.int64), x)


@triton.jit
def point_to_tile(x, rows, C, R, output_stride, stride, depth, IS_ROW_MAJOR: tl.constexpr):
    """Describe the first [len(rows), DEPTH] tile of the matrix at x, for `load_tile`."""
    k = tl.arange(0, DEPTH)[None, :]
    rows, stride, output_stride = (
        rows[:, None],
        align_stride(stride, x),
        align_stride(output_stride, x),
    )
    if IS_ROW_MAJOR:
        pointers = x + (rows // R * output_stride + rows % R * stride) + k
        depth, step = _align(depth, x), 1
    else:
        R, step = _align(R, x), stride
        pointers = x + (rows // R * output_stride + rows % R) + k * stride
    return pointers, rows < C * R, depth, step


@triton.jit
def load_tile(tile, offset, start):
    """Columns `start` to `start` + DEPTH of a tile's rows, in the matrix `offset` entries on."""
    pointers, row_mask, depth, step = tile
    mask = row_mask & (tl.arange(0, DEPTH)[None, :] < depth - start)
    return tl.load(pointers + (offset + start * step), mask, other=0.0)
