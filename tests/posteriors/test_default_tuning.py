"""`optimize_hyperparameters` with no grid."""

from math import inf

import pytest
import torch
from problems import digits, fitted, problem, sine, train
from scipy.optimize import minimize
from zoo import mlp

from pylla import ELLA, FunctionalLaplace, GaussianLikelihood, Laplace, metrics
from pylla.tuning.train_set_tuning import error_growth


def best(score):
    """The least score(δ, σ), by a search that knows nothing of the closed forms."""
    options = {"xatol": 0.1, "fatol": 1e-4, "initial_simplex": [[0, -1], [2, -1], [0, 0]]}
    return minimize(
        lambda v: score(*torch.tensor(v).exp()), [0, -1], method="Nelder-Mead", options=options
    ).fun


@pytest.mark.parametrize("structure", ["diag", "kron", "full", "gp"])
@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_the_evidence_chooses_the_prior_and_the_noise(structure, temperature, device):
    model, x, y, _ = problem("regression", 40, device=device)
    la = fitted(model, "regression", x, y, structure, temperature=temperature, prior_mean=0.1)
    scores = la.optimize_hyperparameters()
    found = -la.log_marginal_likelihood().item() / len(x)
    assert found == pytest.approx(min(scores))
    assert found == pytest.approx(
        best(lambda *v: -la.log_marginal_likelihood(*v).item() / 40), abs=0.01
    )


@pytest.mark.parametrize("structure", ["diag", "kron", "full", "gp"])
def test_validation_chooses_the_prior_and_the_noise(structure, device):
    model, x, y, _ = problem("regression", 80, device=device)
    la, x, y = fitted(model, "regression", x[:20], y[:20], structure), x[20:], y[20:]
    y = y + x[:, :1].square() * torch.randn_like(y)  # so that the errors grow with the variance

    def nll(prior, noise):
        la.prior_precision, la.sigma_noise = prior, noise
        return metrics.gaussian_nll(*la(x, diagonal_output=True), y, sigma_noise=noise)

    scores = la.optimize_hyperparameters((x, y))
    assert nll(la.prior_precision, la.sigma_noise) == pytest.approx(min(scores))
    assert min(scores) == pytest.approx(best(nll), abs=0.01)


@pytest.mark.parametrize("kind", ["last_layer", "all", "ella"])
def test_validation_never_leaves_a_regression_worse_than_its_network(kind):
    model, x, y, _ = sine()
    la = ELLA(model, "regression", 50, 10) if kind == "ella" else Laplace(model, "regression", kind)
    la.fit((x[:90], y[:90]))
    f = model(x[90:]).detach()
    error = (f - y[90:]).square().mean().sqrt()
    plain = metrics.gaussian_nll(f, 0 * f, y[90:], sigma_noise=error)
    assert min(la.optimize_hyperparameters((x[90:], y[90:]))) < plain + 1e-6


def test_training_rows_keep_the_evidence_from_blurring_a_classifier():
    model, train, _, (x, y) = digits()
    la = Laplace(model, "classification", "all")
    la.fit(train)
    la.optimize_hyperparameters()
    plain = metrics.nll(model(x).softmax(1), y)
    assert metrics.nll(la(x), y) > 2 * plain
    la.optimize_hyperparameters(train_loader=train)
    assert metrics.nll(la(x), y) < plain + 0.005
    cost = metrics.nll(la(train[0]), train[1]) - metrics.nll(model(train[0]).softmax(1), train[1])
    assert 0.001 < cost <= 0.005


@pytest.mark.parametrize("structure", ["diag", "kron"])
def test_training_rows_keep_the_evidence_from_blurring_a_regression(structure):
    torch.manual_seed(0)
    x = torch.randn(1100, 3)
    y = x.sin().sum(1, True) + 0.03 * torch.randn(1100, 1)
    training, (x, y) = (x[:100], y[:100]), (x[100:], y[100:])
    model = train(mlp(3, 30, 30, 1), *training, 300, 1e-2)

    def nll(la, **data):
        la.optimize_hyperparameters(**data)
        return metrics.gaussian_nll(*la(x, diagonal_output=True), y, sigma_noise=la.sigma_noise)

    la, exact = (fitted(model, "regression", *training, kind) for kind in (structure, "gp"))
    blurred, narrowed = nll(la), nll(la, train_loader=training)
    assert narrowed < blurred - 0.2
    assert nll(exact, train_loader=training) == pytest.approx(nll(exact), abs=0.01)


