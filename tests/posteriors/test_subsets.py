import oracle
import pytest
import torch
import torch.nn.functional as F
from problems import fitted, problem
from torch import nn
from zoo import CASES, Net, mlp

from pylla import Laplace, subnetwork

HEADS = {
    "plain": lambda m, x: m.head(m.body(x)),
    "scaled": lambda m, x: (5 * m.head(m.body(x)) + 2) * m.gain,
    "an unused layer after it": lambda m, x: (m.head(h := m.body(x)), m.spare(h))[0],
    "transposed": lambda m, x: (m.body(x) @ m.head.weight.T + m.head.bias) * m.scale,
    "in place": lambda m, x: m.head(m.body(x)[:, None]).mul_(2)[:, 0],
    "functional": lambda m, x: F.linear(m.body(x), m.head.weight, m.head.bias),
}


@pytest.mark.parametrize("forward", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("structure", ["full", "gp"])
def test_the_last_layer_is_found_by_running_the_model(forward, structure):
    torch.manual_seed(0)
    model = Net(
        forward, head=nn.Linear(5, 3), body=mlp(4, 5), spare=nn.Linear(5, 2), gain=(), scale=(1, 3)
    ).double()
    x, y = torch.randn(4, 4).double(), torch.randn(4, 3)
    la = fitted(model, "regression", x, y, structure, "last_layer", prior_mean=torch.zeros(18))
    found = la(x)[1]
    assert all(p.requires_grad for p in model.parameters())
    model.requires_grad_(False).head.requires_grad_()
    oracle.assert_close(found, oracle.marginals(oracle.lla_covariance(model, "regression", x, x)))


def test_every_head_is_in_the_last_layer():
    torch.manual_seed(0)
    head = nn.utils.parametrizations.weight_norm(nn.Linear(5, 1))
    model = Net(
        lambda m, x: torch.cat([m.a(h := m.body(x)), m.b(h)], 1),
        body=mlp(4, 5),
        a=head,
        b=mlp(5, 1),
    )
    la = fitted(model, "regression", torch.randn(4, 4), torch.randn(4, 2), "diag", "last_layer")
    assert la._linearizer.names == [
        name for name, _ in model.named_parameters() if name[:2] != "bo"
    ]


@pytest.mark.parametrize("name", ["mlp", "conv2d", "conv groups", "long tokens", "twice", "lstm"])
@pytest.mark.parametrize("structure", ["full", "diag", "gp"])
def test_a_subnetwork_by_indices(name, structure):
    model, x = CASES[name].build(4)
    J = oracle.jacobian(model, x)[1]
    indices = torch.randperm(J.shape[2])[:14]
    la = fitted(
        model,
        "regression",
        x[:3],
        torch.randn(3, 3),
        structure,
        "subnetwork",
        subnetwork_indices=indices,
    )
    rows, test = J[:3, :, indices].flatten(0, 1), J[3, :, indices]
    H = rows.T @ rows * (torch.eye(14) if structure == "diag" else 1)
    oracle.assert_close(la(x[3:])[1][0], test @ torch.linalg.solve(H + torch.eye(14), test.T))
    if structure != "gp":
        assert (la.sample(1)[0] != la.mean).nonzero()[:, 0].equal(indices.sort().values)


def test_choosing_a_subnetwork():
    model, x, y, x_test = problem("regression")
    assert subnetwork.by_name(model, ["0.bias", "2"]).tolist() == list(range(32, 67))
    weights = nn.utils.parameters_to_vector(model.parameters()).abs()
    assert set(subnetwork.by_magnitude(model, 5).tolist()) == set(weights.argsort()[-5:].tolist())
    least_curved = oracle.ggn(model, "regression", x).diagonal().argsort()[:5]
    assert subnetwork.by_variance(model, "regression", (x, y), 5).equal(least_curved.sort().values)
    by_name = fitted(model, "regression", x, y, "kron", "subnetwork", subnetwork_names=["2"])
    oracle.assert_close(
        by_name(x_test)[1], fitted(model, "regression", x, y, "kron", "last_layer")(x_test)[1]
    )


@pytest.mark.parametrize("indices", [[67], [-1], [2, 2], [0.5], []])
def test_bad_indices_are_refused(indices):
    with pytest.raises(ValueError, match="subnetwork_indices must"):
        Laplace(problem("regression")[0], "regression", "subnetwork", "full", torch.tensor(indices))
