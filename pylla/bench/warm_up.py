"""Filling Triton's on-disk cache by running benchmarks in concurrent processes."""

import multiprocessing
import os
from collections.abc import Callable, Mapping, Sequence
from math import isinf
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import Any
from unittest.mock import patch

import torch

from . import measure
from .suite import Task

# Concurrent benchmarks can exhaust the GPU's memory, which they release when they end.
_ATTEMPT_COUNT, _RETRY_SECONDS = 4, 3


def _run_with_retries(task: Task, device: torch.device) -> str:
    """The last error's description, or an empty string if an attempt succeeded."""
    for attempt in range(_ATTEMPT_COUNT):
        sleep(_RETRY_SECONDS * bool(attempt))
        try:
            list(task())
            return ""
        except Exception as error:  # the timed run reports it with a traceback
            failure = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        if "out of memory" not in failure or not measure.reset_device(device):
            break
    return failure


def _run_worker(
    build_tasks: Callable[[], Mapping[str, Task]],
    names: Sequence[str],
    next_index: Any,
    device: torch.device,
) -> None:
    tasks = build_tasks()
    while measure.reset_device(device):
        with next_index.get_lock():
            index, next_index.value = next_index.value, next_index.value + 1
        if index >= len(names):
            return
        start = perf_counter()
        failure = _run_with_retries(tasks[names[index]], device)
        print(f"warm-up {names[index]:40}{perf_counter() - start:6.1f} s {failure}", flush=True)


def run_in_processes(
    build_tasks: Callable[[], Mapping[str, Task]],
    names: Sequence[str],
    device: torch.device,
    process_count: int,
    timeout: float,
) -> None:
    """Run each named task once and discard its entries. Kill the processes after `timeout` s.

    Contention disturbs the autotuner's timings, so its choices go to a temporary directory.

    Args:
        build_tasks: A picklable function that each process calls once.
    """
    context, start = multiprocessing.get_context("spawn"), perf_counter()
    arguments = build_tasks, names, context.Value("i", 0), device
    processes = [
        context.Process(target=_run_worker, args=arguments, daemon=True)
        for _ in range(min(process_count, len(names)))
    ]
    with TemporaryDirectory() as cache_directory:
        with patch.dict(os.environ, PYLLA_CACHE_DIR=cache_directory, OMP_NUM_THREADS="1"):
            for process in processes:
                process.start()
        for process in processes:
            process.join(None if isinf(timeout) else max(0, start + timeout - perf_counter()))
        unfinished = [process for process in processes if process.is_alive()]
        for process in unfinished:
            process.kill()
        for process in unfinished:
            process.join()
    killed = f"; {len(unfinished)} processes were killed at the timeout" if unfinished else ""
    print(f"The warm-up took {perf_counter() - start:.0f} s{killed}.", flush=True)
