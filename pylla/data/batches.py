"""Training data as batches: from a loader, any iterable of batches, or a pair of tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from .._utils import inputs
from ..likelihoods import Likelihood
from ..linearize import Inputs
from .labels import move_labels_to_host, prefetch_labels
from .padding import unpadded

Source = Iterable[Any] | tuple[Any, ...]

NO_ROWS = "the data has no rows (an iterator is empty after its first pass)"


class Batch(NamedTuple):
    x: Inputs
    y: Tensor

    def take(self, rows: slice | Tensor) -> "Batch":
        return Batch(inputs.take(self.x, rows), inputs.select_rows(self.y, rows))

    def clone(self) -> "Batch":
        return Batch(inputs.apply(torch.clone, self.x), self.y.clone())


def _is_pair(value: Any) -> bool:
    """Whether it is inputs, one or several, and then targets."""
    return (
        isinstance(value, tuple | list)
        and len(value) >= 2
        and isinstance(value[0], Tensor | Mapping | tuple | list)
        and isinstance(value[-1], Tensor)
    )


def _indexable(source: Any) -> bool:
    """Whether a batch is just its sampler's rows, stacked, so that any rows can be asked for."""
    return (
        type(source) is DataLoader
        and source.batch_sampler is not None
        and source.collate_fn is default_collate
        and not isinstance(source.dataset, IterableDataset)
    )


class Data:
    """The rows that `source` yields, less a `DistributedSampler`'s padding.

    Integer targets are on the host, wherever the source holds them.

    Attributes:
        count: How many there are, once they have been sampled.
    """

    _may_be_empty = False
    count: int

    def __init__(self, source: Source, dict_key_y: str) -> None:
        self._key = dict_key_y
        whole = _is_pair(source) or isinstance(source, Mapping)
        batch = self._batch(source) if whole else None
        self._whole = batch and Batch(batch.x, move_labels_to_host(batch.y))
        self._dataset_tensors: list[Tensor] = []
        if isinstance(source, Tensor) or not isinstance(source, Iterable):
            raise TypeError(
                f"data must be a loader of batches or a pair (x, y), got {type(source).__name__}"
            )
        self._source: Any = unpadded(source)

    def _batch(self, item: Any) -> Batch:
        if isinstance(item, Mapping):
            if self._key not in item:
                raise ValueError(f"a batch lacks the targets {self._key!r}; set dict_key_y")
            item = item, item[self._key]
        if not _is_pair(item):
            raise TypeError(
                "a batch must be tensors (x, y) or (x1, x2, ..., y), or a mapping that holds the "
                f"targets, got {type(item).__name__}"
            )
        x, y = item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
        if y.shape[:1] != (inputs.count(x),):
            raise ValueError(f"{inputs.count(x)} inputs have targets of shape {list(y.shape)}")
        return Batch(inputs.apply(Tensor.detach, x), y.detach())

    def _fetch(self, batches: Iterable[list[int]] | None = None) -> Iterator[Any]:
        """An indexable loader's own batches, or those of the given rows of its data set."""
        loader, dataset = self._source, self._source.dataset
        lookups = []
        while type(dataset) is Subset:
            lookups.append(np.asarray(dataset.indices))
            dataset = dataset.dataset
        if type(dataset) is TensorDataset:
            if not self._dataset_tensors:
                *features, targets = dataset.tensors
                self._dataset_tensors = [*features, move_labels_to_host(targets)]
            # One gather in place of a loader's row-by-row collation, which would take longer
            # than a small network does.
            for batch in loader.batch_sampler if batches is None else batches:
                rows = np.asarray(batch)
                for lookup in lookups:
                    rows = lookup[rows]
                index = torch.from_numpy(rows)
                yield [inputs.select_rows(tensor, index) for tensor in self._dataset_tensors]
        elif batches is None:
            yield from loader
        else:
            workers = {"num_workers": loader.num_workers, "worker_init_fn": loader.worker_init_fn}
            yield from DataLoader(loader.dataset, batch_sampler=batches, **workers)

    def __iter__(self) -> Iterator[Batch]:
        if self._whole is not None:
            batches: Iterable[Batch] = [self._whole]
        elif _indexable(self._source):
            batches = map(self._batch, self._fetch())
        else:  # batches are held to be joined, and a source may fill one buffer again and again
            batches = (self._batch(item).clone() for item in self._source)
        empty = True
        for batch in prefetch_labels(batches):
            if len(batch.y):
                empty = False
                yield batch
        if empty and not self._may_be_empty:
            raise ValueError(NO_ROWS)

    def epoch(self, batch_size: int, seed: int) -> Iterator[Batch]:
        """A loader's batches; for tensors, shuffled batches of `batch_size`."""
        if self._whole is None:
            return iter(self)
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(self._whole.y), generator=generator, device="cpu")
        return (
            self._whole.take(order[at : at + batch_size]) for at in range(0, len(order), batch_size)
        )

    def forever(self, batch_size: int, seed: int, evened: bool = False) -> Iterator[Batch]:
        """Batches for stochastic steps, epoch after epoch."""
        epochs = (self.epoch(batch_size, epoch) for epoch in count(seed << 20))
        return chain.from_iterable(map(_evened, epochs) if evened else epochs)

    def sample(
        self, size: int | None, seed: int, balanced: Likelihood | None = None
    ) -> tuple[list[Batch], int]:
        """`size` rows without replacement (all, if there are no more), and the number of rows.

        If a likelihood is given, its classes get equal shares, as far as their rows go.
        """
        rows = None if size is None or balanced else self._rows()
        if size is not None and rows is not None and size < len(rows):
            self.count = len(rows)
            chosen = np.random.default_rng(seed).choice(len(rows), size, False)
            return self._take(rows[chosen]), self.count
        kept, self.count = self._reservoir(size, seed, balanced)
        return [batch for batch, _ in kept], self.count

    def _rows(self) -> np.ndarray | None:
        """The rows' indices in order, if they can be asked for."""
        if self._whole is not None:
            return np.arange(len(self._whole.y))
        if _indexable(self._source):
            return np.sort(np.fromiter(chain.from_iterable(self._source.batch_sampler), np.int64))
        return None

    def _take(self, rows: np.ndarray) -> list[Batch]:
        if self._whole is not None:
            return [self._whole.take(torch.from_numpy(rows))]
        step = self._source.batch_size or len(rows)
        batches = [rows[start : start + step].tolist() for start in range(0, len(rows), step)]
        return list(prefetch_labels(map(self._batch, self._fetch(batches))))

    def _reservoir(
        self, size: int | None, seed: int, balanced: Likelihood | None
    ) -> tuple[list[tuple[Batch, Tensor]], int]:
        """One pass over a stream of unknown length: the rows that draw the least keys stay."""
        random = np.random.default_rng(seed)
        kept: list[tuple[Batch, Tensor]] = []
        total = held = 0
        for batch in self:
            kept.append((batch, torch.from_numpy(random.random(len(batch.y)))))
            total, held = total + len(batch.y), held + len(batch.y)
            if size is not None and held >= 2 * size:
                kept, held = least(kept, size, balanced), size
        if size is not None and held > size:
            kept = least(kept, size, balanced)
        return kept, total


