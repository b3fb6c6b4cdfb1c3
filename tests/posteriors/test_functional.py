import math

import oracle
import pytest
import torch
from problems import LIKELIHOODS, digits, problem, sine
from torch.utils.data import DataLoader, TensorDataset
from zoo import CASES, mlp

from pylla import FunctionalLaplace
from pylla.curvature import Full
from pylla.curvature.tangent_kernel.exact import ExactGP

both = pytest.mark.parametrize("likelihood", LIKELIHOODS)
# The model has 67 weights, so these are solved in function space and in weight space.
spaces = pytest.mark.parametrize(("rows", "solver"), [(12, ExactGP), (40, Full)])


def settings(likelihood):
    return {"prior": 0.7, "noise": 0.3 if likelihood == "regression" else 1.0, "temperature": 1.5}


def fitted(model, likelihood, x, y, n_subset=None, **options):
    prior, noise, temperature = settings(likelihood).values()
    la = FunctionalLaplace(model, likelihood, n_subset, noise, prior, 0.1, temperature, **options)
    la.fit(DataLoader(TensorDataset(x, y), batch_size=5))
    return la


@both
@spaces
@pytest.mark.parametrize("budget", [3000, 1 << 20])
def test_moments_match_the_weight_space_answer(likelihood, rows, solver, budget, device):
    model, x, y, x_test = problem(likelihood, rows, device=device)
    la = fitted(model, likelihood, x, y, memory_budget=budget)
    assert type(la._solver) is solver
    joint = oracle.lla_covariance(model, likelihood, x, x_test, **settings(likelihood))
    mean, covariance = la.predictive_moments(x_test)
    oracle.assert_close(mean, model(x_test))
    oracle.assert_close(covariance, oracle.marginals(joint))
    mean, covariance = la.predictive_moments(x_test, joint=True)
    oracle.assert_close(mean, model(x_test).flatten())
    oracle.assert_close(covariance, joint.reshape(15, 15))


@pytest.mark.parametrize("name", ["conv2d", "twice", "embedding tied to head", "routed"])
def test_unusual_models(name):
    model, x = CASES[name].build(14)
    la = fitted(model, "classification", x[:9], torch.arange(9) % 3, memory_budget=5000)
    joint = oracle.lla_covariance(model, "classification", x[:9], x[9:], 0.7, 1, 1.5)
    oracle.assert_close(la.predictive_moments(x[9:])[1], oracle.marginals(joint))


@both
@spaces
def test_marginal_likelihood_and_its_gradient(likelihood, rows, solver):
    model, x, y, _ = problem(likelihood, rows)
    la = fitted(model, likelihood, x, y)
    values = [2.0, 0.4] if likelihood == "regression" else [2.0]
    leaves = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]
    prior, noise = (*leaves, 1.0)[:2]
    theta = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    H = oracle.ggn(model, likelihood, x, noise) / 1.5
    expected = (
        oracle.log_likelihood(likelihood, model(x).detach(), y, noise) / 1.5
        - 0.5 * prior * (theta - 0.1).square().sum()
        - 0.5 * (torch.eye(67) + H / prior).logdet()
    )
    found = la.log_marginal_likelihood(*leaves)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, leaves) for value in (found, expected)))


def test_marginal_likelihood_of_a_linear_model_at_its_mode_is_the_true_one():
    torch.manual_seed(0)
    x, y = torch.randn(4, 6).double(), torch.randn(4, 1).double()
    model, kernel = torch.nn.Linear(6, 1, bias=False).double(), x @ x.T / 2
    covariance = kernel + 0.25 * torch.eye(4)
    model.weight.data = (x.T @ torch.linalg.solve(covariance, y) / 2).T
    la = FunctionalLaplace(model, "regression", sigma_noise=0.5, prior_precision=2)
    la.fit((x, y))
    marginal = torch.distributions.MultivariateNormal(torch.zeros(4).double(), covariance)
    torch.testing.assert_close(la.log_marginal_likelihood(), marginal.log_prob(y[:, 0]))


@spaces
def test_hyperparameters_can_change_after_the_fit(rows, solver):
    model, x, y, x_test = problem("regression", rows)
    la = fitted(model, "regression", x, y)
    la(x_test)
    la.prior_precision, la.sigma_noise, la.temperature = 3.0, 0.05, 0.5
    joint = oracle.lla_covariance(model, "regression", x, x_test, 3.0, 0.05, 0.5)
    oracle.assert_close(la(x_test)[1], oracle.marginals(joint))


def test_a_subset_scales_the_kernel():
    model, x, y, x_test = problem("regression", 1)
    la = fitted(model, "regression", x.expand(12, -1), y.expand(12, -1), n_subset=3)
    joint = oracle.lla_covariance(model, "regression", x.expand(3, -1), x_test, 4 * 0.7, 0.3, 1.5)
    oracle.assert_close(la(x_test)[1], oracle.marginals(joint))
    assert la.n_data == 12


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("noise", [0.1, 0.01, 0.001])
@pytest.mark.parametrize("rows", [128, 60], ids=["weight space", "function space"])
def test_float32_variances_are_within_one_percent_at_small_noise(rows, noise, seed):
    model, x, y, x_test = sine(seed)
    la = FunctionalLaplace(model, "regression", sigma_noise=noise)
    la.fit((x[:rows], y[:rows]))
    joint = oracle.lla_covariance(model, "regression", x[:rows], x_test, noise=noise)
    torch.testing.assert_close(la(x_test)[1].double(), oracle.marginals(joint), rtol=1e-2, atol=0)


