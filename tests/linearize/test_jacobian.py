import copy

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from zoo import CASES, Net, flat, mlp

import pylla
from pylla.linearize import Linearizer
from pylla.linearize.factors.terms import Bias, Outer, Patches

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
def test_jacobian_and_ntk_match_autograd(case, dtype, tolerance, device):
    model, x = case.build(7, dtype, device)
    outputs, expected = oracle.jacobian(model, x)
    jacobian = pylla.jacobian(model, x)
    assert jacobian.shape == expected.shape
    oracle.assert_close(jacobian.outputs, outputs, tolerance)
    oracle.assert_close(jacobian.dense(), expected, tolerance)
    u = torch.randn_like(jacobian.outputs)
    oracle.assert_close(jacobian.vjp(u), torch.tensordot(u.double(), expected, 2), tolerance)
    v = torch.randn(7, expected.shape[2]).to(u)
    oracle.assert_close(jacobian.jvp(v), expected @ v.double().T, tolerance)
    kernel = torch.tensordot(expected, expected, ([2], [2]))
    oracle.assert_close(pylla.ntk(model, x), kernel, tolerance)
    oracle.assert_close(pylla.ntk(model, x[:5], x[5:]), kernel[:5, :, 5:], tolerance)


@every_case
@pytest.mark.parametrize("budget", [1, 6000])
def test_chunks_change_nothing(case, budget):
    model, x = case.build(7)
    _, expected = oracle.jacobian(model, x)
    oracle.assert_close(pylla.jacobian(model, x, memory_budget=budget).dense(), expected)
    kernel = torch.tensordot(expected[:1], expected, ([2], [2]))
    oracle.assert_close(pylla.ntk(model, x[:1], x, memory_budget=budget), kernel)


@every_case
def test_only_unknown_uses_take_the_dense_route(case):
    model, x = case.build(9)
    linearizer = Linearizer(model)
    with linearizer.active():
        list(linearizer.jacobians(x))
    expected = {name for name in linearizer.parameters if name.startswith(case.dense)}
    assert {name for name, route in linearizer.routes.items() if route == "dense"} == expected


@every_case
def test_the_model_and_inputs_are_left_as_found(case):
    model, x = case.build()
    list(model.modules())[-1].eval()
    before, original, random = copy.deepcopy(model), x.clone(), torch.get_rng_state()
    pylla.ntk(model, x)
    assert x.equal(original)
    assert random.equal(torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    for now, then in zip(model.parameters(), before.parameters(), strict=True):
        assert now.grad is None
        assert now.requires_grad == then.requires_grad


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.tokens])
def test_ntk_is_differentiable_in_the_inputs(name):
    model, x = CASES[name].build(5)
    weights = torch.randn_like(pylla.ntk(model, x[:3], x[3:]))

    def value(x):
        return (pylla.ntk(model, x[:3], x[3:]) * weights).sum() + pylla.ntk(model, x).sum()

    (gradient,) = torch.autograd.grad(value(x.requires_grad_()), x)
    with torch.no_grad():
        step = 1e-6 * torch.randn_like(x)
        change = (value(x + step) - value(x - step)) / 2
    torch.testing.assert_close((gradient * step).sum(), change, rtol=1e-5, atol=1e-12)


def test_linear_and_convolutional_weights_stay_factored():
    model, x = CASES["conv2d"].build()
    blocks = pylla.jacobian(model, x, memory_budget=30_000).blocks
    assert [type(term) for (term,) in blocks.values()] == [Patches, Bias, Outer, Bias]


def test_a_chunk_stays_within_the_budget():
    model, x = CASES["conv2d"].build(200)
    linearizer = Linearizer(model, memory_budget=200_000)
    with linearizer.active():
        chunks = list(linearizer.jacobians(x))
    assert sum(chunk.shape[0] for chunk in chunks) == 200
    for chunk in chunks:
        terms = [term for terms in chunk.blocks.values() for term in terms]
        assert 10_000 < sum(term.g.nbytes for term in terms) < 200_000


