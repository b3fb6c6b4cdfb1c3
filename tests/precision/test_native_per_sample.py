"""Per-sample gradients in a model's own precision."""

import pytest
import torch
from precision_checks import (
    HALF_DTYPES,
    ProductRecorder,
    compute_expected_jacobian,
    compute_relative_error,
)
from zoo import CASES

from pylla.linearize import Jacobian
from pylla.per_sample import per_sample_gradient_norms, per_sample_gradients


def compute_linear_loss(f, y):
    return f * y


def compute_expected_gradients(model, x, y):
    return (y.double()[:, None] @ compute_expected_jacobian(model, x))[:, 0]


def create_problem(name, dtype, device):
    model, x = CASES[name].build(5, dtype, device)
    output_count = model.eval()(x.clone()).numel() // 5
    return model, x, torch.randn(5, output_count).to(device)


@pytest.mark.parametrize("name", CASES)
def test_norms_equal_those_of_the_gradients_in_bfloat16(name, device):
    model, x, y = create_problem(name, torch.bfloat16, device)
    gradients = per_sample_gradients(model, compute_linear_loss, x, y)
    rows = torch.cat([g.reshape(5, -1) for g in gradients.values()], 1)
    assert compute_relative_error(rows, compute_expected_gradients(model, x, y)) < 0.2
    norms = per_sample_gradient_norms(model, compute_linear_loss, x, y)
    assert compute_relative_error(norms, rows.double().norm(dim=1)) < 1e-3


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_norms_use_native_passes_and_factors(dtype, device, monkeypatch):
    model, x, y = create_problem("long tokens", dtype, device)
    compute_squared_norms, factor_dtypes = Jacobian.compute_squared_norms, set()

    def record_dtypes(jacobian):
        for terms in jacobian.blocks.values():
            factor_dtypes.update(f.dtype for term in terms for f in term.factors().values())
        return compute_squared_norms(jacobian)

    monkeypatch.setattr(Jacobian, "compute_squared_norms", record_dtypes)
    with ProductRecorder() as recorder:
        norms = per_sample_gradient_norms(model, compute_linear_loss, x, y)
    assert {recorder.formats[0]} == factor_dtypes == {dtype}
    assert compute_relative_error(norms, compute_expected_gradients(model, x, y).norm(dim=1)) < 0.02


def test_norms_under_autocast(device):
    model, x, y = create_problem("long tokens", torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        norms = per_sample_gradient_norms(model, compute_linear_loss, x, y)
    error = compute_relative_error(norms, compute_expected_gradients(model, x, y).norm(dim=1))
    assert 1e-5 < error < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
def test_tiny_huge_and_zero_loss_gradients(dtype, device):
    model, x, y = create_problem("mlp", dtype, device)
    y *= torch.tensor([1e-30, 1e-8, 1.0, 1e25, 0.0], device=device)[:, None]
    expected = compute_expected_gradients(model, x, y).norm(dim=1)
    gradients = per_sample_gradients(model, compute_linear_loss, x, y)
    rows = torch.cat([g.reshape(5, -1) for g in gradients.values()], 1).double()
    norms = per_sample_gradient_norms(model, compute_linear_loss, x, y).double()
    for actual in (rows.norm(dim=1), norms):
        torch.testing.assert_close(
            actual, expected, rtol=max(1e-4, 4 * torch.finfo(dtype).eps), atol=0
        )
