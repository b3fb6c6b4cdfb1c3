"""The gradient in the Cholesky factor, which both compiled forms leave to library products."""

from torch import Tensor


def factor_gradient(grad_cross: Tensor, solved: Tensor, out: Tensor) -> None:
    """out = −tril(grad_crossᵀ solved), by bands that stop at the diagonal."""
    left, right = grad_cross.flatten(0, 1).T, solved.flatten(0, 1)
    band = max(192, len(out) // 8)
    for top in range(0, len(out), band):
        end = top + band
        out[top:end, :end].addmm_(left[top:end], right[:, :end], beta=0, alpha=-1)
    out.tril_()
