"""cuBLAS solves by panels, and the self Gram's kernel reduces the solved rows in one pass."""

import torch
from torch import Tensor

from .._chunks import split_examples
from .._library import solve_rows
from .._triton_rows import compute_row_grams
from ._factor import factor_gradient


def _solve(chol: Tensor, cross: Tensor) -> Tensor:
    solved = cross.new_empty(cross.shape)
    solve_rows(chol, cross.flatten(0, 1), solved.flatten(0, 1))
    return solved


def gp_posterior(chol: Tensor, cross: Tensor, prior: Tensor, out: Tensor) -> None:
    for chunk, prior_chunk, out_chunk in split_examples(cross.shape[1:].numel(), cross, prior, out):
        explained = compute_row_grams(_solve(chol, chunk), out.ndim == 2, out.dtype)
        torch.sub(prior_chunk, explained, out=out_chunk)


def gp_posterior_backward(
    grad: Tensor, chol: Tensor, cross: Tensor, of_chol: bool, grad_chol: Tensor, grad_cross: Tensor
) -> None:
    solved = _solve(chol, cross)
    rows = -2 * grad[..., None] * solved if grad.ndim == 2 else (-grad - grad.mT) @ solved
    solve_rows(chol.T, rows.flatten(0, 1), grad_cross.flatten(0, 1), upper=True)
    if of_chol:
        factor_gradient(grad_cross, solved, grad_chol)