@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(lambda m, x: m.rnn(x)[0][:, -1, :2], rnn=nn.GRU(40, 40, batch_first=True)),
        lambda: Net(
            lambda m, x: m.up(x.flatten(1)[..., None])[:, :2, 0], up=nn.ConvTranspose1d(80, 40, 3)
        ),
    ],
    ids=["dense", "summed"],
)
def test_blocks_that_come_formed_count_against_the_budget(make):
    linearizer = Linearizer(make(), memory_budget=1 << 20)
    with linearizer.active():
        chunks = list(linearizer.jacobians(torch.randn(40, 2, 40), formed=False))
    assert 1 << 17 < 4 * max(chunk.shape.numel() for chunk in chunks) < 1 << 20


@settings(max_examples=30)
@given(data=st.data(), axes=st.integers(1, 3), groups=st.integers(1, 2), bias=st.booleans())
def test_transposed_convolutions_of_any_geometry(data, axes, groups, bias):
    torch.manual_seed(0)
    kernel, stride, dilation = (data.draw(st.tuples(*[st.integers(1, 3)] * axes)) for _ in range(3))
    padding = data.draw(st.tuples(*[st.integers(0, 1)] * axes))
    added = [
        data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)
    ]
    kind = getattr(nn, f"ConvTranspose{axes}d")
    model = flat(kind(2, 4, kernel, stride, padding, added, groups, bias, dilation)).double()
    model(x := torch.randn(2, 2, *[3] * axes).double())
    linearizer = Linearizer(model)
    with linearizer.active():
        found = torch.cat([chunk.dense() for chunk in linearizer.jacobians(x)])
    oracle.assert_close(found, oracle.jacobian(model, x)[1])
    assert linearizer.routes["0.weight"] == "summed"


@pytest.mark.parametrize("lengths", [(1, 2), (2, 3), (2, 9), (9, 1)])
def test_ntk_between_sequences_of_different_lengths(lengths):
    torch.manual_seed(0)
    model = Net(lambda m, x: m.body(x).mean(1), body=mlp(5, 6, 2)).double()
    x1, x2 = (torch.randn(3, length, 5).double() for length in lengths)
    J1, J2 = oracle.jacobian(model, x1)[1], oracle.jacobian(model, x2)[1]
    oracle.assert_close(pylla.ntk(model, x1, x2), torch.tensordot(J1, J2, ([2], [2])))


def test_mapping_inputs():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.body(x["a"] * x["b"]), body=mlp(4, 5, 3, activation=nn.PReLU))
    x = {"a": torch.randn(6, 4), "b": torch.randint(3, (6, 4))}
    found = pylla.jacobian(model, x, memory_budget=2000).dense()
    oracle.assert_close(found, oracle.jacobian(model, x)[1], 1e-5)


def test_an_input_overwritten_after_its_layer_ran_fails_as_in_training():
    def overwriting(m, x):
        h = x.sin()
        h += m.f(h)
        return h

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pylla.jacobian(Net(overwriting, f=nn.Linear(3, 3)), torch.randn(4, 3))


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(context):
    model, x = CASES["batch norm"].build(dtype=torch.float32)
    with context():
        found = pylla.jacobian(model, x + 0).dense()
    oracle.assert_close(found, oracle.jacobian(model, x)[1], 1e-5)


@pytest.mark.parametrize("name", ["mlp", "lstm"])
def test_gradient_hooks_are_left_out_and_left_in_place(name):
    model, x = CASES[name].build()
    _, expected = oracle.jacobian(model, x)
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    oracle.assert_close(pylla.jacobian(model, x).dense(), expected)
    model(x).sum().backward()
    assert max(p.grad.abs().max() for p in model.parameters()) == 1e-3


