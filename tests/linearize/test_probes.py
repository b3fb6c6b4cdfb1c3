import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo import CASES, Net, mlp

import pylla
from pylla.linearize import Linearizer
from pylla.linearize.tracing import probes, rules
from pylla.linearize.tracing.trace import Trace


def dense_of(linearizer, x):
    with linearizer.active():
        return torch.cat([chunk.dense() for chunk in linearizer.jacobians(x)])


@pytest.mark.parametrize("rows", [3, 16, 17, 300])
@pytest.mark.parametrize(
    ("name", "run"), [("long tokens", 7), ("time first", 1), ("flipped", None)]
)
def test_ownership_names_the_layout(name, run, rows):
    model, x = CASES[name].build(rows)
    runs, conclusive = probes.ownership(
        Trace(Linearizer(model).model, x, dict(model.named_parameters()), False, False)
    )
    assert runs[0] == run
    assert conclusive == (run is not None)


def test_agreement_catches_a_wrong_rule(monkeypatch):
    def wrong(func, input, *args):
        return rules._linear(func, 1.01 * input, *args)

    monkeypatch.setitem(rules.RULES, F.linear, wrong)
    model, x = CASES["mlp"].build()
    oracle.assert_close(pylla.jacobian(model, x).dense(), oracle.jacobian(model, x)[1])


def test_agreement_catches_a_parameter_that_is_held_outside_its_module():
    model = Net(lambda m, x: m.f(x @ m.aliases[0]), weight=(4, 4), f=nn.Linear(4, 2)).double()
    model.aliases, x = [model.weight], torch.randn(5, 4).double()
    oracle.assert_close(pylla.jacobian(model, x).dense(), oracle.jacobian(model, x)[1])


COUPLED = {
    "batch statistics": lambda m, x: F.batch_norm(m.f(x), None, None, training=True),
    "detached mean": lambda m, x: m.f(x) - m.f(x).mean(0).detach(),
    "upstream": lambda m, x: m.f(x - x.mean(0)),
    "forward scan": lambda m, x: m.f(x).cumsum(0),
    "backward scan": lambda m, x: m.f(x).flip(0).cumsum(0).flip(0),
    "large offset": lambda m, x: 1000 + m.f(x) + 0.1 * x[:, :1].mean(),
    "masked logit": lambda m, x: F.pad(m.f(x - x.mean(0)), (0, 1), value=-1e9),
    "one large output": lambda m, x: m.f(x) * torch.tensor([1e6, 1e6, 1]) + x.mean(),
    "random": lambda m, x: m.f(x) + torch.rand(len(x), 1),
}


@pytest.mark.parametrize("function", COUPLED.values(), ids=COUPLED)
def test_coupled_examples_are_refused(function):
    torch.manual_seed(0)
    with pytest.raises(ValueError, match="no per-example Jacobian"):
        pylla.jacobian(Net(function, f=nn.Linear(4, 3)), torch.randn(6, 4))


@pytest.mark.parametrize("first", [torch.ones(1, 4), torch.ones(5, 4)], ids=["one", "copies"])
def test_a_batch_that_cannot_show_coupling_clears_nothing(first):
    linearizer = Linearizer(Net(COUPLED["upstream"], f=nn.Linear(4, 3)))
    dense_of(linearizer, first)
    with pytest.raises(ValueError, match="no per-example Jacobian"):
        dense_of(linearizer, torch.randn(5, 4))


@pytest.mark.parametrize("name", ["time first", "flipped", "broadcast"])
def test_no_verdict_is_kept_from_one_example(name):
    model, x = CASES[name].build(3)
    linearizer, expected = Linearizer(model), oracle.jacobian(model, x)[1]
    oracle.assert_close(dense_of(linearizer, x[:1]), expected[:1])
    oracle.assert_close(dense_of(linearizer, x), expected)


def by_list(m, x):
    order = sorted(range(len(x)), key=x[:, 0].tolist().__getitem__)
    rows = m.body(torch.stack([x[n] for n in order]))
    return torch.stack([rows[order.index(n)] for n in range(len(x))])


