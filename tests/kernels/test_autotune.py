"""The default form of each device, and the choice among candidates on a GPU."""

import sys
from functools import partial

import kernel_cases as cases
import pytest
import torch
from kernel_checks import F64, as_tuple, assert_close, normal
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pylla import kernels
from pylla.kernels import _autotune, _forms, _op
from pylla.kernels.form_block import cpp as form_block_cpp

CUDA = torch.device("cuda", 0)


@pytest.fixture
def uncached_triton_support():
    _forms._supports_triton.cache_clear()
    yield
    _forms._supports_triton.cache_clear()


@pytest.mark.usefixtures("uncached_triton_support")
@pytest.mark.parametrize(
    ("platform", "expected"),
    [("ampere", "triton"), ("turing", "reference"), ("rocm", "reference"), ("bare", "reference")],
)
def test_default_form_of_a_gpu(platform, expected, monkeypatch):
    pytest.importorskip("triton")
    capability = (7, 5) if platform == "turing" else (8, 6)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", "7.0" if platform == "rocm" else None)
    if platform == "bare":
        monkeypatch.setitem(sys.modules, "triton", None)
    assert _forms.form_for(CUDA) == expected


def test_overlapping_blocks_restore_the_default_form():
    cpu, narrowest = torch.device("cpu"), kernels.instruction_sets()[-1]
    first, second = kernels.use("triton", narrowest), kernels.use("reference")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert _forms.form_for(cpu) == "reference"
    second.__exit__(None, None, None)
    assert _forms.form_for(cpu) == "cpp"
    assert _forms.native.selected_instruction_set() == kernels.instruction_sets()[0]


class Clock:
    """Stands in for the card: a call takes the time that the code which it runs adds here."""

    def __init__(self):
        self.time, self.measurement_count = 0, 0

    def advance(self, seconds):
        self.time += seconds
        return seconds

    def measure_latency(self, run, device):
        start, self.measurement_count = self.time, self.measurement_count + 1
        run()
        return self.time - start