def test_scaling_by_frequency_that_cannot_be_turned_off_is_refused():
    def forward(m, x):
        return torch.nn.functional.embedding(x, m.table.weight, scale_grad_by_freq=True).sum(1)

    with pytest.raises(ValueError, match="scale_grad_by_freq"):
        pylla.jacobian(Net(forward, table=torch.nn.Embedding(5, 2)), torch.tensor([[1, 1], [2, 0]]))


def test_an_embedding_does_not_scale_its_gradient_by_frequency():
    model, x = CASES["small embedding"].build()
    _, expected = oracle.jacobian(model, x)
    model[0].sparse, model[0].scale_grad_by_freq = False, True
    oracle.assert_close(pylla.jacobian(model, x).dense(), expected)
    assert model[0].scale_grad_by_freq


def test_a_pruned_model_can_still_be_saved(tmp_path):
    model, x = CASES["mlp"].build()
    prune.l1_unstructured(model[0], "weight", 0.3)
    jacobian = pylla.jacobian(model, x)
    torch.save(model, tmp_path / "model.pt")
    assert (
        (jacobian.block("0.weight_orig") != 0)
        .any(0)
        .any(0)
        .equal(model[0].weight_mask.flatten() > 0)
    )


def test_a_compiled_model_is_run_as_written():
    model, x = CASES["mlp"].build()
    found = pylla.jacobian(torch.compile(model, fullgraph=True), x).dense()
    oracle.assert_close(found, oracle.jacobian(model, x)[1])


def test_a_frozen_backbone_counts_against_the_budget():
    backbone = nn.Sequential(nn.Conv1d(1, 50, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    model, sizes = nn.Sequential(backbone.requires_grad_(False), nn.Linear(50, 1)), []
    backbone[0].register_forward_hook(lambda _, __, output: sizes.append(output.nbytes))
    pylla.jacobian(model, torch.randn(500, 1, 100), memory_budget=1 << 20)
    assert max(sizes) < 1 << 20


def test_half_precision_is_linearised_in_float32():
    model, x = CASES["mlp"].build(dtype=torch.bfloat16)
    oracle.assert_close(pylla.jacobian(model, x).dense(), oracle.jacobian(model, x)[1], 1e-5)
    assert next(model.parameters()).dtype == torch.bfloat16


PARTS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.Linear(4, 4, bias=False),
    lambda: nn.Conv1d(2, 2, 3, padding=1),
    lambda: nn.Conv1d(2, 2, 3, padding=2, dilation=2, groups=2),
    lambda: nn.LayerNorm(4),
    lambda: nn.GroupNorm(1, 2),
    lambda: nn.BatchNorm1d(2),
    lambda: nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(inplace=True)),
    lambda: Net(lambda m, x: x + m.f(x.tanh()), f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: m.f(x.transpose(0, 1)).transpose(0, 1), f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: m.f(x).tanh() @ m.f.weight, f=nn.Linear(4, 4)),
    nn.PReLU,
    nn.Tanh,
]


@settings(max_examples=40)
@given(
    kinds=st.lists(st.sampled_from(PARTS), min_size=1, max_size=4),
    order=st.lists(st.integers(0, 3), min_size=1, max_size=6),
    rows=st.integers(1, 6),
    budget=st.sampled_from([1, 10_000, 1 << 20]),
)
def test_random_networks_that_reuse_their_parts(kinds, order, rows, budget):
    torch.manual_seed(0)
    parts = [kind() for kind in kinds]
    model = flat(*(parts[index % len(parts)] for index in order)).double().eval()
    x = torch.randn(rows, 2, 4).double()
    model(x)
    _, J = oracle.jacobian(model, x)
    oracle.assert_close(pylla.jacobian(model, x, memory_budget=budget).dense(), J)
    kernel = torch.tensordot(J, J, ([2], [2]))
    oracle.assert_close(pylla.ntk(model, x, memory_budget=budget), kernel)
