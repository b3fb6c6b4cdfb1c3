"""One launch covers the segments with T = 1, and reads g once.

With T > 1, or many outputs, the op is a chain of plain batched products, which cuBLAS computes.
"""

import torch
import triton.language as tl
from torch import Tensor

from .._segments import locate_segments
from .._triton import define_kernel, fit_tile, get_table, launch
from .._triton_rows import MAX_ROW_COUNT, compute_scale, list_terms, load_term, sum_term_grams
from . import reference


def self_gram(
    a: Tensor, g: Tensor, layout: list[int], diagonal: bool, dtype: torch.dtype, out: Tensor
) -> None:
    if not diagonal and g.shape[1] > MAX_ROW_COUNT:
        out.copy_(reference.self_gram(a, g, layout, diagonal, dtype))
        return
    sum_term_grams(a, g, layout, out)
    for segment, a_columns, g_columns in locate_segments(layout) if max(layout[::3]) > 1 else ():
        if segment.positions > 1:
            factors = a[:, a_columns], g[..., g_columns]
            out += reference.self_gram(*factors, list(segment), diagonal, dtype)


# With S = grad + gradᵀ and p[c] = Σ_d S[c, d] g[d], an example's term has
#     ∂g[c] = |a|² p[c]    and    ∂a = (Σ_c p[c]·g[c]) a.
@define_kernel("grad_a", "grad_g", "S", "a", "g")
def _gradient_kernel(
    grad_a, grad_g, S, p, a, g, terms, term_count: tl.int32, C: tl.int32,
    a_width: tl.int64, g_width: tl.int64, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """All tensors are contiguous. If p is None, S [N, C] is a diagonal."""
    DTYPE: tl.constexpr = S.dtype.element_ty
    n = (tl.program_id(0) // term_count).to(tl.int64)
    a_start, I, g_start, O = load_term(terms, tl.program_id(0) % term_count)
    a_start += n * a_width
    scale = compute_scale(a + a_start, 1, I, DTYPE)

    overlaps = tl.zeros((ROWS, WIDTH), DTYPE)
    for top in range(0, C, ROWS):
        c = top + tl.arange(0, ROWS)[:, None]
        for start in range(0, O, WIDTH):
            o = start + tl.arange(0, WIDTH)[None, :]
            offsets, mask = (n * C + c) * g_width + g_start + o, (c < C) & (o < O)
            tile = tl.load(g + offsets, mask, other=0.0).to(DTYPE)
            if p is None:
                mixed = tl.load(S + n * C + c, c < C, other=0.0) * tile
            else:
                mixed = tl.load(p + offsets, mask, other=0.0)
            overlaps += mixed * tile
            tl.store(grad_g + offsets, scale * mixed, mask)

    overlap = tl.sum(overlaps)
    for start in range(0, I, 256):
        i = start + tl.arange(0, 256)
        row = tl.load(a + a_start + i, i < I, other=0.0).to(DTYPE)
        tl.store(grad_a + a_start + i, overlap * row, i < I)


def self_gram_backward(
    grad: Tensor, a: Tensor, g: Tensor, layout: list[int], grad_a: Tensor, grad_g: Tensor
) -> None:
    (N, C, _), terms = g.shape, get_table(list_terms, g.device, tuple(layout))
    S = (2 * grad if grad.ndim == 2 else grad + grad.mT).contiguous()
    p = None if grad.ndim == 2 else S @ g.to(S.dtype)
    rows = fit_tile(C, 16, 1)
    launch(
        _gradient_kernel, (N * len(terms),), grad_a, grad_g, S, p, a.contiguous(), g.contiguous(),
        terms, len(terms), C, a.shape[1], g.shape[2], rows, max(32, 256 // rows), num_warps=1,
    )  # fmt: skip
    # Over positions, |a|² becomes the matrix a[t]·a[u], and the overlap Σ_c p[c, t]·g[c, u].
    for (T, I, O), a_columns, g_columns in locate_segments(layout):
        if T > 1:
            inputs = a[:, a_columns].to(S.dtype).unflatten(1, (T, I))
            outputs = g[..., g_columns].to(S.dtype)
            mixed = (S[..., None] * outputs if p is None else p[..., g_columns]).unflatten(
                2, (T, O)
            )
            overlap = torch.einsum("ncto,ncuo->ntu", mixed, outputs.unflatten(2, (T, O)))
            grad_g[..., g_columns] = ((inputs @ inputs.mT)[:, None] @ mixed).flatten(2)
            grad_a[:, a_columns] = (overlap @ inputs).flatten(1)
