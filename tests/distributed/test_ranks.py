import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import rank_cases
import torch
from rank_cases import EQUAL, PASSES, REFUSED, N, Place, problem
from torch.testing import assert_close

import pylla


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two ranks under torchrun, on loopback: the example, and then every case."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = (
        f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, "-m", *launch.split(), rank_cases.__file__, folder],
        env=os.environ | loopback | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    return SimpleNamespace(ranks=ranks, folder=folder, printed=done.stdout)


def test_both_ranks_get_the_posterior_of_one_process(run):
    alone = {name: case(Place()) for name, case in EQUAL.items()}
    first, second = ({name: found[name] for name in EQUAL} for found in run.ranks)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, alone, rtol=1e-7, atol=1e-9)


def test_ranks_share_one_sample_of_their_streams(run):
    first, second = (found["streamed"] for found in run.ranks)
    assert_close(first, second, rtol=0, atol=0)
    assert [found["rows"] for found in first["answers"]] == [N] * 3
    rows = (first["held"][:, None] == problem()[1]).all(2).nonzero()[:, 1].tolist()
    assert len(set(rows)) == len(rows) == 9
    assert min(rows) < 8 <= max(rows)


def test_an_error_on_one_rank_is_raised_on_both_and_the_earlier_fit_stays(run):
    cause = "ZeroDivisionError: division by zero"
    for name in PASSES:
        assert [found[f"raises-{name}"] for found in run.ranks] == [
            (f"RuntimeError: the fit failed on rank 1, with {cause}", True),
            (cause, True),
        ], name


def test_ranks_that_cannot_make_one_posterior_are_refused(run):
    for what, message in REFUSED.items():
        for found in run.ranks:
            error, intact = found[f"refused-{what}"]
            assert message in error, what
            assert intact, what


def test_a_rank_that_dies_gives_an_error_and_the_earlier_fit_stays(run):
    error, intact = torch.load(run.folder / "survivor.pt")
    assert error.startswith("RuntimeError: rank 0 lost contact with another")
    assert intact


def test_the_example_counts_each_row_once_and_learns(run):
    assert "fitted on 501 rows" in run.printed
    assert float(run.printed.split("]")[0].split()[-1]) > 0.7


def test_only_a_group_is_taken_for_one():
    model, x, y = problem()
    with pytest.raises(TypeError, match=r"process_group must be .* got 'gloo'"):
        pylla.Laplace(model, "classification").fit((x, y), process_group="gloo")
