"""What the ops promise besides their values: errors, structure, failure and the default form."""

import shutil
import subprocess
import sys
from pathlib import Path

import kernel_cases as cases
import pytest
import torch
from kernel_checks import (
    DOUBLE,
    F32,
    F64,
    FORMS,
    SINGLE,
    TOLERANCE,
    as_tuple,
    assert_close,
    check,
    normal,
)
from torch import ones

import pylla
from pylla import kernels
from pylla.kernels import (
    Segment,
    cross_gram,
    decoupled_kl,
    factor_moments,
    form_block,
    gp_posterior,
    langevin_step,
    nuts_step,
    outer_sum,
    self_gram,
    squared_norms,
    squared_sum,
    weighted_squares,
)
from pylla.kernels.nuts_step.layout import Trees

each_form = pytest.mark.parametrize("form", FORMS, ids=str)

A, G, LAYER = ones(2, 3), ones(2, 5, 4), [Segment(1, 3, 4)]
IMAGE, GRADS = ones(2, 4, 5), ones(2, 1, 6, 5)

BAD_CALLS = [
    (TypeError, "float32 or float64", lambda: cross_gram(A.long(), G.long(), None, None, LAYER)),
    (TypeError, "one dtype", lambda: cross_gram(A, G, A.double(), G, LAYER)),
    (TypeError, "multiplies in", lambda: cross_gram(A, G, A, G, LAYER, torch.bfloat16)),
    (ValueError, "both of a2 and g2", lambda: cross_gram(A, G, A, None, LAYER)),
    (ValueError, "at least one segment", lambda: cross_gram(A, G, A, G, [])),
    (ValueError, "segments need", lambda: cross_gram(A, G, A[:1], G, LAYER)),
    (ValueError, "segments need", lambda: cross_gram(A, G, A, G[..., :3], LAYER)),
    (ValueError, "one device", lambda: cross_gram(A, G, A.to("meta"), G.to("meta"), LAYER)),
    (ValueError, "segments need", lambda: self_gram(A, G[:, 0], LAYER)),
    (ValueError, "a segment needs", lambda: self_gram(A[:, :0], G, [Segment(2, 0, 2)])),
    (ValueError, "a segment needs", lambda: self_gram(A, G, [*LAYER, Segment(0, 1, 1)])),
    (TypeError, "a list of Segment", lambda: self_gram(A, G, LAYER[0])),
    (TypeError, "a list of Segment", lambda: self_gram(A, G, [(1,), (3, 4)])),
    (RuntimeError, "'kernel_size'", lambda: form_block(IMAGE, GRADS, 1)),
    (TypeError, "one dtype", lambda: form_block(IMAGE, GRADS.double())),
    (ValueError, "1 to 3 axes", lambda: form_block(IMAGE, GRADS, (1, 1))),
    (ValueError, r"positive.*\[0\]", lambda: form_block(IMAGE, GRADS, stride=(0,))),
    (ValueError, "gives positions", lambda: form_block(IMAGE, GRADS, (2,))),
    (ValueError, "gives positions", lambda: form_block(IMAGE[:1], GRADS)),
    (ValueError, "do not divide", lambda: form_block(IMAGE, GRADS, groups=4)),
    (TypeError, "one dtype", lambda: squared_sum(IMAGE, GRADS.double())),
    (ValueError, "gives positions", lambda: squared_sum(IMAGE, GRADS[:, 0])),
    (TypeError, "float32 weights", lambda: weighted_squares(IMAGE, GRADS, ones(6, 4).double())),
    (ValueError, r"\[O, I\] = \[6, 4\]", lambda: weighted_squares(IMAGE, GRADS, ones(4, 6))),
    (ValueError, "one device", lambda: weighted_squares(IMAGE, GRADS, ones(6, 4, device="meta"))),
    (ValueError, "gives positions", lambda: squared_norms(IMAGE, GRADS[:, 0])),
    (TypeError, "float32 or float64", lambda: factor_moments(IMAGE.int())),
    (ValueError, "1 to 3 axes", lambda: factor_moments(A)),
    (ValueError, "does not fit", lambda: factor_moments(IMAGE, (3,), dilation=(3,))),
    (ValueError, "do not divide", lambda: factor_moments(IMAGE, groups=3)),
    (ValueError, "segments need", lambda: outer_sum(A[:1], G, LAYER)),
    (ValueError, "needs T = 1", lambda: outer_sum(A[:, :2], G, [Segment(2, 1, 2)])),
    (TypeError, "one dtype", lambda: gp_posterior(ones(4, 4).double(), G, ones(2, 5))),
    (ValueError, "needs chol", lambda: gp_posterior(ones(3, 3), G, ones(2, 5))),
    (ValueError, "needs chol", lambda: gp_posterior(ones(4, 4), G, ones(2, 5, 4))),
    (ValueError, "needs chol", lambda: gp_posterior(ones(3, 3), A, ones(2))),
    (TypeError, "float32 or float64", lambda: decoupled_kl(ones(2, 2).long())),
    (TypeError, "takes float32 or float64", lambda: decoupled_kl(ones(2, 2).half())),
    (TypeError, "one dtype", lambda: form_block(IMAGE.half(), GRADS.double())),
    (ValueError, "square matrix", lambda: decoupled_kl(A)),
]


