"""The ops under autograd's and torch.func's transforms, and as torch.library sees them."""

from functools import partial

import pytest
import torch
from kernel_cases import TINY
from kernel_checks import CPP, F64, FORMS, TRITON, as_tuple, assert_close, normal
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

# What wraps a compiled form is the same for every instruction set.
_FORMS = [form for form in FORMS if form not in CPP[1:]]

# These transforms reach only the reference, so the slow interpreter adds nothing to them.
through_reference = pytest.mark.parametrize(
    "form", [form for form in _FORMS if not form.interpreted], ids=str, indirect=True
)

pytestmark = pytest.mark.parametrize("case", TINY, ids=str)


@pytest.fixture(params=_FORMS, ids=str)
def form(request):
    with request.param.use():
        yield request.param


@pytest.fixture
def op(case):
    def call(first, *rest):
        return as_tuple(
            case.op((first + first.mT) / 2 if case.symmetric else first, *rest, dtype=F64)
        )

    return call


@pytest.fixture
def oracle(case):
    return lambda *inputs: as_tuple(case.oracle(*(x.cpu() for x in inputs)))


def draw(case, form, seed=0, requires_grad=False):
    return tuple(x.to(form.device).requires_grad_(requires_grad) for x in case.draw(normal(seed)))


def test_gradcheck(case, form, op):
    inputs = draw(case, form, requires_grad=True)
    assert torch.autograd.gradcheck(
        op, inputs, fast_mode=True, check_forward_ad=True, check_undefined_grad=not form.interpreted
    )


@through_reference
def test_gradgradcheck(case, form, op):
    inputs = draw(case, form, requires_grad=True)
    assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True)


def _loss(function):
    return lambda *inputs: sum(y.sin().sum() for y in function(*inputs))


@through_reference
def test_func_grad(case, form, op, oracle):
    inputs = draw(case, form)
    grad = partial(torch.func.grad, argnums=tuple(range(len(inputs))))
    assert_close(grad(_loss(op))(*inputs), grad(_loss(oracle))(*inputs), 1e-11)


def test_gradient_of_one_input_through_one_output(case, form, op, oracle):
    for wanted in range(len(draw(case, form))):
        inputs = draw(case, form)
        x = inputs[wanted].requires_grad_()
        for found, expected in zip(op(*inputs), oracle(*inputs), strict=True):
            gradient = partial(
                torch.autograd.grad, inputs=x, retain_graph=True, materialize_grads=True
            )
            assert_close(gradient(found.sum()), gradient(expected.sum()))


@through_reference
def test_forward_mode(case, form, op, oracle):
    inputs, tangents = draw(case, form), draw(case, form, seed=1)
    expected = torch.func.jvp(oracle, inputs, tangents)[1]
    assert_close(torch.func.jvp(op, inputs, tangents)[1], expected)
    with forward_ad.dual_level():
        duals = op(*map(forward_ad.make_dual, inputs, tangents))
        assert_close([forward_ad.unpack_dual(y).tangent for y in duals], expected)


@pytest.mark.parametrize("batched", ["all", "last"])
@through_reference
def test_vmap(case, form, op, oracle, batched):
    one, other = draw(case, form), draw(case, form, seed=1)
    shared = 0 if batched == "all" else len(one) - 1
    other = (*one[:shared], *other[shared:])
    stacked = map(torch.stack, zip(one[shared:], other[shared:], strict=True))
    found = torch.vmap(partial(op, *one[:shared]))(*stacked)
    assert_close(found, map(torch.stack, zip(oracle(*one), oracle(*other), strict=True)))


@through_reference
def test_batched_output_gradients(case, form, op, oracle):
    inputs, randn = draw(case, form, requires_grad=True), normal(1)
    outputs, expected = op(*inputs), oracle(*inputs)
    grads = [randn(3, *y.shape) for y in outputs]
    found = torch.autograd.grad(
        outputs, inputs, [grad.to(form.device) for grad in grads], is_grads_batched=True
    )
    for k in range(3):
        row = torch.autograd.grad(expected, inputs, [grad[k] for grad in grads], retain_graph=True)
        assert_close([gradient[k] for gradient in found], row)


def test_inference_mode(case, form, op, oracle):
    expected = oracle(*draw(case, form))
    with torch.inference_mode():
        assert_close(op(*draw(case, form)), expected)


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pylla":
            self.seen[op] = args
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("form", CPP[:1] + TRITON, ids=str, indirect=True)
def test_opcheck(case, form, op):
    inputs = draw(case, form, requires_grad=True)
    with _Calls() as calls:
        _loss(op)(*inputs).backward()
    assert len(calls.seen) >= 2 - case.sums, "the forward op and any backward ops"
    for index, (registered, args) in enumerate(calls.seen.items()):
        args = [
            x.detach().requires_grad_(index == 0) if isinstance(x, torch.Tensor) else x
            for x in args
        ]
        # test_compile.py traces them with dynamic shapes.
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        report = torch.library.opcheck(registered, args, test_utils=checks)
        assert set(report.values()) == {"SUCCESS"}
