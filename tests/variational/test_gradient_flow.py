"""Models in which some weights get no gradient, under each method that moves the weights."""

import pytest
import torch
from torch import nn
from zoo import Net

from pylla.samplers import LogPosterior
from pylla.variational import GaussianDropout, MeanField, SparseVariationalDropout

KINDS = [LogPosterior, MeanField, GaussianDropout, SparseVariationalDropout]


def build(forward):
    torch.manual_seed(0)
    model = Net(forward, spare=nn.Linear(2, 2), body=nn.Linear(2, 3), head=nn.Linear(3, 1))
    return model, (torch.randn(40, 2), torch.randn(40, 1))


def run(kind, model, data, **options):
    if kind is LogPosterior:
        target = kind(model, "regression", data, **options)
        return target.value_and_grad(target.start(2))
    posterior = kind(model, "regression", **options)
    posterior.fit(data, iterations=4)
    return posterior


def detached(m, x):
    return m.head(m.body(x).detach())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (torch.no_grad()(lambda m, x: m.head(m.body(x))), "'body.weight' changes the model's"),
        (detached, "'body.weight' changes the model's"),
        (lambda m, x: 2 * x[:, :1], "depends on none"),
    ],
    ids=["no_grad", "detached", "unused"],
)
def test_weights_that_would_follow_the_prior_alone_are_refused(kind, forward, message):
    with pytest.raises(ValueError, match=message):
        run(kind, *build(forward))


def test_detached_weights_may_be_frozen_or_linearised():
    model, data = build(detached)
    value, gradient = run(LogPosterior, model, data, linearised=True)
    assert torch.equal(gradient[0, 6:12], -model.body.weight.flatten())
    model.body.requires_grad_(False)
    frozen, its = run(LogPosterior, model, data)
    torch.testing.assert_close(its[:, -4:], gradient[:, -4:])
    assert (frozen > value).all()
    assert run(MeanField, model, data).n_params == 10
    with pytest.raises(ValueError, match="depends on none"):
        run(LogPosterior, *build(lambda m, x: detached(m, x).detach()), linearised=True)


def routed(m, x):
    """Only rows whose first entry is large meet a weight."""
    f, chosen = x.new_zeros(len(x), 1), x[:, 0] > 9
    return f.index_put((chosen,), m.head(m.body(x[chosen]))) if chosen.any() else f


def test_rows_that_meet_no_weight_add_nothing_to_the_gradient():
    model, (x, y) = build(routed)
    x[-1, 0] = 10
    target = LogPosterior(model, "regression", (x, y))
    start = target.start(2)
    assert torch.equal(target.value_and_grad(start, (x[:5], y[:5]))[1], -start)
    torch.testing.assert_close(
        target.value_and_grad(start)[1], run(LogPosterior, model, (x[-1:], y[-1:]))[1]
    )
    batches = list(zip(x.split(10), y.split(10), strict=True))
    moved = run(MeanField, model, batches, prior_precision=1e-6).mean - start[0]
    assert moved[6:].all()
