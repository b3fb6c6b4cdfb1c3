"""Figures and tables as Markdown text."""

from collections.abc import Iterable, Mapping, Sequence

from .results import Entry

EMPTY = "Not measured."


def number(value: float) -> str:
    """Three significant digits, with no exponent unless it is tiny."""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def quantity(value: float, unit: str = "s") -> str:
    """A figure with its unit. Seconds and bytes take a prefix."""
    scales = {
        "s": {"s": 1, "ms": 1e-3, "µs": 1e-6},
        "B": {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1},
    }.get(unit, {unit: 1})
    unit = next((name for name, scale in scales.items() if value >= scale), list(scales)[-1])
    return f"{number(value / scales[unit])} {unit}".strip()


def times(ratio: float) -> str:
    return f"{number(ratio)}×" if ratio >= 10 else f"{ratio:.2f}×"


def verdict(goal: str, met: bool) -> str:
    return goal if met else f"{goal}, **missed**"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns that are empty throughout are left out."""
    cells = [list(map(str, row)) for row in rows]
    if not cells:
        return EMPTY
    kept = [column for column in range(len(header)) if any(row[column] for row in cells)]
    lines = [header, ["---"] * len(header), *cells]
    return "\n".join("| " + " | ".join(line[column] for column in kept) + " |" for line in lines)


def jobs(entries: Mapping[str, Entry]) -> str:
    """The table of entries made by `results.job`."""
    return table(
        ["Job", "pylla", "Beside", "Ratio", "Goal"],
        ([entry.get("title", name), *_job_cells(entry)] for name, entry in entries.items()),
    )


def _job_cells(entry: Entry) -> list[str]:
    if "skipped" in entry:
        return [f"skipped: {entry['skipped']}", "", "", ""]
    unit, ratio = entry["unit"], entry.get("ratio")
    peer = [entry.get("against"), quantity(entry["peer"], unit) if "peer" in entry else None]
    judged, goals = entry["ours"] if ratio is None else ratio, []
    for key, sign, direction in (("at_least", "≥", 1), ("at_most", "≤", -1)):
        if (goal := entry.get(key)) is not None:
            text = quantity(goal, unit) if ratio is None else f"{number(goal)}×"
            goals.append(verdict(f"{sign} {text}", direction * (judged - goal) >= 0))
    return [
        quantity(entry["ours"], unit),
        ": ".join(filter(None, peer)),
        "" if ratio is None else times(ratio),
        ", ".join(goals),
    ]
