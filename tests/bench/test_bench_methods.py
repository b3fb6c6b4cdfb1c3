import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import pylla
from pylla.bench import jobs, methods, scaling
from pylla.bench.measure import Settings
from pylla.bench.oracle import WrongResult
from pylla.bench.workloads import Workload, mlp, resnet20

QUICK = Settings(seconds=1e-4, scale=0.01, backends="none")


def cnn():
    stem = nn.Conv2d(1, 2, 3, 2, 1, bias=False), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*stem, nn.Linear(18, 3))


TINY = {
    "regression": Workload(lambda: mlp(3, 5, 2), "regression", (3,), 8, 2, 4),
    "classification": Workload(cnn, "classification", (1, 5, 5), 8, 2, 4),
}


@pytest.mark.parametrize("job", TINY.values(), ids=TINY)
@pytest.mark.parametrize("method", methods.METHODS)
def test_the_check_passes_a_method_and_fails_one_that_is_2_percent_off(
    method, job, device, monkeypatch
):
    model, x, y, _ = methods.build(method, job, device)
    methods.check(method, job, model, x, y)
    moments = pylla.Posterior.predictive_moments
    monkeypatch.setattr(
        pylla.Posterior, "predictive_moments", lambda *args: (None, 1.02 * moments(*args)[1])
    )
    with pytest.raises(WrongResult):
        methods.check(method, job, model, x, y)


def test_a_peer_agrees_or_its_failure_is_recorded(monkeypatch):
    laplace = pytest.importorskip("laplace", reason="see tests/peer-requirements.txt")

    class Refusing(laplace.curvature.CurvlinopsGGN):
        def diag(self, *args, **kwargs):
            raise NotImplementedError

    def peer(backend, limit=60):
        monkeypatch.setitem(methods.CELLS, ("tabular", "diag"), (2, backend))
        settings = Settings(seconds=1e-4, scale=0.01, peer_limit=limit)
        return methods.run("tabular", "diag", settings)["peers"][backend]

    monkeypatch.setattr(laplace.curvature, "Refusing", Refusing, raising=False)
    assert peer("CurvlinopsGGN")["difference"] < 1e-4
    assert peer("Refusing") == {"failure": "NotImplementedError"}
    monkeypatch.setattr(Refusing, "diag", lambda *_, **__: time.sleep(30))
    assert peer("Refusing", 0.05) == {"failure": "timed out on six rows"}


def test_peer_timeout_at_full_size_is_recorded_as_a_lower_bound(monkeypatch):
    def fit(method, job, model, x, y, **options):
        time.sleep(30 * (len(x) > 6))
        return lambda rows: None

    monkeypatch.setattr(methods, "import_module", lambda name: None)
    monkeypatch.setattr(methods, "load_backend", lambda *args: None)
    monkeypatch.setattr(methods, "fit", fit)
    entry = methods._peer("diag", TINY["regression"], Settings(peer_limit=0.2), "AsdlGGN", None)
    assert entry == {"lower_bound": 0.2}


def test_curvlinops_full_creates_tensors_on_the_benchmark_device():
    class Backend:
        def full(self):
            return torch.eye(1).device.type

        diag = full

    library = SimpleNamespace(curvature=SimpleNamespace(CurvlinopsGGN=Backend))
    backend = methods.load_backend(library, "CurvlinopsGGN", torch.device("meta"))()
    assert (backend.full(), backend.diag()) == ("meta", "cpu")


@pytest.mark.parametrize(
    ("cell", "cpu_goal", "cuda_goal"),
    [
        ("resnet20 diag", 4, 5),
        ("cnn ELLA", 12, 12),
        ("cnn kron", 20, 5),
        ("resnet20 VaLLA", None, 5),
    ],
)
def test_cuda_goal_is_at_least_5_and_the_cpu_goal_below_20(cell, cpu_goal, cuda_goal):
    goals = [methods.get_goal(*cell.split(), torch.device(name)) for name in ("cpu", "cuda")]
    assert goals == [cpu_goal, cuda_goal]


def test_repeats_fit_within_a_peers_time_limit(monkeypatch):
    pytest.importorskip("laplace", reason="see tests/peer-requirements.txt")
    asked = []
    monkeypatch.setattr(methods, "_time", lambda _, __, settings, *a, **k: asked.append(settings))
    settings = Settings(seconds=100, peer_limit=60)
    methods._peer("GP", TINY["regression"], settings, "CurvlinopsGGN", None)
    assert 2 * asked[0].seconds < settings.peer_limit


