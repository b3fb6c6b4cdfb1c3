import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from pylla import kernels
from pylla.__main__ import main
from pylla.bench import markdown, measure, results, tables

ROOT = Path(__file__).parents[2]
COMMITTED = ROOT / "bench" / "results"
FILE = Path("pylla-bench.json")
MACHINE = results.describe_machine(torch.device("cpu"))
QUICK = "--seconds 1e-4 --scale 0.01 --backends none"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    peaks = {"float32": 2e11, "float64": 1e11, "bandwidth": 1e10}
    monkeypatch.setattr(measure, "roofline", lambda _: peaks)
    monkeypatch.setattr(measure, "settle", lambda: 1.0)


def bench(arguments):
    return main(["bench", *arguments.split()])


def test_the_docs_are_in_step_with_the_committed_results():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    options = "--plots", ROOT / "docs" / "plots", "--results", COMMITTED, "--check"
    assert not main(["bench", "report", *map(str, [*pages, *options])]), "run make report"


def test_a_part_updates_only_its_entries_and_reaches_the_pages(capsys):
    assert not bench(f"run ops/*_sum-small ops/self_gram-odd methods/tabular-diag {QUICK}")
    before = results.load(FILE)
    page = Path("page.md")
    page.write_text("Above.\n<!-- bench: small-ops -->\nold\n<!-- /bench -->\nBelow.\n")
    assert bench("report page.md --check")
    assert "old" in page.read_text()
    assert not bench("report page.md --plots plots")
    assert not bench("report page.md --plots plots --check")
    assert page.read_text().startswith("Above.\n<!-- bench: small-ops -->\n| Case")
    assert page.read_text().endswith("<!-- /bench -->\nBelow.\n")
    assert imread("plots/roofline.png").std() > 0

    assert not bench(f"run ops/outer_sum-small {QUICK}")
    after = results.load(FILE)
    assert after["ops"].pop("outer_sum-small") != before["ops"].pop("outer_sum-small")
    assert after == before
    assert bench("report --plots plots --check")
    assert not bench("report")
    assert "| tabular diag | 82 / 20 |" in capsys.readouterr().out


def test_a_run_ends_on_its_own_figures_and_their_scale(capsys):
    assert not bench(f"run ops/outer_sum-classes {QUICK}")
    assert "## kernels" in capsys.readouterr().out
    assert not bench("run ops/outer_sum-small --seconds 1e-4")
    printed = capsys.readouterr().out
    assert ("## kernels" in printed, "| outer_sum-small |" in printed) == (False, True)
    assert "with `--scale 0.01`" in tables.render(results.load(FILE), "ops")


def test_op_kinds_select_their_cases_in_the_order_of_the_patterns(capsys):
    assert not bench("list ops/small gpu/kron ops/large ops/untuned")
    names = capsys.readouterr().out.split()
    index = names.index("gpu/kron")
    assert [name for name in names if name.endswith("-small")] == names[:index] != []
    assert not bench("list ops gpu/kron")
    assert sorted(capsys.readouterr().out.split()) == sorted(names)


def test_a_peak_is_the_best_seen_on_the_same_machine():
    for machine, kept in (MACHINE, 3e11), (MACHINE | {"processor": "another"}, 2e11):
        results.update(FILE, "roofline", "peaks", {"float32": 3e11, "float64": 1.0}, machine)
        assert not bench(f"run ops/outer_sum-small {QUICK}")
        peaks = results.load(FILE)["roofline"]["peaks"]
        assert (peaks["float32"], peaks["float64"]) == (kept, 1e11)


def test_a_wrong_result_is_not_recorded_and_the_run_goes_on(monkeypatch, capsys):
    outer_sum = kernels.outer_sum
    monkeypatch.setattr(kernels, "outer_sum", lambda *args: 1.001 * outer_sum(*args))
    assert bench(f"run ops/outer_sum-small ops/squared_sum-small {QUICK}")
    assert list(results.load(FILE)["ops"]) == ["squared_sum-small"]
    assert "off the float64 oracle" in capsys.readouterr().out


