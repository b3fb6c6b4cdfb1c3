"""The public API on an accelerator gives the CPU's results, wherever its arguments are."""

import copy
from contextlib import contextmanager, nullcontext

import oracle
import pytest
import torch
from problems import problem
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from zoo import Net

import pylla
from pylla import gp, metrics, samplers, subnetwork, variational

METHODS = ["diag", "kron", "ekfac", "full", "gp", "ella", "valla"]
TOLERANCES = {"valla": 1e-3}  # Adam's first steps amplify the rounding of small gradients


@contextmanager
def use_default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


def move_copies(device, model, *tensors):
    return copy.deepcopy(model).to(device), *(tensor.to(device) for tensor in tensors)


def fit_posterior(method, model, data, likelihood="classification", **options):
    if method == "ella":
        posterior = pylla.ELLA(model, likelihood, 6, 3, **options)
        posterior.fit(data, balanced="class_axis" not in options)
    elif method == "valla":
        posterior = pylla.VaLLA(model, likelihood, "kmeans", 3, prior_precision=1.0, **options)
        posterior.fit(data, iterations=2)
    else:
        posterior = pylla.Laplace(model, likelihood, "all", method, **options)
        posterior.fit(data)
    return posterior


def compute_exact_covariance(model, x, x_test):
    return oracle.marginals(oracle.lla_covariance(model, "classification", x, x_test))


def assert_close_on_device(found, expected, device, tolerance=1e-6):
    assert found.device.type == device.type
    oracle.assert_close(found.cpu(), expected, tolerance)


def test_accelerator_rejects_host_tensors_and_generators(accelerator):
    tensor = torch.ones(2, device=accelerator)
    with pytest.raises(RuntimeError, match="devices"):
        tensor + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator"):
        tensor.normal_(generator=torch.Generator())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("placement", ["default_device", "host_loader"])
def test_posterior_matches_the_cpu(method, placement, accelerator):
    model, x, y, x_test = problem("classification")
    device_model, *pair, device_x = move_copies(accelerator, model, x, y, x_test)
    is_default = placement == "default_device"
    host_data = (x, y) if is_default else DataLoader(TensorDataset(x, y), 5)
    expected = fit_posterior(method, model, host_data).predictive_moments(x_test)[1]
    with use_default_device(accelerator) if is_default else nullcontext():
        posterior = fit_posterior(method, device_model, tuple(pair) if is_default else host_data)
        found = posterior.predictive_moments(device_x if is_default else x_test)[1]
    assert_close_on_device(found, expected, accelerator, TOLERANCES.get(method, 1e-6))


@pytest.mark.parametrize("method", ["diag", "ella", "valla"])
def test_tokens_with_ignored_labels_match_the_cpu(method, accelerator):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    x, y = torch.randint(20, (10, 4)), torch.randint(3, (10, 4))
    y[::2, 1], y[3] = -100, -100
    expected = fit_posterior(method, model, (x, y), class_axis=-1)(x)
    model, x, y = move_copies(accelerator, model, x, y)
    with use_default_device(accelerator):
        found = fit_posterior(method, model, (x, y), class_axis=-1)(x)
    assert_close_on_device(found, expected, accelerator, TOLERANCES.get(method, 1e-6))


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_tuning_matches_the_cpu(likelihood, accelerator):
    def tune(model, x, y):
        posterior = fit_posterior("diag", model, (x, y), likelihood)
        posterior.optimize_prior_precision(n_steps=3, prior_structure="layerwise")
        scores = posterior.optimize_hyperparameters((x, y), grid=[0.1, 10.0])
        posterior.optimize_hyperparameters(grid=[0.1, 10.0], train_loader=(x, y))
        return [*scores, posterior.log_marginal_likelihood().item()]

    arguments = problem(likelihood)[:3]
    expected, arguments = tune(*arguments), move_copies(accelerator, *arguments)
    with use_default_device(accelerator):
        assert tune(*arguments) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["kron", "gp", "valla"])
def test_saved_posterior_loads_on_the_other_device(method, accelerator, tmp_path):
    model, x, y, x_test = problem("classification")
    device_model, path = copy.deepcopy(model).to(accelerator), tmp_path / "posterior.safetensors"
    posterior = fit_posterior(method, model, (x, y))
    posterior.save(path)
    with use_default_device(accelerator):
        loaded = pylla.load(path, device_model)
        assert_close_on_device(loaded(x_test), posterior(x_test.cpu()), accelerator)
        loaded.save(path)
    oracle.assert_close(pylla.load(path, model)(x_test), posterior(x_test))


def test_model_that_moves_after_the_fit_is_rejected_until_the_next_fit(accelerator):
    model, x, y, x_test = problem("classification")
    expected = compute_exact_covariance(model, x, x_test)
    posterior = fit_posterior("full", model, (x, y))
    model.to(accelerator)
    with pytest.raises(RuntimeError, match=rf"'0\.weight'.*device cpu.*device {accelerator.type}"):
        posterior(x_test)
    posterior.fit((x, y))
    assert_close_on_device(posterior.predictive_moments(x_test)[1], expected, accelerator)


def test_frozen_layer_on_the_host_is_used_and_checked(accelerator):
    def forward(module, x):
        return module.head(module.frozen(x.cpu()).to(module.head[0].weight.device))

    head, x, y, x_test = problem("classification")
    model = Net(forward, frozen=nn.Linear(4, 4).double().requires_grad_(False), head=head)
    expected = compute_exact_covariance(model, x, x_test)
    head.to(accelerator)
    posterior = fit_posterior("full", model, (x, y))
    assert_close_on_device(posterior.predictive_moments(x_test)[1], expected, accelerator)
    model.frozen.bias.data[0] += 1
    with pytest.raises(RuntimeError, match=r"'frozen\.bias' has changed"):
        posterior(x_test)