@each_form
@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS)
def test_bad_arguments_are_refused(error, message, call, form):
    with form.use(), pytest.raises(error, match=message):
        call()


def test_unknown_form_is_refused():
    with pytest.raises(ValueError, match="form must be one of"), kernels.use("fortran"):
        pass


@each_form
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # the interpreter computes in NumPy
@pytest.mark.parametrize(
    ("M", "at", "dtype"), [(1, 0, F32), (5, 2, F64), (70, 0, F64), (70, 69, F32)]
)
@pytest.mark.parametrize("entry", [-3.0, -1.0, torch.nan], ids=["indefinite", "singular", "nan"])
def test_kl_and_all_that_follows_is_nan_unless_positive_definite(entry, M, at, dtype, form):
    inner = torch.eye(M, dtype=dtype, device=form.device)
    inner[at, at] = entry
    cross = inner.new_ones(1, 1, M)
    with form.use():
        kl, chol = decoupled_kl(inner.requires_grad_())
        assert kl.isnan()
        assert gp_posterior(chol, cross, cross[..., 0]).isnan()
        assert torch.autograd.grad(kl, inner)[0].diagonal().isnan().all()


@each_form
@pytest.mark.parametrize("case", cases.TINY, ids=str)
def test_autocast_costs_no_precision(case, form):
    inputs = [x.to(form.device, F32) for x in case.draw(normal(0))]
    with form.use(), torch.autocast(form.device), torch.inference_mode():
        found = case.op(*inputs, dtype=F32)
    assert_close(found, case.oracle(*(x.cpu().double() for x in inputs)), TOLERANCE[F32])
    if form.name != "reference":  # whose backward pass is torch's own
        with torch.autocast(form.device):
            check(case, form, SINGLE)


@each_form
@pytest.mark.parametrize("chains", [0, 2])
def test_a_nuts_step_carries_no_gradient(chains, form):
    x = ones(chains, 3, device=form.device, requires_grad=True)
    trees, key = Trees.start(x, ones(chains), 2, 1), torch.tensor(1, device=form.device)
    with form.use():
        moved = nuts_step(x, x.sum(1), -x, trees, key)
    assert moved.shape == x.shape
    assert not any(y.requires_grad for y in (moved, *trees))


@each_form
def test_a_slow_decay_keeps_its_digits(form):
    x, key = ones(1, 2, device=form.device), torch.tensor(1, device=form.device)
    with form.use():
        squares = langevin_step("psgld", x, x, 0 * x, key, 0.1, decay=1 - 1e-6)[1]
    assert_close(squares * 1e6, x, 1e-6)


def test_sources_without_the_extension_name_the_way_out(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(pylla.__file__).parent, tmp_path / "pylla", ignore=unbuilt)
    # Only this copy, whatever is installed.
    program = (
        "import sys, types; package = sys.modules['pylla'] = types.ModuleType('pylla');"
        "package.__path__ = ['pylla'];"
        "sys.meta_path[:] = [f for f in sys.meta_path if isinstance(f, type)];"
        "import pylla.kernels"
    )
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    last = ran.stderr.decode().splitlines()[-1]
    assert "extension is not built" in last
    assert f"{sys.executable} -m pip install ." in last


@each_form
@pytest.mark.parametrize(("M", "noise", "tolerance"), [(96, 1e-6, 1e-5), (400, 1e-10, 2e-3)])
def test_small_variances_survive_an_ill_conditioned_factor(M, noise, tolerance, form):
    """A smooth process observed densely leaves variances near a tenth of the noise's."""
    x = torch.linspace(0, 6, M + 7, dtype=F64)
    covariance, seen, unseen = (-((x[:, None] - x) ** 2) / 2).exp(), slice(0, -7), slice(-50, -10)
    chol = torch.linalg.cholesky(covariance[seen, seen] + noise * torch.eye(M, dtype=F64))
    cross = covariance[unseen, seen]
    expected = 1 - torch.linalg.vecdot(cross, torch.cholesky_solve(cross.T, chol).T)[:, None]
    inputs = (chol, cross[:, None], torch.ones_like(expected))
    with form.use():
        found = gp_posterior(*(x.to(form.device) for x in inputs))
    torch.testing.assert_close(found.cpu(), expected, rtol=tolerance, atol=0)


