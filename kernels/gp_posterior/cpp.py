from torch import Tensor

from .._cpp import call, native
from ._factor import factor_gradient


def gp_posterior(chol: Tensor, cross: Tensor, prior: Tensor, out: Tensor) -> None:
    call(native.gp_posterior, chol, cross, prior, out)


def gp_posterior_backward(
    grad: Tensor, chol: Tensor, cross: Tensor, of_chol: bool, grad_chol: Tensor, grad_cross: Tensor
) -> None:
    solved = grad_cross.new_empty(cross.shape)
    call(native.gp_posterior_backward, grad, chol, cross, grad_cross, solved)
    if of_chol:
        factor_gradient(grad_cross, solved, grad_chol)
