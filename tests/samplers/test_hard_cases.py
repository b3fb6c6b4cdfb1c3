"""Densities as people write them, which raise outside their domain or forget an axis."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributions import Exponential, Gamma, Normal

from pylla import samplers

pytestmark = pytest.mark.filterwarnings("ignore::pylla.samplers.SamplingWarning")


def walk(x, generator):
    return x + torch.randn(x.shape, generator=generator)


def walking(log_prob, init, *args):
    return samplers.metropolis_hastings(log_prob, init, walk, *args)


def in_a_block(log_prob, init, *args):
    return samplers.gibbs(
        {"x": samplers.MALA(lambda values: log_prob(values["x"]))},
        {"x": init},
        *args,
        keep=lambda values: values["x"],
    )


def test_a_scale_that_underflows_in_the_warm_up_does_not_end_the_run():
    y = 300 * torch.randn(50, generator=torch.Generator().manual_seed(0))
    result = samplers.nuts(
        lambda x: Normal(0, x.exp()).log_prob(y).sum(1), torch.zeros(4, 1), 60, 100
    )
    # The precision is Gamma(N / 2, Σ y² / 2).
    precision = (-2 * result.draws).exp().mean()
    assert precision.item() == pytest.approx(1 / y.square().mean().item(), rel=0.08)


@pytest.mark.parametrize("run", [samplers.random_walk, samplers.mala, walking, in_a_block])
def test_a_proposal_outside_the_support_is_rejected_in_its_own_chain(run):
    rates = torch.tensor([1.0, 2, 3, 4, 5])
    checked = run(lambda x: Gamma(2, rates).log_prob(x[:, 0]), torch.ones(5, 1), 20, 40)

    def with_nan(x):
        return Gamma(2, rates, validate_args=False).log_prob(x[:, 0])

    expected = run(with_nan, torch.ones(5, 1), 20, 40)
    assert checked.nonfinite.any()
    assert torch.equal(checked.nonfinite, expected.nonfinite)
    assert torch.equal(checked.draws, expected.draws)


def test_a_matrix_that_is_not_definite_is_rejected():
    def log_prob(x):
        return 2 * torch.linalg.cholesky(x[..., None])[:, 0, 0].log() - x[:, 0]

    result = samplers.random_walk(log_prob, torch.ones(8, 1), 30, 200)
    assert result.nonfinite.all()
    assert result.draws.mean().item() == pytest.approx(2, abs=0.25)


def test_other_faults_are_raised():
    def log_prob(x, batch):
        return Exponential(x[:, 0].exp()).log_prob(batch)

    with pytest.raises(ValueError, match="support"):
        samplers.sgld(log_prob, torch.zeros(2, 1), torch.tensor([1.0, 1, -1]), step_size=0.01)
    with pytest.raises(ValueError, match="support"):
        samplers.nuts(lambda x: Exponential(1).log_prob(x[:, 0]), -torch.ones(2, 1))

    def fussy(x):
        if (x > 2).any():
            raise ValueError("my own")
        return -x.square().sum(1) / 8

    with pytest.raises(ValueError, match="my own"):
        samplers.random_walk(fussy, torch.zeros(4, 1))


@pytest.mark.parametrize("run", [samplers.random_walk, walking])
def test_a_sum_over_chains_is_refused_without_gradients_too(run):
    with pytest.raises(ValueError, match="other chains"):
        run(lambda x: -x[:, 0].square() - x[:, 1].square().sum(), torch.zeros(4, 2))
    estimate = run(lambda x: torch.randn(4) - x.square().sum(1), torch.zeros(4, 2), 0, 5)
    assert estimate.draws.shape == (4, 5, 2)


@pytest.mark.parametrize("run", [samplers.mala, walking, in_a_block])
def test_a_density_too_large_for_its_dtype_is_refused(run):
    with pytest.raises(ValueError, match="float64"):
        run(lambda x: -x.square().sum(1) / 2 - 1e8, torch.zeros(64, 1), 5, 5)
    result = run(lambda x: -x.square().sum(1).double() / 2 - 1e8, torch.zeros(64, 1), 30, 30)
    assert result.draws.std().item() == pytest.approx(1, abs=0.15)


SCALES = torch.tensor([1e-3, 1e3])


def uneven(x):
    return -(x / SCALES).square().sum(1) / 2


BY_HAND = SimpleNamespace(value_and_grad=lambda x: (uneven(x), -x / SCALES**2))


@pytest.mark.parametrize("density", [uneven, BY_HAND], ids=["autograd", "by hand"])
@pytest.mark.parametrize("run", [samplers.mala, samplers.random_walk])
def test_an_entry_that_has_not_mixed_is_named(run, density):
    with pytest.warns(samplers.SamplingWarning, match="entry 1"):
        run(density, torch.zeros(8, 2), 100, 100)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("run", [samplers.mala, samplers.random_walk])
def test_a_long_warm_up_learns_scales_a_million_apart(run):
    draws = run(BY_HAND, torch.zeros(16, 2), 2000, 200).draws
    torch.testing.assert_close(draws.std((0, 1)), SCALES, rtol=0.1, atol=0)


@pytest.mark.parametrize("matrix", ["diagonal", "dense"])
@pytest.mark.parametrize(
    ("run", "options"), [(samplers.hmc, {"num_steps": 4}), (samplers.nuts, {})]
)
def test_a_high_target_is_met_on_a_narrow_density(run, options, matrix):
    narrow = SimpleNamespace(value_and_grad=lambda x: (-5e5 * x.square().sum(1), -1e6 * x))
    options = options | {"target_acceptance": 0.98, "inverse_mass_matrix": matrix}
    result = run(narrow, torch.zeros(16, 2), 150, 50, **options)
    assert result.sampler.step_size.min() > 0.1  # in standard deviations
    assert result.acceptance_rate.mean().item() == pytest.approx(0.98, abs=0.015)
    assert result.draws.std().item() == pytest.approx(1e-3, rel=0.1)