@pytest.mark.parametrize("method", ["full", "gp", "ella"])
@pytest.mark.parametrize("sample_count", [1, 4])  # by draws of the weights, and of the outputs
def test_cpu_generator_gives_the_cpu_samples(method, sample_count, accelerator):
    def draw_samples(model, x, y, x_test):
        posterior, generator = fit_posterior(method, model, (x, y)), torch.Generator()
        return posterior.functional_samples(x_test, "glm", sample_count, False, generator)

    arguments = problem("classification")
    found = draw_samples(*move_copies(accelerator, *arguments))
    if method == "ella" and sample_count == 1:  # the signs of its directions are the solver's
        assert found.shape == (1, 5, 3)
    else:
        assert_close_on_device(found, draw_samples(*arguments), accelerator)


def test_monte_carlo_fisher_approaches_the_ggn(accelerator):
    model, x, y, x_test = problem("classification", widths=(4, 3))
    expected = compute_exact_covariance(model, x, x_test)
    model, x, y = move_copies(accelerator, model, x, y)
    posterior = fit_posterior("full", model, (x, y), fisher="mc", fisher_samples=2000)
    assert_close_on_device(posterior.predictive_moments(x_test)[1], expected, accelerator, 0.02)


def test_subnetwork_matches_the_cpu(accelerator):
    def predict(model, x, y):
        indices = torch.cat([subnetwork.by_name(model, ["2.bias"]), torch.arange(0, 30, 4)])
        options = {"subnetwork_indices": indices, "prior_mean": torch.linspace(0, 1, 11)}
        posterior = pylla.Laplace(model, "classification", "subnetwork", "full", **options)
        posterior.fit((x, y))
        return posterior(x) * posterior.log_marginal_likelihood()

    arguments = problem("classification")[:3]
    expected, arguments = predict(*arguments), move_copies(accelerator, *arguments)
    with use_default_device(accelerator):
        assert_close_on_device(predict(*arguments), expected, accelerator)


def test_metrics_match_the_cpu(accelerator):
    def compute_scores(probabilities, y):
        return [score(probabilities, y) for score in (metrics.nll, metrics.brier, metrics.ece)]

    probabilities, y = torch.randn(12, 3).softmax(1), torch.arange(12) % 3
    expected = compute_scores(probabilities, y)
    with use_default_device(accelerator):
        assert compute_scores(probabilities.to(accelerator), y.to(accelerator)) == expected


def compute_rbf(x1, x2):
    return (-(x1[:, None] - x2).square().sum(2) / 2).exp()


@pytest.mark.parametrize("kind", ["regressor", "classifier", "sparse"])
@pytest.mark.parametrize("is_default", [False, True])
def test_gaussian_process_matches_the_cpu(kind, is_default, accelerator):
    def predict(x, y):
        if kind == "sparse":
            process = gp.SparseGP(compute_rbf, inducing=x[:4]).fit(x, y, iterations=3)
        elif kind == "regressor":
            process = gp.GPRegressor(compute_rbf).fit(x, y)
        else:
            process = gp.GPClassifier(compute_rbf).fit(x, (y > 0).long())
        return torch.cat([part.flatten() for part in process.predictive_moments(x / 2)])

    torch.manual_seed(0)
    x = torch.randn(16, 1, dtype=torch.float64)
    y = x[:, 0].sin() + 0.2 * torch.randn(16)
    expected = predict(x, y)
    with use_default_device(accelerator) if is_default else nullcontext():
        found = predict(x.to(accelerator), y.to(accelerator))
    assert_close_on_device(found, expected, accelerator, 1e-4)


@pytest.mark.filterwarnings("ignore::pylla.samplers.SamplingWarning")
@pytest.mark.parametrize("name", ["nuts", "hmc", "mala", "random_walk"])
@pytest.mark.parametrize("chains_on_host", [False, True])
def test_sampler_ignores_the_default_device(name, chains_on_host, accelerator):
    def run_sampler():
        return getattr(samplers, name)(
            lambda z: -z.square().sum(1) / 2, init, num_warmup=3, num_draws=2, progress_bar=False
        )

    init = torch.randn(2, 2).to("cpu" if chains_on_host else accelerator)
    expected = run_sampler().draws
    with use_default_device(accelerator):
        assert_close_on_device(run_sampler().draws, expected.cpu(), init.device)


@pytest.mark.filterwarnings("ignore::pylla.samplers.SamplingWarning")
@pytest.mark.parametrize("name", ["sgld", "mean_field", "dropout"])
def test_sampled_posterior_ignores_the_default_device(name, accelerator):
    def predict():
        if name == "sgld":
            target = samplers.LogPosterior(model, "classification", (x, y))
            result = samplers.sgld(target, target.start(2), target.batches(6), 1, 2, step_size=1e-3)
            return target.posterior(result.draws)(x)
        if name == "mean_field":
            posterior = variational.MeanField(model, "classification", prior_precision=1.0)
        else:
            posterior = variational.GaussianDropout(model, "classification", rate=0.1)
        posterior.fit((x, y), iterations=2)
        return posterior(x, n_samples=3)

    model, x, y = move_copies(accelerator, *problem("classification")[:3])
    expected = predict()
    with use_default_device(accelerator):
        assert_close_on_device(predict(), expected.cpu(), accelerator)
