"""`python -m pylla bench`: run, list, calibrate and report."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import inf
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from time import perf_counter

import torch

from .. import kernels
from . import (
    calibration_cli,
    calibration_tables,
    measure,
    report,
    results,
    scaling,
    suite,
    tables,
    warm_up,
)
from .measure import Settings

_SUMMARY = ("kernels", "speed", "jobs", "scaling")


def _positive(text: str) -> float:
    if not 0 < float(text) < inf:
        raise ArgumentTypeError(f"must be positive, got {text}")
    return float(text)


def add_arguments(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="action", required=True)
    run = commands.add_parser("run", help="check and time benchmarks, and save the results")
    listing = commands.add_parser("list", help="name the benchmarks")
    show = commands.add_parser("report", help="turn saved results into tables and plots")
    study = commands.add_parser("calibrate", help="score each method's predictions on data sets")
    calibration_cli.add_arguments(study)
    for command in run, listing:
        command.add_argument(
            "patterns",
            nargs="*",
            help="parts (ops, ops/large, methods, scaling, gpu) or globs such as 'methods/mlp-*'",
        )
        command.add_argument(
            "--model",
            metavar="MODULE:FUNCTION",
            help="study the scaling of the (model, likelihood, x, y) that this returns",
        )
    for command in run, show:
        command.add_argument(
            "--results", type=Path, default="pylla-bench.json", help="default: %(default)s"
        )

    option = run.add_argument
    option("--device", choices=("cpu", "cuda"), default="cpu")
    option("--instruction-set", choices=kernels.instruction_sets(), help="of the C++ kernels")
    option("--data", type=Path, help="a folder with cifar10_resnet20.npz; else weights are random")
    option(
        "--backends",
        choices=("fastest", "all", "none"),
        default=Settings.backends,
        help="of laplace-torch, in each cell; default: %(default)s",
    )
    option("--all-backends", dest="backends", action="store_const", const="all")
    for flag, default, meaning in [
        ("--peer-limit", Settings.peer_limit, "seconds that a backend gets for a cell"),
        ("--seconds", Settings.seconds, "for which a call is repeated"),
        ("--scale", Settings.scale, "multiplies the numbers of examples"),
        ("--time-limit", inf, "seconds after which no further benchmark starts"),
        ("--timeout", inf, "seconds after which one benchmark is interrupted"),
        ("--warm-up-timeout", inf, "seconds after which the warm-up processes are killed"),
    ]:
        option(flag, type=_positive, default=default, help=f"{meaning}; default: %(default)s")
    option(
        "--warm-up-processes",
        type=int,
        default=0,
        metavar="COUNT",
        help="first run each benchmark's calls once in this many processes, to compile kernels",
    )

    option = show.add_argument
    option("pages", nargs="*", type=Path, help="Markdown files to fill; else tables are printed")
    option("--tables", nargs="+", metavar="NAME", help="print only these")
    option("--plots", type=Path, metavar="FOLDER", help="draw the plots there")
    option("--check", action="store_true", help="change nothing; fail if anything is out of step")


def _tasks(
    args: Namespace, settings: Settings, peaks: results.Entry, default: list[str]
) -> dict[str, suite.Task]:
    problem = None
    if args.model:
        sys.path.append("")
        try:
            problem = resolve_name(args.model)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"--model {args.model} cannot be imported: {error}") from None
        if not callable(problem) or not hasattr(problem, "__name__"):
            raise ValueError(f"--model takes MODULE:FUNCTION, but {args.model} is no function")
        scaling.load(problem)
        # A full or GP posterior of all its weights and rows is seldom affordable.
        default = [f"scaling/*-{method}" for method in ("diag", "kron", "ELLA", "VaLLA")]
    patterns = suite.expand_op_kinds(args.patterns or default)
    return suite.select(suite.tasks(settings, problem, peaks), patterns)


def _print(found: results.Results, names: list[str]) -> None:
    for name in names:
        print(f"\n## {name}\n\n{tables.render(found, name)}")


def _run_in_new_process(args: Namespace, names: list[str], time_limit: float) -> list[str]:
    overrides = {"patterns": names, "time_limit": time_limit, "warm_up_processes": 0}
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_run_benchmarks, Namespace(**vars(args) | overrides)).result()


def _run_benchmarks(args: Namespace) -> list[str]:
    """Return the names of the benchmarks that failed."""
    deadline = perf_counter() + args.time_limit
    if args.warm_up_processes < 0:
        raise ValueError(f"--warm-up-processes must not be negative, got {args.warm_up_processes}")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch sees none")
    if args.device == "cuda" and args.instruction_set:
        raise ValueError("--instruction-set is for --device cpu")
    if args.data and not (weights := args.data / "cifar10_resnet20.npz").is_file():
        raise ValueError(f"there is no {weights}; without --data, weights are random")
    device = torch.device(args.device)
    settings = Settings(device, args.seconds, args.scale, args.data, args.backends, args.peer_limit)
    parts = ["gpu"] * (args.device == "cuda") + ["ops", "methods", "scaling"]
    machine = results.describe_machine(device, args.instruction_set)
    peaks = results.load(args.results).get("roofline", {}).get("peaks", {})
    chosen = _tasks(
        args, settings, peaks if peaks.get("machine") == results.key(machine) else {}, parts
    )
    if args.warm_up_processes:
        results.check_writable(args.results)
        warm_up_settings = replace(settings, backends="none", is_warm_up=True)
        warm_up.run_in_processes(
            partial(_tasks, args, warm_up_settings, {}, parts),
            list(chosen),
            device,
            args.warm_up_processes,
            min(args.warm_up_timeout, args.time_limit),
        )
    if args.device == "cpu" and (share := measure.settle()) < measure.IDLE:
        print(f"The machine is busy: torch's threads run {share:.0%} of the time. Expect noise.")
    with ExitStack() as stack:
        if args.instruction_set:
            stack.enter_context(kernels.use("cpp", args.instruction_set))
        time_limit, restart = deadline - perf_counter(), partial(_run_in_new_process, args)
        return suite.run(chosen, args.results, machine, time_limit, args.timeout, restart)


def _run(args: Namespace) -> int:
    before = results.load(args.results)
    failed = _run_benchmarks(args)
    found = results.load(args.results)
    return _conclude(found, _summary(found, before), failed)


def _summary(found: results.Results, before: results.Results) -> list[str]:
    """The short tables that show a run's entries, or failing those, the longer ones."""
    new = {
        table: {name: e for name, e in entries.items() if e != before.get(table, {}).get(name)}
        for table, entries in found.items()
    }
    new |= {table: found[table] for table in ("machines", "roofline") if table in found}
    names = tables.names({table: entries for table, entries in new.items() if entries})
    changed = [name for name in names if name != "roofline"]
    return [name for name in _SUMMARY if name in changed] or changed


