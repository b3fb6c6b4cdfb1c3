"""Posteriors over half-precision and mixed-precision models, and `model_precision`."""

import copy

import exact
import oracle
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from precision_checks import (
    HALF_DTYPES,
    MemoryRecorder,
    ProductRecorder,
    compute_expected_jacobian,
    compute_relative_error,
)
from torch import nn
from torch._subclasses import FakeTensorMode
from zoo import Net, mlp

import pylla
from pylla.samplers import LogPosterior
from pylla.variational import GaussianDropout, MeanField, SparseVariationalDropout

BF16 = torch.bfloat16
LAST_LAYER_STRUCTURES = ["diag", "kron", "ekfac", "full", "lowrank", "gp"]


def create_problem(dtype, device, class_count=3):
    torch.manual_seed(0)
    x, y = torch.randn(12, 4).to(device, dtype), torch.arange(12, device=device) % class_count
    return mlp(4, 8, 6, class_count).to(device, dtype).eval(), x, y


def fit_classifier(structure, model, x, y, subset="all", **options):
    return exact.fit(structure, model, "classification", (x, y), subset, **options)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("structure", exact.STRUCTURES)
def test_all_weights_match_the_float32_model(structure, dtype, device):
    model, x, y = create_problem(dtype, device)
    actual = fit_classifier(structure, model, x, y).predictive_moments(x)
    expected = fit_classifier(structure, copy.deepcopy(model).float(), x, y).predictive_moments(x)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("structure", exact.STRUCTURES)
