"""The samplers against reference posteriors, and beside Pyro, BlackJAX and `posteriors`.

A comparison is skipped where its peer is not installed.
"""

import json
from functools import cache
from pathlib import Path
from statistics import median
from time import perf_counter

import arviz
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pylla import samplers
from pylla.bench.eight_schools import EFFECTS, STANDARD_ERRORS, build_log_prob, constrain_draws
from pylla.bench.workloads import WORKLOADS

pytestmark = pytest.mark.filterwarnings("ignore::pylla.samplers.SamplingWarning")

WARMUP = DRAWS = 500


def last_is_positive(x):
    return torch.cat([x[..., :-1], x[..., -1:].exp()], -1)


def regression(inputs, targets, precision):
    """Normal weights, an intercept first, and log σ with σ ~ Cauchy⁺(0, 2.5)."""
    design = F.pad(inputs, (1, 0), value=1)

    def log_prob(x):
        weights, log_sigma = x[:, :-1], x[:, -1]
        variance = (2 * log_sigma).exp()
        misfit = (targets - weights @ design.T).square().sum(1) / variance
        prior = log_sigma - (variance / 2.5**2).log1p() - precision / 2 * weights.square().sum(1)
        return prior - len(targets) * log_sigma - misfit / 2

    return log_prob, design.shape[1] + 1, last_is_positive


def wells(d):
    def log_prob(x):
        logits = x[:, :1] + x[:, 1:] * d["dist"] / 100
        return F.logsigmoid((2 * d["switched"] - 1) * logits).sum(1)

    return log_prob, 2, torch.clone


def gp_regr(d):
    def log_prob(x):
        rho, alpha, sigma = x.exp().unbind(1)
        correlation = (-((d["x"] - d["x"][:, None]) / rho[:, None, None]).square() / 2).exp()
        covariance = alpha[:, None, None] ** 2 * correlation + sigma[:, None, None] * torch.eye(11)
        root, failed = torch.linalg.cholesky_ex(covariance)
        white = torch.linalg.solve_triangular(root, d["y"][:, None], upper=False)
        fit = -white.square().sum((1, 2)) / 2 - root.diagonal(dim1=1, dim2=2).log().sum(1)
        prior = 24 * x[:, 0] - 4 * rho - alpha**2 / 8 - sigma**2 / 2 + x.sum(1)
        return (fit + prior).masked_fill(failed > 0, torch.nan)

    return log_prob, 3, torch.exp


# Data -> the log-density on an unconstrained scale, D, and the map to the reference's scale.
MODELS = {
    "eight_schools": lambda d: (build_log_prob(torch, d["y"], d["sigma"]), 10, constrain_draws),
    "kidiq": lambda d: regression(d["mom_iq"][:, None], d["kid_score"], 0),
    "wells": wells,
    "arK": lambda d: regression(d["y"].unfold(0, 5, 1)[:-1].flip(1), d["y"][5:], 0.01),
    "gp_regr": gp_regr,
}
RUNS = {
    "nuts": {},
    "hmc": {"num_steps": 8, "inverse_mass_matrix": "dense"},
    "mala": {"num_warmup": 2000, "thin": 4, "inverse_mass_matrix": "dense"},
    "random_walk": {"num_warmup": 3000, "thin": 16, "inverse_mass_matrix": "dense"},
}


def start(chains, D, dtype=torch.float32):
    return 4 * torch.rand(chains, D, generator=torch.Generator().manual_seed(1), dtype=dtype) - 2


def each_entry(statistic, draws, **options):
    return statistic(arviz.convert_to_dataset(draws.double().numpy()), **options)["x"].values


@pytest.mark.parametrize("sampler", RUNS)
@pytest.mark.parametrize("name", MODELS)
def test_reference_posteriors(request, record, name, sampler):
    if not (folder := request.config.getoption("--data")):
        pytest.skip("needs --data, a folder that holds posteriors.json")
    posterior = json.loads((Path(folder) / "posteriors.json").read_text())[name]
    data = {key: torch.tensor(x, dtype=torch.float64) for key, x in posterior["data"].items()}
    (log_prob, D, constrain), reference = MODELS[name](data), posterior["reference"]
    init = start(16, D, torch.float64)
    result = getattr(samplers, sampler)(log_prob, init, progress_bar=False, **RUNS[sampler])
    draws, scores = constrain(result.draws), []
    for method, found in (("mean", draws.mean((0, 1))), ("sd", draws.std((0, 1)))):
        error = each_entry(arviz.mcse, draws, method=method)
        # The reference's own draws are nearly independent. Quadrature has no such error.
        ours = each_entry(arviz.ess, draws, method=method)
        error *= np.sqrt(1 + ours / reference.get("n_draws", np.inf))
        scores.append(np.abs((found.numpy() - reference[method]) / error).max())
    worst = f"{name}, {sampler}: the worst mean or standard deviation"
    record(worst, max(scores), unit="Monte Carlo errors", at_most=4, table="posteriordb")
    assert max(scores) < 4
    assert each_entry(arviz.rhat, draws).max() < 1.05


def rate(run):
    """The least effective samples a second, of a run that returns draws [chains, draws, 10]."""
    began = perf_counter()
    draws = run()
    seconds = perf_counter() - began
    return each_entry(arviz.ess, constrain_draws(draws)).min() / seconds