def least(
    keyed: list[tuple[Batch, Tensor]], size: int, balanced: Likelihood | None
) -> list[tuple[Batch, Tensor]]:
    scores = torch.cat([keys for _, keys in keyed])
    if balanced:  # every class's first row comes before any class's second
        y = torch.cat([batch.y for batch, _ in keyed]).cpu()
        classes, counted = balanced.classes(y), balanced.observed(y)
        order = (classes + scores).argsort()
        starts = torch.searchsorted(classes[order], classes[order])
        ranks = torch.arange(len(y), device="cpu") - starts
        scores = scores.index_add(0, order, ranks.double())
        scores = scores if counted is None else scores + len(y) * ~counted
    stay = (scores <= scores.kthvalue(size).values).split([len(keys) for _, keys in keyed])
    return [
        (batch.take(mask), keys[mask])
        for (batch, keys), mask in zip(keyed, stay, strict=True)
        if mask.any()
    ]


def join(batches: list[Batch]) -> Batch:
    return Batch(inputs.cat([batch.x for batch in batches]), torch.cat([b.y for b in batches]))


def _joinable(one: Batch, other: Batch) -> bool:
    return inputs.joinable(one.x, other.x) and inputs.joinable(one.y, other.y)


def _evened(batches: Iterable[Batch]) -> Iterator[Batch]:
    """A batch of half its predecessor's size or less joins it. Scaled up to all the rows, such a
    remainder is so noisy that it biases variational means and heats a chain."""
    held = None
    for batch in batches:
        if held and 2 * len(batch.y) <= len(held.y) and _joinable(held, batch):
            yield join([held, batch])
            held = None
        else:
            yield from [held] if held else []
            held = batch
    yield from [held] if held else []


def gather(batches: Iterable[Batch], rows: Callable[[Inputs], int]) -> Iterator[list[Batch]]:
    """Runs of batches that can be joined, of up to `rows(x)` rows, or of one larger batch."""
    run: list[Batch] = []
    room = 0
    for batch in batches:
        if run and not (len(batch.y) <= room and _joinable(run[0], batch)):
            yield run
            run = []
        room = (room if run else rows(batch.x)) - len(batch.y)
        run.append(batch)
    if run:
        yield run
