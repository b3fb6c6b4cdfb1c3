"""Recurrent models, whose cuDNN operator has no backward pass in eval mode."""

from contextlib import nullcontext

import cudnn_emulation
import oracle
import pytest
import torch
from zoo import CASES

import pylla
from pylla.samplers import LogPosterior
from pylla.variational import MeanField


@pytest.fixture(params=["gru", "lstm"])
def problem(request, device):
    """A model that runs on cuDNN's operator, data, and the oracle's Jacobian."""
    model, x = CASES[request.param].build(device=device)
    with cudnn_emulation.emulate_rnn() if device.type == "cpu" else nullcontext():
        outputs, jacobian = oracle.jacobian(model, x)
        yield model, x, outputs + 1, jacobian
    assert torch.backends.cudnn.enabled


def test_plain_autograd_fails_in_eval_mode(problem):
    model, x, y, _ = problem
    outputs = model.eval()(x)
    oracle.assert_close(outputs, y - 1)
    with pytest.raises(RuntimeError, match="can only be called in training mode"):
        outputs.sum().backward()


def test_jacobian_and_per_sample_gradients(problem):
    model, x, y, jacobian = problem
    oracle.assert_close(pylla.jacobian(model, x).dense(), jacobian)
    norms = pylla.per_sample_gradient_norms(model, torch.nn.MSELoss(reduction="none"), x, y)
    oracle.assert_close(norms, 2 * jacobian.sum(1).norm(dim=1))


def test_variance_and_its_gradient_in_the_inputs(problem):
    model, x, y, _ = problem
    posterior = pylla.Laplace(model, "regression", "all", "full", enable_backprop=True)
    posterior.fit((x, y))

    def compute_expected(x_test):
        return oracle.marginals(oracle.lla_covariance(model, "regression", x, x_test)).sum()

    x_test, step = 2 * x[:2], 1e-5 * torch.ones_like(x[:2])
    slope = (compute_expected(x_test + step) - compute_expected(x_test - step)) / 2e-5
    (gradient,) = torch.autograd.grad(posterior(x_test.requires_grad_())[1].sum(), x_test)
    oracle.assert_close(gradient.sum(), slope, 1e-5)


def test_log_posterior_gradient(problem):
    model, x, y, jacobian = problem
    target = LogPosterior(model, "regression", (x, y))
    position = target.start(2)
    oracle.assert_close(target.value_and_grad(position)[1], jacobian.sum((0, 1)) - position)


def test_variational_fit_lowers_its_objective(problem):
    model, x, y, _ = problem
    posterior = MeanField(model, "regression", sigma_noise=0.05, prior_precision=1.0)
    posterior.fit((x, y), iterations=8, lr=0.1)
    objective = posterior.fit_history_["objective"]
    assert objective[-1] < objective[0]
