"""One rank's part of the data, and samples of the whole."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..data.batches import NO_ROWS, Batch, Data, Source, gather, join, least
from ..data.observations import ALL_IGNORED
from ..data.padding import distributed_sampler
from ..likelihoods import Likelihood
from .communicator import Ranks


class Shard(Data):
    """It may be empty, so long as some rank's is not."""

    def __init__(self, source: Source, dict_key_y: str, ranks: Ranks) -> None:
        super().__init__(source, dict_key_y)
        self._ranks, self._may_be_empty = ranks, True
        split = None
        sampler = distributed_sampler(source)
        if sampler is not None and sampler.num_replicas == ranks.size:
            seed = sampler.seed + sampler.epoch if sampler.shuffle else None
            split = sampler.rank, (len(sampler.dataset), seed)  # type: ignore[arg-type]
        splits = [found for found in ranks.gather(split) if found]
        # Whether the shards are of one data set, whose indices then order their rows.
        self._is_split = len(splits) == ranks.size
        places, orders = {place for place, _ in splits}, {tuple(order) for _, order in splits}
        if self._is_split and (len(places) < ranks.size or len(orders) > 1):
            raise ValueError(
                "the ranks' DistributedSamplers do not split one data set: each needs its own "
                f"rank, and all one length and one seed + epoch, got {splits}"
            )

    def __iter__(self) -> Iterator[Batch]:
        for batch in super().__iter__():
            self._may_be_empty = False  # on a later pass, it would be a spent iterator
            yield batch

    def sample(
        self, size: int | None, seed: int, balanced: Likelihood | None = None
    ) -> tuple[list[Batch], int]:
        """The same rows on every rank, drawn from all shards, and the number in all shards."""
        ranks, rows = self._ranks, None if balanced else self._rows()
        counts = ranks.gather(None if rows is None else len(rows))
        if size is not None and rows is not None and None not in counts:
            self.count, total = len(rows), sum(count or 0 for count in counts)
            start = sum(count or 0 for count in counts[: ranks.index])
            keyed = self._chosen(rows, start, total, size, seed)
        else:
            keyed, self.count = self._reservoir(size, ranks.seed(seed), balanced)
            total = sum(ranks.gather(self.count))
        if not total:
            raise ValueError(NO_ROWS)
        batches = pooled([batch for batch, _ in keyed], ranks)
        keys = torch.cat(list(chain.from_iterable(ranks.gather([keys for _, keys in keyed]))))
        if size is not None and len(keys) > size:
            keyed = list(zip(batches, keys.split([len(b.y) for b in batches]), strict=True))
            return [batch for batch, _ in least(keyed, size, balanced)], total
        if not keys.is_floating_point() and len(batches := _joined(batches)) == 1:
            return [batches[0].take(keys.argsort())], total
        return batches, total

    def _chosen(
        self, rows: np.ndarray, start: int, total: int, size: int, seed: int
    ) -> list[tuple[Batch, Tensor]]:
        """This shard's part of what one process would draw, and its places in that sample."""
        order = np.arange(total)
        if self._is_split:
            order = torch.cat(self._ranks.gather(torch.from_numpy(rows))).argsort().numpy()
        if size < total:
            order = order[np.random.default_rng(seed).choice(total, size, False)]
        (places,) = ((order >= start) & (order < start + len(rows))).nonzero()
        batches = self._take(rows[order[places] - start]) if len(places) else []
        keys = torch.from_numpy(places).split([len(batch.y) for batch in batches])
        return list(zip(batches, keys, strict=True))


def _joined(batches: list[Batch]) -> list[Batch]:
    rows = sum(len(batch.y) for batch in batches)
    return list(map(join, gather(batches, lambda _: rows)))


def pooled(batches: list[Batch], ranks: Ranks) -> list[Batch]:
    """Every rank's batches, in the order of the ranks."""
    if ranks.size == 1:
        return batches

    return [Batch(*pair) for part in ranks.gather(_joined(batches)) for pair in part]


def data_of(source: Source, dict_key_y: str, ranks: Ranks) -> Data:
    return Data(source, dict_key_y) if ranks.size == 1 else Shard(source, dict_key_y, ranks)


def summed(total: Tensor, rows: int, ranks: Ranks) -> tuple[Tensor, int]:
    """A float64 sum over some rows, and their number, for all ranks together."""
    if ranks.size > 1:
        both = torch.cat([total.flatten(), total.new_full((1,), rows)])
        ranks.add(both)
        total, rows = both[:-1].view(total.shape), int(both[-1])
        if not rows:
            raise ValueError(f"no rank has any rows, or {ALL_IGNORED}")
    return total, rows
