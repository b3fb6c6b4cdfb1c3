from math import prod
from typing import Any

from torch import Tensor

from .._chunks import sum_in_chunks
from .._convolution import Convolution
from ..form_block.reference import form_block


def squared_sum(a: Tensor, g: Tensor, *geometry: Any) -> Tensor:
    def term(a: Tensor, g: Tensor) -> Tensor:
        # torch sums pairwise, so one chunk needs no more than the inputs' precision.
        return form_block(a, g, *geometry).square().sum((0, 1)).double()

    convolution = Convolution(*geometry)
    rows = prod(g.shape[1:3]) + convolution.groups * prod(g.shape[3:])
    return sum_in_chunks(term, rows * convolution.inputs(a), a, g)
