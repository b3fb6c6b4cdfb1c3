"""The diagonal of J diag(weights) Jᵀ for a weight shared over positions, without storing J."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._convolution import SCHEMA, Convolution
from .._op import define_differentiable, get_accumulation_dtype
from ..form_block import block_gradients, form_block


def _allocate_output(a: Tensor, g: Tensor, weights: Tensor, *geometry: Any) -> Tensor:
    convolution = Convolution(*geometry)
    convolution.check("weighted_squares", a, g)
    dtype = get_accumulation_dtype(g)
    expected_shape = [g.shape[2], convolution.inputs(a)]
    if weights.dtype != dtype:
        raise TypeError(
            f"weighted_squares needs {dtype} weights for {g.dtype} factors, got {weights.dtype}"
        )
    if weights.device != g.device:
        raise ValueError(
            f"weighted_squares takes tensors on one device: {g.device}, {weights.device}"
        )
    if list(weights.shape) != expected_shape:
        raise ValueError(
            f"weighted_squares needs weights [O, I] = {expected_shape}, got {list(weights.shape)}"
        )
    return g.new_empty(g.shape[:2], dtype=dtype)


def _compute_gradients(
    args: Sequence[Any], _: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    a, g, weights, *geometry = args
    block = form_block(a, g, *geometry)
    scaled_block = block * grads[0][..., None, None]
    grad_weights = block.mul_(scaled_block).sum((0, 1)) if needs[2] else None
    return *block_gradients(scaled_block.mul_(2 * weights), (a, g, *geometry), needs), grad_weights


_op = define_differentiable(
    __name__,
    f"weighted_squares(Tensor a, Tensor g, Tensor weights, {SCHEMA}) -> Tensor",
    _allocate_output,
    _compute_gradients,
)


def weighted_squares(
    a: Tensor,
    g: Tensor,
    weights: Tensor,
    kernel_size: Sequence[int] = (1,),
    stride: Sequence[int] = (1,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """Σ_{o,i} weights[o, i] J[n, c, o, i]², where J is `form_block` of the other arguments.

    Takes weights [O, I] with any strides, and returns [N, C]. With the posterior variances of a
    layer's parameters as `weights`, this is the layer's term of the predictive variances.
    """
    return _op(a, g, weights, kernel_size, stride, dilation, groups)
