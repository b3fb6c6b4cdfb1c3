"""Recording the calls that make the host wait for a device."""

import traceback
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from emulated_device import INDEXING_OPERATORS, EagerDispatchMode, get_leaves

from pylla._utils.transfer import HostCopy

aten = torch.ops.aten
# On CUDA, each returns a value or a size that the data decide, or reads a library's status.
_BLOCKING_OPERATORS = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose),
    *(aten.nonzero, aten.masked_select, aten.bincount, aten.isin),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive),
    *(aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd),
}


def _get_call_site(name):
    for frame, line_number in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("pylla."):
            return f"{name} at {frame.f_globals['__name__']}:{line_number}"
    return name


class _Recorder(EagerDispatchMode):
    def __init__(self, device, calls):
        super().__init__()
        self._device_type, self._calls = device.type, calls

    def _is_blocking(self, operator, args, kwargs, result):
        def is_on_device(tensor):
            return isinstance(tensor, torch.Tensor) and tensor.device.type == self._device_type

        packet = operator.overloadpacket
        if packet is aten._to_copy:
            return is_on_device(args[0]) != is_on_device(result) and not kwargs.get("non_blocking")
        if packet is aten.copy_:
            return is_on_device(args[0]) != is_on_device(args[1]) and not any(args[2:])
        if packet in INDEXING_OPERATORS and is_on_device(args[0]):
            indices = [index for index in args[1] if index is not None]
            return any(index.dtype == torch.bool or not is_on_device(index) for index in indices)
        is_dynamic = packet is aten.repeat_interleave and kwargs.get("output_size") is None
        reads = packet in _BLOCKING_OPERATORS or is_dynamic
        return reads and any(map(is_on_device, get_leaves(args)))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if self._is_blocking(operator, args, kwargs or {}, result):
            self._calls.append(_get_call_site(str(operator)))
        return result


@contextmanager
def _record_cuda_warnings(calls):
    def record_warning(message, *_):
        if "synchronizing CUDA operation" in str(message):
            calls.append(_get_call_site("a synchronizing CUDA operation"))

    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = record_warning
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def record_synchronizations(device):
    """Yields a list that receives the call site of each wait for `device`.

    CUDA reports its own. For another device they are the calls that would block on CUDA; for the
    CPU, that is every read of a tensor's values.
    """
    calls = []

    def record_method(owner, name):
        method = getattr(owner, name)

        def call_method(self):
            calls.append(_get_call_site(name))
            return method(self)

        return mock.patch.object(owner, name, call_method)

    with ExitStack() as stack:
        is_cuda = device.type == "cuda"
        stack.enter_context(_record_cuda_warnings(calls) if is_cuda else _Recorder(device, calls))
        stack.enter_context(record_method(HostCopy, "get_result"))
        if device.type == "cpu":  # these run no operator
            stack.enter_context(record_method(torch.Tensor, "tolist"))
            stack.enter_context(record_method(torch.Tensor, "numpy"))
        yield calls
