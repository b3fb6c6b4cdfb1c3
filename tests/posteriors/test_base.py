"""What holds for every posterior."""

import copy
from functools import partial

import oracle
import pytest
import torch
from problems import problem
from zoo import CASES, Net, mlp

from pylla import ELLA, FunctionalLaplace, Laplace, VaLLA


class QuickVaLLA(VaLLA):
    def __init__(self, model, likelihood, **options):
        super().__init__(model, likelihood, "kmeans", 4, **options)

    def fit(self, data):
        super().fit(data, iterations=3)


KINDS = {
    "gp": FunctionalLaplace,
    "valla": QuickVaLLA,
    "ella": partial(ELLA, subsample_size=6, n_eigenvalues=4),
    **{
        name: partial(Laplace, subset_of_weights="all", hessian_structure=name)
        for name in ("diag", "kron", "ekfac", "full", "lowrank")
    },
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.mark.parametrize("name", ["long tokens", "lstm"])
def test_freezing_or_reloading_the_model_after_the_fit_changes_nothing(kind, name):
    model, x = CASES[name].build(9)
    posterior = kind(model, "classification")
    posterior.fit((x, torch.arange(9) % 3))
    before = posterior(x)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    model.requires_grad_(False)
    torch.testing.assert_close(posterior(x), before)
    assert not any(p.requires_grad for p in model.parameters())


def test_a_posterior_can_be_copied(kind):
    model, x = CASES["routed"].build(9)
    posterior = kind(model, "classification")
    posterior.fit((x, torch.arange(9) % 3))
    posterior.prior_precision = torch.zeros((), requires_grad=True).exp()
    torch.testing.assert_close(copy.deepcopy(posterior)(x), posterior(x))


def test_dense_jacobians_give_the_same_covariance(kind):
    model, x, y, x_test = problem("regression")
    posterior, J = kind(model, "regression"), oracle.jacobian(model, x_test)[1]
    posterior.fit((x, y))
    oracle.assert_close(posterior.functional_variance(J), posterior(x_test)[1])
    oracle.assert_close(posterior.functional_covariance(J), posterior(x_test, joint=True)[1])


@pytest.mark.parametrize("options", [{}, {"joint": True}, {"diagonal_output": True}], ids=str)
def test_predictions_are_differentiable_on_request(kind, options):
    model, x = CASES["conv2d"].build(10)
    posterior = kind(model, "regression", enable_backprop=True)
    posterior.fit((x[:8], torch.randn(8, 3)))
    x = x[8:].clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: posterior(x, **options), x, fast_mode=True)
    posterior.enable_backprop = False
    assert not any(part.requires_grad for part in posterior(x))


def test_ignored_rows_are_left_out(kind):
    model, x, y, x_test = problem("classification", 24)
    found = []
    for garbage in (0.0, 100.0):
        inputs = torch.cat([torch.full_like(x[:3], garbage), x])
        posterior = kind(
            model, "classification", **({"subsample_size": 24} if kind is KINDS["ella"] else {})
        )
        data = inputs, torch.cat([torch.full((3,), -100), y])
        posterior.fit(data, **({"balanced": True} if kind is KINDS["ella"] else {}))
        found.append(posterior(x_test))
    torch.testing.assert_close(*found)


def test_a_model_that_returns_probabilities_is_refused(kind):
    model, x, y, _ = problem("classification")
    with pytest.raises(ValueError, match="returns probabilities"):
        kind(model.append(torch.nn.Softmax(1)), "classification").fit((x, y))


