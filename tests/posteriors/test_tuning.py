import oracle
import pytest
import torch
import torch.nn.functional as F
from problems import LIKELIHOODS, problem, sine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from zoo import Net, mlp

from pylla import ELLA, GaussianLikelihood, Laplace, marglik_training, metrics

STRUCTURES = ["diag", "kron", "ekfac", "full", "lowrank", "gp", "ella"]
GRID = {"log_prior_prec_min": -2, "log_prior_prec_max": 3, "grid_size": 11}
PRIORS = torch.logspace(-2, 3, 11, dtype=torch.float64)


def fitted(likelihood, structure):
    """A posterior, and validation rows that its network is too sure about."""
    model, x, y, _ = problem(likelihood, 112)
    model[2].weight.data *= 5
    y = y if likelihood == "regression" else model(x + torch.randn_like(x)).argmax(1)
    ella = structure == "ella"
    la = ELLA(model, likelihood, 10, 8) if ella else Laplace(model, likelihood, "all", structure)
    la.fit((x[:12], y[:12]))
    return la, x[12:], y[12:]


def one_by_one(la, score):
    scores = []
    for la.prior_precision in PRIORS:
        scores.append(float(score()))
    return scores


def nll(la, x, y, **options):
    if la.likelihood.name == "classification":
        return metrics.nll(la(x, **options), y)
    return metrics.gaussian_nll(*la(x, diagonal_output=True), y, sigma_noise=la.sigma_noise)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_grid_scores_each_prior_in_one_pass(likelihood, structure):
    la, x, y = fitted(likelihood, structure)
    expected, rows = one_by_one(la, lambda: nll(la, x, y)), []
    la.model.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    loader = DataLoader(TensorDataset(x, y), 16)
    assert la.optimize_hyperparameters(loader, PRIORS) == pytest.approx(expected, 1e-8)
    la.prior_precision = 1.0
    la.optimize_prior_precision(method="gridsearch", val_loader=loader, **GRID)
    assert la.prior_precision.item() == pytest.approx(PRIORS[expected.index(min(expected))].item())
    assert sum(rows) < 2 * (2 * len(x))  # of two searches, each with its probes and last check


@pytest.mark.parametrize("link", ["bridge", "bridge_norm", "mc"])
def test_a_grid_under_another_link(link):
    la, x, y = fitted("classification", "kron")
    generator = torch.Generator()
    scores = one_by_one(
        la, lambda: nll(la, x, y, link_approx=link, generator=generator.manual_seed(0))
    )
    la.optimize_prior_precision(method="gridsearch", val_loader=(x, y), link_approx=link, **GRID)
    assert la.prior_precision.item() == pytest.approx(PRIORS[scores.index(min(scores))].item())


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("pred_type", ["glm", "nn"])
def test_a_grid_under_a_users_loss(likelihood, pred_type):
    def loss(*prediction_and_targets):
        return (prediction_and_targets[-2].square().mean() - 0.2).abs()

    la, x, y = fitted(likelihood, "diag")
    options, generator = (
        {"pred_type": pred_type, "link_approx": "mc", "n_samples": 9},
        torch.Generator(),
    )

    def score():
        prediction = la(x, generator=generator.manual_seed(0), **options)
        return loss(*(prediction if likelihood == "regression" else [prediction]), y)

    scores = one_by_one(la, score)
    la.optimize_prior_precision(
        method="gridsearch", val_loader=(x, y), loss=loss, **options, **GRID
    )
    assert la.prior_precision.item() == pytest.approx(PRIORS[scores.index(min(scores))].item())


def test_a_grid_over_the_noise_too():
    la, x, y = fitted("regression", "full")
    scores = la.optimize_hyperparameters((x, y), [(1.0, 0.01), (2.0, 3.0), (5.0, 50.0)])
    assert (la.prior_precision, la.sigma_noise) == (2, 3)
    assert scores[1] == min(scores) == pytest.approx(nll(la, x, y))


