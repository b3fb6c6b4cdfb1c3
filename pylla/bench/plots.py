"""The plots of a results file."""

from collections.abc import Callable
from itertools import groupby

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from . import tables
from .methods import METHODS
from .results import Results


def scaling(results: Results) -> Figure:
    """Time and memory against each size."""
    found = groupby(tables.studies(results).items(), lambda item: item[1]["axis"])
    by_axis = {axis: dict(items) for axis, items in found}
    figure = Figure(figsize=(max(2.3 * len(by_axis), 6), 5.2), layout="constrained")
    grid = figure.subplots(2, len(by_axis), squeeze=False, sharex="col", sharey="row")
    lines = {}
    for (axis, studies), (time, memory) in zip(by_axis.items(), grid.T, strict=True):
        for name, e in studies.items():
            style = {"color": f"C{METHODS.index(e['method'])}", "marker": "."}
            seconds = np.add(e["fit"], e["predict"])
            (lines[name.partition(" ")[2]],) = time.loglog(e["sizes"], seconds, **style)
            memory.loglog(e["sizes"], np.divide(e["memory"], 1e6), **style)
        memory.set_xscale("log", base=2)
        memory.set_xlabel(axis)
    grid[0, 0].set_ylabel("fit + predict (s)")
    grid[1, 0].set_ylabel("peak memory (MB)")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=6, frameon=False)
    return figure


def roofline(results: Results) -> Figure:
    """Each op's rate against its FLOPs for each byte, under the machine's limits."""
    figure, peaks = Figure(figsize=(9, 3.8), layout="constrained"), results["roofline"]["peaks"]
    cases = {name: e for name, e in results["ops"].items() if e["kind"] != "small"}
    ops = sorted({name.partition("-")[0] for name in cases})
    intensity = np.geomspace(0.2, 2000, 200)
    for dtype, ax in zip(("float32", "float64"), figure.subplots(1, 2, sharey=True), strict=True):
        ax.loglog(intensity, np.minimum(peaks[dtype], intensity * peaks["bandwidth"]) / 1e9, "k")
        for name, e in cases.items():
            if e["dtype"] == dtype:
                op = name.partition("-")[0]
                place = e["flops"] / e["bytes"], e["flops"] / e["forward"][0] / 1e9
                marker = "o" if e["kind"] == "large" else "x"
                ax.plot(*place, marker, color=f"C{ops.index(op)}")
        ax.set(title=f"{dtype} products (× untuned)", xlabel="FLOPs a byte")
    figure.axes[0].set_ylabel("useful GFLOP/s")
    patches = [Patch(color=f"C{index}") for index in range(len(ops))]
    figure.legend(patches, ops, loc="outside right center", frameon=False)
    return figure


# A plot's name: the entries that it shows, and how.
PLOTS: dict[str, tuple[str, Callable[[Results], Figure]]] = {
    "scaling": ("scaling", scaling),
    "roofline": ("ops", roofline),
}
