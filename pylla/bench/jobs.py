"""Single jobs with goals of their own: a validation grid, a VaLLA step, and two for a GPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch.nn.functional as F

from . import measure, methods
from .measure import Settings
from .results import Entry, job

# A job that would take this many times its goal is projected from a part of it.
_PATIENCE = 2


def validation_grid(name: str, settings: Settings) -> Entry:
    """How many times the network sees each validation row while 100 priors are scored."""
    workload = methods.workload(name, settings)
    model, x, y, _ = methods.build("kron", workload, settings.device)
    methods.check("kron", workload, model, x, y)
    posterior, rows = methods.fit("kron", workload, model, x, y), []
    model.register_forward_hook(lambda _, __, outputs: rows.append(len(outputs)))
    posterior.optimize_prior_precision(
        method="gridsearch", val_loader=workload.loader(x, y), grid_size=100
    )
    title = f"{name}, kron: network passes for a validation grid of 100 priors"
    return job(sum(rows) / len(x), unit="", at_most=2) | {"title": title}


def valla_step(settings: Settings) -> Entry:
    """The difference between fits of three steps and of one, beside a step of plain training."""
    size = settings.rows(100) if settings.scale < 1 else 100
    sizes = {"train_rows": size, "batch_size": size, "num_inducing": size}
    workload = methods.workload("resnet20", settings, **sizes)
    model, x, y, _ = workload.build(settings.device)
    methods.check("VaLLA", workload, model, x, y)

    def fit(steps: int) -> object:
        return methods.fit("VaLLA", replace(workload, valla_steps=steps), model, x, y)

    def time_fit(steps: int) -> float:
        if settings.device.type == "cuda":  # the first fit at each size compiles kernels
            return measure.time_warm_call(partial(fit, steps), settings)
        return measure.median(partial(fit, steps), settings=settings)[0]

    step = (time_fit(3) - time_fit(1)) / 2
    plain = measure.time_warm_call(lambda: F.cross_entropy(model(x), y).backward(), settings)
    title = f"ResNet-20: a VaLLA step, batch {size}, M = {size}"
    return job(step, plain, against="forward and backward", at_most=20) | {"title": title}


def _long(
    title: str,
    prepare: Callable[[int], Callable[[], object]],
    goal: float,
    settings: Settings,
    warm_up_divisor: int,
) -> Entry:
    """Time `prepare(n)()`, which does one nth of a job: all of it, unless that would take long.

    Args:
        warm_up_divisor: An n at which the job calls its kernels at their full sizes.
    """

    def seconds(n: int) -> float:
        return measure.rounds(prepare(n), device=settings.device, seconds=0)[0][0]

    seconds(warm_up_divisor)
    if settings.is_warm_up:
        return {}
    # The first call at a size can autotune kernels for its last, partial chunk.
    hundredth, fiftieth = min(seconds(100), seconds(100)), seconds(50)
    projected = fiftieth + 98 * max(fiftieth - hundredth, 0)
    if projected > _PATIENCE * goal:
        return job(projected, at_most=goal) | {"title": f"{title}, projected from 2%"}
    return job(seconds(1), at_most=goal) | {"title": title}


def long_valla(settings: Settings) -> Entry:
    steps = min(40_000, settings.rows(40_000))
    workload = methods.workload("mlp", settings, train_rows=min(steps, 10_000), batch_size=100)
    model, x, y, _ = workload.build(settings.device)
    methods.check("VaLLA", workload, model, x, y)

    def prepare(n: int) -> Callable[[], object]:
        return partial(methods.fit, "VaLLA", replace(workload, valla_steps=steps // n), model, x, y)

    return _long(f"mlp: {steps:,} VaLLA steps, batch 100", prepare, 30, settings, 400)


def long_kron(settings: Settings) -> Entry:
    train, test = (min(rows, settings.rows(rows)) for rows in (50_000, 10_000))
    sizes = {"train_rows": train, "test_rows": test, "batch_size": 500}
    workload = methods.workload("resnet20", settings, **sizes)
    model, x, y, x_test = methods.build("kron", workload, settings.device)
    methods.check("kron", workload, model, x, y)

    def prepare(n: int) -> Callable[[], object]:
        return lambda: methods.fit("kron", workload, model, x[::n], y[::n])(x_test[::n])

    return _long(f"ResNet-20, kron: {train:,} + {test:,} images", prepare, 10, settings, 50)
