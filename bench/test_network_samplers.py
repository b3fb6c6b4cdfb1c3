"""HMC on an 8-50-1 network beside BlackJAX, and sample-then-optimise on a large network."""

from pathlib import Path
from time import perf_counter

import arviz
import numpy as np
import pytest
import torch

import pylla
from pylla import samplers
from pylla.bench.workloads import WORKLOADS, mlp
from pylla.samplers.network import LaplaceMetric, LogPosterior, sample_then_optimise

pytestmark = pytest.mark.filterwarnings("ignore::pylla.samplers.SamplingWarning")

NOISE, CHAINS, STEPS, WARMUP, DRAWS = 0.05, 16, 192, 30, 50


@pytest.fixture(scope="module")
def energy(request):
    """A trained network, and all 768 standardised rows of the UCI energy data."""
    if not (folder := request.config.option.data):
        pytest.skip("needs --data, a folder that holds uci_energy.npz")
    with np.load(Path(folder) / "uci_energy.npz") as arrays:
        table = torch.from_numpy(np.column_stack([arrays["X"], arrays["y"]])).float()
    x, y = ((table - table.mean(0)) / table.std(0)).split(8, 1)
    torch.manual_seed(0)
    adam = torch.optim.Adam((model := mlp(8, 50, 1)).parameters(), 1e-2, fused=True)
    for _ in range(2000):
        (model(x) - y).square().mean().backward()
        adam.step()
        adam.zero_grad()
    return model, x.contiguous(), y.contiguous()


def ours(model, x, y):
    began = perf_counter()
    la = pylla.Laplace(model, "regression", "all", "full", sigma_noise=NOISE)
    la.fit((x, y))
    target, metric = LogPosterior.from_laplace(la, (x, y)), LaplaceMetric(la, damping=1e4)
    options = {"num_steps": STEPS, "inverse_mass_matrix": metric, "progress_bar": False}
    result = samplers.hmc(target, target.start(CHAINS), WARMUP, DRAWS, step_size=0.05, **options)
    return result.draws, perf_counter() - began


def theirs(model, x, y):
    """With a unit mass matrix, since a warm-up this short cannot learn one. Compilation is free."""
    blackjax = pytest.importorskip("blackjax")
    import jax
    import jax.numpy as jnp

    x, y = jnp.asarray(x.numpy()), jnp.asarray(y.numpy()[:, 0])
    start = jnp.asarray(torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy())
    begin, update, final = blackjax.adaptation.step_size.dual_averaging_adaptation(0.8)

    def log_prob(v):
        f = jnp.tanh(x @ v[:400].reshape(50, 8).T + v[400:450]) @ v[450:500] + v[500]
        return -(((f - y) / NOISE) ** 2).sum() / 2 - v @ v / 2

    def step(key, state, size):
        return blackjax.hmc(log_prob, size, jnp.ones(501), STEPS).step(key, state)

    def warm(carry, key):
        state, info = step(key, carry[0], jnp.exp(carry[1].log_step_size))
        return (state, update(carry[1], info.acceptance_rate)), None

    def chain(keys):
        first = blackjax.hmc.init(start, log_prob), begin(5e-4)
        (state, tuned), _ = jax.lax.scan(warm, first, keys[:WARMUP])

        def draw(state, key):
            state, _ = step(key, state, final(tuned))
            return state, state.position

        return jax.lax.scan(draw, state, keys[WARMUP:])[1]

    keys = jax.random.split(jax.random.key(0), (CHAINS, WARMUP + DRAWS))
    run = jax.jit(jax.vmap(chain)).lower(keys).compile()
    began = perf_counter()
    draws = np.array(run(keys))
    return torch.from_numpy(draws), perf_counter() - began


def test_hmc_on_a_small_network(energy, record):
    """Pin it to one core: JAX has no setting for its number of threads."""
    model, x, y = energy
    target, found = LogPosterior(model, "regression", (x, y), NOISE), []
    for run in (theirs, ours):
        draws, seconds = run(model, x, y)
        f = target.posterior(draws).functional_samples(x[::4], n_samples=CHAINS * DRAWS)[..., 0]
        ess = arviz.ess(arviz.convert_to_dataset(f.view(CHAINS, DRAWS, -1).numpy()))["x"].values
        gradients = CHAINS * STEPS * (WARMUP + DRAWS)
        found.append((f, np.median(ess) / seconds, gradients / seconds, np.median(ess)))
    (f, *peer), (g, *own) = found
    for unit, ours_, theirs_ in zip(("ESS/s", "gradients/s", "ESS"), own, peer, strict=True):
        goal = 2 if unit == "ESS/s" else None
        options = {"unit": unit, "against": "BlackJAX", "ratio": ours_ / theirs_, "at_least": goal}
        record(f"HMC on an 8-50-1 network, {unit}", ours_, theirs_, **options)
    assert ((f.mean(0) - g.mean(0)).abs() / f.std(0)).median() < 0.3
    assert (g.std(0) / f.std(0)).median().item() == pytest.approx(1, abs=0.15)


def test_sample_then_optimise(record):
    """Checked against the exact GP on the same rows, which is the same posterior."""
    model, x, y, x_test = WORKLOADS["mlp"].build()
    x, y, began = x[:128], y[:128], perf_counter()
    la = pylla.Laplace(model, "classification", "all", "diag")
    la.fit((x, y))
    posterior = sample_then_optimise(la, (x, y), 8)
    record("sample-then-optimise, 8 draws of 199,210 weights, 128 rows", perf_counter() - began)
    exact = pylla.FunctionalLaplace(model, "classification", len(x))
    exact.fit((x, y))
    rows = torch.cat([x[:32], x_test[:32]])
    found, expected = (p.predictive_moments(rows)[1].diagonal(0, 1, 2) for p in (posterior, exact))
    assert (found / expected).mean().item() == pytest.approx(1, abs=0.2)
