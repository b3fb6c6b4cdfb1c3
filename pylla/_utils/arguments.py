"""Checks of users' arguments."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

import torch
from torch import Tensor


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in list(choices):
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def check_float64_support(device: torch.device, purpose: str) -> None:
    """Reject a `device` without float64, which `purpose` needs."""
    if device.type == "mps":
        raise ValueError(
            f"{purpose} needs float64, which the device {str(device)!r} (Apple's MPS) does not "
            'support; move the model and its data to the CPU with .to("cpu")'
        )


def positive(name: str, value: float | Tensor) -> Tensor:
    """A float64 vector copy of a number or a vector, which keeps any gradient."""
    with torch.inference_mode(False):
        tensor = torch.as_tensor(value, dtype=torch.float64).clone()
    if tensor.ndim > 1 or not tensor.numel() or not ((tensor > 0) & tensor.isfinite()).all():
        raise ValueError(f"{name} must be positive and finite, a number or a vector, got {value}")
    return tensor.reshape(-1)


def positive_scalar(name: str, value: float | Tensor) -> Tensor:
    if len(vector := positive(name, value)) > 1:
        raise ValueError(f"{name} must be one number, got {value}")
    return vector[0]


def checked_prior_mean(value: float | Tensor, weights: Tensor) -> Tensor:
    """One number, or one for each of `weights` [P], as a copy of their kind."""
    mean = torch.as_tensor(value, dtype=torch.float64).detach().to(weights, copy=True)
    if mean.shape not in ((), (1,), weights.shape) or not mean.isfinite().all():
        raise ValueError(f"prior_mean must be 1 or {len(weights)} finite numbers, got {value}")
    return mean
