"""The calibration study: each method, called as the manual says, scored on each problem."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from math import exp, log
from pathlib import Path
from time import process_time
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from .. import metrics
from ..posteriors import ELLA, VaLLA
from ..posteriors.factory import Laplace
from ..variational import MeanField
from . import datasets
from .datasets import Limits, Problem
from .results import Entry
from .suite import Task

TABLE = "calibration"
# The published sizes: VaLLA's M, and ELLA's M and K.
_INDUCING, _SUBSAMPLE, _RANK = 100, 2000, 20


@dataclass(frozen=True)
class Study:
    """`steps` caps the training of VaLLA and mean-field, and `cache` keeps trained networks."""

    data: Path
    repeats: int = 5
    limits: Limits = field(default_factory=Limits)
    steps: int | None = None
    cache: Path | None = None


class Fitted(NamedTuple):
    """What gives probabilities, or a mean and its variance; σ; and what else is to be recorded."""

    predict: Callable[[Tensor], Any]
    noise: float = 1.0
    notes: Entry | None = None


@torch.no_grad()
def _outputs(problem: Problem, x: Tensor) -> Tensor:
    return torch.cat([problem.model(part) for part in x.split(100)]).double()


def _scaled(validate: bool, problem: Problem, seed: int, steps: int | None) -> Fitted:
    """The network alone, with one number fitted: σ, or on validation data a temperature."""
    outputs, (x, y) = partial(_outputs, problem), problem.validation if validate else problem.train
    if problem.likelihood == "regression":
        noise = (outputs(x) - y).square().mean().sqrt().item()
        return Fitted(lambda x: (f := outputs(x), torch.zeros_like(f)), noise)
    if not validate:
        return Fitted(lambda x: outputs(x).softmax(1))
    logits = outputs(x)
    best = minimize_scalar(lambda t: F.cross_entropy(logits / exp(t), y).item(), bounds=(-5, 5)).x
    return Fitted(lambda x: (outputs(x) / exp(best)).softmax(1), notes={"temperature": exp(best)})


def _of(posterior: Any, **notes: float) -> Fitted:
    if len(prior := posterior.prior_precision) == 1:
        notes["prior"] = prior.item()
    return Fitted(posterior, float(posterior.sigma_noise), notes)


def _laplace(subset: str, tuned_on: str, problem: Problem, seed: int, steps: int | None) -> Fitted:
    posterior = Laplace(problem.model, problem.likelihood, subset)
    posterior.fit(problem.train)
    if tuned_on == "validation":
        posterior.optimize_hyperparameters(problem.validation)
    elif tuned_on == "train":
        posterior.optimize_hyperparameters(train_loader=problem.train)
    else:
        posterior.optimize_prior_precision()
    return _of(posterior)


def _ella(problem: Problem, seed: int, steps: int | None) -> Fitted:
    M = min(_SUBSAMPLE, problem.rows[0])
    posterior = ELLA(problem.model, problem.likelihood, M, min(_RANK, M), seed=seed)
    posterior.fit(problem.train, val_loader=problem.validation)
    posterior.optimize_hyperparameters(problem.validation)
    return _of(posterior)


def _valla(validate: bool, problem: Problem, seed: int, steps: int | None) -> Fitted:
    M = min(_INDUCING, problem.rows[0])
    posterior = VaLLA(problem.model, problem.likelihood, "kmeans", M, seed=seed)
    cap: dict[str, Any] = {} if steps is None else {"max_iterations": steps}
    posterior.fit(problem.train, val_loader=problem.validation if validate else None, **cap)
    return _of(posterior, steps=len(posterior.fit_history_["objective"]))


def _mean_field(problem: Problem, seed: int, steps: int | None) -> Fitted:
    posterior = MeanField(problem.model, problem.likelihood, seed=seed)
    count = None if steps is None else min(steps, posterior._default_iterations)
    posterior.fit(problem.train, problem.validation, iterations=count)
    return _of(posterior, steps=len(posterior.fit_history_["objective"]))


class Method(NamedTuple):
    title: str
    fit: Callable[[Problem, int, int | None], Fitted]
    takes_steps: bool = False


METHODS = {
    "plain": Method("Plain network", partial(_scaled, False)),
    "temperature": Method("Temperature scaling", partial(_scaled, True)),
    "last": Method("Laplace, last layer", partial(_laplace, "last_layer", "validation")),
    "all": Method("Laplace, all weights", partial(_laplace, "all", "validation")),
    "ELLA": Method("ELLA", _ella),
    "VaLLA": Method("VaLLA", partial(_valla, True), True),
    "meanfield": Method("Mean-field", _mean_field, True),
    "last_noval": Method("Laplace, last layer †", partial(_laplace, "last_layer", "train")),
    "all_noval": Method("Laplace, all weights †", partial(_laplace, "all", "train")),
    "VaLLA_noval": Method("VaLLA †", partial(_valla, False), True),
    "last_prior": Method("Laplace, last layer ‡", partial(_laplace, "last_layer", "evidence")),
    "all_prior": Method("Laplace, all weights ‡", partial(_laplace, "all", "evidence")),
}


def score(problem: Problem, fitted: Fitted) -> Entry:
    """On the test rows, in the targets' own units. The time leaves out the foreign rows."""
    (x, y), start = problem.test, process_time()
    found = fitted.predict(x)
    seconds = {"predict": process_time() - start}
    if problem.foreign is None:
        (mean, spread), noise = found, fitted.noise
        return seconds | {
            "nll": metrics.gaussian_nll(mean, spread, y, sigma_noise=noise) + log(problem.unit),
            "crps": metrics.crps(mean, spread, y, sigma_noise=noise) * problem.unit,
            "coverage": metrics.coverage(mean, spread, y, sigma_noise=noise),
            "noise": noise * problem.unit,
        }
    entropies = metrics.entropy(found), metrics.entropy(fitted.predict(problem.foreign))
    scores = {"nll": metrics.nll(found, y), "ece": metrics.ece(found, y)}
    return seconds | scores | {"auc": metrics.ood_auc(*entropies)}


def tasks(study: Study, done: dict[str, Entry]) -> dict[str, Task]:
    """One for each "problem/method/repeat". It does nothing if `done` has it at the same sizes."""
    load = lru_cache(1)(partial(datasets.load, study.data, limits=study.limits, cache=study.cache))

    def run(name: str, method: str, repeat: int) -> Iterator[tuple[str, str, Entry]]:
        key, problem = f"{name}/{method}/{repeat}", load(name, repeat)
        cap = study.steps if METHODS[method].takes_steps else None
        if key in done and (done[key]["rows"], done[key].get("cap")) == (problem.rows, cap):
            return
        start = process_time()
        fitted = METHODS[method].fit(problem, repeat, cap)
        entry = {"rows": problem.rows, "fit": process_time() - start} | (fitted.notes or {})
        yield TABLE, key, entry | score(problem, fitted) | ({} if cap is None else {"cap": cap})

    return {
        f"{name}/{method}/{repeat}": partial(run, name, method, repeat)
        for name in datasets.FILES
        for repeat in range(datasets.most_repeats(study.data, name, study.repeats))
        for method in METHODS
    }
