"""Recognising a plain stack of linear layers, whose density `perceptron_density` fuses."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ...data.chunks import Chunk
from ...kernels import perceptron_density
from ...likelihoods import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    Likelihood,
)
from ...linearize import Linearizer
from .batched import Evaluation

_ACTIVATIONS: dict[type, str] = {nn.Tanh: "tanh", nn.Sigmoid: "sigmoid", nn.ReLU: "relu"}


def _is_plain(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks
    return not any((*hooks, module._backward_hooks, "forward" in vars(module)))


def _head(likelihood: Likelihood) -> str | None:
    """The op's name for a likelihood that weighs every output alike."""
    if type(likelihood) is GaussianLikelihood and likelihood.has_noise:
        return "gaussian"
    if type(likelihood) is CategoricalLikelihood:
        return "categorical" if likelihood.weight is None else None
    if type(likelihood) is BernoulliLikelihood:
        return "bernoulli" if likelihood.weight is likelihood.pos_weight is None else None
    return None


class Perceptron(NamedTuple):
    """Linear layers with biases, an activation between each two, and every weight uncertain."""

    widths: list[int]
    activations: list[str]
    head: str
    smoothing: float

    @classmethod
    def of(cls, linearizer: Linearizer, likelihood: Likelihood) -> Self | None:
        """None for any other model, or a likelihood that the op lacks."""
        model, head = linearizer.module, _head(likelihood)
        if type(model) is not nn.Sequential or linearizer.subnetwork or head is None:
            return None
        modules = list(model)
        layers = [module for module in modules[::2] if type(module) is nn.Linear]
        activations = [_ACTIVATIONS[type(m)] for m in modules[1::2] if type(m) in _ACTIVATIONS]
        own = [id(tensor) for layer in layers for tensor in (layer.weight, layer.bias)]
        regular = len(modules) == 2 * len(layers) - 1 == 2 * len(activations) + 1
        watched = (
            nn.modules.module._global_forward_hooks,
            nn.modules.module._global_forward_pre_hooks,
        )
        if not regular or any(watched) or not all(map(_is_plain, [model, *modules])):
            return None
        if own != [*map(id, linearizer.parameters.values())]:
            return None
        if any(parameter.itemsize < 4 for parameter in linearizer.parameters.values()):
            return None
        widths = [layers[0].weight.shape[1], *(len(layer.weight) for layer in layers)]
        return cls(widths, activations, head, getattr(likelihood, "label_smoothing", 0.0))

    @staticmethod
    def takes(x: object) -> bool:
        return isinstance(x, Tensor) and x.ndim == 2

    def value_and_grad(
        self, chunk: Chunk, vectors: Tensor, gain: float, precision: Tensor | None = None
    ) -> Evaluation:
        """`gain` times the log-likelihood [S], under a centred Gaussian prior if one is given."""
        x, y, C = chunk.x, chunk.y, self.widths[-1]
        y = y.to(x) if y.is_floating_point() else x.new_zeros(len(y), C).scatter_(1, y[:, None], 1)
        if self.smoothing:
            y = y * (1 - self.smoothing) + self.smoothing / C
        return perceptron_density(
            vectors, x, y, self.widths, self.activations, self.head, gain, precision
        )


def agree(found: Evaluation, expected: Evaluation) -> bool:
    """To half of the digits that the gradient has."""
    tolerance = torch.finfo(expected[1].dtype).eps ** 0.5
    return all(
        bool((x - y).abs().max() <= tolerance * (1 + y.abs().max()))
        for x, y in zip(found, expected, strict=True)
    )
