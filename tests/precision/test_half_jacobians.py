"""Jacobians of half-precision models, against float64 autograd."""

import copy

import pytest
import torch
import torch.nn.functional as F
from precision_checks import (
    HALF_DTYPES,
    MemoryRecorder,
    compute_expected_jacobian,
    compute_relative_error,
    linearize,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from zoo import CASES, Net, mlp

import pylla

BF16 = torch.bfloat16
# The zoo's other cases have no frozen parameter, and so no native prefix.
UNFROZEN_CASES = [name for name in CASES if name != "frozen"]


def get_dense_names(routes):
    return {name for name, route in routes.items() if route == "dense"}


def assert_routes(routes, case):
    assert all(name.startswith(case.dense) for name in get_dense_names(routes))


@pytest.mark.parametrize("name", UNFROZEN_CASES)
def test_all_weights_have_float32_accuracy(name, device):
    model, x = CASES[name].build(5, BF16, device)
    jacobian, routes = linearize(model, x)
    assert compute_relative_error(jacobian.dense(), compute_expected_jacobian(model, x)) < 1e-5
    assert_routes(routes, CASES[name])


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_native_precision_passes_the_probes(name, dtype, device):
    model, x = CASES[name].build(5, dtype, device)
    jacobian, routes = linearize(model, x, model_precision="native")
    error = compute_relative_error(jacobian.dense(), compute_expected_jacobian(model, x))
    assert error < 0.2 if dtype == BF16 else error < 0.05
    assert_routes(routes, CASES[name])


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


def add_in_place(m, h):
    hidden = h + 0
    hidden += m.first(h)
    return m.second(hidden.tanh())


def write_through_view(m, h):
    hidden = h + 0
    view = hidden[:, 1:5]
    view.add_(m.first(h)[:, :4])
    F.relu(hidden, inplace=True)
    return m.second(hidden)


def scatter_into_buffer(m, h):
    buffer, index = h.new_zeros(len(h), 8), torch.tensor([7, 0, 2, 3, 5, 1], device=h.device)
    buffer[:, index] = m.first(h)
    return m.second(buffer.index_add_(1, index.flip(0), h)[:, :6].tanh())


def cast_to_weight_dtype(m, h):
    hidden = F.linear(h, m.first.weight.to(h.dtype), m.first.bias.type_as(h)).float().tanh()
    return m.second(hidden.to(m.second.weight.dtype).softmax(1, dtype=h.dtype))


# Each takes half-precision features h [N, 6]. `second` is frozen.
SUFFIXES = {
    "in-place sum": add_in_place,
    "write through a view": write_through_view,
    "scatter": scatter_into_buffer,
    "casts": cast_to_weight_dtype,
    "derived weight": lambda m, h: m.second(F.linear(h, m.first.weight.tanh(), 1 + m.first.bias)),
    "einsum": lambda m, h: m.second(torch.einsum("oi,ni->no", m.first.weight, h).tanh()),
    "checkpoint": lambda m, h: checkpoint(m.second, m.first(h).tanh(), use_reentrant=False).tanh(),
    "recurrent": lambda m, h: m.lstm(m.first(h).view(-1, 3, 2))[0][:, -1],
    "attention": lambda m, h: m.attention(*[m.first(h).view(-1, 3, 2)] * 3)[0].sum(1),
}


def create_split_model(suffix, dtype, device):
    """A frozen backbone and an uncertain suffix, with inputs."""
    torch.manual_seed(0)
    frozen = {
        "second": nn.Linear(6, 3),
        "lstm": nn.LSTM(2, 3, batch_first=True),
        "attention": nn.MultiheadAttention(2, 1, batch_first=True),
    }
    frozen = {name: module.requires_grad_(False) for name, module in frozen.items()}
    backbone = mlp(4, 8, 6).requires_grad_(False)
    model = nn.Sequential(backbone, Net(suffix, first=nn.Linear(6, 6), **frozen))
    return model.to(device, dtype).eval(), torch.randn(7, 4).to(device, dtype)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("name", SUFFIXES)
def test_the_suffix_has_float32_accuracy_given_native_features(name, dtype, device):
    model, x = create_split_model(SUFFIXES[name], dtype, device)
    jacobian, routes = linearize(model, x)
    expected = compute_expected_jacobian(model[1], model[0](x))
    # The dense route repeats the backbone under vmap, whose kernels round differently.
    tolerance = 2 * torch.finfo(dtype).eps if get_dense_names(routes) else 1e-5
    assert compute_relative_error(jacobian.dense(), expected) < tolerance
    assert routes == linearize(copy.deepcopy(model).float(), x)[1] or name == "checkpoint"


def test_forward_mode_has_float32_accuracy_given_native_features(device):
    model, x = create_split_model(add_in_place, BF16, device)
    norm = nn.BatchNorm1d(6).requires_grad_(False)
    norm(3 * torch.randn(9, 6) + 1)  # updates the running statistics
    model[0].append(norm.to(device, BF16).eval())
    linearizer, direction = pylla.linearize.Linearizer(model), torch.randn(1, 42, device=device)
    with linearizer.active():
        assert linearizer._has_forward_mode(x)
        actual = linearizer.features(x, direction)[1]
    expected = compute_expected_jacobian(model[1], model[0](x)) @ direction.double().T
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_custom_function_with_half_precision_operands(is_frozen, device):
    model, x = create_split_model(
        lambda m, h: Product.apply(m.first(h).tanh(), m.second.weight.T), BF16, device
    )
    model[1].second.weight.requires_grad_(not is_frozen)
    error = compute_relative_error(
        linearize(model, x)[0].dense(), compute_expected_jacobian(model, x)
    )
    assert error < 1e-5


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_scripted_half_precision_module(is_frozen, device):
    torch.manual_seed(0)
    tail = nn.Sequential(nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3)).requires_grad_(
        not is_frozen
    )
    model = nn.Sequential(nn.Linear(4, 5), tail).to(device, BF16).eval()
    x = torch.randn(6, 4).to(device, BF16)
    expected = compute_expected_jacobian(model, x)
    model[1] = torch.jit.script(tail)
    assert compute_relative_error(linearize(model, x)[0].dense(), expected) < 1e-5
    assert model(x).dtype == BF16


