"""Bayesian optimisation of the Branin function, with a network and its Laplace posterior."""

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from botorch.utils.transforms import unnormalize
from problems import train
from zoo import mlp

import pylla
from pylla.integrations.botorch import PyllaModel

BRANIN = Branin()
SQUARE = torch.tensor([[-1.0, -1.0], [1.0, 1.0]]).double()
START = 6


def network():
    return mlp(2, 32, 32, 1).double()


def regrets(x):
    return BRANIN(unnormalize((x + 1) / 2, BRANIN.bounds))[:, None] - BRANIN.optimal_value


def random_points(seed, count):
    return 2 * torch.rand(count, 2, generator=torch.Generator().manual_seed(seed)).double() - 1


def random_search(seed, budget):
    """The least regret that it finds."""
    return regrets(random_points(seed, budget)).min().item()


def optimise(seed, budget):
    """The same, from the same first points."""
    torch.manual_seed(seed)
    x, model = random_points(seed, budget)[:START], network()
    while len(x) < budget:
        y = -(regrets(x) + BRANIN.optimal_value).sqrt()  # the root tames the steep corners
        y = (y - y.mean()) / y.std()
        train(model, x, y, 150, 1e-2)
        posterior = pylla.FunctionalLaplace(model, "regression", None, 0.01, prior_precision=10)
        posterior.fit((x, y))
        acquisition = LogExpectedImprovement(PyllaModel(posterior), y.max())
        candidate, _ = optimize_acqf(acquisition, SQUARE, 1, 2, 256, options={"maxiter": 15})
        x = torch.cat([x, candidate])
    return regrets(x).min().item()
