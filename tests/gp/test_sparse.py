import pytest
import torch
from gp_problems import classification, differences, plain, regression, scaled
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from pylla.gp import GPClassifier, GPRegressor, SparseGP, whitened

X_TEST = regression(12, seed=1)[0]


def test_an_inducing_input_on_every_row_gives_the_exact_gp(device):
    x, y, x_test = (part.to(device) for part in (*regression(25, outputs=2), X_TEST))
    exact = GPRegressor(plain, mean=1.0, sigma_noise=0.3, learn_noise=False).fit(x, y)
    sparse = SparseGP(plain, inducing=25, mean=1.0, sigma_noise=0.3).fit(x, y, iterations=0)
    for joint in (False, True):
        found, expected = (gp.predictive_moments(x_test, joint=joint) for gp in (sparse, exact))
        assert_close(found, expected, rtol=0, atol=1e-5)
    assert sparse.objective(x, y) == pytest.approx(exact.log_marginal_likelihood().item())


def test_regression_reaches_titsias_bound_over_several_chunks(monkeypatch):
    monkeypatch.setattr("pylla.gp.process._CHUNK_ENTRIES", 1)
    (x, y), z = regression(300), X_TEST[:6]
    gp = SparseGP(plain, inducing=z, sigma_noise=0.3).fit(x, y, iterations=0)
    Q = plain(x, z) @ torch.linalg.solve(plain(z, z), plain(z, x))
    marginal = MultivariateNormal(torch.zeros(300), Q + 0.09 * torch.eye(300).double())
    bound = marginal.log_prob(y[:, 0]) - (1.5 - Q.diagonal()).sum() / 0.18
    assert gp.objective(x, y) == pytest.approx(bound.item())
    assert_close(gp(x)[0][:, 0], Q @ marginal.precision_matrix @ y[:, 0], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("likelihood", "options"),
    [
        ("regression", {}),
        ("regression", {"mean_inducing": 4}),
        ("regression", {"learn_mean": False}),
        ("classification", {"mean_inducing": 3}),
        ("classification", {"learn_mean": False}),
    ],
)
def test_a_steps_gradients_are_the_objectives(likelihood, options, monkeypatch):
    monkeypatch.setattr(whitened, "_PANEL", 3)
    monkeypatch.setattr(whitened, "JITTER", 1e-2)
    x, y = regression(20, outputs=2) if likelihood == "regression" else classification(20)
    gp = SparseGP(scaled(), likelihood, 4, **options).fit(x, y, iterations=3)
    leaves = [*gp._leaves, gp._own_mean]
    expected, before = differences(lambda: gp.objective(x, y), leaves), gp.objective(x, y)
    gp._generator.manual_seed(0)
    assert gp.step(x, y, num_data=20) == pytest.approx(before)
    assert_close([leaf.grad for leaf in leaves], expected, rtol=1e-5, atol=1e-5)


def test_minibatches_find_the_exact_gps_hyperparameters():
    x, y = regression(300)
    exact = GPRegressor(scaled()).fit(x, y)
    sparse = SparseGP(scaled(), inducing=30)
    sparse.fit(x, y, iterations=150, batch_size=64, lr=0.1)
    assert len(sparse.fit_history_) == 150
    assert sparse.sigma_noise == pytest.approx(exact.sigma_noise, rel=0.1)
    assert 0 < exact.log_marginal_likelihood() - sparse.objective(x, y) < 0.06 * 300
    assert (sparse(x)[0] - exact(x)[0]).abs().mean() < 0.02


def test_a_mean_on_every_row_is_exact_while_the_covariance_stays_sparse():
    (x, y), z = regression(25), X_TEST[:3]
    fixed = {"sigma_noise": 0.5, "learn_noise": False}
    shared = SparseGP(plain, inducing=z, **fixed).fit(x, y, iterations=0)
    decoupled = SparseGP(plain, inducing=z, mean_inducing=x, learn_inducing=False, **fixed)
    mean, variance = decoupled.fit(x, y, iterations=0)(X_TEST)
    assert_close(mean, GPRegressor(plain, **fixed).fit(x, y)(X_TEST)[0], rtol=0, atol=1e-6)
    assert_close(variance, shared(X_TEST)[1])
    assert decoupled.inducing.equal(torch.cat([z, x]))