@each_form
def test_kl_factor_is_zero_above_the_diagonal(form):
    chol = check(cases.decoupled_kl(67), form, SINGLE)[1]
    assert torch.equal(chol, chol.tril())


@pytest.mark.parametrize("form", [form for form in FORMS if form.name != "reference"], ids=str)
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_symmetric_gram_is_exactly_symmetric(dtype, form):
    case = cases.cross_gram((7, 10), None, cases.MIXED)
    with form.use():
        gram = case.op(*(x.to(form.device, dtype) for x in case.draw(normal(0))), dtype=dtype)
    assert torch.equal(gram, gram.permute(2, 3, 0, 1))


@pytest.mark.parametrize("form", [form for form in FORMS if form.name != "reference"], ids=str)
@pytest.mark.parametrize(
    "case",
    [cases.factor_moments(2, 67, (19,), (1,)), cases.outer_sum(19, 2, [(1, 5, 3), (1, 0, 67)])],
    ids=str,
)
def test_sums_are_exactly_symmetric(case, form):
    total = check(case, form, DOUBLE)[0]
    assert torch.equal(total, total.mT)


@each_form
@pytest.mark.parametrize(("channels", "T"), [(3, 0), (0, 3)])
def test_an_empty_axis_sums_to_zero(channels, T, form):
    a, g = ones(2, channels, T, device=form.device), ones(2, 1, 4, T, device=form.device)
    with form.use():
        assert_close(factor_moments(a), torch.zeros(1, channels, channels))
        assert_close(squared_sum(a, g), torch.zeros(4, channels))
        assert_close(weighted_squares(a, g, a.new_ones(4, channels)), torch.zeros(2, 1))
        assert_close(squared_norms(a, g), torch.zeros(2, 1))
        assert_close(form_block(a, g), torch.zeros(2, 1, 4, channels))


@pytest.mark.parametrize("form", [form for form in FORMS if not form.interpreted], ids=str)
def test_squared_sum_of_many_examples_keeps_its_accuracy(form):
    """A running float32 sum of these equal terms would be 0.1% off."""
    a = torch.tensor(0.3, device=form.device).expand(100_000, 1, 1)
    with form.use():
        total = squared_sum(a, a[:, None])
    assert total.item() == pytest.approx(len(a) * 0.3**4, rel=2e-6)


@each_form
@pytest.mark.parametrize(
    "case",
    [case for case in cases.TINY if not (case.symmetric or case.sums or "symm" in case.name)],
    ids=str,
)
def test_nan_stays_with_its_example(case, form):
    inputs = [x.to(form.device) for x in case.draw(normal(0))]
    inputs[1][1] = torch.nan
    with form.use():
        spoiled = case.op(*inputs, dtype=F64).isnan().flatten(1)
    assert spoiled[1].all()
    assert spoiled.sum() == spoiled[1].sum()


@pytest.mark.parametrize("case", cases.TINY, ids=str)
def test_default_is_the_compiled_form(case, device):
    inputs = [x.to(device).requires_grad_() for x in case.draw(normal(0))]
    entered = set()

    def record(frame, event, _):
        if event == "call":
            entered.add((frame.f_globals.get("__name__"), frame.f_code.co_name))

    previous = sys.getprofile()
    sys.setprofile(record)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            sum(y.sum() for y in as_tuple(case.op(*inputs, dtype=F64))).backward()
    finally:
        sys.setprofile(previous)

    op = case.name.partition("-")[0]
    compiled = f"pylla.kernels.{op}.{'cpp' if device.type == 'cpu' else 'triton'}"
    assert (compiled, op) in entered
    if op in ("form_block", "squared_sum", "weighted_squares", "squared_norms", "factor_moments"):
        assert (compiled.replace(op, "form_block"), "form_block_grad_a") in entered
    elif op != "outer_sum":  # its backward pass is one library product
        assert (compiled, f"{op}_backward") in entered
    if device.type == "cpu":
        assert (f"pylla.kernels.{op}.reference", op) not in entered
