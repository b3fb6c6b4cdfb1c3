"""Four conjugate priors, updated one observation at a time, and NUTS on the same posteriors."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch import distributions as d

from pylla import samplers


class Model(NamedTuple):
    prior: Any
    likelihood: Callable[[Tensor], d.Distribution]
    update: Callable[[Any, Tensor], Any]  # (belief, one observation) -> the next belief
    truth: Tensor


def update_normal(belief: d.Normal, y: Tensor) -> d.Normal:
    """The mean of N(μ, 1): precisions add, and weigh the means."""
    precision = 1 / belief.variance + 1
    return d.Normal((belief.mean / belief.variance + y) / precision, precision.rsqrt())


def update_gamma(belief: d.Gamma, y: Tensor) -> d.Gamma:
    """The precision τ of N(0, 1/τ), whose likelihood is √τ exp(−τy²/2)."""
    return d.Gamma(belief.concentration + 0.5, belief.rate + y**2 / 2)


def update_beta(belief: d.Beta, y: Tensor) -> d.Beta:
    """A coin's bias: count heads and tails."""
    return d.Beta(belief.concentration1 + y, belief.concentration0 + 1 - y)


def update_dirichlet(belief: d.Dirichlet, y: Tensor) -> d.Dirichlet:
    """A die's probabilities: count each face."""
    return d.Dirichlet(belief.concentration + torch.eye(len(belief.concentration))[y])


MODELS = {
    "normal": Model(
        d.Normal(0, 2), lambda mean: d.Normal(mean, 1), update_normal, torch.tensor(1.5)
    ),
    "gamma": Model(
        d.Gamma(2, 1), lambda tau: d.Normal(0, tau**-0.5), update_gamma, torch.tensor(4.0)
    ),
    "beta": Model(d.Beta(2, 2), d.Bernoulli, update_beta, torch.tensor(0.8)),
    "Dirichlet": Model(
        d.Dirichlet(torch.ones(3)), d.Categorical, update_dirichlet, torch.tensor([0.6, 0.3, 0.1])
    ),
}


def beliefs(model: Model, y: Tensor) -> list[Any]:
    """The prior, and the posterior after each observation."""
    return list(accumulate(y, model.update, initial=model.prior))


def sample_posterior(model: Model, y: Tensor, chains: int = 64, draws: int = 200) -> Tensor:
    """NUTS on prior × likelihood, in unconstrained coordinates, with their Jacobian."""
    constrain = d.biject_to(model.prior.support)
    shape = constrain.inverse_shape(model.truth.shape)

    def log_prob(position: Tensor) -> Tensor:
        free = position.clamp(-15, 15).view(-1, *shape)  # a wild early step stays in the support
        theta = constrain(free)
        fit = model.likelihood(theta).log_prob(y[:, None]).sum(0)
        return model.prior.log_prob(theta) + fit + constrain.log_abs_det_jacobian(free, theta)

    result = samplers.nuts(log_prob, torch.zeros(chains, torch.Size(shape).numel()), 100, draws)
    return constrain(result.draws.reshape(-1, *shape))


def main(draws: int = 200) -> Figure:
    torch.manual_seed(0)
    figure, axes = plt.subplots(1, 4, figsize=(14, 3.4), layout="constrained")
    for ax, (name, model) in zip(axes, MODELS.items(), strict=True):
        y = model.likelihood(model.truth).sample((30,))
        history, sampled = beliefs(model, y), sample_posterior(model, y, draws=draws)
        if name == "Dirichlet":  # one face against the rest is a beta
            counts = [belief.concentration for belief in history]
            history, sampled = [d.Beta(c[0], c[1:].sum()) for c in counts], sampled[:, 0]
        ends = {"normal": (-2, 4), "gamma": (0.01, 9)}.get(name, (0.001, 0.999))
        grid = torch.linspace(*ends, 300)
        ax.hist(sampled, 50, density=True, color="0.8", label="NUTS after 30")
        for seen in (0, 3, 10, 30):
            ax.plot(grid, history[seen].log_prob(grid).exp(), label=f"after {seen}")
        ax.axvline(model.truth.flatten()[0], color="k", linestyle=":", label="truth")
        ax.set_title(f"{name} prior")
    axes[1].legend()
    return figure


if __name__ == "__main__":
    main().savefig("conjugate.png")
