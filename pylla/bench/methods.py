"""A method beside laplace-torch: construction, a fit on a DataLoader, and prediction."""

import warnings
from dataclasses import replace
from functools import partial
from importlib import import_module
from math import inf
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from . import measure, oracle
from .measure import Settings
from .results import Entry
from .workloads import WORKLOADS, Workload, resnet20

METHODS = ("diag", "kron", "full", "GP", "ELLA", "VaLLA")
BACKENDS = ("AsdlGGN", "BackPackGGN", "CurvlinopsGGN")
_ASDL, _BACKPACK, _CURVLINOPS = BACKENDS

# The ratio to reach on fit + predict on a CPU, and laplace-torch's fastest backend there.
CELLS: dict[tuple[str, str], tuple[int | None, str | None]] = {
    ("tabular", "diag"): (5, _ASDL),
    ("tabular", "kron"): (10, _ASDL),
    ("tabular", "full"): (7, _BACKPACK),
    ("tabular", "GP"): (20, _ASDL),
    ("tabular", "ELLA"): (5, _BACKPACK),
    ("tabular", "VaLLA"): (20, _BACKPACK),
    ("mlp", "diag"): (120, _ASDL),
    ("mlp", "kron"): (120, _CURVLINOPS),
    ("mlp", "GP"): (450, _CURVLINOPS),
    ("mlp", "ELLA"): (60, _CURVLINOPS),
    ("mlp", "VaLLA"): (1000, _BACKPACK),
    ("cnn", "diag"): (10, _BACKPACK),
    ("cnn", "kron"): (20, _ASDL),
    ("cnn", "GP"): (35, _ASDL),
    ("cnn", "ELLA"): (12, _ASDL),
    ("cnn", "VaLLA"): (75, _BACKPACK),
    ("resnet20", "diag"): (4, _ASDL),
    ("resnet20", "kron"): (4, _ASDL),
    ("resnet20", "GP"): (10, _ASDL),
    ("resnet20", "ELLA"): (12, _ASDL),
    ("resnet20", "VaLLA"): (None, None),  # no backend gives a result in 100 s
}
# On CUDA the goal is at least the first ratio, and the CPU's goal if that is below the second.
_CUDA_GOAL, _CPU_GOAL_LIMIT = 5, 20


def get_goal(name: str, method: str, device: torch.device) -> int | None:
    goal = CELLS[name, method][0]
    if device.type != "cuda":
        return goal
    return max(_CUDA_GOAL, goal) if goal and goal < _CPU_GOAL_LIMIT else _CUDA_GOAL


def workload(name: str, settings: Settings, **sizes: Any) -> Workload:
    """A named workload under a run's scale and data, unless `sizes` say otherwise."""
    found = WORKLOADS[name]
    if name == "resnet20":
        found = replace(found, network=partial(resnet20, settings.data))
    rows = "train_rows", "test_rows", "batch_size"
    scaled: dict[str, Any] = {key: settings.rows(getattr(found, key)) for key in rows}
    return replace(found, **scaled | sizes)


def build(
    method: str, job: Workload, device: torch.device
) -> tuple[nn.Module, Tensor, Tensor, Tensor]:
    model, *data = job.build(device)
    if method == "kron":  # laplace-torch has no Kronecker form for batch norm
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.requires_grad_(False)
    return model, data[0], data[1], data[2]


