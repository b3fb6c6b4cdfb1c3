"""Monte Carlo on any batched log-density, with all chains at once.

`log_prob` maps positions [chains, D] to [chains]. One that has a method
`value_and_grad(position) -> ([chains], [chains, D])` is differentiated by it, and any other by
autograd. On mini-batches both take `(position, batch)`.
"""

from ..posteriors.sampled import SampledPosterior
from .base import Info, Sampler, SamplingWarning, State
from .calls import (
    gibbs,
    hmc,
    mala,
    metropolis_hastings,
    nuts,
    psgld,
    random_walk,
    rejection,
    sghmc,
    sgld,
)
from .mcmc.gibbs_sampler import Gibbs
from .mcmc.hamiltonian import HMC, MALA
from .mcmc.metropolis import MetropolisHastings, RandomWalk
from .mcmc.no_u_turn import NUTS
from .metric import Metric
from .network import LaplaceMetric, LogPosterior, WeightDraws, sample_then_optimise
from .rejection_sampler import Rejection
from .result import Result, sample
from .sgmcmc.langevin import SGHMC, SGLD, PreconditionedSGLD

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "SGHMC",
    "SGLD",
    "Gibbs",
    "Info",
    "LaplaceMetric",
    "LogPosterior",
    "Metric",
    "MetropolisHastings",
    "PreconditionedSGLD",
    "RandomWalk",
    "Rejection",
    "Result",
    "SampledPosterior",
    "Sampler",
    "SamplingWarning",
    "State",
    "WeightDraws",
    "gibbs",
    "hmc",
    "mala",
    "metropolis_hastings",
    "nuts",
    "psgld",
    "random_walk",
    "rejection",
    "sample",
    "sample_then_optimise",
    "sghmc",
    "sgld",
]
