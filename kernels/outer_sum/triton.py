"""Float64 cuBLAS products for one triangle, of the formed Jacobian or of pairs of factors.

Between two segments, H[(o, i), (p, j)] = Σ_n (Σ_c g₁[o] g₂[p]) a₁[i] a₂[j]. Summing over the
outputs first divides the work by C, but takes launches for every pair of segments.
"""

from itertools import accumulate, combinations_with_replacement, pairwise

import torch
from torch import Tensor

from .._autotune import run_fastest
from .._chunks import split_examples, sum_in_chunks
from .._library import add_lower_gram, mirror_lower, multiply_rows
from .._segments import split

# A segment's a [N, I] and g [N, C, O], and its rows of H. A dense segment has the one input 1.
_Part = tuple[Tensor, Tensor, slice]


def _add_formed(parts: list[_Part], out: Tensor) -> None:
    C, P = parts[0][1].shape[1], len(out)
    for chunk in split_examples(C * P, *(x for part in parts for x in part[:2])):
        # Aligned rows keep cuBLAS on its vectorised kernels.
        jacobian = out.new_empty(len(chunk[0]), C, P + P % 2)[..., :P]
        for a, g, (*_, columns) in zip(chunk[::2], chunk[1::2], parts, strict=True):
            block = jacobian[..., columns].unflatten(2, (g.shape[2], a.shape[1]))
            torch.mul(g[..., None], a[:, None, None], out=block)
        add_lower_gram(jacobian.flatten(0, 1).T, out)


def _sum_pairs(output_pairs: Tensor, a1: Tensor, a2: Tensor) -> Tensor:
    """Σ_n output_pairs[n, q] a1[n, i] a2[n, j], as [Q, I, J]."""
    if a1.shape[1] > a2.shape[1]:
        return _sum_pairs(output_pairs, a2, a1).mT

    def sum_chunk(output_pairs: Tensor, a1: Tensor, a2: Tensor) -> Tensor:
        return multiply_rows((output_pairs[..., None] * a1[:, None]).flatten(1).T, a2.T)

    shape = output_pairs.shape[1], a1.shape[1], a2.shape[1]
    return sum_in_chunks(sum_chunk, shape[0] * shape[1], output_pairs, a1, a2).view(shape)


def _add_factored(parts: list[_Part], out: Tensor) -> None:
    for (a2, g2, columns), (a1, g1, rows) in combinations_with_replacement(parts, 2):
        O1, O2 = g1.shape[2], g2.shape[2]
        block = out[rows, columns].view(O1, a1.shape[1], O2, a2.shape[1]).transpose(1, 2)
        if a1.shape[1] == a2.shape[1] == 1:
            x, y = ((g * a[:, None]).flatten(0, 1).T for a, g in ((a1, g1), (a2, g2)))
            out[rows, columns] = multiply_rows(x, y)
            continue
        for x1, y1, x2, y2 in split_examples(O1 * O2, a1, g1, a2, g2):
            output_pairs = y1.mT @ y2
            if rows == columns:
                o, p = torch.tril_indices(O1, O2, device=out.device)
                block[o, p] += _sum_pairs(output_pairs[:, o, p], x1, x2)
            else:
                block += _sum_pairs(output_pairs.flatten(1), x1, x2).unflatten(0, (O1, O2))


def outer_sum(a: Tensor, g: Tensor, layout: list[int], out: Tensor) -> None:
    factors = [
        (x[:, 0] if x.shape[2] else x.new_ones(len(x), 1), y[:, :, 0])
        for x, y in split(a.double(), g.double(), layout)
    ]
    ends = pairwise(accumulate((x.shape[1] * y.shape[2] for x, y in factors), initial=0))
    parts = [(x, y, slice(*span)) for (x, y), span in zip(factors, ends, strict=True)]

    def run(method: str) -> None:
        (_add_formed if method == "formed" else _add_factored)(parts, out.zero_())

    methods = ("formed",) if g.shape[1] == 1 else ("factored", "formed")
    run_fastest("outer_sum's order", (g, layout), methods, run)
    mirror_lower(out, out)
