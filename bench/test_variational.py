"""Pruning on MNIST, the defaults beside the plain network, and a step beside `posteriors`."""

from pathlib import Path
from time import perf_counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

from pylla import metrics
from pylla.bench.workloads import WORKLOADS, mlp
from pylla.variational import MeanField, SparseVariationalDropout


@pytest.fixture
def folder(request):
    if not request.config.option.data:
        pytest.skip("needs --data")
    return Path(request.config.option.data)


def images(path, part):
    with np.load(path) as arrays:
        x, y = (torch.from_numpy(arrays[f"{name}_{part}"]) for name in "xy")
    return x.flatten(1) / 255, y.long()


def train(model, x, y, steps, lr):
    loss = F.mse_loss if y.is_floating_point() else F.cross_entropy
    adam = torch.optim.Adam(model.parameters(), lr, fused=True)
    for _ in range(steps):
        rows = torch.randint(len(x), (100,))
        loss(model(x[rows]), y[rows]).backward()
        adam.step()
        adam.zero_grad()
    return model


def test_pruning_on_mnist(folder, record):
    training, (x, y) = (images(folder / "mnist.npz", part) for part in ("train", "test"))
    torch.manual_seed(0)
    layers = nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
    model, began = train(nn.Sequential(*layers), *training, 4000, 1e-3), perf_counter()
    posterior = SparseVariationalDropout(model, "classification")
    posterior.fit(training)
    record("pruning 784-300-100-10: the fit", perf_counter() - began)
    dense, pruned = (
        100 * (m(x).argmax(1) == y).float().mean() for m in (model, posterior.mean_model())
    )
    record("pruning: weights removed", 100 * posterior.sparsity, unit="%", at_least=90)
    record("pruning: the dense network's accuracy", dense, unit="%")
    record("pruning: accuracy lost", dense - pruned, unit="points", at_most=1)
    assert posterior.sparsity >= 0.9
    assert dense - pruned <= 1


def tabular(folder, name):
    with np.load(folder / f"uci_{name}.npz") as arrays:
        table = torch.from_numpy(np.column_stack([arrays["X"], arrays["y"]])).float()
        held = torch.from_numpy(arrays["test_mask"][0])
    table = (table - table[~held].mean(0)) / table[~held].std(0)
    rows = table[~held][torch.randperm(int((~held).sum()))]
    parts = rows[len(rows) // 10 :], rows[: len(rows) // 10], table[held]
    training, validation, test = ((part[:, :-1], part[:, -1:]) for part in parts)
    return (
        train(mlp(table.shape[1] - 1, 50, 50, 1), *training, 4000, 3e-3),
        training,
        validation,
        test,
    )


def pictures(folder, name):
    x, y = images(folder / f"{name}.npz", "train")
    training, validation = (x[:10_000], y[:10_000]), (x[10_000:12_000], y[10_000:12_000])
    test = [part[:4000] for part in images(folder / f"{name}.npz", "test")]
    return train(mlp(784, 200, 200, 10), *training, 2000, 1e-3), training, validation, test


@pytest.mark.parametrize(
    "name", ["energy", "concrete", "kin8nm", "power", "mnist", "fashion_mnist"]
)
def test_the_default_beside_the_plain_network(folder, record, name):
    """In regression, the plain network's σ is its error on the last rows that the fit was given."""
    torch.manual_seed(0)
    regression = "mnist" not in name
    model, training, validation, (x, y) = (tabular if regression else pictures)(folder, name)
    for held_out in (None, validation):
        posterior = MeanField(model, "regression" if regression else "classification")
        posterior.fit(training, held_out)
        with torch.no_grad():
            if regression:
                (seen, targets), (mean, variance) = held_out or training, posterior(x, "nn")
                plain = Normal(model(x), F.mse_loss(model(seen), targets).sqrt())
                ours = Normal(mean, (variance + posterior.sigma_noise**2).sqrt())
                nll = [-law.log_prob(y).mean().item() for law in (ours, plain)]
            else:
                nll = [metrics.nll(p, y) for p in (posterior(x), model(x).softmax(1))]
        case = f"{name}, {'with' if held_out else 'no'} validation data"
        record(f"mean-field NLL: {case}", nll[0], unit="nats")
        record(f"plain NLL: {case}", nll[1], unit="nats")
        assert nll[0] < nll[1]


@pytest.mark.parametrize("name", ["tabular", "mlp"])
def test_a_step(record, name):
    """One draw for each batch of 128. pylla's time includes the start of its fit."""
    posteriors, torchopt = map(pytest.importorskip, ("posteriors", "torchopt"))
    workload, steps = WORKLOADS[name], 150
    model, x, y, _ = workload.build()

    def log_posterior(weights, batch):
        f = torch.func.functional_call(model, weights, batch[0])
        loss = (
            F.mse_loss(f, batch[1]) / 2 if y.is_floating_point() else F.cross_entropy(f, batch[1])
        )
        return -loss - sum(w.square().sum() for w in weights.values()) / (2 * len(x)), f

    def peer(steps):
        options = {"temperature": 1 / len(x), "init_log_sds": -4.0}
        method = posteriors.vi.diag.build(log_posterior, torchopt.adam(1e-3), **options)
        state = method.init({key: p.detach().clone() for key, p in model.named_parameters()})
        for _ in range(steps):
            rows = torch.randint(len(x), (128,))
            state, _ = method.update(state, (x[rows], y[rows]), inplace=True)

    def ours(estimator):
        posterior = MeanField(model, workload.likelihood, 1.0, 1.0, estimator=estimator)
        return lambda steps: posterior.fit((x, y), iterations=steps)

    def milliseconds(run):
        run(2)
        began = perf_counter()
        run(steps)
        return 1e3 * (perf_counter() - began) / steps

    theirs = milliseconds(peer)
    for estimator in ("pathwise", "auto"):
        row, mine = f"a mean-field step on {name}, {estimator}", milliseconds(ours(estimator))
        record(row, mine, theirs, unit="ms", against="posteriors", at_least=2)
