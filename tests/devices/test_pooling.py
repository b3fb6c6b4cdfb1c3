"""Selecting one position of each example needs no probes in a warm pass; other indexing does."""

import oracle
import pytest
import torch
from synchronization import record_synchronizations
from torch import nn
from zoo import Net

import pylla


def count_tokens(ids):
    return (ids != 0).sum(1)


def select_positions(h, positions):
    return h[torch.arange(len(h), device=h.device), positions]


def select_last_token(h, ids):
    """As the sequence classifiers of transformers do."""
    is_token = (ids != 0).to(h.device, torch.int32)
    positions = torch.arange(ids.shape[-1], device=h.device, dtype=torch.int32)
    return select_positions(h, (positions * is_token).argmax(-1))


def select_time_first(h, ids):
    return h.transpose(0, 1)[count_tokens(ids) - 1, torch.arange(0, len(h), device=h.device)]


def select_sorted(h, ids):
    order = count_tokens(ids).argsort()
    return select_last_token(h[order], ids[order])[order.argsort()]


def overwrite_positions(h, ids):
    positions = count_tokens(ids) - 1
    return select_positions(h, positions.clamp_(max=positions.min()))


def create_model(pool):
    torch.manual_seed(0)
    layers = nn.Embedding(9, 3), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)
    return Net(lambda m, ids: pool(m.tagger(ids), ids), tagger=nn.Sequential(*layers)).double()


def create_tokens(lengths):
    ids = torch.randint(1, 9, (len(lengths), 5))
    return ids * (torch.arange(5) < torch.tensor(lengths)[:, None])


@pytest.mark.parametrize(
    ("pool", "read_count"), [(select_last_token, 1), (select_time_first, 1), (select_sorted, 5)]
)
def test_pooled_prediction_is_exact_in_few_reads(pool, read_count, accelerator):
    model = create_model(pool)
    x, x_test = create_tokens([5, 2, 3, 4, 1, 3]), create_tokens([1, 5, 4, 2])
    expected = oracle.marginals(oracle.lla_covariance(model, "regression", x, x_test))
    posterior = pylla.Laplace(model.to(accelerator), "regression", "all", "full")
    posterior.fit((x, torch.zeros(6, 2)))
    posterior(x)
    with record_synchronizations(accelerator) as reads:
        covariance = posterior(x_test)[1]
    oracle.assert_close(covariance.cpu(), expected)
    assert len(reads) == read_count, reads


@pytest.mark.parametrize(
    "pool",
    [
        lambda h, ids: select_positions(h, count_tokens(ids).flip(0) - 1),
        lambda h, ids: select_positions(
            h, count_tokens(ids).clamp(max=count_tokens(ids).min()) - 1
        ),
        lambda h, ids: select_positions(h, (count_tokens(ids) % 5).cumsum(-1) - 1),
        lambda h, ids: select_positions(h, (ids == 0).cumsum(0).sum(1) % 5 - 1),
        overwrite_positions,
    ],
)
def test_positions_from_other_examples_are_rejected_in_a_later_batch(pool):
    posterior = pylla.Laplace(create_model(pool), "regression", "all", "diag")
    posterior.fit((create_tokens([5] * 6), torch.zeros(6, 2)))
    with pytest.raises(ValueError, match="rest of its batch"):
        posterior(torch.tensor([[1, 2, 0, 0, 0], *[[3, 4, 5, 6, 7]] * 3]))
