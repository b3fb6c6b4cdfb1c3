"""The Ising model on a torus, p(s) ∝ exp(J Σ s_i s_j + h Σ s_i), by mean field and by Gibbs.

Given its neighbours, a spin has mean tanh(J Σ s_j + h). Gibbs sampling draws from that, and mean
field puts the neighbours' means into it. Ignoring their fluctuations, mean field orders at
J = 1/4, where the infinite lattice waits until J = 0.44.
"""

from functools import partial

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from torch import Generator, Tensor

from pylla import samplers


def conditional_mean(spins: Tensor, coupling: Tensor | float, field: Tensor | float) -> Tensor:
    neighbours = sum(spins.roll(step, axis) for step in (-1, 1) for axis in (-2, -1))
    return (coupling * neighbours + field).tanh()


def checkerboard(size: int) -> tuple[Tensor, Tensor]:
    """With an even size, spins of one colour have no bonds, and can be updated together."""
    black = (torch.arange(size)[:, None] + torch.arange(size)) % 2 == 0
    return black, ~black


def mean_field(start: Tensor, coupling: Tensor | float, field: Tensor | float = 0.0) -> Tensor:
    """Each spin's mean under the factorised q, by coordinate ascent on the ELBO."""
    means = start
    for colour in 300 * checkerboard(start.shape[-1]):
        means = conditional_mean(means, coupling, field).where(colour, means)
    return means


def gibbs(
    start: Tensor, coupling: Tensor | float, field: Tensor | float = 0.0, sweeps: int = 300
) -> Tensor:
    """Draws [chains, sweeps, size, size], from lattices [chains, size, size]."""

    def update(colour: Tensor, values: dict[str, Tensor], generator: Generator) -> Tensor:
        up = (1 + conditional_mean(spins := values["spins"], coupling, field)) / 2
        return (2 * torch.bernoulli(up, generator=generator) - 1).where(colour, spins)

    updates = [("spins", partial(update, colour)) for colour in checkerboard(start.shape[-1])]
    return samplers.gibbs(updates, {"spins": start}, sweeps, sweeps).draws["spins"]


def onsager(coupling: Tensor) -> Tensor:
    """The infinite lattice's magnetisation."""
    return (1 - (2 * coupling).sinh() ** -4).clamp(min=0) ** (1 / 8)


def main(size: int = 48, sweeps: int = 500) -> Figure:
    couplings = torch.linspace(0.1, 0.7, 31)  # a chain for each
    start, fine = torch.ones(len(couplings), size, size), torch.linspace(0.1, 0.7, 600)
    draws = gibbs(start, couplings[:, None, None], sweeps=sweeps)
    means = mean_field(torch.ones(len(fine), 2, 2), fine[:, None, None])  # the same at any size
    figure, axes = plt.subplots(
        1, 4, figsize=(14, 3.6), width_ratios=(1.7, 1, 1, 1), layout="constrained"
    )
    axes[0].plot(fine, onsager(fine), "k", label="exact, infinite lattice")
    axes[0].plot(fine, means.mean((1, 2)), label="mean field")
    axes[0].plot(couplings, draws.mean((2, 3)).abs().mean(1), ".", label=f"Gibbs, {size} × {size}")
    axes[0].set(xlabel="J", ylabel="|magnetisation|")
    axes[0].legend()
    for ax, index in zip(axes[1:], (8, 16, 20), strict=True):
        ax.imshow(draws[index, -1], "gray")
        ax.set(title=f"J = {couplings[index]:.2f}", xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    main().savefig("ising.png")
