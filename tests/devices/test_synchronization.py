"""The host never waits for the device within a fit's batch, and at most twice in a prediction."""

from collections import Counter

import pytest
import torch
from synchronization import record_synchronizations
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from zoo import Net, mlp

import pylla
from pylla import gp, likelihoods, variational
from pylla._utils import checks
from pylla.data import labels
from pylla.data.batches import Batch
from pylla.linearize import Linearizer
from pylla.variational import training

BATCH_SIZE = 6
CLASS_WEIGHTS = torch.tensor([0.5, 2.0, 1.0])


def make_classes(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape) % 3


def ignore_some(y):
    return y.masked_fill(torch.arange(y.numel()).view(y.shape) % 5 == 0, -100)


def make_cnn():
    layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers)


def make_tagger():
    return nn.Sequential(nn.Embedding(20, 4), nn.Tanh(), nn.Linear(4, 3))


def make_text_classifier():
    return Net(lambda m, x: m.tagger(x).mean(1), tagger=make_tagger())


def make_heteroscedastic():
    return Net(lambda m, x: (m.mean(x), m.noise(x).exp()), mean=mlp(4, 5, 3), noise=mlp(4, 3))


# For each: the likelihood, and from a row count to the model, inputs and targets.
PROBLEMS = {
    "classes": ("classification", lambda N: (mlp(4, 5, 3), torch.randn(N, 4), make_classes(N))),
    "ignore_index": (
        nn.CrossEntropyLoss(CLASS_WEIGHTS),
        lambda N: (mlp(4, 5, 3), torch.randn(N, 4), ignore_some(make_classes(N))),
    ),
    "soft_labels": (
        "classification",
        lambda N: (mlp(4, 5, 3), torch.randn(N, 4), torch.randn(N, 3).softmax(1)),
    ),
    "regression": (
        likelihoods.GaussianLikelihood(sigma_noise=CLASS_WEIGHTS),
        lambda N: (mlp(4, 5, 3), torch.randn(N, 4), torch.randn(N, 3)),
    ),
    "heteroscedastic": (
        nn.GaussianNLLLoss(),
        lambda N: (make_heteroscedastic(), torch.randn(N, 4), torch.randn(N, 3)),
    ),
    "bernoulli": (
        nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS),
        lambda N: (mlp(4, 5, 3), torch.randn(N, 4), torch.rand(N, 3)),
    ),
    "batch_norm": (
        "classification",
        lambda N: (make_cnn(), torch.randn(N, 1, 3, 3), make_classes(N)),
    ),
    "dense_route": (
        "classification",
        lambda N: (mlp(4, 5, 3, activation=nn.PReLU), torch.randn(N, 4), make_classes(N)),
    ),
    "embedding": (
        "classification",
        lambda N: (make_text_classifier(), torch.randint(20, (N, 4)), make_classes(N)),
    ),
    "positions": (
        "classification",
        lambda N: (make_tagger(), torch.randint(20, (N, 4)), ignore_some(make_classes(N, 4))),
    ),
}


def configure_laplace(subset, structure, **options):
    return lambda *args, **more: pylla.Laplace(*args, subset, structure, **options, **more)


