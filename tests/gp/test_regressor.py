import pickle
import subprocess
import sys
import warnings
from unittest.mock import Mock

import gpytorch
import pytest
import torch
from gp_problems import differences, plain, regression, scaled
from gpytorch.kernels import MaternKernel, RBFKernel, RQKernel
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from torch.testing import assert_close

from pylla.gp import GPClassifier, GPRegressor, SparseGP


def rational():
    kernel = scaled(RQKernel())
    kernel.base_kernel.alpha = torch.tensor(0.5, dtype=torch.float64)
    return kernel


PAIRS = {
    "rbf": (scaled, sk.RBF(0.8)),
    "ard": (lambda: scaled(RBFKernel(ard_num_dims=2), length=[0.8, 2.0]), sk.RBF([0.8, 2.0])),
    "rational": (rational, sk.RationalQuadratic(0.8, 0.5)),
    "matern": (lambda: scaled(MaternKernel(1.5)), sk.Matern(0.8, nu=1.5)),
    "function": (lambda: plain, sk.RBF(0.8)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_it_is_scikit_learns_posterior(name, device):
    (x, y), x_test, (ours, theirs) = regression(outputs=2), regression(300, seed=1)[0], PAIRS[name]
    peer = GaussianProcessRegressor(1.5 * theirs, alpha=0.09, optimizer=None).fit(x, y)
    mean, covariance = map(torch.tensor, peer.predict(x_test, return_cov=True))
    gp = GPRegressor(ours(), sigma_noise=0.3).fit(x.to(device), y.to(device), max_iterations=0)
    marginal = covariance.diagonal().T.diag_embed()
    assert_close(gp(x_test.to(device)), (mean, marginal), check_device=False)
    joint = torch.kron(covariance[..., 0].contiguous(), torch.eye(2))
    found = gp.predictive_moments(x_test.to(device), joint=True)
    assert_close(found, (mean.flatten(), joint), check_device=False)
    assert gp.log_marginal_likelihood().item() == pytest.approx(peer.log_marginal_likelihood())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["rbf", "ard", "matern"])
def test_it_finds_scikit_learns_hyperparameters(name):
    (x, y), (ours, theirs) = regression(60), PAIRS[name]
    peer = GaussianProcessRegressor(1.5 * theirs + sk.WhiteKernel(0.1)).fit(x, y)
    gp = GPRegressor(ours()).fit(x, y[:, 0])
    kernel = gp.covariance
    found = [kernel.outputscale.item(), *kernel.base_kernel.lengthscale[0].tolist()]
    assert [*found, gp.sigma_noise**2] == pytest.approx(
        torch.tensor(peer.kernel_.theta).exp(), 1e-2
    )
    assert gp.log_marginal_likelihood().item() == pytest.approx(peer.log_marginal_likelihood())


@pytest.mark.parametrize("name", PAIRS)
def test_the_marginal_likelihoods_gradient(name):
    gp = GPRegressor(PAIRS[name][0]()).fit(*regression(20, outputs=2), max_iterations=0)
    found = torch.autograd.grad(3 * gp.log_marginal_likelihood(), gp.parameters())
    expected = differences(lambda: 3 * gp.log_marginal_likelihood(), gp.parameters())
    assert_close(list(found), expected, rtol=1e-6, atol=1e-6)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.grad(gp.log_marginal_likelihood(), gp.parameters(), create_graph=True)


@given(st.integers(1, 30), st.floats(1e-3, 3), st.integers(0, 99))
def test_another_row_never_widens_the_posterior(rows, sigma, seed):
    (x, y), x_test = regression(rows + 1, seed=seed), regression(5, seed=100)[0]
    gp = GPRegressor(plain, sigma_noise=sigma, learn_noise=False)
    fewer, more = (gp.fit(x[:n], y[:n])(x_test)[1] for n in (rows, rows + 1))
    assert ((more > 0) & (more <= fewer + 1e-9) & (fewer <= 1.5)).all()


def test_noise_free_targets_are_interpolated():
    x = torch.linspace(0, 5, 30)
    mean, variance = GPRegressor(scaled()).fit(x, x.sin())(between := x[1:] - 0.08)
    assert mean.dtype == torch.float32
    assert (mean[:, 0] - between.sin()).abs().max() < 1e-4
    assert (variance > 0).all()


def test_a_prior_on_a_hyperparameter_counts():
    base = RBFKernel(lengthscale_prior=gpytorch.priors.NormalPrior(3.0, 0.01))
    gp = GPRegressor(scaled(base)).fit(*regression())
    assert gp.covariance.base_kernel.lengthscale.item() == pytest.approx(3, abs=0.01)


def test_a_mean_shifts_the_targets_and_the_users_modules_are_left_alone():
    (x, y), kernel = (part.float() for part in regression()), scaled().float()
    model = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Dropout())
    before = pickle.dumps([part.tolist() for part in kernel.parameters()])
    gp = GPRegressor(kernel, mean=model).fit(x, y)
    assert model.training
    assert before == pickle.dumps([part.tolist() for part in kernel.parameters()])
    offset = model[0](x).detach()
    mean, variance = GPRegressor(kernel).fit(x, y - offset)(x)
    assert_close(gp(x), (mean + offset, variance), rtol=1e-3, atol=1e-3)


