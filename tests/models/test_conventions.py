"""How models are called, and the precision that they run in."""

import copy
from collections import namedtuple
from types import SimpleNamespace

import exact
import oracle
import pytest
import torch
from problems import problem
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset
from zoo import CASES, Net, mlp

import pylla
from pylla.linearize.model import settings

Pair = namedtuple("Pair", "a b")


class Keywords(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, a, b, shift=0):
        return SimpleNamespace(logits=self.body(a + b + shift))


def by_name(m, x):
    return {"logits": m.body(x["a"] * x["a"].new_tensor(list(map(len, x["names"])))[:, None])}


CALLS = {
    "keywords": (Keywords, lambda x: {"a": x / 2, "b": x / 2 - 1, "shift": 1, "extra": x}),
    "positional": (Keywords, lambda x: (x / 2, x / 2)),
    "one tuple": (
        lambda body: Net(lambda m, x: m.body(x.a - x.b), body=body),
        lambda x: Pair(2 * x, x),
    ),
    "nested": (
        lambda body: Net(lambda m, x: {"out": m.body(x["in"][0])}, body=body),
        lambda x: {"in": [x], "in2": {"deep": x}},
    ),
    "a list for each row": (
        lambda body: Net(by_name, body=body),
        lambda x: {
            "a": x / torch.arange(1, len(x) + 1)[:, None],
            "names": ["n" * (n + 1) for n in range(len(x))],
        },
    ),
}


@pytest.mark.parametrize("budget", [None, 3000])
@pytest.mark.parametrize("call", CALLS)
def test_a_model_is_called_as_it_expects(call, budget):
    body, x = CASES["prelu"].build(7)
    (wrap, batch), y = CALLS[call], torch.arange(7) % 3
    data = [(batch(x[:4]), y[:4]), (batch(x[4:]), y[4:])]
    found = exact.fit("full", wrap(body), "classification", data, memory_budget=budget)
    torch.testing.assert_close(
        found(batch(x)), exact.fit("full", body, "classification", (x, y))(x)
    )


def test_batches_with_different_options_are_not_joined():
    body, x = CASES["mlp"].build(6)
    y = torch.arange(6) % 3
    data = [({"a": x, "b": 0 * x, "shift": shift}, y) for shift in (0, 1)]
    found = exact.fit("full", Keywords(body), "classification", data).H
    oracle.assert_close(found, oracle.ggn(body, "classification", torch.cat([x, x + 1])))


@pytest.mark.parametrize("structure", exact.STRUCTURES)
def test_outputs_of_one_axis(structure):
    model, x = CASES["one output"].build(7)
    posterior = exact.fit(structure, model, "regression", (x, torch.randn(7)), sigma_noise=1.0)
    covariance = exact.covariance_of_weights(
        structure, posterior, oracle.ggn(model, "regression", x), model
    )
    exact.assert_predicts(posterior, x, oracle.jacobian(model, x)[1], covariance)


@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
def test_a_bfloat16_model_over_50000_examples(structure):
    torch.manual_seed(0)
    model, x = mlp(3, 4, 2).bfloat16(), torch.randn(50, 3).bfloat16()
    data = TensorDataset(x.repeat(1000, 1), torch.zeros(50_000, dtype=torch.long))
    found = exact.fit(structure, model, "classification", DataLoader(data, 500))
    if structure == "kron":  # 1,000 copies of each row weigh as much as that temperature
        wide, few = copy.deepcopy(model).double(), (x, torch.zeros(50, dtype=torch.long))
        expected = exact.fit(
            "kron", wide, "classification", few, temperature=1e-3
        ).predictive_moments(x)[1]
    else:
        covariance = exact.covariance_of_weights(
            structure, found, 1000 * oracle.ggn(model, "classification", x), model
        )
        J = oracle.jacobian(model, x)[1]
        expected = J @ covariance @ J.mT
    oracle.assert_close(found.predictive_moments(x)[1], expected, 1e-3)
    assert model[0].weight.dtype == torch.bfloat16


def autocasting(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.body(x)


@pytest.mark.parametrize("structure", exact.STRUCTURES)
def test_autocast_within_the_model_is_undone(structure):
    body, x = CASES["prelu"].build(9, torch.float32)
    data = x, torch.arange(9) % 3
    found = exact.fit(structure, Net(autocasting, body=body), "classification", data)
    torch.testing.assert_close(found(x), exact.fit(structure, body, "classification", data)(x))


def test_an_encoder_with_padding_gives_the_same_outputs_without_gradients():
    def forward(m, x):
        return m.head(m.encoder(x, src_key_padding_mask=x[..., 0].cummax(1).values > 1).mean(1))

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    model = Net(forward, encoder=nn.TransformerEncoder(layer, 1), head=nn.Linear(4, 2)).eval()
    x = torch.randn(6, 4, 4) + 0.5
    x[:, 0, 0] = 0
    la = exact.fit("kron", model, "regression", (x, torch.randn(6, 2)), "last_layer")
    torch.testing.assert_close(la(x)[0], model(x))
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("convert", [lambda layer: layer, torch.jit.script])
def test_cudnn_is_disabled_for_a_recurrent_model_until_the_last_block_exits(convert):
    model, cuda = nn.Sequential(convert(nn.GRU(2, 2))), torch.device("cuda")
    first, second = (settings.allow_rnn_backward(model, cuda) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not torch.backends.cudnn.enabled
    with settings.allow_rnn_backward(nn.Linear(2, 2), cuda):
        assert torch.backends.cudnn.enabled


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("structure", ["diag", "kron", "full", "gp"])
def test_a_subset_sampler_an_uneven_batch_and_no_length(structure):
    model, x, y, x_test = problem("classification")
    rows, data = [1, 2, 3, 5, 7, 8, 11], TensorDataset(x, y)
    expected = exact.fit(structure, model, "classification", (x[rows], y[rows]))(x_test)
    sampled = DataLoader(data, 3, sampler=SubsetRandomSampler(rows))
    for loader in (sampled, DataLoader(Stream([data[row] for row in rows]), 4)):
        torch.testing.assert_close(
            exact.fit(structure, model, "classification", loader)(x_test), expected
        )


def test_jacobian_flattens_outputs_with_more_axes():
    model, x = mlp(2, 3).double(), torch.randn(4, 5, 2).double()
    oracle.assert_close(pylla.jacobian(model, x).dense(), oracle.jacobian(model, x)[1])
