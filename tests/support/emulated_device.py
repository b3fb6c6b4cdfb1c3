"""An accelerator that the CPU emulates, with CUDA's rules for mixing devices.

Its tensors report the device "meta", which every build of torch supports, and hold their values in
CPU tensors. An operator rejects a mix of them and plain CPU tensors, and a generator of the other
device.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from pylla._utils import transfer

DEVICE = torch.device("meta")

aten = torch.ops.aten
# They accept index tensors on the host.
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_Generator, _autocast = torch.Generator, torch.autocast
# The device's generators, by address: an operator receives another Python object for each.
_generators = {}


def _is_emulated(device):
    return device is not None and torch.device(device).type == DEVICE.type


def _map_leaves(function, value):
    """On an operator's arguments, this is several times faster than torch's `tree_map`."""
    if type(value) in (list, tuple):
        return type(value)([_map_leaves(function, item) for item in value])
    if type(value) is dict:
        return {key: _map_leaves(function, item) for key, item in value.items()}
    return function(value)


def get_leaves(*values):
    leaves = []
    _map_leaves(leaves.append, values)
    return leaves


def _get_host_values(value):
    return value.host_values if type(value) is EmulatedTensor else value


class EmulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.host_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_operator(operator, args, kwargs or {})

    def __repr__(self):
        return f"EmulatedTensor({self.host_values})"

    def __deepcopy__(self, memo):
        duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            duplicate = torch.nn.Parameter(duplicate, self.requires_grad)
        return memo.setdefault(id(self), duplicate)

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, tensor):
        torch.Tensor.data.__set__(self, tensor)
        self.host_values = tensor.host_values

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("cannot convert a device tensor to numpy; use Tensor.cpu() first")
        return self.detach().cpu().numpy()

    def data_ptr(self):
        return self.host_values.data_ptr()


def _check_devices(operator, args, kwargs, leaves, is_on_device):
    for generator in (leaf for leaf in leaves if isinstance(leaf, _Generator)):
        if (generator._cdata in _generators) != is_on_device:
            raise RuntimeError(f"{operator} got a generator on the other device")
    # With a `device` argument, an operand gives only a shape and a dtype.
    if operator.overloadpacket is aten.copy_ or not is_on_device or kwargs.get("device"):
        return
    if operator.overloadpacket in INDEXING_OPERATORS:
        leaves = [args[0], *args[2:]]
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor) and not isinstance(leaf, EmulatedTensor):
            is_written = operator._schema.is_mutable and leaf is args[0]
            # Entrywise operators take a 0-d host tensor as a number; `cat` and `stack` do not.
            is_scalar = not leaf.ndim and any(leaf is value for value in (*args, *kwargs.values()))
            if (is_written or not is_scalar) and not leaf._is_zerotensor():
                raise RuntimeError(f"{operator} got tensors on two devices, {DEVICE} and cpu")


def _run_operator(operator, args, kwargs):
    leaves = get_leaves(args, kwargs)
    operands = [leaf for leaf in leaves if type(leaf) is EmulatedTensor]
    target = kwargs.get("device")
    is_on_device = bool(operands) if target is None else _is_emulated(target)
    if not operands and not is_on_device and not kwargs.get("generator"):
        return operator(*args, **kwargs)
    _check_devices(operator, args, kwargs, leaves, is_on_device)
    host_args, host_kwargs = _map_leaves(_get_host_values, (args, kwargs))
    if target is not None:
        host_kwargs["device"] = torch.device("cpu")
    result = operator(*host_args, **host_kwargs)
    if operator.overloadpacket is aten.copy_:
        return args[0]
    written = {id(t.host_values): t for t in operands} if operator._schema.is_mutable else {}

    def wrap(value):
        if not isinstance(value, torch.Tensor) or not is_on_device:
            return value
        if (tensor := written.get(id(value))) is None:
            return EmulatedTensor(value)
        if (tensor.shape, tensor.stride()) != (value.shape, value.stride()):
            with torch._C._DisableTorchDispatch():  # as after `squeeze_`, or a resized `out`
                tensor.resize_(value.untyped_storage().nbytes() // value.itemsize)
                tensor.as_strided_(value.shape, value.stride(), value.storage_offset())
        return tensor

    return _map_leaves(wrap, result)


class EagerDispatchMode(TorchDispatchMode):
    """A mode that does not import torch's compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False


class _OperatorMode(EagerDispatchMode):
    """Handles the operators that have no emulated operand: factories and copies to the device."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _run_operator(operator, args, kwargs or {})


class _LiteralMode(TorchFunctionMode):
    """torch discards Python data that it converts to a meta tensor, before any dispatch."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            options = {"dtype": args[0].dtype, "device": args[0].device}
            function, args, kwargs = torch.tensor, args[1:], options | kwargs
        if function in (torch.tensor, torch.as_tensor) and not torch.is_tensor(args[0]):
            if _is_emulated(kwargs.get("device") or _device.CURRENT_DEVICE):
                return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        elif function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            axes = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(i, device="cpu") if type(i) is list else i for i in axes)
            args = args[0], index, *args[2:]
        return function(*args, **kwargs)


class _GeneratorType(type(_Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _Generator)


class _EmulatedGenerator(_Generator, metaclass=_GeneratorType):
    def __new__(cls, device="cpu"):
        return super().__new__(cls) if _is_emulated(device) else _Generator(device)

    def __init__(self, device):
        _generators[self._cdata] = self

    @property
    def device(self):
        return DEVICE


def _create_autocast(device_type, *args, **kwargs):
    return _autocast("cpu" if _is_emulated(device_type) else device_type, *args, **kwargs)


@contextmanager
def emulate_device():
    """Within the block, `DEVICE` is an asynchronous accelerator that computes on the CPU."""
    modules = [module for name, module in sys.modules.items() if name.startswith("pylla.")]
    owners = [torch, *(module for module in modules if vars(module).get("Generator") is _Generator)]
    with ExitStack() as stack:
        for context in (
            *(mock.patch.object(owner, "Generator", _EmulatedGenerator) for owner in owners),
            mock.patch.object(torch, "autocast", _create_autocast),
            mock.patch.object(transfer, "ASYNCHRONOUS", {*transfer.ASYNCHRONOUS, DEVICE.type}),
            mock.patch.object(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused"),
            _LiteralMode(),
            _OperatorMode(),
        ):
            stack.enter_context(context)
        yield DEVICE
