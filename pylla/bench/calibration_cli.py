"""`python -m pylla bench calibrate`."""

from argparse import ArgumentParser, Namespace
from math import inf
from pathlib import Path

import torch

from .._utils.arguments import check_count
from . import calibration, datasets, results, suite
from .calibration import Study
from .datasets import Limits


def add_arguments(parser: ArgumentParser) -> None:
    option = parser.add_argument
    option(
        "patterns",
        nargs="*",
        help=f"PROBLEM, PROBLEM/METHOD or globs such as '*/VaLLA/0'; the problems are "
        f"{', '.join(datasets.FILES)}, and the methods {', '.join(calibration.METHODS)}",
    )
    option("--data", type=Path, required=True, metavar="FOLDER", help="of .npz files")
    option("--results", type=Path, default="pylla-calibration.json", help="default: %(default)s")
    option("--repeats", type=int, default=Study.repeats, help="splits or seeds; %(default)s")
    for part in Limits._fields:
        option(f"--{part}-rows", type=int, metavar="N", help="use at most so many; default: all")
    option("--steps", type=int, help="the most that VaLLA and mean-field may take")
    option("--cache", type=Path, metavar="FOLDER", help="keep the trained networks there")
    option("--again", action="store_true", help="measure what the results already hold, too")


def run(args: Namespace) -> list[str]:
    """Return the names of the entries that failed."""
    rows = {f"--{part}-rows": getattr(args, f"{part}_rows") for part in Limits._fields}
    limits = Limits(*(n if n is None else check_count(flag, n, 2) for flag, n in rows.items()))
    steps = None if args.steps is None else check_count("--steps", args.steps, least=0)
    study = Study(args.data, check_count("--repeats", args.repeats), limits, steps, args.cache)
    done = results.load(args.results).get(calibration.TABLE, {})
    available = calibration.tasks(study, {} if args.again else done)
    wanted = suite.select(available, args.patterns or ["*"], "`bench calibrate --help`")
    # In the study's own order, which trains each network once.
    chosen = {name: task for name, task in available.items() if name in wanted}
    for problem in dict.fromkeys(name.partition("/")[0] for name in chosen):
        datasets.check_files(args.data, problem)
    return suite.run(chosen, args.results, results.describe_machine(torch.device("cpu")), inf)
