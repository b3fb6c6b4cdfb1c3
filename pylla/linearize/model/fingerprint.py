"""Telling whether a model is still, or again, the one that was fitted."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._utils import checks
from ..._utils.digest import compute_digest
from ..._utils.transfer import is_asynchronous
from .weights import uncompiled

# A tensor of at most so many elements is compared bit for bit.
_SMALL = 4096
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32, 16: torch.int32}
# On an accelerator, a launch costs more than copying a tensor of under `_FUSED_BYTES`. Such tensors
# are concatenated into buffers of up to `_BUFFER_BYTES`, which one launch reduces.
_FUSED_BYTES, _BUFFER_BYTES = 32 << 20, 128 << 20
# The number of sums that a buffer reduces to. It is prime, so that permuting rows or columns moves
# values between the sums.
_LANE_COUNT = 65521

_Metadata = tuple[torch.device, torch.dtype, torch.Size]


def _watched(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """All but the buffers that are not saved with a model, which are mostly its caches."""
    for prefix, module in uncompiled(model).named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            saved = name not in module._non_persistent_buffers_set
            if tensor is not None and saved and tensor.layout == torch.strided:
                yield f"{prefix}.{name}" if prefix else name, tensor


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in _watched(model) if tensor.numel()}


def _get_metadata(tensor: Tensor) -> _Metadata:
    return tensor.device, tensor.dtype, tensor.shape


def _is_small(tensor: Tensor) -> bool:
    return tensor.ndim < 2 or tensor.numel() <= _SMALL


def _view_as_integers(rows: Tensor) -> Tensor:
    """The bits of a contiguous matrix."""
    # Narrow values go several to a word, so that summing need not widen them first.
    packs = rows.itemsize < 8 and not rows.shape[1] * rows.itemsize % 8
    if packs and rows.storage_offset() * rows.itemsize % 8:  # words must be aligned
        rows = rows.clone()
    return rows.flatten().view(torch.int64 if packs else _BITS[rows.itemsize]).view(len(rows), -1)


def _concatenate_values(tensors: Sequence[Tensor]) -> Tensor:
    """The entries of tensors of one dtype and device, as a vector. It may be a view."""
    if tensors[0].is_quantized:
        tensors = [tensor.int_repr() for tensor in tensors]
    values = torch._utils._flatten_dense_tensors(tensors).resolve_conj().resolve_neg()
    # A single entry is contiguous at any stride, which `view(dtype)` rejects.
    return values if values.stride() == (1,) else values.as_strided(values.shape, (1,))


def _compute_exact_checksum(tensors: Sequence[Tensor]) -> Tensor:
    values = _concatenate_values(tensors)
    return values.view(_BITS[values.itemsize])


def _compute_row_checksum(tensors: Sequence[Tensor]) -> Tensor:
    """Of one tensor: its first row, and each row's sum of bits."""
    bits = _view_as_integers(_concatenate_values(tensors).view(len(tensors[0]), -1))
    return torch.cat([bits[0], bits.sum(1)])


