from functools import partial

import branin
import oracle
import pytest
import torch
from botorch import acquisition
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from problems import fitted, problem
from zoo import Net, mlp

import pylla
from pylla.integrations.botorch import PyllaModel
from pylla.variational import MeanField

POSTERIORS = {
    **{
        h: partial(pylla.Laplace, subset_of_weights="all", hessian_structure=h)
        for h in ("diag", "kron", "lowrank")
    },
    "last layer": partial(pylla.Laplace, hessian_structure="full"),
    "gp": pylla.FunctionalLaplace,
    "ella": partial(pylla.ELLA, subsample_size=10, n_eigenvalues=8),
    "valla": partial(pylla.VaLLA, inducing_locations="random", num_inducing=4),
}


def surrogate(outputs=1, **options):
    model, x, y, _ = problem("regression", widths=(2, 8, outputs), **options)
    return PyllaModel(fitted(model, "regression", x, y, sigma_noise=0.3)), model, x


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("shape", [(1,), (3,), (2, 3, 1), (23, 2)])
def test_each_set_gets_its_joint_gaussian(outputs, shape, device):
    ours, model, x = surrogate(outputs, device=device)
    X = torch.randn(*shape, 2).double().to(device)
    joint = oracle.lla_covariance(model, "regression", x, X.view(-1, 2), noise=0.3)
    size = shape[-1] * outputs
    blocks = oracle.marginals(joint.reshape(-1, size, X.numel() // 2 // shape[-1], size))
    found, expected = ours.posterior(X), blocks.reshape(*shape[:-1], size, size)
    oracle.assert_close(found.mean, model(X))
    oracle.assert_close(found.distribution.covariance_matrix, expected)
    oracle.assert_close(found.variance.flatten(-2), expected.diagonal(0, -2, -1))
    assert found.rsample(torch.Size([4])).shape == (4, *shape, outputs)


def test_noise_chosen_outputs_and_transforms():
    ours, X = surrogate(3)[0], torch.randn(4, 2, 2).double()
    whole, given = ours.posterior(X), torch.rand(4, 2, 2).double()
    oracle.assert_close(ours.posterior(X, observation_noise=True).variance, whole.variance + 0.09)
    chosen = ours.posterior(X, [2, 0], given)
    oracle.assert_close(chosen.mean, whole.mean[..., [2, 0]])
    oracle.assert_close(chosen.variance, whole.variance[..., [2, 0]] + given)
    weights = torch.tensor([1.0, -2.0, 0.5]).double()
    mixed = ours.posterior(X, posterior_transform=ScalarizedPosteriorTransform(weights))
    oracle.assert_close(
        mixed.variance[..., 0].flatten(), ours.source(X.view(8, 2))[1] @ weights @ weights
    )


def test_a_transform_is_given_the_candidates():
    class LessCost(ScalarizedPosteriorTransform):
        def forward(self, posterior, X=None):
            normal = posterior.distribution
            return type(posterior)(type(normal)(normal.mean - X.sum(-1), normal.covariance_matrix))

    ours, X = surrogate()[0], torch.randn(4, 3, 2).double()
    found = ours.posterior(X, posterior_transform=LessCost(torch.ones(1)))
    oracle.assert_close(found.mean, ours.posterior(X).mean - X.sum(-1, keepdim=True))


def test_a_heteroscedastic_models_own_noise():
    model = Net(lambda m, x: (m.f(x), m.g(x).exp()), f=mlp(2, 4, 1), g=mlp(2, 1)).double()
    x = torch.randn(6, 2).double()
    ours = PyllaModel(fitted(model, "heteroscedastic_gaussian", x, x[:, :1]))
    added = ours.posterior(x, observation_noise=True).variance - ours.posterior(x).variance
    oracle.assert_close(added, model(x)[1])


@pytest.mark.parametrize("name", POSTERIORS)
def test_every_posterior_is_joint_and_differentiable(name):
    model, x, y, _ = problem("regression", widths=(2, 8, 1))
    posterior = POSTERIORS[name](model, "regression")
    posterior.fit((x, y), **({"iterations": 1} if name == "valla" else {}))
    ours, X = PyllaModel(posterior), torch.randn(2, 3, 2).double().requires_grad_()
    found = ours.posterior(X).distribution.covariance_matrix
    oracle.assert_close(found[1], posterior(X[1], joint=True)[1])
    sampler = SobolQMCNormalSampler(torch.Size([4]), seed=0)
    assert torch.autograd.gradcheck(lambda X: sampler(ours.posterior(X)), X, fast_mode=True)
    assert not posterior.enable_backprop
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "q"),
    [
        *((name, 1) for name in ("ProbabilityOfImprovement", "UpperConfidenceBound")),
        *((name, 1) for name in ("ExpectedImprovement", "LogExpectedImprovement")),
        *((name, 2) for name in ("qProbabilityOfImprovement", "qUpperConfidenceBound")),
        *((name, 2) for name in ("qExpectedImprovement", "qLogExpectedImprovement")),
        ("qLogNoisyExpectedImprovement", 2),
    ],
)
def test_optimize_acqf_climbs_from_its_starts(name, q):
    ours, _, x = surrogate()
    sampler = {"sampler": SobolQMCNormalSampler(torch.Size([64]), seed=0)} if q > 1 else {}
    starts = branin.random_points(0, 2 * q).view(2, q, 2) / 2
    best = 2.0 if "Confidence" in name else ours.posterior(starts).mean.max()  # or β
    function = getattr(acquisition, name)(ours, x if "Noisy" in name else best, **sampler)
    candidates, value = optimize_acqf(
        function, branin.SQUARE, q, 2, batch_initial_conditions=starts, options={"maxiter": 8}
    )
    assert candidates.shape == (q, 2)
    assert value > function(starts).max() + 1e-3


def test_a_posterior_made_of_draws():
    model, x, y, _ = problem("regression", widths=(2, 8, 1))
    posterior = MeanField(model, "regression")
    posterior.fit((x, y), iterations=1)
    X = torch.randn(2, 3, 2).double().requires_grad_()
    found = PyllaModel(posterior).posterior(X).distribution.covariance_matrix
    oracle.assert_close(found[1], posterior(X[1], joint=True)[1])
    assert torch.autograd.grad(found.sum(), X)[0].all()


def test_a_float32_network_takes_float64_candidates():
    ours, model, x = surrogate(dtype=torch.float32)
    X = torch.randn(3, 2).double()
    found = ours.posterior(X).distribution.covariance_matrix
    assert found.dtype == torch.float64
    expected = oracle.lla_covariance(model, "regression", x, X, noise=0.3)
    oracle.assert_close(found, expected.view(3, 3), 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_set_that_repeats_a_candidate_can_be_sampled():
    torch.manual_seed(0)
    draws = surrogate()[0].posterior(torch.ones(2, 2).double()).rsample(torch.Size([50]))
    assert draws[:, 0].std() > 100 * (draws[:, 0] - draws[:, 1]).std()


@pytest.mark.filterwarnings("ignore")
def test_it_beats_random_search_on_branin():
    assert branin.optimise(0, 20) < branin.random_search(0, 20)


def test_bad_input():
    model, x, y, _ = problem("classification")
    with pytest.raises(ValueError, match="got classification"):
        PyllaModel(fitted(model, "classification", x, y))
    with pytest.raises(TypeError, match="got Sequential"):
        PyllaModel(model)
    with pytest.raises(RuntimeError, match="has not been fitted"):
        PyllaModel(pylla.Laplace(model, "regression")).posterior(x)
    with pytest.raises(ValueError, match=r"got \[2\]"):
        surrogate()[0].posterior(torch.ones(2))
