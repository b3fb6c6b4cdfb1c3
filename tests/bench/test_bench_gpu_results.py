"""The tables of CUDA results, and the handling of timeouts and invalid CUDA contexts in a run."""

import os
import time
from functools import partial
from math import inf

import pytest
import torch

from pylla.__main__ import main
from pylla.bench import measure, results, suite, tables, warm_up

CPU = results.describe_machine(torch.device("cpu"))
CUDA = CPU | {"device": "cuda", "gpu": "H100", "versions": {"torch": "2.11.0", "triton": "3.6.0"}}


def build_op_entry(speed_up, backward_speed_up, share, kind="large"):
    times = {"forward": [1.0, speed_up], "backward": [1.0, backward_speed_up], "share": share}
    return times | {"kind": kind, "dtype": "float32", "flops": 1.0, "bytes": 1, "memory": [1, 1]}


def test_cuda_tables_are_rendered_beside_cpu_tables_of_the_same_entries(tmp_path):
    for machine, speed_up in (CPU, 3.0), (CUDA, 7.0):
        update = partial(results.update, tmp_path / f"{machine['device']}.json", machine=machine)
        phases = {"fit": 0.5, "predict": 0.5, "row": 0.1}
        peers = {"AsdlGGN": {"fit": speed_up / 2, "predict": speed_up / 2}}
        update("ops", "form_block-a", build_op_entry(speed_up, speed_up + 1, 0.8))
        update("methods", "mlp diag", {"rows": [8, 4], "pylla": phases, "peers": peers, "goal": 5})
        update("jobs", "gpu/kron", results.job(speed_up, at_most=10))
    results.update(tmp_path / "cuda.json", "jobs", "gpu/nuts", {"skipped": "no numpyro"}, CUDA)
    page = tmp_path / "page.md"
    names = "kernels", "cuda-kernels", "speed", "cuda-speed", "jobs", "cuda-jobs", "cuda-roofline"
    page.write_text("".join(f"<!-- bench: {name} -->\n<!-- /bench -->\n" for name in names))
    assert not main(["bench", "report", str(page), "--results", str(tmp_path)])
    blocks = dict(zip(names, page.read_text().split("<!-- /bench -->"), strict=False))
    assert "| form_block | 3.00× | 4.00× | 80% | 1 of 1 |" in blocks["kernels"]
    assert "| form_block | 7.00× | 8.00× | 80% | 1 of 1 |" in blocks["cuda-kernels"]
    assert "| 784-200-200-10 | 3.00× |" in blocks["speed"]
    assert "| 784-200-200-10 | 7.00× |" in blocks["cuda-speed"]
    assert "| gpu/kron | 7 s | ≤ 10 s |\n| gpu/nuts | skipped: no numpyro |" in blocks["cuda-jobs"]
    assert "Not measured." in blocks["cuda-roofline"]
    for name in names[:-1]:
        has_versions = "Measured on H100, torch 2.11.0, Triton 3.6.0." in blocks[name]
        assert has_versions == name.startswith("cuda-")


@pytest.mark.parametrize(
    ("entry", "table", "expected"),
    [
        (build_op_entry(2.0, 1.0, 0.5), "ops", []),
        (build_op_entry(1.4, 1.0, 0.6), "ops", []),
        (build_op_entry(1.6, 1.0, 0.6), "ops", ["2×"]),
        (build_op_entry(3.0, 1.0, 0.4), "ops", ["50%"]),
        (build_op_entry(0.9, 0.9, 0.6), "ops", ["slower forward", "slower backward"]),
        (build_op_entry(1.1, 0.9, 0.1, "untuned"), "untuned-ops", ["slower backward"]),
        (build_op_entry(1.1, 0.9, 0.1, "small"), "small-ops", ["missed"]),
        (build_op_entry(1.1, 1.1, 0.1, "small"), "small-ops", []),
    ],
)
def test_cuda_op_goals(entry, table, expected, tmp_path):
    results.update(tmp_path / "cuda.json", "ops", "form_block-a", entry, CUDA)
    assert tables.render(results.load_all(tmp_path), f"cuda-{table}").split("**")[1::2] == expected


@pytest.mark.parametrize(("goal", "verdict"), [(5, "5×"), (7, "7×, undecided")])
def test_peer_timeout_gives_a_lower_bound_on_the_ratio(goal, verdict, tmp_path):
    phases, peers = {"fit": 0.25, "predict": 0.25, "row": 0.1}, {"AsdlGGN": {"lower_bound": 3.0}}
    entry = {"rows": [8, 4], "pylla": phases, "peers": peers, "goal": goal}
    results.update(tmp_path / "cuda.json", "methods", "mlp diag", entry, CUDA)
    found = results.load_all(tmp_path)
    assert tables.names(found) == ["cuda-speed", "cuda-methods", "cuda-single-row"]
    assert "| > 6.00× |" in tables.render(found, "cuda-speed")
    assert f"| > 6.00× | {verdict} | Asdl: over 3 s |" in tables.render(found, "cuda-methods")


def test_run_continues_after_a_timeout_and_restarts_after_an_invalid_context(tmp_path, monkeypatch):
    is_usable, restarts, path = iter([True, True, False]), [], tmp_path / "results.json"
    monkeypatch.setattr(measure, "reset_device", lambda _: next(is_usable))
    tasks = {"slow": lambda: time.sleep(30)}
    tasks |= {name: lambda name=name: [("jobs", name, results.job(1))] for name in "abc"}

    def run_in_new_process(names, time_limit):
        restarts.append(names)
        return names[-1:]

    assert suite.run(tasks, path, CPU, inf, 0.5, run_in_new_process) == ["slow", "c"]
    assert (list(results.load(path)["jobs"]), restarts) == (["a"], [["b", "c"]])


def test_warm_up_process_runs_each_task_with_a_temporary_autotuner_cache(monkeypatch, capfd):
    monkeypatch.setenv("PYLLA_CACHE_DIR", "user-cache")
    tasks = {
        "failing": partial(int, "invalid"),
        "cache": partial(os.system, 'echo "cache=$PYLLA_CACHE_DIR"'),
    }
    warm_up.run_in_processes(partial(dict, tasks), list(tasks), torch.device("cpu"), 1, 120)
    output = capfd.readouterr().out
    assert "ValueError: invalid literal" in output
    cache_directory = output.partition("cache=")[2].splitlines()[0]
    assert os.path.isabs(cache_directory)
    assert not os.path.exists(cache_directory)
    assert os.environ["PYLLA_CACHE_DIR"] == "user-cache"


def test_warm_up_processes_are_killed_at_the_timeout(capsys):
    tasks = dict.fromkeys("ab", partial(time.sleep, 30))
    warm_up.run_in_processes(partial(dict, tasks), list(tasks), torch.device("cpu"), 4, 0.05)
    assert "2 processes were killed" in capsys.readouterr().out
