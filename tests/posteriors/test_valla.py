import math

import oracle
import pytest
import torch
import torch.nn.functional as F
from problems import LIKELIHOODS, digits, problem, sine, train
from sklearn.datasets import load_diabetes
from torch.utils.data import DataLoader, TensorDataset
from zoo import CASES, Net, mlp

from pylla import FunctionalLaplace, VaLLA, metrics
from pylla.posteriors.valla.start import HELD_OUT_SLACK
from pylla.tuning.train_set_tuning import TRAINING_SLACK

both = pytest.mark.parametrize("likelihood", LIKELIHOODS)


def dense_posterior(model, z, classes, root, prior, x):
    """The joint covariance at x and the KL, from Σ = (δI + J_zᵀ A J_z)⁻¹ in weight space."""
    J = oracle.jacobian(model, z)[1][torch.arange(len(z)), classes]
    P = J.shape[1]
    precision = prior * torch.eye(P).to(J) + J.T @ root @ root.T @ J
    kl = 0.5 * (prior * precision.inverse().trace() - P + (precision / prior).logdet())
    return oracle.joint_covariance(model, x, precision), kl


def assert_predicts_from_its_state(va, model, x):
    state = va.inducing_locations, va.inducing_classes, va.variational_root, va.prior_precision
    joint, _ = dense_posterior(model, *state, x)
    oracle.assert_close(va.predictive_moments(x)[1], oracle.marginals(joint))
    oracle.assert_close(va.predictive_moments(x, joint=True)[1], joint.flatten(2).flatten(0, 1))


@both
@pytest.mark.parametrize("rows", [8, 40], ids=["regular K_z", "singular K_z"])
def test_inducing_points_everywhere_give_exact_lla(likelihood, rows, device):
    model, x, y, x_test = problem(likelihood, rows, device=device)
    noise = 0.3 if likelihood == "regression" else 1.0
    z, classes = x.repeat_interleave(3, 0), torch.arange(3).repeat(rows)
    va = VaLLA(model, likelihood, z, None, classes, noise, prior_precision=0.7, temperature=1.5)
    va.fit((x, y), iterations=0)
    joint = oracle.lla_covariance(model, likelihood, x, x_test, 0.7, noise, 1.5)
    oracle.assert_close(va.predictive_moments(x_test, joint=True)[1], joint.reshape(15, 15), 1e-7)


@pytest.mark.parametrize("noise", [0.1, 0.01, 0.001])
def test_float32_variances_are_within_one_percent_at_small_noise(noise):
    model, x, y, x_test = sine()
    va = VaLLA(model, "regression", x, sigma_noise=noise, prior_precision=1)
    va.fit((x, y), iterations=0)
    joint = oracle.lla_covariance(model, "regression", x, x_test, noise=noise)
    torch.testing.assert_close(va(x_test)[1].double(), oracle.marginals(joint), rtol=1e-2, atol=0)


@both
def test_the_closed_form(likelihood):
    model, x, y, _ = problem(likelihood, 30)
    va = VaLLA(model, likelihood, "random", 6, prior_precision=2)
    va.fit((x, y), iterations=0)
    J = oracle.jacobian(model, va.inducing_locations)[1][torch.arange(6), va.inducing_classes]
    project = torch.linalg.solve(J @ J.T, J)
    expected = project @ oracle.ggn(model, likelihood, x, va.sigma_noise) @ project.T
    oracle.assert_close(va.variational_root @ va.variational_root.T, expected)


def data_term(likelihood, f, variance, y, noise, alpha):
    if likelihood == "classification":
        return -F.cross_entropy(f / (1 + math.pi / 8 * variance).sqrt(), y, reduction="sum")
    if alpha == 0:
        return oracle.log_likelihood(likelihood, f, y, noise) - variance.sum() / (2 * noise**2)
    # N(y | f, σ²)^α is N(y | f, σ²/α) but for its normaliser.
    normaliser = (1 - alpha) / 2 * (2 * math.pi * noise**2).log() - math.log(alpha) / 2
    smoothed = oracle.log_likelihood(likelihood, f, y, (variance + noise**2 / alpha).sqrt())
    return (smoothed + f.numel() * normaliser) / alpha


