"""The choice between the two algorithms for ‖J[n, c]‖², shared by all three forms."""

from math import prod

from torch import Tensor

from .._convolution import Convolution

# The Grams' triangle is covered by whole tiles, which adds about this many columns to each row.
_TILE_OVERHEAD = 16


def should_use_grams(a: Tensor, g: Tensor, convolution: Convolution) -> bool:
    """Whether the T × T Grams of the factors take fewer multiply-adds than the block.

    For one example the C blocks take C·O·I·T. The Grams take T² / 2 dot products of length I for
    each group's patches, which all C outputs share, and as many of length O for each output.
    """
    C, O = g.shape[1:3]
    T, I = prod(g.shape[3:]), convolution.inputs(a)
    return (T + _TILE_OVERHEAD) * (convolution.groups * I + C * O) < 2 * C * O * I
