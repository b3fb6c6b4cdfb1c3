"""Shards fitted in one process, and merged."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rank_cases import POSTERIORS, Branches, Place, answers, fit, problem
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    TensorDataset,
    default_collate,
)

import pylla
from pylla.curvature import kronecker
from pylla.data.batches import Data

EXACT = ["diag", "kron", "full", "gp", "gp_weights", "last_layer", "subnetwork", "empirical"]


def apart(name, likelihood="classification", sizes=(2, 3, 18)):
    model, x, y = problem(likelihood)
    pairs = zip(x.split(sizes), y.split(sizes), strict=True)
    return [fit(name, model, likelihood, pair, Place()) for pair in pairs]


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize("name", EXACT)
def test_a_merge_is_the_fit_on_all_rows_and_leaves_its_parts(name, likelihood, tmp_path):
    parts, (whole,) = apart(name, likelihood), apart(name, likelihood, [23])
    before = list(map(answers, parts))
    merged = pylla.merge(parts)
    merged.save(tmp_path / "merged")
    for la in merged, pylla.load(tmp_path / "merged", whole.model):
        assert_close(answers(la), answers(whole), rtol=1e-9, atol=1e-11)
    merged.prior_precision = 5.0
    assert_close(list(map(answers, parts)), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in POSTERIORS if name not in EXACT])
def test_a_merge_that_would_not_be_exact_is_refused(name):
    model, x, y = problem()
    parts = [fit(name, model, "classification", (x + shift, y), Place()) for shift in (0, 1)]
    with pytest.raises(ValueError, match=r"cannot be merged exactly.*process_group"):
        pylla.merge(parts)


def test_a_merge_of_unlike_posteriors_is_refused():
    first, second, third = apart("kron")
    second.prior_precision = 2.0
    model, x, y = problem()
    model[0].bias.data += 1
    for other, error, message in [
        (second, ValueError, "0 and 2 differ in prior_precision"),
        (apart("diag")[0], ValueError, "differ in hessian_structure"),
        (fit("kron", model, "classification", (x, y), Place()), ValueError, r"'0\.bias'"),
        (first, ValueError, "listed twice"),
        (POSTERIORS["kron"](first.model, "classification"), RuntimeError, "not been fitted"),
        ("a path", TypeError, "fitted posteriors"),
    ]:
        with pytest.raises(error, match=message):
            pylla.merge([first, third, other])


def test_kronecker_factors_merge_if_a_part_lacks_them_but_not_if_its_form_differs():
    _, x, y = problem()
    model, batches = Branches().double(), [(x, y), (torch.cat([x, x], 1), y)]

    def fitted(data):
        return fit("kron", model, "classification", data, Place())

    with pytest.raises(ValueError, match=r"'body\.weight' in ways that share no Kronecker form"):
        pylla.merge(map(fitted, batches))
    model.body.requires_grad_(False)
    merged, wide = pylla.merge(map(fitted, batches)), batches[1][0][:2]
    assert_close(answers(merged, wide), answers(fitted([*batches, (x[:0], y[:0])]), wide))


LOADERS = [
    lambda data, sampler: DataLoader(data, 3, sampler=sampler),
    lambda data, sampler: DataLoader(data, batch_sampler=BatchSampler(sampler, 3, False)),
    lambda data, sampler: DataLoader(data, None, sampler=BatchSampler(sampler, 3, False)),
    lambda data, sampler: DataLoader(
        data, 3, sampler=sampler, collate_fn=lambda b: default_collate(b)
    ),
]


@given(st.integers(5, 30), st.integers(1, 5), st.booleans(), st.sampled_from(LOADERS))
def test_the_shards_of_a_distributed_sampler_hold_each_row_once(rows, ranks, shuffle, loader):
    data, seen = TensorDataset(torch.zeros(rows, 1), torch.arange(rows)), []
    for rank in range(ranks):
        source = loader(data, sampler := DistributedSampler(data, ranks, rank, shuffle))
        sampler.set_epoch(rows)
        seen += [row for batch in Data(source, "labels") for row in batch.y.tolist()]
        assert sum(len(y) for _, y in source) == len(sampler)
    assert sorted(seen) == list(range(rows))


def test_a_full_last_batch_keeps_its_real_rows_under_drop_last():
    data = TensorDataset(torch.zeros(7, 1), torch.arange(7))
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, 2, 1, False), drop_last=True)
    assert [batch.y.tolist() for batch in Data(loader, "labels")] == [[1, 3], [5]]


def test_equal_kronecker_factors_are_decomposed_once(monkeypatch):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.value = nn.Linear(4, 3), nn.Linear(4, 3)

        def forward(self, x):
            return self.gate(x).sigmoid() * self.value(x)

    shapes, eigh = [], kronecker.gram_eigh
    monkeypatch.setattr(kronecker, "gram_eigh", lambda m: shapes.append(m.shape[1]) or eigh(m))
    _, x, y = problem()
    fit("kron", Gated().double(), "classification", (x, y), Place())
    assert sorted(shapes) == [3, 3, 4]
