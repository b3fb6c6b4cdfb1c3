"""CPU kernels that make autograd record the graph nodes of cuDNN and MIOpen."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

from pylla.linearize.model import settings

# cuDNN's codes for the kinds of recurrent layer.
_RNN_OPERATORS = {2: torch.ops.aten.lstm.input, 3: torch.ops.aten.gru.input}


def _compute_cudnn_batch_norm(x, *arguments):
    reserve = torch.empty(0, dtype=torch.uint8, device=x.device)
    return (*torch.native_batch_norm(x, *arguments), reserve)


_BATCH_NORM_KERNELS = {"cudnn": _compute_cudnn_batch_norm, "miopen": torch.native_batch_norm}


@contextmanager
def emulate_batch_norm(backend):
    """Dispatch affine batch norm of CPU tensors to the operator of "cudnn" or "miopen"."""
    name = f"{backend}_batch_norm"

    def select_operator(x, weight, bias, mean, variance, training, momentum, epsilon, enabled):
        is_supported = enabled and weight is not None and bias is not None
        operator = getattr(torch, name if is_supported else "native_batch_norm")
        return operator(x, weight, bias, mean, variance, training, momentum, epsilon)[0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, _BATCH_NORM_KERNELS[backend], "CPU")
        library.impl("batch_norm", select_operator, "AutogradCPU")
        yield


def _select_rnn_operator(mode, x, state, weights, *options):
    if not torch.backends.cudnn.enabled:
        return _RNN_OPERATORS[mode].decompose(x, state, weights, *options)
    has_biases, layer_count, dropout, training, bidirectional, batch_first = options
    hidden, cell = state if mode == 2 else (state, None)
    sizes = mode, hidden.shape[2], 0, layer_count
    flags = batch_first, dropout, training, bidirectional
    stride = 4 if has_biases else 2
    found = torch._cudnn_rnn(x, weights, stride, None, hidden, cell, *sizes, *flags, [], None)
    return found[: 3 if mode == 2 else 2]


def _compute_cudnn_rnn(x, weights, stride, _buffer, hidden, cell, mode, *arguments):
    _, _, layer_count, batch_first, dropout, training, bidirectional, *_ = arguments
    options = stride == 4, layer_count, dropout, training, bidirectional, batch_first
    state = [hidden, cell] if mode == 2 else hidden
    found = _RNN_OPERATORS[mode].decompose(x, state, weights, *options)
    return (*found, *(x.new_empty(0) for _ in range(5 - len(found))))


def _reject_rnn_backward(*_):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


@contextmanager
def emulate_rnn():
    """Dispatch LSTMs and GRUs on the CPU to cuDNN's operator while cuDNN is enabled, for a model
    in eval mode. pylla treats them as it does on CUDA."""
    allow_rnn_backward, cuda = settings.allow_rnn_backward, torch.device("cuda")
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(
            settings, "allow_rnn_backward", lambda model, _: allow_rnn_backward(model, cuda)
        ),
    ):
        for mode, operator in _RNN_OPERATORS.items():
            library.impl(operator, partial(_select_rnn_operator, mode), "AutogradCPU")
        library.impl("_cudnn_rnn", _compute_cudnn_rnn, "CPU")
        library.impl("_cudnn_rnn_backward", _reject_rnn_backward, "CPU")
        yield
