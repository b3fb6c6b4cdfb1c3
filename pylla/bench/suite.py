"""Every benchmark by name, and a run of some of them."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from math import inf
from pathlib import Path
from time import perf_counter

import torch

from . import jobs, measure, methods, model_jobs, nuts_job, op_cases, ops, results, scaling
from .large_models import ARCHITECTURES
from .measure import Settings
from .results import Entry
from .workloads import WORKLOADS

# Seconds between measurements of the roofline. A shared CPU's load varies during a run.
_ROOFLINE_INTERVALS = {"cpu": 30, "cuda": 600}

# Runs a benchmark, and gives the table, the name and the content of each of its entries.
Task = Callable[[], Iterator[tuple[str, str, Entry]]]


def _list_gpu_jobs() -> dict[str, Callable[[Settings], Iterable[Entry]]]:
    """The jobs whose sizes fill an H100. A `scale` above 1 does not change them."""
    transformer_jobs = {
        f"{name}-{model}-{dtype}": partial(time_job, ARCHITECTURES[model], getattr(torch, dtype))
        for name, time_job in [
            ("last-layer", model_jobs.time_last_layer),
            ("clipping", model_jobs.time_clipped_sum),
        ]
        for model in ("bert", "vit")
        for dtype in ("float32", "bfloat16")
    }
    return {
        "kron": lambda settings: [jobs.long_kron(settings)],
        "kfac-resnet18": partial(model_jobs.time_kfac, ARCHITECTURES["resnet18"], 2.2),
        "kfac-bert": partial(model_jobs.time_kfac, ARCHITECTURES["bert"], 1.5),
        **transformer_jobs,
        "valla": lambda settings: [jobs.long_valla(settings)],
        "nuts": nuts_job.time_nuts,
    }


def tasks(
    settings: Settings, problem: scaling.Problem | None, known_peaks: Entry
) -> dict[str, Task]:
    """The suite, or with a user's `problem`, the scaling studies of that."""

    best, measured_at = dict(known_peaks), -inf
    # Goals are for the full sizes, so an entry that is judged by them says if it had others.
    scaled = {} if settings.scale == 1 else {"scale": settings.scale}

    def peaks() -> Entry:
        """The best yet seen on this machine, or a busy moment would flatter every op."""
        nonlocal best, measured_at
        is_stale = perf_counter() - measured_at > _ROOFLINE_INTERVALS[settings.device.type]
        if is_stale and not settings.is_warm_up:
            measured = measure.roofline(settings.device)
            best = {name: max(rate, best.get(name, 0)) for name, rate in measured.items()}
            measured_at = perf_counter()
        return best

    def op(kind: str, name: str, case: op_cases.Case) -> Iterator[tuple[str, str, Entry]]:
        yield "roofline", "peaks", peaks()
        yield "ops", name, {"kind": kind} | ops.run(case, settings, best) | scaled

    def cell(name: str, method: str) -> Iterator[tuple[str, str, Entry]]:
        yield "methods", f"{name} {method}", methods.run(name, method, settings) | scaled

    def job(name: str, run: Callable[[Settings], Entry]) -> Iterator[tuple[str, str, Entry]]:
        yield "jobs", name, run(settings) | scaled

    def run_gpu_job(
        name: str, run: Callable[[Settings], Iterable[Entry]]
    ) -> Iterator[tuple[str, str, Entry]]:
        try:
            for index, entry in enumerate(run(settings)):
                entry_name = f"{name}/{index}" if index else name
                yield "jobs", entry_name, entry | (scaled if settings.scale < 1 else {})
        except measure.MissingPackage as error:
            yield "jobs", name, {"skipped": str(error)}

    def study(axis: str, method: str) -> Iterator[tuple[str, str, Entry]]:
        if axis == "N":  # the projection needs it
            yield "roofline", "peaks", peaks()
        name, peak = f"{axis} {method}", {"peak": best.get("float32")} if axis == "N" else {}
        if problem is None:
            yield "scaling", name, scaling.run(axis, method, settings) | peak
        else:
            entry = scaling.study(problem, axis, method, settings=settings)
            yield "scaling", f"{name} of {problem.__name__}", entry | peak

    studies: dict[str, Task] = {
        f"scaling/{axis}-{method}": partial(study, axis, method)
        for axis in scaling.axes(problem or scaling.perceptron)
        for method in scaling.EXPECTED[axis]
    }
    if problem:
        return studies
    singles: dict[str, Callable[[Settings], Entry]] = {
        **{f"methods/grid-{name}": partial(jobs.validation_grid, name) for name in WORKLOADS},
        "methods/valla-step": jobs.valla_step,
    }
    return {
        **{
            f"ops/{name}": partial(op, kind, name, case)
            for kind, cases in op_cases.cases(settings.rows).items()
            for name, case in cases.items()
        },
        **{
            f"methods/{name}-{method}": partial(cell, name, method)
            for name, method in methods.CELLS
        },
        **{name: partial(job, name, run) for name, run in singles.items()},
        **{
            f"gpu/{name}": partial(run_gpu_job, f"gpu/{name}", run)
            for name, run in _list_gpu_jobs().items()
        },
        **studies,
    }


def expand_op_kinds(patterns: Sequence[str]) -> list[str]:
    """Replace "ops/large", "ops/small" and "ops/untuned" with the names of their cases."""
    groups = {
        f"ops/{kind}": [f"ops/{name}" for name in cases]
        for kind, cases in op_cases.cases(Settings().rows).items()
    }
    return [name for pattern in patterns for name in groups.get(pattern, [pattern])]


def select(
    available: dict[str, Task], patterns: Sequence[str], listing: str = "`bench list`"
) -> dict[str, Task]:
    """Those in a named part or matching a glob, in the patterns' order."""
    chosen: dict[str, Task] = {}
    for pattern in patterns:
        found = [n for n in available if fnmatchcase(n, pattern) or n.startswith(f"{pattern}/")]
        if not found:
            raise ValueError(f"no benchmark matches {pattern!r}; {listing} names them all")
        chosen |= {name: available[name] for name in found}
    return chosen


def run(
    chosen: dict[str, Task],
    path: Path,
    machine: Entry,
    time_limit: float,
    timeout: float = inf,
    run_in_new_process: Callable[[list[str], float], list[str]] | None = None,
) -> list[str]:
    """Save each entry as it comes, and return the names of the benchmarks that failed.

    Args:
        time_limit: Seconds after which no further benchmark starts.
        timeout: Seconds after which one benchmark is interrupted, and fails.
        run_in_new_process: Called with the remaining names and seconds if an error invalidates
            the CUDA context. It returns the names that failed.
    """
    results.check_writable(path)
    start, failed, names = perf_counter(), list[str](), list(chosen)
    for index, (name, task) in enumerate(chosen.items()):
        if (remaining_seconds := start + time_limit - (began := perf_counter())) < 0:
            print(f"Out of time. Not run: {' '.join(names[index:])}")
            break
        is_usable = measure.reset_device(torch.device(machine["device"]))
        if index and not is_usable and run_in_new_process:
            print("The CUDA context is invalid. Continuing in a new process.", flush=True)
            return failed + run_in_new_process(names[index:], remaining_seconds)
        print(f"{name:40}", end="", flush=True)
        try:
            with measure.time_limit(timeout):
                for found in task():
                    results.update(path, *found, machine)
            print(f"{perf_counter() - began:6.1f} s", flush=True)
        except (Exception, measure.OutOfTime):  # one broken case must not end a long run
            print("FAILED", traceback.format_exc(), sep="\n", flush=True)
            failed.append(name)
    return failed
