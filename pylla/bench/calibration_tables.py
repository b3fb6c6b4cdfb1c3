"""The calibration study's tables, as Markdown."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean, stdev

from .calibration import METHODS, TABLE
from .datasets import FILES, UCI
from .markdown import number, table
from .results import Entry, Results

# The NLL and AUC in the result files of VaLLA's and ELLA's authors, on the full data sets.
_PUBLISHED = {
    "mnist": {"plain": "0.076 / 0.905", "VaLLA": "0.076 / 0.916"},
    "fashion": {"plain": "0.373 / 0.874", "VaLLA": "0.355 / 0.923"},
    "resnet20": {"plain": "0.282 / 0.881", "VaLLA": "0.228 / 0.920", "ELLA": "0.231 / –"},
}


def _entries(results: Results, problem: str, method: str) -> dict[str, Entry]:
    """By repeat. Only those of the plain network's sizes count, since only they compare with it."""
    found, prefix = results.get(TABLE, {}), f"{problem}/{method}/"
    repeats = {key.removeprefix(prefix): e for key, e in found.items() if key.startswith(prefix)}
    if method == "plain":
        rows = max((e["rows"] for e in repeats.values()), default=None)
        return {repeat: e for repeat, e in repeats.items() if e["rows"] == rows}
    plain = _entries(results, problem, "plain")
    return {r: e for r, e in repeats.items() if r in plain and e["rows"] == plain[r]["rows"]}


def _spread(values: Sequence[float], digits: int = 3) -> str:
    parts = [fmean(values), *([stdev(values)] if values[1:] else [])]
    return " ± ".join(f"{part:.{digits}f}" for part in parts).replace("-", "−")


def _cell(results: Results, problem: str, method: str, key: str, digits: int = 3) -> str:
    """An NLL above the plain network's on the same repeats is in bold."""
    if not (entries := _entries(results, problem, method)):
        return ""
    if key == "seconds":
        phases = (fmean(e[phase] for e in entries.values()) for phase in ("fit", "predict"))
        return " + ".join(f"{seconds:.{2 if seconds < 10 else 0}f}" for seconds in phases)
    values, plain = [e[key] for e in entries.values()], _entries(results, problem, "plain")
    worse = key == "nll" and fmean(values) > fmean(plain[r][key] for r in entries) + 10**-digits
    return f"**{_spread(values, digits)}**" if worse else _spread(values, digits)


def _regression(key: str, digits: int, results: Results) -> str:
    rows = (
        [method.title, *(_cell(results, problem, name, key, digits) for problem in UCI)]
        for name, method in METHODS.items()
    )
    return table(["", *UCI], (row for row in rows if any(row[1:])))


def _images(problem: str, results: Results) -> str:
    plain = _entries(results, problem, "plain")

    def row(name: str, entries: dict[str, Entry]) -> list[str]:
        cell = partial(_cell, results, problem, name)
        cuts = [100 * (1 - e["nll"] / plain[repeat]["nll"]) for repeat, e in entries.items()]
        return [
            *(METHODS[name].title, cell("nll"), "" if name == "plain" else _spread(cuts, 1)),
            *(cell("ece"), cell("auc"), cell("seconds"), _PUBLISHED[problem].get(name, "")),
        ]

    header = ["", "NLL", "Cut, %", "ECE", "OOD AUC", "Seconds", "Published NLL / AUC"]
    return table(
        header, (row(m, found) for m in METHODS if (found := _entries(results, problem, m)))
    )


def _sizes(results: Results) -> str:
    def row(problem: str, plain: dict[str, Entry]) -> list[object]:
        rows = [*map(number, next(iter(plain.values()))["rows"]), ""][:4]
        found = {name: _entries(results, problem, name) for name in METHODS}
        notes = [f"{m}: {len(e)} of them" for m, e in found.items() if 0 < len(e) < len(plain)]
        for name, entries in found.items():
            caps = Counter(e["cap"] for e in entries.values() if "cap" in e)
            for cap, count in sorted(caps.items()):
                some = f" in {count} of them" * (count < len(entries))
                notes.append(f"{name}: at most {cap} steps{some}")
        return [problem, *rows, len(plain), "; ".join(notes)]

    header = ["Problem", "Training rows", "Validation", "Test", "Foreign", "Repeats", "Notes"]
    return table(header, (row(p, found) for p in FILES if (found := _entries(results, p, "plain"))))


TABLES: dict[str, Callable[[Results], str]] = {
    TABLE: _sizes,
    "uci-nll": partial(_regression, "nll", 2),
    "uci-crps": partial(_regression, "crps", 3),
    "uci-coverage": partial(_regression, "coverage", 2),
    "uci-seconds": partial(_regression, "seconds", 2),
    **{problem: partial(_images, problem) for problem in _PUBLISHED},
}
