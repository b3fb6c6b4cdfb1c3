"""Rejection sampling: independent, exact draws from under an envelope."""

from math import isfinite

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution

from .._utils.arguments import check_count
from .._utils.sampling import uniform_like
from ..kernels.philox import draw_key
from .base import Info, Progress, Sampler, State, Trace
from .density import LogProb, check_position, rows, value
from .proposal import select

# The most entries of one batch of proposals.
_BATCH = 2**20


def sample_from(proposal: Distribution, count: int, seed: int) -> Tensor:
    """[count, D]. A distribution takes no generator, so the global ones are lent and restored."""
    # Seeding must not start CUDA, and a proposal that lives there has already done so.
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        return proposal.sample((count,))


class Rejection(Sampler):
    """Draws from `proposal`, each kept with probability p(x) / (exp(`log_bound`) q(x)).

    `log_prob` gets any number of rows [R, D]. A proposal that shows the bound to be too low is an
    error, as are `patience` proposals in a row that are all rejected.
    """

    def __init__(
        self, log_prob: LogProb, proposal: Distribution, log_bound: float, *, patience: int = 10**7
    ) -> None:
        if not isinstance(proposal, Distribution):
            raise TypeError(f"proposal must be one of torch.distributions, got {proposal!r}")
        if not isfinite(log_bound):
            raise ValueError(f"log_bound must be finite, got {log_bound!r}")
        self.log_prob, self.proposal, self.log_bound = log_prob, proposal, float(log_bound)
        self.patience = check_count("patience", patience)

    def init(self, position: Tensor) -> State:
        """Only the number of chains matters."""
        return State(check_position(position, flat=False))

    def refresh(self, state: State, position: Tensor) -> State:
        return State(position)

    def _try(self, count: int, generator: Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Proposals, their log-densities, and which are kept."""
        drawn = sample_from(self.proposal, count, int(draw_key(generator)))
        values, log_q = (
            value(self.log_prob, rows(drawn)),
            rows(self.proposal.log_prob(drawn)).sum(1),
        )
        ratio = (values - log_q).double().nan_to_num(-torch.inf, torch.inf, -torch.inf)
        # A tight bound may be exceeded by the rounding of the two densities.
        slack = 8 * torch.finfo(values.dtype).eps * (1 + log_q.abs() + abs(self.log_bound))
        if (ratio > self.log_bound + slack).any():
            raise ValueError(
                f"log_bound is {self.log_bound:.6g}, but log_prob − proposal.log_prob reaches "
                f"{ratio.max():.6g} at {drawn[ratio.argmax()]}. Raise it, or widen the proposal."
            )
        return rows(drawn), values, uniform_like(ratio, generator) < (ratio - self.log_bound).exp()

    def draw(
        self, state: State, generator: Generator, num_draws: int, thin: int, progress: Progress
    ) -> tuple[State, Trace]:
        chains, D = rows(state.position).shape
        wanted, found, tried, last, nonfinite, parts = chains * num_draws, 0, 0, 0, 0, []
        while found < wanted:
            count = 1.2 * (wanted - found) * (tried + 1) / (found + 1) + 16
            drawn, values, kept = self._try(int(min(count, max(1, _BATCH // D))), generator)
            at = kept.nonzero()[: wanted - found, 0]
            # Running totals at each draw, of the proposals and of those that were not finite.
            totals = nonfinite + (~values.isfinite()).cumsum(0)
            parts.append((drawn[at], values[at], tried + at + 1, totals[at]))
            progress(thin * ((found + len(at)) // chains - found // chains))
            last = tried + int(at[-1]) + 1 if len(at) else last
            found, tried, nonfinite = found + len(at), tried + len(drawn), int(totals[-1])
            self._check_patience(tried - last if found < wanted else 0)
        draws, values, proposals, totals = map(torch.cat, zip(*parts, strict=True))
        statistics = {
            "log_prob": values,
            "acceptance": (wanted / proposals[-1].double()).repeat(wanted),
            "nonfinite": totals.diff(prepend=totals.new_zeros(1)),
        }
        statistics = {name: x.view(chains, num_draws) for name, x in statistics.items()}
        draws = draws.view(chains, num_draws, D)
        return State(draws[:, -1], statistics["log_prob"][:, -1]), Trace(draws, statistics)

    def step(self, state: State, generator: Generator) -> tuple[State, Info]:
        """One proposal for each chain at a time, since under Gibbs each has its own density."""
        drawn, values, kept = self._try(len(state.position), generator)
        state, tries, nonfinite = State(drawn, values), 1 + 0 * kept, (~values.isfinite()).long()
        while not kept.all():
            self._check_patience(int(tries.max()) * len(kept))
            waiting, (drawn, values, hit) = ~kept, self._try(len(kept), generator)
            state, kept = select(waiting, State(drawn, values), state), kept | hit
            tries, nonfinite = tries + waiting, nonfinite + (waiting & ~values.isfinite())
        return state, Info((1 / tries.double().mean()).expand(len(kept)), nonfinite)

    def _check_patience(self, proposals: int) -> None:
        if proposals >= self.patience:
            raise RuntimeError(
                f"a draw has waited for {proposals} proposals in a row. Lower log_bound, bring "
                "the proposal closer to the density, or raise patience."
            )

    def doubts(self, statistics: dict[str, Tensor], thin: int) -> list[str]:
        """A low acceptance costs time alone."""
        return []
