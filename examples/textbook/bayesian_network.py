"""Explaining away in a network of binary variables, by enumeration and by Gibbs sampling.

    storm → outage → offline ← update
      ↓
    flicker

A server that is offline suggests a bad update, until the lights flicker.
"""

from functools import partial

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from torch import Generator, Tensor

from pylla import samplers

Values = dict[str, Tensor]

# Each variable's parents, and its probability of being 1 for each of their values.
NETWORK = {
    "storm": ((), torch.tensor(0.1)),
    "update": ((), torch.tensor(0.2)),
    "outage": (("storm",), torch.tensor([0.02, 0.6])),
    "flicker": (("storm",), torch.tensor([0.03, 0.8])),
    "offline": (("outage", "update"), torch.tensor([[0.02, 0.4], [0.9, 0.95]])),
}


def joint(values: Values) -> Tensor:
    """The probabilities of a batch of full assignments: a factor for each variable."""
    factors = []
    for name, (parents, table) in NETWORK.items():
        p = table[tuple(values[parent] for parent in parents)]
        factors.append(torch.where(values[name] == 1, p, 1 - p))
    return torch.stack(factors).prod(0)


def by_enumeration(evidence: dict[str, int]) -> dict[str, float]:
    """P(variable = 1 | evidence), for each variable."""
    choices = [[evidence[name]] if name in evidence else [0, 1] for name in NETWORK]
    values = dict(zip(NETWORK, torch.cartesian_prod(*map(torch.tensor, choices)).T, strict=True))
    weights = joint(values)
    return {name: (weights[x == 1].sum() / weights.sum()).item() for name, x in values.items()}


def conditional(name: str, values: Values, generator: Generator) -> Tensor:
    off, on = (joint(values | {name: torch.full_like(values[name], x)}) for x in (0, 1))
    return torch.bernoulli(on / (on + off), generator=generator).long()


def by_gibbs(evidence: dict[str, int], chains: int = 500, draws: int = 200) -> dict[str, float]:
    """Observed variables get no update, so they stay as they start."""
    start = {name: torch.full((chains,), evidence.get(name, 0)) for name in NETWORK}
    updates = {name: partial(conditional, name) for name in NETWORK if name not in evidence}
    result = samplers.gibbs(updates, start, num_warmup=50, num_draws=draws)
    return {name: x.double().mean().item() for name, x in result.draws.items()}


def main(draws: int = 200) -> Figure:
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), sharey=True, layout="constrained")
    for ax, evidence in zip(axes, ({}, {"offline": 1}, {"offline": 1, "flicker": 1}), strict=True):
        exact, sampled = by_enumeration(evidence), by_gibbs(evidence, draws=draws)
        ax.bar(list(exact), list(exact.values()), color="0.8", label="enumeration")
        ax.plot(list(sampled), list(sampled.values()), "o", label="Gibbs")
        ax.set_title(f"given {' and '.join(evidence) or 'nothing'}")
    axes[0].set_ylabel("probability")
    axes[0].legend()
    return figure


if __name__ == "__main__":
    main().savefig("bayesian_network.png")
