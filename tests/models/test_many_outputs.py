"""Outputs that outnumber everything else: groups of columns, closed forms and forward mode."""

import exact
import oracle
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import CASES, Net, mlp

import pylla
from pylla import ELLA, Laplace
from pylla._utils import memory
from pylla.linearize import Linearizer, forward
from pylla.linearize.tracing.trace import Trace


class Largest(TorchDispatchMode):
    """The most elements that any operation gives."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes() // result.itemsize)
        return result


def problem(C, rows=12):
    torch.manual_seed(0)
    return mlp(3, 4, C).double(), torch.randn(rows, 3).double(), torch.arange(rows) % C


@pytest.mark.parametrize("structure", ["diag", "kron", "ekfac"])
def test_a_last_layer_builds_no_block_for_each_row(structure, monkeypatch):
    model, x, y = problem(200, rows=50)
    passes, gradients = [], Trace.gradients
    monkeypatch.setattr(Trace, "gradients", lambda *args: passes.append(1) or gradients(*args))
    with Largest() as largest:
        exact.fit(structure, model, "classification", (x, y), "last_layer")(x)
    assert largest.size == (50 * 200 * 2 if structure == "diag" else 200 * 200)
    assert len(passes) < 20


@pytest.mark.parametrize("structure", exact.STRUCTURES)
def test_groups_of_columns_change_nothing(structure):
    model, x, y = problem(20, rows=5)
    whole, grouped = (
        exact.fit(structure, model, "classification", (x, y), memory_budget=budget)
        for budget in (None, 4000)
    )
    torch.testing.assert_close(grouped(x), whole(x))
    torch.testing.assert_close(grouped.predictive_moments(x), whole.predictive_moments(x))


def test_all_weights_stay_within_the_budget_however_many_outputs():
    model, x, y = problem(300, rows=4)
    with Largest() as largest:
        exact.fit("diag", model, "classification", (x, y), memory_budget=200_000)(x)
    assert largest.size * 8 < 200_000 < 300 * 300 * 8


@pytest.mark.parametrize("structure", exact.STRUCTURES)
def test_draws_by_forward_mode_have_the_joint_covariance(structure, monkeypatch):
    model, x, y = problem(4, rows=6)
    posterior = exact.fit(structure, model, "classification", (x, y), prior_precision=0.3)
    mean, covariance = posterior.predictive_moments(x[:2], joint=True)
    monkeypatch.setattr(type(posterior), "_draws_weights", lambda *_: True)
    draws = posterior.functional_samples(x[:2], n_samples=20_000).flatten(1)
    oracle.assert_close((draws - mean).T @ (draws - mean) / 20_000, covariance, 0.04)


def test_the_cost_of_draws_and_of_ella_takes_no_backward_pass(monkeypatch):
    model, x, y = problem(60)
    la, ella = (
        exact.fit("kron", model, "classification", (x, y)),
        ELLA(model, "classification", 8, 3),
    )
    ella.fit((x, y))
    H, J = oracle.ggn(model, "classification", x), oracle.jacobian(model, x[:2])[1]
    monkeypatch.delattr(Trace, "gradients")
    assert la.functional_samples(x, n_samples=5).shape == (5, 12, 60)
    torch.testing.assert_close(la(x, link_approx="mc", n_samples=5).sum(1), torch.ones(12).double())
    exact.assert_predicts(ella, x[:2], J, exact.covariance_of_weights("ella", ella, H, model))


@pytest.mark.parametrize("structure", ["diag", "ella"])
def test_the_monte_carlo_link_never_holds_every_draw(structure):
    model, x, y = problem(40, rows=200)
    posterior = exact.fit(structure, model, "classification", (x, y), memory_budget=200_000)
    options = {"n_samples": 20, "generator": torch.Generator().manual_seed(0)}
    with Largest() as largest:
        found = posterior(x, link_approx="mc", **options)
    assert largest.size < 20 * 200 * 40 / 5
    options["generator"].manual_seed(0)
    torch.testing.assert_close(found, posterior.predictive_samples(x, **options).mean(0))


def behind_no_grad(m, x):
    with torch.no_grad():
        h = m.body(x)
    return m.head(h + m.body(x))


@pytest.mark.parametrize("name", [*CASES, "no_grad"])
def test_forward_mode_is_right_or_is_not_used(name):
    case = CASES.get(name) or CASES["mlp"]._replace(
        make=lambda: Net(behind_no_grad, body=mlp(4, 3), head=nn.Linear(3, 3))
    )
    model, x = case.build()
    J, linearizer = oracle.jacobian(model, x)[1], Linearizer(model)
    directions = torch.randn(3, J.shape[2]).double()
    with linearizer.active():
        usable = forward.agrees(linearizer, x[:3])
        if usable:
            oracle.assert_close(forward.push(linearizer, x, directions, 2)[1], J @ directions.T)
    if name != "checkpoint":  # which has it in some releases of torch
        assert usable != (name in ("no_grad", "custom function", "weight norm"))


def test_what_cannot_fit_says_what_would(monkeypatch):
    model, x, y = problem(300)
    la = exact.fit("diag", model, "classification", (x, y))
    monkeypatch.setattr(memory, "capacity", lambda _: 2_000_000)
    with pytest.raises(MemoryError, match="about 1 rows would fit; pass diagonal_output"):
        la.predictive_moments(x)
    with pytest.raises(MemoryError, match=r"1,516 weights needs .* about 288 weights would fit"):
        Laplace(model, "classification", "all", "full").fit((x, y))
    with pytest.raises(MemoryError, match="inputs or outputs would fit"):
        pylla.KronLaplace(model, "classification").fit((x, y))
    assert la(x).shape == (12, 300)