def test_predictions_follow_the_hyperparameters_and_not_the_callers_tensors():
    x, y = regression()
    expected = GPRegressor(scaled(length=2.0), sigma_noise=0.5).fit(x, y, max_iterations=0)(x)
    with torch.inference_mode():
        given = x.clone(), y.clone()
        gp = GPRegressor(scaled()).fit(*given)
        torch._foreach_zero_(given)
    gp.covariance.load_state_dict(scaled(length=2.0).state_dict())
    gp.sigma_noise = 0.5
    assert_close(gp(x), expected)
    assert_close(pickle.loads(pickle.dumps(gp))(x), expected)


def test_predictions_are_differentiable_in_the_inputs_and_draws_have_their_moments():
    gp = GPRegressor(scaled(), mean=lambda x: x[:, 0]).fit(*regression(10), max_iterations=0)
    x = regression(3, seed=1)[0]
    assert torch.autograd.gradcheck(gp, x.clone().requires_grad_())
    draws = gp.functional_samples(x, n_samples=40_000, generator=torch.Generator().manual_seed(0))
    found = draws.mean(0).flatten(), draws[..., 0].T.cov()
    assert_close(found, gp.predictive_moments(x, joint=True), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("scale", "limit", "message"), [(1, 1, "still rising"), (1e4, 200, "standardise")]
)
def test_a_doubtful_fit_says_so(scale, limit, message):
    x, y = regression()
    with pytest.warns(UserWarning, match=message) as caught:
        GPRegressor(scaled()).fit(x, scale * y, max_iterations=limit)
    assert caught[0].filename == __file__


FITS = {
    "exact": lambda kernel, x, y: GPRegressor(kernel).fit(x, y),
    "sparse": lambda kernel, x, y: SparseGP(kernel, inducing=10).fit(x, y, iterations=3),
    "classifier": lambda kernel, x, y: GPClassifier(kernel, "bernoulli").fit(x, y > y.mean()),
}


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize(("scale", "message"), [(1e-5, "is flat"), (1e4, "uncorrelated")])
def test_inputs_on_another_scale_than_the_lengthscale_get_a_warning(name, scale, message):
    x, y = regression()
    with pytest.warns(UserWarning, match=message) as caught:
        FITS[name](scaled(), scale * x, y)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        FITS[name](scaled(), x, y)


@pytest.mark.parametrize("name", ["rbf", "ard", "rational"])
def test_a_far_row_does_not_spoil_the_distances_between_the_others(name):
    (x, y), (ours, theirs) = regression(20), PAIRS[name]
    x[0], x_test = 1e9, x[1:5] + 0.3
    peer = GaussianProcessRegressor(1.5 * theirs, alpha=0.09, optimizer=None).fit(x, y)
    gp = GPRegressor(ours(), sigma_noise=0.3).fit(x, y, max_iterations=0)
    mean, deviation = map(torch.tensor, peer.predict(x_test, return_std=True))
    assert_close([part.flatten() for part in gp(x_test)], [mean, deviation.square()])
    found = torch.autograd.grad(gp.log_marginal_likelihood(), gp.parameters())
    expected = differences(gp.log_marginal_likelihood, gp.parameters())
    assert_close(list(found), expected, rtol=1e-6, atol=1e-6)