POSTERIORS = {
    **{name: configure_laplace("all", name) for name in ("diag", "kron", "ekfac", "full", "gp")},
    "lowrank": configure_laplace("all", "lowrank", low_rank=60),  # one pass, as it exceeds P / 2
    "last_layer": configure_laplace("last_layer", "kron"),
    "subnetwork": configure_laplace(
        "subnetwork", "full", subnetwork_indices=torch.arange(0, 30, 3)
    ),
    "mc_fisher": configure_laplace("all", "diag", fisher="mc", fisher_samples=2),
    "empirical_fisher": configure_laplace("all", "diag", fisher="empirical"),
    "ella": lambda *args, **options: pylla.ELLA(*args, 6, 2, **options),
    "valla": lambda *args, **options: pylla.VaLLA(*args, "random", 3, **options),
    "mean_field": lambda *args, **more: variational.MeanField(*args, prior_precision=1, **more),
    "dropout": lambda *args, **options: variational.GaussianDropout(*args, rate=0.1, **options),
}
STOCHASTIC = ("valla", "mean_field", "dropout")
CASES = [
    *(("classes", posterior) for posterior in POSTERIORS),
    *((problem, "kron") for problem in PROBLEMS if problem != "classes"),
    *((problem, "last_layer") for problem in ("regression", "positions")),
    *((problem, "valla") for problem in ("ignore_index", "embedding")),
    *((problem, "gp") for problem in ("regression", "embedding")),
    ("embedding", "diag"),
    ("positions", "mean_field"),
]


@pytest.fixture(autouse=True)
def disable_polling(monkeypatch):
    """It does not block, but its number of copies depends on the clock."""
    monkeypatch.setattr(checks, "_POLL_INTERVAL", float("inf"))


def make_posterior(problem_name, posterior_name, device, row_count, **options):
    """An unfitted posterior on `device`, and its data on the host."""
    torch.manual_seed(0)
    likelihood, make_problem = PROBLEMS[problem_name]
    model, x, y = make_problem(row_count)
    options["class_axis"] = -1 if problem_name == "positions" else None
    return POSTERIORS[posterior_name](model.to(device), likelihood, **options), x, y


def split_batches(x, y):
    return list(zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True))


def assert_independent_of_batch_count(fit, device):
    """`fit(batch_count)` waits no more often at any call site on 3 batches than on 2."""
    records = []
    for batch_count in (2, 3):
        if device.type == "cuda":  # each new shape compiles and tunes its kernels, which waits
            fit(batch_count)
        with record_synchronizations(device) as calls:
            fit(batch_count)
        records.append(Counter(calls))
    assert records[1], "the result of a fit is checked, so the recorder must see a wait"
    assert not records[1] - records[0]


def assert_warm_predictions_synchronize_at_most_twice(posterior, x, device):
    is_sampled = isinstance(posterior, variational.VariationalPosterior)
    if posterior.likelihood.is_gaussian:
        calls = [{}, {"joint": True}, {"diagonal_output": True}]
    else:
        # "bridge_norm" runs every operation of "bridge".
        links = [link for link in posterior.likelihood.links if link != "bridge"]
        links = ["probit", "mc"] if is_sampled else links
        calls = [{"link_approx": link, "n_samples": 3} for link in links]
        calls.append({"link_approx": "mc", "n_samples": 1})  # by a draw of the weights
    if "nn" in posterior.pred_types and not is_sampled:
        calls.append({"pred_type": "nn", "link_approx": "mc", "n_samples": 2})
    # The first call also takes one row from the host.
    for x_test, options in [(x[:1], calls[0]), *((x[:4].to(device), call) for call in calls)]:
        posterior(x_test, **options)
        with record_synchronizations(device) as waits:
            posterior(x_test, **options)
        assert 1 <= len(waits) <= 2, (options, waits)


@pytest.mark.parametrize(("problem_name", "posterior_name"), CASES)
def test_batches_never_synchronize_and_predictions_at_most_twice(
    problem_name, posterior_name, accelerator, monkeypatch
):
    posterior, x, y = make_posterior(problem_name, posterior_name, accelerator, 3 * BATCH_SIZE)
    batches = split_batches(x.to(accelerator), y.to(accelerator))
    pair = x[:12].to(accelerator), y[:12].to(accelerator)
    monkeypatch.setattr(training, "_ROUNDS", 1)  # a variational fit reads its loss after each
    if posterior_name not in STOCHASTIC:  # each batch is a chunk, and is not joined to the next
        monkeypatch.setattr(Linearizer, "traced_rows", lambda *_: BATCH_SIZE)

    def fit(batch_count):
        if posterior_name in STOCHASTIC:
            posterior.fit(pair, iterations=batch_count, batch_size=BATCH_SIZE)
        else:
            posterior.fit(batches[:batch_count])

    assert_independent_of_batch_count(fit, accelerator)
    assert_warm_predictions_synchronize_at_most_twice(posterior, x, accelerator)


