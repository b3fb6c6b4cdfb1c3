"""Last layers: what follows them, and the closed forms for those that give the outputs."""

import exact
import oracle
import pytest
import torch
from torch import nn
from zoo import Conv1D, Net, mlp

from pylla import CategoricalLikelihood, Laplace
from pylla.linearize import trace_profile

AFTER = {
    "nothing": lambda f: f,
    "affine": lambda f: 5 * f + 2,
    "temperature": lambda f: f / 0.07,
    "softplus": lambda f: nn.functional.softplus(f) - 1,
    "log softmax": lambda f: f.log_softmax(1),
    "reversed": lambda f: f.flip(1),
}


def problem(after, head=nn.Linear):
    torch.manual_seed(0)
    model = Net(lambda m, x: after(m.head(m.body(x).tanh())), body=mlp(3, 4), head=head(4, 5))
    return model.double(), torch.randn(9, 3).double(), torch.randn(4, 3).double()


def targets(likelihood):
    return torch.randn(9, 5) if likelihood == "regression" else torch.arange(9) % 5


@pytest.mark.parametrize("likelihood", ["regression", "classification"])
@pytest.mark.parametrize("structure", exact.STRUCTURES[:6])
@pytest.mark.parametrize("after", AFTER)
def test_what_follows_the_head_counts(after, structure, likelihood):
    model, x, x_test = problem(AFTER[after])
    posterior = exact.fit(structure, model, likelihood, (x, targets(likelihood)), "last_layer")
    H = exact.ggn(likelihood, *exact.rows(model, x, 5, slice(16, None)))
    covariance = exact.covariance_of_weights(structure, posterior, H, model)
    exact.assert_predicts(
        posterior, x_test, exact.rows(model, x_test, 5, slice(16, None))[1], covariance
    )
    closed = posterior._linearizer.footprint(x).head
    assert closed == (after not in ("log softmax", "reversed"))


@pytest.mark.parametrize(("after", "factor"), [("affine", 25), ("temperature", 0.07**-2)])
def test_a_scale_after_the_head_scales_its_variance(after, factor):
    variances = []
    for name, noise in (("nothing", 1.0), (after, factor**0.5)):
        model, x, x_test = problem(AFTER[name])
        data = x, targets("regression")
        variances.append(
            exact.fit("kron", model, "regression", data, "last_layer", sigma_noise=noise)(x_test)[1]
        )
    oracle.assert_close(variances[1], factor * variances[0])


@pytest.mark.parametrize("structure", ["diag", "kron", "ekfac"])
@pytest.mark.parametrize(
    "likelihood", ["bernoulli", CategoricalLikelihood(torch.arange(5.0), label_smoothing=0.1)]
)
def test_closed_forms_equal_back_propagation(structure, likelihood, monkeypatch):
    model, x, x_test = problem(AFTER["softplus"])
    y = torch.rand(9, 5) if likelihood == "bernoulli" else targets(likelihood)
    found = []
    for _ in range(2):
        la = exact.fit(structure, model, likelihood, (x, y), "last_layer", enable_backprop=True)
        scores = la.optimize_hyperparameters((x, y), [0.1, 3.0])
        (slope,) = torch.autograd.grad(la(x_test.requires_grad_())[:, 0].sum(), x_test)
        found.append((la(x_test), la.log_marginal_likelihood(), torch.tensor(scores), slope))
        monkeypatch.setattr(trace_profile, "find_head", lambda *_: None)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("structure", ["diag", "kron", "ekfac"])
@pytest.mark.parametrize("damping", [False, True])
def test_a_transposed_weight_has_the_same_posterior(structure, damping):
    (one, x, x_test), (other, _, _) = problem(AFTER["nothing"]), problem(AFTER["nothing"], Conv1D)
    other.head.weight.data, other.head.bias.data = (
        one.head.weight.data.T.contiguous(),
        one.head.bias.data,
    )
    options = {"damping": damping} if structure == "kron" else {}
    y = targets("regression")
    found = [exact.fit(structure, m, "regression", (x, y), **options)(x_test) for m in (one, other)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
def test_a_convolutional_head_with_pooling(structure):
    torch.manual_seed(0)
    layers = (
        nn.Conv1d(2, 3, 2),
        nn.Tanh(),
        nn.Conv1d(3, 4, 2),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
    )
    model, x = nn.Sequential(*layers).double(), torch.randn(7, 2, 6).double()
    posterior = exact.fit(
        structure, model, "classification", (x, torch.arange(7) % 4), "last_layer"
    )
    f, J = exact.rows(model, x, 4, slice(15, None))
    H = exact.ggn("classification", f, J)
    exact.assert_predicts(
        posterior, x, J, exact.covariance_of_weights(structure, posterior, H, model)
    )


def test_a_posterior_says_which_route_each_parameter_took():
    model = Net(
        lambda m, x: m.head(m.slope(m.embed(x)).mean(1)),
        **{
            "embed": nn.Embedding(9, 2),
            "slope": nn.PReLU(),
            "head": nn.Linear(2, 2),
            "spare": (1,),
        },
    )
    posterior, x = Laplace(model, "classification", "all"), torch.randint(9, (5, 3))
    with pytest.raises(RuntimeError, match="pass some inputs"):
        posterior.routes()
    expected = {"embed.weight": "indexed", "slope.weight": "dense", "spare": "unused"}
    expected |= {"head.weight": "factored", "head.bias": "summed"}
    assert posterior.routes(x) == expected
    posterior.fit((x, torch.arange(5) % 2))
    assert posterior.routes() == expected
