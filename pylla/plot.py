"""Pictures of predictions. Each draws on `ax`, or on a new pyplot figure, and returns the axes.

Matplotlib, which the `plot` extra installs, is imported on the first call.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from .metrics import Values, _marginals, _vector, reliability

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D
    from matplotlib.typing import ColorType

__all__ = ["error_bands", "reliability_diagram"]


def error_bands(
    x: Values,
    mean: Values,
    variance: Values,
    *,
    sigma_noise: float | Tensor,
    k: float | Sequence[float] = 2,
    data: tuple[Values, Values] | None = None,
    label: str | None = None,
    color: "ColorType | None" = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """One output's mean, ± k standard deviations, over inputs [N] or [N, 1] in any order.

    Args:
        variance: As a posterior gives it: [N, 1, 1], [N, 1] or [N], without the noise.
        sigma_noise: The posterior's, for bands on observations; 0 for bands on the function.
        k: One width, or several for nested bands.
        data: Points (x, y) to draw too.
    """
    mean, std = _marginals(mean, variance, sigma_noise)
    x, mean = _pairs(x, mean, "x", "mean")
    points = None if data is None else _pairs(data[0], data[1], "the data's x", "the data's y")
    widths = _vector("k", np.atleast_1d(k))
    if widths.min() <= 0:
        raise ValueError(f"k must be positive, got {k}")
    order = x.argsort(stable=True)
    x, mean, std = x[order], mean[order], std[order, 0]
    line, ax = _curve(x, mean, label, color, ax)
    for width in widths:
        low, high = mean - width * std, mean + width * std
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if points is not None:
        ax.scatter(*points, s=10, color=ax.xaxis.label.get_color(), alpha=0.7, linewidths=0)
    return ax


def reliability_diagram(
    probabilities: Values,
    labels: Values,
    bins: int = 15,
    *,
    label: str | None = None,
    color: "ColorType | None" = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Accuracy against confidence. A marker's area grows with its bin's share of the rows."""
    confidence, accuracy, share = reliability(probabilities, labels, bins)
    line, ax = _curve(confidence, accuracy, label, color, ax)
    areas, rim = 24 + 120 * share, ax.get_facecolor()
    ax.scatter(confidence, accuracy, areas, color=line.get_color(), edgecolors=rim, zorder=3)
    if not any(drawn.get_gid() == "calibrated" for drawn in ax.lines):
        ax.plot([0, 1], [0, 1], ":", color="grey", zorder=1, gid="calibrated")
        ax.set(xlabel="confidence", ylabel="accuracy", xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
    return ax


def _pairs(x: Values, y: Values, x_name: str, y_name: str) -> tuple[Tensor, Tensor]:
    x, y = _vector(x_name, x), _vector(y_name, y)
    if len(x) != len(y):
        raise ValueError(f"{x_name} has {len(x)} rows, but {y_name} has {len(y)}")
    return x, y


def _curve(
    x: Tensor, y: Tensor, label: str | None, color: "ColorType | None", ax: "Axes | None"
) -> "tuple[Line2D, Axes]":
    """Draw a line and, if it has a label, list that in the legend as plain text."""
    try:
        from matplotlib import rcParams
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("pylla.plot needs matplotlib: install pylla[plot]") from error
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").add_subplot()
    (line,) = ax.plot(x, y, color=color)
    if label:
        # Escapes, unlike a setting on the legend's text, outlive a later call to ax.legend().
        text = str(label).replace("$", r"\$") if rcParams["text.parse_math"] else str(label)
        # A legend skips labels that start with an underscore.
        line.set_label("\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text)
        ax.legend()
    return line, ax
