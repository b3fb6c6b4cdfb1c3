"""The Metropolis correction."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Generator, Tensor

from .._utils.sampling import uniform_like
from .base import State

S = TypeVar("S", bound=State)


def accept(log_ratio: Tensor, nonfinite: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """Which chains take their proposal, and with what probability."""
    probability = log_ratio.double().clamp(max=0).exp_().masked_fill_(nonfinite, 0)
    return uniform_like(probability, generator) < probability, probability


def select(chosen: Tensor, proposed: S, current: S) -> S:
    """The proposed state in the chosen chains, and the current one in the others."""
    tensors = {
        name: torch.where(chosen.view(-1, *[1] * (new.ndim - 1)), new, getattr(current, name))
        for name, new in vars(proposed).items()
        if isinstance(new, Tensor)
    }
    return replace(proposed, **tensors)
