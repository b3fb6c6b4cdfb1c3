"""The perceptron's op in every form, against torch's layers and autograd in float64."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kernel_checks import (
    AT_FULL_SPEED,
    CPP,
    F32,
    F64,
    FORMS,
    LAYOUTS,
    TOLERANCE,
    assert_close,
    normal,
)

from pylla import kernels
from pylla.kernels.perceptron_density import ACTIVATIONS, HEADS

LOSSES = {
    "gaussian": lambda f, y: F.mse_loss(f, y, reduction="sum") / 2,
    "categorical": lambda f, y: F.cross_entropy(f, y, reduction="sum"),
    "bernoulli": lambda f, y: F.binary_cross_entropy_with_logits(f, y, reduction="sum"),
}


def problem(widths, chains, N, dtype):
    randn = normal(0)
    parts = [randn(chains, O * (I + 1)) / I**0.5 for I, O in pairwise(widths)]
    position, x, y = torch.cat(parts, 1), randn(N, widths[0]), randn(N, widths[-1]).sigmoid()
    return [t.to(dtype) for t in (position, x, y, randn(position.shape[1]).exp())]


def oracle(position, x, y, precision, widths, activations, head, gain):
    values, position = [], position.double().requires_grad_()
    for vector in position:
        f, rest = x.double(), vector
        for (I, O), name in zip(pairwise(widths), [*activations, "clone"], strict=True):
            weight, bias, rest = rest.tensor_split([O * I, O * I + O])
            f = getattr(torch, name)(F.linear(f, weight.view(O, I), bias))
        values.append(-gain * LOSSES[head](f, y.double()) - (precision * vector**2).sum() / 2)
    return torch.stack(values), *torch.autograd.grad(sum(values), position)


def check(form, dtype, widths, activations, head, chains, N, prior=True, layout="contiguous"):
    tensors = problem(widths, chains, N, dtype)
    position, x, y, precision = (LAYOUTS[layout](t.to(form.device)) for t in tensors)
    with form.use():
        found = kernels.perceptron_density(
            position, x, y, widths, activations, head, 0.7, precision if prior else None
        )
    assert [t.dtype for t in found] == [F64, dtype]
    expected = oracle(*tensors[:3], prior * tensors[3], widths, activations, head, 0.7)
    assert_close(found, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_head_and_activation(form):
    check(form, F32, [3, 35, 1], ["tanh"], "gaussian", 2, 67)
    check(form, F64, [2, 5, 4, 3], ["relu", "sigmoid"], "categorical", 1, 9, False, "sliced")
    check(form, F64, [1, 2], [], "bernoulli", 2, 1)


@given(
    st.sampled_from(AT_FULL_SPEED),
    st.sampled_from([F32, F64]),
    st.lists(st.sampled_from([1, 3, 4, 17, 64, 67]), min_size=2, max_size=4),
    st.permutations(ACTIVATIONS),
    st.sampled_from(HEADS),
    st.integers(1, 3),
    st.sampled_from([0, 1, 31, 128, 257, 600]),
    st.booleans(),
    st.sampled_from(["contiguous", "transposed", "padded"]),
)
def test_any_shape(form, dtype, widths, activations, head, chains, N, prior, layout):
    check(form, dtype, widths, activations[: len(widths) - 2], head, chains, N, prior, layout)


@pytest.mark.parametrize("form", CPP, ids=str)
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_activations_are_good_to_a_few_roundings(form, dtype, name):
    """With f = activation(z) and y = 0, the last bias's gradient is −f."""
    z = torch.cat([torch.logspace(-30, 30, 200), torch.linspace(0, 80, 2001)]).to(dtype)
    z = torch.cat([z, -z, z.new_tensor([torch.inf, -torch.inf, torch.nan])])
    position, zero = z[:, None] * z.new_ones(4), z.new_zeros(1, 1)
    position[:, [0, 2, 3]] = z.new_tensor([0, 1, 0])
    with form.use():
        gradient = kernels.perceptron_density(position, zero, zero, [1, 1, 1], [name], "gaussian")[
            1
        ]
    rtol, atol = 4 * torch.finfo(dtype).eps, 8 * torch.finfo(dtype).tiny
    expected = getattr(z.double(), name)()
    assert torch.allclose(-gradient[:, 3].double(), expected, rtol, atol, equal_nan=True)


@pytest.mark.parametrize("chains", [1, 5])
def test_threads_change_no_bit(chains):
    widths, before, found = [70, 130, 5], torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        tensors = problem(widths, chains, 200, F32)[:3]
        found.append(kernels.perceptron_density(*tensors, widths, ["tanh"], "categorical"))
    torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


def test_the_schema_and_what_is_refused():
    position, x, y, precision = problem([2, 3, 1], 2, 4, F32)
    args, checks = (position, x, y, precision, [2, 3, 1], [0], 0, 1.0), ("test_faketensor",)
    found = torch.library.opcheck(torch.ops.pylla.perceptron_density, args, test_utils=checks)
    assert set(found.values()) == {"SUCCESS"}
    for widths, activations, message in [
        ([2, 4, 1], ["tanh"], r"position \[chains, 17\]"),
        ([2, 3, 1], [], "an activation for each"),
        ([2, 3, 1], ["gelu"], "activations among"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.perceptron_density(position, x, y, widths, activations, "gaussian")
