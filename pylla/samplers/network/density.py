"""The log posterior of a network's weights, for many chains at once."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..._utils.arguments import check_choice, check_count, checked_prior_mean
from ...curvature import Scale
from ...data.batches import Batch, Data, Source
from ...data.chunks import Chunk, checked
from ...data.observations import observe, without_ignored
from ...likelihoods import GaussianLikelihood, LikelihoodLike
from ...posteriors import ParametricLaplace
from ...posteriors.gradient_flow import check_reach
from .batched import Batched, Evaluation, joined, linear_outputs
from .chunk_cache import Kept
from .draws import WeightDraws, settings_of
from .perceptron import Perceptron, agree
from .priors import PRIORS, Prior


class _Valued(torch.autograd.Function):
    """Joins a value [chains] to its position by a gradient that is already known."""

    @staticmethod
    def forward(ctx: Any, position: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return weights[:, None].to(gradient) * gradient, None, None


class LogPosterior:
    """log p(y | θ) / temperature + log p(θ), less a constant, at positions θ [chains, P].

    It takes all the data, or estimates that from one of `batches()`. A position is laid out as
    `Laplace.sample`'s draws of the uncertain weights. Further arguments are `WeightDraws`'s.

    Args:
        data: A loader, or (x, y).
        prior: "gaussian", or "laplace", which favours sparse weights.
        prior_precision: δ: one number, or one for each parameter or for each weight. Under either
            prior, a weight's variance is 1 / δ.
        linearised: Replace the network by its linearisation at the model's weights.
    """

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        data: Source,
        sigma_noise: float | Tensor = 1.0,
        prior_precision: float | Tensor = 1.0,
        prior_mean: float | Tensor = 0.0,
        *,
        prior: str = "gaussian",
        linearised: bool = False,
        **options: Any,
    ) -> None:
        check_choice("prior", prior, PRIORS)
        self._empty = empty = WeightDraws(
            model, likelihood, sigma_noise, prior_precision, linearised=linearised, **options
        )
        self._data, self._likelihood = Data(data, empty.dict_key_y), empty.likelihood
        if isinstance(data, Iterator):
            raise TypeError("data is read many times, so it cannot be an iterator; pass a list")
        (first, *_), self._rows = self._data.sample(8, empty.seed)
        self._linearizer = linearizer = empty._new_linearizer(first.x)
        with linearizer.active():
            empty._commit(linearizer, self._rows, linearizer.count_outputs(first.x))
            self._likelihood.check_outputs(linearizer.outputs(first.x))
            check_reach(linearizer, chain([first], self._data), linearised)
            self._weights = weights = linearizer.vector()
            scale = Scale(empty._prior.detach(), empty._noise, linearizer.sizes)
            centre = checked_prior_mean(prior_mean, weights)
            self._prior = Prior(prior, centre, scale.diagonal().to(weights))
            self._batched = Batched(linearizer)
            self._perceptron = None if linearised else self._checked_perceptron(first)
        # Whether many positions may give one function, so that chains need not agree on them.
        self.symmetric = not linearised
        self._whole = Kept(partial(self._chunks, self._data), linearizer)

    @classmethod
    def from_laplace(
        cls, laplace: ParametricLaplace, data: Source, *, linearised: bool = False
    ) -> Self:
        """What a fitted Laplace posterior approximates: its weights, likelihood and prior."""
        settings = settings_of(laplace)
        return cls(data=data, prior_mean=laplace.prior_mean, linearised=linearised, **settings)

    def start(self, chains: int) -> Tensor:
        """The model's weights for each chain, [chains, P]."""
        return self._weights.repeat(check_count("chains", chains), 1)

    def batches(self, batch_size: int = 128, seed: int = 0) -> Iterator[Batch]:
        """Endless mini-batches: a loader's own, or shuffled ones of `batch_size` from (x, y)."""
        return self._data.forever(check_count("batch_size", batch_size), seed, evened=True)

    def posterior(self, draws: Tensor) -> WeightDraws:
        """The posterior that predicts with draws [chains, draws, P], or [S, P]."""
        return self._empty._holding(draws)

    def _chunks(self, batches: Iterable[Batch]) -> Iterator[Chunk]:
        if not self._empty.linearised:
            return checked(self._linearizer, self._likelihood, batches)
        found = observe(self._linearizer, self._likelihood, batches)
        return (Chunk(jacobian, y, jacobian.outputs.shape[1]) for jacobian, y in found)

    def _as_one_chunk(self, batch: Batch) -> Chunk:
        f = self._weights.new_empty(len(batch.y), self._empty.n_outputs)
        y = self._likelihood.targets(f, batch.y)
        return Chunk(self._linearizer.prepare(batch.x), y, f.shape[1])

    def _checked_perceptron(self, batch: Batch) -> Perceptron | None:
        """The fused route, if the model has its form and it gives autograd's result on `batch`."""
        perceptron = Perceptron.of(self._linearizer, self._likelihood)
        if perceptron is None or not perceptron.takes(batch.x):
            return None
        # Real rows may be ignored or at fault, so the targets are made up from the outputs.
        f = self._linearizer.outputs(batch.x).detach()
        chunk = Chunk(self._linearizer.prepare(batch.x), f.flip(0, 1).sigmoid() / 2, f.shape[1])
        vectors = self._weights[None]
        found = perceptron.value_and_grad(chunk, vectors, 1.0)
        return perceptron if agree(found, self._by_autograd(chunk, vectors, 1.0)) else None

    def _head(self, f: Tensor, chunk: Chunk, gain: float) -> Evaluation:
        """The log-likelihood [S] of a chunk's outputs, and its gradient in them."""
        y = chunk.y.to(f.dtype) if chunk.y.is_floating_point() else chunk.y
        if type(self._likelihood) is GaussianLikelihood and self._likelihood.has_noise:
            # Autograd would take as long over this as a small network does.
            error = y.reshape(f.shape[1:]) - f.detach()
            return error.square().sum((1, 2), dtype=torch.float64) * (-gain / 2), gain * error
        losses = self._likelihood.loss(chunk.rows(f := f.detach().requires_grad_()), y)
        (gradient,) = torch.autograd.grad(losses, f, torch.full_like(losses, -gain))
        return -gain * losses.detach().sum(1, dtype=torch.float64), gradient

    def _by_autograd(self, chunk: Chunk, vectors: Tensor, gain: float) -> Evaluation:
        x, head = chunk.x, partial(self._head, chunk=chunk, gain=gain)
        if self._empty.linearised:
            value, g = head(linear_outputs(x.outputs, x.jvp(vectors - self._weights)))
            return value, x.vjp(g[..., : x.columns].permute(1, 2, 0))
        groups = self._batched.groups(x, vectors)
        return joined([self._batched.value_and_grad(x, v, head) for v in groups])

    def _total(self, chunks: Iterable[Chunk], vectors: Tensor, gain: float) -> Evaluation:
        """The prior and the chunks' likelihood. A fused first chunk takes the prior along."""
        total, perceptron, precision = None, self._perceptron, self._prior.centred_precision
        for chunk in chunks:
            prior = precision if total is None else None
            if perceptron and perceptron.takes(chunk.x):
                # Only the C++ form's memory does not grow with the chains.
                groups = [vectors] if vectors.is_cpu else self._batched.groups(chunk.x, vectors)
                found = joined([perceptron.value_and_grad(chunk, v, gain, prior) for v in groups])
                if prior is not None:
                    total = found
                    continue
            else:
                found = self._by_autograd(chunk, vectors, gain)
            value, gradient = total or self._prior.value_and_grad(vectors)
            total = value + found[0], gradient.add_(found[1])
        return total or self._prior.value_and_grad(vectors)

    def value_and_grad(self, position: Tensor, batch: Any = None) -> Evaluation:
        """The log-density [chains], in float64, and its gradient [chains, P]."""
        if position.shape[1:] != self._weights.shape:
            P = len(self._weights)
            raise ValueError(f"position must be [chains, {P}], got {list(position.shape)}")
        gain, inputs = self._empty._gain, [chunk.x for chunk in self._whole.held]
        if batch is not None:
            if not len((batch := self._data._batch(batch)).y):
                raise ValueError("the batch has no rows")
            # An ignored row adds nothing, but counts in its batch's size, as it does in N.
            gain *= self._rows / len(batch.y)
            inputs = [(batch := without_ignored(self._likelihood, batch)).x]
        # The C++ form needs neither the model's settings nor chunks, which cost a fifth of a step.
        flat = inputs and all(map(Perceptron.takes, inputs))
        fused = flat and self._perceptron and self._weights.is_cpu
        with nullcontext() if fused else self._linearizer.active():
            vectors = position.detach().to(self._weights)
            vectors = vectors.clone() if vectors.is_inference() else vectors
            chunks: Iterable[Chunk] = self._whole if batch is None else []
            if batch is not None and len(batch.y):
                chunks = [self._as_one_chunk(batch)] if fused else self._chunks([batch])
            value, gradient = self._total(chunks, vectors, gain)
        return value, gradient.to(position)

    def __call__(self, position: Tensor, batch: Any = None) -> Tensor:
        """The log-density [chains], which autograd can differentiate once."""
        return _Valued.apply(position, *self.value_and_grad(position, batch))
