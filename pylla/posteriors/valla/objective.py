"""VaLLA's state, its loss, and the gradient steps that lower it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from ..._utils.inputs import check_finite
from ...curvature.base import variances
from ...curvature.tangent_kernel.decoupled import DecoupledGP, cross_gram
from ...distributed.communicator import Ranks
from ...likelihoods import Likelihood, normal
from ...likelihoods.gaussian import NormalLikelihood
from ...linearize import Inputs, Linearizer, Packed
from . import inducing
from .reference_set import Chunk, joined
from .replay import Replayer


@dataclass(frozen=True)
class State:
    locations: list[Inputs]  # Z, in batches of one shape each
    classes: Tensor  # [M]
    inducing: Packed  # Z's Jacobian
    root: Tensor  # L [M, M]
    precision: Tensor  # δ
    noise: Tensor  # σ

    def gp(self) -> DecoupledGP:
        return DecoupledGP.build(self.inducing, self.root * self.precision.rsqrt())


@dataclass(frozen=True)
class Objective:
    """−(N/B) Σ_batch (1/α) log E_q[p(y | f)^α] / temperature + KL."""

    likelihood: Likelihood
    alpha: float
    draws: int  # for a Monte Carlo data term; 0 for the probit
    weight: float  # N / temperature
    generator: torch.Generator

    @property
    def diagonal(self) -> bool:
        """Whether variances are all that the data term needs."""
        return self.likelihood.is_gaussian or not self.draws

    def data_term(self, chunk: Chunk, covariance: Tensor, noise: Tensor) -> Tensor:
        """Σ (1/α) log E_q[p(y | f)^α] over a chunk."""
        likelihood, mean, y = self.likelihood, chunk.mean, chunk.y
        if isinstance(likelihood, NormalLikelihood):
            return likelihood.log_tilted(mean, variances(covariance), y, noise, self.alpha).sum()
        if not self.draws:
            return likelihood.log_predictive(mean, variances(covariance), y, noise).sum()
        # A singular covariance, as from a masked logit, has no differentiable root.
        lift = 1e-10 * (1 + variances(covariance).detach().amax(1, keepdim=True))
        draws = normal.draw(
            mean, covariance + lift.expand_as(mean).diag_embed(), self.draws, self.generator
        )
        return likelihood.log_tilted_sampled(draws, y, self.alpha).sum()


class Learned(NamedTuple):
    locations: bool
    prior: bool
    noise: bool
    least_noise: Tensor | None = None


class Trainer:
    """Adam on Z = Z₀ + spread ⊙ shift, L = L₀ W with W lower triangular, log δ and log σ².

    Measuring steps from the start in its own units lets one learning rate suit any data.
    """

    def __init__(
        self,
        linearizer: Linearizer,
        objective: Objective,
        start: State,
        spread: Tensor | float,
        learned: Learned,
        lr: float,
        dtype: torch.dtype,
    ) -> None:
        self._lr, self._dtype = lr, dtype
        self._linearizer, self._objective = linearizer, objective
        self._start, self._spread, self._learned = start, spread, learned
        self._mixing = start.root.new_ones(len(start.root)).diag().requires_grad_()
        self._log_precision = start.precision.log().requires_grad_(learned.prior)
        self._log_variance = (2 * start.noise.log()).requires_grad_(learned.noise)
        leaves = [self._mixing, self._log_precision, self._log_variance]
        self._shift: Tensor | None = None
        if learned.locations and isinstance(z := start.locations[0], Tensor):
            self._shift = z.new_zeros(z.shape, requires_grad=True)
            leaves.append(self._shift)
        # Where they select positions, the host reads the classes at every step.
        has_positions = linearizer.footprint(start.locations[0]).rows > 1
        self._classes = start.classes.cpu() if has_positions else start.classes
        self._precision, self._replayer = start.precision.clone(), Replayer()
        self._leaves = [leaf for leaf in leaves if leaf.requires_grad]
        self._moments = [[torch.zeros_like(leaf) for leaf in self._leaves] for _ in range(2)]
        self._counts = [leaf.new_zeros((), dtype=torch.float32) for leaf in self._leaves]

    def set_precision(self, precision: Tensor) -> None:
        self._precision.copy_(precision)  # in place, for a graph that replays the step

    def state(self, differentiable: bool = False) -> State:
        start, learned = self._start, self._learned
        locations, jacobian = start.locations, start.inducing
        with torch.set_grad_enabled(differentiable):
            root = start.root @ self._mixing.tril()
            precision = self._log_precision.exp() if learned.prior else self._precision.clone()
            noise = (0.5 * self._log_variance).exp() if learned.noise else start.noise
            if self._shift is not None:
                locations = [start.locations[0] + self._spread * self._shift]  # type: ignore[operator]
        if self._shift is not None:
            check_finite(self._shift, "VaLLA's gradients; lower lr, or pass learn_inducing=False")
            jacobian = inducing.jacobian(self._linearizer, locations, self._classes)
        if differentiable:  # the gradients through K_z and K(X, Z) may nearly cancel
            jacobian = jacobian.to(self._dtype)
        return State(locations, start.classes, jacobian, root, precision, noise)

    def step(self, chunks: Iterable[Chunk], rows: int, ranks: Ranks, share: float) -> Tensor:
        """Take one step on a batch of `rows` examples, and return its loss before the step.

        Each rank's batch weighs as much as its shard's `share` of the data, which keeps the
        gradient unbiased however uneven the shards are.
        """
        if isinstance(chunks, list) and chunks:
            ((jacobian, *rest),) = chunks

            def of_tensors(a: Tensor, g: Tensor, ids: Tensor, *rest: Tensor) -> list[Tensor]:
                return self._gradients([Chunk(replace(jacobian, a=a, g=g, ids=ids), *rest)], rows)

            tensors = jacobian.a, jacobian.g, jacobian.ids, *rest
            found = self._replayer(of_tensors, tensors, (jacobian.layout, rows))
        else:
            found = self._gradients(chunks, rows)
        if ranks.size > 1:
            found = [share * part for part in found]
            ranks.add(*found)
        self._descend(found[1:])
        return found[0].clone()

    def _gradients(self, chunks: Iterable[Chunk], rows: int) -> list[Tensor]:
        """The loss, and then its gradient in each leaf."""
        state = self.state(differentiable=True)
        gp, weight = state.gp(), -self._objective.weight / rows

        def data_loss(chunk: Chunk, gp: DecoupledGP, precision: Tensor, noise: Tensor) -> Tensor:
            cross = cross_gram(chunk.jacobian, gp.inducing, self._dtype)
            covariance = gp.covariance(cross, chunk.prior) / precision
            return weight * self._objective.data_term(chunk, covariance, noise)

        if isinstance(chunks, list):
            parts = (data_loss(chunk, gp, state.precision, state.noise) for chunk in chunks)
            loss = surrogate = sum(parts, gp.kl)
        else:
            # A batch over the memory budget: gather its chunks' gradients where the graph is
            # narrow, and go back through the network once.
            z = gp.inducing
            ends = z.a, z.g, gp.root, gp.chol, state.precision, state.noise
            a, g, root, chol, precision, noise = cut = [
                end.detach().requires_grad_(end.requires_grad) for end in ends
            ]
            loss, cut_gp = gp.kl.detach(), DecoupledGP(replace(z, a=a, g=g), root, chol, gp.kl)
            # Each chunk writes a whole gradient in Z's Jacobian, so none should be smaller.
            for chunk in joined(chunks, z.nbytes):
                part = data_loss(chunk, cut_gp, precision, noise)
                part.backward()
                loss = loss + part.detach()
            pairs = zip(ends, cut, strict=True)
            linked = [(end * leaf.grad).sum() for end, leaf in pairs if leaf.grad is not None]
            surrogate = sum(linked, gp.kl)
        try:
            gradients = torch.autograd.grad(surrogate, self._leaves, materialize_grads=True)
        except RuntimeError as error:
            if self._shift is not None:
                error.add_note("Moving the inducing inputs takes the model's second derivative.")
                error.add_note("If it has none, pass learn_inducing=False.")
            raise
        return [loss.detach(), *gradients]

    @torch.no_grad()
    def _descend(self, gradients: Iterable[Tensor]) -> None:
        # The functional form: an Optimizer imports torch's compiler, which takes a second.
        # Fused steps assume that a gradient has its parameter's strides.
        adam(
            *(self._leaves, [gradient.contiguous() for gradient in gradients]),
            *(self._moments[0], self._moments[1], [], self._counts),
            fused=True,
            lr=self._lr,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        if (least := self._learned.least_noise) is not None:
            self._log_variance.clamp_(min=2 * least.log())