@pytest.mark.parametrize("function", [None, by_list])
def test_a_batch_that_happens_to_be_sorted_clears_nothing(function):
    model, x = CASES["sorted"].build(3)
    model.function = function or model.function
    x, linearizer = x[x[:, 0].argsort()], Linearizer(model)
    for batch in (x, x.flip(0)):
        oracle.assert_close(dense_of(linearizer, batch), oracle.jacobian(model, batch)[1])


def test_rows_without_gradient_clear_nothing():
    model, x = CASES["flipped"].build(4)
    model.function = lambda m, x: m.body(x.flip(0)).flip(0) * x[:, :1].relu()
    linearizer = Linearizer(model)
    for batch in (-x.abs(), x.abs()):
        oracle.assert_close(dense_of(linearizer, batch), oracle.jacobian(model, batch)[1])


def test_a_verdict_is_reused(monkeypatch):
    model, x = CASES["conv2d"].build(8)
    linearizer = Linearizer(model)
    dense_of(linearizer, x)
    for probe in ("ownership", "agreement", "coupling"):
        monkeypatch.delattr(probes, probe)
    oracle.assert_close(dense_of(linearizer, x[:1]), oracle.jacobian(model, x[:1])[1])


def test_a_verdict_from_one_example_is_reused_for_one(monkeypatch):
    model, x = CASES["positions"].build()
    linearizer = Linearizer(model)
    dense_of(linearizer, x), dense_of(linearizer, x[:1])
    monkeypatch.delattr(probes, "agreement")
    oracle.assert_close(dense_of(linearizer, x[1:2]), oracle.jacobian(model, x[1:2])[1])


def test_sizes_among_the_arguments_do_not_end_a_verdict(monkeypatch):
    def forward(m, x):
        N, T, _ = x.shape
        h = m.f(x.view(N * T, -1)).unflatten(0, (N, T))[:N, : T - 1] + x.new_ones(N, 1, 1)
        return (h * T**-0.5).tanh().sum(1) / T

    model = Net(forward, f=nn.Linear(4, 3)).double()
    linearizer, x = Linearizer(model), torch.randn(7, 12, 4).double()
    dense_of(linearizer, x[:2, :9].contiguous())
    for probe in ("agreement", "coupling"):
        monkeypatch.delattr(probes, probe)
    oracle.assert_close(dense_of(linearizer, x), oracle.jacobian(model, x)[1])


@pytest.mark.parametrize("axes", [(0, 1), (-3, -2)])
def test_a_verdict_on_the_layout_ends_when_an_axis_changes(axes):
    def forward(m, x):
        return m.f(x.transpose(0, m.axis)).transpose(0, m.axis).tanh().flatten(1)

    model, x = Net(forward, f=nn.Linear(4, 3)).double(), torch.randn(5, 2, 4).double()
    linearizer = Linearizer(model)
    for model.axis in axes:
        oracle.assert_close(dense_of(linearizer, x), oracle.jacobian(model, x)[1])


STEERED = {
    "axis": (lambda x, dim: x.softmax(dim), 1, 0),
    "negative axis": (lambda x, dim: x.softmax(dim=dim), -1, -2),
    "axes": (lambda x, dims: x - x.mean(dims, keepdim=True), (1,), (0,)),
    "flag": (lambda x, training: F.dropout(x, 0.5, training), False, True),
    "factor": (lambda x, share: x - share * x.mean(0), 0.0, 0.5),
    "bound": (lambda x, ends: x[:, : ends.max()].mean(1, True) + x, [4] * 5, [2, 4, 4, 4, 4]),
}


