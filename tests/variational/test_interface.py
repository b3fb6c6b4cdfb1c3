import copy

import oracle
import pytest
import torch
import torch.nn.functional as F
from problems import LIKELIHOODS, fitted, problem
from torch import nn
from zoo import CASES, Net, mlp

import pylla
from pylla.variational import GaussianDropout, MeanField, SparseVariationalDropout

KINDS = [MeanField, GaussianDropout, SparseVariationalDropout]


def quick(kind, model, likelihood, x, y, **options):
    posterior = kind(model, likelihood, **options)
    posterior.fit((x, y), iterations=3)
    return posterior


def shapes(found):
    return [(t.shape, t.dtype, t.device) for t in (found if type(found) is tuple else [found])]


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_predictions_have_laplaces_shapes(likelihood, device):
    model, x, y, x_test = problem(likelihood, dtype=torch.float32, device=device)
    posterior, la = quick(MeanField, model, likelihood, x, y), fitted(model, likelihood, x, y)
    calls = [
        lambda p: p(x_test),
        lambda p: p(x_test, "nn", link_approx="mc", n_samples=4),
        lambda p: p(x_test, diagonal_output=True, n_samples=4),
        lambda p: p(x_test, joint=likelihood == "regression", n_samples=4),
        lambda p: p.predictive_moments(x_test),
        lambda p: p.predictive_moments(x_test, joint=True),
        lambda p: p.functional_samples(x_test, n_samples=4, joint=True),
        lambda p: p.predictive_samples(x_test, n_samples=4),
    ]
    for call in calls:
        assert shapes(call(posterior)) == shapes(call(la))


def test_a_linear_models_moments_are_the_closed_form():
    model, x, y, x_test = problem("regression", widths=(4, 2))
    posterior = quick(MeanField, model, "regression", x, y, prior_precision=1.0)
    mean, covariance = posterior.predictive_moments(x_test, joint=True, n_samples=3000)
    J = oracle.jacobian(model, x_test)[1].flatten(0, 1)
    oracle.assert_close(mean, J @ posterior.mean, 0.02)
    oracle.assert_close(covariance, J * posterior.posterior_variance @ J.T, 0.08)


def test_probabilities_average_the_weights_draws():
    model, x, y, x_test = problem("classification")
    posterior = quick(MeanField, model, "classification", x, y, prior_precision=1.0, seed=3)
    other, expected = copy.deepcopy(model), 0
    for vector in posterior.sample(5, torch.Generator().manual_seed(3)):
        nn.utils.vector_to_parameters(vector, other.parameters())
        expected += other(x_test).softmax(1) / 5
    oracle.assert_close(posterior(x_test, n_samples=5), expected)
    oracle.assert_close(posterior(x_test[2:3], n_samples=5), expected[2:3])
    assert not posterior.functional_samples(x_test).equal(posterior.functional_samples(x_test))


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_and_torchs_generator_are_left_as_found(kind):
    model, x = CASES["batch norm"].build()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    parameters = list(model.parameters())
    with torch.inference_mode():
        posterior = quick(kind, model, "classification", x, torch.arange(5) % 3)
        posterior(x, n_samples=2)
    assert not posterior.mean_model()[0].weight.equal(model[0].weight)
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    assert all(
        p is q and p.grad is None for p, q in zip(model.parameters(), parameters, strict=True)
    )
    assert model.training
    assert torch.get_rng_state().equal(random)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (MeanField, {}),
        (MeanField, {"prior_precision": 3.0, "prior_mean": torch.tensor(0.1)}),
        (GaussianDropout, {"rate": 0.1, "adaptive": True, "subset_of_weights": "last_layer"}),
        (SparseVariationalDropout, {"threshold": -4.0, "estimator": "local", "seed": 5}),
    ],
)
def test_a_loaded_posterior_predicts_and_fits_the_same(kind, options, tmp_path):
    model, x, y, x_test = problem("regression")
    posterior = quick(kind, model, "regression", x, y, **options)
    posterior.save(tmp_path / "posterior")
    loaded = pylla.load(tmp_path / "posterior", model)
    assert type(loaded) is kind
    for _ in range(2):
        assert all(map(torch.equal, loaded(x_test), posterior(x_test)))
        assert loaded.sigma_noise == posterior.sigma_noise
        loaded.fit((x, y), iterations=3)


