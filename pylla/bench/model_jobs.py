"""KFAC factors, a clipped gradient sum and last-layer prediction, beside the model's own passes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import Laplace, per_sample_gradient_norms
from . import measure, oracle
from .large_models import Architecture, Problem
from .measure import Settings
from .results import Entry, job

# Relative errors against float64. In bfloat16 the model's own passes have an error of about 1%.
_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.05}
# The quadratic form averages over the layers, so an error in one layer is divided by their count.
_KFAC_TOLERANCE = 1e-3
_MAX_NORM = 1.0
_CHECKED_EXAMPLES = 4
# A fit's first two checkpoints follow its probes. Three intervals follow the second.
_SETUP_CHECKPOINTS, _TIMED_CHECKPOINTS = 2, 5


class _FitAborted(Exception):
    """Ends a fit before its eigendecompositions."""


class TimedLoader:
    """Repeats a batch, and records a checkpoint at each request that follows a pass of `model`.

    A fit joins small batches and reads one batch ahead. Between two checkpoints it therefore
    processes exactly the number of batches that it requests.

    Args:
        checkpoint_count: The number of checkpoints after which the iteration ends.
        aborts: Whether it ends by raising `_FitAborted`.

    Attributes:
        checkpoints: Pairs of the number of batches delivered and the time.
    """

    def __init__(
        self, model: nn.Module, batch: tuple[Tensor, Tensor], checkpoint_count: int, aborts: bool
    ) -> None:
        self._batch, self._checkpoint_count, self._aborts = batch, checkpoint_count, aborts
        self.checkpoints: list[tuple[int, float]] = []
        self._passes: list[None] = []
        self.hook = model.register_forward_pre_hook(lambda *_: self._passes.append(None))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        self.checkpoints, batch_count = [], 0
        while len(self.checkpoints) < self._checkpoint_count:
            self._passes.clear()
            yield self._batch
            batch_count += 1
            if self._passes:
                self.checkpoints.append((batch_count, measure.read_clock(self._batch[0].device)))
        if self._aborts:
            raise _FitAborted

    def compute_batch_seconds(self) -> float:
        """The median time of a batch, after the probes."""
        intervals = pairwise(self.checkpoints[_SETUP_CHECKPOINTS - 1 :])
        return median((end - start) / (last - first) for (first, start), (last, end) in intervals)


def _fit_kfac(
    model: nn.Module, batch: tuple[Tensor, Tensor], fisher: str, checkpoint_count: int, aborts: bool
) -> tuple[Any, TimedLoader]:
    loader = TimedLoader(model, batch, checkpoint_count, aborts)
    with loader.hook, suppress(_FitAborted):
        posterior = Laplace(model, "classification", "all", "kron", fisher=fisher)
        posterior.fit(loader)
    return posterior, loader


def check_kfac(posterior: Any, model: nn.Module, x: Tensor, y: Tensor) -> None:
    """Compare an empirical-Fisher fit on repeats of (x, y) with the oracle's Kronecker factors.

    The statistic is the precision's quadratic form along a random direction, scaled so that
    every layer's weight contributes equally.
    """
    factors = oracle.compute_empirical_factors(model, x, y)
    directions = []
    for name, parameter in model.named_parameters():
        if name in factors:
            G, A = factors[name]
            V = torch.randn(len(G), len(A), dtype=G.dtype, device=G.device)
            directions.append(V.flatten() * (G @ V * (V @ A)).sum().rsqrt())
        elif parameter.requires_grad:
            directions.append(parameter.new_zeros(parameter.numel(), dtype=torch.float64))
    direction = torch.cat(directions)
    # The prior's term is then 1, so subtracting it cancels no digits.
    posterior.prior_precision = 1 / float(direction.square().sum())
    found = posterior.square_norm(posterior.mean.double() + direction) - 1
    expected = len(factors) * posterior.n_data / len(x)
    oracle.check("the Kronecker quadratic form", (found / expected - 1).abs(), _KFAC_TOLERANCE)


def _compute_losses(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), y, reduction="none")


def compute_gradient(
    model: nn.Module, x: Tensor, y: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The gradient of the sum of the examples' losses, each times its entry of `weights` [N]."""
    losses = _compute_losses(model(x), y)
    total = losses.sum() if weights is None else losses @ weights.float()
    return torch.autograd.grad(total, [p for p in model.parameters() if p.requires_grad])


