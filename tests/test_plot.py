import io
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from pylla import plot

P, Y = [[0.6, 0.4], [0.6, 0.4], [0.1, 0.9]], [0, 1, 1]
DRAW = {
    "bands": lambda **options: plot.error_bands([0, 1], [0, 1], [1, 1], sigma_noise=0, **options),
    "reliability": lambda **options: plot.reliability_diagram(P, Y, **options),
}


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(params=DRAW)
def draw(request):
    return DRAW[request.param]


def test_bands_are_sorted_and_hold_the_noise(ax, device):
    x = torch.tensor([[2.0], [0.0], [1.0]], device=device, requires_grad=True)
    covariance = torch.tensor([9.0, 0.0, 48.0]).reshape(3, 1, 1)
    plot.error_bands(x, 10 * x, covariance, sigma_noise=4, k=(1, 3), data=(x, -x), ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[0, 0], [1, 10], [2, 20]]
    *bands, points = ax.collections
    for k, band in zip((1, 3), bands, strict=True):
        corners = {(i, 10 * i + s * k * std) for i, std in enumerate([4, 8, 5]) for s in (-1, 1)}
        assert set(map(tuple, band.get_paths()[0].vertices)) == corners
    assert points.get_offsets().tolist() == [[2, -2], [0, 0], [1, -1]]


def test_the_diagram_shows_the_bins_and_one_diagonal(ax):
    for _ in range(2):
        plot.reliability_diagram(P, Y, bins=4, ax=ax)
    curve, diagonal, _ = ax.lines
    np.testing.assert_allclose(curve.get_xydata(), [[0.6, 0.5], [0.9, 1]])
    assert diagonal.get_xydata().tolist() == [[0, 0], [1, 1]]
    fuller, emptier = ax.collections[0].get_sizes()
    assert fuller > emptier


def test_calls_share_an_axis_in_their_own_colours(draw, ax):
    assert draw(label="a", ax=ax) is draw(label="b", ax=ax) is draw(color="red", ax=ax) is ax
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b"]
    colours = [to_rgb(drawn.get_facecolor()[0]) for drawn in ax.collections]
    assert colours == [to_rgb(name) for name in ("C0", "C1", "red")]


@pytest.mark.parametrize("parse_math", [True, False])
def test_labels_are_drawn_as_typed(ax, parse_math):
    labels = [r"$5 or $\bad{ $6 $", r"\$1", "_first"]
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": parse_math}):
        for label in labels:
            DRAW["bands"](label=label, ax=ax)
        ax.legend(loc="lower right")
        ax.figure.savefig(svg, format="svg")
    for label in labels:
        assert f">{label}</text>" in svg.getvalue().replace("\N{ZERO WIDTH SPACE}", "")


def test_without_axes_each_call_makes_a_figure(draw):
    pyplot.switch_backend("agg")
    first, second = draw(), draw()
    pyplot.close("all")
    assert first.figure is not second.figure


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [0, 1, 2]}, "x has 3 rows, but mean has 2"),
        ({"x": np.ones((2, 2))}, "x must hold one number a row"),
        ({"mean": np.ones((2, 2)), "variance": np.ones((2, 2))}, "mean must hold one number"),
        ({"variance": [1, -1]}, "negative"),
        ({"data": ([0, 1], [0])}, "the data's y has 1"),
        ({"k": 0}, "k must be positive"),
    ],
)
def test_bad_input_draws_nothing(ax, change, message):
    good = {"x": [0, 1], "mean": [0, 1], "variance": [1, 1], "sigma_noise": 0}
    with pytest.raises(ValueError, match=message):
        plot.error_bands(**good | change, ax=ax)
    assert not ax.has_data()


def test_a_missing_matplotlib_names_the_extra(draw, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"pylla\[plot\]"):
        draw()


def test_importing_loads_no_matplotlib():
    code = "import sys, pylla.plot; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
