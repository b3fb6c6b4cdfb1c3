"""Pretrained models, beside the passes through them that a method cannot do without."""

from contextlib import contextmanager
from time import perf_counter

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import pylla
from pylla.bench import measure
from pylla.bench.workloads import WORKLOADS
from pylla.curvature import kronecker
from pylla.linearize.router import Router

CPU = torch.device("cpu")
MB = 1e6
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def seconds(run):
    start = perf_counter()
    run()
    return perf_counter() - start


@contextmanager
def apart(owner, name):
    """Add up the time spent in a function."""
    spent, function = [], getattr(owner, name)

    def timed(*args):
        start = perf_counter()
        try:
            return function(*args)
        finally:
            spent.append(perf_counter() - start)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, timed)
        yield spent


@pytest.fixture(scope="module")
def resnet():
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    return model, torch.randn(192, 3, 224, 224), torch.randint(1000, (192,))


@torch.no_grad()
def forward(model, x):
    return torch.cat([model(batch) for batch in x.split(16)])


def test_resnet18_last_layer(resnet, record):
    model, x, y = resnet
    la, loader = pylla.Laplace(model, "classification"), DataLoader(TensorDataset(x, y), 16)
    la.fit((x[:4], y[:4]))
    plain = seconds(lambda: forward(model, x))
    with apart(kronecker, "gram_eigh") as decomposing:
        fit = seconds(lambda: la.fit(loader)) - sum(decomposing)
    predict = seconds(lambda: la(x))
    plain = min(plain, seconds(lambda: forward(model, x)))
    job, peer = "ResNet-18, last-layer kron", {"against": "a forward pass", "at_most": 1.25}
    record(f"{job}: fit on 192 images", fit, plain, **peer)
    record(f"{job}: predict them", predict, plain, **peer)
    base = measure.peak_memory(lambda: forward(model, x[:32]), CPU)
    peak = measure.peak_memory(lambda: (la.fit((x[:64], y[:64])), la(x[:64])), CPU)
    record(f"{job}: peak beyond a forward pass's", (peak - base) / MB, unit="MB", at_most=300)


def test_resnet18_ella(resnet, record):
    model, x, y = resnet
    ella, times = pylla.ELLA(model, "classification", 24, 20), []

    pylla.ELLA(model, "classification", 1, 1).fit((x[:1], y[:1]))  # torch loads its forward mode

    def run():
        times.append(seconds(lambda: ella.fit((x[:24], y[:24]))))
        times.append(seconds(lambda: ella(x[-16:])))

    with apart(pylla.ELLA, "_basis") as basis:
        peak = measure.peak_memory(run, CPU)
    plain = min(seconds(lambda: forward(model, x[:32])) for _ in range(2)) / 32
    job, peer = "ResNet-18, ELLA at rank 20", {"against": "a forward pass", "at_most": 50}
    record(f"{job}: fit, an image, its basis apart", (times[0] - sum(basis)) / 24, plain, **peer)
    record(f"{job}: predict, an image", times[1] / 16, plain, **peer)
    record(f"{job}: its basis from 24 images", sum(basis))
    record(f"{job}: peak", peak / 2**30, unit="GiB", at_most=4)


def test_distilbert_lora(record):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    options = {"r": 8, "target_modules": ["q_lin", "v_lin"], "init_lora_weights": False}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **options)).eval()

    def sentences(rows):
        mask = torch.arange(32) < torch.randint(16, 33, (rows, 1))
        return {
            "input_ids": torch.randint(1000, 20000, (rows, 32)) * mask,
            "attention_mask": mask.long(),
        }

    train, test = [sentences(16) for _ in range(4)], sentences(16)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def passes():
        """Two classes: the softmax's Hessian takes one backward pass, and a prediction two."""
        for batch in (*train, test):
            logits = model(**batch).logits
            for column in range(1 + (batch is test)):
                torch.autograd.grad(logits[:, column].sum(), trainable, retain_graph=True)

    def run():
        la = pylla.Laplace(model, "classification", "all", "kron")
        la.fit([batch | {"labels": torch.arange(16) % 2} for batch in train])
        assert la(test).shape == (16, 2)
        assert "dense" not in la.routes().values()

    needed = min(seconds(passes) for _ in range(2))
    with apart(kronecker, "gram_eigh") as decomposing, apart(Router, "_probe") as probing:
        total = seconds(run)
    job = "DistilBERT, rank-8 LoRA, kron"
    own = total - sum(decomposing) - sum(probing)
    record(
        f"{job}: fit on 64 sentences, predict 16", own, needed, against="its passes", at_most=1.25
    )
    record(f"{job}: eigendecompositions and probes", total - own)


def test_memory_follows_neither_the_rows_predicted_nor_those_fitted(record):
    model = WORKLOADS["mlp"].build()[0]
    x, y = torch.randn(50_000, 784), torch.randint(10, (50_000,))
    la = pylla.Laplace(model, "classification", "all", "kron")
    few, many = (
        measure.peak_memory(lambda n=n: la.fit(DataLoader(TensorDataset(x[:n], y[:n]), 64)), CPU)
        for n in (5000, 50_000)
    )
    options = {"unit": "MB", "against": "5,000 rows"}
    record(
        "mlp, kron: peak of a fit on 50,000 rows", many / MB, few / MB, ratio=many / few, **options
    )
    peak = measure.peak_memory(lambda: la(x[:20_000]), CPU)
    record("mlp, kron: peak of predicting 20,000 rows", peak / MB, unit="MB", at_most=500)