def record_rates(record, chains, peer, theirs, at_least=None):
    ours, name = our_rate(chains), f"NUTS on eight schools, {chains} chains, beside {peer}"
    record(name, ours, theirs, unit="ESS/s", against=peer, ratio=ours / theirs, at_least=at_least)


@cache
def our_rate(chains):
    log_prob = build_log_prob(torch, torch.tensor(EFFECTS), torch.tensor(STANDARD_ERRORS))
    init = start(chains, 10)
    return rate(lambda: samplers.nuts(log_prob, init, WARMUP, DRAWS, progress_bar=False).draws)


def test_nuts_beside_pyro(record):
    """Pyro runs a process for each chain, so it is credited with one chain's rate a thread."""
    infer = pytest.importorskip("pyro.infer")
    log_prob = build_log_prob(torch, torch.tensor(EFFECTS), torch.tensor(STANDARD_ERRORS))

    def run():
        torch.manual_seed(0)
        kernel = infer.NUTS(potential_fn=lambda values: -log_prob(values["x"]))
        init = {"x": start(1, 10)[0]}
        mcmc = infer.MCMC(kernel, DRAWS, WARMUP, initial_params=init, disable_progbar=True)
        mcmc.run()
        return mcmc.get_samples(group_by_chain=True)["x"]

    record_rates(record, 64, "Pyro", rate(run) * torch.get_num_threads(), at_least=20)


@pytest.mark.parametrize("chains", [64, 4])
def test_nuts_beside_blackjax(record, chains):
    blackjax, jax = pytest.importorskip("blackjax"), pytest.importorskip("jax")
    log_prob = build_log_prob(jax.numpy, np.float32(EFFECTS), np.float32(STANDARD_ERRORS))

    def chain(key, position):
        first, second = jax.random.split(key)
        warm_up = blackjax.window_adaptation(blackjax.nuts, log_prob)
        (state, tuned), _ = warm_up.run(first, position, WARMUP)

        def step(state, key):
            state, _ = blackjax.nuts(log_prob, **tuned).step(key, state)
            return state, state.position

        return jax.lax.scan(step, state, jax.random.split(second, DRAWS))[1]

    keys, every_chain = jax.random.split(jax.random.key(0), chains), jax.jit(jax.vmap(chain))

    def run():
        return torch.from_numpy(np.array(every_chain(keys, start(chains, 10).numpy())))

    record_rates(record, chains, "BlackJAX", rate(run), at_least=2)
    record_rates(record, chains, "BlackJAX once compiled", rate(run))


def test_sghmc_beside_posteriors(record):
    """All get the same network, batch and prior. Only `LogPosterior` does without autograd."""
    posteriors = pytest.importorskip("posteriors")
    model, x, y, _ = WORKLOADS["mlp"].build()
    batch, steps = (x[:128], y[:128]), 400
    weights = {name: p.detach().clone() for name, p in model.named_parameters()}

    def log_likelihood(weights, batch):
        logits = torch.func.functional_call(model, weights, batch[0])
        return -len(x) * F.cross_entropy(logits, batch[1])

    def their_log_prob(weights, batch):
        prior = sum(w.flatten() @ w.flatten() for w in weights.values()) / 2
        return log_likelihood(weights, batch) - prior, torch.tensor([])

    def our_log_likelihood(position, batch):
        flat = position.view(-1)
        parts = zip(weights.items(), flat.split([w.numel() for w in weights.values()]), strict=True)
        views = {name: part.view_as(w) for (name, w), part in parts}
        return log_likelihood(views, batch)[None]

    def our_log_prob(position, batch):
        return our_log_likelihood(position, batch) - (flat := position.view(-1)) @ flat / 2

    init = torch.cat([w.flatten() for w in weights.values()])[None]
    transform = posteriors.sgmcmc.sghmc.build(their_log_prob, lr=1e-3, alpha=1.0)

    def ours(log_prob, **options):
        options |= {"step_size": 1e-3, "progress_bar": False}
        samplers.sghmc(log_prob, init, [batch], steps - 1, 1, **options)

    def theirs(inplace):
        state = transform.init({name: w.clone() for name, w in weights.items()})
        for _ in range(steps):
            state, _ = transform.update(state, batch, inplace=inplace)

    def bare():
        for _ in range(steps):
            torch.autograd.grad(
                F.cross_entropy(model(batch[0]), batch[1]), list(model.parameters())
            )

    runs = {
        "pylla": lambda: ours(our_log_prob),
        "prior_precision": lambda: ours(our_log_likelihood, prior_precision=1.0),
        "LogPosterior": lambda: ours(samplers.LogPosterior(model, "classification", (x, y))),
        "posteriors": lambda: theirs(False),
        "posteriors in place": lambda: theirs(True),
        "bare": bare,
    }
    times = {name: [] for name in runs}
    for _ in range(3):
        for name, run in runs.items():
            began = perf_counter()
            run()
            times[name].append((perf_counter() - began) / steps)
    step = {name: median(seconds) for name, seconds in times.items()}
    best, goal = min(step["posteriors"], step["posteriors in place"]), {"at_least": 2}
    for name, run in [
        ("a step, with the same function for both", "pylla"),
        ("a step, with the prior as `prior_precision`", "prior_precision"),
        ("a step, by `LogPosterior`", "LogPosterior"),
    ]:
        record(name, step[run], best, against="posteriors", table="sghmc", **goal)
    record("torch's forward and backward alone", step["bare"], table="sghmc")
