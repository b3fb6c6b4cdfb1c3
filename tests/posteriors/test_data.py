import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from pylla.data.batches import Batch, Data, gather, join

X, Y = torch.arange(30.0)[:, None], torch.arange(30)
TENSORS, PAIRS = TensorDataset(X, Y), list(zip(X, Y, strict=True))
ODD = list(range(1, 30, 2))


def drop_even(rows):
    odd = [int(y) for _, y in rows if y % 2]
    return X[odd], Y[odd]


# Each yields exactly the odd rows.
SOURCES = {
    "pair": lambda: (X[ODD], Y[ODD]),
    "sampler": lambda: DataLoader(TENSORS, 4, sampler=SubsetRandomSampler(ODD)),
    "plain data set": lambda: DataLoader(PAIRS, 4, sampler=SubsetRandomSampler(ODD)),
    "subsets": lambda: DataLoader(Subset(Subset(TENSORS, range(1, 30)), range(0, 29, 2)), 4),
    "drop last": lambda: DataLoader(Subset(TENSORS, [*ODD, 0]), 5, drop_last=True),
    "batch sampler": lambda: DataLoader(TENSORS, batch_sampler=[ODD[:2], ODD[2:]]),
    "collate": lambda: DataLoader(TENSORS, 4, collate_fn=drop_even),
    "generator": lambda: ((X[[n]], Y[[n]]) for n in ODD),
    "one buffer": lambda: (
        (x.copy_(X[n]), y.copy_(Y[n])) for x, y in [(X[:1].clone(), Y[:1].clone())] for n in ODD
    ),
    "mappings": lambda: DataLoader([{"x": X[n], "labels": Y[n]} for n in ODD], 4),
}
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def labels(batches):
    x, y = join(list(batches))
    assert (x["x"] if isinstance(x, dict) else x)[:, 0].long().equal(y)
    return y.tolist()


@every_source
def test_only_the_rows_that_are_yielded(source):
    assert sorted(labels(Data(source(), "labels"))) == ODD
    for size in (None, 15, 99):
        batches, total = Data(source(), "labels").sample(size, 0)
        assert (sorted(labels(batches)), total) == (ODD, 15)


@every_source
def test_a_sample_is_uniform_without_replacement_and_seeded(source):
    counts = torch.zeros(30)
    for seed in range(150):
        batches, total = Data(source(), "labels").sample(5, seed)
        assert (len(set(labels(batches))), total) == (5, 15)
        counts[labels(batches)] += 1
    assert labels(batches) == labels(Data(source(), "labels").sample(5, seed)[0])
    assert counts[ODD].sum() == 750
    assert (counts[ODD] - 50).abs().max() < 4 * (150 * 2 / 9) ** 0.5


def test_batches_are_gathered_only_with_their_like():
    shapes = [(2, 3), (2, 3), (2, 3), (2, 4), (9, 4), (1, 4)]
    batches = [Batch(torch.zeros(shape), torch.zeros(shape[0])) for shape in shapes]
    assert [len(run) for run in gather(batches, lambda _: 5)] == [2, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([], ValueError, "no rows"),
        ((X[:0], Y[:0]), ValueError, "no rows"),
        ((X, Y[:5]), ValueError, "30 inputs have targets"),
        (X, TypeError, "loader of batches"),
        (DataLoader(X, 4), TypeError, "must be tensors"),
        ([{"x": X}], ValueError, "dict_key_y"),
    ],
)
def test_bad_data_is_named(source, error, message):
    with pytest.raises(error, match=message):
        Data(source, "labels").sample(3, 0)


@pytest.mark.parametrize(
    ("rows", "sizes"), [(3, [3]), (16, [8, 8]), (17, [8, 9]), (20, [8, 12]), (21, [8, 8, 5])]
)
@pytest.mark.parametrize("loader", [False, True])
def test_an_epochs_short_remainder_joins_the_batch_before(rows, sizes, loader):
    pair = torch.arange(rows)[:, None].float(), torch.arange(rows)
    stream = Data(DataLoader(TensorDataset(*pair), 8) if loader else pair, "").forever(8, 0, True)
    for _ in range(2):
        epoch = [next(stream) for _ in sizes]
        assert [len(batch.y) for batch in epoch] == sizes
        assert torch.cat([batch.y for batch in epoch]).sort().values.equal(pair[1])
        assert all(batch.x[:, 0].long().equal(batch.y) for batch in epoch)
