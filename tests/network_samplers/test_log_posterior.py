"""The batched density and its gradient, against torch's distributions and plain autograd."""

import copy

import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from problems import LIKELIHOODS, fitted, problem
from torch import nn
from torch.distributions import Laplace, Normal
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset
from zoo import CASES, Net, mlp

from pylla.likelihoods import BernoulliLikelihood, CategoricalLikelihood
from pylla.samplers.network import LogPosterior


@oracle.disable_cudnn()
def by_autograd(model, likelihood, x, y, position, noise=1.0, prior=None, temperature=1.0):
    model, values, gradients = copy.deepcopy(model).double().eval(), [], []
    parameters = [p for p in model.parameters() if p.requires_grad]
    for vector in position:
        vector_to_parameters(vector.double(), parameters)
        f = model(x.clone()).reshape(len(x), -1)
        value = oracle.log_likelihood(likelihood, f, y, noise) / temperature
        value = value + (prior or Normal(0, 1)).log_prob(parameters_to_vector(parameters)).sum()
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(value, parameters)]))
        values.append(value.detach())
    return torch.stack(values), torch.stack(gradients)


def nearby(target, chains=3):
    start = target.start(chains)
    return start + 0.2 * torch.randn_like(start)


def assert_agree(found, expected, tolerance=1e-9):
    """Up to the density's constant."""
    oracle.assert_close(found[0] - found[0][0], expected[0] - expected[0][0], tolerance)
    oracle.assert_close(found[1], expected[1], tolerance)


@pytest.mark.parametrize("name", CASES)
def test_any_model(name, device):
    model, x = CASES[name].build(device=device)
    y = torch.randn_like(oracle.jacobian(model, x[:2])[0][:1].expand(len(x), -1))
    target = LogPosterior(model, "regression", (x, y))
    position = nearby(target)
    assert_agree(target.value_and_grad(position), by_autograd(model, "regression", x, y, position))
    assert model.training


@given(
    st.lists(st.integers(1, 5), min_size=2, max_size=4),
    st.sampled_from([nn.Tanh, nn.ReLU, nn.Sigmoid]),
    st.sampled_from(LIKELIHOODS),
    st.integers(1, 3),
    st.sampled_from([2, 12]),
)
@example([3, 4, 1], nn.Tanh, "regression", 2, 12)
@example([3, 4, 1], nn.Tanh, "regression", 2, 2)
@example([3, 1, 4, 1], nn.Sigmoid, "regression", 1, 12)
def test_perceptrons(widths, activation, likelihood, chains, rows):
    widths[-1] += likelihood == "classification"
    _, x, y, _ = problem(likelihood, rows, widths)
    model = mlp(*widths, activation=activation).double()
    target = LogPosterior(model, likelihood, (x, y))
    assert target._perceptron
    position = nearby(target, chains)
    expected = by_autograd(model, likelihood, x, y, position)
    assert_agree(target.value_and_grad(position), expected)


