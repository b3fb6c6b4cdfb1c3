"""The tables of a results file, as Markdown."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby

import numpy as np

from . import calibration, calibration_tables, markdown, scaling
from .markdown import number, quantity, table, times, verdict
from .methods import CELLS, METHODS
from .ops import with_share
from .results import CUDA_PREFIX, Entry, Results, get_device_type, select_cuda_tables
from .workloads import WORKLOADS

# What the projection assumes.
_GPU_FLOPS, _ROWS, _GPU_COUNTS = 50e12, 10**10, (1, 8, 64, 512)
# On CUDA, an op owes no 2× over a reference that exceeds this share of the roofline.
_FAST_REFERENCE_SHARE = 0.4


def _ops(results: Results, kind: str) -> dict[str, Entry]:
    """A later run on an entry's machine may have found a higher peak."""
    peaks = results.get("roofline", {}).get("peaks", {})
    return {
        name: with_share(e, peaks) if e["machine"] == peaks.get("machine") else e
        for name, e in sorted(results.get("ops", {}).items())
        if e["kind"] == kind
    }


def _speed_up(pair: list[float] | None) -> float:
    return pair[1] / pair[0] if pair else 0.0


def _misses(name: str, entry: Entry, results: Results) -> list[str]:
    """The goals that a case misses. Only those of large shapes include a speed-up and a share.

    The KL op is judged with its gradient, and owes no share of the roofline.
    """
    is_cuda, misses = get_device_type(entry, results) == "cuda", []
    speed_up, share = _speed_up(entry["forward"]), 0.5 if is_cuda else 0.7
    if entry["kind"] == "large" and name.startswith("decoupled_kl"):
        misses += ["2×"] * (_speed_up(entry["backward"]) < 2)
    elif entry["kind"] == "large":
        is_exempt = is_cuda and entry["share"] / speed_up > _FAST_REFERENCE_SHARE
        misses += ["2×"] * (speed_up < 2 and not is_exempt)
        misses += [f"{share:.0%}"] * (entry["share"] < share)
    if is_cuda:
        misses += [f"slower {key}" for key in ("forward", "backward") if _speed_up(entry[key]) < 1]
    return misses


def _op_table(kind: str, results: Results) -> str:
    def row(name: str, e: Entry) -> list[str]:
        seconds = e["forward"][0]
        return [
            *(name, e["dtype"], quantity(seconds), number(e["flops"] / seconds / 1e9)),
            *(quantity(e["bytes"], "B"), f"{e['share']:.0%}", times(_speed_up(e["forward"]))),
            times(_speed_up(e["backward"])) if "backward" in e else "",
            times(e["dense"] / seconds) if "dense" in e else "",
            "" if None in e["memory"] else " / ".join(f"{m / 1e6:.0f}" for m in e["memory"]),
            " ".join(f"**{miss}**" for miss in _misses(name, e, results)),
        ]

    header = ["Case", "Products", "Time", "GFLOP/s", "Bytes", "Roofline", "Over reference"]
    header += ["With backward", "Over dense", "Peak MB / reference's", "Missed"]
    return table(header, (row(*item) for item in _ops(results, kind).items()))


def _small_ops(results: Results) -> str:
    def row(name: str, e: Entry) -> list[str]:
        ours, reference = e["forward"]
        dense = quantity(e["dense"]) if "dense" in e else ""
        goal = verdict("≤ 15 µs slower", ours - reference <= 15e-6)
        backward = ""
        if get_device_type(e, results) == "cuda":
            goal = verdict("never slower", not _misses(name, e, results))
            backward = " / ".join(map(quantity, e["backward"]))
        return [name, quantity(ours), quantity(reference), backward, dense, goal]

    rows = (row(*item) for item in _ops(results, "small").items())
    return table(
        ["Case", "Time", "Reference", "With backward / reference's", "Dense", "Goal"], rows
    )


def _span(values: Iterable[float], text: Callable[[float], str]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(text, ordered[:1] + ordered[-1:])))


