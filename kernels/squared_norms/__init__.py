"""Per-example squared norms of the Jacobian of a weight that is shared over positions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._convolution import SCHEMA, Convolution
from .._op import allocate_like, define_differentiable
from ..form_block import block_gradients, form_block
from .route import should_use_grams


def _allocate_output(a: Tensor, g: Tensor, *geometry: Any) -> Tensor:
    Convolution(*geometry).check("squared_norms", a, g)
    return allocate_like(g, *g.shape[:2])


def _compute_gradients(
    args: Sequence[Any], _: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    (a, g, *geometry), scales = args, 2 * grads[0][..., None, None]
    convolution = Convolution(*geometry)
    # With symbolic sizes the condition is no bool, and one compiled graph must serve all sizes.
    if should_use_grams(a, g, convolution) is not True:
        return block_gradients(form_block(*args).mul_(scales), args, needs)
    # Each factor's gradient is that factor times the other's T × T Gram.
    a = a.to(scales.dtype)
    patches = convolution.unfolded(a)
    rows = convolution.grouped(g.flatten(3).to(scales.dtype), 2).transpose(1, 2)
    scaled_rows = (rows * scales[:, None]).flatten(2, 3)
    output_gram = scaled_rows.mT @ rows.flatten(2, 3)
    grad_rows = scaled_rows @ (patches.mT @ patches)
    # patches · output_gram, folded into a, is the gradient of a block with T outputs.
    block, outputs = (x.flatten(1, 2)[:, None] for x in (patches.mT, output_gram))
    block_args = a, outputs.unflatten(3, g.shape[3:]), *geometry
    grad_a = block_gradients(block, block_args, (needs[0], False))[0]
    return grad_a, grad_rows.view(rows.shape).transpose(1, 2).reshape(g.shape)


_op = define_differentiable(
    __name__,
    f"squared_norms(Tensor a, Tensor g, {SCHEMA}) -> Tensor",
    _allocate_output,
    _compute_gradients,
)


def squared_norms(
    a: Tensor,
    g: Tensor,
    kernel_size: Sequence[int] = (1,),
    stride: Sequence[int] = (1,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """Σ_{o,i} J[n, c, o, i]², where J is `form_block` of the same arguments.

    Returns [N, C], never negative. It squares tiles of J, or, where that takes fewer products,
    sums (a[n, t]·a[n, u]) (g[n, c, t]·g[n, c, u]) over tiles of position pairs. Neither J nor a
    T × T matrix is stored. On the second route the rounding error is relative to the sum of those
    terms' magnitudes, which exceeds the result if the positions' gradients cancel.
    """
    return _op(a, g, kernel_size, stride, dilation, groups)