@pytest.mark.parametrize(
    ("likelihood", "alpha"),
    [("regression", 0), ("regression", 0.5), ("regression", 1), ("classification", 1)],
)
@pytest.mark.parametrize("budget", [8000, 1 << 24], ids=["chunked", "whole"])
def test_the_published_recipe_follows_a_dense_implementation(likelihood, alpha, budget):
    model, x, y, x_test = problem(likelihood)
    classes, batches = torch.arange(5) % 3, [(x[:8], y[:8]), (x[8:], y[8:])]
    va = VaLLA(
        model, likelihood, x_test, 5, classes, temperature=2, alpha=alpha, memory_budget=budget
    )
    va.fit(batches, iterations=4, lr=0.05, start="identity")

    zero = torch.zeros(()).double()
    leaves = [t.clone().requires_grad_() for t in (x_test, torch.eye(5).double(), zero, zero)]
    (z, root, log_prior, log_variance), adam, losses = leaves, torch.optim.Adam(leaves, 0.05), []
    for inputs, targets in 2 * batches:
        rows = [
            torch.autograd.grad(value, list(model.parameters()), create_graph=True)
            for value in model(z)[torch.arange(5), classes]
        ]
        features = root.tril().T @ torch.stack([torch.cat([g.flatten() for g in r]) for r in rows])
        scaled = torch.eye(67) + features.T @ features / log_prior.exp()
        kl = 0.5 * (scaled.inverse().trace() - 67 + scaled.logdet())
        f, J = oracle.jacobian(model, inputs)
        variance = (J @ scaled.inverse() * J).sum(-1) / log_prior.exp()
        fit = data_term(likelihood, f, variance, targets, (log_variance / 2).exp(), alpha)
        loss = kl - 12 / len(inputs) / 2 * fit
        adam.zero_grad()
        loss.backward(inputs=leaves)
        adam.step()
        losses.append(loss.item())

    assert va.fit_history_["objective"] == pytest.approx(losses, rel=1e-8)
    oracle.assert_close(va.inducing_locations, z, 1e-7)
    oracle.assert_close(va.variational_root, root.tril(), 1e-7)
    oracle.assert_close(va.prior_precision[0], log_prior.exp(), 1e-7)
    oracle.assert_close(va.sigma_noise, (log_variance / 2).exp(), 1e-7)


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_the_monte_carlo_objective(alpha):
    model, x, y, z = problem("classification")
    va = VaLLA(model, "classification", z, None, y[:5], alpha=alpha, mc_softmax_samples=20_000)
    va.fit((x, y), iterations=1, start="identity")
    joint, kl = dense_posterior(model, z, y[:5], torch.eye(5).double(), 1.0, x)
    latent = torch.distributions.MultivariateNormal(model(x).detach(), oracle.marginals(joint))
    p = latent.sample((50_000,)).softmax(2)[:, torch.arange(12), y]
    fit = (p**alpha).mean(0).log() / alpha if alpha else p.log().mean(0)
    assert va.fit_history_["objective"][0] == pytest.approx(float(kl - fit.sum()), abs=0.15)
    assert not va.inducing_locations.equal(z)


@pytest.mark.parametrize("name", ["mlp", "conv2d", "transformer", "embedding tied to head"])
def test_predictions_follow_from_the_fitted_state(name, device):
    model, x = CASES[name].build(16, device=device)
    va = VaLLA(model, "classification", "random", 5)
    va.fit((x[:12], torch.arange(12) % 3), iterations=3)
    moved = not any(va.inducing_locations[0].equal(row) for row in x)
    assert moved == x.is_floating_point()
    assert_predicts_from_its_state(va, model, x[12:])
    va.prior_precision = 0.3
    assert_predicts_from_its_state(va, model, x[12:])


def test_mappings_of_uneven_length():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.body(x["x"]).mean(1), body=mlp(3, 4, 2)).double()
    batches = [{"x": torch.randn(5, T, 3), "labels": torch.arange(5) % 2} for T in (1, 2, 6, 2)]
    va = VaLLA(model, "classification", "random", 4)
    va.fit(batches, iterations=5, val_loader=batches)
    J = torch.cat([oracle.jacobian(model, z)[1] for z in va.inducing_locations])
    J = J[torch.arange(4), va.inducing_classes]
    root = va.variational_root
    precision = va.prior_precision * torch.eye(J.shape[1]) + J.T @ root @ root.T @ J
    expected = oracle.marginals(oracle.joint_covariance(model, batches[2], precision))
    oracle.assert_close(va.predictive_moments(batches[2])[1], expected)


