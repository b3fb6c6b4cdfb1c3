"""One Gaussian q fitted to a mixture p of two, under each direction of the KL divergence.

KL(p ‖ q) = −E_p[log q] + const is least when q has p's mean and variance, so q covers both modes.
KL(q ‖ p) is large wherever q has mass and p has none, so q settles on one.
"""

from math import log

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from pylla import samplers

WEIGHTS, MEANS, SCALES = torch.tensor([[0.35, 0.65], [-3.0, 2.5], [0.6, 0.9]])
TARGET = MixtureSameFamily(Categorical(WEIGHTS), Normal(MEANS, SCALES))
NODES, MASSES = map(torch.tensor, np.polynomial.hermite_e.hermegauss(200))


def forward_fit(draws: int = 100) -> Normal:
    """Match the moments of exact draws, from rejection sampling under 5 · N(0, 3.5²)."""
    envelope = Independent(Normal(torch.zeros(1), 3.5), 1)
    result = samplers.rejection(
        lambda x: TARGET.log_prob(x[:, 0]), envelope, log(5), draws, num_chains=200
    )
    return Normal(result.draws.mean(), result.draws.std())


def reverse_kl(q: Normal) -> Tensor:
    """−H[q] − E_q[log p], by Gauss–Hermite quadrature."""
    log_p = TARGET.log_prob(q.mean[..., None] + q.stddev[..., None] * NODES)
    return -q.entropy() - log_p @ MASSES / MASSES.sum()


def reverse_fit(start: float) -> Normal:
    """Descend to the local minimum nearest to N(start, 0.5²)."""
    point = torch.tensor([start, log(0.5)], requires_grad=True)
    for _ in range(200):
        (gradient,) = torch.autograd.grad(reverse_kl(Normal(point[0], point[1].exp())), point)
        point = point - 0.1 * gradient
    return Normal(point[0].detach(), point[1].detach().exp())


def main() -> Figure:
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
    grid, scales = torch.linspace(-7, 7, 200), torch.linspace(0.2, 4, 50)
    left.fill_between(grid, TARGET.log_prob(grid).exp(), color="0.8", label="p")
    surface = reverse_kl(Normal(grid, scales[:, None])).log()
    figure.colorbar(right.contourf(grid, scales, surface, 20, cmap="Greys"), label="log KL(q ‖ p)")
    fits = {
        "least KL(p ‖ q)": forward_fit(),
        "KL(q ‖ p), from the left": reverse_fit(-2.0),
        "KL(q ‖ p), from the right": reverse_fit(2.0),
    }
    for label, q in fits.items():
        left.plot(grid, q.log_prob(grid).exp(), label=label)
        right.plot(q.mean, q.stddev, "o")
    left.legend()
    right.set(xlabel="q's mean", ylabel="q's standard deviation")
    return figure


if __name__ == "__main__":
    main().savefig("kl_directions.png")