def _calibrate(args: Namespace) -> int:
    failed, found = calibration_cli.run(args), results.load(args.results)
    shown = [name for name in tables.names(found) if name in calibration_tables.TABLES]
    return _conclude(found, shown, failed)


def _conclude(found: results.Results, shown: list[str], failed: list[str]) -> int:
    _print(found, shown)
    if failed:
        print(f"\nFailed: {' '.join(failed)}")
    return bool(failed)


def _report(args: Namespace) -> int:
    if not (found := results.load_all(args.results)):
        raise ValueError(f"there is no {args.results}; `bench run` writes it")
    known = [*tables.TABLES, "jobs", *tables.names(found)]
    if unknown := set(args.tables or ()) - set(known):
        raise ValueError(f"no table is named {sorted(unknown)}; choose from {sorted(set(known))}")
    if args.check and not (args.pages or args.plots):
        raise ValueError("--check needs pages or --plots to check")
    stale = report.update_pages(found, args.pages, not args.check)
    stale += report.update_plots(found, args.plots, not args.check) if args.plots else []
    for path in stale:
        print(f"{path} is out of step with {args.results}" if args.check else f"Wrote {path}")
    if args.tables or not (args.pages or args.plots):
        _print(found, args.tables or tables.names(found))
    return args.check and bool(stale)


def main(args: Namespace) -> int:
    """The exit status. Bad input raises `ValueError` or `OSError`."""
    if args.action == "list":
        print(*_tasks(args, Settings(), {}, ["*"]), sep="\n")
        return 0
    return int({"run": _run, "calibrate": _calibrate, "report": _report}[args.action](args))
