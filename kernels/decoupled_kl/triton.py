"""A small H is factorised and inverted by one program. A large one goes to cuSOLVER and cuBLAS."""

import torch
import triton.language as tl
from torch import Tensor

from .._library import mirror_lower
from .._triton import define_kernel, fit_tile, launch
from . import reference

# The largest float64 matrix that fits in the registers of one multiprocessor.
_MAX_TILE_SIZE = 128


@define_kernel("inner")
def _kl_kernel(
    kl, chol, inner, row_stride: tl.int64, column_stride: tl.int64, M: tl.int32, TILE: tl.constexpr
):
    """Gaussian elimination of [H | I] in registers, for H = L D Lᵀ with a unit triangle L.

    Each eliminated column makes way for a column of L⁻¹. At step k, row k therefore holds a row of
    L⁻¹ left of the diagonal, and one of D Lᵀ from the diagonal on.
    """
    # H passes through chol, so that it is loaded by rows and a row is cheap to extract.
    for start in range(0, M * M, 16 * TILE):
        entries = start + tl.arange(0, 16 * TILE)
        major, minor = tl.maximum(entries // M, entries % M), tl.minimum(entries // M, entries % M)
        values = tl.load(inner + major * row_stride + minor * column_stride, entries < M * M)
        tl.store(chol + entries, values + tl.where(major == minor, 1.0, 0.0), entries < M * M)
    tl.debug_barrier()
    index = tl.arange(0, TILE)
    i, j = index[:, None], index[None, :]
    matrix = tl.load(chol + i * M + j, (i < M) & (j < M), other=0.0)
    tl.debug_barrier()

    inverse_squares, pivots = tl.zeros((TILE,), matrix.dtype), tl.full((TILE,), 1, matrix.dtype)
    for k in range(M):
        row = tl.sum(tl.where(i == k, matrix, 0.0), 0)
        pivot = tl.sum(tl.where(index == k, row, 0.0))
        reciprocal = 1 / tl.where(pivot > 0, pivot, float("nan"))
        multipliers = tl.where(index >= k, row * reciprocal, 0.0)
        row = tl.where(index == k, 1.0, row)
        matrix = tl.where(j == k, 0.0, matrix) - multipliers[:, None] * row[None, :]
        tl.store(
            chol + index * M + k, tl.where(index >= k, multipliers * tl.sqrt(pivot), 0.0), index < M
        )
        inverse_squares += tl.where(index <= k, row * row * reciprocal, 0.0)
        pivots = tl.where(index == k, pivot, pivots)
    tl.store(kl, 0.5 * tl.sum(tl.where(index < M, tl.log(pivots) + (inverse_squares - 1), 0.0)))


def decoupled_kl(inner: Tensor, kl: Tensor, chol: Tensor) -> None:
    M = len(inner)
    if not 0 < M <= _MAX_TILE_SIZE:
        torch._foreach_copy_([kl, chol], reference.decoupled_kl(inner))
        return
    tile = fit_tile(M, _MAX_TILE_SIZE, 32)
    launch(
        _kl_kernel,
        (1,),
        kl,
        chol,
        inner,
        *inner.stride(),
        M,
        tile,
        num_warps=min(8, tile * tile // 1024),
    )


def decoupled_kl_backward(grad_kl: Tensor, grad_chol: Tensor, chol: Tensor, out: Tensor) -> None:
    identity = torch.eye(len(chol), dtype=chol.dtype, device=chol.device)
    inverse = torch.linalg.solve_triangular(chol, identity, upper=False)
    middle = (chol.T @ grad_chol.tril()).addcmul_(
        identity.addmm_(inverse, inverse.T, alpha=-1), grad_kl
    )
    mirror_lower(middle, middle)
    out.addmm_(inverse.T, middle @ inverse, beta=0, alpha=0.5)
