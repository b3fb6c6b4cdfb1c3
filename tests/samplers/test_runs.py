"""Adaptation, results, and what is refused."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal

from pylla import samplers
from pylla.samplers import SamplingWarning
from pylla.samplers.adaptation.window import Moments, windows
from pylla.samplers.mcmc.integrator import energy, leapfrog
from pylla.samplers.metric import Explicit, Identity

F64 = torch.float64
ZEROS = torch.zeros(4, 2)
COVARIANCE = torch.tensor([[1e-2, 0.08], [0.08, 1.0]], dtype=F64)


def standard(x, batch=None):
    return -x.square().sum(1) / 2


class Gaussian:
    """It cannot be called, so only its own gradient can be used. It reuses its buffer."""

    def __init__(self, covariance):
        self.precision, self.calls, self.buffer = covariance.inverse(), 0, torch.empty(0, dtype=F64)

    def value_and_grad(self, x, batch=None):
        self.calls += 1
        gradient = torch.mm(-x, self.precision, out=self.buffer)
        return (gradient * x).sum(1) / 2, gradient


def shift(x, generator):
    return x + torch.randn(x.shape, generator=generator, dtype=x.dtype)


SAMPLERS = {
    "nuts": lambda f: samplers.NUTS(f, step_size=0.5),
    "hmc": lambda f: samplers.HMC(f, num_steps=2),
    "mala": samplers.MALA,
    "random_walk": samplers.RandomWalk,
    "hastings": lambda f: samplers.MetropolisHastings(f, shift),
    "sgld": lambda f: samplers.SGLD(f, [0, 1], step_size=lambda step: 0.1 / (1 + step)),
    "psgld": lambda f: samplers.PreconditionedSGLD(f, [0, 1], step_size=0.1),
    "sghmc": lambda f: samplers.SGHMC(f, [0, 1], step_size=0.1),
}
every_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)


@every_sampler
def test_the_seed_alone_decides_a_run_in_any_grad_mode(make):
    def run(seed):
        return samplers.sample(make(standard), ZEROS, 3, 4, seed).draws

    before, first = torch.get_rng_state(), run(1)
    with torch.no_grad():
        assert torch.equal(first, run(torch.Generator().manual_seed(1)))
    with torch.inference_mode():
        assert torch.equal(first, run(1))
    assert not torch.equal(first, run(2))
    assert torch.equal(before, torch.get_rng_state())
    assert (first.shape, first.dtype, first.requires_grad) == ((4, 4, 2), torch.float32, False)


@every_sampler
def test_a_supplied_gradient_gives_the_run_of_autograd(make):
    found, expected = (
        samplers.sample(make(f), ZEROS.double(), 2, 5)
        for f in (Gaussian(torch.eye(2, dtype=F64)), standard)
    )
    torch.testing.assert_close(found.draws, expected.draws)
    values = standard(found.draws.flatten(0, 1)).view(4, 5)
    torch.testing.assert_close(found.statistics["log_prob"], values)


@every_sampler
def test_thinning_and_extending_follow_the_same_chains(make):
    sampler = make(standard)
    whole, thinned = (
        samplers.sample(sampler, ZEROS, 2, 6),
        samplers.sample(sampler, ZEROS, 2, 2, thin=3),
    )
    assert torch.equal(thinned.draws, whole.draws[:, 2::3])
    torch.testing.assert_close(thinned.acceptance_rate, whole.acceptance_rate)
    half = samplers.sample(sampler, ZEROS, 2, 3)
    extended = half.extend(3)
    assert torch.equal(extended.draws, half.extend(3).draws)
    if isinstance(sampler, samplers.NUTS):
        # Each call draws a key of its own, so this is another, equally valid, continuation.
        torch.testing.assert_close(half.state.position, half.draws[:, -1])
        assert torch.equal(extended.draws[:, :3], whole.draws[:, :3])
        assert torch.equal(
            thinned.statistics["num_steps"].sum(1), whole.statistics["num_steps"].sum(1)
        )
    else:
        assert torch.equal(extended.draws, whole.draws)


@every_sampler
def test_a_non_finite_start_is_an_error(make):
    init = torch.tensor([[1.0], [-1.0], [2.0]])
    with pytest.raises(ValueError, match=r"log_prob is not finite .* 1 of 3 chains, such as \[1\]"):
        make(lambda x, batch=None: x.log()[:, 0]).init(init)
    with pytest.raises(ValueError, match="init is not finite"):
        make(standard).init(init.log())


@every_sampler
@pytest.mark.filterwarnings("ignore::pylla.samplers.SamplingWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_density_stops_only_its_own_chain(make, bad):
    def log_prob(x, batch=None):
        assert x.isfinite().all()
        return (
            standard(x)
            + torch.where((x[:, 0] != 0) & (torch.arange(4) == 1), bad, 0) * x[:, 0].abs()
        )

    result, clean = (samplers.sample(make(f), ZEROS, 0, 5) for f in (log_prob, standard))
    assert result.nonfinite.tolist() == [0, 5, 0, 0]
    assert result.acceptance_rate[1] == 0
    assert not result.draws[1].any()
    assert torch.equal(result.draws[[0, 2, 3]], clean.draws[[0, 2, 3]])


def test_a_non_finite_conditional_is_rejected_and_counted():
    def conditional(values, generator):
        return values["x"] + torch.tensor([1, torch.nan])

    result = samplers.gibbs({"x": conditional}, {"x": torch.zeros(2)}, 0, 3)
    assert result.draws["x"].tolist() == [[1, 2, 3], [0, 0, 0]]
    assert result.nonfinite.tolist() == [0, 3]


def test_no_chain_waits_for_another_tree():
    density = Gaussian(COVARIANCE)
    result = samplers.nuts(density, torch.zeros(32, 2, dtype=F64), 0, 40, step_size=0.08)
    steps = result.statistics["num_steps"]
    # One more for the start, and one for the last state.
    assert density.calls == steps.sum(1).max() + 2
    assert density.calls < 0.6 * steps.amax(0).sum()


@pytest.mark.parametrize(("name", "options"), [("nuts", {}), ("hmc", {"num_steps": 3})])
@pytest.mark.parametrize("structure", ["diagonal", "dense"])
def test_the_warm_up_learns_the_covariance_and_meets_its_target(name, options, structure):
    init, run = torch.ones(64, 2, dtype=F64), partial(getattr(samplers, name), **options)
    result = run(
        Gaussian(COVARIANCE), init, 200, 30, inverse_mass_matrix=structure, target_acceptance=0.75
    )
    expected = COVARIANCE if structure == "dense" else COVARIANCE.diagonal()
    torch.testing.assert_close(result.sampler.metric.matrix, expected, rtol=0.2, atol=0)
    assert 0.72 < result.acceptance_rate.mean() < 0.85


def test_a_chain_at_another_scale_keeps_its_own_step_size():
    scales = torch.tensor([[1.0], [1.0], [1.0], [0.01]])
    result = samplers.mala(lambda x: standard(x / scales), ZEROS, 100, 1, inverse_mass_matrix=None)
    assert 50 < result.sampler.step_size[0] / result.sampler.step_size[3] < 200


@given(st.integers(1, 5000), st.integers(1, 200), st.booleans())
def test_the_windows_fill_the_warm_up(num_warmup, chains, learns):
    found = windows(num_warmup, chains, learns)
    assert sum(window.length for window in found) == num_warmup
    assert all(window.length > window.learns for window in found)
    assert not found[-1].learns


@given(st.lists(st.integers(2, 9), min_size=1, max_size=4))
def test_moments_pool_the_variance_within_chains(counts):
    draws = torch.randn(len(counts), 7, 3, generator=torch.Generator().manual_seed(0), dtype=F64)
    draws += 100 * torch.arange(len(counts))[:, None, None]
    moments = Moments(draws[:, 0], dense=False)
    moments.add(draws, torch.tensor(counts))
    kept = [x[:count] for x, count in zip(draws, counts, strict=True)]
    expected = sum(x.var(0) * (len(x) - 1) for x in kept) / sum(len(x) - 1 for x in kept)
    torch.testing.assert_close(moments.metric(Identity()).matrix, expected)


def test_leapfrog_is_reversible_and_of_second_order():
    def log_prob(x):
        return -x.cosh().sum(1)

    state = samplers.HMC(log_prob).init(torch.tensor([[0.3, -1.0]], dtype=F64))
    metric, momentum, errors = Explicit(COVARIANCE), torch.tensor([[1.0, 0.5]], dtype=F64), []
    for steps in (10, 20):
        size = torch.tensor([[1 / steps]], dtype=F64)
        end, final = leapfrog(log_prob, metric, state, momentum, size, steps)
        errors.append(energy(end, final) - energy(state, momentum))
    assert 3.9 < errors[0] / errors[1] < 4.1
    back, _ = leapfrog(log_prob, metric, end, -final, size, steps)
    torch.testing.assert_close(back.position, state.position)


def test_a_metric_need_not_be_a_matrix():
    class Doubling:
        velocity = force = staticmethod(lambda x: 2 * x)

    for run in (samplers.nuts, lambda f, x, *a, **k: samplers.sghmc(f, x, [0], *a, **k)):
        found, expected = (
            run(standard, ZEROS, 0, 5, step_size=0.2, inverse_mass_matrix=mass).draws
            for mass in (Doubling(), torch.full((2,), 4.0))
        )
        torch.testing.assert_close(found, expected)


def test_results_convert_to_arviz():
    arviz = pytest.importorskip("arviz")
    result = samplers.nuts(standard, ZEROS, 30, 100)
    data = result.to_arviz(["a", "b"])
    assert (data.posterior["b"].values == result.draws[..., 1].numpy()).all()
    assert data.sample_stats["diverging"].dtype == bool
    assert (arviz.rhat(data)["a"] < 1.05) & (arviz.ess(data)["a"] > 150)
    assert (arviz.bfmi(data) > 0.5).all()
    assert result.to_arviz().posterior["x"].shape == (4, 100, 2)
    assert list(result.to_arviz({"scale": result.draws.exp()}).posterior) == ["scale"]
    with pytest.raises(ValueError, match="name each entry"):
        result.to_arviz(["a"])


@pytest.mark.parametrize("name", ["nuts", "mala"])
def test_only_long_runs_show_progress(name, capsys, monkeypatch):
    monkeypatch.setattr("pylla.samplers.result._DELAY", 1e6)
    getattr(samplers, name)(standard, ZEROS, 25, 3, thin=2)
    monkeypatch.setattr("pylla.samplers.result._DELAY", 0)
    getattr(samplers, name)(standard, ZEROS, 0, 1, progress_bar=False)
    assert not capsys.readouterr().err
    getattr(samplers, name)(standard, ZEROS, 25, 3, thin=2)
    assert "31/31" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (
            lambda: samplers.hmc(standard, ZEROS, 0, 2, step_size=3.0),
            "8 of 8 trajectories diverged",
        ),
        (lambda: samplers.random_walk(standard, ZEROS, 0, 20, step_size=1e4), "hardly moved"),
        (lambda: samplers.random_walk(standard, ZEROS + 300, 0, 100), "disagree on log_prob"),
        (lambda: samplers.nuts(standard, ZEROS, 0, 2, step_size=1e-3, max_depth=2), "max_depth=2"),
        (lambda: samplers.sgld(standard, ZEROS, [0], 0, 9, step_size=1e6), "lower step_size"),
        (lambda: samplers.sgld(standard, ZEROS + 300, [0], 0, 100, step_size=1e-3), "disagree"),
    ],
)
def test_doubtful_runs_warn_at_the_callers_line(run, message):
    with pytest.warns(SamplingWarning, match=message) as caught:
        run()
    assert caught[0].filename == __file__


def hmc(log_prob=standard, init=ZEROS, **options):
    return lambda: samplers.hmc(log_prob, init, **{"num_warmup": 0, "num_draws": 1} | options)


def gibbs(update, **init):
    return lambda: samplers.gibbs({"x": update}, init, 0, 1)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (hmc(init=ZEROS[0]), r"pass init\[None\]"),
        (hmc(init=ZEROS.long()), "metropolis_hastings or gibbs"),
        (hmc(init=ZEROS.numpy()), "must be a tensor"),
        (hmc(lambda x: x.sum()), "one value for each chain"),
        (hmc(lambda x: standard(x).half()), "float32 or float64"),
        (hmc(lambda x: standard(x) - x.square().sum()), "depends on the other chains"),
        (hmc(lambda x: standard(x.detach())), "no path"),
        (hmc(lambda x: x.abs().sqrt().sum(1)), "gradient of log_prob is not finite"),
        (hmc(num_draws=0), "num_draws must be"),
        (hmc(num_warmup=-1), "num_warmup must be"),
        (hmc(seed=None), "seed must be"),
        (hmc(step_size=0), "step_size must be positive"),
        (hmc(step_size=torch.ones(3)), "3 entries for 4 chains"),
        (hmc(target_acceptance=1), "between 0 and 1"),
        (hmc(inverse_mass_matrix="full"), "'diagonal' or 'dense'"),
        (hmc(inverse_mass_matrix=torch.ones(3)), "the position has 2"),
        (hmc(inverse_mass_matrix=torch.tensor([1.0, 0])), "positive diagonal"),
        (hmc(inverse_mass_matrix=torch.tensor([[1.0, 2], [2, 1]])), "not positive definite"),
        (hmc(inverse_mass_matrix=torch.tensor([[1.0, 0], [0.5, 1]])), "not symmetric"),
        (lambda: samplers.NUTS(standard, max_depth=31), "at most 30"),
        (lambda: samplers.sgld(standard, ZEROS, iter([0, 1]), step_size=0.1), "ran out after 2"),
        (lambda: samplers.sgld(standard, ZEROS, [0], step_size=lambda t: 0), r"step_size\(0\)"),
        (lambda: samplers.sghmc(standard, ZEROS, [0], step_size=1, friction=0), "friction"),
        (lambda: samplers.metropolis_hastings(standard, ZEROS, lambda x, _: x[0]), r"\[4, 2\]"),
        (lambda: samplers.rejection(standard, Normal(0, 0.5), 1.0), "Raise it"),
        (lambda: samplers.rejection(standard, Normal(0, 1), 99, patience=1000), "in a row"),
        (gibbs(lambda v, _: v["x"].double(), x=ZEROS), "float32, like its start"),
        (gibbs(lambda v, _: v["x"], y=ZEROS), r"lacks \['x'\]"),
        (gibbs(lambda v, _: v["x"], x=ZEROS, y=ZEROS[:2]), "same number of chains"),
        (gibbs(samplers.NUTS, x=ZEROS), "not its class"),
    ],
)
def test_bad_input_names_its_cause(run, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        run()