def test_other_likelihoods_and_mappings():
    torch.manual_seed(0)
    x, y = torch.randn(12, 4), torch.rand(12, 2)
    model = Net(lambda m, x: (m.a(x), F.softplus(m.b(x))), a=nn.Linear(4, 2), b=nn.Linear(4, 2))
    mean, own, spread = quick(MeanField, model, "heteroscedastic_gaussian", x, y)(x)
    oracle.assert_close(mean, model(x)[0], 0.2)
    oracle.assert_close(own, model(x)[1], 0.2)
    assert spread.shape == (12, 2, 2)
    model = Net(lambda m, x: m.body(x["features"]), body=mlp(4, 5, 2))
    posterior = MeanField(model, "bernoulli")
    posterior.fit([{"features": x, "labels": y}], iterations=3)
    oracle.assert_close(posterior({"features": x}), model.body(x).sigmoid(), 0.1)


def test_positions_count_as_rows():
    model, x, y, x_test = problem("regression", widths=(4, 2))
    options = {"prior_precision": 1.0, "estimator": "pathwise"}
    flat = quick(MeanField, model, "regression", x, y, **options)
    folded = MeanField(model, "regression", class_axis=-1, **options)
    folded.fit((x.view(4, 3, 4), y.view(4, 3, 2)), iterations=3)
    assert folded.fit_history_["objective"][0] / 3 == pytest.approx(
        flat.fit_history_["objective"][0], rel=0.3
    )
    oracle.assert_close(folded.sigma_noise, flat.sigma_noise, 0.02)
    mean, covariance = folded(x_test[None])
    assert (mean.shape, covariance.shape) == ((1, 5, 2), (1, 5, 2, 2))
    oracle.assert_close(covariance[0], folded(x_test)[1])


def test_a_hugging_face_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"dim": 8, "hidden_dim": 8, "n_heads": 2, "n_layers": 1, "vocab_size": 9}
    torch.manual_seed(0)
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    x = {"input_ids": torch.randint(9, (6, 4)), "attention_mask": torch.ones(6, 4).long()}
    posterior = MeanField(
        model,
        "classification",
        prior_precision=1e12,
        prior_mean=nn.utils.parameters_to_vector(model.parameters()),
    )
    posterior.fit(x | {"labels": torch.arange(6) % 2}, iterations=2)
    oracle.assert_close(posterior(x, n_samples=2), model.eval()(**x).logits.softmax(1), 1e-4)


def test_predictions_can_be_differentiated_in_the_inputs():
    model, x, y, x_test = problem("regression")
    posterior = quick(MeanField, model, "regression", x, y, enable_backprop=True)
    assert torch.autograd.gradcheck(
        lambda x: posterior(x, n_samples=3), x_test[:1].requires_grad_()
    )
    posterior.enable_backprop = False
    assert not posterior(x_test.requires_grad_())[0].requires_grad


def test_a_failed_fit_leaves_the_earlier_one_and_a_changed_model_is_refused():
    model, x, y, x_test = problem("regression", dtype=torch.float32)
    posterior = quick(MeanField, model, "regression", x, y)
    before = posterior(x_test)
    with pytest.raises(FloatingPointError, match="lower lr"):
        posterior.fit((x, y), iterations=40, lr=1e4)
    with pytest.raises(ValueError, match="NaN"):
        posterior.fit((x, y / 0))
    assert all(map(torch.equal, posterior(x_test), before))
    model[0].bias.data += 1
    with pytest.raises(RuntimeError, match="has changed since the fit"):
        posterior(x_test)


@pytest.mark.parametrize(
    ("kind", "options", "fit", "call", "message"),
    [
        (MeanField, {"estimator": "flipout"}, {}, {}, "estimator"),
        (MeanField, {"prior_mean": 0.0}, {}, {}, "needs prior_precision"),
        (MeanField, {"prior_precision": torch.ones(3)}, {}, {}, "3 entries"),
        (MeanField, {"prior_precision": 1, "prior_mean": torch.ones(3)}, {}, {}, "prior_mean"),
        (MeanField, {}, {"lr": 0}, {}, "lr"),
        (MeanField, {}, {"batch_size": 0}, {}, "batch_size"),
        (MeanField, {}, {}, {"pred_type": "glm"}, "pred_type"),
        (MeanField, {}, {}, {"link_approx": "bridge"}, "link_approx"),
        (MeanField, {}, {}, {"n_samples": 1}, "at least 2"),
        (GaussianDropout, {"rate": 1}, {}, {}, "rate"),
        (GaussianDropout, {"rate": 0.6, "adaptive": True}, {}, {}, "0.5"),
        (SparseVariationalDropout, {"threshold": torch.nan}, {}, {}, "threshold"),
    ],
)
def test_bad_arguments_are_named(kind, options, fit, call, message):
    model, x, y, x_test = problem("regression")

    def run():
        posterior = kind(model, "regression", **options)
        posterior.fit((x, y), iterations=0, **fit)
        posterior(x_test, **call)

    with pytest.raises(ValueError, match=message):
        run()
