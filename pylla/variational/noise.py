"""Running a model under independent Gaussian noise on its weights, differentiably.

A weight is drawn once for a pass (the pathwise estimator), or its layer's outputs are drawn from
N(a μᵀ, a² σ²ᵀ), afresh for each example (local reparameterisation; Kingma et al., 2015). The second
has far less variance. It has the same expectation only where an example meets the weight once,
since it drops the correlation between an example's positions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError

from .._utils import inputs
from .._utils.sampling import normal_like
from ..linearize import Inputs, Linearizer
from ..linearize.model.adapter import call
from ..linearize.model.weights import dense_gradients, setting, substituted

ESTIMATORS = ("auto", "local", "pathwise")
_LAYERS = (F.linear, F.conv1d, F.conv2d, F.conv3d)


class _LocalNoise(TorchFunctionMode):
    """Where a layer gets a stand-in for its weight, draws the layer's outputs.

    Args:
        moments: By a stand-in's id, its weight's mean and standard deviation.
        examples: If given, only a weight's first use, on one row for each example, is taken.
    """

    def __init__(
        self,
        moments: dict[int, tuple[Tensor, Tensor]],
        examples: int | None,
        generator: torch.Generator,
    ) -> None:
        self.moments, self.examples, self.generator = moments, examples, generator

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _LAYERS or len(args) < 2 or id(args[1]) not in self.moments:
            return func(*args, **kwargs)
        a, weight, *rest = args
        mean, scale = self.moments[id(weight)]
        if self.examples is not None:
            if func is not F.linear or a.shape[:-1].numel() != self.examples:
                return func(*args, **kwargs)
            del self.moments[id(weight)]
        unbiased = {key: value for key, value in kwargs.items() if key != "bias"}
        variance = func(a.square(), scale.square(), None, *rest[1:], **unbiased)
        # The root has no derivative at zero, where every input is dead.
        spread = (variance + torch.finfo(variance.dtype).tiny ** 0.5).sqrt()
        return func(a, mean, *rest, **kwargs).addcmul(spread, normal_like(spread, self.generator))


class NoisyNetwork:
    """Unbiased gradients of a loss's mean under N(mean, scale²) weights.

    A gradient that reaches a stand-in shows a use that local noise missed, however it was made.
    That weight is drawn pathwise from then on.

    Args:
        estimator: "local" in every linear and convolutional layer, "pathwise" everywhere, or
            "auto": local just where that is unbiased.
    """

    def __init__(self, linearizer: Linearizer, estimator: str, generator: torch.Generator) -> None:
        self._linearizer, self._generator, self._exact = linearizer, generator, estimator == "auto"
        self._dense = dense_gradients(linearizer.module)
        matrices = {name for name, p in linearizer.parameters.items() if p.ndim > 1}
        self.local = set() if estimator == "pathwise" else matrices

    def gradients(
        self, x: Inputs, loss: Callable[[Tensor], Tensor], mean: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One draw's loss, and its gradients in the vectors `mean` and `scale`."""
        leaves = mean.detach().requires_grad_(), scale.detach().requires_grad_()
        while True:
            try:
                value, gradients, strays = self._attempt(x, loss, leaves)
            except CheckpointError:  # a block ran again, without its noise, in the backward pass
                if not self.local:
                    raise
                strays = self.local
            if not strays:
                return value, *gradients
            self.local = self.local - strays

    def _attempt(
        self, x: Inputs, loss: Callable[[Tensor], Tensor], leaves: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, tuple[Tensor, Tensor], set[str]]:
        network = self._linearizer
        means, scales = (leaf.split(list(network.sizes.values())) for leaf in leaves)
        values, moments, local = {}, {}, list(self.local)
        for (name, parameter), *parts in zip(
            network.parameters.items(), means, scales, strict=True
        ):
            mean, scale = (part.view(parameter.shape) for part in parts)
            if name in self.local:
                values[name] = mean.detach().requires_grad_()
                moments[id(values[name])] = mean, scale
            else:
                values[name] = mean.addcmul(scale, normal_like(mean, self._generator))
        noise = _LocalNoise(moments, inputs.count(x) if self._exact else None, self._generator)

        def noisy(x: Inputs) -> Any:
            with noise:
                return network.model(x)

        with substituted(network.module, network.parameters, values), setting(self._dense):
            value = loss(call(noisy if local else network.model, x))
            if not value.requires_grad:  # the data may steer these rows past every uncertain weight
                return value, (torch.zeros_like(leaves[0]), torch.zeros_like(leaves[1])), set()
            wanted = [*leaves, *(values[name] for name in local)]
            by_mean, by_scale, *reached = torch.autograd.grad(value, wanted, allow_unused=True)
        strays = {name for name, found in zip(local, reached, strict=True) if found is not None}
        return value.detach(), (by_mean, by_scale), strays
