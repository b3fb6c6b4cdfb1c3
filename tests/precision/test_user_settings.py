"""Autocast and TF32 apply to a model's native parts, and to nothing else."""

from contextlib import contextmanager

import exact
import numpy as np
import pytest
import torch
from float32_settings import get_settings, use_settings
from precision_checks import ProductRecorder, compute_expected_jacobian, compute_relative_error
from torch import nn
from zoo import CASES, Net, mlp

import pylla
from pylla.integrations.scipy import ggn_operator, ntk_operator
from pylla.linearize.tracing import probes

FULL_FORMATS = {torch.float32, torch.float64}


@pytest.fixture(params=["tf32", torch.bfloat16], ids=["tf32", "autocast"])
def reduced_format(request):
    return request.param


@contextmanager
def record_products(reduced_format, device):
    """Reduce the precision as a user would, and check that the settings survive the block."""
    is_tf32 = reduced_format == "tf32"
    with (
        use_settings("high" if is_tf32 else "legacy-default"),
        torch.autocast(device.type, torch.bfloat16, enabled=not is_tf32),
        ProductRecorder() as recorder,
    ):
        expected = get_settings()
        yield recorder.formats
        assert get_settings() == expected
        assert torch.is_autocast_enabled(device.type) != is_tf32


def create_problem(device):
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 3, 2), nn.Flatten(), *mlp(6, 5, 3)
    x, y = torch.randn(12, 6, device=device), torch.arange(12, device=device) % 3
    return nn.Sequential(*layers).to(device), x, y


@pytest.mark.parametrize("structure", exact.STRUCTURES)
def test_an_all_weights_posterior_has_no_reduced_product(structure, reduced_format, device):
    model, x, y = create_problem(device)
    dense = pylla.jacobian(model, x).dense()
    with record_products(reduced_format, device) as formats:
        posterior = exact.fit(structure, model, "classification", (x, y))
        posterior(x), posterior(x, link_approx="mc"), posterior.predictive_moments(x, joint=True)
        posterior.functional_samples(x, n_samples=1), posterior.functional_variance(dense)
        if structure != "valla":
            posterior.log_marginal_likelihood()
            posterior.optimize_prior_precision(method="gridsearch", val_loader=(x, y), grid_size=3)
        if isinstance(posterior, pylla.ParametricLaplace):
            posterior.log_prob(posterior.sample(2)[0])
    assert formats
    assert set(formats) <= FULL_FORMATS


def test_jacobian_products_are_not_reduced(reduced_format, device):
    model, x, y = create_problem(device)
    with record_products(reduced_format, device) as formats:
        jacobian = pylla.jacobian(model, x)
        jacobian.jvp(jacobian.vjp(jacobian.dense()[..., :4]))
        pylla.ntk(model, x)
        for operator in ntk_operator(model, x), ggn_operator(model, "classification", (x, y)):
            operator @ np.ones((operator.shape[1], 2))
    assert formats
    assert set(formats) <= FULL_FORMATS


@pytest.mark.parametrize(
    ("options", "native_count"),
    [
        ({"subset": "subnetwork", "subnetwork_names": ["3"]}, 1),
        ({"subset": "last_layer"}, 3),
        ({"model_precision": "native"}, 3),
    ],
)
def test_the_native_layers_follow_the_users_settings(options, native_count, reduced_format, device):
    model, x, y = create_problem(device)
    with record_products(reduced_format, device) as formats:
        posterior = exact.fit("diag", model, "classification", (x, y), **options)
        posterior(x)
        formats.clear()
        mean = posterior.predictive_moments(x)[0]
        assert formats[:3] == [reduced_format] * native_count + [torch.float32] * (3 - native_count)
        if "model_precision" not in options:
            assert set(formats[3:]) <= FULL_FORMATS
        assert native_count < 3 or mean.equal(model(x).float())
    assert "dense" not in posterior.routes().values()


def test_autocast_within_the_model_applies_up_to_the_first_uncertain_parameter(device):
    def run_with_autocast(m, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return m.body(x)

    body, x, _ = create_problem(device)
    features = Net(run_with_autocast, body=body[:3].requires_grad_(False))(x)
    actual = pylla.jacobian(Net(run_with_autocast, body=body), x).dense()
    assert compute_relative_error(actual, compute_expected_jacobian(body[3:], features)) < 1e-5


@pytest.mark.parametrize("frozen_count", [0, 2])
def test_a_forward_may_enter_cudnn_flags(frozen_count, device):
    def run_with_flags(m, x):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            hidden = m.body[:4](x)
        return m.body[4:](hidden)

    body, x, _ = create_problem(device)
    body[:frozen_count].requires_grad_(False)
    with record_products("tf32", device):
        actual = pylla.jacobian(Net(run_with_flags, body=body), x).dense()
    assert compute_relative_error(actual, compute_expected_jacobian(body, x)) < 2e-3


@pytest.mark.parametrize("width", [3, 50_000])
def test_random_cotangents_are_reproducible_under_a_default_device(width, device):
    outputs = torch.zeros(2, width, device=device)
    expected = probes.random_cotangents(outputs, 1).clone()
    probes.random_cotangents(outputs, 1).zero_()
    with torch.device("meta"):
        assert probes.random_cotangents(outputs, 1).equal(expected)
        assert probes.random_cotangents(outputs, 2).device == outputs.device


def test_a_half_precision_model_under_a_default_device(device):
    model, x = CASES["mlp"].build(5, torch.bfloat16, device)
    with device:
        actual = pylla.jacobian(model, x).dense()
    assert compute_relative_error(actual, compute_expected_jacobian(model, x)) < 1e-5
