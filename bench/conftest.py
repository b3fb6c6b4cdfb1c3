from collections import defaultdict
from pathlib import Path

import pytest
import torch

import pylla
from pylla.bench import markdown, results

ROWS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--data", help="a folder of data sets, as .npz files")
    parser.addoption("--results", type=Path, help="the JSON file to put recorded rows in")


def pytest_configure(config):
    config.stash[ROWS] = defaultdict(dict)


def pytest_report_header():
    return (
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, "
        f"{pylla.kernels.instruction_sets()[0]}"
    )


@pytest.fixture
def record(request):
    """`record(name, ours, peer, at_least=2)` adds a row; `results.job` explains the arguments.

    The rows of test_samplers.py make the table "samplers", unless they name another `table`.
    """

    def add(name, *figures, table=None, device="cpu", **options):
        table = table or request.path.stem.removeprefix("test_")
        request.config.stash[ROWS][table][name] = entry = results.job(*figures, **options)
        if path := request.config.option.results:
            results.update(path, table, name, entry, results.describe_machine(torch.device(device)))

    return add


def pytest_terminal_summary(terminalreporter, config):
    for table, entries in config.stash[ROWS].items():
        terminalreporter.section(table)
        terminalreporter.line(markdown.jobs(entries))
