from math import prod
from typing import Any

from torch import Tensor

from .._chunks import sum_in_chunks
from .._convolution import Convolution


def factor_moments(a: Tensor, *geometry: Any) -> Tensor:
    convolution = Convolution(*geometry)
    I, T = convolution.inputs(a), prod(convolution.positions(a))

    def term(a: Tensor) -> Tensor:
        patches = convolution.patches(a.double()).movedim(0, 2 + len(convolution.stride))
        rows = patches.reshape(convolution.groups, I, a.shape[0] * T)
        return rows @ rows.mT

    return sum_in_chunks(term, convolution.groups * I * T, a)
