"""The routes that read no values: a last layer found from the graph, and gathered embeddings."""

import oracle
import pytest
import torch
from synchronization import record_synchronizations
from torch import nn
from zoo import Net

import pylla
from pylla._utils import transfer
from pylla.linearize.factors import indexed
from pylla.linearize.tracing.entrywise import find_output_indices

# What follows a layer whose result is [N, 3, 3]; whether the graph proves that each output depends
# on one entry; and whether that is the entry of the same index.
TAILS = {
    "identity": (lambda h: h, True, True),
    "softcap": (lambda h: 3 * (h / 3).tanh(), True, True),
    "two_paths": (lambda h: h * h.sigmoid(), True, True),
    "transposed_twice": (lambda h: h.mT.tanh().mT, True, True),
    "unknown_node": (torch.special.i0e, False, True),
    "erf": (torch.erf, True, True),
    "transposed": (lambda h: h.mT, False, False),
    "transposed_path": (lambda h: h + h.mT, False, False),
    "broadcast": (lambda h: h - h[..., :1], False, False),
    "flipped": (lambda h: h.flip(2), False, False),
}


@pytest.mark.parametrize("name", TAILS)
@pytest.mark.parametrize("is_differentiable", [False, True])
def test_last_layer_is_exact_after_any_tail(name, is_differentiable):
    tail, is_proved, is_entrywise = TAILS[name]
    torch.manual_seed(0)
    model = Net(lambda m, x: tail(m.head(x)), head=nn.Linear(2, 3)).double()
    x = torch.randn(6, 3, 2, dtype=torch.float64)
    options = {"class_axis": -1, "enable_backprop": is_differentiable}
    posterior = pylla.Laplace(model, "regression", "all", "diag", **options)
    posterior.fit((x, torch.zeros(6, 3, 3)))
    jacobian = oracle.jacobian(model, x)[1]
    expected = jacobian.square() @ (1 + jacobian.square().sum((0, 1))).reciprocal()
    posterior(x.requires_grad_(is_differentiable), diagonal_output=True)
    with record_synchronizations(x.device) as reads:
        variances = posterior(x, diagonal_output=True)[1]
    oracle.assert_close(variances.flatten(1), expected)
    assert posterior._footprint(x).head == is_entrywise
    assert len(reads) == 1 or not is_proved


@pytest.mark.parametrize("class_axis", [1, -1])
def test_convolution_is_a_last_layer_only_along_its_channels(class_axis):
    model, x = nn.Conv2d(2, 3, 1).double(), torch.randn(4, 2, 3, 3, dtype=torch.float64)
    posterior = pylla.Laplace(model, "regression", "all", "diag", class_axis=class_axis)
    posterior.fit((x, torch.zeros(4, 3, 3, 3)))
    jacobian = oracle.jacobian(model, x)[1]
    expected = jacobian.square() @ (1 + jacobian.square().sum((0, 1))).reciprocal()
    oracle.assert_close(posterior(x, diagonal_output=True)[1].flatten(1), expected)
    assert posterior._footprint(x).head == (class_axis == 1)


def test_output_indices_follow_a_permutation():
    source = torch.arange(24.0).view(2, 3, 4).requires_grad_()
    outputs = (2 * source).permute(2, 0, 1).flatten(1)
    layout = find_output_indices(outputs, torch.autograd.graph.get_gradient_edge(source))
    indices = torch.arange(24).as_strided(layout.shape, layout.stride())
    assert outputs.flatten()[indices].equal(2 * source)


@pytest.mark.parametrize("gathered_count", [1, 100, 1 << 20])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_gathered_embedding_gram_is_the_dense_one(gathered_count, is_weighted, device, monkeypatch):
    def make_term(*shape):
        g = torch.randn(*shape, 2, dtype=torch.float64)
        ids = torch.randint(9, (shape[0], shape[2]))
        dense = torch.einsum("nctd,ntv->ncvd", g, nn.functional.one_hot(ids, 9).double())
        return indexed.Indexed(g.to(device), ids.to(device), 9), dense.flatten(2)

    torch.manual_seed(0)
    monkeypatch.setattr(transfer, "ASYNCHRONOUS", {device.type})
    monkeypatch.setattr(indexed, "_GATHERED", gathered_count)
    (left, left_dense), (right, right_dense) = make_term(5, 3, 4), make_term(3, 2, 6)
    weights = torch.rand(18, dtype=torch.float64) if is_weighted else torch.ones(18).double()
    found = left.gram(right, torch.float64, weights.to(device) if is_weighted else None)
    oracle.assert_close(found.cpu(), torch.tensordot(left_dense * weights, right_dense, ([2], [2])))
