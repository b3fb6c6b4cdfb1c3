"""A check that is read later still raises its own error before any result is returned."""

import copy
import os
import pickle

import oracle
import pytest
import torch
from problems import fitted, problem
from torch import nn
from torch._subclasses import FakeTensorMode
from zoo import Net

import pylla
from pylla import gp, samplers
from pylla._utils import checks
from pylla.linearize import Linearizer
from pylla.posteriors.valla import replay


@pytest.mark.parametrize("link", ["probit", "mc"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_prediction_rejects_non_finite_inputs(link, value, accelerator):
    model, x, y, x_test = problem("classification", device=accelerator)
    posterior = fitted(model, "classification", x, y)
    expected = posterior(x_test)
    invalid = x_test.clone()
    invalid[1, 2] = value  # tanh saturates, so the outputs at infinity are finite
    with pytest.raises(ValueError, match="NaN or infinity in the inputs"):
        posterior(invalid, link_approx=link)
    assert posterior(x_test).equal(expected)


def test_finite_inputs_whose_sum_overflows_are_accepted():
    model, x, y, _ = problem("classification", dtype=torch.float32)
    model[0].weight.requires_grad_(False).mul_(1e-38)
    assert fitted(model, "classification", x, y)(torch.full((2, 4), 3e38)).isfinite().all()


def test_non_finite_inputs_do_not_pass_the_probes():
    def forward(module, x):  # its examples are coupled only at a width that the fit has not seen
        return module.head(x if x.shape[1] == 4 else (x - x.mean(0))[:, :4])

    head, x, y, _ = problem("classification")
    posterior = fitted(Net(forward, head=head), "classification", x, y)
    wide = torch.randn(3, 5, dtype=torch.float64)
    with pytest.raises(ValueError, match="NaN or infinity in the inputs"):
        posterior(wide * torch.nan)
    with pytest.raises(ValueError, match="when the rest of its batch did"):
        posterior(wide)


def test_handling_the_error_within_the_scope_does_not_clear_it():
    def suppress_error():
        with checks.deferred(is_prediction=True):
            checks.require(torch.tensor(False), "invalid")
            with pytest.raises(ValueError, match="invalid"):
                checks.settle()

    with pytest.raises(ValueError, match="invalid"):
        suppress_error()


def test_fit_stops_soon_after_a_failed_check(accelerator, monkeypatch):
    model, x, y, _ = problem("classification", device=accelerator)
    monkeypatch.setattr(checks, "_POLL_INTERVAL", 0)
    monkeypatch.setattr(Linearizer, "traced_rows", lambda *_: len(x))
    batch_indices, labels = [], y.cpu()

    def generate_batches():
        for index in range(100):
            batch_indices.append(index)
            yield x * (torch.nan if index == 2 else 1), labels

    with pytest.raises(ValueError, match="NaN or infinity in the inputs"):
        pylla.Laplace(model, "classification", "all", "diag").fit(generate_batches())
    assert len(batch_indices) < 20


@pytest.mark.parametrize("label", [-1, 3])
def test_invalid_label_on_the_device_is_named(label, accelerator):
    model, x, y, _ = problem("classification", device=accelerator)
    y[7] = label
    with pytest.raises(ValueError, match=f"label {label} is outside the 3 classes"):
        fitted(model, "classification", x, y)


def test_monte_carlo_fisher_of_nan_outputs_raises_no_device_assertion(accelerator):
    model, x, y, _ = problem("classification", device=accelerator)
    x[7, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity in the inputs"):
        fitted(model, "classification", x, y, "diag", fisher="mc", fisher_samples=2)


def test_unresolved_variance_raises_at_every_prediction(accelerator):
    model, x, y, _ = problem("regression", rows=4, dtype=torch.float32, device=accelerator)
    for structure in ("full", "gp", "lowrank"):
        options = {"low_rank": 12} if structure == "lowrank" else {}
        posterior = fitted(model, "regression", x, y, structure, sigma_noise=1e-8, **options)
        for _ in range(2):
            with pytest.raises(FloatingPointError, match="cannot resolve"):
                posterior(x)


@pytest.mark.parametrize("structure", ["diag", "full"])
def test_cached_factors_follow_each_hyperparameter(structure):
    model, x, y, x_test = problem("regression")
    posterior, options = fitted(model, "regression", x, y, structure), {}
    for name, value in (("prior_precision", 3.0), ("sigma_noise", 0.5), ("temperature", 2.0)):
        posterior(x_test)
        setattr(posterior, name, value)
        options[name] = value
        expected = fitted(model, "regression", x, y, structure, **options)(x_test)[1]
        oracle.assert_close(posterior(x_test)[1], expected)
    for duplicate in (copy.deepcopy(posterior), pickle.loads(pickle.dumps(posterior))):
        oracle.assert_close(duplicate(x_test)[1], expected)


def test_step_with_a_tensor_literal_is_not_captured(accelerator):
    x = torch.ones(2, device=accelerator)
    with replay.HostWaits() as waits:
        # As `torch.tensor(values, device=...)` does after its copy, which no mode sees.
        torch.ops.aten.lift_fresh(x)
    assert waits.found


def test_fit_without_sysconf(monkeypatch):
    model, x, y, x_test = problem("regression")
    expected = oracle.marginals(oracle.lla_covariance(model, "regression", x, x_test))
    monkeypatch.delattr(os, "sysconf")
    oracle.assert_close(fitted(model, "regression", x, y)(x_test)[1], expected)


def test_gaussian_processes_and_samplers_reject_mps():
    with FakeTensorMode():
        x = torch.empty(4, 2, device="mps")
    with pytest.raises(ValueError, match=r"a Gaussian process needs float64.*mps"):
        gp.GPRegressor(lambda x1, x2: x1 @ x2.T).fit(x, x)
    with pytest.raises(ValueError, match=r"a sampler needs float64.*mps"):
        samplers.nuts(lambda z: -z.square().sum(1), x)
    with pytest.raises(ValueError, match=r"a sampler needs float64.*mps"):
        samplers.HMC(lambda z: -z.square().sum(1)).init(x)
    covariance = Net(None)
    covariance.register_buffer("lengthscale", x)
    with pytest.raises(ValueError, match=r"a Gaussian process needs float64.*mps"):
        gp.GPRegressor(covariance)


def test_half_precision_probabilities_are_rejected():
    model, x, y, _ = problem("classification", dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="take off its softmax"):
        fitted(model.append(nn.Softmax(1)), "classification", x, y, model_precision="native")
