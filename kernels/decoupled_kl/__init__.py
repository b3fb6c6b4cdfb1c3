"""The KL term of a decoupled-basis sparse GP: value and gradient from one factorisation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._op import check_floats, define, define_differentiable


def _allocate(inner: Tensor) -> tuple[Tensor, Tensor]:
    check_floats("decoupled_kl", inner)
    if inner.ndim != 2 or inner.shape[0] != inner.shape[1]:
        raise ValueError(f"decoupled_kl needs a square matrix, got {list(inner.shape)}")
    return inner.new_empty(()), inner.new_empty(inner.shape)


# With W = R⁻¹, and Φ(X) the symmetric matrix that has half of X's lower triangle as its own,
#     ∂/∂H = Wᵀ (½ grad_kl (I − WWᵀ) + Φ(Rᵀ tril(grad_chol))) W.
# The first term is ½ (H⁻¹ − H⁻²); the second is the Cholesky factorisation's backward pass.
_backward_op = define(
    __name__,
    "decoupled_kl_backward(Tensor grad_kl, Tensor grad_chol, Tensor chol) -> Tensor",
    lambda grad_kl, grad_chol, chol: chol.new_empty(chol.shape),
)


def _backward(
    args: Sequence[Any], outputs: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    return (_backward_op(*grads, outputs[1]),)


_op = define_differentiable(
    __name__,
    "decoupled_kl(Tensor inner) -> (Tensor, Tensor)",
    _allocate,
    _backward,
    saves_outputs=True,
)


def decoupled_kl(inner: Tensor) -> tuple[Tensor, Tensor]:
    """½ (log|H| + tr H⁻¹ − M) and the lower Cholesky factor of H = I + inner.

    Takes the symmetric inner = LᵀK_zL [M, M], of which only the lower triangle is read. Both
    results are differentiable, so the factor can go on to `gp_posterior`. If H is not positive
    definite, the KL and the factor's last row are NaN; raising would make a GPU wait for the host.
    """
    return _op(inner)