def _op_summary(results: Results) -> str:
    def row(op: str, cases: dict[str, Entry]) -> list[str]:
        met = sum(not _misses(*item, results) for item in cases.items())
        return [
            op,
            _span((_speed_up(e["forward"]) for e in cases.values()), times),
            _span((_speed_up(e["backward"]) for e in cases.values() if "backward" in e), times),
            _span((e["share"] for e in cases.values()), "{:.0%}".format),
            f"{met} of {len(cases)}",
        ]

    by_op = groupby(_ops(results, "large").items(), lambda item: item[0].partition("-")[0])
    rows = (row(op, dict(cases)) for op, cases in by_op)
    return table(
        ["Op", "Over reference", "With backward", "Roofline", "Cases at their goals"], rows
    )


def _roofline(results: Results) -> str:
    keys = "float32", "float64", "bandwidth"
    rows = ([number(e[key] / 1e9) for key in keys] for e in results.get("roofline", {}).values())
    return table(["float32 GFLOP/s", "float64 GFLOP/s", "Memory GB/s"], rows)


def _cells(results: Results) -> dict[str, Entry]:
    found = results.get("methods", {})
    return {name: found[name] for name in map(" ".join, CELLS) if name in found}


def _total(phases: Entry) -> float:
    return phases["fit"] + phases["predict"]


def _fastest(entry: Entry, key: str, cost: Callable[[Entry], float]) -> tuple[str, Entry]:
    """The quickest of the backends that got as far as `key`; an empty entry if none did."""
    peers = [(name.removesuffix("GGN"), e) for name, e in entry["peers"].items() if key in e]
    return min(peers, key=lambda peer: cost(peer[1]), default=("", {}))


def _get_ratio(entry: Entry) -> tuple[float | None, bool]:
    """The speed-up over the fastest backend, and whether a timeout makes it a lower bound."""
    ours, peer = _total(entry["pylla"]), _fastest(entry, "fit", _total)[1]
    if peer:
        return _total(peer) / ours, False
    bounds = [e["lower_bound"] / ours for e in entry["peers"].values() if "lower_bound" in e]
    return min(bounds, default=None), bool(bounds)


def _ratio(entry: Entry) -> str:
    ratio, is_bound = _get_ratio(entry)
    if ratio is None:
        return f"({quantity(_total(entry['pylla']))})"
    return "> " * is_bound + times(ratio)


def _describe_peer(peer: Entry) -> str:
    if "lower_bound" in peer:
        return f"over {quantity(peer['lower_bound'])}"
    return peer.get("failure") or quantity(_total(peer))


def _methods(results: Results) -> str:
    def phases(e: Entry) -> str:
        return f"{number(e['fit'])} + {number(e['predict'])}"

    def row(name: str, entry: Entry) -> list[str]:
        ours, (backend, peer) = entry["pylla"], _fastest(entry, "fit", _total)
        goal = f"{entry['goal']}×" if entry["goal"] else ""
        others = "; ".join(
            f"{other.removesuffix('GGN')}: {_describe_peer(e)}"
            for other, e in entry["peers"].items()
            if e is not peer
        )
        start = [name, "{:,} / {:,}".format(*entry["rows"]), phases(ours)]
        ratio, is_bound = _get_ratio(entry)
        if ratio is None:
            return [*start, "", "", "", goal, "", others]
        if is_bound:
            goal += ", undecided" * bool(goal and ratio < entry["goal"])
            return [*start, "", "", _ratio(entry), goal, "", others]
        slower = [f"**{key} slower**" for key in ("fit", "predict") if ours[key] > peer[key]]
        goal = ", ".join([verdict(goal, ratio >= entry["goal"])] * bool(goal) + slower)
        difference = f"{peer['difference']:.0e}" if "difference" in peer else ""
        return [*start, phases(peer), backend, times(ratio), goal, difference, others]

    header = ["Cell", "Train / test rows", "pylla", "laplace-torch", "Its backend", "Ratio"]
    header += ["Goal", "Difference", "Other backends"]
    return table(header, (row(*item) for item in _cells(results).items()))


def _grid(text: Callable[[Entry], str], results: Results) -> str:
    """Workloads by methods."""
    cells = _cells(results)
    rows = (
        [job.description, *(text(e) if (e := cells.get(f"{name} {m}")) else "" for m in METHODS)]
        for name, job in WORKLOADS.items()
    )
    return table(["", *METHODS], (row for row in rows if any(row[1:])))


def _single_row(entry: Entry) -> str:
    ours, peer = entry["pylla"]["row"], _fastest(entry, "row", lambda e: e["row"])[1]
    return quantity(ours) + (f", {times(peer['row'] / ours)}" if peer else "")


