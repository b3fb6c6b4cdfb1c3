"""NUTS with many chains beside NumPyro, both compiled, in least effective samples a second."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import samplers
from . import eight_schools, measure, oracle
from .eight_schools import EFFECTS, STANDARD_ERRORS
from .measure import Settings, import_optional
from .results import Entry, job

_CHAIN_COUNT, _WARMUP_COUNT, _DRAW_COUNT = 1024, 250, 250
# In posterior standard deviations: the bias from divergent trajectories, and the Monte Carlo
# error of one effective sample.
_BIAS_TOLERANCE, _NOISE_TOLERANCE = 0.02, 5


def check_draws(sampler_name: str, draws: Tensor, effective_count: float) -> None:
    """Compare the means and standard deviations of `draws` [chains, draws, 10] with the exact."""
    mean, deviation = eight_schools.compute_exact_moments()
    errors = torch.stack([draws.mean((0, 1)) - mean, draws.std((0, 1)) - deviation]) / deviation
    tolerance = _BIAS_TOLERANCE + _NOISE_TOLERANCE / effective_count**0.5
    oracle.check(f"a moment of {sampler_name}'s draws", errors.abs().max(), tolerance)


def _build_pylla_run(init: Tensor) -> Callable[[], Tensor]:
    y, sigma = init.new_tensor([EFFECTS, STANDARD_ERRORS])
    log_prob = eight_schools.build_log_prob(torch, y, sigma)

    def run() -> Tensor:
        with warnings.catch_warnings(action="ignore", category=samplers.SamplingWarning):
            result = samplers.nuts(log_prob, init, _WARMUP_COUNT, _DRAW_COUNT, progress_bar=False)
        return result.draws

    return run


def _build_numpyro_run(init: Tensor) -> Callable[[], Any]:
    """The whole run is under `jax.jit`, so a second call neither traces nor compiles."""
    jax, infer = import_optional("jax"), import_optional("numpyro.infer")
    y, sigma = np.array([EFFECTS, STANDARD_ERRORS], np.float32)
    log_prob = eight_schools.build_log_prob(jax.numpy, y, sigma)

    @jax.jit
    def sample(positions: Any) -> Any:
        mcmc = infer.MCMC(
            infer.NUTS(potential_fn=lambda x: -log_prob(x)),
            num_warmup=_WARMUP_COUNT,
            num_samples=_DRAW_COUNT,
            num_chains=len(init),
            chain_method="vectorized",
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), init_params=positions)
        return mcmc.get_samples(group_by_chain=True)

    # `jax.devices` raises if JAX has no backend for the device, instead of selecting the CPU.
    positions = jax.device_put(init.numpy(force=True), jax.devices(init.device.type)[0])
    return lambda: sample(positions).block_until_ready()


def _measure_rate(sampler_name: str, run: Callable[[], Any], settings: Settings) -> float:
    """Check a first run, which also compiles, then time runs with the same seed."""
    draws = run()
    draws = draws.cpu() if isinstance(draws, Tensor) else torch.from_numpy(np.array(draws))
    draws = eight_schools.constrain_draws(draws.double())
    diagnostics = import_optional("numpyro.diagnostics")
    effective_count = float(diagnostics.effective_sample_size(draws.numpy()).min())
    check_draws(sampler_name, draws, effective_count)
    return effective_count / measure.median(run, settings=settings)[0]


def time_nuts(settings: Settings) -> Iterator[Entry]:
    """Both samplers start from the same positions, in float32, and their warm-up is timed."""
    chain_count = min(_CHAIN_COUNT, max(4, settings.rows(_CHAIN_COUNT)))
    torch.manual_seed(0)
    init = 4 * torch.rand(chain_count, eight_schools.DIMENSION, device=settings.device) - 2
    if settings.is_warm_up:
        _build_pylla_run(init)()
        return
    # By default JAX allocates 75% of the GPU's memory when its backend starts.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    peer_name = f"NumPyro {import_optional('numpyro').__version__}"
    rate = _measure_rate("pylla", _build_pylla_run(init), settings)
    peer_rate = _measure_rate(peer_name, _build_numpyro_run(init), settings)
    lengths = f"{_WARMUP_COUNT} warm-up steps and {_DRAW_COUNT} draws"
    yield job(
        rate, peer_rate, unit="ESS/s", against=peer_name, ratio=rate / peer_rate, at_least=2
    ) | {"title": f"NUTS on eight schools, {chain_count:,} chains of {lengths}"}
