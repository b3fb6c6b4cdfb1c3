"""When a tape stands in for autograd, and the checks that it gives the very same numbers."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..linearize.tracing.trace import nodes
from .closure_guard import Surroundings
from .density import value_and_grad
from .tape import Tape, same

# Calls before a run is long enough to repay a tape, and between two checks of it.
_PATIENCE, _CHECK_EVERY = 16, 256
# Calls that may meet another branch, as the wild steps of an early warm-up do, at no penalty.
_MISSES = 64


def _runs_python(values: Tensor) -> bool:
    """Whether the backward pass has a custom Function, as a compiled density's does."""
    return any(isinstance(node, BackwardCFunction) for node in nodes(values))


def _near(found: Tensor, expected: Tensor) -> bool:
    """Whether rounding, in a formula that torch chooses differently when watched, explains it."""
    size = expected.abs().nan_to_num(0, 0, 0).max()
    return not ((found - expected).abs() > 1e-3 * size).any()


class Replay:
    """A log-density for one run, which is differentiated by a tape wherever one will do.

    A tape serves arguments laid out as those it was made from, for as long as no Python state that
    the density can reach has changed. It is also held to autograd's bits on its first uses and at
    intervals after. Autograd takes any call that meets another branch.
    """

    surroundings: Surroundings

    def __init__(self, log_prob: Any) -> None:
        self.log_prob, self.calls, self.uses, self.misses = log_prob, 0, 0, 0
        self.tape: Tape | None = None
        self.layout: Any = None

    def _record(self, position: Tensor, batch: tuple[Any, ...], tensors: list[Tensor]) -> None:
        self.surroundings = Surroundings(self.log_prob)
        if not self.surroundings.visible:
            return
        with torch.enable_grad():
            values = self.log_prob(position.detach().requires_grad_(), *batch)
        if _runs_python(values) or not self.surroundings.unchanged():
            return
        leaves, structure = tree_flatten((position, *batch))

        def function(*buffers: Tensor) -> tuple[Tensor, Tensor]:
            fresh = iter(buffers)
            filled = [next(fresh) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            return value_and_grad(self.log_prob, *tree_unflatten(filled, structure))

        # Some of torch refuses to be watched.
        with suppress(Exception):
            # The code that makes batches may write to a tensor's `data`, which leaves no trace.
            tape = Tape(function, tensors, fold=not batch)
            self.tape = tape if tape.sound else None

    def value_and_grad(self, position: Tensor, *batch: Any) -> tuple[Tensor, ...]:
        if self.tape is not None and not self.surroundings.unchanged():
            self.tape = None
        if self.tape is not None:
            tensors, layout = _arguments(position, batch)
            if layout == self.layout:
                return self._play(self.tape, tensors, position, batch)
        found = value_and_grad(self.log_prob, position, *batch)
        self.calls += 1
        if self.calls == _PATIENCE:
            tensors, self.layout = _arguments(position, batch)
            if self.layout is not None:
                self._record(position, batch, tensors)
        return found

    def _play(
        self, tape: Tape, tensors: list[Tensor], position: Tensor, batch: tuple[Any, ...]
    ) -> tuple[Tensor, ...]:
        found = None
        with suppress(Exception):  # another branch, or a fault that autograd will raise
            found = tape(tensors)
        if found is None:
            expected = value_and_grad(self.log_prob, position, *batch)
            self.misses += 1
            if self.misses > _MISSES + self.uses / 8:
                self.tape = None
            return expected
        self.uses += 1
        if self.uses > 2 and self.uses % _CHECK_EVERY:
            return found
        expected = value_and_grad(self.log_prob, position, *batch)
        if not all(map(same, found, expected)):
            self.tape = None
            if self.uses > 2 and not all(map(_near, found, expected)):
                raise RuntimeError(
                    "log_prob has changed in a way that its replay cannot follow, so up to "
                    f"{_CHECK_EVERY} gradients were those of its older self. Pass replay=False."
                )
        return expected


def _arguments(position: Tensor, batch: tuple[Any, ...]) -> tuple[list[Tensor], Any]:
    """Their tensors and their layout, which is None if a batch holds more than plain tensors."""
    if not batch:
        return [position], position.shape
    leaves, structure = tree_flatten((position, *batch))
    tensors = [leaf for leaf in leaves if leaf is not None]
    if any(type(x) is not Tensor or x.layout != torch.strided or not x.is_cpu for x in tensors):
        return [], None
    return tensors, (
        structure,
        [x if x is None else (x.shape, x.stride(), x.dtype) for x in leaves],
    )
