"""A perceptron's log-density and its gradient, for many chains of weights at once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._op import check_floats, define

ACTIVATIONS = ("tanh", "sigmoid", "relu")
HEADS = ("gaussian", "categorical", "bernoulli")


def _allocate(
    position: Tensor,
    x: Tensor,
    y: Tensor,
    precision: Tensor | None,
    widths: Sequence[int],
    activations: Sequence[int],
    *_: Any,
) -> tuple[Tensor, Tensor]:
    check_floats("perceptron_density", position, x, y, *([] if precision is None else [precision]))
    if len(widths) != len(activations) + 2 or min(widths) < 1:
        raise ValueError(
            "perceptron_density takes at least two positive widths, and an activation for each "
            f"hidden one, got {list(widths)} and {len(activations)} activations"
        )
    P = sum(O * (I + 1) for I, O in pairwise(widths))
    if (
        position.shape[1:] != (P,)
        or x.shape[1:] != (widths[0],)
        or y.shape != (x.shape[0], widths[-1])
        or (precision is not None and precision.shape != (P,))
    ):
        raise ValueError(
            f"perceptron_density takes position [chains, {P}], x [N, {widths[0]}], y "
            f"[N, {widths[-1]}] and precision [{P}], got {list(position.shape)}, {list(x.shape)}, "
            f"{list(y.shape)} and {None if precision is None else list(precision.shape)}"
        )
    value = position.new_empty(position.shape[0], dtype=torch.float64)
    return value, position.new_empty(position.shape)


_op = define(
    __name__,
    "perceptron_density(Tensor position, Tensor x, Tensor y, Tensor? precision, int[] widths, "
    "int[] activations, int head, float gain) -> (Tensor, Tensor)",
    _allocate,
    # Each layer is a plain batched product, which cuBLAS computes.
    list_gpu_forms=lambda *_: ("reference",),
)


def perceptron_density(
    position: Tensor,
    x: Tensor,
    y: Tensor,
    widths: Sequence[int],
    activations: Sequence[str],
    head: str,
    gain: float = 1.0,
    precision: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """gain Σ ℓ(f(x), y) − ½ Σ precision θ² [chains], in float64, and its gradient [chains, P].

    A row θ of `position` holds each layer's weight [O, I] and then its bias. `widths` runs from
    that of x [N, I] to that of y [N, C], and each hidden layer has one of `ACTIVATIONS`. The
    results carry no gradient. For each output, ℓ is

        gaussian       −(y − f)² / 2
        categorical    y log softmax(f)
        bernoulli      y log sigmoid(f) + (1 − y) log sigmoid(−f)
    """
    if head not in HEADS or not set(activations) <= set(ACTIVATIONS):
        raise ValueError(
            f"head must be one of {HEADS} and activations among {ACTIVATIONS}, "
            f"got {head!r} and {list(activations)}"
        )
    with torch.no_grad():
        return _op(
            *(position.contiguous(), x, y),
            None if precision is None else precision.contiguous(),
            widths,
            [ACTIVATIONS.index(name) for name in activations],
            HEADS.index(head),
            gain,
        )
