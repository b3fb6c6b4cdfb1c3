"""Hugging Face models as they load, in tiny random configurations."""

import exact
import oracle
import peft
import pytest
import torch
import transformers as hf

import pylla
from pylla import Laplace, VaLLA

SMALL = {"vocab_size": 13, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
BERT = SMALL | {"hidden_size": 4, "intermediate_size": 6, "max_position_embeddings": 12}
GPT2 = {"vocab_size": 9, "n_layer": 1, "n_head": 2, "n_embd": 4, "n_inner": 6, "n_positions": 12}
GPT2 |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}


def lora():
    config = hf.DistilBertConfig(**SMALL, dim=4, hidden_dim=6, num_labels=3)
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"])
    return peft.get_peft_model(hf.DistilBertForSequenceClassification(config), adapters)


def gpt2_lora():
    adapters = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(CLASSIFIERS["gpt2"](), adapters)


CLASSIFIERS = {
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=3)),
    "gpt2": lambda: hf.GPT2ForSequenceClassification(hf.GPT2Config(**GPT2, num_labels=3)),
    "lora": lora,
    "gpt2 lora": gpt2_lora,
}


def build(make):
    torch.manual_seed(0)
    model = make().double()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def sentences(rows, length):
    """Padded on the right."""
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return {"input_ids": torch.randint(1, 9, (rows, length)) * mask, "attention_mask": mask.long()}


def reference(model):
    names = "input_ids", "attention_mask", "pixel_values", "decoder_input_ids"
    return exact.plain(model, lambda m, x: m(**{k: x[k] for k in names if k in x}).logits)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_every_posterior_on_batches_of_uneven_length(name, tmp_path):
    model = build(CLASSIFIERS[name])
    data = [sentences(n, T) | {"labels": torch.arange(n) % 3} for n, T in ((4, 5), (2, 3), (1, 4))]
    x = sentences(3, 4)
    parts = zip(*(exact.rows(reference(model), batch, 3) for batch in data), strict=True)
    H, J = (
        exact.ggn("classification", *map(torch.cat, parts)),
        exact.rows(reference(model), x, 3)[1],
    )
    for structure in exact.STRUCTURES:
        posterior = exact.fit(structure, model, "classification", data)
        covariance = exact.covariance_of_weights(structure, posterior, H, reference(model))
        exact.assert_predicts(posterior, x, J, covariance)
        assert "dense" not in posterior.routes().values()
        posterior.save(tmp_path / "saved")
        torch.testing.assert_close(pylla.load(tmp_path / "saved", model)(x), posterior(x))
    assert model.training
    assert getattr(model.config, "problem_type", None) is None


def test_the_last_layer_of_a_right_padded_gpt2_reads_the_last_token():
    model = build(CLASSIFIERS["gpt2"])
    train, x = sentences(6, 5), sentences(3, 5)
    posterior = Laplace(model, "classification", hessian_structure="full")
    posterior.fit((train, torch.arange(6) % 3))
    assert posterior.routes() == {"score.weight": "factored"}
    H = exact.ggn("classification", *exact.rows(reference(model), train, 3, slice(-12, None)))
    J = exact.rows(reference(model), x, 3, slice(-12, None))[1]
    exact.assert_predicts(posterior, x, J, (H + torch.eye(12)).inverse())


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_tuple_is_the_models_positional_arguments(name):
    model, batch, y = build(CLASSIFIERS[name]), sentences(6, 5), torch.arange(6) % 3
    pair = tuple(batch.values())
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*pair, y), 4)
    expected = exact.fit("kron", model, "classification", (batch, y))(batch)
    for data in (loader, (*pair, y), (pair, y)):
        torch.testing.assert_close(exact.fit("kron", model, "classification", data)(pair), expected)


@pytest.mark.parametrize("structure", ["diag", "full", "valla"])
def test_a_causal_model_with_a_tied_head_shifts_its_labels(structure):
    model, batch = build(lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2))), sentences(4, 4)
    labels = batch["input_ids"].where(batch["attention_mask"] == 1, -100)
    posterior = exact.fit(
        structure, model, "classification", batch | {"labels": labels}, class_axis=-1
    )
    assert posterior.routes()["transformer.wte.weight"] == "factored + indexed"
    f, J = exact.rows(reference(model), batch, 9)
    counted = torch.nn.functional.pad(labels[:, 1:] >= 0, (0, 1)).flatten()
    H = exact.ggn("classification", f[counted], J[counted])
    covariance = exact.covariance_of_weights(structure, posterior, H, reference(model))
    exact.assert_predicts(posterior, batch, J, covariance)
    assert posterior(batch).shape == (4, 4, 9)
    if structure != "valla":
        own = model.eval()(**batch, labels=labels).loss * counted.sum()
        oracle.assert_close(posterior.loss, own, 1e-6)


