"""`DistributedSampler` evens out its shards by repeating rows, which must not count twice."""

from collections.abc import Iterator
from copy import copy
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler


def _outer(loader: DataLoader[Any]) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def distributed_sampler(source: Any) -> DistributedSampler[Any] | None:
    """A loader's, even within batch samplers."""
    sampler = getattr(source, _outer(source)) if isinstance(source, DataLoader) else None
    while sampler is not None and not isinstance(sampler, DistributedSampler):
        sampler = getattr(sampler, "sampler", None)
    return sampler


class _Unpadded:
    """A sampler's indices, or batches of them, less the last index of `padded` within it."""

    def __init__(self, outer: Any, padded: DistributedSampler[Any]) -> None:
        self._outer, self._padded = outer, padded

    def __iter__(self) -> Iterator[Any]:
        *real, repeat = self._padded
        if self._outer is self._padded:
            yield from real
            return
        for batch in map(list, self._outer):
            if repeat in batch:
                batch.remove(repeat)
                repeat = None
            if batch:
                yield batch


def unpadded(source: Any) -> Any:
    """`source`, or if its sampler ends on a repeated row, a copy of it that leaves that out."""
    if (sampler := distributed_sampler(source)) is None:
        return source
    rows: Any = sampler.dataset
    if len(sampler) != len(range(sampler.rank, len(rows), sampler.num_replicas)) + 1:
        return source
    loader, key = copy(source), _outer(source)
    # A loader refuses assignments to its samplers, and persistent workers are the original's.
    vars(loader).update({key: _Unpadded(getattr(source, key), sampler), "_iterator": None})
    return loader
