"""Each adapter beside what its library offers, on one batch of each workload."""

from collections import defaultdict
from copy import deepcopy
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

import pylla
from pylla.bench.workloads import WORKLOADS
from pylla.integrations.scipy import ggn_operator
from pylla.per_sample import per_sample_gradient_norms, per_sample_gradients

pytestmark = pytest.mark.filterwarnings("ignore")
LOSSES = {"regression": nn.MSELoss, "classification": nn.CrossEntropyLoss}
CALLS = [(fisher, call) for fisher in ("GGN", "EF") for call in ("diag", "kron", "full")]
CALLS += [("GGN", f"{prefix}jacobians") for prefix in ("", "selected_output_", "last_layer_")]
CELLS = [(n, *call) for n in WORKLOADS for call in CALLS if call[1] != "full" or n == "tabular"]


def batch(name):
    workload = WORKLOADS[name]
    model, x, y, _ = workload.build()
    return model, workload.likelihood, x[: workload.batch_size], y[: workload.batch_size]


def race(contenders, seconds=0.15):
    """Each one's median milliseconds and its result. They take turns, for `seconds` each."""
    times, results = defaultdict(list), {}
    while waiting := [name for name in contenders if sum(times[name]) < seconds]:
        for name in waiting:
            results.pop(name, None)
            start = perf_counter()
            results[name] = contenders[name]()
            times[name].append(perf_counter() - start)
    return {name: 1e3 * median(values) for name, values in times.items()}, results


def warmed(function, *rows):
    """After one call on a few rows, which holds pylla's probes and the peers' own set-up."""
    function(*(tensor[:4] for tensor in rows))
    return partial(function, *rows)


def near(found, expected):
    found, expected = torch.as_tensor(found), torch.as_tensor(expected)
    assert found.dist(expected) < 1e-3 * expected.norm()


@pytest.fixture
def laplace():
    return pytest.importorskip("laplace", reason="needs the peer extra")


@pytest.mark.parametrize(("name", "fisher", "call"), CELLS)
def test_backend_call(record, laplace, name, fisher, call):
    from pylla.integrations import laplace_torch

    model, likelihood, x, y = batch(name)
    for module in model.modules():
        if call == "kron" and isinstance(module, nn.BatchNorm2d):  # the peer needs them frozen
            module.requires_grad_(False)

    def contender(library, prefix):
        last, own = call == "last_layer_jacobians", deepcopy(model)
        own = laplace.utils.FeatureExtractor(own) if last else own
        own.output_size = own(x).shape[1]
        function = getattr(getattr(library, prefix + fisher)(own, likelihood, last), call)
        if call == "selected_output_jacobians":
            return warmed(function, x, torch.arange(len(x)) % own.output_size)
        return warmed(function, x) if "jac" in call else warmed(partial(function, N=len(x)), x, y)

    # BackPACK takes no residual network, and has no Kronecker form of the empirical Fisher.
    peers = ["Curvlinops", "Asdl", "BackPack"]
    peers = peers[:2] if name == "resnet20" or (fisher, call) == ("EF", "kron") else peers
    contenders = {peer: contender(laplace.curvature, peer) for peer in peers}
    times, results = race({"pylla": contender(laplace_torch, "Pylla")} | contenders)
    for found, expected in zip(results["pylla"], results["Curvlinops"], strict=True):
        near(*(t.diag() if isinstance(t, laplace.utils.Kron) else t for t in (found, expected)))
    row = partial(record, unit="ms", table="backend")
    goals = {min(peers, key=times.get): 1, peers[0]: 2}  # the fastest, and the default
    for peer, goal in goals.items():
        title = f"{name} {fisher} `{call}`, {'default' if goal == 2 else 'fastest'}"
        row(title, times["pylla"], times[peer], against=peer, at_least=goal)


@pytest.mark.parametrize("structure", ["diag", "kron"])
@pytest.mark.parametrize("name", ["tabular", "mlp", "cnn"])
def test_prediction(record, laplace, name, structure):
    """laplace-torch's own under `PyllaGGN`, beside `from_laplace` and then pylla's."""
    from pylla.integrations.laplace_torch import PyllaGGN, from_laplace

    model, likelihood, x, y = batch(name)
    la = laplace.Laplace(model, likelihood, "all", structure, backend=PyllaGGN)
    la.fit(WORKLOADS[name].loader(x, y))
    times, results = race({"ours": warmed(from_laplace(la), x), "theirs": warmed(la, x)})
    near(*(result[1] if likelihood == "regression" else result for result in results.values()))
    title = f"{name} {structure}, converted"
    record(title, *times.values(), unit="ms", against="laplace-torch on PyllaGGN")


def functional_gradients(model, loss, x, y):
    def one(parameters, x, y):
        return loss(functional_call(model, parameters, x[None]), y[None]).sum()

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    return vmap(grad(one), (None, 0, 0))(parameters, x, y)


