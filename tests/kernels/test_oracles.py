"""Every form of every op against its oracle, forward and backward."""

import mmap

import pytest
import torch
from kernel_cases import (
    AWKWARD,
    FAR,
    LARGE,
    ROUTED,
    STRIDED,
    TINY,
    cross_gram,
    form_block,
    self_gram,
)
from kernel_checks import (
    AT_FULL_SPEED,
    CPP,
    DOUBLE,
    F32,
    F64,
    FORMS,
    LAYOUTS,
    SINGLE,
    TOLERANCE,
    TRITON,
    Precision,
    as_tuple,
    assert_close,
    check,
    normal,
)

each_form = pytest.mark.parametrize("form", FORMS, ids=str)
HALF = [case for case in TINY if not case.triangular]


def runs(interpreted):
    """Triton's interpreter is slow, so it takes one precision."""
    return [
        (form, precision)
        for form in FORMS
        for precision in ([interpreted] if form.interpreted else [SINGLE, DOUBLE])
    ]


@pytest.mark.parametrize(("form", "precision"), runs(interpreted=SINGLE), ids=str)
@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_awkward_sizes(case, form, precision):
    check(case, form, precision)


# The interpreter takes only the most dissimilar layouts.
@pytest.mark.parametrize(
    ("form", "precision", "layout"),
    [
        (form, precision, layout)
        for form, precision in runs(interpreted=SINGLE)
        for layout in (["transposed", "sliced", "expanded_last"] if form.interpreted else LAYOUTS)
    ],
    ids=str,
)
@pytest.mark.parametrize("case", STRIDED, ids=str)
def test_awkward_strides(case, layout, form, precision):
    check(case, form, precision, layout)


@pytest.mark.parametrize("form", CPP, ids=str)
@pytest.mark.parametrize("precision", [SINGLE, DOUBLE], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced", "outputs_last"])
@pytest.mark.parametrize("case", ROUTED, ids=str)
def test_routes_of_the_cpp_form(case, layout, precision, form):
    check(case, form, precision, layout)


def _far_apart(x, axis):
    """x with its last entry along an axis 2³¹ entries away, in memory that is never touched."""
    x = x.movedim(axis, 0).contiguous()
    stride = 2**31 // (len(x) - 1) + 1
    memory = mmap.mmap(-1, 4 * (stride * (len(x) - 1) + x.numel()), flags=mmap.MAP_PRIVATE)
    spread = torch.frombuffer(memory, dtype=F32).as_strided(x.shape, (stride, *x.stride()[1:]))
    return spread.copy_(x).movedim(0, axis)


@pytest.mark.parametrize("form", CPP[:1] + [form for form in TRITON if form.interpreted], ids=str)
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("case", FAR, ids=str)
def test_offsets_past_32_bits(case, axis, form):
    near = [x.float().requires_grad_() for x in case.draw(normal(0))]
    far = [_far_apart(x.detach(), axis).requires_grad_() for x in near]

    def run(form, inputs):
        with form.use():
            outputs = as_tuple(case.op(*inputs, dtype=F32))
            return *outputs, *torch.autograd.grad(sum(y.sum() for y in outputs), inputs)

    assert_close(run(form, far), run(CPP[0], near), 1e-5)


_SEGMENTS = [(1, 19, 17), (1, 0, 7), (2, 3, 2)]
_ONE_SIDE = [
    cross_gram((5, 2), None, _SEGMENTS),
    self_gram(2, 3, _SEGMENTS),
    self_gram(2, 3, _SEGMENTS, True),
]
_TWO_SIDES = cross_gram((5, 2), (7, 1), _SEGMENTS)
_WIDENED, _NARROWED = Precision(F32, F32, F64), Precision(F64, F64, F32)


@each_form
@pytest.mark.parametrize(
    ("case", "precision"),
    [(case, precision) for case in (*_ONE_SIDE, _TWO_SIDES) for precision in (_WIDENED, _NARROWED)]
    + [
        (_TWO_SIDES, Precision(*sides, to))
        for sides in [(F32, F64), (F64, F32)]
        for to in (F32, F64)
    ],
    ids=str,
)
def test_mixed_precision(case, precision, form):
    check(case, form, precision)


@each_form
@pytest.mark.parametrize("layout", ["transposed", "sliced"])
@pytest.mark.parametrize("case", [case for case in TINY if "gram" in case.name], ids=str)
def test_mixed_precision_with_strides(case, layout, form):
    check(case, form, _WIDENED, layout)


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", HALF, ids=str)
def test_half_precision_factors_are_accumulated_in_float32(case, dtype, form):
    factors = [x.to(dtype) for x in case.draw(normal(0))]
    inputs = [x.to(form.device).requires_grad_() for x in factors]
    if case.name.startswith("weighted_squares"):
        inputs[2] = inputs[2].float()
    exact = [x.double().requires_grad_() for x in factors]
    with form.use():
        actual, expected = case.op(*inputs, dtype=None), case.oracle(*exact)
        gradients = torch.autograd.grad(actual.square().sum() / actual.numel() / 1e4, inputs)
    assert actual.dtype == (F64 if case.sums else F32)
    assert_close(actual, expected, TOLERANCE[F64 if case.widens else F32])
    expected_gradients = torch.autograd.grad(expected.square().sum() / actual.numel() / 1e4, exact)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert (gradient.cpu() - expected).norm() <= 0.01 * expected.norm()


@each_form
def test_a_half_precision_factor_meets_a_float32_one(form):
    case = form_block(2, 2, 8, 8, (6, 6), (3, 3))
    a, g = case.draw(normal(0))
    a, g = a.float(), g.bfloat16()
    with form.use():
        actual = case.op(a.to(form.device), g.to(form.device), dtype=None)
    assert_close(actual, case.oracle(a.double(), g.double()), TOLERANCE[F32])


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("form", AT_FULL_SPEED, ids=str)
@pytest.mark.parametrize(
    ("case", "precision"),
    [(case, precision) for case in LARGE for precision in (SINGLE, DOUBLE)]
    + [(case, _WIDENED) for case in LARGE if "gram" in case.name],
    ids=str,
)
def test_large_sizes_repeat_exactly_on_any_number_of_threads(case, precision, form):
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        check(case, form, precision, repeat=threads > 1)
