"""Float32 copies of half-precision tensors that autograd does not keep alive."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ...kernels._op import HALF_DTYPES

_SOURCE = "_pylla_half_source"


def upcast(tensor: Tensor) -> Tensor:
    """`tensor` in float32 if it has half precision, and otherwise itself."""
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def upcast_transiently(tensor: Tensor) -> Tensor:
    """A float32 copy, in place of which autograd saves `tensor` within `save_half_sources`."""
    copy = tensor.float()
    if tensor.layout == torch.strided and not tensor.is_inference():
        setattr(copy, _SOURCE, (tensor.detach(), tensor._version))
    return copy


class _SavedTensor(NamedTuple):
    tensor: Tensor
    version: int
    # If `tensor` is a half-precision source: the size, strides and offset of a view of its upcast.
    geometry: tuple[Any, ...] | None


def _pack(tensor: Tensor) -> _SavedTensor:
    base = tensor if tensor._base is None else tensor._base
    source, version = getattr(base, _SOURCE, (None, 0))
    if source is None or source._version != version or base._version:
        return _SavedTensor(tensor.detach(), tensor._version, None)
    return _SavedTensor(source, version, (tensor.shape, tensor.stride(), tensor.storage_offset()))


def _unpack(saved: _SavedTensor) -> Tensor:
    tensor, version, geometry = saved
    if tensor._version != version:  # autograd skips this check for a tensor with hooks
        raise RuntimeError(
            f"a {tensor.dtype} tensor {list(tensor.shape)} that the backward pass needs has been "
            "modified by an in-place operation"
        )
    return tensor if geometry is None else tensor.float().as_strided(*geometry)


def save_half_sources() -> AbstractContextManager[None]:
    """A context in which autograd saves the source of a transient upcast, and upcasts it again.

    Its hooks also replace those of a non-reentrant checkpoint, whose recomputation would run
    without upcasts. `torch.func` transforms support no hooks, and save the copies.
    """
    supports_hooks = (
        torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
        and not torch._C._are_functorch_transforms_active()
    )
    return saved_tensors_hooks(_pack, _unpack) if supports_hooks else nullcontext()