@pytest.mark.parametrize(("function", "harmless", "coupling"), STEERED.values(), ids=STEERED)
def test_a_verdict_on_coupling_ends_when_an_argument_changes(function, harmless, coupling):
    def batch(value):
        return {"x": x, "by": torch.tensor(value) if isinstance(value, list) else value}

    torch.manual_seed(0)
    model = Net(lambda m, x: m.f(function(x["x"], x["by"])), f=nn.Linear(4, 3))
    linearizer, x = Linearizer(model), torch.randn(5, 4)
    dense_of(linearizer, batch(harmless))
    with pytest.raises(ValueError, match="no per-example Jacobian"):
        dense_of(linearizer, batch(coupling))


def test_sequences_of_one_entry_clear_no_longer_ones():
    model = Net(lambda m, x: m.f(x.reshape(-1, len(x), 4).mean(0)), f=nn.Linear(4, 3))
    dense_of(linearizer := Linearizer(model), torch.randn(5, 1, 4))
    with pytest.raises(ValueError, match="no per-example Jacobian"):
        dense_of(linearizer, torch.randn(5, 2, 4))


def test_forward_mode_is_vetted_for_each_path():
    def forward(m, x):
        with torch.set_grad_enabled(not m.frozen):
            h = m.body(x)
        return m.head(h)

    model, x = Net(forward, body=mlp(4, 5), head=mlp(5, 8)).double(), torch.randn(6, 4).double()
    linearizer = Linearizer(model)
    directions = torch.randn(2, sum(linearizer.sizes.values())).double()
    for model.frozen in (False, True):
        with linearizer.active():
            found = linearizer.features(x, directions)[1]
        oracle.assert_close(found, oracle.jacobian(model, x)[1] @ directions.T)


@pytest.mark.parametrize(
    "call",
    [
        pylla.jacobian,
        lambda model, x: pylla.per_sample_gradients(model, nn.MSELoss(reduction="none"), x, x),
    ],
)
def test_a_jacobian_that_reaches_no_parameter_is_refused(call):
    with pytest.raises(ValueError, match="depends on none"):
        call(Net(torch.no_grad()(lambda m, x: m.f(x)), f=mlp(2, 2)), torch.randn(3, 2))


def test_a_reentrant_checkpoint_is_run_as_a_plain_block():
    model = Net(lambda m, x: checkpoint(m.body, x, use_reentrant=True), body=mlp(4, 3)).double()
    x = torch.randn(3, 4).double()
    oracle.assert_close(pylla.jacobian(model, x).dense(), oracle.jacobian(model.body, x)[1])
    assert "CheckpointFunction" in model(x.requires_grad_()).grad_fn.name()


def test_a_parameter_hidden_in_a_custom_function_is_refused():
    class Hiding(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, layer: layer(x))

    model = Net(lambda m, x: Hiding.apply(x, m.body), body=mlp(4, 3))
    with pytest.raises(ValueError, match="autograd cannot reach"):
        pylla.jacobian(model, torch.randn(3, 4))


@pytest.mark.parametrize(
    ("model", "x", "error", "message"),
    [
        (mlp(2, 2), torch.tensor([[0.0, torch.inf]]), ValueError, "in the inputs"),
        (Net(lambda m, x: m.f(x) / 0, f=mlp(2, 2)), torch.ones(2, 2), ValueError, "outputs"),
        (mlp(2, 2), torch.ones(0, 2), ValueError, "no rows"),
        (mlp(2, 2), [[1.0, 2.0]], TypeError, "got list"),
        (mlp(2, 2).append(nn.Flatten(0)), torch.ones(4, 2), ValueError, "must return"),
        (nn.LSTM(2, 2), torch.ones(4, 3, 2), TypeError, "got tuple"),
        (mlp(2, 2).requires_grad_(False), torch.ones(3, 2), ValueError, "requires_grad"),
        (Net(lambda m, x: x, f=mlp(2, 2)), torch.ones(3, 2), ValueError, "depends on none"),
        (mlp(2, 2), torch.ones(1, 2).expand(10**7, 2), MemoryError, "GiB"),
    ],
)
def test_bad_input_is_named(model, x, error, message):
    with pytest.raises(error, match=message):
        pylla.ntk(model, x)
