"""Gaussian process regression, with the lengthscale chosen by the marginal likelihood.

A short lengthscale spreads the prior over too many functions. A long one takes signal for noise.
"""

import matplotlib.pyplot as plt
import torch
from gpytorch.kernels import RBFKernel
from matplotlib.figure import Figure
from torch import Tensor

from pylla.gp import GPRegressor
from pylla.plot import error_bands


def make_data(rows: int = 30) -> tuple[Tensor, Tensor]:
    x = 2.5 * torch.rand(rows, dtype=torch.float64) + 0.7
    x[::2] *= -1
    return x, (2 * x).sin() + 0.3 * x + 0.15 * torch.randn(rows)


def fit(x: Tensor, y: Tensor, lengthscale: float | None = None) -> GPRegressor:
    """Learn the noise and, unless it is given, the lengthscale."""
    kernel = RBFKernel()
    if lengthscale is not None:
        kernel.lengthscale = lengthscale
        kernel.requires_grad_(False)
    return GPRegressor(kernel).fit(x, y)


def main() -> Figure:
    torch.manual_seed(0)
    (x, y), grid = make_data(), torch.linspace(-5, 5, 300)
    figure, axes = plt.subplots(1, 3, figsize=(13, 3.6), sharey=True, layout="constrained")
    for ax, lengthscale in zip(axes, (0.1, None, 2.5), strict=True):
        gp = fit(x, y, lengthscale)
        error_bands(grid, *gp(grid), sigma_noise=0, data=(x, y), ax=ax)
        ax.plot(grid, gp.functional_samples(grid, n_samples=3)[..., 0].T, "0.5", linewidth=0.6)
        length, evidence = gp.covariance.lengthscale, gp.log_marginal_likelihood()
        ax.set_title(f"lengthscale {length.item():.2f}, log p(y) = {evidence.item():.1f}")
    return figure


if __name__ == "__main__":
    main().savefig("gp_regression.png")
