"""The pieces in which a Jacobian is handed over, so that no caller holds more than it can use."""

from collections.abc import Callable, Iterable, Iterator
from math import ceil
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._utils.cotangents import Cotangents
from .factors import packed
from .factors.jacobian import FactoredTest, Jacobian
from .trace_profile import Footprint


class Form(NamedTuple):
    """How a caller takes Jacobians.

    Attributes:
        width: How many float64 values it needs for each row and column.
        packed: As `Packed`.
        formed: In pieces small enough for their shared weights' blocks to be formed.
        split: With the columns in groups, if they are too many.
        heads: One parameter at a time, and with `Head` terms where there are closed forms.
        onto: As the features J Vᵀ, for these directions V [K, P].
        allows_half: With a native pass's half-precision factors, for `compute_squared_norms`.
        stays_factored: Which blocks it does not form after all.
    """

    width: int = 0
    packed: bool = False
    formed: bool = True
    split: bool = False
    heads: bool = False
    onto: Tensor | None = None
    allows_half: bool = False
    stays_factored: FactoredTest | None = None

    @property
    def splits(self) -> bool:
        """Whether groups of columns are used up one by one."""
        return self.split or self.onto is not None

    def column_bytes(self, cost: Footprint) -> int:
        """For each example. To be packed, blocks are formed and then copied."""
        return cost.backward + 8 * self.width + 2 * cost.packed * self.packed


class Tile(NamedTuple):
    """Some rows' outputs, and their Jacobian: groups of columns, each in pieces of rows."""

    outputs: Tensor
    groups: Iterator[Iterator[Any]]

    def parts(self) -> Iterator[Any]:
        return (piece for group in self.groups for piece in group)

    def map(self, function: Callable[[Any], Tensor]) -> Tensor:
        """Join the parts' results, which begin [rows, columns]."""
        return concatenated(
            [concatenated(list(map(function, group)), 0) for group in self.groups], 1
        )

    @classmethod
    def whole(cls, part: Any) -> Self:
        return cls(part.outputs, iter([iter([part])]))

    @classmethod
    def of_features(cls, outputs: Tensor, values: Tensor) -> Self:
        return cls.whole(Jacobian.from_dense(outputs, values, {"φ": values.shape[2]}))

    @classmethod
    def in_form(cls, outputs: Tensor, groups: Iterator[Jacobian], form: Form, budget: int) -> Self:
        """From groups of columns, each with all of the rows."""
        if form.packed and form.split:
            return cls(outputs, (iter([packed.pack(group)]) for group in groups))
        if form.packed:
            return cls(outputs, iter([iter([packed.side_by_side(list(map(packed.pack, groups)))])]))
        options = budget // 16, form.heads, form.stays_factored
        pieces = (j.pieces(*options) if form.formed else iter([j]) for j in groups)
        if (directions := form.onto) is None:
            return cls(outputs, pieces)
        return cls.of_features(outputs, cls(outputs, pieces).map(lambda part: part.jvp(directions)))


def parts(tiles: Iterable[Tile]) -> Iterator[Any]:
    return (part for tile in tiles for part in tile.parts())


class Request(NamedTuple):
    """What is wanted of one chunk of examples.

    Attributes:
        kept: Which of the positions, counted through all examples, are rows; None for all.
        cotangents: Takes the outputs of each tile in turn, and gives so many `columns`.
        summed: Whether an example's positions are added up.
    """

    cost: Footprint
    form: Form
    kept: Tensor | None
    cotangents: Callable[[Tensor], Cotangents]
    columns: int
    summed: bool


def concatenated(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def slices(total: int, most: int) -> list[slice]:
    """Equal runs of at most so many."""
    step = ceil(total / ceil(total / max(1, most))) if total else 1
    return [slice(at, min(at + step, total)) for at in range(0, max(total, 1), step)]
