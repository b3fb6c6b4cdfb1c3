"""Per-example Jacobians of a weight that is shared over positions, patches read in place."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._convolution import SCHEMA, Convolution
from .._op import allocate_like, define, define_differentiable


def _allocate(a: Tensor, g: Tensor, *geometry: Any) -> Tensor:
    convolution = Convolution(*geometry)
    convolution.check("form_block", a, g)
    return allocate_like(g, *g.shape[:3], convolution.inputs(a))


# Each reads only the shape of the tensor whose gradient it gives.
_grad_a = define(
    __name__,
    f"form_block_grad_a(Tensor grad, Tensor a, Tensor g, {SCHEMA}) -> Tensor",
    lambda grad, a, *_: allocate_like(a),
)
_grad_g = define(
    __name__,
    f"form_block_grad_g(Tensor grad, Tensor a, Tensor g, {SCHEMA}) -> Tensor",
    lambda grad, a, g, *_: allocate_like(g),
)


def block_gradients(
    grad: Tensor, args: Sequence[Any], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    """The gradients in a and g of `form_block(*args)`, where they are needed."""
    return _grad_a(grad, *args) if needs[0] else None, _grad_g(grad, *args) if needs[1] else None


_op = define_differentiable(
    __name__,
    f"form_block(Tensor a, Tensor g, {SCHEMA}) -> Tensor",
    _allocate,
    lambda args, _, grads, needs: block_gradients(grads[0], args, needs),
)


def form_block(
    a: Tensor,
    g: Tensor,
    kernel_size: Sequence[int] = (1,),
    stride: Sequence[int] = (1,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """J[n, c, o] = Σ_t g[n, c, o, t] · (the patch of a[n] under position t, in o's group).

    Takes a convolution's padded input a [N, channels, *size] and the gradients at its output
    g [N, C, O, *positions], with any strides, and returns [N, C, O, I] in the weight's order:
    I = channels / groups × the kernel's size. The defaults describe a linear layer over tokens,
    with a [N, I, T] and g [N, C, O, T].
    """
    return _op(a, g, kernel_size, stride, dilation, groups)
