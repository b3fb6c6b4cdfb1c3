"""The ops inside one graph of torch.compile, forward and backward."""

import pytest
import torch
from kernel_checks import as_tuple, assert_close, normal

from pylla import kernels
from pylla.kernels import Segment

GEOMETRY = (3, 2), (2, 1), (1, 2), 2


def pack(a, g):
    """One shared and one dense segment, whose sizes are those of the tensors."""
    (_, T, I), O = a.shape, g.shape[3]
    segments = [Segment(T, I, O), Segment(1, 0, O)]
    return a.flatten(1), torch.cat([g.flatten(2), g.sum(2)], 2), segments


def cross_gram(a1, g1, a2, g2):
    return kernels.cross_gram(*pack(a1, g1)[:2], *pack(a2, g2))


def symmetric_gram(a, g):
    a, g, segments = pack(a, g)
    return kernels.cross_gram(a, g, None, None, segments)


def self_gram(a, g):
    return kernels.self_gram(*pack(a, g)), kernels.self_gram(*pack(a, g), diagonal=True)


def gp_posterior(root, cross, prior):
    kl, chol = kernels.decoupled_kl(root @ root.T)
    variances = kernels.gp_posterior(chol, cross, prior[..., 0])
    return kl, kernels.gp_posterior(chol, cross, prior), variances


def factors(k):
    return [(k, k + 1, k + 2), (k, k + 3, k + 1, k + 4)]


def images(k):
    return [(k, 4, 2 * k + 3, k + 4), (k, k + 3, 6, k + 1, k + 2)]


# A function, and its arguments' shapes at a size k.
PROGRAMS = {
    "cross_gram": (cross_gram, lambda k: [*factors(k), (5, k + 1, k + 2), (5, 3, k + 1, k + 4)]),
    "symmetric_gram": (symmetric_gram, factors),
    "self_gram": (self_gram, factors),
    "form_block": (lambda a, g: kernels.form_block(a, g, *GEOMETRY), images),
    "squared_sum": (lambda a, g: kernels.squared_sum(a, g, *GEOMETRY), images),
    "weighted_squares": (
        lambda a, g, weights: kernels.weighted_squares(a, g, weights, *GEOMETRY),
        lambda k: [*images(k), (6, 12)],
    ),
    "squared_norms": (lambda a, g: kernels.squared_norms(a, g, *GEOMETRY), images),
    "factor_moments": (lambda a: kernels.factor_moments(a, *GEOMETRY), lambda k: images(k)[:1]),
    "outer_sum": (
        lambda a, g: kernels.outer_sum(*pack(a[:, None], g[:, :, None])),
        lambda k: [(k, k + 1), (k, k + 2, k + 3)],
    ),
    "gp_posterior": (gp_posterior, lambda k: [(k, k), (k + 1, k + 2, k), (k + 1, k + 2, k + 2)]),
}


@pytest.fixture(autouse=True)
def one_graph_for_all_sizes():
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        # Otherwise sizes that happen to be equal in the first call are taken to be always so.
        torch.fx.experimental._config.patch(use_duck_shape=False),
    ):
        yield


def assert_agree(compiled, function, shapes, device):
    randn = normal(0)
    inputs = [randn(*shape).to(device).requires_grad_() for shape in shapes]
    found, expected = as_tuple(compiled(*inputs)), as_tuple(function(*inputs))
    assert_close(found, expected)
    grads = [randn(*y.shape).to(device) for y in expected]
    assert_close(*(torch.autograd.grad(y, inputs, grads) for y in (found, expected)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_serves_every_size(name, device):
    function, shapes = PROGRAMS[name]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for k in (2, 11):
        assert_agree(compiled, function, shapes(k), device)


def test_inductor_runs_them_all(device):
    def chain(a, g):
        J = kernels.form_block(a, g, *GEOMETRY).flatten(2)
        dense, none = [Segment(1, 0, J.shape[2])], J[:, 0, :0]
        cross = kernels.cross_gram(none, J, None, None, dense).flatten(2)
        kl, chol = kernels.decoupled_kl(cross.flatten(0, 1))
        return (
            kl,
            kernels.gp_posterior(chol, cross, kernels.self_gram(none, J, dense)),
            kernels.outer_sum(none, J, dense),
            kernels.squared_sum(a, g, *GEOMETRY),
            kernels.factor_moments(a, *GEOMETRY),
        )

    # Probing for vector instructions and precompiling headers would take most of the time.
    options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    assert_agree(torch.compile(chain, fullgraph=True, options=options), chain, images(2), device)


def test_a_bad_shape_is_named_while_tracing():
    with pytest.raises(RuntimeError, match="needs a square matrix"):
        torch.compile(kernels.decoupled_kl, fullgraph=True, backend="eager")(torch.ones(2, 3))
