from math import prod
from typing import Any

import torch
from torch import Tensor

from .._chunks import concatenate_chunks
from .._convolution import Convolution
from ..form_block.reference import form_block
from .route import should_use_grams

# Rows of the Grams that are computed at a time.
_PANEL_SIZE = 128


def _contract_grams(patches: Tensor, g: Tensor) -> Tensor:
    """[N, C], from patches [N, 1, groups, I, T] and g [N, C, groups, O / groups, T]."""
    total = g.new_zeros(g.shape[:2])
    for start in range(0, max(1, g.shape[4]), _PANEL_SIZE):
        stop = start + _PANEL_SIZE
        input_gram, output_gram = (x[..., start:stop].mT @ x[..., :stop] for x in (patches, g))
        products = (input_gram * output_gram).sum((2, 3))
        # Columns left of the diagonal tile also count for their transposes.
        total = total + products.sum(2) + products[..., :start].sum(2)
    return total.clamp(min=0)


def squared_norms(a: Tensor, g: Tensor, *geometry: Any) -> Tensor:
    convolution = Convolution(*geometry)
    C, O = g.shape[1:3]
    groups, T, I = convolution.groups, prod(g.shape[3:]), convolution.inputs(a)
    use_grams = should_use_grams(a, g, convolution)

    def reduce_chunk(a: Tensor, g: Tensor) -> Tensor:
        if use_grams:
            patches = convolution.unfolded(a)[:, None]
            return _contract_grams(patches, convolution.grouped(g.flatten(3), 2))
        block = form_block(a, g, *geometry).flatten(2)
        return torch.linalg.vecdot(block, block)

    entry_count = C * groups * T * min(T, _PANEL_SIZE) if use_grams else C * O * I
    return concatenate_chunks(reduce_chunk, entry_count + groups * I * T, a, g)
