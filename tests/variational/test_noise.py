"""The estimators' expectations, against closed forms."""

import oracle
import pytest
import torch
from torch import nn
from zoo import CASES, Net, mlp

from pylla.linearize import Linearizer
from pylla.variational.noise import NoisyNetwork


def noisy(model, estimator):
    linearizer = Linearizer(model)
    generator = torch.Generator(linearizer.device).manual_seed(0)
    return linearizer, NoisyNetwork(linearizer, estimator, generator)


def square(f):
    return f.square().sum()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("estimator", ["auto", "local"])
def test_without_noise_the_gradient_is_the_models_own(name, estimator, device):
    model, x = CASES[name].build(device=device)
    f, J = oracle.jacobian(model, x)
    linearizer, network = noisy(model, estimator)
    mean = linearizer.vector()
    with linearizer.active():
        value, by_mean, _ = network.gradients(x, square, mean, torch.zeros_like(mean))
    oracle.assert_close(value, square(f))
    oracle.assert_close(by_mean, 2 * torch.einsum("nc,ncp->p", f, J))


def pooled(layer):
    return Net(lambda m, x: m.layer(x).flatten(1).sum(1), layer=layer)


LINEAR_IN_THEIR_WEIGHTS = {
    "flat": (lambda: nn.Linear(3, 2), (3,)),
    "tokens": (lambda: pooled(nn.Linear(3, 1)), (4, 3)),
    "convolution": (lambda: pooled(nn.Conv1d(1, 1, 2)), (1, 5)),
    "twice": (lambda: Net(lambda m, x: m.f(x) + m.f(x), f=nn.Linear(3, 2)), (3,)),
    "also by hand": (lambda: Net(lambda m, x: m.f(x) + x @ m.f.weight.T, f=nn.Linear(3, 2)), (3,)),
}


@pytest.mark.parametrize("name", LINEAR_IN_THEIR_WEIGHTS)
@pytest.mark.parametrize("estimator", ["auto", "pathwise"])
def test_the_gradient_in_the_scales_is_unbiased(name, estimator):
    # E f² = f(μ)² + Σ J² σ², where positive inputs make the positions' correlation count.
    make, shape = LINEAR_IN_THEIR_WEIGHTS[name]
    torch.manual_seed(0)
    model, x = make().double(), torch.rand(6, *shape, dtype=torch.float64) + 0.5
    linearizer, network = noisy(model, estimator)
    scale = 0.5 + torch.rand_like(linearizer.vector())
    with linearizer.active():
        draws = torch.stack([network.gradients(x, square, 0 * scale, scale)[2] for _ in range(400)])
    expected = 2 * scale * oracle.jacobian(model, x)[1].square().sum((0, 1))
    assert ((draws.mean(0) - expected).abs() < 4 * draws.std(0) / 20).all()
    assert draws.mean(0).sum() == pytest.approx(expected.sum(), rel=0.25)


def test_a_local_convolution_has_the_weights_variance_at_each_position():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 2, 2, 1, groups=2, bias=False), nn.Flatten()).double()
    x = torch.randn(1, 2, 3, 3, dtype=torch.float64)
    linearizer, network = noisy(model, "local")
    mean, scale = linearizer.vector(), torch.rand_like(linearizer.vector())
    with linearizer.active():
        value, _, by_scale = network.gradients(x.expand(20_000, -1, -1, -1), square, mean, scale)
    f, J = oracle.jacobian(model, x)
    oracle.assert_close(value / 20_000, square(f) + (J.square() @ scale.square()).sum(), 0.02)
    oracle.assert_close(by_scale / 20_000, 2 * scale * J.square().sum((0, 1)), 0.05)


@pytest.mark.parametrize(
    ("name", "estimator", "expected"),
    [
        ("mlp", "auto", {"0.weight", "2.weight", "4.weight"}),
        ("mlp", "pathwise", set()),
        ("tied", "auto", {"4.weight"}),
        ("conv2d", "auto", {"5.weight"}),
        ("conv2d", "local", {"0.weight", "5.weight"}),
        ("tied transposed", "local", set()),
    ],
)
def test_which_weights_are_local(name, estimator, expected):
    model, x = CASES[name].build()
    linearizer, network = noisy(model, estimator)
    with linearizer.active():
        network.gradients(x, square, linearizer.vector(), linearizer.vector().abs())
    assert network.local == expected


def test_local_noise_has_far_less_variance():
    torch.manual_seed(0)
    model, x = mlp(10, 1).double(), torch.randn(200, 10, dtype=torch.float64)

    def variance(estimator):
        linearizer, network = noisy(model, estimator)
        mean, scale = linearizer.vector(), torch.tensor([1.0] * 10 + [0.0]).double()
        with linearizer.active():
            draws = [network.gradients(x, square, mean, scale)[2][:10] for _ in range(30)]
        return torch.stack(draws).var(0).sum()

    assert variance("auto") < variance("pathwise") / 20