@pytest.mark.parametrize(
    ("source", "location"),
    [("pair", "device"), ("loader", "device"), ("loader", "host"), ("generator", "host_labels")],
)
def test_data_source_does_not_synchronize_within_a_batch(
    source, location, accelerator, monkeypatch
):
    posterior, x, y = make_posterior("ignore_index", "diag", accelerator, 3 * BATCH_SIZE)
    x = x if location == "host" else x.to(accelerator)
    y = y.to(accelerator) if location == "device" else y
    monkeypatch.setattr(Linearizer, "traced_rows", lambda *_: 4)

    def fit(batch_count):
        pair = x[: batch_count * BATCH_SIZE], y[: batch_count * BATCH_SIZE]
        loader = DataLoader(TensorDataset(*pair), BATCH_SIZE, shuffle=True)
        sources = {"pair": pair, "loader": loader, "generator": iter(split_batches(*pair))}
        posterior.fit(sources[source])

    assert_independent_of_batch_count(fit, accelerator)


@pytest.mark.parametrize("posterior_name", ["last_layer", "full", "gp", "valla"])
def test_warm_prediction_on_the_cpu_reads_values_at_most_twice(posterior_name):
    posterior, x, y = make_posterior("classes", posterior_name, "cpu", 2 * BATCH_SIZE)
    posterior.fit((x, y), **{"iterations": 1} if posterior_name in STOCHASTIC else {})
    assert_warm_predictions_synchronize_at_most_twice(posterior, x, torch.device("cpu"))


def test_gaussian_process_prediction_synchronizes_at_most_twice(accelerator):
    x = torch.linspace(-2, 2, 8, device=accelerator)[:, None]
    process = gp.GPRegressor(lambda x1, x2: (-(x1 - x2.T).square()).exp(), sigma_noise=0.1)
    process.fit(x, x.sin(), max_iterations=0)
    process(x)
    with record_synchronizations(accelerator) as waits:
        process(x)
    assert 1 <= len(waits) <= 2, waits


def test_labels_of_a_stream_are_copied_once_for_each_window(accelerator, monkeypatch):
    x, y = torch.randn(5 * BATCH_SIZE, 4), torch.arange(5 * BATCH_SIZE, dtype=torch.int32)
    batches = [Batch(*pair) for pair in split_batches(x.to(accelerator), y.to(accelerator))]
    monkeypatch.setattr(labels, "_WINDOW_BYTES", 2 * (batches[0].x.nbytes + batches[0].y.nbytes))
    with record_synchronizations(accelerator) as waits:
        fetched = list(labels.prefetch_labels(batches))
    assert len(waits) == 3
    assert all(found.x is batch.x for found, batch in zip(fetched, batches, strict=True))
    torch.testing.assert_close(torch.cat([batch.y for batch in fetched]), y)


@pytest.mark.parametrize(
    "read",
    [
        lambda tensor: tensor.sum().item(),
        lambda tensor: tensor.tolist(),
        lambda tensor: tensor.cpu(),
        lambda tensor: tensor[tensor > 0],
        lambda tensor: tensor[[0, 1]],
        lambda tensor: torch.ones(2).to(tensor.device),
        lambda tensor: torch.tensor([1.0], device=tensor.device),
        lambda tensor: torch.linalg.cholesky(tensor.diag()),
    ],
)
def test_recorder_detects_each_kind_of_synchronization(read, accelerator):
    tensor = torch.ones(2, device=accelerator)
    with record_synchronizations(accelerator) as waits:
        read(tensor)
    assert waits
