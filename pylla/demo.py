"""Train a small network on scikit-learn's handwritten digits, and calibrate it with VaLLA."""

from pathlib import Path
from time import perf_counter

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

from . import VaLLA, kernels, metrics
from .plot import reliability_diagram


def train(model: nn.Module, x: Tensor, y: Tensor, epochs: int, lr: float) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(100):
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def _figure(predictions: dict[str, Tensor], y: Tensor) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    reliability, mistakes = figure.subplots(1, 2)
    wrong = []
    for name, probabilities in predictions.items():
        reliability_diagram(probabilities, y, bins=5, label=name, ax=reliability)
        confidence, predicted = probabilities.max(1)
        wrong.append(confidence[predicted != y].numpy())
    mistakes.hist(wrong, 10, (0, 1), label=list(predictions))
    mistakes.locator_params("y", integer=True)
    reliability.set(title="Reliability on test digits")
    mistakes.set(title="Confidence in wrong answers", xlabel="confidence", ylabel="digits")
    mistakes.legend()
    return figure


def run(plot: Path) -> None:
    torch.manual_seed(0)
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    splits = torch.randperm(len(labels)).tensor_split([500, 800])
    training, validation, (x, y) = ((images[rows].float() / 16, labels[rows]) for rows in splits)
    model = nn.Sequential(
        nn.Linear(64, 100), nn.Tanh(), nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 10)
    )
    print(f"Digits: 500 to train, 300 to validate, {len(y)} to test; a 64-100-100-10 network")
    print(f"Kernels: C++ ({kernels.instruction_sets()[0]}), {torch.get_num_threads()} threads\n")

    start = perf_counter()
    train(model, *training, epochs=200, lr=1e-2)
    trained = perf_counter()
    posterior = VaLLA(model, "classification", "kmeans", num_inducing=100)
    posterior.fit(training, val_loader=validation)
    seconds = trained - start, perf_counter() - trained

    calibrated = posterior(x)
    assert isinstance(calibrated, Tensor)
    predictions = {"plain network": model(x).detach().softmax(1), "VaLLA (probit)": calibrated}
    print(f"{'':16}{'NLL':>8}{'ECE':>8}{'seconds':>9}")
    for (name, p), time in zip(predictions.items(), seconds, strict=True):
        print(f"{name:16}{metrics.nll(p, y):8.3f}{metrics.ece(p, y):8.3f}{time:9.1f}")
    _figure(predictions, y).savefig(plot, dpi=150)
    print(f"\nSaved {plot}")
