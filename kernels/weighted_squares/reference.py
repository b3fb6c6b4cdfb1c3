from math import prod
from typing import Any

from torch import Tensor

from .._chunks import concatenate_chunks
from .._convolution import Convolution
from ..form_block.reference import form_block


def weighted_squares(a: Tensor, g: Tensor, weights: Tensor, *geometry: Any) -> Tensor:
    def reduce_chunk(a: Tensor, g: Tensor) -> Tensor:
        # `sum` is pairwise. A float32 matrix-vector product over 10⁶ entries is 10⁻⁴ off.
        return form_block(a, g, *geometry).square().mul(weights).sum((2, 3))

    convolution = Convolution(*geometry)
    row_count = prod(g.shape[1:3]) + convolution.groups * prod(g.shape[3:])
    return concatenate_chunks(reduce_chunk, row_count * convolution.inputs(a), a, g)
