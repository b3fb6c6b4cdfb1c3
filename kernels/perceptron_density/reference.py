from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from . import ACTIVATIONS, HEADS

# The derivative, from the activation's value.
_SLOPES = {"tanh": lambda h: 1 - h * h, "sigmoid": lambda h: h - h * h, "relu": torch.sign}


def layers(vectors: Tensor, widths: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    """Each layer's weights [S, O, I] and biases [S, O, 1], as views."""
    parts = vectors.split([size for I, O in pairwise(widths) for size in (O * I, O)], 1)
    triples = zip(pairwise(widths), parts[::2], parts[1::2], strict=True)
    return [(weight.unflatten(1, (O, I)), bias[:, :, None]) for (I, O), weight, bias in triples]


def fit(f: Tensor, y: Tensor, head: int, gain: float) -> tuple[Tensor, Tensor]:
    """The log-likelihood [S] of outputs [S, C, N] given y [C, N], and its gradient in them."""
    if HEADS[head] == "gaussian":
        g = y - f
        terms = g.square() / -2
    elif HEADS[head] == "categorical":
        terms, g = y * f.log_softmax(1), y - y.sum(0) * f.softmax(1)
    else:
        terms, g = y * F.logsigmoid(f) + (1 - y) * F.logsigmoid(-f), y - f.sigmoid()
    return gain * terms.sum((1, 2), dtype=torch.float64), gain * g


def add_prior(position: Tensor, precision: Tensor | None, value: Tensor, gradient: Tensor) -> None:
    if precision is not None:
        pull = precision * position
        value -= (pull * position).sum(1, dtype=torch.float64) / 2
        gradient -= pull


def perceptron_density(
    position: Tensor,
    x: Tensor,
    y: Tensor,
    precision: Tensor | None,
    widths: Sequence[int],
    activations: Sequence[int],
    head: int,
    gain: float,
) -> tuple[Tensor, Tensor]:
    weights, names = layers(position, widths), [ACTIVATIONS[code] for code in activations]
    kept, parts = [x.T], list[Tensor]()
    for (weight, bias), name in zip(weights, [*names, None], strict=True):
        z = weight @ kept[-1] + bias
        kept.append(getattr(z, name)() if name else z)
    value, g = fit(kept.pop(), y.T, head, gain)
    for at, a in reversed(list(enumerate(kept))):
        parts[:0] = (g @ a.mT).flatten(1), g.sum(2)
        if at:
            g = weights[at][0].mT @ g * _SLOPES[names[at - 1]](a)
    add_prior(position, precision, value, gradient := torch.cat(parts, 1))
    return value, gradient
