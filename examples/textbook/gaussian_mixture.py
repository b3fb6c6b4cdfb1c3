"""EM for a Gaussian mixture, and k-means as its limit.

Hold every covariance at εI. As ε → 0, the nearest mean takes all of a point's responsibility, and
the update of the means becomes Lloyd's.
"""

from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import MultivariateNormal


class Mixture(NamedTuple):
    weights: Tensor  # [K]
    means: Tensor  # [K, D]
    covariances: Tensor  # [K, D, D]


def make_data(rows: int = 150) -> Tensor:
    centres = torch.tensor([[-1.0, 0.0], [1.5, 2.5], [4.0, -1.5]])
    shapes = torch.tensor([[[2.0, 0.2], [0, 0.3]], [[0.5, 0], [0, 0.5]], [[0.4, 0.9], [0.4, 0]]])
    return (centres[:, None] + torch.randn(3, rows, 2) @ shapes).flatten(0, 1).double()


def spherical(means: Tensor, variance: float) -> Mixture:
    K, D = means.shape
    return Mixture(
        means.new_full((K,), 1 / K), means, variance * torch.eye(D).to(means).expand(K, D, D)
    )


def e_step(x: Tensor, mixture: Mixture) -> tuple[Tensor, float]:
    """The responsibilities [N, K], and the mean log-likelihood."""
    components = MultivariateNormal(mixture.means, mixture.covariances)
    log_joint = mixture.weights.log() + components.log_prob(x[:, None])
    return log_joint.softmax(1), log_joint.logsumexp(1).mean().item()


def m_step(x: Tensor, responsibilities: Tensor) -> Mixture:
    """Each component takes the moments of the points, weighted by its responsibilities."""
    shares = responsibilities / responsibilities.sum(0)
    means = shares.T @ x
    offsets = x[:, None] - means
    covariances = torch.einsum("nk,nki,nkj->kij", shares, offsets, offsets)
    return Mixture(responsibilities.mean(0), means, covariances)


def em(x: Tensor, mixture: Mixture, steps: int = 40) -> tuple[Mixture, list[float]]:
    history = []
    for _ in range(steps):
        responsibilities, log_likelihood = e_step(x, mixture)
        mixture = m_step(x, responsibilities)
        history.append(log_likelihood)
    return mixture, history


def k_means(x: Tensor, means: Tensor, variance: float = 1e-9, steps: int = 40) -> Mixture:
    for _ in range(steps):
        means = m_step(x, e_step(x, spherical(means, variance))[0]).means
    return spherical(means, variance)


def main() -> Figure:
    torch.manual_seed(0)
    x = make_data()
    start = x[[0, 150, 300]]
    mixture, history = em(x, spherical(start, 1.0))
    figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    colours = torch.tensor([[0.12, 0.47, 0.71], [1.0, 0.5, 0.05], [0.17, 0.63, 0.17]]).double()
    for ax, title, fit in (axes[0], "EM", mixture), (axes[1], "ε → 0: k-means", k_means(x, start)):
        ax.scatter(*x.T, c=e_step(x, fit)[0] @ colours * 0.999, s=8)
        ax.plot(*fit.means.T, "k+", markersize=12)
        ax.set_title(title)
    angles = torch.linspace(0, 2 * torch.pi, 100).double()
    circle = 2 * torch.stack([angles.cos(), angles.sin()])
    for outline in mixture.means[..., None] + torch.linalg.cholesky(mixture.covariances) @ circle:
        axes[0].plot(*outline, "k", linewidth=1)
    axes[2].plot(history)
    axes[2].set(xlabel="EM step", ylabel="mean log-likelihood")
    return figure


if __name__ == "__main__":
    main().savefig("gaussian_mixture.png")
