"""How a method's time and memory grow with each size, against how they should."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from inspect import signature
from os import cpu_count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._utils.arguments import check_choice
from . import measure, methods
from .measure import Settings
from .results import Entry
from .workloads import Workload, draw_targets, mlp

Problem = Callable[..., tuple[nn.Module, Any, Tensor, Tensor]]

COSTS = ("fit", "predict", "memory")
# The most that each of those should grow, as a power of the size. A full or GP posterior is
# factorised in its first prediction. A Kronecker factor's eigendecomposition is cubic in a width.
EXPECTED: dict[str, dict[str, tuple[float, float, float]]] = {
    "N": {
        **dict.fromkeys(("diag", "kron", "full", "ELLA"), (1, 1, 0)),
        "GP": (2, 3, 2),
        "VaLLA": (0, 1, 0),
    },
    "P": {
        **dict.fromkeys(("diag", "GP", "ELLA", "VaLLA"), (1, 1, 1)),
        "kron": (1.5, 1, 1),
        "full": (2, 3, 2),
    },
    "C": dict.fromkeys(("diag", "kron", "ELLA", "VaLLA"), (1, 1, 1)),
    "M": {"ELLA": (3, 0, 2), "VaLLA": (3, 2, 2)},
    "batch": {"diag": (0, 0, 0), "kron": (0, 0, 0), "VaLLA": (1, 0, 1)},
    "threads": dict.fromkeys(("diag", "kron", "VaLLA"), (-1, -1, 0)),
}
# How far above its expected value an exponent may lie, for noise and caches.
SLACK = 0.25
# The problem's own arguments, for the axes that change the network.
_KEYWORDS = {"P": "width", "C": "outputs"}


def exponent(sizes: Sequence[float], costs: Sequence[float]) -> float:
    """The log-log slope over the three largest sizes, where fixed costs hide the least of it."""
    return float(np.polyfit(np.log(sizes[-3:]), np.log(costs[-3:]), 1)[0])


def _halvings(top: int) -> list[int]:
    return sorted({max(top >> shift, 1) for shift in range(5)})


def axes(problem: Problem) -> list[str]:
    """Those that can be swept on this problem and machine."""
    given = signature(problem).parameters
    lacking = [axis for axis, keyword in _KEYWORDS.items() if keyword not in given]
    lacking += ["threads"] * (cpu_count() == 1)
    return [axis for axis in EXPECTED if axis not in lacking]


def load(problem: Problem, **keywords: int) -> tuple[nn.Module, Any, Tensor, Tensor]:
    try:
        signature(problem).bind()
    except TypeError as error:
        raise ValueError(f"give each of the problem's arguments a default: {error}") from None
    match found := problem(**keywords):
        case nn.Module(), _, Tensor(), Tensor():
            return found
    kinds = [type(part).__name__ for part in (found if isinstance(found, tuple) else [found])]
    raise ValueError(f"a problem returns (model, likelihood, x, y), x and y tensors, got {kinds}")


def _default_values(problem: Problem, axis: str) -> list[int]:
    if axis in _KEYWORDS:
        top = signature(problem).parameters[_KEYWORDS[axis]].default
        # A classifier needs two outputs.
        return [C for C in _halvings(max(top, 8)) if C > 1] if axis == "C" else _halvings(top)
    if axis == "threads":
        return _halvings(min(cpu_count() or 1, max(torch.get_num_threads(), 2)))
    rows = len(load(problem)[2])
    return _halvings(min(rows, {"N": rows, "M": 400, "batch": 512}[axis]))


def _point(
    problem: Problem, axis: str, value: int, method: str, settings: Settings, check: bool
) -> Entry:
    model, likelihood, x, y = load(problem, **{_KEYWORDS[axis]: value} if axis in _KEYWORDS else {})
    if axis in ("N", "M") and value > len(x):
        raise ValueError(f"{axis} = {value} needs as many rows, but the problem has {len(x)}")
    rows = value if axis == "N" else len(x)
    model = deepcopy(model).to(settings.device)
    x, y = x[:rows].to(settings.device), y[:rows].to(settings.device)
    job = Workload(lambda: model, likelihood, x.shape[1:], rows, rows, 256, rows, 10, min(50, rows))
    if axis == "M":
        job = replace(job, num_inducing=value, ella_rows=value)
    elif axis == "batch":
        job = replace(job, batch_size=value)
    (methods.check if check else methods.fit_few)(method, job, model, x, y)
    fit = partial(methods.fit, method, job, model, x, y)
    # Being first, this call also warms up the timed ones.
    memory = measure.peak_memory(lambda: fit()(x), settings.device)
    times = measure.median(fit, lambda posterior: posterior(x), settings=settings)
    weights = sum(p.numel() for p in model.parameters() if p.requires_grad)
    point = {"size": weights if axis == "P" else value, "weights": weights}
    # Under a megabyte, resident memory is noise.
    return point | dict(zip(COSTS, (*times, max(memory or 0, 10**6)), strict=True))


def study(
    problem: Problem,
    axis: str,
    method: str = "kron",
    values: Sequence[int] | None = None,
    *,
    settings: Settings | None = None,
    check: bool = False,
) -> Entry:
    """Fit on a problem's rows and predict them, at each value of one size.

    Args:
        problem: Returns (model, likelihood, x, y). To sweep P it takes a keyword `width`, and to
            sweep C a keyword `outputs`.
        axis: "N", "P", "C", "M" (VaLLA's inducing points, ELLA's subsample), "batch" or "threads".
        values: Of the axis, or for P of the width. By default five, a factor of two apart, up to
            the problem's rows or its keyword's default. C goes from 2 or more to 8 or more.
        check: First compare each network's posterior, on a few rows, with dense float64 algebra.

    Returns:
        The "sizes"; at each, seconds to "fit" and "predict" and peak "memory" in bytes; and for
        those three, the fitted "exponents" and the "expected" ones.
    """
    check_choice("axis", axis, tuple(axes(problem)))
    check_choice(f"for {axis}, method", method, tuple(EXPECTED[axis]))
    values = sorted(set(values or _default_values(problem, axis)))
    # P grows as a width's square, classes are often few, and threads end with the machine's.
    factor = {"P": 4, "C": 4, "threads": 2}.get(axis, 10)
    if values[0] < 1 or values[-1] < factor * values[0]:
        raise ValueError(
            f"{axis} needs positive values that span a factor of {factor}, got {values}"
        )
    threads, points = torch.get_num_threads(), []
    try:
        for value in values:
            torch.set_num_threads(value if axis == "threads" else threads)
            points.append(_point(problem, axis, value, method, settings or Settings(), check))
    finally:
        torch.set_num_threads(threads)
    sizes = [point["size"] for point in points]
    costs = {cost: [point[cost] for point in points] for cost in COSTS}
    return {"axis": axis, "method": method, "weights": points[-1]["weights"], "sizes": sizes} | {
        **costs,
        "exponents": [round(exponent(sizes, found), 2) for found in costs.values()],
        "expected": list(EXPECTED[axis][method]),
    }


def perceptron(
    rows: int = 1024, width: int = 256, outputs: int = 10
) -> tuple[nn.Module, str, Tensor, Tensor]:
    """The suite's own problem: a 32-width-width-outputs classifier."""
    torch.manual_seed(0)
    model, x = mlp(32, width, width, outputs), torch.randn(rows, 32)
    return model, "classification", x, draw_targets(model, "classification", x)


def run(axis: str, method: str, settings: Settings) -> Entry:
    """One of the suite's studies, at sizes where the growing term leads."""
    rows = {"N": 32_768, "M": 8192, "batch": 4096, "threads": 8192}.get(axis, 1024)
    width, top = 256 if axis == "C" else 128, {"P": 512, "C": 64}.get(axis)
    if method == "GP":
        rows = 256 if axis == "N" else 64
    elif method == "full":
        rows, width, top = rows // 4, 8, top and 32
    # Only the linear methods' rows can grow with the run's scale.
    rows = rows if method == "GP" and settings.scale > 1 else settings.rows(rows)
    rows = max(rows, 16)  # for five sizes
    problem = partial(perceptron, rows, width=width)
    return study(
        problem, axis, method, _halvings(top) if top else None, settings=settings, check=True
    )
