"""The marginal covariance of a Gaussian process posterior, from a Cholesky factor."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._op import check_floats, define, define_differentiable


def _allocate(chol: Tensor, cross: Tensor, prior: Tensor) -> Tensor:
    check_floats("gp_posterior", chol, cross, prior)
    if cross.ndim == 3:
        N, C, M = cross.shape
        if chol.shape == (M, M) and prior.shape in ((N, C), (N, C, C)):
            return prior.new_empty(prior.shape)
    raise ValueError(
        "gp_posterior needs chol [M, M], cross [N, C, M] and prior [N, C] or [N, C, C], "
        f"got {list(chol.shape)}, {list(cross.shape)} and {list(prior.shape)}"
    )


# With rows V[n, c] = R⁻¹ cross[n, c], the gradient in cross is
#     X[n, c] = −R⁻ᵀ Σ_d (grad + gradᵀ)[n, c, d] V[n, d],
# and that in R is −tril(XᵀV), which is left empty unless asked for. A grad [N, C] is a diagonal.
_backward_op = define(
    __name__,
    "gp_posterior_backward(Tensor grad, Tensor chol, Tensor cross, bool of_chol)"
    " -> (Tensor, Tensor)",
    lambda grad, chol, cross, of_chol: (
        chol.new_empty(chol.shape if of_chol else (0, 0)),
        cross.new_empty(cross.shape),
    ),
)


def _backward(
    args: Sequence[Any], _: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    grad_chol, grad_cross = _backward_op(grads[0], *args[:2], needs[0])
    return grad_chol if needs[0] else None, grad_cross, grads[0]


_op = define_differentiable(
    __name__,
    "gp_posterior(Tensor chol, Tensor cross, Tensor prior) -> Tensor",
    _allocate,
    _backward,
)


def gp_posterior(chol: Tensor, cross: Tensor, prior: Tensor) -> Tensor:
    """prior[n] − V[n] V[n]ᵀ with rows V[n, c] = R⁻¹ cross[n, c], without storing all of V.

    Takes R = chol [M, M], of which only the lower triangle is read, and cross [N, C, M]. A prior
    [N, C, C] gives covariances, and a prior [N, C] variances.
    """
    return _op(chol, cross, prior)