def fit(
    method: str,
    job: Workload,
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    library: ModuleType | None = None,
    **options: Any,
) -> Any:
    """Construct and fit a posterior of pylla, or of another `library` with the same calls."""
    library, N, steps = library or import_module("pylla"), len(x), {}
    if method == "GP":
        posterior = library.FunctionalLaplace(model, job.likelihood, min(job.gp_rows, N), **options)
    elif method == "ELLA":
        rows = min(job.ella_rows, N)
        posterior = library.ELLA(model, job.likelihood, rows, min(20, (rows + 1) // 2), **options)
    elif method == "VaLLA":
        M, steps = job.num_inducing, {"iterations": job.valla_steps}
        placing = "kmeans" if x.is_floating_point() else "random"
        locations = placing if M <= N else torch.randn(M, *x.shape[1:]).to(x)
        posterior = library.VaLLA(model, job.likelihood, locations, M, **options)
    else:
        posterior = library.Laplace(model, job.likelihood, "all", method, **options)
    posterior.fit(job.loader(x, y), **steps)
    return posterior


def fit_few(
    method: str, job: Workload, model: nn.Module, x: Tensor, y: Tensor, **options: Any
) -> Any:
    """The same fit on the first six rows, in two batches."""
    few = replace(job, batch_size=3, gp_rows=6, valla_steps=1, num_inducing=2)
    return fit(method, few, model, x[:6], y[:6], **options)


def check(method: str, job: Workload, model: nn.Module, x: Tensor, y: Tensor) -> None:
    """Compare a fit on a few rows with the oracle, at one of those rows and one other."""
    posterior, x_test = fit_few(method, job, model, x, y), x[[0, -1]]
    expected = oracle.covariance(method, posterior, model, job.likelihood, x[:6], x_test)
    deviations = expected.diagonal(0, 1, 2).sqrt()
    error = (posterior.predictive_moments(x_test)[1] - expected).abs()
    oracle.check("a covariance", (error / deviations[:, None] / deviations[..., None]).max(), 0.01)


def _time(
    method: str,
    job: Workload,
    settings: Settings,
    into: Entry,
    least: int,
    timeout: float = inf,
    **options: Any,
) -> Tensor:
    """Put the times `into` an entry as they come, and return the probabilities or covariances.

    If the first round exceeds `timeout` seconds, the entry holds that as its "lower_bound".
    """
    model, x, y, x_test = build(method, job, settings.device)
    with measure.time_limit(3 * timeout):  # the first call also imports modules
        fit_few(method, job, model, x, y, **options)(x_test[:2])
    last: dict[str, Any] = {}

    def predict(posterior: Any) -> None:
        last.update(posterior=posterior, prediction=posterior(x_test))

    def time_rounds(settings: Settings, least: int) -> None:
        train = partial(fit, method, job, model, x, y, **options)
        times = measure.median(train, predict, settings=settings, least=least)
        into["fit"], into["predict"] = times
        into.pop("lower_bound", None)

    into["lower_bound"] = timeout
    with measure.time_limit(timeout):
        if settings.device.type == "cuda" and not settings.is_warm_up:
            # This round autotunes kernels. Its times remain only if the next rounds time out.
            time_rounds(replace(settings, seconds=0), 1)
        time_rounds(settings, least)
        into["row"] = measure.time_warm_call(lambda: last["posterior"](x_test[:1]), settings, 1)
    prediction = last["prediction"][1] if job.likelihood == "regression" else last["prediction"]
    if not prediction.isfinite().all():
        raise oracle.WrongResult("a prediction is not finite")
    return prediction.detach()


def load_backend(library: ModuleType, name: str, device: torch.device) -> type:
    """laplace-torch's backend class, with a workaround for `CurvlinopsGGN.full` off the CPU.

    That method creates an identity matrix on the default device. Only it runs under a
    default-device context, since the context adds overhead to each torch call.
    """
    backend: Any = getattr(library.curvature, name)
    if name != _CURVLINOPS or device.type == "cpu":
        return backend

    class CurvlinopsGGN(backend):
        def full(self, *args: Any, **kwargs: Any) -> Any:
            with device:
                return super().full(*args, **kwargs)

    return CurvlinopsGGN


def _peer(method: str, job: Workload, settings: Settings, backend: str, ours: Tensor) -> Entry:
    entry: Entry = {}
    # Repeating a round must not use up the time limit, and so lose the rounds that finished.
    settings = replace(settings, seconds=min(settings.seconds, settings.peer_limit / 4))
    try:
        with warnings.catch_warnings(action="ignore"):
            library = import_module("laplace")
            options = {
                "library": library,
                "backend": load_backend(library, backend, settings.device),
            }
            theirs = _time(method, job, settings, entry, 1, settings.peer_limit, **options)
    except ImportError:
        return {"failure": "not installed"}
    except measure.OutOfTime:
        return entry or {"failure": "timed out on six rows"}
    except Exception as error:  # each backend refuses some layers, in its own way
        return {"failure": type(error).__name__}
    if method in ("diag", "kron", "full"):  # the others choose rows at random
        entry["difference"] = float((ours - theirs).abs().max() / theirs.abs().max())
    return entry


def run(name: str, method: str, settings: Settings) -> Entry:
    job, goal = workload(name, settings), get_goal(name, method, settings.device)
    # A cell with a goal needs a peer, so it falls back to laplace-torch's default backend.
    fastest = CELLS[name, method][1] or (goal and _CURVLINOPS)
    check(method, job, *build(method, job, settings.device)[:3])
    ours: Entry = {}
    # A method's round is far longer than an op's, so it gets longer to repeat in.
    settings = replace(settings, seconds=3 * settings.seconds)
    prediction = _time(method, job, settings, ours, 3)
    backends = {"all": BACKENDS, "fastest": [fastest] if fastest else [], "none": []}
    peers = {b: _peer(method, job, settings, b, prediction) for b in backends[settings.backends]}
    return {"rows": [job.train_rows, job.test_rows], "pylla": ours, "peers": peers, "goal": goal}
