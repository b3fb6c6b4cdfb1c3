import copy
import gc
import weakref
from types import SimpleNamespace

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from zoo import CASES, Net, mlp

from pylla.linearize import Linearizer
from pylla.linearize.adapters import linearized
from pylla.per_sample import per_sample_gradient_norms, per_sample_gradients

CROSS_ENTROPY = nn.CrossEntropyLoss(reduction="none")
SQUARES = nn.MSELoss(reduction="none")
both = pytest.mark.parametrize("function", [per_sample_gradients, per_sample_gradient_norms])


def check(model, x, y, loss=SQUARES, tolerance=1e-9):
    f, J = oracle.jacobian(model, x)
    targets = y.double() if y.is_floating_point() else y
    (u,) = torch.autograd.grad(loss(f.requires_grad_(), targets).sum(), f)
    expected, found = torch.einsum("nc,ncp->np", u, J), per_sample_gradients(model, loss, x, y)
    shapes = {k: (len(y), *p.shape) for k, p in model.named_parameters() if p.requires_grad}
    assert {name: g.shape for name, g in found.items()} == shapes
    rows = torch.cat([g.reshape(len(y), -1) for g in found.values()], 1)
    oracle.assert_close(rows, expected, tolerance)
    norms = per_sample_gradient_norms(model, loss, x, y)
    oracle.assert_close(norms, expected.norm(dim=1), tolerance)


def small(dtype=torch.float64):
    torch.manual_seed(0)
    return mlp(4, 5, 3).to(dtype), torch.randn(6, 4).to(dtype), torch.arange(6) % 3


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_model(name, device):
    model, x = CASES[name].build(device=device)
    check(model, x, torch.randn_like(oracle.jacobian(model, x)[0]))
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@given(st.lists(st.integers(1, 6), min_size=2, max_size=4), st.integers(1, 9))
def test_any_widths_and_batch(widths, rows):
    torch.manual_seed(0)
    x, y = torch.randn(rows, widths[0]), torch.randn(rows, widths[-1])
    check(mlp(*widths), x, y, tolerance=1e-5)


def test_outputs_with_positions_reach_the_loss_flattened():
    model = small()[0]
    check(model, torch.randn(5, 2, 4).double(), torch.randn(5, 6).double())


def test_a_batch_over_the_memory_budget_keeps_each_target_with_its_row():
    model, x, y = small()
    with linearized(model) as linearizer:
        linearizer.memory_budget = 1500
        assert linearizer.chunk_rows(x, 1) < len(x)
    check(model, x, y, CROSS_ENTROPY)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_follows_a_model_that_changes_between_calls(dtype):
    model, x, y = small(dtype)
    changes = [
        lambda: model[0].weight.data.mul_(2),
        lambda: model[0].bias.requires_grad_(False),
        lambda: model.__setitem__(1, nn.Sigmoid()),
        lambda: model.__setitem__(2, copy.deepcopy(model[2])),
        lambda: model.double(),
    ]
    for change in [lambda: None, *changes]:
        change()
        check(model, x, y, CROSS_ENTROPY, 1e-5 if dtype == torch.float32 else 2e-2)


def test_it_follows_settings_that_change_a_pass_and_not_its_operations():
    def forward(m, x):
        hidden = m.f(x.transpose(0, m.config.axis)).transpose(0, m.config.axis)
        return m.heads[m.task](hidden.tanh().sum(1))

    torch.manual_seed(0)
    model = Net(forward, f=mlp(4, 3), heads=nn.ModuleList([mlp(3, 2), mlp(3, 5)])).double()
    model.config, x = SimpleNamespace(), torch.randn(6, 2, 4).double()
    for model.config.axis, model.task in (0, 0), (1, 0), (1, 1):
        check(model, x, torch.randn(6, 2 + 3 * model.task).double())


@pytest.mark.parametrize("change", ["statistics", "dropout", "weight", "buffer"])
def test_a_model_that_comes_to_mix_its_examples_is_refused(change):
    def forward(m, x):
        mixed = m.branch(x - x.mean(0)) * m.gate
        return m.f(nn.functional.dropout(m.norm(x), 0.5, m.sampling)) + mixed

    model = Net(forward, f=mlp(4, 3), branch=nn.Linear(4, 3), norm=nn.BatchNorm1d(4, affine=False))
    model.register_buffer("gate", torch.tensor(float(change == "weight")))
    model.sampling, (_, x, y) = False, small(torch.float32)
    if change == "weight":
        nn.init.zeros_(model.branch.weight)
    per_sample_gradient_norms(model, CROSS_ENTROPY, x, y)
    if change == "statistics":
        model.norm.running_mean = model.norm.running_var = None
    elif change == "dropout":
        model.sampling = True
    else:
        nn.init.normal_(model.branch.weight if change == "weight" else model.gate)
    with pytest.raises(ValueError, match="no per-example Jacobian"):
        per_sample_gradient_norms(model, CROSS_ENTROPY, x, y)


def test_a_model_is_probed_once_and_not_kept_alive(monkeypatch):
    model, x, y = small()
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    per_sample_gradients(model, CROSS_ENTROPY, x, y)
    monkeypatch.delattr(Linearizer, "__init__")
    passes.clear()
    model[0].weight.data.mul_(2)
    model.eval()
    per_sample_gradient_norms(model, CROSS_ENTROPY, x, y)
    assert len(passes) == 1
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_may_be_off(mode):
    model, x, y = small()
    with mode():
        found = per_sample_gradient_norms(model, CROSS_ENTROPY, x.clone(), y.clone())
    oracle.assert_close(found, per_sample_gradient_norms(model, CROSS_ENTROPY, x, y))


@both
def test_bad_input(function):
    model, x, y = small()
    with pytest.raises(ValueError, match='reduction="none"'):
        function(model, nn.CrossEntropyLoss(), x, y)
    with pytest.raises(ValueError, match=r"got \[6, 6\]"):
        function(mlp(4, 1).double(), lambda f, y: (f - y).square(), x, x[:, 0])
    with pytest.raises(ValueError, match=r"6 targets, got \[5\]"):
        function(model, CROSS_ENTROPY, x, y[:5])
    with pytest.raises(ValueError, match="no rows"):
        function(model, CROSS_ENTROPY, x[:0], y[:0])
    with pytest.raises(ValueError, match="NaN or infinity in the gradient of the loss"):
        function(model, SQUARES, x, x[:, :3] / 0)
    with pytest.raises(ValueError, match="no per-example Jacobian"):
        function(
            model.append(nn.BatchNorm1d(3, track_running_stats=False).double()),
            SQUARES,
            x,
            x[:, :3],
        )


def test_gradients_that_cannot_fit_are_refused():
    model, x = nn.Linear(2000, 2000), torch.ones(1, 2000).expand(10**6, -1)
    with pytest.raises(MemoryError, match="pass fewer rows"):
        per_sample_gradients(model, SQUARES, x, x)
