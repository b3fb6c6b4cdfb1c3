"""The forms, precisions and layouts that a case runs in, and the check against its oracle."""

from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from pylla import kernels

F32, F64 = torch.float32, torch.float64
# Of the largest error, relative to the largest entry.
TOLERANCE = {F32: 2e-5, F64: 1e-13}


class Form(NamedTuple):
    name: str
    device: str = "cpu"
    instruction_set: str | None = None

    def __str__(self):
        return f"{self.name}-{self.instruction_set or self.device}"

    @property
    def interpreted(self):
        return self.name == "triton" and self.device == "cpu"

    def use(self):
        return kernels.use(self.name, self.instruction_set)


_GPU = torch.cuda.is_available()
REFERENCE = [Form("reference"), *([Form("reference", "cuda")] if _GPU else [])]
CPP = [Form("cpp", "cpu", name) for name in kernels.instruction_sets()]
TRITON = [Form("triton", "cuda" if _GPU else "cpu")] if find_spec("triton") else []
FORMS = REFERENCE + CPP + TRITON
AT_FULL_SPEED = [form for form in CPP + TRITON if not form.interpreted]


class Precision(NamedTuple):
    first: torch.dtype  # of the first two tensors: a Gram's first Jacobian
    second: torch.dtype
    products: torch.dtype

    def __str__(self):
        return "{}x{}to{}".format(*(f"f{8 * dtype.itemsize}" for dtype in self))


SINGLE, DOUBLE = Precision(F32, F32, F32), Precision(F64, F64, F64)


def _sliced(x):
    """Every other entry of a buffer of NaN, along every axis and off any alignment."""
    buffer = x.new_full([2 * size + 1 for size in x.shape], torch.nan)
    return buffer[(slice(1, None, 2),) * x.ndim].copy_(x)


def _padded(x):
    """Contiguous rows with NaN between them."""
    buffer = x.new_full([size + 3 for size in x.shape], torch.nan)
    return buffer[(slice(1, -2),) * x.ndim].copy_(x)


def _innermost(axis):
    return lambda x: x.movedim(axis, -1).contiguous().movedim(-1, axis) if x.ndim > axis else x


def _expanded(axis):
    return lambda x: x.narrow(axis, 0, 1).contiguous().expand_as(x) if x.numel() > 1 else x


def _transposed(x):
    axes = list(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "transposed": _transposed,
    "sliced": _sliced,
    "padded": _padded,
    "channels_last": _innermost(1),
    "outputs_last": _innermost(2),
    "expanded_first": _expanded(0),
    "expanded_last": _expanded(-1),
}


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def normal(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=F64)


def assert_close(found, expected, tolerance=TOLERANCE[F64]):
    for x, y in zip(as_tuple(found), as_tuple(expected), strict=True):
        assert x.shape == y.shape
        if y.numel():
            x, y = x.detach().cpu(), y.detach().cpu()
            error, largest = (x - y).abs_().max().item(), y.abs().max().item()
            assert error <= tolerance * max(1.0, largest)


def _bits(x):
    return x.detach().view(torch.int32 if x.dtype == F32 else torch.int64)


def _arrange(case, inputs, layout):
    """A factor cannot be expanded and stay a factor."""
    keep = int(case.triangular and layout.startswith("expanded"))
    return [*inputs[:keep], *map(LAYOUTS[layout], inputs[keep:])]


@cache
def _problem(case, precision, layout):
    """Inputs and output gradients, rounded to their dtypes, and the oracle's answers for them."""
    randn = normal(0)
    drawn = _arrange(case, case.draw(randn), layout)
    inputs = [x.to(precision.first if i < 2 else precision.second) for i, x in enumerate(drawn)]
    exact = [x.double().clone().requires_grad_() for x in inputs]
    outputs = as_tuple(case.oracle(*exact))
    grads = [LAYOUTS[layout](randn(*y.shape)).to(precision.products) for y in outputs]
    gradients = torch.autograd.grad(
        outputs, exact, [grad.double() for grad in grads], materialize_grads=True
    )
    return inputs, grads, [y.detach() for y in outputs], gradients


def check(case, form, precision, layout="contiguous", repeat=False):
    """Hold a form's outputs and gradients to the oracle's, and a `repeat` to the very same bits."""
    inputs, grads, expected_outputs, expected_gradients = _problem(case, precision, layout)
    inputs = [x.to(form.device, copy=True) for x in inputs]
    if case.triangular:
        inputs[0].masked_fill_(torch.ones_like(inputs[0], dtype=torch.bool).triu(1), torch.nan)
    inputs = [x.requires_grad_() for x in _arrange(case, inputs, layout)]
    grads = [LAYOUTS[layout](grad.to(form.device)) for grad in grads]
    before = [_bits(x).clone() for x in (*inputs, *grads)]

    def run():
        with form.use():
            outputs = as_tuple(case.op(*inputs, dtype=precision.products))
            return outputs, torch.autograd.grad(outputs, inputs, grads, materialize_grads=True)

    outputs, gradients = run()
    if repeat:
        assert all(map(torch.equal, outputs + gradients, sum(run(), ())))
    assert all(map(torch.equal, map(_bits, (*inputs, *grads)), before)), "an input was changed"
    dtype = F64 if case.sums else precision.products
    assert all(y.dtype == dtype and y.is_contiguous() for y in outputs)
    assert_close(outputs, expected_outputs, TOLERANCE[F64 if case.widens else precision.products])
    for found, expected in zip(gradients, expected_gradients, strict=True):
        assert_close(found, expected, max(TOLERANCE[found.dtype], TOLERANCE[precision.products]))
    return (*outputs, *gradients)
