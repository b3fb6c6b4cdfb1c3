"""The results file: JSON that maps a table's name to its entries, each under a name of its own.

Every entry names its row of the table "machines", so that one file can hold several runs.
"""

import json
import os
import platform
from hashlib import sha256
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from .. import kernels

Entry = dict[str, Any]
Results = dict[str, dict[str, Entry]]

_PACKAGES = ("pylla", "torch", "triton", "laplace-torch")
# In a directory of results, the tables of CUDA entries have this prefix.
CUDA_PREFIX = "cuda-"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def describe_machine(device: torch.device, instruction_set: str | None = None) -> Entry:
    versions = {
        name: found.version for name in _PACKAGES for found in list(distributions(name=name))[:1]
    }
    gpu = {"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}
    return {
        "device": device.type,
        **gpu,
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "instruction_set": instruction_set or kernels.instruction_sets()[0],
        "versions": {"python": platform.python_version(), **versions},
    }


def load(path: Path) -> Results:
    """The file's tables; none if there is no such file."""
    if not path.exists():
        return {}
    try:
        results = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); name another file") from None
    if not isinstance(results, dict) or "machines" not in results:
        raise ValueError(f"{path} does not hold pylla's benchmark results; name another file")
    return results


def _prefix_cuda_tables(results: Results) -> Results:
    prefixed: Results = {}
    for table, entries in results.items():
        for name, entry in entries.items():
            is_cuda = table != "machines" and get_device_type(entry, results) == "cuda"
            prefixed.setdefault(CUDA_PREFIX * is_cuda + table, {})[name] = entry
    return prefixed


def get_device_type(entry: Entry, results: Results) -> str:
    return results["machines"][entry["machine"]]["device"]


def select_cuda_tables(results: Results) -> Results:
    """The tables that have `CUDA_PREFIX`, without it, and the machines."""
    tables = {
        table.removeprefix(CUDA_PREFIX): entries
        for table, entries in results.items()
        if table.startswith(CUDA_PREFIX)
    }
    return tables | {"machines": results.get("machines", {})}


def load_all(path: Path) -> Results:
    """The tables of a file, or of all the JSON files in a directory, which may not share an entry.

    In a directory, the tables of CUDA entries get `CUDA_PREFIX`.
    """
    if not path.is_dir():
        return load(path)
    merged: Results = {}
    for file in sorted(path.glob("*.json")):
        for table, entries in _prefix_cuda_tables(load(file)).items():
            if table != "machines" and (twice := entries.keys() & merged.get(table, {})):
                raise ValueError(f"{file} repeats {sorted(twice)} of {table}; keep one of each")
            merged.setdefault(table, {}).update(entries)
    return merged


def key(machine: Entry) -> str:
    return sha256(json.dumps(machine, sort_keys=True).encode()).hexdigest()[:6]


def _draft(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f"{path.name}.{os.getpid()}.draft")


def check_writable(path: Path) -> None:
    try:
        (draft := _draft(path)).touch()
    except OSError as error:
        raise ValueError(f"cannot write {path} ({error}); name another file") from None
    draft.unlink()


def update(path: Path, table: str, name: str, entry: Entry, machine: Entry) -> None:
    """Put one entry in the file, and keep the others."""
    results = load(path)
    machines = results.pop("machines", {}) | {key(machine): machine}
    results.setdefault(table, {})[name] = entry | {"machine": key(machine)}
    used = {entry["machine"] for entries in results.values() for entry in entries.values()}
    results["machines"] = {short: machines[short] for short in sorted(used)}
    (draft := _draft(path)).write_text(_dump(results))
    draft.replace(path)


def _dump(results: Results) -> str:
    """One entry a line, to four significant digits, which keeps the file and its diffs small."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    tables = []
    for table, entries in sorted(rounded.items()):
        lines = (json.dumps(dict([item]), ensure_ascii=False)[1:-1] for item in entries.items())
        tables.append(f"{json.dumps(table)}: {{\n  " + ",\n  ".join(lines) + "\n}")
    return "{\n" + ",\n".join(tables) + "\n}\n"


def job(
    ours: float,
    peer: float | None = None,
    *,
    unit: str = "s",
    against: str | None = None,
    ratio: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Entry:
    """An entry that holds one figure, perhaps beside a peer's and with a goal.

    Args:
        against: The peer's name.
        ratio: By default the speed-up peer / ours; under `at_most`, the cost ours / peer.
        at_least, at_most: The goal for the ratio, or for `ours` if there is none.
    """
    if ratio is None and peer is not None:
        ratio = peer / ours if at_most is None else ours / peer
    numbers = {"ours": ours, "peer": peer, "ratio": ratio, "at_least": at_least, "at_most": at_most}
    entry: Entry = {key: float(value) for key, value in numbers.items() if value is not None}
    return entry | {"unit": unit} | ({"against": against} if against else {})
