"""Each example's own gradient, and its norm, from one backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ._utils import inputs
from .linearize import Along, Form, Inputs
from .linearize.adapters import dense_jacobian, linearized
from .linearize.model.adapter import FLATTENED
from .linearize.tiles import parts

__all__ = ["per_sample_gradient_norms", "per_sample_gradients"]

Loss = Callable[[Tensor, Tensor], Tensor]

_NATIVE = FLATTENED._replace(model_precision="native")


def _along_loss(loss: Loss, x: Inputs, y: Tensor, scales: list[Tensor] | None) -> Along:
    """Each example's gradient of `loss` in the outputs.

    Args:
        scales: If given, each gradient is divided by the power of two that brings its largest entry
            near one, which is exact, and each chunk's divisors [n, 1] are appended.
    """
    if not isinstance(y, Tensor) or y.shape[:1] != (inputs.count(x),):
        found = list(y.shape) if isinstance(y, Tensor) else type(y).__name__
        raise ValueError(f"y must be a tensor of {inputs.count(x)} targets, got {found}")

    def cotangents(f: Tensor, rows: slice) -> Tensor:
        # The clone is for targets made in inference mode, which a graph cannot hold.
        losses = loss(f := f.detach().requires_grad_(), y[rows].to(f.device).clone())
        if losses.shape not in (f.shape[:1], f.shape):
            raise ValueError(
                f"for outputs {list(f.shape)} and targets {list(y[rows].shape)}, loss must give "
                f"one value for each example or for each output, got {list(losses.shape)}. "
                'A criterion needs reduction="none", and MSELoss targets of the outputs\' shape'
            )
        (gradient,) = torch.autograd.grad(losses.sum(), f)
        inputs.check_finite(gradient, "the gradient of the loss")
        if scales is not None:
            largest = gradient.abs().amax(1, keepdim=True).clamp_(min=torch.finfo(f.dtype).tiny)
            scales.append(largest.log2_().floor_().exp2_())
            gradient = gradient / scales[-1]
        return gradient[:, None]

    return Along(cotangents, 1)


def per_sample_gradients(model: nn.Module, loss: Loss, x: Inputs, y: Tensor) -> dict[str, Tensor]:
    """Each example's gradient [N, *shape] in each parameter that requires one, in eval mode.

    Args:
        loss: Takes the outputs [n, C] and targets of any n rows, and gives those examples' losses
            [n], or terms [n, C] that add up to them: a criterion with `reduction="none"`.
            Outputs of any other shape reach it flattened to [n, C].

    The results are views of one [N, P] tensor. The parameters' `.grad` is not touched. The passes
    run in the model's own precision; a half-precision model's results are float32.
    """
    with linearized(model, convention=_NATIVE) as linearizer:
        # Only float16 has a narrower range than the results.
        underflows = torch.float16 in linearizer.precision.get_gradient_dtypes()
        scales: list[Tensor] | None = [] if underflows else None
        dense = dense_jacobian(linearizer, x, _along_loss(loss, x, y, scales))[0][:, 0]
        if scales:
            dense *= torch.cat(scales)
    blocks = dense.split(list(linearizer.sizes.values()), 1)
    pairs = zip(linearizer.parameters.items(), blocks, strict=True)
    return {name: part.view(len(dense), *parameter.shape) for (name, parameter), part in pairs}


def per_sample_gradient_norms(model: nn.Module, loss: Loss, x: Inputs, y: Tensor) -> Tensor:
    """The Euclidean norms [N] of `per_sample_gradients` over all parameters, never formed whole."""
    with linearized(model, convention=_NATIVE) as linearizer:
        scales: list[Tensor] = []  # squares have half the range of the norms
        along, form = _along_loss(loss, x, y, scales), Form(formed=False, allows_half=True)
        chunks = parts(linearizer.tiles(inputs.apply(Tensor.detach, x), along, form))
        squares = torch.cat([chunk.compute_squared_norms() for chunk in chunks])
        return (squares.sqrt_() * torch.cat(scales))[:, 0]
