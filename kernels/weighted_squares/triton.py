"""Tiles of J are squared, weighted and summed along their rows in registers."""

from typing import Any

import torch
from torch import Tensor

from .._chunks import split_examples
from .._convolution import Convolution
from ..form_block.triton import count_scratch_entries, reduce_blocks


def weighted_squares(a: Tensor, g: Tensor, weights: Tensor | None, *args: Any) -> None:
    """Without `weights`, every weight is 1."""
    convolution, out = Convolution(*args[:-1]), args[-1]
    if not (a.numel() and g.numel()):
        out.zero_()
        return
    weights = None if weights is None else weights.contiguous()
    # One partial sum for each row of each tile, which is at least 64 columns wide or the only one.
    partial_count = g.shape[1] * g.shape[2] * (convolution.inputs(a) // 64 + 1)
    for chunk in split_examples(
        count_scratch_entries(a, g, convolution) + partial_count, a, g, out
    ):
        partial_sums = reduce_blocks(
            chunk[0], chunk[1], convolution, "weighted_squares", None, weights
        )
        torch.sum(partial_sums, (2, 3), out=chunk[2])
