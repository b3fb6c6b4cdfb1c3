"""How much working memory to use, and refusing, before allocating, what cannot fit."""

import os
import sys
from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

MEMORY_BUDGET = 192 << 20
# Bytes from which NumPy asks for huge pages, and from which malloc maps new ones for every tensor.
_HUGE, _MAPPED = 4 << 20, 32 << 20


def capacity(device: torch.device) -> int:
    """The device's memory in bytes; unbounded where the platform does not report it."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):  # Windows has no sysconf
        return sys.maxsize


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    nbytes = prod(shape) * dtype.itemsize
    if device.type != "cpu" or nbytes < _HUGE:
        return torch.empty(shape, dtype=dtype, device=device)
    # Page faults are most of the cost of filling it, and NumPy asks the system for huge pages.
    return torch.from_numpy(np.empty(nbytes, np.uint8)).view(dtype).view(*shape)


def joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`torch.cat` of tensors of one dtype, for a result that may be large."""
    first = parts[0]
    if sum(part.nbytes for part in parts) < _MAPPED or any(part.requires_grad for part in parts):
        return torch.cat(list(parts), axis)
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return torch.cat(list(parts), axis, out=empty(shape, first.dtype, first.device))


def budget(given: int | None, model: nn.Module, device: torch.device) -> int:
    """By default, enough rows to repay reading the model's weights, and to fill a GPU."""
    if given is None:
        weights = sum(parameter.nbytes for parameter in model.parameters())
        share = capacity(device) // 16
        return share if device.type == "cuda" else max(MEMORY_BUDGET, min(4 * weights, share))
    if not given > 0:
        raise ValueError(f"memory_budget must be a positive byte count, got {given}")
    return int(given)


def check_fits(
    nbytes: int,
    device: torch.device,
    what: str,
    remedy: str,
    grows: tuple[int, str, int] | None = None,
) -> None:
    """`grows` is a count, its unit, and the power of it that the size goes as."""
    if nbytes > (limit := capacity(device)):
        if grows:
            count, unit, power = grows
            remedy = (
                f"about {int(count * (limit / nbytes) ** (1 / power)):,} {unit} would fit; {remedy}"
            )
        raise MemoryError(
            f"{what} needs {nbytes / 2**30:,.1f} GiB, but the {device.type} has "
            f"{limit / 2**30:,.1f} GiB; {remedy}"
        )