@pytest.fixture
def clock(monkeypatch, tmp_path):
    clock = Clock()
    monkeypatch.setenv("PYLLA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_autotune, "_choices", {})
    monkeypatch.setattr(_autotune, "_can_time", lambda device: True)
    monkeypatch.setattr(_autotune, "_describe_platform", lambda device: "a card")
    monkeypatch.setattr(_autotune, "_measure_latency", clock.measure_latency)
    torch.use_deterministic_algorithms(False)
    return clock


def is_timed(clock, size=64):
    """Whether selecting among three candidates, of which 1 is the fastest, timed any."""
    count = clock.measurement_count
    assert _autotune.run_fastest("job", [torch.ones(size)], (3, 1, 2), clock.advance) == 1
    return clock.measurement_count > count


def test_a_choice_serves_sizes_within_a_power_of_two(clock):
    assert [is_timed(clock, size) for size in (64, 127, 128, 64)] == [True, False, True, False]


def test_a_choice_is_stored_for_each_card(clock, monkeypatch):
    assert is_timed(clock)
    _autotune._choices.clear()
    assert not is_timed(clock)
    _autotune._choices.clear()
    monkeypatch.setattr(_autotune, "_describe_platform", lambda device: "another card")
    assert is_timed(clock)


@pytest.mark.parametrize("content", [b"", b"7", b"\xff\xfe"])
def test_a_corrupt_choice_is_measured_again(clock, content, tmp_path):
    assert is_timed(clock)
    (path,) = (tmp_path / "autotune").iterdir()
    path.write_bytes(content)
    _autotune._choices.clear()
    assert is_timed(clock)
    assert path.read_text() == "1"


def test_an_unwritable_cache_is_no_error(clock, tmp_path):
    (tmp_path / "autotune").write_text("a file")
    assert [is_timed(clock), is_timed(clock)] == [True, False]


def test_deterministic_mode_takes_the_first_candidate(clock):
    assert is_timed(clock)
    torch.use_deterministic_algorithms(True)
    assert _autotune.run_fastest("job", [torch.ones(64)], (3, 1, 2), clock.advance) == 3


def test_a_candidate_that_runs_out_of_memory_is_dropped(clock, tmp_path):
    def run(seconds):
        if seconds == 1:
            raise torch.OutOfMemoryError
        return clock.advance(seconds)

    assert _autotune.run_fastest("job", [torch.ones(1)], (3, 1, 2), run) == 2
    assert not list(tmp_path.iterdir())


@pytest.fixture
def run_forms(clock, monkeypatch):
    """Make Triton the default, with C++ standing in for it and `costs` as each form's time."""
    costs, calls, load = {}, [], _op._load.__wrapped__

    def load_timed(package, form, name):
        def run(*args):
            calls.append(form)
            clock.advance(costs.get(name, costs[form]))
            return load(package, form.replace("triton", "cpp"), name)(*args)

        return run

    monkeypatch.setattr(_op, "_load", load_timed)
    monkeypatch.setattr(_op, "form_for", lambda device: "triton")

    def run_forms(function, **seconds):
        """The forms that a warm call runs, and its result."""
        costs.update(seconds)
        function()
        calls.clear()
        result = function()
        return set(calls), result

    return run_forms


@pytest.mark.parametrize("faster", ["triton", "reference"])
@pytest.mark.parametrize("case", cases.TINY, ids=str)
def test_the_faster_form_runs(case, faster, run_forms):
    inputs = case.draw(normal(0))
    seconds = {"triton": 2, "reference": 2} | {faster: 1}
    forms, actual = run_forms(lambda: case.op(*inputs, dtype=F64), **seconds)
    assert forms == {faster}
    assert_close(actual, case.oracle(*inputs))
    assert all(y.is_contiguous() for y in as_tuple(actual))


@pytest.mark.parametrize(("backward_seconds", "expected"), [(1, "triton"), (9, "reference")])
def test_the_backward_pass_counts_in_the_choice(backward_seconds, expected, run_forms):
    case = cases.self_gram(2, 3, cases.MIXED)
    inputs = [x.requires_grad_() for x in case.draw(normal(0))]

    def compute_gradients():
        # A checkpoint rejects a second forward pass that saves other tensors than the first.
        gram = checkpoint(lambda *x: case.op(*x, dtype=F64), *inputs, use_reentrant=False)
        return torch.autograd.grad(gram.sum(), inputs)

    seconds = {"triton": 1, "reference": 5, "self_gram_backward": backward_seconds}
    forms, actual = run_forms(compute_gradients, **seconds)
    assert forms == {expected}
    assert_close(actual, torch.autograd.grad(case.oracle(*inputs).sum(), inputs))


def test_a_selective_checkpoint_does_not_replay_timed_products(run_forms):
    case, weights = cases.cross_gram((2, 2), (2, 2), [(1, 0, 4)]), normal(1)(4, 4)
    inputs = [x.requires_grad_() for x in case.draw(normal(0))]
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    gradients = []

    def compute_loss(op, *inputs):
        return (op(*inputs).reshape(4, 4) @ weights).sin().sum()

    def differentiate():
        op = partial(case.op, dtype=F64)
        loss = checkpoint(compute_loss, op, *inputs, use_reentrant=False, context_fn=contexts)
        gradients.extend(torch.autograd.grad(loss, inputs[1]))

    run_forms(differentiate, triton=1, reference=2)
    assert_close(gradients[0], torch.autograd.grad(compute_loss(case.oracle, *inputs), inputs[1]))


def test_the_reference_is_not_recorded_under_autocast(run_forms):
    case = cases.form_block(2, 2, 4, 2, (5,), (2,))
    inputs = [x.float().requires_grad_() for x in case.draw(normal(0))]

    def differentiate():
        with torch.autocast("cpu"):
            return torch.autograd.grad(case.op(*inputs, dtype=None).mul_(2).sum(), inputs)

    expected = torch.autograd.grad(2 * case.oracle(*inputs).sum(), inputs)
    assert_close(run_forms(differentiate, triton=2, reference=1)[1], expected, 1e-5)


def test_a_reference_that_saves_large_intermediates_is_not_recorded(run_forms, monkeypatch):
    monkeypatch.setattr("pylla.kernels._chunks._CPU_SCRATCH_SIZE", 100)
    a, g = torch.randn(20, 64, 1, requires_grad=True), torch.randn(20, 2, 64, 1)
    total = run_forms(lambda: kernels.squared_sum(a, g), triton=2, reference=1)[1]
    assert type(total.grad_fn).__name__ == "FunctionBackward"


@pytest.mark.parametrize("error", [torch.nan, 1.0])
@pytest.mark.parametrize("function", ["form_block", "form_block_grad_a"])
def test_a_form_that_disagrees_with_the_reference_is_dropped(
    function, error, run_forms, monkeypatch
):
    case, correct = cases.form_block(2, 2, 4, 2, (5,), (2,)), getattr(form_block_cpp, function)
    inputs = [x.requires_grad_() for x in case.draw(normal(0))]

    def corrupt_one_entry(*args):
        correct(*args)
        args[-1].view(-1)[-1] += error

    def differentiate(op):
        return (block := op(*inputs)), *torch.autograd.grad(block.sum(), inputs)

    monkeypatch.setattr(form_block_cpp, function, corrupt_one_entry)
    op = partial(case.op, dtype=F64)
    actual = run_forms(lambda: differentiate(op), triton=1, reference=9)[1]
    assert_close(actual, differentiate(case.oracle))


def test_a_forced_form_is_not_replaced(run_forms):
    with kernels.use("triton"):
        forms, _ = run_forms(lambda: kernels.decoupled_kl(torch.eye(2)), triton=2, reference=1)
    assert forms == {"triton"}


def test_a_reference_with_large_intermediates_is_no_candidate(run_forms):
    case = cases.cross_gram((30, 3), None, [(30, 2, 2)])
    inputs = case.draw(normal(0))
    assert run_forms(lambda: case.op(*inputs, dtype=F64), triton=2, reference=1)[0] == {"triton"}