def test_a_frozen_half_precision_backbone_gives_its_native_features(structure, device):
    model, x, y = create_problem(BF16, device)
    backbone, head = model[:2].requires_grad_(False), model[2:].float()
    mixed = Net(lambda m, x: m.head(m.backbone(x).float()), backbone=backbone, head=head)
    posterior = fit_classifier(structure, mixed, x, y)
    if structure == "valla":  # its inducing inputs are those of the backbone
        assert posterior.inducing_locations.dtype == torch.float32
        assert compute_relative_error(posterior.predictive_moments(x)[0], mixed(x)) < 1e-6
        return
    expected = fit_classifier(structure, head, backbone(x), y).predictive_moments(backbone(x))
    torch.testing.assert_close(posterior.predictive_moments(x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("structure", LAST_LAYER_STRUCTURES)
def test_a_last_layer_has_native_means_and_unrounded_gradients(
    structure, dtype, class_count, device
):
    model, x, y = create_problem(dtype, device, class_count)
    posterior = fit_classifier(structure, model, x, y, "last_layer", prior_precision=1e-4)
    mean, covariance = posterior.predictive_moments(x)
    assert mean.equal(model(x).float())
    if structure in ("full", "gp"):  # a rounded Hessian root would lose its null space
        J = compute_expected_jacobian(model[-1], model[:-1](x).detach())
        hessian = oracle.output_hessian("classification", mean.double())
        ggn = J.flatten(0, 1).T @ (hessian @ J).flatten(0, 1)
        expected = J @ (ggn + 1e-4 * torch.eye(len(ggn), device=device)).inverse() @ J.mT
        centre = torch.eye(class_count, dtype=torch.float64, device=device) - 1 / class_count
        assert compute_relative_error(covariance, expected) < 1e-5
        assert compute_relative_error(centre @ covariance.double(), centre @ expected) < 1e-2


def test_a_warm_last_layer_prediction_is_one_native_pass(device):
    model, x, y = create_problem(BF16, device)
    posterior = fit_classifier("diag", model, x, y, "last_layer")
    posterior(x)
    with ProductRecorder() as recorder:
        posterior(x)
    assert recorder.formats.count(BF16) == 3
    assert recorder.formats[:3] == [BF16] * 3


@pytest.mark.parametrize(
    "tail",
    [
        lambda f: 3 * (f / 3).tanh(),
        lambda f: f.float() / 0.7,
        lambda f: f.half(),
        lambda f: f.mul_(1.3),
        lambda f: f.flip(1).float(),
    ],
    ids=["soft cap", "temperature", "cast", "in place", "flip"],
)
def test_operations_after_the_last_layer(tail, device):
    body, x, _ = create_problem(BF16, device)
    model = Net(lambda m, x: tail(m.body(x)), body=body)
    posterior = exact.fit("full", model, "regression", (x, model(x).detach()), "last_layer")
    mean, covariance = posterior.predictive_moments(x)
    assert mean.equal(model(x).float())
    head, features = Net(lambda m, x: tail(m.head(x)), head=body[-1]), body[:-1](x).detach()
    J = compute_expected_jacobian(head, features)
    rows = J.flatten(0, 1)
    expected = J @ (rows.T @ rows + torch.eye(J.shape[2], device=device)).inverse() @ J.mT
    assert compute_relative_error(covariance, expected) < 1e-5


def test_a_convolutional_backbone_keeps_its_memory_format(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(512, 3)
    model, x = nn.Sequential(*layers).to(device, BF16), torch.randn(6, 3, 8, 8).to(device, BF16)
    posterior = fit_classifier("diag", model, x, torch.arange(6) % 3, "last_layer")
    layouts = []
    model[2].register_forward_pre_hook(lambda _, args: layouts.append(args[0].is_contiguous()))
    assert posterior.predictive_moments(x)[0].equal(model(x).float())
    assert all(layouts)


def test_a_last_layer_needs_no_copy_of_the_model(device):
    torch.manual_seed(0)
    model, x = mlp(*[512] * 12, 8, 3).to(device, BF16), torch.randn(6, 512).to(device, BF16)
    weight_count = sum(parameter.numel() for parameter in model.parameters())
    with MemoryRecorder() as recorder:
        fit_classifier("kron", model, x, torch.arange(6) % 3, "last_layer")(x)
    assert recorder.peak_bytes < 3.5 * weight_count  # a float32 copy takes 4


@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_weight_draws_are_not_rounded(subset, device):
    model, x, y = create_problem(BF16, device)
    posterior = fit_classifier("diag", model, x, y, subset, prior_precision=1e9)
    generator = torch.Generator(device).manual_seed(0)
    variance = posterior.functional_samples(x, "nn", 300, generator=generator).var(0)
    assert (
        compute_relative_error(variance, posterior.predictive_moments(x)[1].diagonal(0, 1, 2)) < 0.3
    )


def test_a_subnetwork(device):
    model, x, y = create_problem(BF16, device)
    options = {"subset": "subnetwork", "subnetwork_indices": torch.arange(0, 115, 7)}
    actual = fit_classifier("full", model, x, y, **options)
    expected = fit_classifier("full", copy.deepcopy(model).float(), x, y, **options)

    def compute_results(posterior):
        generator = torch.Generator(device).manual_seed(0)
        draws = posterior.functional_samples(x, "nn", 2, generator=generator)
        return posterior(x), posterior.mean, draws

    torch.testing.assert_close(
        compute_results(actual), compute_results(expected), rtol=1e-3, atol=1e-4
    )


def test_predictions_are_differentiable_in_half_precision_inputs(device):
    model, x, y = create_problem(BF16, device)

    def compute_gradient(model, subset):
        posterior = fit_classifier("full", model, x, y, subset, enable_backprop=True)
        moments = posterior.predictive_moments(leaf := x.clone().requires_grad_())
        return torch.autograd.grad(sum(moment.square().sum() for moment in moments), leaf)[0]

    for subset in ("all", "last_layer"):
        expected = compute_gradient(copy.deepcopy(model).double(), subset)
        assert compute_relative_error(compute_gradient(model, subset), expected) < 0.05


@pytest.mark.parametrize("structure", exact.STRUCTURES)
def test_native_precision_runs_the_models_products_and_is_saved(structure, device, tmp_path):
    model, x, y = create_problem(BF16, device)
    posterior = fit_classifier(structure, model, x, y, model_precision="native")
    mean, covariance = posterior.predictive_moments(x)
    assert mean.equal(model(x).float())
    if structure not in ("valla", "lowrank"):  # these amplify small differences between fits
        expected = fit_classifier(structure, copy.deepcopy(model).double(), x, y)
        assert 1e-5 < compute_relative_error(covariance, expected.predictive_moments(x)[1]) < 0.05
    posterior.save(tmp_path / "posterior")
    loaded = pylla.load(tmp_path / "posterior", model)
    assert loaded.model_precision == "native"
    torch.testing.assert_close(loaded.predictive_moments(x), (mean, covariance))


def test_native_precision_with_weight_draws(device):
    model, x, y = create_problem(BF16, device, class_count=8)
    posterior = fit_classifier("diag", model, x, y, model_precision="native", prior_precision=100.0)
    expected = posterior.predictive_moments(x)[1].diagonal(0, 1, 2).mean()
    generator = torch.Generator(device).manual_seed(0)
    for pred_type, count in ("nn", 200), ("glm", 4):  # the second takes forward mode
        draws = [
            posterior.functional_samples(x, pred_type, count, generator=generator)
            for _ in range(200 // count)
        ]
        assert compute_relative_error(torch.cat(draws).var(0).mean(), expected) < 0.3


@pytest.mark.parametrize(("model_precision", "tolerance"), [("float32", 1e-5), ("native", 0.03)])
def test_the_log_posterior_and_its_gradient(model_precision, tolerance, device):
    model, x, y = create_problem(BF16, device)

    def evaluate(model, **options):
        density = LogPosterior(model, "classification", (x, y), **options)
        value = density(position := density.start(2).requires_grad_())
        return value, torch.autograd.grad(value.sum(), position)[0]

    actual = evaluate(model, model_precision=model_precision)
    expected = evaluate(copy.deepcopy(model).double())
    assert max(map(compute_relative_error, actual, expected)) < tolerance


@pytest.mark.parametrize("kind", [MeanField, GaussianDropout, SparseVariationalDropout])
def test_variational_fits(kind, device, tmp_path):
    model, x, y = create_problem(BF16, device)

    def fit_posterior(model, **options):
        posterior = kind(model, "classification", **options)
        posterior.fit((x, y), iterations=3)
        return posterior

    def predict(posterior):
        return posterior(x, generator=torch.Generator(device).manual_seed(0))

    expected = predict(fit_posterior(copy.deepcopy(model).float()))
    assert compute_relative_error(predict(fit_posterior(model)), expected) < 1e-4
    fit_posterior(model, model_precision="native").save(tmp_path / "posterior")
    loaded = pylla.load(tmp_path / "posterior", model)
    assert loaded.model_precision == "native"
    assert compute_relative_error(predict(loaded), expected) < 0.05


def test_model_precision_is_validated_and_must_agree_in_a_merge():
    model, x, y = create_problem(BF16, "cpu")
    with pytest.raises(ValueError, match=r"model_precision must be one of .* got 'bfloat16'"):
        pylla.Laplace(model, "classification", model_precision="bfloat16")
    parts = [fit_classifier("diag", model, x, y, model_precision=p) for p in ("float32", "native")]
    assert "model_precision" not in parts[0].state_dict()["arguments"]
    with pytest.raises(ValueError, match="differ in model_precision"):
        pylla.merge(parts)


def create_llama(task, device, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=13, num_hidden_layers=2, pad_token_id=0, use_cache=False, **sizes, **options
    )
    config.initializer_range, config.num_labels = 0.2, 3
    tokens = torch.randint(1, 13, (6, 5), device=device)
    mask = torch.arange(5, device=device) < torch.tensor([5, 3, 4, 5, 2, 5], device=device)[:, None]
    batch = {"input_ids": tokens * mask, "attention_mask": mask.long()}
    return getattr(transformers, f"LlamaFor{task}")(config).to(device, BF16).eval(), batch


@pytest.mark.parametrize("model_precision", ["float32", "native"])
def test_float32_lora_on_a_bfloat16_transformer(model_precision, device):
    model, batch = create_llama("SequenceClassification", device)
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, data = get_peft_model(model, config).eval(), [batch | {"labels": torch.arange(6) % 3}]
    posterior = exact.fit("diag", model, "classification", data, model_precision=model_precision)
    expected = exact.fit("diag", copy.deepcopy(model).double(), "classification", data)
    actual, expected = (each.predictive_moments(batch)[1] for each in (posterior, expected))
    assert compute_relative_error(actual, expected) < (
        0.05 if model_precision == "float32" else 0.2
    )
    assert set(posterior.routes().values()) == {"factored"}


@pytest.mark.parametrize(
    ("task", "is_tied"),
    [("SequenceClassification", False), ("CausalLM", False), ("CausalLM", True)],
)
def test_a_transformers_last_layer_has_its_own_logits(task, is_tied, device):
    model, batch = create_llama(task, device, tie_word_embeddings=is_tied)
    labels = batch["input_ids"] if task == "CausalLM" else torch.arange(6) % 3
    data = [batch | {"labels": labels}]
    posterior = exact.fit("diag", model, "classification", data, "last_layer", class_axis=-1)
    with torch.no_grad():
        assert posterior.predictive_moments(batch)[0].equal(model(**batch).logits.float())
    assert "dense" not in posterior.routes().values()


def create_mps_model():
    with FakeTensorMode():
        return Net(None, weight=nn.Parameter(torch.empty(2, 2, device="mps")))


@pytest.mark.parametrize("structure", exact.STRUCTURES)
def test_mps_is_rejected_by_name(structure):
    with pytest.raises(ValueError, match=r"float64.*'mps"):
        exact.fit(structure, create_mps_model(), "regression", None)


def test_mps_is_rejected_after_a_move():
    posterior = pylla.Laplace(model := nn.Linear(2, 2, bias=False), "regression")
    model.weight = create_mps_model().weight
    with pytest.raises(ValueError, match=r"float64.*'mps"):
        posterior.fit((torch.ones(3, 2), torch.ones(3, 2)))
