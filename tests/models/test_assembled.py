"""Random networks, assembled from the parts that trip other libraries."""

import copy

import exact
import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo import Conv1D, Net, Scale

D, V = 4, 9


def arange(h):
    return torch.arange(h.shape[1])


def across(layer, h):
    return layer(h.mT).mT


def attend(m, h):
    q, k, v = (part.unflatten(2, (2, -1)).transpose(1, 2) for part in m.qkv(h).chunk(3, 2))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


# Each maps [N, T, D] to the same, with layers that it shares with every other use of it.
PARTS = {
    "linear": (lambda m, h: m.f(h).tanh(), {"f": lambda: nn.Linear(D, D)}),
    "in place": (lambda m, h: F.elu(m.f(h), inplace=True), {"f": lambda: nn.Linear(D, D)}),
    "residual": (lambda m, h: m.f(h).add_(h), {"f": lambda: nn.Linear(D, D)}),
    "transposed tie": (lambda m, h: h @ m.f.weight, {"f": lambda: nn.Linear(D, D)}),
    "conv1d of gpt-2": (lambda m, h: m.c(h).sin(), {"c": lambda: Conv1D(D, D)}),
    "positions": (lambda m, h: h + m.at(arange(h)), {"at": lambda: nn.Embedding(7, D)}),
    "table": (lambda m, h: h * m.table[: h.shape[1]], {"table": lambda: (5, D)}),
    "layer norm": (lambda m, h: m.ln(h), {"ln": lambda: nn.LayerNorm(D)}),
    "rms norm": (lambda m, h: m.rms(h), {"rms": lambda: nn.RMSNorm(D, 1e-3)}),
    "group norm": (lambda m, h: across(m.gn, h), {"gn": lambda: nn.GroupNorm(1, D)}),
    "batch norm": (lambda m, h: across(m.bn, h), {"bn": lambda: nn.BatchNorm1d(D)}),
    "convolution": (lambda m, h: across(m.k, h), {"k": lambda: nn.Conv1d(D, D, 3, 1, 2, 2, 2)}),
    "fused attention": (attend, {"qkv": lambda: nn.Linear(D, 3 * D)}),
    "time first": (
        lambda m, h: m.mha(*[h.transpose(0, 1)] * 3)[0].transpose(0, 1),
        {"mha": lambda: nn.MultiheadAttention(D, 2)},
    ),
    "lstm": (lambda m, h: m.lstm(h)[0], {"lstm": lambda: nn.LSTM(D, D, batch_first=True)}),
    "gru": (lambda m, h: m.gru(h)[0], {"gru": lambda: nn.GRU(D, D, batch_first=True)}),
    "checkpoint": (
        lambda m, h: checkpoint(m.b, h, use_reentrant=False),
        {"b": lambda: nn.Sequential(nn.Linear(D, D), nn.Tanh())},
    ),
    "custom function": (
        lambda m, h: Scale.apply(h.flatten(0, 1), m.s).view(h.shape),
        {"s": lambda: (D,)},
    ),
    "dropout": (lambda m, h: m.drop(h), {"drop": nn.Dropout}),
}
HEADS = {
    "tied": lambda m, h: F.linear(h.mean(1), m.embed.weight[:3]),
    "scaled": lambda m, h: 5 * m.head(h[:, -1]) + 2,
    "at each position": lambda m, h: m.head(h).amax(1),
}


def assemble(parts, head):
    def forward(m, x):
        h = m.embed(x)
        for part in parts:
            h = PARTS[part][0](m, h)
        return HEADS[head](m, h)

    layers = {name: make() for part in parts for name, make in PARTS[part][1].items()}
    model = Net(forward, embed=nn.Embedding(V, D), **layers, head=nn.Linear(D, 3)).double()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
        parameter.grad = torch.ones_like(parameter)
    return model


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(list(PARTS)), min_size=1, max_size=4),
    st.sampled_from(list(HEADS)),
    st.sampled_from(exact.STRUCTURES),
    st.lists(st.tuples(st.integers(1, 4), st.integers(2, 4)), min_size=1, max_size=2),
    st.sampled_from([None, 20_000]),
    st.integers(0, 99),
)
def test_every_posterior_matches_autograd(parts, head, structure, shapes, budget, seed):
    torch.manual_seed(seed)
    model = assemble(parts, head)
    list(model.parameters())[seed % 3].requires_grad_(seed % 2 == 0)
    before = copy.deepcopy(model)
    data = [(torch.randint(V, (n, T)), torch.arange(n) % 3) for n, T in [*shapes, (4, 4)]]
    posterior = exact.fit(structure, model, "classification", data, memory_budget=budget)
    H = sum(oracle.ggn(model, "classification", x) for x, _ in data)
    covariance, x = exact.covariance_of_weights(structure, posterior, H, model), data[0][0]
    exact.assert_predicts(posterior, x, oracle.jacobian(model, x)[1], covariance, 1e-8)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    for now, then in zip(model.parameters(), before.parameters(), strict=True):
        assert now.requires_grad == then.requires_grad
        assert (now.grad == 1).all()


@pytest.mark.parametrize("length", [3, 4])
def test_layers_whose_outputs_are_added_keep_their_own_kronecker_factors(length):
    """One gradient reaches both, with the channels first for one and last for the other."""

    def covariance(join):
        model = Net(lambda m, x: m.head(join(m.conv(x), m.f(x)).tanh().flatten(1)), **layers)
        return exact.fit("kron", model.double(), "regression", (x, y))(x)[1]

    torch.manual_seed(0)
    layers = {"conv": nn.Conv1d(3, 3, 3, padding=1), "f": nn.Linear(length, length)}
    layers["head"] = nn.Linear(3 * length, 2)
    x, y = torch.randn(9, 3, length).double(), torch.randn(9, 2).double()
    oracle.assert_close(covariance(torch.add), covariance(lambda one, other: 1 * one + other))