class Features(torch.nn.Sequential):
    def forward(self, x1, x2):
        return super().forward(x1) @ super().forward(x2).T


def test_a_network_within_the_covariance_runs_in_eval_mode():
    (x, y), kernel = regression(), Features(torch.nn.BatchNorm1d(2, eps=1e-12), torch.nn.Dropout())
    pair = kernel, lambda x1, x2: x1 @ x2.T
    assert_close(*(GPRegressor(k).fit(x, y, max_iterations=0)(x[:5]) for k in pair))
    assert kernel[1].training


def test_a_float32_mean_takes_float64_inputs():
    (x, y), model = regression(), torch.nn.Linear(2, 1)
    pair = model, lambda x: model(x.float())
    assert_close(*(GPRegressor(plain, mean=m).fit(x, y, max_iterations=0)(x) for m in pair))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("name", FITS)
def test_a_fit_that_fails_leaves_the_earlier_one(name, error, monkeypatch):
    x, y = regression(20)
    gp = FITS[name](scaled(), x, y)
    before, log_prior = gp(x), Mock(side_effect=[0, 0, 0, error])
    with monkeypatch.context() as patch:  # it fails once the hyperparameters have moved
        patch.setattr(gp._covariance, "log_prior", log_prior)
        with pytest.raises(error):
            gp.fit(x[:12, :1], (y[:12] > 0).double())
    gp._cached = None
    assert_close(gp(x), before)


X, Y = regression(10)
BATCHED = RBFKernel(batch_shape=torch.Size([2]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GPRegressor(RBFKernel), TypeError, "an instance"),
        (lambda: GPRegressor(plain, mean="zero"), TypeError, "mean must be"),
        (lambda: GPRegressor(plain, sigma_noise=0), ValueError, "positive"),
        (lambda: GPRegressor(plain, learn_noise=False), ValueError, "needs a sigma_noise"),
        (lambda: GPRegressor(plain)(X), RuntimeError, "call fit"),
        (lambda: GPRegressor(plain).fit(X.numpy(), Y), TypeError, "as_tensor"),
        (lambda: GPRegressor(plain).fit(X[:0], Y[:0]), ValueError, "have rows"),
        (lambda: GPRegressor(plain).fit(X, Y[1:]), ValueError, "10 inputs"),
        (lambda: GPRegressor(plain).fit(X.log(), Y), ValueError, "NaN.*the inputs"),
        (lambda: GPRegressor(plain).fit(X, Y / 0), ValueError, "NaN.*the targets"),
        (lambda: GPRegressor(plain).fit(X, Y)(X[:, 0]), ValueError, "2 features, got 1"),
        (lambda: GPRegressor(plain, mean=torch.sum).fit(X, Y), ValueError, "mean function"),
        (lambda: GPRegressor(BATCHED).fit(X, Y), ValueError, "Batched"),
        (lambda: GPRegressor(lambda *x: plain(*x).float()).fit(X, Y), TypeError, "float64"),
        (lambda: GPRegressor(lambda *x: -plain(*x)).fit(X, Y), FloatingPointError, "semi-definite"),
        (lambda: GPRegressor(plain).fit(*[torch.ones(10**6)] * 2), MemoryError, "SparseGP"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_noise_that_float64_cannot_resolve_is_refused():
    with pytest.raises(FloatingPointError, match="raise sigma_noise"):
        GPRegressor(plain, sigma_noise=1e-9, learn_noise=False).fit(X, Y)(X)


def test_gpytorch_is_not_needed():
    program = (
        "import sys, torch, pylla; x = torch.arange(4.0); "
        "pylla.gp.GPRegressor(lambda a, b: a @ b.T).fit(x, x, max_iterations=0)(x); "
        "assert 'gpytorch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
