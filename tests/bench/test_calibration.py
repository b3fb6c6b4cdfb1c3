"""The calibration study, on small made-up data."""

import shlex
from math import log, pi
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pylla.__main__ import main
from pylla.bench import calibration, datasets, report, results, tables, workloads
from pylla.bench.datasets import Limits

ROOT = Path(__file__).parents[2]
FILE = Path("pylla-calibration.json")
MACHINE = results.describe_machine(torch.device("cpu"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """In each file, the first feature or pixel is the row's number."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    x = np.column_stack([np.arange(60.0), rng.normal(size=60), np.ones(60)])
    y = 500 + 30 * np.sin(x[:, 1]) + 3 * rng.normal(size=60)
    np.savez(folder / "uci_energy", X=x, y=y, test_mask=np.arange(60) % 6 == np.arange(2)[:, None])
    for name, shape in ("mnist", (28, 28)), ("fashion_mnist", (28, 28)), ("cifar10", (3, 32, 32)):
        images, labels = rng.integers(256, size=(60, *shape), dtype=np.uint8), np.arange(60) % 10
        images.reshape(60, -1)[:, 0] = np.arange(60)
        parts = {"x_train": images[:30], "x_test": images[30:]}
        np.savez(folder / name, **parts, y_train=labels[:30], y_test=labels[30:])
    np.savez(folder / "cifar10_resnet20", **workloads.resnet20().state_dict())
    return folder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calibrate(data, arguments):
    options = f"--data {data} --cache {data / 'cache'} --repeats 1 {arguments}"
    assert main(["bench", "calibrate", *shlex.split(options)]) == 0
    return results.load(FILE)["calibration"]


def load(data, name, repeat=0):
    return datasets.load(data, name, repeat, Limits(), data / "cache")


def test_regression_is_scored_in_the_targets_units(data, capsys):
    found, problem = calibrate(data, "energy --steps 2"), load(data, "energy")
    assert list(found) == [f"energy/{method}/0" for method in calibration.METHODS]
    raw = torch.from_numpy(np.load(data / "uci_energy.npz")["y"][::6])
    (x, y), unit = problem.test, problem.unit
    centre = (raw - unit * y[:, 0]).mean()
    errors = raw - (centre + unit * problem.model(x)[:, 0].detach())
    for method, (inputs, targets) in ("plain", problem.train), ("temperature", problem.validation):
        variance = unit**2 * F.mse_loss(problem.model(inputs), targets).item()
        nll = 0.5 * (errors.square().mean() / variance + log(2 * pi * variance))
        assert found[f"energy/{method}/0"]["nll"] == pytest.approx(nll.item(), rel=2e-3)
    assert found["energy/VaLLA/0"]["steps"] == found["energy/meanfield/0"]["steps"] == 2
    assert "| energy | 45 | 5 | 10 | 1 | VaLLA: at most 2 steps" in capsys.readouterr().out


def test_classification_is_scored_on_the_test_and_foreign_images(data):
    found = calibrate(data, "mnist/plain mnist/temperature mnist/last mnist/ELLA")
    problem = load(data, "mnist")
    (x, y), plain = problem.test, found["mnist/plain/0"]
    assert plain["nll"] == pytest.approx(F.cross_entropy(problem.model(x), y).item(), rel=1e-3)
    own, foreign = (
        torch.distributions.Categorical(logits=problem.model(rows)).entropy()
        for rows in (x, problem.foreign)
    )
    assert plain["auc"] == pytest.approx((foreign > own[:, None]).double().mean().item(), abs=2e-3)
    # The labels are noise, which the network has learned by heart.
    for method in "temperature", "last", "ELLA":
        assert found[f"mnist/{method}/0"]["nll"] < plain["nll"]


@pytest.mark.parametrize(
    ("name", "rows"),
    [("energy", [45, 5, 10]), ("mnist", [25, 5, 30, 30]), ("resnet20", [30, 6, 24, 30])],
)
def test_no_row_is_in_two_parts(data, name, rows):
    problem = load(data, name)
    parts = problem.train, problem.validation, problem.test
    assert problem.rows == rows
    assert len(torch.cat([x.flatten(1)[:, 0] for x, _ in parts]).unique()) == sum(rows[:3])
    assert problem.model(problem.test[0] if name == "energy" else problem.foreign).isfinite().all()


def test_a_cached_network_is_the_one_that_training_gives(data):
    load(data, "mnist")
    state = torch.get_rng_state()
    fresh, cached = datasets.load(data, "mnist", 0, Limits(), None), load(data, "mnist")
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(fresh.model.state_dict(), cached.model.state_dict())


def test_a_run_resumes_unless_its_sizes_differ(data):
    marked = calibrate(data, "mnist/plain")["mnist/plain/0"] | {"nll": 99.0}
    results.update(FILE, "calibration", "mnist/plain/0", marked, MACHINE)
    found = calibrate(data, "mnist/plain mnist/temperature")
    assert (found["mnist/plain/0"]["nll"], len(found)) == (99, 2)
    for options in "--again", "--test-rows 9":
        results.update(FILE, "calibration", "mnist/plain/0", marked, MACHINE)
        assert calibrate(data, f"mnist/plain {options}")["mnist/plain/0"]["nll"] != 99


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "uci_concrete.npz"),
        ("cifar", "no benchmark matches 'cifar'"),
        ("energy/plain/2 --repeats 5", "no benchmark matches"),
        ("mnist --test-rows 0", "--test-rows"),
    ],
)
def test_bad_input_is_refused_before_any_work(data, arguments, message, capsys):
    with pytest.raises(SystemExit):
        calibrate(data, arguments)
    assert message in capsys.readouterr().err
    assert not FILE.exists()


def test_a_table_compares_like_with_like():
    common = {"rows": [9, 3, 5, 5], "ece": 0.1, "auc": 0.9, "fit": 1.0, "predict": 20.0}
    for method, scores in {"plain": [0.4, 0.6], "VaLLA": [0.3, 0.3], "all": [0.5]}.items():
        for repeat, nll in enumerate(scores):
            entry = common | {"nll": nll}
            results.update(FILE, "calibration", f"mnist/{method}/{repeat}", entry, MACHINE)
    other = common | {"nll": 0.1, "rows": [9, 3, 4, 5]}
    results.update(FILE, "calibration", "mnist/ELLA/0", other, MACHINE)
    text = tables.render(results.load(FILE), "mnist")
    assert "| Plain network | 0.500 ± 0.141 |  |" in text
    assert "| VaLLA | 0.300 ± 0.000 | 37.5 ± 17.7 |" in text
    assert "| Laplace, all weights | **0.500** | −25.0 | 0.100 | 0.900 | 1.00 + 20 |" in text
    assert "ELLA" not in text


def test_a_cap_on_some_repeats_is_not_told_of_all():
    for repeat, cap in enumerate([{}, {"cap": 0}, {"cap": 0}]):
        for method, entry in ("plain", {}), ("VaLLA", cap):
            key = f"mnist/{method}/{repeat}"
            results.update(FILE, "calibration", key, entry | {"rows": [9, 3, 5, 5]}, MACHINE)
    assert "VaLLA: at most 0 steps in 2 of them" in tables.render(results.load(FILE), "calibration")


def test_the_page_shows_the_committed_results_and_other_results_leave_it_alone():
    page = ROOT / "docs" / "calibration.md"
    for name in "calibration", "cpu":
        found = results.load(ROOT / "bench" / "results" / f"{name}.json")
        assert name != "calibration" or found["calibration"]
        assert report.fill(page, found) == page.read_text()