@pytest.mark.parametrize(
    ("structure", "prior_structure", "length"),
    [
        *((s, "scalar", 1) for s in STRUCTURES),
        ("kron", "layerwise", 4),
        ("full", "layerwise", 4),
        ("diag", "diag", 67),
    ],
)
def test_the_evidence_is_maximised(structure, prior_structure, length):
    la, *_ = fitted("regression", structure)
    before = la.log_marginal_likelihood()
    with torch.no_grad():
        la.optimize_prior_precision(prior_structure=prior_structure, n_steps=200)
    log_prior = la.prior_precision.log().requires_grad_()
    after = la.log_marginal_likelihood(log_prior.exp())
    assert (len(log_prior), after > before) == (length, True)
    assert torch.autograd.grad(after, log_prior)[0].abs().max() < 2e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gridsearch"}, "needs val_loader"),
        ({"val_loader": []}, "only it takes"),
        ({"prior_structure": "diag"}, "prior_structure"),
        ({"method": "gridsearch", "val_loader": []}, "no rows"),
        ({"init_prior_prec": torch.ones(3)}, "3 entries"),
    ],
)
def test_a_failed_tuning_names_its_cause_and_changes_nothing(options, message):
    la, *_ = fitted("regression", "kron")
    with pytest.raises(ValueError, match=message):
        la.optimize_prior_precision(**options)
    assert la.prior_precision == 1


def test_a_bad_noise_leaves_the_prior_too():
    la, *_ = fitted("classification", "diag")
    with pytest.raises(ValueError, match="sigma_noise"):
        la.log_marginal_likelihood(50.0, 0.3)
    assert la.prior_precision == 1


@pytest.mark.parametrize("options", [{}, {"pred_type": "nn", "link_approx": "mc", "n_samples": 3}])
def test_a_grid_settles_on_a_prior_that_can_be_resolved(options):
    model, x, _, _ = sine()
    la = Laplace(model, "regression", "all", "full", sigma_noise=1e-5)
    la.fit((x, model(x)))
    la.optimize_prior_precision(
        method="gridsearch",
        val_loader=(x, model(x)),
        loss=lambda _, variance, y: -variance.mean(),
        grid_size=9,
        **options,
    )
    assert la.prior_precision > 1e-4
    assert (la(x)[1] > 0).all()


def linear_data(noise):
    torch.manual_seed(0)
    x = torch.randn(300, 4).double()
    return x, x @ torch.randn(4, len(noise)).double() + torch.tensor(noise) * torch.randn(
        300, len(noise)
    )


def test_marglik_training_reaches_the_fixed_point_of_bayesian_linear_regression():
    x, y = linear_data([0.3])
    model = nn.Linear(4, 1, bias=False).double()
    options = {"optimizer_cls": torch.optim.SGD, "optimizer_kwargs": {"lr": 0.3}, "n_epochs": 40}
    la, same, margliks, losses = marglik_training(model, (x, y), "regression", "full", **options)
    assert (same is model, len(margliks), len(losses), model.training) == (True, 400, 40, True)
    prior, noise, w = la.prior_precision[0], la.sigma_noise, model.weight.detach().T
    precision = x.T @ x / noise**2 + prior * torch.eye(4)
    torch.testing.assert_close(
        w, torch.linalg.solve(precision, x.T @ y) / noise**2, rtol=1e-3, atol=0
    )
    determined = 4 - prior * precision.inverse().trace()
    oracle.assert_close(prior, determined / w.square().sum(), 0.01)
    oracle.assert_close(noise**2, (y - x @ w).square().sum() / (300 - determined), 0.01)


def test_marglik_training_learns_a_noise_for_each_output():
    x, y = linear_data([0.8, 1.5])
    given = GaussianLikelihood(sigma_noise=torch.ones(2))
    options = {"optimizer_cls": torch.optim.SGD, "optimizer_kwargs": {"lr": 0.3}, "n_epochs": 20}
    la, *_ = marglik_training(nn.Linear(4, 2).double(), (x, y), given, **options)
    assert la.likelihood.sigma_noise.tolist() == pytest.approx([0.8, 1.5], rel=0.1)
    assert given.sigma_noise.tolist() == [1, 1]


@pytest.mark.parametrize("structure", ["kron", "gp", "ella"])
def test_a_heteroscedastic_grid(structure):
    torch.manual_seed(0)
    model = Net(
        lambda m, x: (m.mean(x), F.softplus(m.spread(x))), mean=mlp(2, 4, 1), spread=mlp(2, 1)
    )
    x, y = torch.randn(20, 2), 2 * torch.randn(20)
    ella = structure == "ella"
    la = (
        ELLA(model, nn.GaussianNLLLoss(), 8, 3)
        if ella
        else Laplace(model, nn.GaussianNLLLoss(), "all", structure)
    )
    la.fit((x[:10], y[:10]))

    def score():
        mean, own, variance = la(x[10:], diagonal_output=True)
        return metrics.gaussian_nll(mean, own + variance, y[10:], sigma_noise=0)

    assert la.optimize_hyperparameters((x[10:], y[10:]), PRIORS) == pytest.approx(
        one_by_one(la, score), 1e-4
    )
