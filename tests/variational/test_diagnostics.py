"""Fits that end far from a good posterior say so, and good ones are silent."""

import oracle
import pytest
import torch
from problems import LIKELIHOODS, problem, sine
from torch import nn
from zoo import mlp

from pylla.data.batches import Data
from pylla.likelihoods import get_likelihood
from pylla.linearize import Linearizer
from pylla.variational import GaussianDropout, MeanField
from pylla.variational.problem import Problem

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def linear(correlation):
    torch.manual_seed(0)
    x = torch.randn(100, 5) + correlation * torch.randn(100, 1)
    y = 3 * x @ torch.randn(5, 1) + 0.1 * torch.randn(100, 1)
    return MeanField(nn.Linear(5, 1), "regression", 0.1, 0.01), (x, y)


def test_a_fit_that_is_still_falling_says_so_and_is_kept():
    posterior, data = linear(10)
    with pytest.warns(UserWarning, match="raise iterations") as caught:
        posterior.fit(data, iterations=300)
    assert caught[0].filename == __file__
    assert len(posterior.fit_history_["objective"]) == 300


def test_a_fit_that_has_come_far_and_settled_is_silent():
    posterior, (x, y) = linear(0)
    posterior.fit((x, y), iterations=600)
    assert (posterior(x)[0] - y).std() < 0.12


@pytest.mark.parametrize("kind", [MeanField, GaussianDropout])
def test_defaults_that_need_trained_weights_notice_others(kind):
    trained, x, y, _ = sine()
    kind(trained, "regression").fit((x, y), iterations=100)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="seem untrained"):
        kind(mlp(1, 20, 1), "regression").fit((x, y))


def test_a_half_trained_model_is_not_called_untrained():
    model, x, y, _ = sine()
    posterior = MeanField(model, "regression")
    posterior.fit((x, y + 0.2))
    objective = torch.tensor(posterior.fit_history_["objective"])
    assert objective[:10].mean() > objective[-10:].mean() + 0.05


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_what_a_model_knows_is_its_gain_over_a_constant(likelihood):
    model, x, y, _ = problem(likelihood)
    linearizer, one = Linearizer(model), torch.ones((), dtype=torch.float64)
    with linearizer.active():
        data = Data((x, y), "labels")
        found = Problem(linearizer, get_likelihood(likelihood), data, None, one, 2, 0).knowledge()
    f = model(x)
    own, constant = (oracle.log_likelihood(likelihood, g, y) for g in (f, 0 * f + f.mean(0)))
    assert found == pytest.approx((own - constant).item() / (2 * len(y)))