def test_forced_flash_attention(device):
    def attend(m, x):
        query, key, value = m.projection(x).view(len(x), 3, 1, 4, 8).unbind(1)
        forces_flash = m.projection.weight.itemsize == 2
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION if forces_flash else SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value).mean((1, 2))

    torch.manual_seed(0)
    model = Net(attend, projection=nn.Linear(3, 96)).to(device, torch.float16)
    x = torch.randn(4, 3).to(device, torch.float16)
    error = compute_relative_error(
        linearize(model, x)[0].dense(), compute_expected_jacobian(model, x)
    )
    assert error < 1e-4


def test_float32_inputs_are_rounded_only_where_the_model_needs_it(device):
    model, x = create_split_model(add_in_place, BF16, device)
    x = x.float() + 1e-3
    assert linearize(model, x)[0].outputs.equal(linearize(model, x.to(BF16))[0].outputs)
    fourier = Net(lambda m, x: m.body((1000 * x).sin().to(BF16)), body=model)
    expected = linearize(model, (1000 * x).sin().to(BF16))[0].outputs
    assert linearize(fourier, x)[0].outputs.equal(expected)


def test_half_precision_inputs_reach_a_float32_stem(device):
    model, x = create_split_model(add_in_place, BF16, device)
    stem = nn.Linear(4, 4).to(device).requires_grad_(False)
    mixed = Net(lambda m, x: m.body(m.stem(x).to(BF16)), stem=stem, body=model)
    assert linearize(mixed, x)[0].outputs.equal(linearize(mixed, x.float())[0].outputs)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        linearize(model, x[:, :3].float())


def test_a_constant_from_inference_mode(device):
    model, x = create_split_model(lambda m, h: m.second(m.first(h) + m.shift).tanh(), BF16, device)
    with torch.inference_mode():
        model[1].shift = torch.ones(6, device=device, dtype=BF16)
    expected = compute_expected_jacobian(model[1], model[0](x))
    assert compute_relative_error(linearize(model, x)[0].dense(), expected) < 1e-5


def test_a_cache_is_not_left_in_float32(device):
    def scale_by_cache(m, h):
        hidden = m.first(h)
        if not hasattr(m, "cache"):
            m.cache = torch.linspace(1, 2, 6, device=h.device).to(hidden.dtype)
        return m.second(hidden * m.cache)

    model, x = create_split_model(scale_by_cache, BF16, device)
    pylla.jacobian(model, x)
    assert model(x).dtype == BF16


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_cache_in_a_dict_is_not_left_in_float32(is_declared, device):
    def scale_by_cache(m, h):
        hidden = m.first(h)
        scale = torch.linspace(1, 2, 6, device=h.device).to(hidden.dtype)
        return m.second(hidden * vars(m).setdefault("cache", {}).setdefault(6, scale))

    model, x = create_split_model(scale_by_cache, BF16, device)
    if is_declared:
        model.cache = {}
    pylla.jacobian(model, x)
    assert model(x).dtype == BF16


def test_overwriting_a_saved_tensor_raises():
    model, x = create_split_model(lambda m, h: m.second(m.first(h).exp().mul_(2)), BF16, "cpu")
    with pytest.raises(RuntimeError, match="modified by an in-place operation"):
        pylla.jacobian(model, x)


@pytest.mark.parametrize("is_last_layer", [False, True])
@pytest.mark.parametrize("model_precision", ["float32", "native"])
def test_coupling_below_half_precision_tolerances_is_refused(
    model_precision, is_last_layer, device
):
    model, x = create_split_model(lambda m, h: m.first(h), BF16, device)
    model.insert(0, Net(lambda _, x: x + 0.03 * x.mean(0)))
    with pytest.raises(ValueError, match="the rest of its batch"):
        linearize(model, x, model_precision=model_precision, is_last_layer=is_last_layer)


@pytest.mark.parametrize("name", ["in-place sum", "einsum"])
def test_rounding_that_depends_on_the_batch_size_is_accepted(name, device):
    def round_by_batch_size(_, h):  # as when cuBLAS selects another kernel
        return h * (1 + (len(h) % 2) * torch.finfo(h.dtype).eps)

    model, x = create_split_model(SUFFIXES[name], BF16, device)
    expected = linearize(model, x)[1]
    model[0].append(Net(round_by_batch_size))
    assert linearize(model, x[:6])[1] == expected


def test_frozen_weights_after_the_switch_have_no_resident_copy(device):
    torch.manual_seed(0)
    frozen = mlp(*[256] * 25, 3).requires_grad_(False)
    model = nn.Sequential(nn.Linear(2, 256), frozen).to(device, BF16)
    weight_count = sum(parameter.numel() for parameter in model.parameters())
    with MemoryRecorder() as recorder:
        pylla.jacobian(model, torch.randn(3, 2).to(device, BF16))
    assert recorder.peak_bytes < weight_count
