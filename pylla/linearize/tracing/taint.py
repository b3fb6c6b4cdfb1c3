"""Whether the data may decide which of a batch's rows go where."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..._utils.inputs import tensors_in

_INDEXES = re.compile(
    r"__[gs]etitem__|.*(index|gather|scatter|take|put|select|split|pack|interleave|embedding|one_hot).*"
)
_ESCAPES = re.compile(r"item|tolist|numpy|__(int|float|index|array)__|sort|topk|rand(perm|int)")
# Their result's values do not depend on their operand's.
_BLIND = re.compile(r"new_(zeros|ones|full|empty)|(zeros|ones|full|empty)_like")
_ELEMENTWISE = re.compile(
    r"_*[ri]?(add|sub|mul|mod|remainder|and|or|invert|eq|ne|[lg][te]|clamp|to|int|long|bool)_*"
)
_ALONG_AXIS = re.compile(r"sum|cumsum|argm(ax|in)|am(ax|in)")


@cache
def _kind(func: Any, kinds: tuple[re.Pattern[str], ...]) -> re.Pattern[str] | None:
    name = getattr(func, "__name__", "")
    return next((kind for kind in kinds if kind.fullmatch(name)), None)


class _UnmodifiedTensors:
    """A set of tensors. An in-place write removes one from it."""

    def __init__(self) -> None:
        self._versions: dict[int, tuple[Tensor, int]] = {}

    def add(self, tensor: Tensor) -> None:
        if not tensor.is_inference():  # which has no version counter
            self._versions[id(tensor)] = tensor, tensor._version

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._versions and self._versions[id(value)][1] == value._version


class Flow:
    """Follows the integer and boolean tensors that derive from the inputs.

    Tokens and masks are harmless until they index something other than a table of weights, or the
    positions of their own example. A comparison of activations, or a number that Python has read,
    may do anything.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.by_data, self._example_count = False, inputs[0].shape[0]
        # Each tensor is kept, so that its id stays its own.
        self._derived = {id(t): t for t in inputs if not t.is_floating_point()}
        # The derived tensors whose row n depends on example n alone, and results of `arange(N)`.
        self._per_example, self._example_indices = _UnmodifiedTensors(), _UnmodifiedTensors()
        for tensor in self._derived.values():
            self._per_example.add(tensor)

    def derives(self, tensor: Tensor) -> bool:
        return id(tensor) in self._derived or id(tensor._base) in self._derived

    def _is_per_example(self, func: Any, operands: tuple[Any, ...], result: Tensor) -> bool:
        """Whether row n of an operation's derived `result` depends on example n alone."""
        derived = [tensor for tensor in tensors_in(operands) if self.derives(tensor)]
        kind = _kind(func, (_ELEMENTWISE, _ALONG_AXIS))
        if kind is None or not all(tensor in self._per_example for tensor in derived):
            return False
        if kind is _ELEMENTWISE:
            return all(tensor.ndim == result.ndim for tensor in derived)
        source, axis, *_ = *operands, None
        return type(axis) is int and isinstance(source, Tensor) and axis not in (0, -source.ndim)

    def _selects_own_positions(self, func: Any, operands: tuple[Any, ...]) -> bool:
        """Whether this is `h[arange(N), t]` or `h[t, arange(N)]`, with t[n] from example n."""
        if func is not Tensor.__getitem__ or type(operands[1]) is not tuple:
            return False
        source, index = operands
        if len(index) < 2 or next(tensors_in(index[2:]), None) is not None:
            return False
        return any(
            examples in self._example_indices
            and positions in self._per_example
            and source.shape[axis] == self._example_count
            and positions.shape == examples.shape
            and positions.dtype in (torch.int32, torch.int64)
            for axis, (examples, positions) in enumerate([index[:2], index[1::-1]])
        )

    def note(self, func: Any, operands: tuple[Any, ...], result: Any, table: bool) -> None:
        """Take in one operation; `table` says that it looks up rows of a parameter."""
        kind = _kind(func, (_ESCAPES, _INDEXES, _BLIND))
        discrete = [t for t in tensors_in([result]) if not t.is_floating_point()]
        if self.by_data or kind is _BLIND or not (kind or discrete):
            return
        given = list(tensors_in(operands))
        derived = [t for t in given if self.derives(t)]
        real = any(t.is_floating_point() for t in given)
        if func is torch.arange and not given:
            bounds = [value for value in operands if type(value) is int]
            if bounds in ([self._example_count], [0, self._example_count]):
                self._example_indices.add(result)
        elif kind is _ESCAPES:
            self.by_data = real or bool(derived) or not given
        elif kind is _INDEXES and not table and not self._selects_own_positions(func, operands):
            self.by_data = any(t is not given[0] for t in derived)
            self.by_data |= bool(derived) and func.__name__ in ("embedding", "one_hot")
            discrete += given[:1] if func.__name__ == "__setitem__" and not real else []
        self.by_data |= real and bool(discrete)
        if derived:
            if isinstance(result, Tensor) and self._is_per_example(func, operands, result):
                self._per_example.add(result)
            bases = [t._base for t in discrete if t._base is not None]
            self._derived |= {id(t): t for t in (*discrete, *bases)}
