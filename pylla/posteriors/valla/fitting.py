"""One fit of VaLLA: start, train in rounds, judge each round, keep the best."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, repeat
from math import inf
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..._utils import checks, inputs
from ...curvature.tangent_kernel.decoupled import inducing_gram, is_well_conditioned
from ...data.batches import Batch, Data, gather, join
from ...data.observations import observe, observed, without_ignored
from ...distributed.communicator import Ranks
from ...distributed.shard import summed
from ...linearize import Inputs, Linearizer
from ...linearize.model.upcasts import upcast
from ...tuning.train_set_tuning import TRAINING_SLACK, pick
from . import inducing, start
from .objective import Learned, Objective, State, Trainer
from .reference_set import Chunk, ReferenceSet

# A round that gains less than this, in nats an example, counts against the patience.
_PROGRESS = 2e-3
# α = 1 passes noise off as latent variance, until some rows have next to none. If one row in n errs
# as usual there, n validation rows may well miss it, and it costs σ₀² / (2nσ²) nats an example.
# σ stays high enough to hold that under this.
_UNSEEN_COST = 1e-2

_DIVERGED = "VaLLA's loss is not finite: lower lr, or raise sigma_noise or prior_precision"


@dataclass(frozen=True)
class Schedule:
    steps: int
    round_steps: int
    patience: float  # rounds
    lr: float
    progress_bar: bool


class Fit:
    """Holds what a fit works with, so that a posterior changes only once the fit has succeeded.

    Every rank has the whole sample, and its own shards of the validation and training rows; the
    latter is a `share` of them all.
    """

    def __init__(
        self,
        linearizer: Linearizer,
        objective: Objective,
        sample: list[Batch],
        total: int,
        validation: Data | None,
        num_inducing: int,
        ranks: Ranks,
        share: float,
    ) -> None:
        self._ranks, self._share = ranks, share
        self.linearizer, self.objective, self._total = linearizer, objective, total
        self.likelihood = likelihood = objective.likelihood
        self._width = 2 * num_inducing + 128  # K(X, Z), its projection, and a sweep of priors
        self._observe = partial(observe, linearizer, likelihood, width=self._width, packed=True)
        budget = 2 * linearizer.memory_budget
        self._sample_rows = sum(len(batch.y) for batch in sample)
        self._sample = ReferenceSet(partial(self._observe, sample), budget)
        self._held_out = validation and ReferenceSet(
            partial(self._observe, validation, shard=ranks.size > 1), budget
        )
        by_shape: dict[str, list[Batch]] = {}
        for batch in observed(likelihood, sample):
            by_shape.setdefault(inputs.outline(batch.x), []).append(batch)
        pools = sorted(map(join, by_shape.values()), key=lambda pool: -len(pool.y))
        # Inducing inputs that move are one tensor, so they come from the commonest shape.
        pools = pools[:1] if inducing.is_movable(pools[0].x) else pools
        self._pools = [Batch(self._prepare(x), y) for x, y in pools]
        self._evidence: Tensor | None = None  # its choice of δ, while δ is ours to choose
        self._judged_rows = 0  # on all ranks
        self._dtype = torch.float64  # of the products in K(X, Z)
        self.history: dict[str, list[float]] = {"objective": [], "val_nll": []}

    def _prepare(self, x: Inputs) -> Inputs:
        """Candidates for inducing inputs. An optimiser's steps would vanish in half precision."""
        x = self.linearizer.prepare(x)
        return upcast(x) if isinstance(x, Tensor) else x

    def place(
        self, given: Inputs | str, count: int, classes: Tensor | None, generator: torch.Generator
    ) -> tuple[list[Inputs], Tensor]:
        """The inducing inputs and their outputs."""
        linearizer, likelihood = self.linearizer, self.likelihood
        if isinstance(given, str):
            pools = [
                (b.x, inducing.anchors(linearizer, likelihood, b, generator)) for b in self._pools
            ]
            chosen = inducing.choose(linearizer, given, pools, count, generator)
        else:
            x = self._prepare(given)
            chosen = [(x, inducing.predicted_anchors(linearizer, likelihood, x))]
        locations = [x for x, _ in chosen]
        if classes is None:
            return locations, torch.cat([outputs for _, outputs in chosen])
        C = min(cost.rows * cost.outputs for cost in map(linearizer.footprint, locations))
        if not 0 <= int(classes.min()) <= int(classes.max()) < C:
            raise ValueError(f"inducing_classes must lie in [0, {C}), got {classes.tolist()}")
        return locations, classes.to(linearizer.device)

    def agreed(self, state: State) -> State:
        """Rank 0's state: on unlike machines, the ranks' differ by rounding."""
        if self._ranks.size == 1:
            return state
        own: Any = state.locations, state.classes, state.root, state.precision, state.noise
        z, classes, *rest = self._ranks.first(own, self.linearizer.device)
        return State(z, classes, inducing.jacobian(self.linearizer, z, classes), *rest)

    def spread(self) -> Tensor | float:
        """Each input feature's standard deviation."""
        x = self._pools[0].x
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return 1.0
        return (x - x.mean(0)).square_().mean(0).sqrt()

    def identity_start(
        self,
        locations: list[Inputs],
        classes: Tensor,
        precision: Tensor | None,
        noise: Tensor | None,
    ) -> State:
        root = torch.eye(len(classes), dtype=torch.float64, device=classes.device)
        jacobian, one = inducing.jacobian(self.linearizer, locations, classes), root[0, 0].clone()
        return State(locations, classes, jacobian, root, precision or one, noise or one)

    def closed_form_start(
        self,
        locations: list[Inputs],
        classes: Tensor,
        precision: Tensor | None,
        noise: Tensor | None,
    ) -> State:
        state = self.identity_start(locations, classes, precision, noise)
        # The probit, unlike a small noise or a Cholesky factor, forgives a small absolute error.
        forgiving = not self.likelihood.is_gaussian and not self.objective.draws
        if forgiving and is_well_conditioned(inducing_gram(state.inducing)):
            self._dtype = self.linearizer.dtype
        square_norm = self.linearizer.vector().double().square().sum()
        solved = start.solve(
            *(self.likelihood, self._sample, state.inducing, self._dtype),
            self.objective.weight / self._sample_rows,
            noise if self.likelihood.has_noise else state.noise,
            square_norm,
        )
        state = replace(state, root=solved.root, noise=solved.noise)
        if self._held_out:
            del self._sample
        if precision is not None:
            return state
        evidence, excess = solved.evidence_precision, None
        if self.likelihood.is_gaussian and not self._held_out:
            T = self.linearizer.footprint(self._pools[0].x).rows
            rows = self._sample, self._sample_rows * T, self._total * T
            excess = start.excess_error(self.likelihood, *rows, state, evidence, square_norm)
        state, _ = self._best_prior(state, start.first_candidates(evidence), excess)
        # In regression this start is the ELBO's optimum. As α = 1 loosens it, choosing δ again
        # would narrow the error bars far from the data, where no NLL sees them.
        if not self.likelihood.is_gaussian:
            self._evidence = evidence
        return state

    def _best_prior(
        self, state: State, candidates: Tensor, excess: Tensor | None = None
    ) -> tuple[State, float]:
        rows = self._held_out or self._sample
        found = start.summed_nll(self.likelihood, rows, state, candidates, self._dtype, excess)
        total, count = summed(*found, self._ranks)
        nll, self._judged_rows = total / count, count
        index = pick(nll, start.HELD_OUT_SLACK if self._held_out else TRAINING_SLACK)
        return replace(state, precision=candidates[index]), nll[index].item()

    def _validated(self, state: State) -> tuple[State, float]:
        """The state, its prior adjusted if that is ours to do, and its validation NLL."""
        fixed = self._evidence is None
        candidates = state.precision[None] if fixed else start.next_candidates(state.precision)
        state, nll = self._best_prior(state, candidates)
        self.history["val_nll"].append(nll)
        return state, nll

    def _sample_loss(self, state: State) -> float:
        """The objective for each example, estimated on the sample."""
        gp = state.gp()
        total = gp.kl * self._sample_rows / self.objective.weight
        for chunk, cross in self._sample.against(state.inducing, self._dtype):
            prior = chunk.prior if self.objective.diagonal else chunk.jacobian.self_gram()
            covariance = gp.covariance(cross, prior) / state.precision
            total = total - self.objective.data_term(chunk, covariance, state.noise)
        return self._ranks.first(total.item() / self._sample_rows)

    def _batches(self, batches: Iterable[Batch]) -> Iterator[tuple[Iterable[Chunk], int]]:
        """Each batch's chunks and size. Small batches go through the network together."""
        linearizer, diagonal = self.linearizer, self.objective.diagonal

        def capacity(x: Inputs) -> int:
            """How many examples surely come back as one chunk, with a row each."""
            cost = linearizer.footprint(x)
            return 0 if cost.head or cost.rows > 1 else linearizer.chunk_rows(x, None, self._width)

        # An ignored row adds nothing to the loss, but counts in its batch's size, as it does in N.
        kept = [(without_ignored(self.likelihood, batch), len(batch.y)) for batch in batches]
        yield from (([], size) for batch, size in kept if not len(batch.y))
        sizes = (size for batch, size in kept if len(batch.y))
        for run in gather((batch for batch, _ in kept if len(batch.y)), capacity):
            chunks = (Chunk.of(chunk, diagonal) for chunk in self._observe(run))
            if len(run[0].y) > capacity(run[0].x):
                yield chunks, next(sizes)
                continue
            (whole,), end = chunks, 0
            for batch in run:
                yield [whole.take(slice(end, end := end + len(batch.y)))], next(sizes)

    def train(
        self,
        state: State,
        stream: Iterator[Batch],
        spread: Tensor | float,
        learned: Learned,
        schedule: Schedule,
        choose_prior: bool,
        choose_noise: bool,
    ) -> State:
        self._evidence = self._evidence if choose_prior else None
        state, lowest = self._validated(state) if self._held_out else (state, inf)
        if self._held_out and learned.noise and choose_noise:
            share = min(1, 1 / (2 * self._judged_rows * _UNSEEN_COST))
            learned = learned._replace(least_noise=state.noise * share**0.5)
        best, mark, stale, done = state, lowest, 0, 0
        trainer = Trainer(
            self.linearizer, self.objective, state, spread, learned, schedule.lr, self._dtype
        )
        rounds: list[Tensor] = []  # each one's losses
        total = schedule.steps if schedule.patience == inf else None
        with tqdm(total=total, desc="VaLLA", disable=not schedule.progress_bar) as bar:
            while done < schedule.steps and stale < schedule.patience:
                steps, losses = min(schedule.round_steps, schedule.steps - done), []
                batches = (
                    self._batches(islice(stream, steps)) if self._share else repeat(([], 1), steps)
                )
                for chunks, rows in batches:
                    losses.append(trainer.step(chunks, rows, self._ranks, self._share))
                    bar.update()
                done += steps
                rounds.append(torch.stack(losses))
                checks.require(rounds[-1].isfinite().all(), _DIVERGED, FloatingPointError)
                if self._held_out:
                    state, score = self._validated(trainer.state())
                    trainer.set_precision(state.precision)
                    if score < lowest:
                        best, lowest = state, score
                elif schedule.patience < inf:
                    score = self._sample_loss(trainer.state())
                else:
                    continue
                mark, stale = (score, 0) if score < mark - _PROGRESS else (mark, stale + 1)
                bar.set_postfix({"validation NLL" if self._held_out else "loss": score})
        self.history["objective"] += torch.cat(rounds).tolist() if rounds else []
        if self._held_out or not done:
            return best
        if self._evidence is None or done < schedule.round_steps:
            return trainer.state()
        return self._best_prior(trainer.state(), start.first_candidates(self._evidence))[0]
