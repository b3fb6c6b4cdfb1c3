"""The exact route for any parameter: ordinary autograd, one example at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.func import vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._utils import inputs
from .._utils.inputs import Inputs
from .model.adapter import Interface, call
from .model.upcasts import upcast
from .model.weights import substituted
from .tracing.probes import check_single_outputs, parameter_gradients


@sdpa_kernel(SDPBackend.MATH)
def vectorised(
    model: Interface, x: Inputs, parameters: Mapping[str, Tensor], cotangents: Tensor
) -> dict[str, Tensor]:
    """Each parameter's block [N, R, p] for cotangents [N, R, C], if `torch.func` can batch it."""
    values = {name: upcast(parameter.detach()) for name, parameter in parameters.items()}

    def example(row: list[Tensor], directions: Tensor) -> dict[str, Tensor]:
        alone = inputs.rebuild(x, [tensor[None] for tensor in row])

        def forward(values: dict[str, Tensor]) -> Tensor:
            with substituted(model.module, parameters, values):
                return call(model, alone)[0]

        return vmap(vjp(forward, values)[1])(directions)[0]

    blocks = vmap(example)(inputs.tensors(x), cotangents)
    # This raises where a batching rule gives the wrong shape, as PReLU's does.
    return {
        name: g.reshape(*cotangents.shape[:2], values[name].numel()) for name, g in blocks.items()
    }


@sdpa_kernel(SDPBackend.MATH)
def looped(
    model: Interface,
    x: Inputs,
    parameters: Mapping[str, Tensor],
    cotangents: Tensor,
    outputs: Tensor,
) -> dict[str, Tensor]:
    """The same for any model at all. `outputs` is what it gave for these examples together."""
    differentiable, rows, alone = torch.is_grad_enabled(), [], []
    with model.precision.substitute_leaves(parameters) as leaves:
        for n, directions in enumerate(cotangents):
            with torch.enable_grad():
                alone.append(call(model, inputs.take(x, slice(n, n + 1))))
            rows += [
                parameter_gradients(alone[-1], leaves, u[None], differentiable) for u in directions
            ]
            alone[-1] = alone[-1].detach()
    check_single_outputs(torch.cat(alone), outputs, model.precision.get_epsilon())
    blocks = (torch.stack(block) for block in zip(*rows, strict=True))
    shape = cotangents.shape[:2]
    return {name: g.reshape(*shape, -1) for name, g in zip(parameters, blocks, strict=True)}
