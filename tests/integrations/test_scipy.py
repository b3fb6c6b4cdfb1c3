import numpy as np
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import LIKELIHOODS, problem
from scipy.sparse.linalg import cg, eigsh, svds
from torch.utils.data import DataLoader, TensorDataset
from zoo import CASES

from pylla.integrations.scipy import ggn_operator, jacobian_operator, ntk_operator
from pylla.linearize import Convention
from pylla.linearize.adapters import linearized


def check(operator, matrix, tolerance=1e-9):
    assert operator.shape == matrix.shape
    for side, dense in ((operator, matrix.cpu()), (operator.T, matrix.cpu().T)):
        for shape in ((), (1,), (3,)):
            v = np.random.default_rng(0).normal(size=(dense.shape[1], *shape))[::-1]
            v.flags.writeable = False
            oracle.assert_close(torch.tensor(side @ v), dense @ torch.tensor(v.copy()), tolerance)


@pytest.mark.parametrize("name", ["unused", "tied", "long tokens", "batch norm", "prelu", "routed"])
def test_the_operators_of_a_model(name, device):
    model, x = CASES[name].build(device=device)
    J = oracle.jacobian(model, x)[1].flatten(0, 1)
    check(jacobian_operator(model, x), J)
    check(ntk_operator(model, x), J @ J.T)
    check(ntk_operator(model, x[:2], x), J[:6] @ J.T)
    ggn = ggn_operator(model, "classification", (x, torch.arange(5) % 3))
    check(ggn, oracle.ggn(model, "classification", x))


@settings(max_examples=8)
@given(st.sampled_from(LIKELIHOODS), st.integers(1, 12), st.integers(3000, 9000))
def test_batches_and_chunks_change_nothing(likelihood, batch_size, budget):
    model, x, y, _ = problem(likelihood)
    with linearized(model, convention=Convention()) as linearizer:
        linearizer.memory_budget = budget
    loader = DataLoader(TensorDataset(x, y), batch_size)
    check(ggn_operator(model, likelihood, loader), oracle.ggn(model, likelihood, x))


def test_outputs_with_positions():
    model, x, y, _ = problem("classification")
    J = oracle.jacobian(model, x)[1].flatten(0, 1)
    check(jacobian_operator(model, x.view(6, 2, 4)), J)
    ggn = ggn_operator(model, "classification", (x.view(6, 2, 4), y.view(6, 2)), class_axis=-1)
    check(ggn, oracle.ggn(model, "classification", x))


def test_scipys_solvers_take_them():
    model, x, y, _ = problem("regression", rows=4)
    J = oracle.jacobian(model, x)[1].flatten(0, 1).numpy()
    singular, b = np.linalg.svd(J)[1][2::-1], y.flatten().numpy()
    found = eigsh(ggn_operator(model, "regression", (x, y)), 3, v0=np.ones(J.shape[1]))[0]
    np.testing.assert_allclose(found, singular**2)
    np.testing.assert_allclose(svds(jacobian_operator(model, x), 3, v0=b)[1], singular)
    solution, _ = cg(ntk_operator(model, x), b, rtol=1e-12)
    np.testing.assert_allclose(solution, np.linalg.solve(J @ J.T, b), rtol=1e-7)


def test_dtypes():
    model, x, _, _ = problem("regression", dtype=torch.float32)
    J, v = oracle.jacobian(model, x)[1].flatten(0, 1), np.linspace(-1, 1, 67)
    for dtype, expected in ((None, np.float32), (torch.float64, np.float64)):
        operator = jacobian_operator(model, x, dtype=dtype)
        assert operator.dtype == (operator @ v).dtype == expected
        check(operator, J, 1e-5)
    np.testing.assert_allclose(operator @ (v + 2j * v), (1 + 2j) * (operator @ v))
    with pytest.raises(ValueError, match=r"got torch\.float16"):
        jacobian_operator(model, x, dtype=torch.float16)


def test_an_operator_outlives_changes_to_its_model_and_inputs():
    model, x, _, _ = problem("regression")
    operator, J = jacobian_operator(model, x), oracle.jacobian(model, x)[1].flatten(0, 1)
    x.zero_()
    model[2].weight.data.zero_()
    check(operator, J)
