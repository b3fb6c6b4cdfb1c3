import math

import oracle
import pytest
import torch
from problems import fitted, problem
from torch import nn
from zoo import Net, mlp

from pylla import GaussianLikelihood


def test_bernoulli():
    model, x, _, x_test = problem("regression")
    la = fitted(model, "bernoulli", x, torch.rand(12, 3))
    f, J = oracle.jacobian(model, x)
    precision = torch.einsum("ncp,nc,ncq->pq", J, f.sigmoid() * (1 - f.sigmoid()), J) + torch.eye(
        67
    )
    variance = oracle.marginals(oracle.joint_covariance(model, x_test, precision)).diagonal(0, 1, 2)
    oracle.assert_close(la(x_test), (model(x_test) / (1 + math.pi / 8 * variance).sqrt()).sigmoid())
    with pytest.raises(ValueError, match="link_approx"):
        la(x_test, link_approx="bridge")


@pytest.mark.parametrize("structure", ["full", "gp"])
@pytest.mark.parametrize("joined", [False, True])
def test_heteroscedastic(structure, joined):
    def forward(m, x):
        pair = m.mean(x), m.spread(x).exp()
        return torch.cat(pair, 1) if joined else pair

    mean, x, y, x_test = problem("regression")
    model = Net(forward, mean=mean, spread=nn.Linear(4, 3).double())
    la = fitted(model, "heteroscedastic_gaussian", x, y, structure)
    (f, J), noise = oracle.jacobian(mean, x), model.spread(x).exp().detach()
    precision = torch.einsum("ncp,nc,ncq->pq", J, 1 / noise, J) + torch.eye(67)
    expected = oracle.marginals(oracle.joint_covariance(mean, x_test, precision))
    torch.testing.assert_close(la(x_test), (mean(x_test), model.spread(x_test).exp(), expected))
    oracle.assert_close(la.log_likelihood, oracle.log_likelihood("regression", f, y, noise.sqrt()))
    assert la.functional_samples(x_test, n_samples=2).shape == (2, 5, 3)


def test_a_known_noise_for_each_output():
    model, x, y, _ = problem("regression")
    noise, (f, J) = torch.tensor([0.1, 1, 3]).double(), oracle.jacobian(model, x)
    la = fitted(model, GaussianLikelihood(sigma_noise=noise), x, y)
    oracle.assert_close(la.H, torch.einsum("ncp,c,ncq->pq", J, noise**-2, J))
    oracle.assert_close(la.log_likelihood, oracle.log_likelihood("regression", f, y, noise))


@pytest.mark.parametrize("structure", ["full", "gp"])
def test_rewards_from_preferences(structure):
    torch.manual_seed(0)
    model = Net(lambda m, x: m.body(x).flatten(1), body=mlp(3, 6, 1)).double()
    pairs, y, items = torch.randn(9, 2, 3).double(), torch.arange(9) % 2, torch.randn(4, 3).double()
    la = fitted(model, "reward_modeling", pairs, y, structure)
    expected = oracle.marginals(oracle.lla_covariance(model, "classification", pairs, items))
    torch.testing.assert_close(la(items), (model(items), expected))
    oracle.assert_close(la(pairs, fitting=True), fitted(model, "classification", pairs, y)(pairs))
