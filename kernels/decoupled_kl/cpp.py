from torch import Tensor

from .._cpp import call, native


def decoupled_kl(inner: Tensor, kl: Tensor, chol: Tensor) -> None:
    call(native.decoupled_kl, inner, kl, chol)


def decoupled_kl_backward(grad_kl: Tensor, grad_chol: Tensor, chol: Tensor, out: Tensor) -> None:
    call(native.decoupled_kl_backward, grad_kl, grad_chol, chol, out)