def test_kmeans_finds_each_class_its_clusters():
    generator = torch.Generator().manual_seed(0)
    centres = 1e4 + torch.tensor([[0.0, 0], [0, 1], [9, 9], [0, 1]])
    x = centres.repeat(50, 1) + 0.1 * torch.randn(200, 2, generator=generator)
    va = VaLLA(mlp(2, 3), "classification", "kmeans", 4)
    va.fit((x, torch.tensor([0, 1, 1, 2]).repeat(50)), iterations=0)
    z, classes = va.inducing_locations, va.inducing_classes
    assert classes.tolist() == [0, 1, 1, 2]
    assert torch.cdist(centres.double(), z.double()).amin(1).max() < 0.05


def test_a_step_reads_one_batch_whatever_the_size_of_the_data():
    class Counting(TensorDataset):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    model, x, y, _ = problem("regression", 5000)
    dataset, va = Counting(x, y), VaLLA(model, "regression", "kmeans", 4)
    va.fit(DataLoader(dataset, 10, shuffle=True), iterations=7)
    assert (dataset.reads, va.n_data) == (20 * 4 + 7 * 10, 5000)
    assert len(va.fit_history_["objective"]) == 7


def test_it_stops_by_itself_and_keeps_its_best_validation_state(capsys):
    model, training, validation, (x, y) = digits()
    va = VaLLA(model, "classification", "kmeans", 30)
    va.fit(training, val_loader=validation, val_steps=10, progress_bar=True)
    scores, steps = va.fit_history_["val_nll"], len(va.fit_history_["objective"])
    assert len(scores) == 1 + steps // 10 < 100
    assert min(scores) < min(scores[0], scores[-1])
    assert F.nll_loss(va(validation[0]).log(), validation[1]) == pytest.approx(min(scores), 1e-4)
    assert min(scores) < F.cross_entropy(model(validation[0]), validation[1]) + HELD_OUT_SLACK
    assert F.nll_loss(va(x).log(), y) < F.cross_entropy(model(x), y)
    assert "validation NLL" in capsys.readouterr().err


@pytest.mark.parametrize("seed", [0, 1])
def test_without_validation_data_it_does_not_lose_on_digits(seed):
    model, training, _, (x, y) = digits(seed)
    va = VaLLA(model, "classification", "kmeans", 50)
    va.fit(training)
    assert F.nll_loss(va(x).log(), y) < F.cross_entropy(model(x), y)
    assert len(va.fit_history_["objective"]) < 1000


def test_a_network_that_needs_no_softening_is_barely_harmed():
    model, training, _, (x, y) = digits(steps=15)
    va = VaLLA(model, "classification", "kmeans", 50)
    va.fit(training)
    assert F.nll_loss(va(x).log(), y) < F.cross_entropy(model(x), y) + TRAINING_SLACK


def test_default_regression_finds_the_noise_and_stays_near_exact_lla():
    model, x, y, x_test = sine()
    va = VaLLA(model, "regression", "kmeans", 15)
    va.fit((x, y))
    assert va.sigma_noise == pytest.approx(0.1, rel=0.2)
    la = FunctionalLaplace(model, "regression", sigma_noise=va.sigma_noise)
    la.fit((x, y))
    la.prior_precision = max(torch.logspace(-3, 3, 61), key=la.log_marginal_likelihood)
    ratio = (va(x_test)[1] / la(x_test)[1]).sqrt()
    assert 0.8 < ratio.min() < ratio.max() < 3


def test_few_validation_rows_cannot_vouch_for_a_small_noise():
    torch.manual_seed(0)
    x = 2 * torch.rand(500, 1) - 1
    y = x + x.square() * torch.randn(500, 1)  # next to no noise in the middle
    model, training = train(mlp(1, 20, 1), x[:300], y[:300], 100, 1e-2), (x[:300], y[:300])
    error = F.mse_loss(model(x[:300]), y[:300]).sqrt().item()

    def noise(rows, **options):
        va = VaLLA(model, "regression", "kmeans", 15, **options)
        va.fit(training, val_loader=(x[-rows:], y[-rows:]), iterations=200, lr=0.03)
        return va.sigma_noise.item() / error

    assert noise(50) == pytest.approx(1)
    assert noise(200) == pytest.approx(0.5)
    assert noise(200, sigma_noise=error) < 0.4  # one that is given is only a start


