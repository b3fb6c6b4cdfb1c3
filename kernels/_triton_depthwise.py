"""The blocks of a depthwise convolution, which are too small for tensor cores."""

from typing import no_type_check

import triton.language as tl
from torch import Tensor

from ._convolution import Convolution
from ._triton import count_tiles, define_kernel, fit_tile, launch
from ._triton_patches import get_patch_offsets

# Taps that one program accumulates.
_MAX_TAPS = 9


def is_depthwise(a: Tensor, convolution: Convolution) -> bool:
    return a.shape[1] == convolution.groups > 1


@define_kernel("out", "a", "g")
@no_type_check
def _depthwise_kernel(
    out, a, g, entry_offsets, position_offsets, a_stride: tl.int64, g_example_stride: tl.int64,
    g_output_stride: tl.int64, g_channel_stride: tl.int64, g_position_stride: tl.int64,
    C: tl.int32, O: tl.int32, I: tl.int32, T: tl.int32, multiplier: tl.int32,
    CHANNELS_LAST: tl.constexpr, TAPS: tl.constexpr, CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
):  # fmt: skip
    """The tile is one-dimensional, so that adjacent lanes follow g's contiguous axis."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    tap_tiles, channel_tiles = tl.cdiv(I, TAPS), tl.cdiv(O, CHANNELS)
    first_tap, index = tl.program_id(0) % tap_tiles * TAPS, tl.program_id(0) // tap_tiles
    c, index = index % C, index // C
    first_channel, n = index % channel_tiles * CHANNELS, index // channel_tiles
    lanes = tl.arange(0, CHANNELS * POSITIONS)
    o = first_channel + (lanes % CHANNELS if CHANNELS_LAST else lanes // POSITIONS)
    t = lanes // CHANNELS if CHANNELS_LAST else lanes % POSITIONS
    n, c, g_position_stride = n.to(tl.int64), c.to(tl.int64), g_position_stride.to(tl.int64)
    g += n * g_example_stride + c * g_output_stride + o.to(tl.int64) * g_channel_stride
    a += n * a_stride + tl.load(entry_offsets + o // multiplier * I, o < O, other=0)

    totals, tap_offsets = (), ()
    for tap in tl.static_range(TAPS):
        totals += (tl.zeros((CHANNELS * POSITIONS,), DTYPE),)
        tap_offsets += (tl.load(entry_offsets + tl.minimum(first_tap + tap, I - 1)),)
    for start in range(0, T, POSITIONS):
        mask = (o < O) & (start + t < T)
        gradients = tl.load(g + (start + t) * g_position_stride, mask, other=0.0).to(DTYPE)
        corners = a + tl.load(position_offsets + start + t, mask, other=0)
        updated = ()
        for tap in tl.static_range(TAPS):
            inputs = tl.load(corners + tap_offsets[tap], mask, other=0.0).to(DTYPE)
            updated += (totals[tap] + gradients * inputs,)
        totals = updated

    channels = first_channel + tl.arange(0, CHANNELS)
    out += ((n * C + c) * O + channels) * I + first_tap
    for tap in tl.static_range(TAPS):
        if CHANNELS_LAST:
            sums = tl.sum(tl.reshape(totals[tap], (POSITIONS, CHANNELS)), 0)
        else:
            sums = tl.sum(tl.reshape(totals[tap], (CHANNELS, POSITIONS)), 1)
        tl.store(out + tap, sums, channels < tl.where(first_tap + tap < I, O, 0))


def form_depthwise_block(a: Tensor, g: Tensor, convolution: Convolution, out: Tensor) -> Tensor:
    """Fill and return out [N, C, O, I]."""
    g, (N, C, O, I) = g.flatten(3), out.shape
    channels_last, taps = g.stride(2) == 1, min(I, _MAX_TAPS)
    # All C outputs read a, so it takes g's memory format.
    a = a.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else a.contiguous()
    channels = fit_tile(O, 32) if channels_last else 8
    launch(
        _depthwise_kernel, (N * C * count_tiles(O, channels) * count_tiles(I, taps),),
        out, a, g, *get_patch_offsets(a, convolution), a.stride(0), *g.stride(),
        C, O, I, g.shape[3], O // convolution.groups,
        channels_last, taps, channels, (1024 if taps == 1 else 256) // channels,
    )  # fmt: skip
    return out