def compute_clipped_sum(model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    """The sum of the examples' gradients, each clipped to a norm of 1."""
    norms = per_sample_gradient_norms(model, _compute_losses, x, y)
    return compute_gradient(model, x, y, (_MAX_NORM / norms).clamp(max=1))


def _format_title(problem: Problem, dtype: torch.dtype, description: str) -> str:
    precision = str(dtype).removeprefix("torch.")
    return f"{problem.name}, {precision}, {problem.batch_description}: {description}"


def _compare_with_gradient(
    seconds: float, model: nn.Module, x: Tensor, y: Tensor, goal: float, settings: Settings
) -> Entry:
    baseline = measure.time_warm_call(partial(compute_gradient, model, x, y), settings)
    return job(seconds, baseline, against="a plain gradient", at_most=goal)


def time_kfac(architecture: Architecture, goal: float, settings: Settings) -> Iterator[Entry]:
    """A batch's marginal cost in a Kronecker fit, then the probes and the eigendecompositions.

    The linear and convolution layers are trainable, in the fit and in the plain gradient.
    """
    problem, device = architecture.build_problem(settings), settings.device
    model, batch = problem.model.requires_grad_(False), problem.draw_batch()
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.requires_grad_()
    # The empirical Fisher differs from one Monte Carlo sample only in its labels, which are known.
    posterior, loader = _fit_kfac(
        model, batch, "empirical", _SETUP_CHECKPOINTS, aborts=settings.is_warm_up
    )
    if settings.is_warm_up:
        return
    final_seconds = measure.read_clock(device) - loader.checkpoints[-1][1]
    check_kfac(posterior, model, *batch)
    del posterior

    start = measure.read_clock(device)
    loader = _fit_kfac(model, batch, "mc", _TIMED_CHECKPOINTS, aborts=True)[1]
    batch_seconds = loader.compute_batch_seconds()
    # At a checkpoint, the last batch that was delivered has not been processed.
    batch_count, setup_end = loader.checkpoints[_SETUP_CHECKPOINTS - 1]
    fixed_costs = {
        "construction and probes": setup_end - start - (batch_count - 1) * batch_seconds,
        "eigendecompositions": final_seconds - batch_seconds,
    }
    title = _format_title(problem, torch.float32, "KFAC factors from one Monte Carlo sample")
    yield _compare_with_gradient(batch_seconds, model, *batch, goal, settings) | {"title": title}
    for description, seconds in fixed_costs.items():
        yield job(max(seconds, 0)) | {"title": f"{problem.name}, KFAC: {description}, once a fit"}


def check_gradient_norms(norms: Tensor, model: nn.Module, x: Tensor, y: Tensor) -> None:
    """Compare evenly spaced entries of `norms` [N] with one float64 backward pass each."""
    tolerance, exact_model = _TOLERANCES[next(model.parameters()).dtype], deepcopy(model).double()
    for index in torch.linspace(0, len(x) - 1, _CHECKED_EXAMPLES).long().tolist():
        example = oracle.to_float64(x[index, None]), y[index, None]
        expected = nn.utils.get_total_norm(compute_gradient(exact_model, *example))
        oracle.check(f"gradient norm {index}", (norms[index] / expected - 1).abs(), tolerance)


def time_clipped_sum(
    architecture: Architecture, dtype: torch.dtype, settings: Settings
) -> Iterator[Entry]:
    """`per_sample_gradient_norms`, then one forward and one weighted backward pass."""
    problem = architecture.build_problem(settings, dtype)
    model, (x, y) = problem.model, problem.draw_batch()
    norms = per_sample_gradient_norms(model, _compute_losses, x, y)
    if settings.is_warm_up:
        return
    check_gradient_norms(norms, model, x, y)
    seconds = measure.time_warm_call(partial(compute_clipped_sum, model, x, y), settings)
    title = _format_title(problem, dtype, "a clipped gradient sum, as norms and a weighted pass")
    yield _compare_with_gradient(seconds, model, x, y, 1.15, settings) | {"title": title}


def _compute_features(problem: Problem, x: Tensor) -> Tensor:
    """The inputs [N, I] of the model's last layer."""
    features: list[Tensor] = []
    with problem.model.get_head().register_forward_pre_hook(lambda _, args: features.extend(args)):
        problem.model(x)
    return features[0]


@torch.no_grad()
def check_last_layer(posterior: Any, problem: Problem, x_train: Tensor, x: Tensor) -> None:
    """Compare the probabilities and the logits' variances at `x` with the oracle's."""
    head = problem.model.get_head()
    train_features, features = (_compute_features(problem, rows) for rows in (x_train, x))
    prior = float(posterior.prior_precision)
    logits, variances = oracle.compute_head_moments(head, train_features, features, prior)
    probabilities = (logits / (1 + torch.pi / 8 * variances).sqrt()).softmax(1)
    # Large variances make the probabilities nearly uniform, so both are compared.
    for description, found, expected in [
        ("a probability", posterior(x), probabilities),
        ("a variance", posterior.predictive_moments(x)[1].diagonal(0, 1, 2), variances),
    ]:
        error = (found / expected - 1).abs().max()
        oracle.check(description, error, _TOLERANCES[head.weight.dtype])


def time_last_layer(
    architecture: Architecture, dtype: torch.dtype, settings: Settings
) -> Iterator[Entry]:
    """The probabilities of a last-layer Kronecker posterior, beside the model's own softmax."""
    problem = architecture.build_problem(settings, dtype)
    (x_train, y_train), (x, _) = problem.draw_batch(), problem.draw_batch()
    posterior = Laplace(problem.model, "classification", "last_layer", "kron")
    posterior.fit((x_train, y_train))
    check_last_layer(posterior, problem, x_train, x)
    if settings.is_warm_up:
        return
    calls: list[Callable[[], Tensor]] = [lambda: posterior(x), lambda: problem.model(x).softmax(1)]
    with torch.no_grad():
        seconds, baseline = (measure.time_warm_call(call, settings) for call in calls)
    title = _format_title(problem, dtype, "last-layer prediction")
    yield job(seconds, baseline, against="a forward pass", at_most=1.15) | {"title": title}