def _compute_lane_checksum(tensors: Sequence[Tensor]) -> Tensor:
    """The sums of words that are `_LANE_COUNT` apart, and the words after the last whole row."""
    values = _concatenate_values(tensors)
    width = _LANE_COUNT * max(1, 8 // values.itemsize)
    if not (row_count := len(values) // width):
        return _compute_exact_checksum([values])
    rows, remainder = values.split([row_count * width, len(values) % width])
    sums = _view_as_integers(rows.view(row_count, width)).sum(0)
    return torch.cat([sums.view(_BITS[values.itemsize]), remainder.view(_BITS[values.itemsize])])


class _Group(NamedTuple):
    """Tensors of one dtype and device, by index, that share a checksum."""

    compute_checksum: Callable[[Sequence[Tensor]], Tensor]
    indices: list[int]


def _group_tensors(tensors: Sequence[Tensor]) -> list[_Group]:
    groups: list[_Group] = []
    open_groups: dict[Hashable, tuple[_Group, int]] = {}  # with their sizes in bytes
    for index, tensor in enumerate(tensors):
        if _is_small(tensor):
            method = _compute_exact_checksum
        elif is_asynchronous(tensor) and tensor.nbytes < _FUSED_BYTES:
            method = _compute_lane_checksum
        else:
            groups.append(_Group(_compute_row_checksum, [index]))
            continue
        key = method, tensor.device, tensor.dtype
        group, byte_count = open_groups.get(key, (None, 0))
        if group is None or byte_count + tensor.nbytes > _BUFFER_BYTES:
            groups.append(group := _Group(method, []))
            byte_count = 0
        group.indices.append(index)
        open_groups[key] = group, byte_count + tensor.nbytes
    return groups


def _compute_tensor_checksum(tensor: Tensor) -> Tensor:
    return (_compute_exact_checksum if _is_small(tensor) else _compute_row_checksum)([tensor])


class Checksums:
    """Checksums of a model's parameters and buffers.

    Unlike version counters, they detect writes to `.data`, and accept reloading equal values.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module) -> None:
        named = dict(_watched(model))
        self._metadata = {name: _get_metadata(tensor) for name, tensor in named.items()}
        tensors = list(named.values())
        self._groups = _group_tensors(tensors)
        self._expected = {key: part.clone() for key, part in self._compute_fused(tensors).items()}
        # Read only after a failure, to name the tensor that has changed.
        self._by_tensor = [_compute_tensor_checksum(tensor).clone() for tensor in tensors]

    def _compute_fused(self, tensors: Sequence[Tensor]) -> dict[torch.device, Tensor]:
        """All the groups' checksums, as one vector on each device."""
        parts: dict[torch.device, list[Tensor]] = {}
        for compute_checksum, indices in self._groups:
            checksum = compute_checksum([tensors[index] for index in indices])
            parts.setdefault(checksum.device, []).append(checksum)
        return {
            device: torch.cat([part.view(torch.uint8) for part in found]) if found[1:] else found[0]
            for device, found in parts.items()
        }

    @torch.no_grad()
    def _create_value_error(self, tensors: Sequence[Tensor]) -> RuntimeError:
        for name, tensor, expected in zip(self._metadata, tensors, self._by_tensor, strict=True):
            if not expected.equal(_compute_tensor_checksum(tensor)):
                return RuntimeError(f"the model's {name!r} has changed since the fit; fit again")
        return RuntimeError("one of the model's weights has changed since the fit; fit again")

    def _create_metadata_error(self, found: Mapping[str, _Metadata]) -> RuntimeError:
        name = next(k for k in {**found, **self._metadata} if found.get(k) != self._metadata.get(k))
        before, after = (
            "absent" if entry is None else f"{entry[1]} {list(entry[2])} on device {entry[0]}"
            for entry in (self._metadata.get(name), found.get(name))
        )
        return RuntimeError(
            f"the model's {name!r} has changed since the fit, from {before} to {after}; fit again"
        )

    def check_model(self, model: nn.Module) -> None:
        """Raise a RuntimeError if a tensor has changed. The check of values can be deferred."""
        if checks.is_pending(self):
            return
        named = dict(_watched(model))
        metadata = {name: _get_metadata(tensor) for name, tensor in named.items()}
        if metadata != self._metadata:
            raise self._create_metadata_error(metadata)
        tensors = [named[name] for name in self._metadata]
        with torch.no_grad():
            for device, found in self._compute_fused(tensors).items():
                failed = (found != self._expected[device]).any()
                checks.raise_if(failed, partial(self._create_value_error, tensors), self)


def _layers(model: nn.Module) -> list[str]:
    kinds = [(name, type(module)) for name, module in uncompiled(model).named_modules()]
    return [f"{name} {k.__name__}" for name, k in kinds if k.__module__.startswith("torch.")]


def fingerprint(model: nn.Module) -> str:
    """Of the tensors, and of which of torch's layers stands where. Users may rename their own."""
    return sha256(" ".join([*_layers(model), compute_digest(_tensors(model))]).encode()).hexdigest()


def _summary(value: Any) -> str:
    if isinstance(value, Tensor):
        value = value.detach()
        if value.numel() == 1:
            return f"{value.item()}"
        return f"{value.dtype} {list(value.shape)} with hash {compute_digest({'': value})[:16]}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_summary(value[key])}" for key in sorted(value))
    return f"[{', '.join(map(_summary, value))}]" if isinstance(value, list | tuple) else str(value)


def summaries(model: nn.Module, settings: Mapping[str, Any]) -> dict[str, str]:
    """Short texts, which are equal where settings and the parts of a model are."""
    layers = {
        f"the model's layer {k!r}": v for k, _, v in (s.rpartition(" ") for s in _layers(model))
    }
    tensors = {f"the model's {name!r}": tensor for name, tensor in _tensors(model).items()}
    return {key: _summary(value) for key, value in {**settings, **layers, **tensors}.items()}


def first_difference(found: Sequence[Mapping[str, str]]) -> str | None:
    """In words, how one of several `summaries` differs from the first."""
    for at, other in enumerate(found[1:], 1):
        for key in {**found[0], **other}:
            if (ours := found[0].get(key)) != (theirs := other.get(key)):
                return f"0 and {at} differ in {key} ({ours!s:.200} against {theirs!s:.200})"
    return None