def functional_norms(*arguments):
    gradients = functional_gradients(*arguments).values()
    return torch.stack([g.flatten(1).norm(dim=1) for g in gradients]).norm(dim=0)


@pytest.mark.parametrize("result", ["gradients", "norms"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_per_sample(record, name, result):
    model, likelihood, x, y = batch(name)
    loss, parameters = LOSSES[likelihood](reduction="none"), list(model.parameters())
    functions = [per_sample_gradients, functional_gradients]
    functions = [per_sample_gradient_norms, functional_norms] if result == "norms" else functions
    functions.append(lambda _, __, x, y: torch.autograd.grad(loss(model(x), y).sum(), parameters))
    times, results = race({f: warmed(partial(f, model, loss), x, y) for f in functions}, 0.5)
    ours, theirs, plain = times.values()
    found, expected = (results[f] for f in functions[:2])
    for key in found if result == "gradients" else [...]:
        near(found[key], expected[key])
    title, goal = f"{name} per-sample {result}", 2 if name in ("mlp", "cnn") else None
    record(title, ours, theirs, unit="ms", against="torch.func", at_least=goal)
    record(f"{title}, floor", ours, plain, unit="ms", against="the batch's one gradient")


@pytest.mark.parametrize("name", WORKLOADS)
def test_ggn_product(record, name):
    curvlinops = pytest.importorskip("curvlinops", reason="needs the peer extra")
    workload = WORKLOADS[name]
    model, x, y, _ = workload.build()
    build = warmed(lambda x, y: ggn_operator(model, workload.likelihood, (x, y)), x, y)
    loss, parameters = LOSSES[workload.likelihood](reduction="sum"), list(model.parameters())
    theirs = curvlinops.GGNLinearOperator(
        model, loss, parameters, [(x, y)], check_deterministic=False
    ).to_scipy()
    v = np.random.default_rng(0).normal(size=theirs.shape[1]).astype(np.float32)
    products = {"ours": partial(build().matvec, v), "theirs": partial(theirs.matvec, v)}
    near(products["ours"]() * (2 if loss.__class__ is nn.MSELoss else 1), products["theirs"]())
    times, _ = race(products | {"build": build})
    row = partial(record, unit="ms")
    row(f"{name} GGN product", times["ours"], times["theirs"], against="Curvlinops", at_least=2)
    row(f"{name} GGN operator, made", times["build"])


@pytest.mark.parametrize("structure", ["kron", "full"])
@pytest.mark.parametrize("q", [1, 4])
def test_acquisition(record, laplace, q, structure):
    """A value and gradient on 8 sets of candidates: one step of `optimize_acqf`."""
    botorch = pytest.importorskip("botorch", reason="needs the botorch extra")
    import branin
    from gpytorch.distributions import MultivariateNormal

    from pylla.integrations.botorch import PyllaModel

    network, x = branin.network(), branin.random_points(0, 50)
    loader = WORKLOADS["tabular"].loader(x, -branin.regrets(x) / 50)
    ours, la = (
        library.Laplace(network, "regression", "all", structure, 0.1, enable_backprop=True)
        for library in (pylla, laplace)
    )
    ours.fit(loader)
    la.fit(loader)

    class Peer(botorch.models.model.Model):
        num_outputs = 1

        def posterior(self, X, **_):
            mean, covariance = la(X.flatten(0, 1), joint=q > 1)
            if q > 1:
                covariance = covariance.view(8, q, 8, q).diagonal(0, 0, 2).permute(2, 0, 1)
            normal = MultivariateNormal(mean.view(8, q), covariance)
            return botorch.posteriors.GPyTorchPosterior(normal)

    def step(model):
        torch.manual_seed(0)
        function = getattr(botorch.acquisition, "q" * (q > 1) + "LogExpectedImprovement")(model, 0)
        X = branin.random_points(1, 8 * q).view(8, q, 2).requires_grad_()
        torch.autograd.grad(function(X).sum(), X)
        return lambda: torch.autograd.grad(function(X).sum(), X)[0]

    times, results = race({"ours": step(PyllaModel(ours)), "theirs": step(Peer())}, 1)
    near(*results.values())
    title = f"log EI and its gradient, {structure}, q = {q}"
    record(title, *times.values(), unit="ms", against="laplace-torch", at_least=2)


def test_branin(record):
    pytest.importorskip("botorch", reason="needs the botorch extra")
    import branin

    seeds, budget = range(10), 30
    ours = [branin.optimise(seed, budget) for seed in seeds]
    random = [branin.random_search(seed, budget) for seed in seeds]
    wins = np.less(ours, random).sum()
    record("Branin, median regret", median(ours), median(random), unit="", against="random search")
    record("Branin, seeds won of 10", wins, unit="", at_least=8)
    assert median(ours) < median(random)
