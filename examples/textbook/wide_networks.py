"""Random networks approach a Gaussian process as they widen.

Given one hidden layer, the next layer's inputs are Gaussian, with that layer's mean product of
activations as their covariance. The mean is over the width, so it settles on its expectation.
"""

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from torch import Tensor

from pylla.gp.covariances import InfiniteWidthKernel

DEPTH, WEIGHT_VARIANCE, BIAS_VARIANCE = 2, 4.0, 0.5


def random_networks(x: Tensor, width: int, count: int) -> Tensor:
    """The outputs [count, N] of erf networks drawn from their prior, at inputs [N, D]."""
    for layer, outputs in enumerate([width] * DEPTH + [1]):
        x = x.erf() if layer else x
        weight = (WEIGHT_VARIANCE / x.shape[-1]) ** 0.5 * torch.randn(count, x.shape[-1], outputs)
        x = x @ weight + BIAS_VARIANCE**0.5 * torch.randn(count, 1, outputs)
    return x[..., 0]


@torch.no_grad()
def limit(x: Tensor) -> Tensor:
    """The covariance [N, N] at infinite width."""
    return InfiniteWidthKernel(DEPTH, "erf", WEIGHT_VARIANCE, BIAS_VARIANCE)(x.double()).to_dense()


def main(count: int = 20_000) -> Figure:
    torch.manual_seed(0)
    x, pair = torch.linspace(-3, 3, 200)[:, None], torch.tensor([[-0.4], [0.4]])
    values, vectors = torch.linalg.eigh(limit(x))
    root = (vectors * values.clamp(min=0).sqrt()).float()
    pair_root = torch.linalg.cholesky(limit(pair)).float()
    columns = {
        f"width {width}": (random_networks(x, width, 6), random_networks(pair, width, count))
        for width in (1, 4, 40)
    }
    columns["Gaussian process"] = torch.randn(6, 200) @ root.T, torch.randn(count, 2) @ pair_root.T
    figure, axes = plt.subplots(2, 4, figsize=(13, 6), sharey="row", layout="constrained")
    for (top, bottom), (title, (curves, points)) in zip(axes.T, columns.items(), strict=True):
        top.plot(x, curves.T)
        top.set(title=title, xlabel="x")
        bottom.hist2d(*points.T.numpy(), 60, range=[[-5, 5], [-5, 5]], cmap="Blues", norm="log")
        bottom.set_xlabel("f(−0.4)")
    axes[0, 0].set_ylabel("f(x)")
    axes[1, 0].set_ylabel("f(0.4)")
    return figure


if __name__ == "__main__":
    main().savefig("wide_networks.png")
