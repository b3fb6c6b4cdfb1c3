"""A last layer whose outputs are the model's: closed forms, with nothing of size C × C a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils import checks
from .._utils.cotangents import Cotangents, Projection, rows_of
from .factors.terms import Bias, Outer, Patches, Term
from .tracing.entrywise import find_output_indices
from .tracing.probes import random_cotangents
from .tracing.trace import Trace
from .tracing.tracer import Use


def _ordinary(g: Tensor, a: Tensor | None) -> Term:
    return Bias(g[:, :, None]) if a is None else Outer(g[:, :, None], a[:, None])


@dataclass(frozen=True, slots=True)
class Head(Term):
    """J[n] = (S[n] B) ⊗ a[n], where S is the `Projection` of g [N, C] and u, and B a basis.

    g and u are float64, and results are in `dtype`. A bias has no a. Variances need no u.
    """

    u: Tensor | None
    a: Tensor | None
    dtype: torch.dtype
    basis: Tensor | None = None

    @property
    def is_flat(self) -> bool:
        return True

    @property
    def sizes(self) -> tuple[int, int, int]:
        return 1, 1 if self.a is None else self.a.shape[1], self.g.shape[1]

    @property
    def _projection(self) -> Projection:
        return Projection(self.g, self.u)

    def dense(self) -> Tensor:
        rows = self._projection.rows().to(self.dtype)
        return _ordinary(rows if self.basis is None else rows @ self.basis, self.a).dense()

    def rotated(self, left: Tensor, right: Tensor | None) -> "Head":
        return replace(
            self, a=None if self.a is None or right is None else self.a @ right, basis=left
        )

    def output_moments(self) -> Tensor:
        return self._projection.gram()[None]

    def squared_sum(self) -> Tensor:
        squares = self._projection.squares(self.basis).to(self.dtype)
        return squares.sum(0) if self.a is None else (squares.T @ self.a.square()).flatten()

    def weighted_squares(self, weights: Tensor) -> Tensor:
        """The diagonals [N, C, G] of J diag(w) Jᵀ for the rows w of `weights` [G, p]."""
        assert self.u is None
        sums = weights[None]
        if self.a is not None:
            sums = self.a.square() @ weights.view(-1, self.a.shape[1]).T
            sums = sums.unflatten(1, (len(weights), -1))
        if self.basis is not None:
            sums = torch.nn.functional.linear(sums, self.basis.square())
        return self.g.to(self.dtype).square()[..., None] * sums.mT


class LastLayer(NamedTuple):
    """Output c of a row moves by `slopes[row, c]` with the layer's output c, and with no other.

    Attributes:
        inputs: For the weight, what it multiplies [rows, I]; for the bias, None.
    """

    slopes: Tensor
    inputs: dict[str, Tensor | None]

    def blocks(
        self, rows: slice | Tensor, cotangents: Cotangents, closed: bool
    ) -> dict[str, list[Term]]:
        slopes = self.slopes[rows]
        inputs = {name: a if a is None else a[rows] for name, a in self.inputs.items()}
        if closed and isinstance(cotangents, Projection):
            d, u = cotangents.d.double() * slopes, cotangents.u
            return {name: [Head(d, u, a, slopes.dtype)] for name, a in inputs.items()}
        g = (rows_of(cotangents).to(slopes.dtype) * slopes[:, None])[:, :, None]
        return {k: [Bias(g) if a is None else Outer(g, a[:, None])] for k, a in inputs.items()}


def _is_in_output_order(
    indices: Tensor, use: Use, example_count: int, run: int, channels_first: bool
) -> bool:
    """Whether `find_output_indices` counts through examples, then positions, then channels."""
    try:
        indices = indices.view(-1, example_count, run, *use.shape[use.recipe.row_axes :])
    except RuntimeError:
        return False
    indices = indices.transpose(0, 1)
    return (indices.movedim(3, -1) if channels_first else indices).is_contiguous()


def find_head(trace: Trace, runs: Sequence[int]) -> LastLayer | None:
    """The trace's one uncertain layer, if only entrywise operations follow it.

    Back-propagating ones gives the slopes. Where the graph does not prove that they are the whole
    derivative, a random cotangent tests it on every row, which synchronises with the device.
    """
    if len(trace.uses) != 1:
        return None
    (use,), (N, width), T = trace.uses, trace.outputs.shape, prod(trace.positions)
    indices = find_output_indices(trace.outputs, use.edge)
    if indices is None:
        u = random_cotangents(trace.outputs, 2)
        u[:, 0] = 1
    else:
        u = trace.outputs.new_ones(N, 1, width)
    inputs: dict[str, Tensor | None] = {}
    for name, term in trace.terms(u, runs):
        if isinstance(term, Outer | Patches) and term.groups == 1 and not term.transposed:
            inputs[name], bias = term.outer().a.flatten(0, 1), term.bias()
        elif isinstance(term, Bias):
            inputs[name], bias = None, term
        else:
            return None
        g = bias.by_channel().flatten(3).mT if bias.channels_first else bias.g
        if g.shape[2:] != (T, width // T):
            return None
    if not inputs or len(inputs) != len(use.names):
        return None
    if indices is not None:
        is_entrywise = _is_in_output_order(indices, use, N, runs[0], bias.channels_first)
    else:
        expected, limits = g[:, 0] * u[:, 1].view_as(g[:, 0]), torch.finfo(g.dtype)
        tolerance = 100 * limits.eps
        is_close = g[:, 1].isclose(expected, tolerance, limits.tiny / tolerance)
        is_entrywise = checks.read_condition(is_close.all())
    return LastLayer(g[:, 0].flatten(0, 1), inputs) if is_entrywise else None