def test_a_users_model_is_studied_plotted_and_projected(capsys):
    Path("own_problem.py").write_text(
        "import torch\n"
        "def line():\n"
        "    return torch.nn.Linear(3, 1), 'regression', torch.randn(32, 3), torch.randn(32, 1)\n"
    )
    assert not bench(f"run scaling/N-diag --model own_problem:line {QUICK}")
    assert results.load(FILE)["scaling"]["N diag of line"]["sizes"] == [2, 4, 8, 16, 32]
    assert not bench("report --plots . --tables projection")
    assert "| diag of line | 4 |" in capsys.readouterr().out
    assert imread("scaling.png").std() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run opps", "no benchmark matches 'opps'"),
        ("run --scale 0", "must be positive"),
        ("run --warm-up-processes -1", "must not be negative"),
        ("run --data .", "cifar10_resnet20.npz"),
        ("run --model no_such_module:f", "cannot be imported"),
        ("run --model math:pi", "is no function"),
        ("run --results other.json", "does not hold pylla's"),
        ("run --results other.json/within.json", "cannot write other.json/within.json"),
        ("report --results none.json", "there is no none.json"),
        ("report --tables sped", "no table is named"),
        ("report open.md", "no line <!-- /bench --> closes"),
        ("report missing.md", "missing.md"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(arguments, message, capsys):
    files = {
        Path("other.json"): '{"mine": 1}',
        Path("open.md"): "<!-- bench: a -->\nprose\n<!-- bench: b -->\n<!-- /bench -->\n",
    }
    for path, text in files.items():
        path.write_text(text)
    results.update(FILE, "jobs", "one", results.job(1), MACHINE)
    with pytest.raises(SystemExit):
        bench(arguments)
    assert message in capsys.readouterr().err
    assert all(path.read_text() == text for path, text in files.items())


def test_the_fastest_backend_is_the_one_compared_with():
    peers = {
        "AsdlGGN": {"fit": 1.0, "predict": 9.0, "row": 1.0},
        "BackPackGGN": {"fit": 0.5, "predict": 5.5},
        "CurvlinopsGGN": {"failure": "not installed"},
    }
    ours = {"fit": 1.0, "predict": 1.0, "row": 0.25}
    entry = {"rows": [8, 4], "pylla": ours, "peers": peers, "goal": 5}
    results.update(FILE, "methods", "mlp diag", entry, MACHINE)
    found = results.load(FILE)
    assert "| BackPack | 3.00× | 5×, **missed**, **fit slower** |" in tables.render(
        found, "methods"
    )
    assert "| 250 ms, 4.00× |" in tables.render(found, "single-row")


def test_the_projection_divides_a_rows_cost():
    study = {"axis": "N", "weights": 7, "sizes": [10, 100], "fit": [1.01, 1.1], "expected": [1]}
    results.update(FILE, "scaling", "N diag", study, MACHINE)
    results.update(FILE, "roofline", "peaks", {"float32": 5e10}, MACHINE)
    row = "| 1 ms | 10,000 s | 1,250 s |"
    assert row in tables.render(results.load(FILE), "projection")

    results.update(FILE, "scaling", "N diag", study | {"peak": 5e10}, MACHINE)
    results.update(FILE, "roofline", "peaks", {"float32": 9e10}, MACHINE | {"threads": 99})
    results.update(FILE, "scaling", "N kron", study | {"fit": [1.1, 1.01]}, MACHINE)
    table = tables.render(results.load(FILE), "projection")
    assert row in table
    assert "| kron | 7 | too few rows to tell |  |" in table


@given(st.floats(1e-6, 1e6))
def test_a_printed_time_keeps_three_digits(seconds):
    value, unit = markdown.quantity(seconds).replace(",", "").split()
    scale = {"s": 1, "ms": 1e-3, "µs": 1e-6}[unit]
    assert float(value) * scale == pytest.approx(seconds, rel=5.1e-3)


def test_a_pytest_benchmark_records_rows():
    shutil.copy(ROOT / "bench" / "conftest.py", ".")
    Path("test_walks.py").write_text(
        "def test_walk(record):\n"
        "    record('quick', 0.5, 2.0, against='Peer', at_least=3)\n"
        "    record('dear', 3.0, 2.0, at_most=1.25)\n"
        "    record('small', 2e8, unit='B', at_most=3e8)\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", f"--results={FILE}"]
    subprocess.run(command, check=True, capture_output=True)
    assert tables.render(results.load(FILE), "walks").splitlines()[2:5] == [
        "| quick | 500 ms | Peer: 2 s | 4.00× | ≥ 3× |",
        "| dear | 3 s | 2 s | 1.50× | ≤ 1.25×, **missed** |",
        "| small | 200 MB |  |  | ≤ 300 MB |",
    ]
