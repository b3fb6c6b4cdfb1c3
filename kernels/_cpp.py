"""Calls into the C++ extension."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

try:
    # Loaded after torch, so that its OpenMP calls bind to torch's runtime and share one pool.
    import pylla._native as native
except ModuleNotFoundError:
    raise ImportError(
        f"pylla's C++ extension is not built for {sys.executable}, which found only the sources in "
        f"{Path(__file__).parents[1]}. Run `{sys.executable} -m pip install .` in the repository's "
        "root, or use the Python that pylla was installed with (after `make`, .venv/bin/python)"
    ) from None

__all__ = ["call", "native"]


def call(function: Callable[..., None], *args: Any) -> None:
    """Run one of the extension's functions on these tensors' memory, with torch's threads."""
    # Unlike Tensor.numpy, DLPack leaves the tensor's storage resizable, and is faster.
    lent = [to_dlpack(arg) if isinstance(arg, Tensor) else arg for arg in args]
    function(*lent, torch.get_num_threads())
