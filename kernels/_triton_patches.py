"""Copying a convolution's patches out of its input, and adding their gradients back.

Index tables hold the geometry, so one compiled kernel serves every layer and does not divide.
"""

from collections.abc import Sequence
from math import prod
from operator import mul

import torch
import triton.language as tl
from torch import Tensor

from ._convolution import Convolution
from ._triton import count_tiles, define_kernel, fit_tile, get_table, launch

_UNFOLD_TILE_SIZE, _FOLD_TILE_SIZE = 2048, 512


def _list_offsets(sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    """The offset of each entry of a strided view, in row-major order."""
    offsets = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(sizes, strides, strict=True):
        offsets = offsets[..., None] + torch.arange(size) * stride
    return offsets.flatten()


def get_patch_offsets(a: Tensor, convolution: Convolution) -> tuple[Tensor, Tensor]:
    """Within an example of a, the offsets of a patch's entries and those of the T patches."""
    kernel_size, stride, dilation, _ = convolution
    channel_stride, *strides = a.stride()[1:]
    entries = (a.shape[1], *kernel_size), (channel_stride, *map(mul, dilation, strides))
    corners = tuple(convolution.positions(a)), tuple(map(mul, stride, strides))
    return get_table(_list_offsets, a.device, *entries), get_table(
        _list_offsets, a.device, *corners
    )


@define_kernel("out", "a", "entry_offsets", "position_offsets")
def _unfold_kernel(
    out, a, entry_offsets, position_offsets, a_stride: tl.int64, out_example_stride: tl.int64,
    out_row_stride: tl.int64, row_count: tl.int32, T: tl.int32, width: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column_tiles, row_tiles = tl.cdiv(width, COLUMNS), tl.cdiv(row_count, ROWS)
    tile = tl.program_id(0) // column_tiles
    n = (tile // row_tiles).to(tl.int64)
    # In a two-dimensional gather, Triton 3.6 would put adjacent lanes on different rows.
    lanes = tl.arange(0, ROWS * COLUMNS)
    rows = tile % row_tiles * ROWS + lanes // COLUMNS
    t = tl.program_id(0) % column_tiles * COLUMNS + lanes % COLUMNS
    offsets = tl.load(entry_offsets + rows, rows < row_count) + tl.load(position_offsets + t, t < T)
    values = tl.load(a + n * a_stride + offsets, (rows < row_count) & (t < T), other=0.0)
    out += n * out_example_stride + rows.to(tl.int64) * out_row_stride + t
    tl.store(out, values, (rows < row_count) & (t < width))


def unfold_patches(a: Tensor, convolution: Convolution, out: Tensor) -> None:
    """Fill out [N, groups·I, width], whose rows are contiguous, with T patches and then zeros."""
    # The lanes of a warp read along the last axis.
    a = a if a.stride(-1) == 1 else a.contiguous()
    entry_offsets, position_offsets = get_patch_offsets(a, convolution)
    N, row_count, width = out.shape
    columns = fit_tile(width, 128, 32)
    rows = _UNFOLD_TILE_SIZE // columns
    launch(
        _unfold_kernel, (N * count_tiles(row_count, rows) * count_tiles(width, columns),),
        out, a, entry_offsets, position_offsets, a.stride(0), *out.stride()[:2],
        row_count, len(position_offsets), width, rows, columns,
    )  # fmt: skip


def _list_sources(size: tuple[int, ...], *geometry: tuple[int, ...]) -> Tensor:
    """[taps, prod(size)]: the entry of a channel's patches [taps, T] that holds a pixel, or −1."""
    pixels = Convolution(*geometry, 1).unfolded(torch.arange(prod(size)).view(1, 1, *size))[0, 0]  # type: ignore[call-arg, arg-type]
    sources = torch.full((len(pixels), prod(size)), -1)
    return sources.scatter_(1, pixels, torch.arange(pixels.numel()).view(pixels.shape))


@define_kernel("out")
def _fold_kernel(
    out, patches, sources, tap_count: tl.int32, pixel_count: tl.int64, patch_stride: tl.int64,
    count: tl.int64, TILE: tl.constexpr,
):  # fmt: skip
    """Each entry of out gathers from the patches that cover it, so no two programs collide."""
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    patches += index // pixel_count * patch_stride
    sources += index % pixel_count
    total = tl.zeros((TILE,), out.dtype.element_ty)
    for _ in range(tap_count):
        source = tl.load(sources, index < count, other=-1)
        total += tl.load(patches + source, source >= 0, other=0.0)
        sources += pixel_count
    tl.store(out + index, total, index < count)


def fold_patches(patches: Tensor, convolution: Convolution, out: Tensor) -> None:
    """The transpose of `unfold_patches`, from contiguous patches to a contiguous out."""
    sources = get_table(_list_sources, out.device, out.shape[2:], *map(tuple, convolution[:3]))
    launch(
        _fold_kernel, (count_tiles(out.numel(), _FOLD_TILE_SIZE),), out, patches, sources,
        *sources.shape, len(sources) * patches.shape[-1], out.numel(), _FOLD_TILE_SIZE,
    )  # fmt: skip
