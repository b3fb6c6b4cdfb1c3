"""Error bars for one trained network, by five methods, on a 1-D regression with gaps.

Exact linearised Laplace (LLA) is the reference. VaLLA and ELLA approximate it from M points, and
every method has the same prior and noise. HMC samples the network itself, which takes minutes.

Run: python examples/valla_picture.py [FILE.png [HMC's draws a chain]]
"""

import sys
from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import arviz
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

import pylla
from pylla import samplers

NOISE, PRIOR = 0.1, 1.0
CHAINS, DRAWS = 8, 200
TOP = 3.6  # of each panel
EXACT = "Exact linearised Laplace"
COLOURS = {"Exact": "#52606d", "Laplace": "#b04a78", "HMC": "#2a9073"}
COLOURS |= {"VaLLA": "#2470c4", "ELLA": "#d9822b"}

Data = tuple[Tensor, Tensor]


class Band(NamedTuple):
    """A prediction of y on the grid, the inducing inputs that it came from, and a remark."""

    y: Normal
    points: Tensor | None = None
    note: str = ""


def make_data(rows: int) -> Data:
    """Three clusters."""
    centres = torch.tensor([-1.5, 0.0, 1.5], dtype=torch.float64).repeat_interleave(rows // 3)
    x = (centres + 0.85 * (torch.rand_like(centres) - 0.5))[:, None]
    return x, 0.7 * (2.2 * x).sin() + 0.45 * (7 * x).cos() + NOISE * torch.randn_like(x)


def train(x: Tensor, y: Tensor, width: int, steps: int) -> nn.Module:
    """The weights' mode under the prior and the noise that the posteriors will use."""
    layers = nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    model = nn.Sequential(*layers).double()
    adam = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=PRIOR, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    for _ in range(steps):
        ((model(x) - y).square().sum() / (2 * NOISE**2)).backward()
        adam.step()
        adam.zero_grad()
        schedule.step()
    return model


def band(moments: Sequence[Tensor], points: Tensor | None = None, note: str = "") -> Band:
    mean, variance = (part.flatten().double() for part in moments)
    return Band(Normal(mean, (variance + NOISE**2).sqrt()), points, note)


def hmc(model: nn.Module, data: Data, grid: Tensor, draws: int, leaps: int) -> Band:
    """The network's own posterior, from chains that start at independent draws of the prior.

    The data allow only tiny steps, while most directions are as wide as the prior. So a trajectory
    needs thousands of `leaps`, which take half as long in float32.
    """
    target = samplers.LogPosterior(deepcopy(model).float(), "regression", data, NOISE, PRIOR)
    start = torch.randn_like(target.start(CHAINS)) / PRIOR**0.5
    options = {"inverse_mass_matrix": None, "step_size": 1e-4, "target_acceptance": 0.9}
    result = samplers.hmc(target, start, draws // 3, draws, num_steps=leaps, **options)
    # Many weights give one function, so the chains are compared on their predictions.
    f = target.posterior(result.draws).functional_samples(grid, n_samples=CHAINS * draws)
    trace = result.to_arviz({"f": f.view(CHAINS, draws, -1)})
    rhat, ess = float(arviz.rhat(trace)["f"].max()), float(arviz.ess(trace)["f"].min())
    return band((f.mean(0), f.var(0)), note=f"at worst R-hat {rhat:.3f}, ESS {ess:,.0f}")


def predict(
    model: nn.Module,
    data: Data,
    grid: Tensor,
    sizes: Sequence[int] = (10, 20, 30),
    steps: int = 500,
    draws: int = DRAWS,
    leaps: int = 2500,
) -> dict[str, Band]:
    """Each method's `Band`, by its title."""
    shared = {"sigma_noise": NOISE, "prior_precision": PRIOR}
    exact = pylla.Laplace(model, "regression", "all", "full", **shared)
    exact.fit(data)
    bands = {EXACT: band(exact(grid))}
    sampled = band(exact(grid, pred_type="nn", link_approx="mc", n_samples=500))
    if (narrowest := 2 * sampled.y.stddev.min()) > TOP:
        sampled = sampled._replace(note=f"off the chart: ± {narrowest:.0f} or more")
    bands["Laplace, weights sampled"] = sampled
    bands["HMC"] = hmc(model, data, grid, draws, leaps)

    for M in sizes:
        start = data[0].quantile((torch.arange(M).double() + 0.5) / M, 0)
        valla = pylla.VaLLA(model, "regression", start, alpha=0, **shared)
        valla.fit(data, iterations=steps, learn_prior=False, learn_noise=False)
        bands[f"VaLLA, M = {M}"] = band(valla(grid), valla.inducing_locations)
    for M in sizes:
        ella = pylla.ELLA(model, "regression", M, M, **shared)
        ella.fit(data)
        bands[f"ELLA, M = {M}"] = band(ella(grid))
    return bands


def divergences(bands: dict[str, Band]) -> dict[str, float]:
    """KL(band ‖ exact LLA) of y at each point of the grid, averaged, in nats."""
    return {name: kl_divergence(b.y, bands[EXACT].y).mean().item() for name, b in bands.items()}


def rounded(value: float) -> str:
    return np.format_float_positional(value, 2, fractional=False, trim="-")


def edges(y: Normal) -> tuple[Tensor, Tensor]:
    return y.mean - 2 * y.stddev, y.mean + 2 * y.stddev


def draw(data: Data, grid: Tensor, bands: dict[str, Band]) -> Figure:
    figure = Figure(figsize=(10, 6.8), layout="constrained")
    axes = figure.subplots(3, len(bands) // 3, sharex=True, sharey=True)
    x, kl = grid.flatten(), divergences(bands)
    for ax, (name, (y, points, note)) in zip(axes.flat, bands.items(), strict=True):
        colour = COLOURS[name.replace(",", " ").split()[0]]
        ax.fill_between(x, *edges(y), color=colour, alpha=0.25, linewidth=0)
        ax.plot(x, y.mean, color=colour, linewidth=1.5)
        ax.scatter(*data, s=3, color="#1f2933", linewidths=0, zorder=3)
        ax.set_title(name, loc="left", fontsize=11, fontweight="bold", color=colour)
        if name != EXACT:
            ax.plot(x, torch.stack(edges(bands[EXACT].y), 1), "--", color="#52606d", linewidth=0.8)
            ax.set_title(f"KL {rounded(kl[name])}", loc="right", fontsize=10)
        ax.text(0, 0.1 - TOP, note, color=colour, ha="center", va="bottom", fontsize=9.5)
        if points is not None:
            ax.plot(points, torch.full_like(points, 0.15 - TOP), "|", color=colour, markersize=6)
        ax.set(xlim=x[[0, -1]].tolist(), ylim=(-TOP, TOP), xticks=[], yticks=[])
        ax.spines[:].set_color("#d5dbe1")
    figure.supxlabel(
        "Mean ± 2 standard deviations.   Dashes: exact linearised Laplace.   "
        "KL: to it, in nats a point.   Ticks: inducing inputs.",
        fontsize=9.5,
        color="#52606d",
    )
    return figure


def main(path: str = "valla.png", draws: int | str = DRAWS) -> None:
    torch.manual_seed(0)
    data, grid = make_data(150), torch.linspace(-2.5, 2.5, 300, dtype=torch.float64)[:, None]
    bands = predict(train(*data, width=50, steps=3000), data, grid, draws=int(draws))
    for name, kl in divergences(bands).items():
        print(f"{name:28}KL {rounded(kl):10}{bands[name].note}".rstrip())
    draw(data, grid, bands).savefig(path, dpi=160)
    Image.open(path).convert("RGB").quantize().save(path, optimize=True)  # a third of the bytes


if __name__ == "__main__":
    main(*sys.argv[1:3])
