import math

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pylla.likelihoods import (
    CategoricalLikelihood,
    GaussianLikelihood,
    get_likelihood,
    links,
    normal,
)


@given(
    classes=st.integers(2, 9), scale=st.sampled_from([0.1, 3, 30, 1000]), seed=st.integers(0, 99)
)
def test_softmax_hessian_root(classes, scale, seed):
    torch.manual_seed(seed)
    f = scale * torch.randn(4, classes, dtype=torch.float64)
    root = CategoricalLikelihood().hessian_root(f, f.argmax(1))
    assert root.shape == (4, classes - 1, classes)
    expected = oracle.output_hessian("classification", f)
    torch.testing.assert_close(root.mT @ root, expected, rtol=0, atol=1e-15)


@pytest.mark.parametrize("alpha", [0, 1e-6, 0.3, 1])
def test_gaussian_tilted_moment_matches_quadrature(alpha):
    mean, variance, y, noise = 0.4, 0.2, -0.3, 0.7
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    f = torch.tensor(mean + math.sqrt(variance) * nodes)
    log_p = -0.5 * ((y - f) / noise) ** 2 - math.log(noise * math.sqrt(2 * math.pi))
    weights = torch.tensor(weights / weights.sum())
    expected = (weights @ (alpha * log_p).exp()).log() / alpha if alpha else weights @ log_p
    arguments = torch.tensor([mean, variance, y, noise], dtype=torch.float64).view(4, 1, 1)
    found = GaussianLikelihood().log_tilted(*arguments, alpha)
    assert found.item() == pytest.approx(expected.item(), rel=1e-8)


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_sampled_tilted_moment(alpha):
    torch.manual_seed(0)
    draws, y = torch.randn(50, 3, 4, dtype=torch.float64), torch.tensor([0, 3, 1])
    p = draws.softmax(-1)[:, torch.arange(3), y]
    expected = (p**alpha).mean(0).log() / alpha if alpha else p.log().mean(0)
    oracle.assert_close(CategoricalLikelihood().log_tilted_sampled(draws, y, alpha), expected)


@pytest.mark.parametrize("rank", [3, 1])
def test_draws_have_their_covariance_even_if_it_is_singular(rank):
    generator = torch.Generator().manual_seed(0)
    root = torch.randn(3, rank, generator=generator, dtype=torch.float64)
    draws = normal.draw(torch.ones(3).double(), root @ root.T, 100_000, generator)
    oracle.assert_close(draws.T.cov(), root @ root.T, 0.02)
    oracle.assert_close(draws.mean(0), torch.ones(3), 0.03)
    assert torch.linalg.matrix_rank(draws - 1, rtol=1e-6) == rank


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y", "message"),
    [
        ("regression", 2, torch.zeros(3), "outputs' shape"),
        ("regression", 1, torch.zeros(3, 2), "outputs' shape"),
        ("regression", 1, torch.full((3,), torch.nan), "NaN"),
        ("classification", 1, torch.zeros(3).long(), "two logits"),
        ("classification", 2, torch.tensor([0, 1, 2]), "label 2"),
        ("classification", 2, torch.tensor([0, -1, 1]), "label -1"),
        ("classification", 2, torch.zeros(3), "class indices"),
        ("classification", 2, torch.zeros(3, 1).long(), "class indices"),
        ("classification", 2, torch.full((3, 2), 2.0), r"in \[0, 1\]"),
        (nn.CrossEntropyLoss(torch.ones(3)), 2, torch.zeros(3).long(), "weight has 3"),
        ("bernoulli", 1, torch.tensor([0, 1, 2]), r"in \[0, 1\]"),
        ("bernoulli", 2, torch.zeros(3), "logits' shape"),
        ("reward_modeling", 3, torch.zeros(3).long(), "two rewards"),
        ("heteroscedastic_gaussian", 2, torch.zeros(3, 2), "outputs' shape"),
        ("poisson", 2, None, "one of"),
    ],
)
def test_bad_targets_are_named(likelihood, outputs, y, message):
    with pytest.raises(ValueError, match=message):
        get_likelihood(likelihood).targets(torch.zeros(3, outputs), y)


WEIGHTS = torch.tensor([0.5, 2.0, 0.0], dtype=torch.float64)
SOFT = torch.tensor([[0.2, 0.3, 0.5], [1.0, 0.0, 0.0]], dtype=torch.float64)
CRITERIA = {
    "labels": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), torch.tensor([2, 1])),
    "soft targets": (nn.CrossEntropyLoss(WEIGHTS), SOFT),
    "bernoulli": (nn.BCEWithLogitsLoss(WEIGHTS + 1, pos_weight=WEIGHTS), SOFT),
    "heteroscedastic": (nn.GaussianNLLLoss(), SOFT),
}


@pytest.mark.parametrize(("criterion", "y"), CRITERIA.values(), ids=CRITERIA)
def test_loss_and_curvatures_are_those_of_the_torch_criterion(criterion, y):
    torch.manual_seed(0)
    likelihood, criterion.reduction = get_likelihood(criterion), "sum"
    mean, variance = torch.randn(2, 3).double(), [torch.rand(2, 3).double()] * likelihood.paired
    f = torch.cat([mean, *variance], 1)

    def loss(mean):
        return criterion(mean, y, *variance)

    oracle.assert_close(likelihood.loss(f, likelihood.targets(f, y)).sum(), loss(mean))
    oracle.assert_close(likelihood.gradient(f, y)[:, 0], torch.func.grad(loss)(mean))
    hessian = oracle.marginals(torch.autograd.functional.hessian(loss, mean))
    root = likelihood.hessian_root(f, y)
    oracle.assert_close(root.mT @ root, hessian)
    root = likelihood.sampled_root(f, y, 100_000, torch.Generator().manual_seed(0))
    oracle.assert_close(root.mT @ root, hessian, 0.02)


@given(classes=st.integers(2, 6), seed=st.integers(0, 99))
def test_the_bridge_inverts_the_laplace_approximation_of_a_dirichlet(classes, seed):
    torch.manual_seed(seed)
    alpha = 0.5 + 5 * torch.rand(classes).double()
    centre = torch.eye(classes).double() - 1 / classes
    mean, covariance = centre @ alpha.log(), centre @ alpha.reciprocal().diag() @ centre
    # With noise along the softmax's flat direction, or without.
    for shift in (0.0, 1.0):
        found = links.bridge((mean + 3 * shift)[None], (covariance + shift)[None], False)
        oracle.assert_close(found[0], alpha / alpha.sum())


def test_the_bridge_takes_huge_and_certain_logits():
    mean = torch.tensor([[2000.0, 0, -2000], [1, 2, 3]]).double()
    found = links.bridge(mean, torch.stack([torch.eye(3), torch.zeros(3, 3)]).double(), True)
    oracle.assert_close(found, mean.softmax(1))


def test_a_likelihood_equals_its_name_and_its_like():
    weighted = get_likelihood(nn.CrossEntropyLoss(WEIGHTS))
    assert weighted == "classification" == str(weighted)
    assert weighted == CategoricalLikelihood(WEIGHTS) != get_likelihood("classification")
    assert get_likelihood("reward_modeling") != CategoricalLikelihood()
