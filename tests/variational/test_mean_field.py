import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from problems import digits, problem, sine
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.utils.data import DataLoader, TensorDataset

from pylla import metrics
from pylla.variational import MeanField
from pylla.variational.mean_field import gaussian_kl


@given(st.integers(0, 999), st.integers(1, 9))
def test_the_kl_is_that_of_two_normals(seed, size):
    torch.manual_seed(seed)
    mean, log_ratio, centre, log_width = 2 * torch.randn(4, size, dtype=torch.float64)
    found = gaussian_kl(mean, log_ratio, centre, log_width.exp() ** -2)
    posterior = Normal(mean.requires_grad_(), (log_ratio.requires_grad_() + log_width).exp())
    kl = kl_divergence(posterior, Normal(centre, log_width.exp())).sum()
    torch.testing.assert_close(found, (kl, *torch.autograd.grad(kl, (mean, log_ratio))))


def correlated(rows=60, device="cpu"):
    """An untrained linear model, its data, and the design matrix."""
    torch.manual_seed(0)
    x = (torch.randn(rows, 3) + torch.randn(rows, 1)).double().to(device)
    y = x @ x.new_tensor([[1.0], [-0.5], [0.2]]) + 0.3 + 0.5 * torch.randn(rows, 1).to(x)
    return nn.Linear(3, 1).to(x), x, y, F.pad(x, (0, 1), value=1)


@pytest.mark.parametrize(
    ("estimator", "prior", "centre", "temperature", "batch_size"),
    [
        ("auto", [2.0], 0.0, 1.0, 60),
        ("auto", [2.0], 0.0, 1.0, 59),  # which leaves one row over
        ("pathwise", [90.0, 30.0], 0.5, 2.0, 30),
    ],
)
def test_linear_regression_reaches_the_known_optimum(
    estimator, prior, centre, temperature, batch_size, device
):
    # The exact posterior's mean, and the reciprocals of its precision's diagonal.
    model, x, y, X = correlated(device=device)
    options = {"estimator": estimator, "temperature": temperature}
    posterior = MeanField(model, "regression", 0.5, torch.tensor(prior), centre, **options)
    posterior.fit((x, y), iterations=1000, lr=0.03, batch_size=batch_size)
    delta, gain = x.new_tensor([prior[0]] * 3 + [prior[-1]]), 4 / temperature
    precision = gain * X.T @ X + delta.diag()
    mean = torch.linalg.solve(precision, gain * X.T @ y[:, 0] + delta * centre)
    scale = precision.diagonal().rsqrt()
    assert ((posterior.mean - mean).abs() < 0.25 * scale).all()
    torch.testing.assert_close(posterior.posterior_scale, scale, rtol=0.12, atol=0)
    assert (precision.inverse().diagonal().sqrt() > 1.1 * scale).any()
    # The objective is the negative ELBO for each example.
    errors = (y[:, 0] - X @ mean).square().sum() + (X.square() @ scale.square()).sum()
    fit = (2 * errors + 30 * torch.tensor(torch.pi / 2).log()) / temperature
    kl = kl_divergence(Normal(mean, scale), Normal(centre, delta.rsqrt())).sum()
    found = torch.tensor(posterior.fit_history_["objective"][-200:]).mean()
    assert found.item() == pytest.approx((fit + kl).item() / 60, abs=0.01)


def test_the_noise_and_the_scales_are_learned_from_a_poor_start():
    model, x, y, X = correlated(200)
    posterior = MeanField(model, "regression", prior_precision=1.0)
    posterior.fit(DataLoader(TensorDataset(x, y), 200), iterations=800, lr=0.03)
    errors = (y[:, 0] - X @ posterior.mean).square() + X.square() @ posterior.posterior_variance
    assert posterior.sigma_noise.item() == pytest.approx(errors.mean().sqrt().item(), rel=0.02)
    assert posterior.sigma_noise.item() == pytest.approx(0.5, rel=0.1)
    expected = (X.square().sum(0) / posterior.sigma_noise**2 + 1).rsqrt()
    torch.testing.assert_close(posterior.posterior_scale, expected, rtol=0.2, atol=0)


def test_a_small_budget_and_ignored_rows_leave_the_objective_as_it_is():
    model, x, y, _ = problem("classification", 24)

    def first_objective(x, y, **options):  # times N, and with next to no noise
        posterior = MeanField(model, "classification", None, 1e12, centre, **options)
        posterior.fit((x, y), iterations=1)
        return posterior.fit_history_["objective"][0] * len(y)

    centre = nn.utils.parameters_to_vector(model.parameters())
    expected = pytest.approx(F.cross_entropy(model(x), y, reduction="sum").item(), rel=1e-5)
    assert first_objective(x, y, memory_budget=2000) == expected
    assert first_objective(x.repeat(2, 1), torch.cat([y, y * 0 - 100])) == expected


@pytest.mark.parametrize("validate", [False, True])
def test_the_default_improves_an_overconfident_classifier(validate):
    model, training, validation, (x, y) = digits()
    posterior = MeanField(model, "classification")
    posterior.fit(training, validation if validate else None)
    plain, found = model(x).detach().softmax(1), posterior(x)
    assert metrics.nll(found, y) < metrics.nll(plain, y)
    assert (found.argmax(1) == y).sum() >= (plain.argmax(1) == y).sum() - 6
    assert len(posterior.fit_history_["val_nll"]) == 5 * validate


def test_the_default_keeps_a_good_regression_fit():
    model, x, y, _ = sine()
    posterior = MeanField(model, "regression")
    posterior.fit((x, y))
    x_test = torch.linspace(-2, 2, 2000)[:, None]
    y_test = (2 * x_test).sin() + 0.1 * torch.randn(2000, 1, generator=torch.manual_seed(0))
    mean, variance = posterior(x_test, diagonal_output=True)
    plain = Normal(model(x_test), F.mse_loss(model(x), y).sqrt())
    found = Normal(mean, (variance + posterior.sigma_noise**2).sqrt())
    assert found.log_prob(y_test).mean() > plain.log_prob(y_test).mean() - 0.005
    assert variance.mean() > 0.02 * posterior.sigma_noise**2


def test_validation_keeps_the_start_if_training_harms():
    model, x, y, _ = sine()
    posterior = MeanField(model, "regression", 0.1, 1e4)  # which pulls the weights to zero
    posterior.fit((x, y), (x, y), iterations=100)
    assert posterior.mean.equal(nn.utils.parameters_to_vector(model.parameters()))


@pytest.mark.parametrize(
    ("trained", "prior", "noise"),
    [(True, 400.0, 1.0), (False, 1e-3, 1.0), (True, 1e-3, 0.01)],
    ids=["a tight prior", "far from the start", "a sharp posterior"],
)
def test_the_optimum_is_reached_at_any_distance(trained, prior, noise):
    torch.manual_seed(0)
    x, weights = torch.randn(100, 3), torch.tensor([[20.0, -3, 0.01]])
    y, model = x @ weights.T + noise * torch.randn(100, 1), nn.Linear(3, 1, bias=False)
    if trained:
        model.weight.data = weights
    posterior = MeanField(model, "regression", noise, prior)
    posterior.fit((x, y), iterations=500)
    X = x.double() / noise
    precision = X.T @ X + prior * torch.eye(3)
    mean = torch.linalg.solve(precision, X.T @ y[:, 0].double() / noise)
    assert ((posterior.mean - mean).abs() < 0.3 * precision.diagonal().rsqrt()).all()
