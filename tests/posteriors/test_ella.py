import oracle
import pytest
import torch
import torch.nn.functional as F
from problems import LIKELIHOODS, digits, problem
from zoo import CASES

from pylla import ELLA, CategoricalLikelihood, Laplace
from pylla.curvature.tangent_kernel import nystrom
from pylla.data.batches import Data, join
from pylla.linearize import Linearizer


@pytest.mark.parametrize("name", ["mlp", "conv2d", "tied", "lstm"])
@pytest.mark.parametrize("budget", [500, 1 << 20], ids=["panels", "whole"])
def test_the_directions_are_the_gradients_leading_singular_vectors(name, budget):
    model, x = CASES[name].build(12)
    outputs, linearizer = torch.arange(12) % 3, Linearizer(model, budget)
    with linearizer.active():
        found = nystrom.directions(linearizer, [(x[:7], outputs[:7]), (x[7:], outputs[7:])], 4)
    expected = torch.linalg.svd(oracle.jacobian(model, x)[1][torch.arange(12), outputs])[2][:4]
    oracle.assert_close((found @ expected.T).abs(), torch.eye(4), 1e-8)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_it_is_laplace_within_its_directions(likelihood, device):
    model, x, y, x_test = problem(likelihood, 20, device=device)
    ella = ELLA(model, likelihood, 10, 5, prior_precision=0.7, temperature=2)
    ella.fit((x, y))
    V, (_, J) = ella.dual_directions, oracle.jacobian(model, x_test)
    precision = V.T @ oracle.ggn(model, likelihood, x) @ V / 2 + 0.7 * torch.eye(5).to(V)
    oracle.assert_close(
        ella.predictive_moments(x_test)[1], J @ V @ precision.inverse() @ (J @ V).mT
    )
    theta = torch.nn.utils.parameters_to_vector(model.parameters())
    evidence = oracle.log_likelihood(likelihood, model(x), y) / 2
    evidence = evidence - 0.5 * (0.7 * theta @ theta + (precision / 0.7).logdet())
    oracle.assert_close(ella.log_marginal_likelihood(), evidence)


def test_at_full_rank_it_is_full_laplace():
    model, x, y, x_test = problem("regression", 30, widths=(2, 2, 1))
    ella, full = ELLA(model, "regression", 30, 20), Laplace(model, "regression", "all", "full")
    ella.fit((x, y))
    full.fit((x, y))
    assert ella.dual_directions.shape == (9, 9)
    oracle.assert_close(ella(x_test)[1], full(x_test)[1], 1e-6)
    oracle.assert_close(ella.log_marginal_likelihood(), full.log_marginal_likelihood(), 1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_balanced_sampling(seed):
    y = torch.tensor([0] * 60 + [-100] * 10 + [1] * 2 + [2] * 28)
    batches = list(zip(torch.arange(100.0).split(7), y.split(7), strict=True))
    sample, total = Data(batches, "labels").sample(12, seed, CategoricalLikelihood())
    rows, labels = join(sample)
    assert (labels.bincount().tolist(), total, len(rows.unique())) == ([5, 2, 5], 100, 12)


def test_it_keeps_the_best_point_of_the_pass():
    model, training, (x, y), _ = digits()
    ella = ELLA(model, "classification", 100, 10, prior_precision=1e-3)
    ella.fit(training, val_loader=(x, y), val_steps=2, batch_size=25, balanced=True)
    rows, scores = ella.fit_history_["processed_examples"], ella.fit_history_["val_nll"]
    assert rows == list(range(50, 901, 50))
    assert F.nll_loss(ella(x).log(), y) == pytest.approx(min(scores), 1e-4)
    ella.prior_precision = 300.0  # so narrow that more data can only do harm
    ella.fit(training, val_loader=(x, y), val_steps=2, batch_size=25)
    scores = ella.fit_history_["val_nll"]
    assert ella.n_data == rows[scores.index(min(scores))] < 900


def test_bad_arguments_are_named():
    model, x, y, _ = problem("regression")
    with pytest.raises(ValueError, match="subsample_size"):
        ELLA(model, "regression", 3, 4)
    with pytest.raises(ValueError, match="the data has 12 rows"):
        ELLA(model, "regression", 13, 4).fit((x, y))
    with pytest.raises(ValueError, match="needs classes"):
        ELLA(model, "regression", 5, 4).fit((x, y), balanced=True)