def test_a_validation_grid_counts_passes():
    assert 1 <= jobs.validation_grid("tabular", Settings(scale=0.05))["ours"] <= 2


@pytest.mark.parametrize(("goal", "projected"), [(1000, False), (10, True)])
def test_a_long_job_is_projected_only_if_it_would_be_far_too_slow(goal, projected, monkeypatch):
    parts = []
    monkeypatch.setattr(jobs.measure, "rounds", lambda n, **_: parts.append(n) or [[1 + 100 / n]])
    entry = jobs._long("job", lambda n: n, goal, QUICK, 400)
    assert entry["ours"] == pytest.approx(101)
    assert ("projected" in entry["title"]) == (1 not in parts) == projected


def test_resnet20_takes_its_weights_from_a_folder(tmp_path):
    model, x = resnet20(), torch.randn(1, 3, 32, 32)
    state = model.state_dict()
    assert (len(state), sum(p.numel() for p in model.parameters())) == (128, 272_474)
    assert state["layer2.0.downsample.0.weight"].shape == (32, 16, 1, 1)
    np.savez(tmp_path / "cifar10_resnet20.npz", **{k: v.numpy() for k, v in state.items()})
    assert resnet20(tmp_path)(x).equal(model(x))


def test_an_exponent_is_that_of_the_largest_sizes():
    sizes = np.array([1, 10, 100, 1000, 10_000])
    assert scaling.exponent(sizes, 20 + 3 * sizes**1.5) == pytest.approx(1.5, abs=0.01)


def problem(width=16, outputs=20):
    return mlp(3, width, outputs), "regression", torch.randn(32, 3), torch.randn(32, outputs)


@pytest.mark.parametrize(
    ("axis", "method", "values", "field", "seen"),
    [
        ("N", "diag", [3, 30], "train_rows", [3, 30]),
        ("M", "VaLLA", [2, 20], "num_inducing", [2, 20]),
        ("batch", "diag", [3, 30], "batch_size", [3, 30]),
        ("P", "diag", [2, 8], "weights", [68, 212]),
        ("C", "diag", [2, 20], "weights", [98, 404]),
        ("threads", "diag", [1, 2], "threads", [1, 2]),
    ],
)
def test_a_study_varies_its_axis(axis, method, values, field, seen, monkeypatch):
    fits, fit, threads = [], methods.fit, torch.get_num_threads()

    def spy(method, job, model, x, y):
        weights = sum(p.numel() for p in model.parameters())
        if len(x) == job.train_rows:
            fits.append(vars(job) | {"weights": weights, "threads": torch.get_num_threads()})
        return fit(method, job, model, x, y)

    monkeypatch.setattr(methods, "fit", spy)
    monkeypatch.setattr(scaling, "cpu_count", lambda: 2)
    entry = scaling.study(problem, axis, method, values, settings=QUICK)
    assert (fits[0][field], fits[-1][field]) == tuple(seen)
    assert entry["sizes"] == (seen if axis == "P" else values)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(("classes", "sizes"), [(10, [2, 5, 10]), (2, [2, 4, 8])])
def test_a_classifier_is_swept_from_two_classes(classes, sizes):
    def classifier(outputs=classes):
        return mlp(3, outputs), "classification", torch.randn(8, 3), torch.randint(outputs, (8,))

    assert scaling.study(classifier, "C", "diag", settings=QUICK)["sizes"] == sizes


def test_no_scale_is_too_small_for_a_study():
    assert scaling.run("N", "GP", QUICK)["sizes"] == [1, 2, 4, 8, 16]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((problem, "N", "diag", [4, 8]), "factor of 10"),
        ((problem, "N", "diag", [4, 400]), "the problem has 32"),
        ((problem, "M", "diag"), "method must be one of"),
        ((lambda: problem(), "P"), "axis must be one of"),
        ((lambda: problem()[0], "N"), "returns \\(model"),
        ((lambda width: problem(), "N"), "a default"),
    ],
)
def test_a_study_refuses_what_it_cannot_sweep(arguments, message):
    with pytest.raises(ValueError, match=message):
        scaling.study(*arguments, settings=QUICK)
