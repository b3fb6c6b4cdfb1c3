"""From batches of data to chunks of Jacobians."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils import checks
from .._utils.cotangents import Cotangents
from ..likelihoods import CategoricalLikelihood, Likelihood
from ..likelihoods.categorical import RETURNS_PROBABILITIES
from ..linearize import Along, Form, Inputs, Linearizer
from .batches import Batch, gather, join
from .labels import prefetch_labels

ALL_IGNORED = "every label in the data is the likelihood's ignore_index"


class Observed(NamedTuple):
    """A chunk of data: its Jacobian (packed or not, or a whole `Tile`), and its checked targets."""

    jacobian: Any
    y: Tensor


class Root(NamedTuple):
    """Rows S [N, R, K] whose SᵀS is a curvature in the outputs, from (f, y); and R, from K.

    A root made of gradients is `summed` over an example's positions.
    """

    rows: Callable[[Tensor, Tensor], Cotangents]
    rank: Callable[[int], int]
    summed: bool = False

    @classmethod
    def of(cls, likelihood: Likelihood) -> "Root":
        """That of the exact GGN."""
        return cls(likelihood.hessian_factor, likelihood.rank)


def without_ignored(likelihood: Likelihood, batch: Batch) -> Batch:
    mask = likelihood.observed(batch.y)
    return batch if mask is None else batch.take(mask.reshape(len(mask), -1).any(1).cpu())


def observed(
    likelihood: Likelihood, batches: Iterable[Batch], shard: bool = False
) -> Iterator[Batch]:
    """The rows that count, of which only one rank's `shard` may have none."""
    empty = not shard
    for batch in prefetch_labels(batches):
        if len((batch := without_ignored(likelihood, batch)).y):
            empty = False
            yield batch
    if empty:
        raise ValueError(ALL_IGNORED)


def targets(
    linearizer: Linearizer, likelihood: Likelihood, batch: Batch
) -> tuple[Tensor, Tensor | None]:
    """The checked targets of the rows that count, and which positions [N, T] they are."""
    (x, y), keep = batch, None
    f = linearizer.blank_outputs(x)
    cost = linearizer.footprint(x)
    if cost.ends_in_sigmoid and not likelihood.predicts_moments:
        raise ValueError("the model returns probabilities; take off its sigmoid, for the logits")
    # In half precision, probabilities do not sum to one closely enough for `check_outputs`.
    is_rounded_softmax = cost.ends_in_softmax and linearizer.precision.get_epsilon()
    if is_rounded_softmax and isinstance(likelihood, CategoricalLikelihood):
        raise ValueError(RETURNS_PROBABILITIES)
    if positions := cost.positions:
        y = linearizer.model.targets(x, y, positions, getattr(likelihood, "ignore_index", 0))
        if (mask := likelihood.observed(y)) is not None:
            keep, y = mask.view(len(batch.y), -1), y[mask]
    return likelihood.targets(f[: len(y)], y) if len(y) else y, keep


def observe_tiles(
    linearizer: Linearizer,
    likelihood: Likelihood,
    batches: Iterable[Batch],
    root: Root | None,
    form: Form,
    shard: bool = False,
) -> Iterator[Observed]:
    """The rows that count, in tiles, with Jacobians of the outputs or along `root`."""

    def along(x: Inputs, y: Tensor = torch.empty(0, device="cpu")) -> Along | None:  # noqa: B008
        if root is None:
            return None
        columns = root.rank(linearizer.count_outputs(x))
        return Along(lambda f, rows: root.rows(f, y[rows]), columns, root.summed)

    for run in gather(
        observed(likelihood, batches, shard), lambda x: linearizer.traced_rows(x, along(x), form)
    ):
        checks.poll_flags()
        batch, end = join(run), 0
        y, keep = targets(linearizer, likelihood, batch)
        for tile in linearizer.tiles(batch.x, along(batch.x, y), form, keep):
            likelihood.check_outputs(tile.outputs)
            yield Observed(tile, y[end : (end := end + len(tile.outputs))])


def observe(
    linearizer: Linearizer,
    likelihood: Likelihood,
    batches: Iterable[Batch],
    width: int = 0,
    root: Root | None = None,
    packed: bool = False,
    formed: bool = True,
    shard: bool = False,
) -> Iterator[Observed]:
    """The same as Jacobians with all their columns, in the `Form` that the arguments give."""
    for tile, y in observe_tiles(
        linearizer, likelihood, batches, root, Form(width, packed, formed), shard
    ):
        end = 0
        for jacobian in tile.parts():
            yield Observed(jacobian, y[end : (end := end + len(jacobian))])


class Tally:
    """The summed loss and the number of the rows that pass through."""

    def __init__(self, likelihood: Likelihood, device: torch.device, bar: Any) -> None:
        self._likelihood, self._bar = likelihood, bar
        self.loss, self.rows = torch.zeros((), dtype=torch.float64, device=device), 0

    def count(self, chunks: Iterable[Observed]) -> Iterator[Any]:
        """The chunks' Jacobians, or tiles."""
        for jacobian, y in chunks:
            self.loss = self.loss + self._likelihood.loss(jacobian.outputs.double(), y).sum()
            self.rows += len(y)
            yield jacobian
            self._bar.update(len(y))