def test_a_perceptron_that_autograd_contradicts_is_run_as_it_is(monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", lambda _, z: z.tanh() + z / 100)
    model, x, y, _ = problem("regression")
    position = nearby(target := LogPosterior(model, "regression", (x, y)))
    assert_agree(target.value_and_grad(position), by_autograd(model, "regression", x, y, position))


@pytest.mark.parametrize(
    "likelihood",
    [
        CategoricalLikelihood(label_smoothing=0.2),
        CategoricalLikelihood(weight=torch.tensor([1.0, 2.0, 3.0])),
        BernoulliLikelihood(),
        BernoulliLikelihood(pos_weight=torch.tensor([3.0])),
    ],
)
def test_a_perceptron_under_a_likelihoods_options(likelihood):
    model, x, y, _ = problem("classification")
    y = F.one_hot(y, 3) if likelihood.name == "bernoulli" else y
    wrapped = Net(lambda m, x: m.body(x), body=model)
    target, plain = (LogPosterior(m, likelihood, (x, y)) for m in (model, wrapped))
    position = nearby(target)
    oracle.assert_close(target(position), plain(position))
    assert_agree(target.value_and_grad(position), plain.value_and_grad(position))


def test_a_perceptron_with_a_hook_or_without_a_bias_is_run_as_it_is():
    model, x, y, _ = problem("regression")
    unbiased = nn.Sequential(nn.Linear(4, 3, bias=False)).double()
    model[0].register_forward_hook(lambda _, __, output: 2 * output)
    for network in (model, unbiased):
        position = nearby(target := LogPosterior(network, "regression", (x, y)))
        expected = by_autograd(network, "regression", x, y, position)
        assert_agree(target.value_and_grad(position), expected)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
@pytest.mark.parametrize("budget", [1000, 1 << 20])
def test_priors_noise_and_temperature(likelihood, prior, budget):
    model, x, y, _ = problem(likelihood)
    noise, precision = 0.5 if likelihood == "regression" else 1.0, x.new_tensor([1, 2, 3, 4])
    options = {"prior": prior, "temperature": 2, "memory_budget": budget}
    loader = DataLoader(TensorDataset(x, y), 5)
    target = LogPosterior(model, likelihood, loader, noise, precision, 0.25, **options)
    scale = precision.repeat_interleave(torch.tensor([32, 8, 24, 3])).rsqrt()
    law = Normal(0.25, scale) if prior == "gaussian" else Laplace(0.25, scale / 2**0.5)
    oracle.assert_close(law.stddev, scale)
    for position in (nearby(target), nearby(target)):
        expected = by_autograd(model, likelihood, x, y, position, noise, law, 2)
        assert_agree(target.value_and_grad(position), expected)
    weights = x.new_tensor([1, 2, 3])
    (gradient,) = torch.autograd.grad(target(position.requires_grad_()) @ weights, position)
    oracle.assert_close(gradient, weights[:, None] * expected[1])


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("budget", [1000, 1 << 20])
def test_the_linearisation(likelihood, budget, device):
    model, x, y, _ = problem(likelihood, device=device)
    target = LogPosterior(model, likelihood, (x, y), linearised=True, memory_budget=budget)
    f, J = oracle.jacobian(model, x)
    for position in (nearby(target).requires_grad_(), nearby(target).requires_grad_()):
        fits = [oracle.log_likelihood(likelihood, f + J @ v, y) for v in position - target.start(1)]
        values = torch.stack(fits) - position.square().sum(1) / 2
        expected = values, *torch.autograd.grad(values.sum(), position)
        assert_agree(target.value_and_grad(position), expected)


@pytest.mark.parametrize("linearised", [False, True])
def test_an_epochs_batches_average_to_the_whole(linearised):
    model, x, y, _ = problem("classification")
    y[:5] = -100
    loader = DataLoader(TensorDataset(x, y), 4)
    target = LogPosterior(model, "classification", loader, linearised=linearised)
    position, batches = nearby(target), target.batches()
    for epoch in (loader, [next(batches) for _ in range(3)]):
        estimates = zip(*(target.value_and_grad(position, batch) for batch in epoch), strict=True)
        for parts, whole in zip(estimates, target.value_and_grad(position), strict=True):
            oracle.assert_close(sum(parts) / 3, whole)
            assert not parts[1].allclose(whole)


@pytest.mark.parametrize(
    ("subset", "options"),
    [("last_layer", {}), ("subnetwork", {"subnetwork_indices": torch.tensor([50, 3, 33])})],
)
def test_a_laplace_posterior_gives_its_weights_and_hyperparameters(subset, options):
    model, x, y, _ = problem("regression")
    options |= {"sigma_noise": 0.5, "prior_precision": 4.0, "prior_mean": 1.0, "temperature": 3}
    target = LogPosterior.from_laplace(
        fitted(model, "regression", x, y, "diag", subset, **options), (x, y)
    )
    position, indices = nearby(target), options.get("subnetwork_indices", torch.arange(40, 67))
    whole = parameters_to_vector(model.parameters()).detach().repeat(3, 1)
    whole[:, indices] = position
    values, gradient = by_autograd(model, "regression", x, y, whole, 0.5, Normal(1, 0.5), 3)
    assert_agree(target.value_and_grad(position), (values, gradient[:, indices]))


def test_a_models_own_variance_is_sampled_too():
    torch.manual_seed(0)
    model = Net(lambda m, x: (m.a(x), F.softplus(m.b(x))), a=nn.Linear(2, 1), b=nn.Linear(2, 1))
    x, y = torch.randn(9, 2).double(), torch.randn(9).double()
    target = LogPosterior(model.double(), "heteroscedastic_gaussian", (x, y))
    position, X = nearby(target).requires_grad_(), F.pad(x, (0, 1), value=1).T
    law = Normal(position[:, :3] @ X, F.softplus(position[:, 3:] @ X).sqrt())
    values = law.log_prob(y).sum(1) - position.square().sum(1) / 2
    expected = values, *torch.autograd.grad(values.sum(), position)
    assert_agree(target.value_and_grad(position), expected)


@pytest.mark.parametrize("linearised", [False, True])
def test_outputs_with_positions_of_which_some_are_ignored(linearised):
    torch.manual_seed(0)
    model, x, y = (
        nn.Conv1d(2, 3, 2).double(),
        torch.randn(4, 2, 6).double(),
        torch.randint(3, (4, 5)),
    )
    y[0], y[1, 2:] = -100, -100
    target = LogPosterior(model, "classification", (x, y), linearised=linearised, class_axis=1)
    position = nearby(target).requires_grad_()
    f = torch.stack([F.conv1d(x, v[:12].view(3, 2, 2), v[12:]) for v in position])
    values = -torch.stack([F.cross_entropy(each, y, reduction="sum") for each in f])
    values = values - position.square().sum(1) / 2
    expected = values, *torch.autograd.grad(values.sum(), position)
    assert_agree(target.value_and_grad(position), expected)
    oracle.assert_close(target.posterior(position).functional_samples(x), f)
    oracle.assert_close(target.posterior(position)(x), f.softmax(2).mean(0))


def test_float32_inference_mode_and_a_chain_that_has_blown_up():
    model, x, y, _ = problem("regression", dtype=torch.float32)
    for network in (model, Net(lambda m, x: m.body(x), body=model)):
        with torch.inference_mode():
            position = nearby(target := LogPosterior(network, "regression", (x, y)))
            position[2] = 1e30
            values, gradient = target.value_and_grad(position)
        assert not values[2].isfinite()
        expected = by_autograd(model, "regression", x.double(), y, position[:2].clone())
        assert_agree((values[:2], gradient[:2]), expected, 1e-4)


def test_bad_input_is_named():
    model, x, y, _ = problem("classification")
    with pytest.raises(ValueError, match="prior must be one of"):
        LogPosterior(model, "classification", (x, y), prior="cauchy")
    with pytest.raises(TypeError, match="cannot be an iterator"):
        LogPosterior(model, "classification", iter([(x, y)]))
    with pytest.raises(ValueError, match="returns probabilities"):
        LogPosterior(nn.Sequential(model, nn.Softmax(1)), "classification", (x, y))
    with pytest.raises(ValueError, match=r"mixes|batch|other examples"):
        LogPosterior(Net(lambda m, x: m.body(x - x.mean(0)), body=model), "classification", (x, y))
    target = LogPosterior(model, "classification", (x, y + 1))
    with pytest.raises(ValueError, match="outside the 3 classes"):
        target(target.start(1))
    with pytest.raises(ValueError, match=r"must be \[chains, 67\]"):
        target(torch.zeros(67))