def studies(results: Results) -> dict[str, Entry]:
    order = list(scaling.EXPECTED)
    found = sorted(results.get("scaling", {}).items())
    return dict(sorted(found, key=lambda item: order.index(item[1]["axis"])))


def _scaling(results: Results) -> str:
    def cell(found: float, expected: float) -> str:
        text = f"{found + 0.0:.2f} ({expected:g})"
        return f"**{text}**" if found > expected + scaling.SLACK else text

    rows = (
        [
            *name.split(" ", 1),
            f"{e['sizes'][0]:,} to {e['sizes'][-1]:,}",
            *map(cell, e["exponents"], e["expected"]),
        ]
        for name, e in studies(results).items()
    )
    return table(["Size", "Method", "Range", "Fit", "Predict", "Memory"], rows)


def _projection(results: Results) -> str:
    def row(name: str, e: Entry) -> list[str]:
        each = np.polyfit(e["sizes"], e["fit"], 1)[0]
        start = [name.removeprefix("N "), f"{e['weights']:,}"]
        if each <= 0:
            return [*start, "too few rows to tell", *[""] * len(_GPU_COUNTS)]
        # The file's peak is the best yet seen, but a later run may have been on another machine.
        peaks = results["roofline"]["peaks"]
        ours = peaks["machine"] == e["machine"] or "peak" not in e
        measured = get_device_type(e, results) == "cuda"
        gain = 1 if measured else _GPU_FLOPS / (peaks["float32"] if ours else e["peak"])
        projected = (quantity(each * _ROWS / gain / count) for count in _GPU_COUNTS)
        return [*start, quantity(each), *projected]

    linear = (
        i for i in studies(results).items() if (i[1]["axis"], i[1]["expected"][0]) == ("N", 1)
    )
    header = ["Method", "Weights", "Measured, a row"]
    header += [f"Projected, {count} GPU{'s' * (count > 1)}" for count in _GPU_COUNTS]
    return table(header, (row(*item) for item in linear))


# A table's name: the entries that it shows, and how.
TABLES: dict[str, tuple[str, Callable[[Results], str]]] = {
    "speed": ("methods", partial(_grid, _ratio)),
    "methods": ("methods", _methods),
    "single-row": ("methods", partial(_grid, _single_row)),
    "roofline": ("roofline", _roofline),
    "kernels": ("ops", _op_summary),
    "ops": ("ops", partial(_op_table, "large")),
    "small-ops": ("ops", _small_ops),
    "untuned-ops": ("ops", partial(_op_table, "untuned")),
    "scaling": ("scaling", _scaling),
    "projection": ("scaling", _projection),
    **{name: (calibration.TABLE, draw) for name, draw in calibration_tables.TABLES.items()},
}


def _conditions(entry: Entry, results: Results) -> str:
    machine = results["machines"][entry["machine"]]
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] > 1)}"
    cpu = f"{machine['processor']}, {threads}, {machine['instruction_set']}"
    scale = f", with `--scale {entry['scale']:g}`" if "scale" in entry else ""
    versions = machine["versions"]
    triton = f", Triton {versions['triton']}" if "gpu" in machine and "triton" in versions else ""
    return f"{machine.get('gpu', cpu)}, torch {versions['torch']}{triton}{scale}"


def names(results: Results) -> list[str]:
    """The tables that have something to show."""
    built = [
        name
        for name, (source, draw) in TABLES.items()
        if source in results and draw(results) != markdown.EMPTY
    ]
    others = sorted(results.keys() - TABLES.keys() - {"machines"})
    if any(name.startswith(CUDA_PREFIX) for name in others):
        others = [name for name in others if not name.startswith(CUDA_PREFIX)]
        others += [CUDA_PREFIX + name for name in names(select_cuda_tables(results))]
    return built + others


def render(results: Results, name: str) -> str:
    """A table, and what it was measured on. Any other name than those of `TABLES` is of jobs."""
    if name.startswith(CUDA_PREFIX):
        return render(select_cuda_tables(results), name.removeprefix(CUDA_PREFIX))
    source, draw = TABLES.get(name, (name, lambda _: markdown.jobs(results.get(name, {}))))
    text = draw(results)
    if text == markdown.EMPTY:
        return text
    conditions = sorted({_conditions(entry, results) for entry in results[source].values()})
    return f"{text}\n\nMeasured on {'; '.join(conditions)}."
