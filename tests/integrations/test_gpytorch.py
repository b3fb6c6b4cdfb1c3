import gpytorch
import oracle
import pytest
import torch
from botorch.models import SingleTaskGP
from problems import fitted, problem
from zoo import CASES

from pylla.integrations.gpytorch import NTKKernel

SHAPES = [((), ()), ((2,), ()), ((2,), (2,)), ((2, 1), (3,))]


def features(model, x):
    """[..., N·C, P]."""
    J = oracle.jacobian(model, x.reshape(-1, x.shape[-1]))[1]
    return J.reshape(*x.shape[:-2], -1, J.shape[-1])


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_batches_diagonals_and_slices(outputs, left, right, device):
    model = problem("regression", widths=(4, 5, outputs), device=device)[0]
    x1, x2 = (torch.randn(*batch, 3, 4).double().to(device) for batch in (left, right))
    kernel, J1, J2 = NTKKernel(model), features(model, x1), features(model, x2)
    for lazy, expected in ((kernel(x1, x2), J1 @ J2.mT), (kernel(x1), J1 @ J1.mT)):
        assert lazy.shape == expected.shape
        oracle.assert_close(lazy[..., outputs:, :].to_dense(), expected[..., outputs:, :])
        oracle.assert_close(lazy.diagonal(), expected.diagonal(0, -2, -1))
        oracle.assert_close(lazy.to_dense(), expected)
    oracle.assert_close(kernel(x1, diag=True), J1.square().sum(-1))


def test_gradients_reach_each_input_even_if_the_two_are_equal():
    model, x, _, _ = problem("regression", rows=2, widths=(2, 3, 2))
    kernel, x1, x2 = NTKKernel(model), x.clone().requires_grad_(), x.clone().requires_grad_()
    assert torch.autograd.gradcheck(kernel.forward, (x1, x2), fast_mode=True)
    assert torch.autograd.gradcheck(lambda x: kernel(x, diag=True), x1, fast_mode=True)


class GP(gpytorch.models.ExactGP):
    def __init__(self, network, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.covariance = gpytorch.kernels.ScaleKernel(NTKKernel(network))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.covariance(x))


def test_an_exact_gp_trains_its_own_parameters_and_is_linearised_laplace():
    model, x, y, x_test = problem("regression", widths=(4, 8, 1))
    gp = GP(model.eval(), x, y[:, 0]).double().train()
    assert not model.training
    assert len(list(gp.parameters())) == 2
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)
    evidence(gp(x), y[:, 0]).backward()
    torch.optim.SGD(gp.parameters(), 1, maximize=True).step()
    assert all(p.grad != 0 for p in gp.parameters())
    assert all(p.grad is None for p in model.parameters())
    noise, prior = gp.likelihood.noise.detach().sqrt(), 1 / gp.covariance.outputscale.detach()
    la = fitted(model, "regression", x, y, sigma_noise=noise, prior_precision=prior)
    oracle.assert_close(gp.eval()(x_test).covariance_matrix, la(x_test, joint=True)[1], 1e-7)


@pytest.mark.filterwarnings("ignore")
def test_botorchs_gp_takes_it():
    model, x, y, x_test = problem("regression", widths=(4, 8, 1))
    options = {"covar_module": NTKKernel(model), "outcome_transform": None}
    gp = SingleTaskGP(x, y, torch.full_like(y, 0.09), **options)
    found = gp.posterior(x_test[:, None].requires_grad_()).variance
    oracle.assert_close(found, fitted(model, "regression", x, y, sigma_noise=0.3)(x_test)[1], 1e-7)


def test_tokens():
    model, x = CASES["embedding"].build(rows=3)
    J = oracle.jacobian(model, x)[1].flatten(0, 1)
    oracle.assert_close(NTKKernel(model)(x).to_dense(), J @ J.T)


def test_images_and_bad_input():
    model, x = CASES["conv2d"].build(rows=3)
    J, kernel = oracle.jacobian(model, x)[1].flatten(0, 1), NTKKernel(model, x.shape[1:])
    oracle.assert_close(kernel(x.flatten(1)).to_dense(), J @ J.T)
    assert kernel(x.flatten(1)[:0], x.flatten(1)).to_dense().shape == (0, 9)
    with pytest.raises(ValueError, match="have 6 features"):
        kernel(x[:, 0, 0]).to_dense()
    with pytest.raises(ValueError, match="last_dim_is_batch"):
        kernel.forward(x, x, last_dim_is_batch=True)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        NTKKernel(torch.tanh)
