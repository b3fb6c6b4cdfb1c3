from itertools import pairwise

import pytest
import torch
from gp_problems import regression, scaled
from gpytorch.kernels import RBFKernel, RQKernel, ScaleKernel
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from torch.testing import assert_close

from pylla.gp import GPRegressor
from pylla.gp.covariances import InfiniteWidthKernel, WhiteNoiseKernel
from pylla.gp.functions import Covariance

X = regression(5)[0]


class Doubled(RBFKernel):
    def forward(self, x1, x2, **params):
        return 2 * super().forward(x1, x2, **params)


@pytest.mark.parametrize(
    "build",
    [
        RBFKernel,
        RQKernel,
        Doubled,
        lambda: scaled(RQKernel(ard_num_dims=2), length=[0.5, 2.0]),
        lambda: scaled(RBFKernel(active_dims=[1])),
        lambda: ScaleKernel(scaled()),
    ],
)
def test_a_kernel_gives_gpytorchs_values_and_gradients(build):
    covariance, x = Covariance(build()), (X + 1e5).requires_grad_()
    covariance.prepare(x.device)
    kernel, results = covariance.function, []
    for parts in (
        [covariance(x, x), covariance(x, x[:2] + 0.5), covariance.diagonal(x)],
        [kernel(x).to_dense(), kernel(x, x[:2] + 0.5).to_dense(), kernel(x, diag=True)],
    ):
        total = sum(part.sin().sum() for part in parts)
        results.append([parts, torch.autograd.grad(total, [x, *kernel.parameters()])])
    assert_close(*results)


def test_white_noise_is_scikit_learns():
    (x, y), x_test, white = regression(), X + 1, ScaleKernel(WhiteNoiseKernel()).double()
    white.outputscale = 0.25
    peer = GaussianProcessRegressor(1.5 * RBF(0.8) + WhiteKernel(0.25), alpha=0.01, optimizer=None)
    mean, spread = map(torch.tensor, peer.fit(x, y).predict(x_test, return_std=True))
    gp = GPRegressor(scaled() + white, sigma_noise=0.1).fit(x, y, max_iterations=0)
    assert_close(gp(x_test), (mean[:, None], spread[:, None, None] ** 2))


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_wide_networks_have_the_infinite_width_kernels(activation):
    generator, x = torch.Generator().manual_seed(0), torch.cat([X, -X[:1]]).float()
    covariance, tangent, widths = 0, 0, (2, 500, 500, 1)
    for _ in range(draws := 20):
        hidden, layers = x, []
        for fan_in, width in pairwise(widths):
            rows = torch.cat([hidden * (1.5 / fan_in) ** 0.5, torch.full((6, 1), 0.3**0.5)], 1)
            out = rows @ torch.randn(fan_in + 1, width, generator=generator, requires_grad=True)
            layers.append((rows.detach(), out))
            hidden = getattr(torch, activation)(out)
        covariance += layers[-1][0] @ layers[-1][0].T / draws  # given the hidden layers
        slopes = torch.autograd.grad(out.sum(), [out for _, out in layers])
        for (rows, _), slope in zip(layers, slopes, strict=True):
            tangent += (rows @ rows.T) * (slope @ slope.T) / draws
    for expected, option in ((covariance, False), (tangent, True)):
        kernel = InfiniteWidthKernel(2, activation, 1.5, 0.3, tangent=option)
        found = kernel(x.double()).to_dense()
        assert (found - expected).norm() < 0.06 * expected.norm()
        assert_close(kernel(x.double(), diag=True), found.diagonal(), rtol=1e-12, atol=0)


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_one_hidden_layer_is_an_integral_over_its_weights(activation):
    grid = torch.linspace(-7, 7, 1000, dtype=torch.float64)
    weights, x = torch.cartesian_prod(grid, grid), X[:3, :1]
    mass = (-0.5 * weights.square().sum(1)).softmax(0)
    rows = torch.cat([x * 1.5**0.5, torch.full_like(x, 0.3**0.5)], 1)
    hidden = getattr(torch, activation)(inputs := (rows @ weights.T).requires_grad_())
    (slopes,) = torch.autograd.grad(hidden.sum(), inputs)
    covariance = 1.5 * (hidden * mass) @ hidden.T + 0.3
    tangent = covariance + 1.5 * (slopes * mass) @ slopes.T * (rows @ rows.T)
    for expected, option in ((covariance, False), (tangent, True)):
        found = InfiniteWidthKernel(1, activation, 1.5, 0.3, tangent=option)(x).to_dense()
        assert_close(found, expected, rtol=3e-3, atol=0)  # the grid meets a step


@pytest.mark.parametrize("tangent", [False, True])
def test_the_relu_kernel_has_gradients_where_inputs_coincide(tangent):
    kernel = InfiniteWidthKernel(2, tangent=tangent)
    assert torch.autograd.gradcheck(lambda x: kernel(x).to_dense(), X.clone().requires_grad_())
    gp = GPRegressor(kernel).fit(*regression(), max_iterations=0)
    before = gp.log_marginal_likelihood()
    assert gp.fit(*regression()).log_marginal_likelihood() > before + 1