def vit():
    sizes = {"hidden_size": 4, "intermediate_size": 6, "image_size": 4, "patch_size": 2}
    config = hf.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return hf.ViTForImageClassification(config), {"pixel_values": torch.randn(4, 3, 4, 4).double()}


def llama():
    config = hf.LlamaConfig(**BERT, num_key_value_heads=1)
    return hf.LlamaForSequenceClassification(config), sentences(4, 5)


def t5():
    config = hf.T5Config(vocab_size=9, d_model=4, d_kv=2, d_ff=6, num_layers=1, num_heads=2)
    x = sentences(4, 3) | {"decoder_input_ids": torch.randint(9, (4, 2))}
    return hf.T5ForConditionalGeneration(config), x


@pytest.mark.parametrize("make", [vit, llama, t5])
def test_other_architectures(make):
    torch.manual_seed(0)
    model, x = make()
    model = build(lambda: model)
    # Llama and T5 normalise in float32, whatever the model's dtype.
    oracle.assert_close(
        pylla.jacobian(model, x).dense(), oracle.jacobian(reference(model), x)[1], 1e-5
    )
    routes = Laplace(model, "classification", "all", "diag", class_axis=-1).routes(x)
    assert all("relative_attention" in name for name in routes if routes[name] == "dense")


def test_token_batches_are_probed_once_for_each_length(monkeypatch):
    model, probed = build(lora), []
    ownership = pylla.linearize.tracing.probes.ownership
    monkeypatch.setattr(
        pylla.linearize.tracing.probes,
        "ownership",
        lambda t: probed.append(len(t.outputs)) or ownership(t),
    )
    data = [sentences(8, 5 + at % 2) | {"labels": torch.arange(8) % 3} for at in range(6)]
    for batch in data:
        batch["attention_mask"][:, -1] = 0
    exact.fit("kron", model, "classification", data)
    assert probed == [3, 3]


def test_fixed_inducing_inputs_explain_more_than_random_ones():
    model, x = build(CLASSIFIERS["bert"]), sentences(60, 5)
    y = torch.arange(60) % 3
    J = pylla.jacobian(model, x).dense()[torch.arange(60), y]

    def unexplained(strategy, seed):
        va = VaLLA(model, "classification", strategy, 8, seed=seed)
        va.fit((x, y), iterations=0)
        Z = pylla.jacobian(model, va.inducing_locations).dense()[range(8), va.inducing_classes]
        return (J - J @ Z.pinverse() @ Z).square().sum()

    assert all(unexplained("kmeans", seed) < unexplained("random", seed) for seed in range(3))


BART = {"vocab_size": 9, "d_model": 4, "encoder_layers": 1, "decoder_layers": 1}
BART |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
BART |= {"encoder_ffn_dim": 6, "decoder_ffn_dim": 6, "max_position_embeddings": 8}


@pytest.mark.parametrize("kind", ["BartForCausalLM", "BartForConditionalGeneration"])
def test_labels_in_a_mapping_are_read_as_the_model_reads_them(kind):
    model = build(lambda: getattr(hf, kind)(hf.BartConfig(**BART)))
    batch, labels = sentences(4, 4), torch.randint(3, 9, (4, 4))
    options = {"class_axis": -1, "dict_key_y": "targets"}
    la = exact.fit("diag", model, "classification", batch | {"targets": labels}, **options)
    oracle.assert_close(la.loss, 16 * model.eval()(**batch, labels=labels).loss, 1e-6)


def test_targets_that_a_model_would_misread_are_refused():
    batch = sentences(4, 4)
    for make, message in (
        (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**BART)), "decoder_input_ids"),
        (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)), "shift them"),
    ):
        with pytest.raises(ValueError, match=message):
            exact.fit(
                "diag", build(make), "classification", (batch, batch["input_ids"]), class_axis=2
            )