@pytest.mark.parametrize("steps", [15, 300])
def test_float32_classifier_is_within_one_percent_for_any_prior(steps):
    model, (x, y), _, (x_test, _) = digits(steps=steps)
    x, y, x_test = x[:40], y[:40], torch.cat([x[:5], x_test[:5]])
    la = FunctionalLaplace(model, "classification")
    la.fit((x, y))
    (f, J), (_, J_test) = oracle.jacobian(model, x), oracle.jacobian(model, x_test)
    values, vectors = torch.linalg.eigh(oracle.output_hessian("classification", f))
    rows = (values.clamp(min=0).sqrt()[..., None] * vectors.mT @ J).flatten(0, 1)
    _, singular, basis = torch.linalg.svd(rows, full_matrices=False)
    inside = J_test @ basis.T
    outside = (J_test - inside @ basis).square().sum(-1)
    solved_in = set()
    for prior in torch.logspace(-4, 4, 33).tolist():
        la.prior_precision = prior
        expected = outside / prior + inside.square() @ (singular**2 + prior).reciprocal()
        found = la.predictive_moments(x_test)[1].diagonal(0, 1, 2).double()
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=0)
        solved_in.add(la._solver.cholesky(la._scale(), torch.float32, exact=False).dtype)
    assert solved_in == {torch.float32, torch.float64}


@pytest.mark.parametrize("rows", [128, 60], ids=["weight space", "function space"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_variance_that_cannot_be_resolved_is_an_error_not_a_number(rows, dtype):
    model, x, y, x_test = sine()
    clone = mlp(1, 20, 1).to(dtype)
    clone.load_state_dict(model.state_dict())
    J, J_test = (oracle.jacobian(model, inputs)[1][:, 0] for inputs in (x[:rows], x_test))
    _, singular, basis = torch.linalg.svd(J)
    curvature = torch.nn.functional.pad(singular**2, (0, 61 - len(singular)))
    la = FunctionalLaplace(clone, "regression")
    la.fit((x[:rows], y[:rows]))
    refused = []
    for la.sigma_noise in (noises := torch.logspace(0, -9, 46, dtype=torch.float64)):
        try:
            found = la(x_test, diagonal_output=True)[1][:, 0].double()
        except FloatingPointError:
            refused.append(float(la.sigma_noise))
            continue
        gains = (1 + curvature / la.sigma_noise.double() ** 2).reciprocal()
        torch.testing.assert_close(found, (J_test @ basis.T).square() @ gains, rtol=1e-2, atol=0)
    assert 0 < len(refused) < len(noises)
    assert max(refused) < 2e-4


def test_links():
    model, x, y, x_test = problem("classification")
    la = fitted(model, "classification", x, y)
    mean, covariance = la.predictive_moments(x_test)
    scale = (1 + math.pi / 8 * covariance.diagonal(0, 1, 2)).sqrt()
    oracle.assert_close(la(x_test), (mean / scale).softmax(1))
    draws = torch.distributions.MultivariateNormal(mean, covariance).sample((50_000,))
    oracle.assert_close(
        la(x_test, link_approx="mc", n_samples=50_000), draws.softmax(2).mean(0), 0.03
    )


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("diagonal_output", [False, True])
def test_function_samples(joint, diagonal_output):
    model, x, y, x_test = problem("regression")
    la, x_test = fitted(model, "regression", x, y), x_test[[0, 1, 0]]  # so it is singular
    options = {"n_samples": 50_000, "joint": joint, "diagonal_output": diagonal_output}
    draws, again = (
        la.functional_samples(x_test, generator=torch.Generator().manual_seed(0), **options)
        for _ in range(2)
    )
    assert draws.shape == (50_000, 3, 3)
    assert draws.equal(again)
    mean, covariance = la.predictive_moments(x_test, joint=True)
    ones, eye = torch.ones(3, 3), torch.eye(3)
    kept = torch.kron(ones if joint else eye, eye if diagonal_output else ones)
    oracle.assert_close(draws.flatten(1).T.cov(), covariance * kept, 0.03)
    assert (draws.flatten(1).mean(0) - mean).abs().max() < 0.03


@spaces
@pytest.mark.parametrize("joint", [False, True])
def test_predictions_are_differentiable_on_request(rows, solver, joint):
    model, x, y, x_test = problem("regression", rows)
    la, x_test = fitted(model, "regression", x, y), x_test[:2].clone().requires_grad_()
    assert not any(part.requires_grad for part in la(x_test))
    la.enable_backprop = True
    assert torch.autograd.gradcheck(lambda x: la(x, joint=joint), x_test, fast_mode=True)


def test_a_posterior_too_large_for_memory_is_refused_before_it_is_built():
    la = FunctionalLaplace(mlp(2, 2000, 2000, 10), "classification")
    with pytest.raises(MemoryError, match=r"GiB.*n_subset"):
        la.fit((torch.randn(100_000, 2), torch.zeros(100_000).long()))


def test_a_subset_larger_than_the_data_is_refused():
    model, x, y, _ = problem("regression")
    with pytest.raises(ValueError, match="13, but the data has 12"):
        fitted(model, "regression", x, y, n_subset=13)
