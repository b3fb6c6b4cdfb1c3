"""Each sampler as one call: `sample` on the class of the same name, which takes the `options`."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Generator, Tensor
from torch.distributions import Distribution

from .._utils.arguments import check_count
from .density import LogProb
from .mcmc.gibbs_sampler import Gibbs, Updates, Values
from .mcmc.hamiltonian import HMC, MALA
from .mcmc.metropolis import MetropolisHastings, Propose, RandomWalk
from .mcmc.no_u_turn import NUTS
from .rejection_sampler import Rejection, sample_from
from .result import Result, sample
from .sgmcmc.langevin import SGHMC, SGLD, PreconditionedSGLD


def nuts(
    log_prob: LogProb,
    init: Tensor,
    num_warmup: int = 500,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    thin: int = 1,
    progress_bar: bool = True,
    **options: Any,
) -> Result:
    """The No-U-Turn sampler from `init` [chains, D]. See `NUTS` for the options."""
    sampler = NUTS(log_prob, **options)
    return sample(sampler, init, num_warmup, num_draws, seed, thin=thin, progress_bar=progress_bar)


def hmc(
    log_prob: LogProb,
    init: Tensor,
    num_warmup: int = 500,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    thin: int = 1,
    progress_bar: bool = True,
    **options: Any,
) -> Result:
    """Hamiltonian Monte Carlo from `init` [chains, D]. See `HMC` for the options."""
    sampler = HMC(log_prob, **options)
    return sample(sampler, init, num_warmup, num_draws, seed, thin=thin, progress_bar=progress_bar)


def mala(
    log_prob: LogProb,
    init: Tensor,
    num_warmup: int = 500,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    thin: int = 1,
    progress_bar: bool = True,
    **options: Any,
) -> Result:
    """Metropolis-adjusted Langevin from `init` [chains, D]. See `MALA` for the options."""
    sampler = MALA(log_prob, **options)
    return sample(sampler, init, num_warmup, num_draws, seed, thin=thin, progress_bar=progress_bar)


def sgld(
    log_prob: LogProb,
    init: Tensor,
    batches: Iterable[Any],
    num_warmup: int = 500,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    thin: int = 1,
    progress_bar: bool = True,
    **options: Any,
) -> Result:
    """Stochastic-gradient Langevin dynamics from `init` [chains, D]. See `SGLD` for the options."""
    sampler = SGLD(log_prob, batches, **options)
    return sample(sampler, init, num_warmup, num_draws, seed, thin=thin, progress_bar=progress_bar)


def psgld(
    log_prob: LogProb,
    init: Tensor,
    batches: Iterable[Any],
    num_warmup: int = 500,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    thin: int = 1,
    progress_bar: bool = True,
    **options: Any,
) -> Result:
    """Preconditioned SGLD from `init` [chains, D]. See `PreconditionedSGLD` for the options."""
    sampler = PreconditionedSGLD(log_prob, batches, **options)
    return sample(sampler, init, num_warmup, num_draws, seed, thin=thin, progress_bar=progress_bar)


def sghmc(
    log_prob: LogProb,
    init: Tensor,
    batches: Iterable[Any],
    num_warmup: int = 500,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    thin: int = 1,
    progress_bar: bool = True,
    **options: Any,
) -> Result:
    """Stochastic-gradient HMC from `init` [chains, D]. See `SGHMC` for the options."""
    sampler = SGHMC(log_prob, batches, **options)
    return sample(sampler, init, num_warmup, num_draws, seed, thin=thin, progress_bar=progress_bar)


def random_walk(
    log_prob: LogProb,
    init: Tensor,
    num_warmup: int = 500,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    thin: int = 1,
    progress_bar: bool = True,
    **options: Any,
) -> Result:
    """Random-walk Metropolis from `init` [chains, D]. See `RandomWalk` for the options."""
    sampler = RandomWalk(log_prob, **options)
    return sample(sampler, init, num_warmup, num_draws, seed, thin=thin, progress_bar=progress_bar)


def metropolis_hastings(
    log_prob: LogProb,
    init: Tensor,
    propose: Propose,
    num_warmup: int = 500,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    thin: int = 1,
    progress_bar: bool = True,
) -> Result:
    """Metropolis-Hastings from `init` [chains, ...]. See `MetropolisHastings` for `propose`."""
    sampler = MetropolisHastings(log_prob, propose)
    return sample(sampler, init, num_warmup, num_draws, seed, thin=thin, progress_bar=progress_bar)


def gibbs(
    updates: Updates,
    init: Values,
    num_warmup: int = 500,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    thin: int = 1,
    progress_bar: bool = True,
    keep: Callable[[Values], Any] | None = None,
) -> Result:
    """Gibbs sampling from a dictionary of tensors [chains, ...]. See `Gibbs` for the updates."""
    sampler = Gibbs(updates, keep=keep)
    return sample(sampler, init, num_warmup, num_draws, seed, thin=thin, progress_bar=progress_bar)


def rejection(
    log_prob: LogProb,
    proposal: Distribution,
    log_bound: float,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    num_chains: int = 1,
    progress_bar: bool = True,
    **options: Any,
) -> Result:
    """Exact draws, given that log_prob ≤ log_bound + proposal.log_prob. See `Rejection`."""
    sampler = Rejection(log_prob, proposal, log_bound, **options)
    init = sample_from(proposal, check_count("num_chains", num_chains), 0)
    return sample(sampler, init, 0, num_draws, seed, progress_bar=progress_bar)