def test_prediction_needs_a_fit(kind):
    model, x, *_ = problem("regression")
    with pytest.raises(RuntimeError, match="call fit"):
        kind(model, "regression")(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.neg_(),
        lambda w: w.mul_(2),
        lambda w: w[0].zero_(),
        lambda w: w.copy_(w.flip(0)),
        lambda w: w.copy_(w.flip(1)),
    ],
)
def test_changed_weights_are_noticed(kind, change):
    model, x, y, _ = problem("regression")
    posterior, saved = kind(model, "regression"), copy.deepcopy(model.state_dict())
    posterior.fit((x, y))
    before = posterior(x)
    change(model[0].weight.data)
    with pytest.raises(RuntimeError, match=r"'0\.weight' has changed"):
        posterior(x)
    model.load_state_dict(saved)
    torch.testing.assert_close(posterior(x), before, rtol=0, atol=0)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_fit_leaves_the_earlier_one(kind, error):
    model, x, y, x_test = problem("regression")
    posterior = kind(model, "regression")
    posterior.fit((x, y))
    before = posterior(x_test)

    def failing():
        yield x[:6], y[:6]
        if error is KeyboardInterrupt:
            raise KeyboardInterrupt
        yield x[6:], y[6:] / 0

    with pytest.raises(error):
        posterior.fit(failing())
    torch.testing.assert_close(posterior(x_test), before, rtol=0, atol=0)
    assert model.training


def test_the_model_is_left_as_found(kind):
    model, x = CASES["batch norm"].build(9)
    before, random = copy.deepcopy(model), torch.get_rng_state()
    posterior = kind(model, "classification")
    posterior.fit((x, torch.arange(9) % 3))
    posterior(x)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    assert random.equal(torch.get_rng_state())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_same_seed_gives_the_same_answer_in_any_mode(kind, context):
    model, x, y, x_test = problem("regression")
    plain = kind(model, "regression", sigma_noise=0.5)
    plain.fit((x, y))
    with context():
        other = kind(model, "regression", sigma_noise=0.5)
        other.fit((x + 0, y + 0))
        found = other(x_test + 0)
    torch.testing.assert_close(found, plain(x_test), rtol=0, atol=0)


def test_shapes_and_dtype(kind):
    model, x, y, x_test = problem("regression", dtype=torch.float32)
    posterior = kind(model, "regression")
    posterior.fit((x.double(), y))
    mean, covariance = posterior(x_test)
    assert (mean.shape, covariance.shape, covariance.dtype) == ((5, 3), (5, 3, 3), torch.float32)
    variance = posterior(x_test, diagonal_output=True)[1]
    torch.testing.assert_close(variance, covariance.diagonal(0, 1, 2))
    assert [part.shape for part in posterior(x_test, joint=True)] == [(15,), (15, 15)]
    assert (posterior.n_data, posterior.n_outputs, posterior.n_params) == (12, 3, 67)


@pytest.mark.parametrize(
    "options",
    [
        {"prior_precision": 0},
        {"prior_precision": torch.ones(2)},
        {"sigma_noise": float("nan")},
        {"sigma_noise": 0.5},
        {"temperature": -1},
        {"prior_mean": torch.ones(2)},
        {"backend": object},
        {"memory_budget": 0},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kind(problem("classification")[0], "classification", **options)


@pytest.mark.parametrize(
    "options", [{"pred_type": "?"}, {"link_approx": "?"}, {"n_samples": 0, "link_approx": "mc"}]
)
def test_a_bad_prediction_argument_is_named(kind, options):
    model, x, y, _ = problem("classification")
    posterior = kind(model, "classification")
    posterior.fit((x, y))
    with pytest.raises(ValueError, match=next(iter(options))):
        posterior(x, **options)


@pytest.mark.parametrize("rows", [6, 50])  # the exact GP works in function space, then in weights
def test_a_model_that_detaches_its_output_is_refused(kind, rows):
    model = Net(lambda m, x: m.f(x).detach(), f=mlp(7, 2))
    with pytest.raises(ValueError, match="depends on none"):
        kind(model, "regression").fit(torch.randn(rows, 9).split(7, 1))


def test_a_classifier_with_one_logit_is_refused(kind):
    with pytest.raises(ValueError, match="two logits"):
        kind(mlp(3, 1), "classification").fit((torch.randn(9, 3), torch.zeros(9).long()))
