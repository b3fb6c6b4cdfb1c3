"""A model and its data, as a variational fit needs to know them before its first step."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import chain
from math import inf, isfinite

import torch
from torch import Tensor

from .._utils.transfer import send_tensor
from ..curvature import Diagonal
from ..data.batches import Data
from ..data.chunks import checked
from ..data.observations import Root, observe_tiles, observed
from ..likelihoods import Likelihood
from ..linearize import Form, Jacobian, Linearizer
from ..linearize.tiles import parts
from ..posteriors.gradient_flow import check_reach
from ..tuning.train_set_tuning import TRAINING_SLACK

# How many rows stand for the training data, and at most for the validation data.
_SAMPLE_ROWS, _VALIDATION_ROWS = 1000, 2000
# Draws for a score. They come in opposite pairs, which cancels the mean's first-order error.
_PAIRS = 8
# Widths of noise, relative to the weights.
_WIDTHS = [1.5**-power for power in range(34, -1, -1)]


class Problem:
    """Estimates from a sample of the rows.

    Attributes:
        rows, outputs: N and K.
        trained: The model's weights [P].
        size: For each weight, the root mean square of its tensor, [P].
        noise: σ as given, or the sample's root mean square error.
    """

    def __init__(
        self,
        linearizer: Linearizer,
        likelihood: Likelihood,
        data: Data,
        validation: Data | None,
        noise: Tensor | None,
        temperature: float,
        seed: int,
    ) -> None:
        self.linearizer, self.likelihood = linearizer, likelihood
        self.temperature, self.seed = temperature, seed
        drawn, self.rows = data.sample(_SAMPLE_ROWS, seed)
        self._drawn, self._sample = drawn, list(checked(linearizer, likelihood, drawn))
        check_reach(linearizer, observed(likelihood, chain(drawn, data)))
        self._share = sum(len(batch.y) for batch in drawn) / self.rows
        self.validates, self._judged = validation is not None, self._sample
        if validation is not None:
            held_out = validation.sample(_VALIDATION_ROWS, seed)[0]
            self._judged = list(checked(linearizer, likelihood, held_out))
        self.outputs = linearizer.count_outputs(self._sample[0].x)
        self.trained = linearizer.vector()
        self.size = self.spread(self.tensor_sizes)
        self.noise = self._residual() if noise is None else noise.to(linearizer.device)

    def spread(self, values: Tensor) -> Tensor:
        """One value for each tensor to one for each weight."""
        counts = self.linearizer.sizes.values()
        repeats = send_tensor(torch.tensor(list(counts), device="cpu"), values.device)
        return values.repeat_interleave(repeats, output_size=sum(counts))

    @cached_property
    def tensor_sizes(self) -> Tensor:
        """Each tensor's root mean square. One that is all but zero gets a share of the model's."""
        tensors = self.trained.split(list(self.linearizer.sizes.values()))
        overall = self.trained.square().mean().sqrt().item() or 1.0
        return torch.stack([part.square().mean().sqrt() for part in tensors]).clamp(
            min=overall / 10
        )

    def _residual(self) -> Tensor:
        one = torch.ones((), dtype=torch.float64, device=self.linearizer.device)
        if not self.likelihood.has_noise:
            return one
        errors = torch.cat([y - self.linearizer.outputs(x) for x, y, *_ in self._sample])
        if not errors.any():
            raise ValueError("the model fits its targets exactly; give sigma_noise")
        return errors.square().mean().sqrt()

    @cached_property
    def curvature(self) -> Tensor:
        """The diagonal [P] of the Fisher of the tempered likelihood, from one draw for each row."""
        generator = torch.Generator(self.linearizer.device).manual_seed(self.seed)
        likelihood, x = self.likelihood, self._sample[0].x
        root = Root.of(likelihood)
        if likelihood.rank(self.outputs) * self.linearizer.footprint(x).rows > 1:
            draw = partial(likelihood.sampled_root, count=1, generator=generator)
            root = Root(draw, lambda _: 1, summed=True)

        def passes(width: int = 0, formed: bool = True, heads: bool = False) -> Iterator[Jacobian]:
            form = Form(width, formed=formed, split=True, heads=heads)
            tiles = observe_tiles(self.linearizer, likelihood, self._drawn, root, form)
            return parts(tile for tile, _ in tiles)

        sums = torch.cat(list(Diagonal.fit(passes, self.linearizer, None).values.values()))
        return (sums / (self._share * self.temperature * self.noise.square())).to(self.trained)

    def score(self, mean: Tensor, scale: Tensor | None, noise: Tensor) -> float:
        """The predictive NLL for each example, of the validation rows or else of the sample."""
        likelihood, device = self.likelihood, self.linearizer.device
        generator = torch.Generator(device).manual_seed(self.seed)
        outputs: list[list[Tensor]] = [[] for _ in self._judged]
        for _ in range(1 if scale is None else _PAIRS):
            vectors = [mean]
            if scale is not None:
                step = scale * torch.empty_like(scale).normal_(generator=generator)
                vectors = [mean + step, mean - step]
            for found, batch in zip(outputs, self._judged, strict=True):
                found += [self.linearizer.outputs(batch.x, vector) for vector in vectors]
        losses = []
        for found, chunk in zip(outputs, self._judged, strict=True):
            draws, y = chunk.rows(torch.stack(found)).double(), chunk.y
            if likelihood.is_gaussian:
                variance = draws.var(0, correction=0)[:, : self.outputs]
                losses.append(-likelihood.log_predictive(draws.mean(0), variance, y, noise))
            else:
                pooled = likelihood.link(likelihood.inverse_link(draws).mean(0))
                losses.append(likelihood.loss(pooled, y))
        value = torch.cat(losses).mean().item()
        return value if isfinite(value) else inf

    def knowledge(self) -> float:
        """The nats an example by which the model beats its own mean output on the sample."""
        outputs = [chunk.rows(self.linearizer.outputs(chunk.x)[None])[0] for chunk in self._sample]
        f, loss = torch.cat(outputs).double(), self.likelihood.loss
        y = torch.cat([chunk.y for chunk in self._sample])
        gained = (loss(f.mean(0).expand_as(f), y) - loss(f, y)).sum() / self.noise.square()
        return gained.item() / (self._share * self.rows * self.temperature)

    def choose_width(self, scale: Callable[[float], Tensor]) -> float:
        """How much noise to put on the trained weights, where `scale` grows with the width.

        It is the width with the best validation score, or the widest that costs the training rows
        next to nothing. The search starts where the curvature expects a cost well below that.
        """

        def expected_cost(width: float) -> float:
            total = self.curvature @ scale(width).square() * self.temperature
            return 0.5 * total.item() * self._share / sum(len(chunk.y) for chunk in self._sample)

        def score(at: int) -> float:
            if at not in scores:
                scores[at] = self.score(self.trained, scale(_WIDTHS[at]), self.noise)
            return scores[at]

        scores: dict[int, float] = {}
        plain = self.score(self.trained, None, self.noise)
        at = max(0, sum(expected_cost(width) < TRAINING_SLACK / 2 for width in _WIDTHS) - 1)
        while at and score(at) > plain + TRAINING_SLACK / (5 if self.validates else 1):
            at -= 1
        while at + 1 < len(_WIDTHS):
            if (
                score(at + 1)
                > (min(plain, *scores.values()) if self.validates else plain) + TRAINING_SLACK
            ):
                break
            at += 1
        return _WIDTHS[min(scores, key=score) if self.validates else at]
