"""A model's input: a tensor, or a mapping or tuple that holds tensors, examples first.

Beside tensors, a container may hold lists with an entry for each example, which are cut with the
rows, and other values, which go to the model as they are.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from . import checks
from .transfer import send_tensor

Inputs = Tensor | Mapping[str, Any] | tuple[Any, ...] | list[Any]


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _branches(value: Any) -> Sequence[Any]:
    """The contents of a container that holds examples' tensors; of anything else, none."""
    if not isinstance(value, Mapping | tuple | list):
        return ()
    parts = list(value.values()) if isinstance(value, Mapping) else value
    return parts if any(_has_rows(part) or _branches(part) for part in parts) else ()


def _leaves(x: Any) -> Iterator[Any]:
    return chain.from_iterable(map(_leaves, parts)) if (parts := _branches(x)) else iter([x])


def _with_leaves(x: Any, leaves: Iterator[Any]) -> Any:
    if not (parts := [_with_leaves(part, leaves) for part in _branches(x)]):
        return next(leaves)
    if isinstance(x, Mapping):
        return dict(zip(x, parts, strict=True))
    return x._make(parts) if hasattr(x, "_make") else type(x)(parts)


def tensors(x: Inputs) -> list[Tensor]:
    """The tensors that hold examples."""
    found = [x] if _has_rows(x) else list(filter(_has_rows, _leaves(x)))
    if not found:
        raise TypeError(
            "inputs must be a tensor, or a mapping or tuple of tensors, with examples along the "
            f"first axis; got {type(x).__name__}"
        )
    return found  # type: ignore[return-value]


def count(x: Inputs) -> int:
    sizes = {tensor.shape[0] for tensor in tensors(x)}
    if len(sizes) > 1:
        raise ValueError(f"the input's tensors differ in their number of rows: {sorted(sizes)}")
    return sizes.pop()


def _is_listed(value: Any, rows: int) -> bool:
    return isinstance(value, list) and len(value) == rows


def has_lists(x: Inputs) -> bool:
    N = count(x)
    return any(_is_listed(leaf, N) for leaf in _leaves(x))


def row_shape(x: Inputs) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape[1:] for tensor in tensors(x))


def apply(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    if isinstance(x, Tensor):
        return function(x)
    return _with_leaves(x, (function(leaf) if _has_rows(leaf) else leaf for leaf in _leaves(x)))


def copy(x: Inputs, channels_last: bool) -> Inputs:
    """With any images among them laid out so."""

    def clone(tensor: Tensor) -> Tensor:
        last = channels_last and tensor.ndim == 4 and tensor.is_floating_point()
        return tensor.clone(memory_format=torch.channels_last if last else torch.preserve_format)

    return apply(clone, x)


def select_rows(tensor: Tensor, index: slice | Tensor | list[int]) -> Tensor:
    """`tensor[index]`. An index on the host is sent to the device without synchronising."""
    if isinstance(index, list):
        index = torch.tensor(index, dtype=torch.long, device="cpu")
    if isinstance(index, Tensor) and index.device != tensor.device:
        index = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        index = send_tensor(index, tensor.device)
    return tensor[index]


def take(x: Inputs, index: slice | Tensor | list[int]) -> Inputs:
    if isinstance(x, Tensor):
        return select_rows(x, index)
    N = count(x)

    def cut(leaf: Any) -> Any:
        if _is_listed(leaf, N):
            return [leaf[row] for row in select_rows(torch.arange(N, device="cpu"), index).tolist()]
        return select_rows(leaf, index) if _has_rows(leaf) else leaf

    return _with_leaves(x, map(cut, _leaves(x)))


def rebuild(like: Inputs, values: Sequence[Tensor]) -> Inputs:
    """`like` with `values` in the places of `tensors(like)`."""
    remaining = iter(values)
    return apply(lambda _: next(remaining), like)


def outline(x: Inputs) -> str:
    """Equal for inputs that `cat` joins without loss: rows of one shape, and equal other values."""
    if isinstance(x, Tensor):
        return str(x.shape[1:])
    N = count(x)

    def describe(leaf: Any) -> Any:
        if _has_rows(leaf) or _is_listed(leaf, N):
            return getattr(leaf, "shape", ())[1:]
        return leaf if isinstance(leaf, str | int | float | None) else id(leaf)

    return str(_with_leaves(x, map(describe, _leaves(x))))


def joinable(x: Inputs, y: Inputs) -> bool:
    return outline(x) == outline(y)


def cat(parts: Sequence[Inputs]) -> Inputs:
    if len(parts) == 1:
        return parts[0]
    N = count(parts[0])

    def join(*group: Any) -> Any:
        if _is_listed(group[0], N):
            return list(chain.from_iterable(group))
        return torch.cat(group) if _has_rows(group[0]) else group[0]

    return _with_leaves(parts[0], map(join, *map(_leaves, parts)))


def check_finite(tensor: Tensor, what: str) -> None:
    """Raise a ValueError, now or when the deferred checks are read, for any NaN or infinity."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    # The sum is one quick pass; it can overflow, so it only clears a tensor.
    if tensor.is_floating_point() and (checks.defers(tensor) or not isfinite(tensor.sum())):
        message = f"found NaN or infinity in {what}"
        # x − x is zero for a finite x, and NaN otherwise.
        checks.raise_if((tensor - tensor).sum(), partial(ValueError, message), message)


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)
        elif type(value) is slice:
            yield from tensors_in((value.start, value.stop, value.step))
