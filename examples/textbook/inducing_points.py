"""A sparse Gaussian process approaches the exact one as it gets more inducing inputs.

The hyperparameters are the exact GP's, so log p(y) − ELBO is the KL divergence between the two
posteriors. With a decoupled basis the mean gets further inputs, which the covariance does without.
"""

import matplotlib.pyplot as plt
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from matplotlib.figure import Figure
from torch import Tensor

from pylla.gp import GPRegressor, SparseGP
from pylla.plot import error_bands


def make_data(rows: int = 300) -> tuple[Tensor, Tensor]:
    x = 8 * torch.rand(rows, dtype=torch.float64) - 4
    return x, (2.5 * x).sin() * (-x.square() / 12).exp() + 0.2 * torch.randn(rows)


def approximate(
    exact: GPRegressor, x: Tensor, y: Tensor, shared: int, extra: int = 0, iterations: int = 300
) -> SparseGP:
    """Learn q and the inducing inputs alone."""
    sparse = SparseGP(
        exact.covariance,
        inducing=torch.linspace(-3.5, 3.5, shared),
        mean_inducing=extra,
        sigma_noise=exact.sigma_noise,
        learn_noise=False,
    )
    sparse.covariance.requires_grad_(False)
    return sparse.fit(x, y, iterations=iterations, batch_size=len(x), natural_lr=0.5)


def main(iterations: int = 300) -> Figure:
    torch.manual_seed(0)
    (x, y), grid = make_data(), torch.linspace(-5.5, 5.5, 300)
    exact = GPRegressor(ScaleKernel(RBFKernel())).fit(x, y)
    mean, variance = (part.flatten() for part in exact(grid))
    figure, axes = plt.subplots(1, 3, figsize=(14, 3.8), sharey=True, layout="constrained")
    for ax, (shared, extra) in zip(axes, ((5, 0), (5, 15), (14, 0)), strict=True):
        sparse = approximate(exact, x, y, shared, extra, iterations)
        error_bands(grid, *sparse(grid), sigma_noise=0, ax=ax)
        ax.plot(x, y, ".", color="0.6", markersize=2)
        for sign, label in (1, "the exact GP's band"), (-1, None):
            ax.plot(grid, mean + 2 * sign * variance.sqrt(), "k--", linewidth=0.8, label=label)
        z = sparse.inducing[:, 0]
        ax.plot(z[:shared], [-1.9] * shared, "k^", z[shared:], [-1.9] * extra, "k|")
        gap = exact.log_marginal_likelihood().item() - sparse.objective(x, y)
        ax.set_title(f"{shared} shared inputs, {extra} for the mean: KL {gap:.1f}")
    axes[0].legend(loc="upper left")
    return figure


if __name__ == "__main__":
    main().savefig("inducing_points.png")
