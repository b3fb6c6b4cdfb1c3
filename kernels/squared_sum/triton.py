"""Tiles of J are squared and added in registers, and the chunks' sums are added in float64."""

from math import prod
from typing import Any

from torch import Tensor

from .._chunks import sum_in_chunks
from .._convolution import Convolution
from .._triton_blocks import MAX_EXAMPLES_PER_PROGRAM
from ..form_block.triton import count_scratch_entries, reduce_blocks


def squared_sum(a: Tensor, g: Tensor, *args: Any) -> None:
    convolution, out = Convolution(*args[:-1]), args[-1]
    if not (a.numel() and g.numel()):
        out.zero_()
        return

    def sum_chunk(a: Tensor, g: Tensor) -> Tensor:
        # torch sums in a tree, so one chunk needs no more than the blocks' precision.
        return reduce_blocks(a, g, convolution, "squared_sum").sum((0, 1)).double()

    partial_count = g.shape[1] * prod(out.shape) // MAX_EXAMPLES_PER_PROGRAM
    out.copy_(
        sum_in_chunks(sum_chunk, count_scratch_entries(a, g, convolution) + partial_count, a, g)
    )
