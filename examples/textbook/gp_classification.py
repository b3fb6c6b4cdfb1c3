"""Gaussian process classification of two moons, by Laplace's approximation and variationally.

Where the classes separate, the latent posterior is skewed away from zero. Its mode lies nearer to
zero than its mean does, so Laplace's approximation is the less confident.
"""

import matplotlib.pyplot as plt
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from torch import Tensor

from pylla.gp import GPClassifier, SparseGP


def make_data(rows: int = 120) -> tuple[Tensor, Tensor]:
    x, y = make_moons(rows, noise=0.25, random_state=0)
    return torch.tensor(x), torch.tensor(y)


def fit(x: Tensor, y: Tensor) -> tuple[GPClassifier, SparseGP]:
    """Both posteriors, under the hyperparameters that Laplace's marginal likelihood chooses."""
    laplace = GPClassifier(ScaleKernel(RBFKernel()), "bernoulli").fit(x, y)
    return laplace, SparseGP(laplace.covariance, "bernoulli", x).fit(x, y, iterations=0)


def main() -> Figure:
    x, y = make_data()
    across, up = torch.linspace(-2.5, 3.5, 80), torch.linspace(-2, 2.5, 60)
    grid = torch.cartesian_prod(across, up)
    figure, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    for ax, title, gp in zip(axes, ("Laplace", "variational"), fit(x, y), strict=True):
        p = gp(grid).view(len(across), len(up)).T
        shades = ax.contourf(across, up, p, torch.linspace(0, 1, 21), cmap="RdBu_r")
        ax.scatter(*x.T, c=y, cmap="RdBu_r", edgecolors="w", s=25)
        ax.set_title(title)
    figure.colorbar(shades, label="p(y = 1)")
    return figure


if __name__ == "__main__":
    main().savefig("gp_classification.png")