@pytest.mark.parametrize("likelihood", ["regression", "classification", "bernoulli"])
def test_a_fit_leaves_the_means_own_weights_at_their_optimum(likelihood):
    x, y = regression(30, outputs=2) if likelihood == "regression" else classification(30, 2)
    gp = SparseGP(plain, likelihood, 2, mean_inducing=6).fit(x, y, iterations=2)
    (slope,) = differences(lambda: gp.objective(x, y), [gp._own_mean])
    assert slope.abs().max() < (1e-5 if likelihood == "regression" else 0.03)
    assert gp._own_mean.abs().max() > 0.5


def test_a_fixed_mean_stays_and_gets_error_bars_that_follow_its_errors():
    generator = torch.Generator().manual_seed(0)
    x = torch.linspace(-3, 3, 300)
    y = x.sin() + torch.where(x > 0, 1.0, 0.1) * torch.randn(300, generator=generator)
    gp = SparseGP(scaled(), inducing=10, mean=torch.sin, learn_mean=False)
    mean, variance = gp.fit(x, y, iterations=150)(x)
    spread = (variance.flatten() + gp.sigma_noise**2).sqrt()
    assert mean[:, 0].equal(x.sin())
    assert spread[20:120].mean() == pytest.approx(0.1, rel=0.3)
    assert spread[180:].mean() == pytest.approx(1.0, rel=0.3)


@pytest.mark.parametrize(("likelihood", "classes"), [("bernoulli", 2), ("classification", 3)])
def test_classification_is_near_the_laplace_approximation(likelihood, classes):
    x, y = classification(60, classes)
    sparse = SparseGP(plain, likelihood, x).fit(x, y, iterations=0)
    assert_close(
        sparse(X_TEST), GPClassifier(plain, likelihood).fit(x, y)(X_TEST), rtol=0, atol=0.06
    )


def test_the_bernoulli_bound_is_just_under_the_evidence():
    x, y = classification(8, classes=2)
    noise = torch.randn(8, 200_000, generator=torch.Generator().manual_seed(0)).double()
    f = torch.linalg.cholesky(plain(x, x)) @ noise
    evidence = (f.T * (2 * y - 1)).sigmoid().prod(1).mean().log().item()
    fits = (
        SparseGP(plain, "bernoulli", x, seed=seed).fit(x, y, iterations=0) for seed in range(20)
    )
    assert sum(gp.objective(x, y) for gp in fits) / 20 == pytest.approx(evidence, abs=0.15)


def test_a_seed_fixes_the_fit_and_torchs_own_generator_is_untouched():
    (x, y), state = classification(), torch.get_rng_state()
    fits = [SparseGP(scaled(), "classification", 5, seed=seed) for seed in (0, 0, 1)]
    first, same, other = (gp.fit(x, y, iterations=3, batch_size=8)(x) for gp in fits)
    assert first.equal(same)
    assert not first.equal(other)
    assert torch.get_rng_state().equal(state)
    fits[0].step(x[y == 0], y[y == 0], num_data=40)  # a batch need not have every class
    assert not fits[0](x).equal(first)


def test_targets_far_below_the_prior_get_a_warning():
    x, y = regression()
    with pytest.warns(UserWarning, match="standardise them"):
        SparseGP(scaled(), inducing=10).fit(x, y / 100, iterations=1)


X, Y = regression(10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SparseGP(plain, inducing=0), "inducing must be"),
        (lambda: SparseGP(plain, mean_inducing=3, learn_mean=False), "no meaning"),
        (lambda: SparseGP(plain, "bernoulli", sigma_noise=1), "no meaning"),
        (lambda: SparseGP(plain).fit(X, Y), "only 10 rows"),
        (lambda: SparseGP(plain, inducing=X[:, 0]).fit(X, Y), "2 features"),
        (lambda: SparseGP(plain, inducing=3).fit(X, Y, natural_lr=2), "natural_lr"),
        (lambda: SparseGP(plain, inducing=3).fit(X, Y, iterations=0).step(X, Y, 5), "num_data"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
