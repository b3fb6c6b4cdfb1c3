"""Each sampler against closed forms, within its Monte Carlo error."""

from contextlib import nullcontext
from itertools import product
from math import log, pi, sqrt

import pytest
import torch
from torch.distributions import Independent, Normal, Uniform

import pylla
from pylla import samplers
from pylla.samplers import proposal
from pylla.samplers.mcmc import hamiltonian, metropolis

pytestmark = pytest.mark.filterwarnings("error::pylla.samplers.SamplingWarning")

F64 = torch.float64


def assert_mean(values, expected, bias=0.0):
    """Chains are independent, so the spread of their means [chains, draws, ...] is the error's."""
    means = values.double().mean(1).cpu()
    error = means.std(0) / sqrt(len(means))
    assert ((means.mean(0) - expected).abs() <= 4.5 * error + bias).all(), "biased"
    assert (error < 0.03 * (1 + torch.as_tensor(expected).abs())).all(), "too noisy to tell"


class Regression:
    """Bayesian linear regression, whose posterior is correlated and unevenly scaled."""

    def __init__(self, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        x, noise = torch.randn(2, 64, 3, generator=generator, dtype=F64)
        x = x @ torch.tensor([[0.3, 0.8, 0], [0, 0.6, 0.1], [0, 0, 0.2]], dtype=F64)
        self.x, self.y = x.to(device), (x.sum(1) + noise[:, 0]).to(device)
        self.precision = self.x.T @ self.x + 2 * torch.eye(3, device=device)
        self.covariance = self.precision.inverse()
        self.mean = self.covariance @ self.x.T @ self.y
        self.init = self.x.new_zeros(128, 3)

    def __call__(self, w, rows=slice(None)):
        misfit = self.y[rows] - w @ self.x[rows].T
        return -32 * misfit.square().mean(1) - w.square().sum(1)

    def check(self, draws, bias=0.0):
        white = (draws - self.mean) @ torch.linalg.cholesky(self.precision)
        assert_mean(white.square().sum(2), 3.0, 3 * bias)
        assert_mean(white, 0.0, bias)
        assert_mean(white[..., None] * white[..., None, :], torch.eye(3), bias)


def drifting(model):
    """An autoregressive proposal about the wrong point, which needs its Hastings term."""
    root, centre = 1.3 * torch.linalg.cholesky(model.covariance), model.mean + 0.1

    def propose(x, generator):
        noise = torch.randn(x.shape, generator=generator, dtype=F64, device=x.device)
        before = (x - centre) @ root.inverse().T
        after = 0.6 * before + 0.8 * noise
        return centre + after @ root.T, (after.square() - before.square()).sum(1) / 2

    return propose


CORRECTED = {
    "hmc": lambda m: samplers.hmc(m, m.init, 60, 100, num_steps=3, inverse_mass_matrix="dense"),
    "mala": lambda m: samplers.mala(m, m.init, 100, 300),
    "random_walk": lambda m: samplers.random_walk(m, m.init, 200, 300, thin=2),
    "hastings": lambda m: samplers.metropolis_hastings(m, m.init, drifting(m), 50, 200),
}
EXACT = CORRECTED | {
    "nuts": lambda m: samplers.nuts(m, m.init, 60, 80),
    "nuts-dense": lambda m: samplers.nuts(m, m.init, 60, 80, inverse_mass_matrix="dense"),
    "nuts-given": lambda m: samplers.nuts(m, m.init, 30, 80, inverse_mass_matrix=m.covariance),
}


@pytest.mark.parametrize("name", EXACT)
def test_linear_regression(name, device):
    model = Regression(device)
    model.check(EXACT[name](model).draws)


@pytest.mark.parametrize("name", CORRECTED)
def test_that_check_fails_without_the_metropolis_correction(name, monkeypatch):
    def accept_all(log_ratio, nonfinite, generator):
        return ~nonfinite, proposal.accept(log_ratio, nonfinite, generator)[1]

    model = Regression()
    result = CORRECTED[name](model)
    for module in (hamiltonian, metropolis):
        monkeypatch.setattr(module, "accept", accept_all)
    draws = result.extend(60).draws[:, -60:]
    with pytest.raises(AssertionError, match="biased"):
        model.check(draws)


def test_full_laplace_agrees_with_the_same_posterior():
    model, network = Regression(), torch.nn.Linear(3, 1, bias=False, dtype=F64)
    network.weight.data.copy_(model.mean)
    laplace = pylla.Laplace(network, "regression", "all", "full", prior_precision=2.0)
    laplace.fit((model.x, model.y[:, None]))
    torch.testing.assert_close(laplace.posterior_covariance, model.covariance)


@pytest.mark.parametrize(
    ("name", "step_size", "mass", "bias"),
    [
        ("sgld", 0.05, "dense", 0.04),
        ("psgld", 0.05, "dense", 0.04),
        ("sghmc", 0.1, "dense", 0.04),
        ("sghmc", 0.1, "diagonal", 0.04),
        ("sghmc", 0.03, None, 0.08),
    ],
)
def test_linear_regression_on_mini_batches(name, step_size, mass, bias, device):
    """The batches' noise is shared by the chains, so it shows as bias and not in their spread."""
    model, halves = Regression(device), [slice(0, 32), slice(32, 64)]
    mass = {"dense": model.covariance, "diagonal": model.covariance.diagonal()}.get(mass)
    init = model.mean.expand(384, 3)
    run = getattr(samplers, name)
    result = run(model, init, halves, 150, 300, step_size=step_size, inverse_mass_matrix=mass)
    model.check(result.draws, bias)


def test_sghmc_is_exact_on_a_gaussian_at_a_large_step_and_takes_a_temperature():
    result = samplers.sghmc(
        lambda x, _: -x.square().sum(1) / 2, torch.zeros(256, 2), [None], 20, 100,
        step_size=1.5, temperature=0.5,
    )  # fmt: skip
    assert_mean(result.draws.square(), 0.5)


@pytest.mark.parametrize("name", ["sgld", "psgld", "sghmc"])
@pytest.mark.parametrize("mass", [None, [1.0, 2.0], [[1.0, 0.5], [0.5, 2.0]]])
def test_a_prior_in_the_update_is_one_in_the_density(name, mass):
    def run(within, **options):
        return getattr(samplers, name)(
            lambda x, _: -((x - 1).square() + within * x.square()).sum(1) / 2,
            torch.full((3, 2), 2.0).double(), [None], 3, 3, step_size=0.05,
            inverse_mass_matrix=mass and torch.tensor(mass), **options,
        ).draws  # fmt: skip

    assert torch.allclose(run(0, prior_precision=3.0), run(3), atol=1e-12)


def test_psgld_evens_out_scales_and_then_holds_its_preconditioner():
    scales = torch.tensor([0.05, 1.0])
    result = samplers.psgld(
        lambda x, _: -(x / scales).square().sum(1) / 2, torch.zeros(256, 2), [None], 400, 1,
        step_size=0.004, decay=0.98,
    )  # fmt: skip
    squares = result.state.memory.median(0).values
    assert squares[0] > 300 * squares[1]
    assert torch.equal(result.extend(3).state.memory, result.state.memory)


def beta_binomial(x):
    """Beta(2 + 3, 1 + 7), and NaN outside (0, 1)."""
    return (4 * x.log() + 7 * (1 - x).log())[:, 0]


@pytest.mark.parametrize("name", ["nuts", "hmc", "mala", "random_walk"])
def test_proposals_outside_the_support_are_rejected_and_counted(name):
    options = {"num_steps": 3} if name == "hmc" else {}
    with pytest.warns(match="diverged") if name in ("nuts", "hmc") else nullcontext():
        result = getattr(samplers, name)(
            beta_binomial, torch.full((128, 1), 0.5), 50, 80, **options
        )
    assert result.nonfinite.sum() > 0
    assert_mean(result.draws, 5 / 13)
    assert_mean(result.draws.square(), 5 * 6 / (13 * 14))


def test_nuts_on_a_skewed_density_at_a_large_step():
    """The logarithm of Gamma(3), a Poisson rate's posterior. Uneven weights test the picks."""
    with pytest.warns(samplers.SamplingWarning, match="diverged"):
        result = samplers.nuts(
            lambda x: (3 * x - x.exp()).sum(1), torch.zeros(1000, 2), 20, 60,
            step_size=0.9, target_acceptance=None,
        )  # fmt: skip
    assert result.acceptance_rate.mean() < 0.8
    assert_mean(result.draws.exp(), 3.0)
    assert_mean(result.draws, torch.tensor(3.0).digamma())


def test_rejection_is_exact_and_accepts_the_ratio_of_the_areas():
    bound = 4 * log(4 / 11) + 7 * log(7 / 11) + log(2)
    result = samplers.rejection(beta_binomial, Uniform(-0.5, 1.5), bound, 200, num_chains=64)
    assert result.draws.shape == (64, 200, 1)
    assert_mean(result.draws, 5 / 13)
    rate = torch.tensor(1 / 3960 / torch.e**bound, dtype=F64)
    torch.testing.assert_close(result.acceptance_rate[0], rate, rtol=0.04, atol=0)
    assert_mean(result.statistics["nonfinite"], 0.5 / rate)


def test_rejection_on_linear_regression():
    model = Regression()
    spread = 1.1 * torch.linalg.eigvalsh(model.covariance)[-1].sqrt()
    bound = model(model.mean[None]).item() + 3 * log(sqrt(2 * pi) * spread)
    envelope = Independent(Normal(model.mean, spread), 1)
    model.check(samplers.rejection(model, envelope, bound, 100, num_chains=64).draws)


def test_rejection_within_gibbs_gives_each_chain_its_own_conditional():
    def joint(values):
        return -(values["x"] - values["centre"]).square() / 2

    within = samplers.Rejection(joint, Normal(0.0, 2.0), log(2 * sqrt(2 * pi)) + 1 / 6)
    init = {"x": torch.zeros(128), "centre": torch.tensor([-1.0, 1.0]).repeat(64)}
    offsets = samplers.gibbs({"x": within}, init, 0, 40).draws["x"] - init["centre"][:, None]
    assert_mean(offsets, 0.0)
    assert_mean(offsets.square(), 1.0)


def coordinate(model, i):
    def conditional(values, generator):
        w, row = values["w"], model.precision[i]
        noise = torch.randn(len(w), generator=generator, dtype=F64, device=w.device)
        w[:, i] += noise / row[i].sqrt() - (w - model.mean) @ row / row[i]
        return w

    return conditional


def test_gibbs_on_linear_regression(device):
    model = Regression(device)
    updates = [("w", coordinate(model, i)) for i in range(3)]
    model.check(samplers.gibbs(updates, {"w": model.init}, 20, 100).draws["w"])
    assert not model.init.any()


@pytest.mark.parametrize(
    "within",
    [
        lambda joint: samplers.NUTS(joint, max_depth=3),
        samplers.MALA,
        lambda joint: samplers.SGHMC(lambda v, _: joint(v), [None], step_size=0.15),
    ],
    ids=["nuts", "mala", "sghmc"],
)
def test_any_sampler_within_a_block(within):
    model = Regression()

    def weights(values):
        return torch.stack([values["a"], values["b"][:, 0, 0], values["c"]], 1)

    def joint(values):
        return model(weights(values))

    def last(values, generator):
        return coordinate(model, 2)({"w": weights(values)}, generator)[:, 2]

    a, b, c = model.mean.expand(512, 3).unbind(1)
    init = {"a": a, "b": b[:, None, None], "c": c}
    result = samplers.gibbs({("a", "b"): within(joint), "c": last}, init, 40, 50, keep=weights)
    model.check(result.draws, bias=0.02)


def test_discrete_states_on_an_ising_ring(device):
    def alignment(spins):
        return (spins * spins.roll(1, 1)).sum(1)

    def log_prob(spins):
        return 0.4 * alignment(spins) + 0.1 * spins.sum(1)

    def heat_bath(parity):
        def conditional(values, generator):
            s = values["s"]
            field = 0.4 * (s.roll(1, 1) + s.roll(-1, 1)) + 0.1
            s[:, parity::2] = (2 * (2 * field).sigmoid().bernoulli(generator=generator) - 1)[
                :, parity::2
            ]
            return s

        return conditional

    def flip(spins, generator):
        site = torch.randint(6, (len(spins), 1), generator=generator, device=device)
        return spins.scatter_(1, site, -spins.gather(1, site))

    states = torch.tensor(list(product([-1, 1], repeat=6)))
    expected = log_prob(states).softmax(0) @ alignment(states).float()
    init = {"s": torch.ones(128, 6, dtype=torch.int8, device=device)}
    mixed = samplers.MetropolisHastings(lambda values: log_prob(values["s"]), flip)
    for draws in (
        samplers.gibbs([("s", heat_bath(0)), ("s", heat_bath(1))], init, 20, 60).draws["s"],
        samplers.gibbs([("s", heat_bath(0)), ("s", mixed)], init, 60, 100).draws["s"],
        samplers.metropolis_hastings(log_prob, init["s"], flip, 60, 200).draws,
    ):
        assert draws.dtype == torch.int8
        assert_mean(alignment(draws.movedim(2, 1)), expected)