@pytest.fixture(scope="module")
def heavy_tailed():
    """A regression with a few far rows, where a posterior that has not seen them is very wide."""
    torch.manual_seed(0)
    x = torch.randn(1300, 3) * torch.randn(1300, 1).mul(0.5).exp()
    y = x.tanh().sum(1, True) + 0.05 * torch.randn(1300, 1)
    return train(mlp(3, 20, 20, 1), x[:300], y[:300], 300, 1e-2), x, y


def test_a_few_wide_rows_do_not_make_the_others_overconfident(heavy_tailed):
    model, x, y = heavy_tailed
    training, la = (x[:300], y[:300]), FunctionalLaplace(model, "regression", 30)
    la.fit(training)
    la.optimize_hyperparameters(train_loader=training)
    _, variance = la(x[:300], diagonal_output=True)
    assert (2 * la.loss / 30 / (variance + la.sigma_noise**2)).mean() == pytest.approx(1, rel=1e-3)
    found = la(x[300:], diagonal_output=True)
    assert metrics.coverage(*found, y[300:], sigma_noise=la.sigma_noise) > 0.85


def test_part_of_the_training_rows_narrows_about_as_all_do(heavy_tailed):
    model, x, y = heavy_tailed
    la, noises = fitted(model, "regression", x[:300], y[:300], "diag"), []
    for rows in 300, 60:
        la.optimize_hyperparameters(train_loader=(x[:rows], y[:rows]))
        noises.append(la.sigma_noise.item())
    assert noises[1] == pytest.approx(noises[0], rel=0.2)


@pytest.mark.parametrize(("features", "seen"), [(10, 200), (60, 200), (60, 100)])
def test_the_foreseen_error_is_that_of_least_squares_or_more(features, seen):
    torch.manual_seed(0)
    x, weights = torch.randn(200, features).double(), torch.randn(features).double()
    # With Gaussian inputs and little noise, the two errors' expectations are known.
    expected = (1 + features / (200 - features - 1)) / (1 - features / 200)
    found = error_growth(x[:seen] @ x[:seen].T / 0.01, 200, weights.square().sum().item())
    assert (
        found == pytest.approx(expected, rel=0.01)
        if seen == 200
        else expected < found < 2 * expected
    )


def test_no_error_is_foreseen_where_every_row_decides_a_weight():
    assert error_growth(1e6 * torch.eye(50).double(), 10_000, 1.0) > 1e3
    assert error_growth(torch.ones(1, 1).double(), 10, 1.0) == inf
    assert 1 <= error_growth(torch.zeros(9, 9).double(), 100, 1.0) < 1.1


@pytest.mark.parametrize("subset", ["all", "last_layer", "subnetwork"])
def test_a_regression_with_positions_is_narrowed_as_its_rows_would_be(subset, device):
    model, x, y, _ = problem("regression", 240, device=device)
    options = {"subnetwork_indices": torch.arange(0, 60, 2)} if subset == "subnetwork" else {}
    found = []
    for data, axis in ((x, y), None), ((x.view(120, 2, 4), y.view(120, 2, 3)), -1):
        la = fitted(model, "regression", *data, "diag", subset, class_axis=axis, **options)
        la.optimize_hyperparameters(train_loader=data)
        found.append(la.sigma_noise.item())
    assert found[0] == pytest.approx(found[1], rel=0.03)
    assert found[0] == pytest.approx(0.3, rel=0.1)


def test_a_known_noise_stays():
    model, x, y, _ = problem("regression", 40)
    la = fitted(model, GaussianLikelihood(sigma_noise=torch.full((3,), 0.3)), x, y)
    for validation in None, (x, y):
        la.optimize_hyperparameters(validation)
        assert la.sigma_noise == 1


def test_bad_input_changes_nothing():
    model, x, y, _ = problem("regression")
    la = fitted(model, "regression", x, y)
    for error, message, arguments in [
        (ValueError, "train_loader", {"val_loader": (x, y), "train_loader": (x, y)}),
        (ValueError, "empty", {"grid": []}),
        (ValueError, "exactly", {"val_loader": (x, la(x)[0])}),
        (TypeError, "iterator", {"val_loader": iter([(x, y)])}),
    ]:
        with pytest.raises(error, match=message):
            la.optimize_hyperparameters(**arguments)
    assert (la.prior_precision, la.sigma_noise) == (1, 1)
