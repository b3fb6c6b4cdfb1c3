"""Jacobian-vector products by forward mode, at a cost that does not depend on C."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.func import jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .._utils.inputs import Inputs
from ..kernels._op import HALF_DTYPES
from .model import settings
from .model.adapter import call
from .network import Network
from .tracing import probes


def _batch_norm(
    func: Callable[..., Tensor],
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As the affine map that it is: torch's own derivative takes a dozen passes over a tangent."""
    run_original = partial(
        func, input, running_mean, running_var, weight, bias, training, momentum, eps
    )
    if training or running_mean is None or running_var is None or weight is None or bias is None:
        return run_original()
    # The affine map rounds differently, and a native part must give the model's own values.
    is_constant = all(unpack_dual(tensor).tangent is None for tensor in (input, weight, bias))
    if is_constant or input.dtype in HALF_DTYPES:
        return run_original()
    shape, scale = (-1, *[1] * (input.ndim - 2)), weight * (running_var + eps).rsqrt()
    return input * scale.view(shape) + (bias - running_mean * scale).view(shape)


def _embedding(
    func: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """With the padding row a constant, as it is to a backward pass."""
    rows = func(input, weight, padding_idx, *args, **kwargs)
    if padding_idx is None:
        return rows
    return rows.where((input != padding_idx % len(weight))[..., None], rows.detach())


class _Rewriter(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if rewrite := _REWRITES.get(func):
            return rewrite(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


_REWRITES: dict[Any, Callable[..., Tensor]] = {F.batch_norm: _batch_norm, F.embedding: _embedding}


@sdpa_kernel(SDPBackend.MATH)
def push(network: Network, x: Inputs, directions: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """The outputs [N, T·C], and J Vᵀ [N, T·C, K] for V [K, P], `group` directions at a time."""
    weights = network.vector()

    def outputs(vector: Tensor) -> Tensor:
        with network.at(vector), _Rewriter():
            return call(network.model, x)

    along: Any = vmap(lambda v: jvp(outputs, (weights,), (v,)))
    recurrent = settings.is_recurrent(network.module)
    # oneDNN's LSTM has no forward derivative.
    with (
        settings.shared([(torch.backends.mkldnn, "enabled", False)] * recurrent),
        settings.quiet_vmap(),
    ):
        parts = [along(part) for part in directions.to(weights).split(group)]
    return parts[0][0][0], torch.cat([tangents for _, tangents in parts]).movedim(0, 2)


def agrees(network: Network, x: Inputs) -> bool:
    """Whether forward mode runs on this model, and finds what a backward pass does.

    It may not: it sees through `no_grad`, and a custom function need not have a forward derivative.
    """
    precision = network.precision
    # With the kernels of `push`, a native prefix rounds exactly as it does there.
    with precision.substitute_leaves(network.parameters) as leaves, sdpa_kernel(SDPBackend.MATH):
        outputs = call(network.model, x)
        u = probes.random_cotangents(outputs, 1)[:, 0]
        found = probes.parameter_gradients(outputs, leaves, u)
    gradient = network.flatten(dict(zip(network.parameters, found, strict=True)))
    v = probes.random_cotangents(gradient[None], 1)[0]
    # Signs that follow the gradient leave no cancellation for a missing part to hide in.
    v = v.copysign(gradient)
    try:
        tangents = push(network, x, v, 1)[1][..., 0]
    except (RuntimeError, NotImplementedError):
        return False
    expected = (gradient * v).sum()
    tolerance = max(probes.tolerance(u.dtype) / 10, 2 * precision.get_gradient_epsilon())
    return bool((u * tangents).sum().isclose(expected, tolerance, 0))