@pytest.mark.parametrize("validate", [False, True])
def test_default_regression_is_not_fooled_by_an_overfitted_network(validate):
    torch.manual_seed(0)
    x, y = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True))
    x, y = x / x.std(0), ((y - y.mean()) / y.std())[:, None]
    model = train(mlp(10, 50, 1), x[:300], y[:300], 1000, 1e-2)
    va = VaLLA(model, "regression", "kmeans", 50)
    va.fit((x[:300], y[:300]), val_loader=(x[300:370], y[300:370]) if validate else None)
    assert F.mse_loss(model(x[370:]), y[370:]) > 100 * F.mse_loss(model(x[:300]), y[:300])
    assert metrics.coverage(*va(x[370:]), y[370:], sigma_noise=va.sigma_noise) > 0.85
    assert metrics.gaussian_nll(*va(x[370:]), y[370:], sigma_noise=va.sigma_noise) < 2.2


def test_an_offset_in_the_targets_does_not_become_noise():
    model, x, y, _ = problem("regression", 100)
    model[2].bias.data += 1e5
    va = VaLLA(model, "regression", "kmeans", 5)
    va.fit((x, y + 1e5), iterations=0)
    assert va.sigma_noise == pytest.approx(0.3, rel=0.15)


def test_monte_carlo_training_takes_certain_logits():
    model, x, y, _ = problem("classification")
    masked = Net(lambda m, x: F.pad(m.body(x), (0, 2), value=-1e4), body=model)
    va = VaLLA(masked, "classification", "kmeans", 4, alpha=0.5, mc_softmax_samples=8)
    va.fit((x, y), iterations=3)
    assert va(x)[:, :3].sum(1).allclose(torch.ones(12).double())


def test_a_chosen_prior_can_be_held_fixed():
    model, x, y, _ = problem("classification", 40)
    va, found = VaLLA(model, "classification", "kmeans", 4), []
    for iterations in (0, 20):
        va.fit((x, y), val_loader=(-x, y), iterations=iterations, val_steps=2, learn_prior=False)
        found.append(va.prior_precision)
    assert found[0] == found[1]


def test_a_second_fit_starts_afresh_or_goes_on():
    model, x, y, x_test = problem("regression", 30)
    va = VaLLA(model, "regression", "kmeans", 5, prior_precision=2, sigma_noise=0.5)
    va.fit((x, y), iterations=10)
    first, losses = va(x_test), va.fit_history_["objective"]
    va.fit((x, y), iterations=10)
    torch.testing.assert_close(va(x_test), first, rtol=0, atol=0)
    va.fit((x, y), iterations=10, override=False)
    assert va.fit_history_["objective"][:10] == losses
    assert va.fit_history_["objective"][10] < losses[-1] < losses[0]


def test_parts_can_be_held_fixed():
    model, x, y, z = problem("regression")
    va = VaLLA(model, "regression", z, prior_precision=2, sigma_noise=0.5)
    va.fit((x, y), iterations=3, learn_inducing=False, learn_prior=False, learn_noise=False)
    assert (va.prior_precision, va.sigma_noise) == (2, 0.5)
    assert va.inducing_locations.equal(z)


@pytest.mark.parametrize(
    ("options", "fit_options", "message"),
    [
        ({"alpha": 1.5}, {}, r"in \[0, 1\]"),
        ({"alpha": 0.5}, {}, "mc_softmax_samples"),
        ({"inducing_locations": "grid"}, {}, "inducing_locations"),
        ({"num_inducing": None}, {}, "num_inducing"),
        ({"num_inducing": 13}, {}, "only 12 rows"),
        ({"inducing_locations": torch.zeros(2, 4)}, {}, "2 inputs were given"),
        ({"inducing_classes": [0, 1]}, {}, "3 integers"),
        ({"inducing_classes": [0, 1, 3]}, {}, r"lie in \[0, 3\)"),
        ({}, {"iterations": -1}, "iterations"),
        ({}, {"lr": 0}, "lr"),
        ({}, {"start": "warm"}, "start"),
        ({}, {"val_loader": []}, "no rows"),
    ],
)
def test_bad_arguments_are_named(options, fit_options, message):
    model, x, y, _ = problem("classification")
    options = {"num_inducing": 3, **options}
    with pytest.raises(ValueError, match=message):
        VaLLA(model, "classification", **options).fit((x, y), **fit_options)
