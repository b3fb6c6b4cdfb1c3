"""torch's process-wide settings, as linearising needs them."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Lock
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

# A reentrant checkpoint hides its block from `autograd.grad`. Chunks bound the memory instead.
_UNCHECKPOINTED = SimpleNamespace(apply=lambda function, _, *args: function(*args))
_RECURRENT_NAMES = "RNN", "GRU", "LSTM"

_lock = Lock()
# For each attribute that is overridden: its original value, and the number of open blocks.
_held: dict[tuple[Any, str], tuple[Any, int]] = {}


@contextmanager
def shared(changes: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set attributes of global objects until the last thread that wants them so is done."""
    with _lock:
        for owner, name, value in changes:
            original, count = _held.get((owner, name)) or (getattr(owner, name), 0)
            setattr(owner, name, value)
            _held[owner, name] = original, count + 1
    try:
        yield
    finally:
        with _lock:
            for owner, name, _ in changes:
                original, count = _held.pop((owner, name))
                if count > 1:
                    _held[owner, name] = original, count - 1
                else:
                    setattr(owner, name, original)


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Let vmap loop over an operation that has no batching rule, without a warning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


def is_recurrent(model: nn.Module) -> bool:
    """Whether `model` has an RNN, GRU or LSTM layer, scripted or not."""
    return any(
        isinstance(module, nn.RNNBase)
        or (isinstance(module, torch.jit.ScriptModule) and module.original_name in _RECURRENT_NAMES)
        for module in model.modules()
    )


def allow_rnn_backward(model: nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """A context in which forward passes of `model` in eval mode can be differentiated.

    cuDNN's recurrent layers have a backward pass only in training mode, and no second derivative
    or batching rule, so cuDNN is disabled for a recurrent model on CUDA.
    """
    if device.type == "cuda" and is_recurrent(model):
        return shared([(torch.backends.cudnn, "enabled", False)])
    return nullcontext()


def use_tracing_settings() -> AbstractContextManager[None]:
    """A context without reentrant checkpoints and without attention's fast path."""
    return shared(
        [
            (checkpoint, "CheckpointFunction", _UNCHECKPOINTED),
            # It is taken only without gradients, and then gives other outputs at padded positions.
            (torch.backends.mha, "_is_fastpath_enabled", False),
        ]
    )
