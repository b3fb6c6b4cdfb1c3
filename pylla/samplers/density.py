"""Calls to a user's log-density, and the checks on what it returns."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .._utils.arguments import check_float64_support


class Differentiated(Protocol):
    """A log-density that supplies its own gradient, which is then used in place of autograd."""

    def value_and_grad(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Position [chains, D], and a batch if there are any -> [chains] and [chains, D]."""


# Position [chains, D], and a batch if there are any -> [chains].
LogProb = Callable[..., Tensor] | Differentiated


def describe(value: Any) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def per_chain(name: str, value: Any, position: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != position.shape[:1]:
        raise ValueError(
            f"{name} must return one value for each chain, a tensor [{len(position)}], got "
            f"{describe(value)}. Sum over every axis but the first, or wrap it in torch.vmap."
        )
    if value.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{name} must return float32 or float64, got {value.dtype}")
    return value


def value(log_prob: LogProb, position: Tensor) -> Tensor:
    if not callable(log_prob):
        return value_and_grad(log_prob, position)[0].clone()
    with torch.no_grad():
        return per_chain("log_prob", log_prob(position), position).clone()


def _differentiate(
    log_prob: Any, position: Tensor, batch: tuple[Any, ...], chain: int | None = None
) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        leaf = position.detach().requires_grad_()
        values = per_chain("log_prob", log_prob(leaf, *batch), position)
        total = (values if chain is None else values[chain]).sum()
    gradient = (
        torch.autograd.grad(total, leaf, allow_unused=True)[0] if total.requires_grad else None
    )
    if gradient is None:
        raise ValueError(
            "autograd finds no path from the position to log_prob's result. Write it in torch "
            "operations, give it a value_and_grad method, or use random_walk."
        )
    return values.detach(), gradient


def value_and_grad(log_prob: LogProb, position: Tensor, *batch: Any) -> tuple[Tensor, Tensor]:
    if not hasattr(log_prob, "value_and_grad"):
        return _differentiate(log_prob, position, batch)
    values, gradient = log_prob.value_and_grad(position, *batch)
    if not isinstance(gradient, Tensor) or gradient.shape != position.shape:
        raise ValueError(
            f"value_and_grad must return a gradient of shape {list(position.shape)}, "
            f"got {describe(gradient)}"
        )
    return per_chain("value_and_grad", values, position).detach(), gradient.detach().to(position)


def check_independent(log_prob: LogProb, position: Tensor, *batch: Any) -> None:
    """Refuse a density that mixes chains, as a sum without an axis does: its gradient is wrong."""
    if len(position) == 1 or hasattr(log_prob, "value_and_grad"):
        return
    # A term such as ‖x‖² has no gradient at zero, where chains often start.
    nearby = position + 1e-3 * (1 + position.abs())
    if _differentiate(log_prob, nearby, batch, 0)[1][1:].nan_to_num(0, 0, 0).any():
        raise ValueError(
            "log_prob's value for chain 0 depends on the other chains' positions. "
            "Give every sum or mean an axis, and keep the first."
        )


def check_position(position: Any, name: str = "init", *, flat: bool = True) -> Tensor:
    """A contiguous copy of the chains' start, which is [chains, D] and float if it is `flat`."""
    shape = "[chains, D]" if flat else "[chains, ...]"
    if not isinstance(position, Tensor):
        raise TypeError(f"{name} must be a tensor {shape}, got {type(position).__name__}")
    check_float64_support(position.device, "a sampler")
    if not position.numel() or not position.ndim or (flat and position.ndim != 2):
        raise ValueError(
            f"{name} must be {shape} and not empty, got {describe(position)}. "
            f"For one chain, pass {name}[None]."
        )
    if flat and position.dtype not in (torch.float32, torch.float64):
        raise TypeError(
            f"{name} must be float32 or float64, got {position.dtype}. "
            "For discrete states, use metropolis_hastings or gibbs."
        )
    check_start(name, position)
    return position.detach().clone(memory_format=torch.contiguous_format)


def check_like(name: str, value: Any, like: Tensor) -> None:
    if not isinstance(value, Tensor) or (value.shape, value.dtype) != (like.shape, like.dtype):
        raise ValueError(
            f"{name} must return a tensor of shape {list(like.shape)} and {like.dtype}, like its "
            f"start, got {describe(value)} and {getattr(value, 'dtype', 'no dtype')}"
        )


def rows(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1)


def finite_chains(values: Tensor) -> Tensor:
    if not values.is_floating_point():
        return values.new_ones(len(values), dtype=torch.bool)
    return rows(values * 0).sum(1) == 0


def check_start(name: str, values: Tensor) -> None:
    finite = finite_chains(values)
    if not finite.all():
        chains = (~finite).nonzero()[:, 0].tolist()
        raise ValueError(
            f"{name} is not finite at the start of {len(chains)} of {len(values)} chains, such as "
            f"{chains[:8]}. Start every chain where the density is positive and smooth."
        )
