"""The paths that only the Triton forms have: layouts, chunks, splits and tuning candidates."""

import kernel_cases as cases
import pytest
import torch
from kernel_checks import DOUBLE, F64, SINGLE, TRITON, as_tuple, check, normal

from pylla.kernels import _autotune

pytest.importorskip("triton")

# Puts the device in a test's name, by which `make gpu` chooses tests.
pytestmark = pytest.mark.parametrize("form", TRITON, ids=str)

BLOCK_OPS = cases.form_block, cases.squared_sum, cases.weighted_squares, cases.squared_norms


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "outputs_last"])
@pytest.mark.parametrize(
    "case",
    [
        *(op(2, 3, 8, 12, (36,), (1,)) for op in BLOCK_OPS),
        cases.form_block(2, 2, 8, 8, (5, 5), (3, 3), groups=2),
        cases.form_block(1, 2, 5, 10, (5, 6), (4, 3), groups=5),
        cases.weighted_squares(2, 2, 4, 4, (3, 3), (1, 1), groups=4),
        cases.squared_norms(1, 2, 136, 132, (68,), (1,)),
        cases.squared_norms(3, 2, 9, 5, (1,), (1,)),
        cases.factor_moments(2, 24, (36,), (1,), groups=2),
        cases.cross_gram((3, 2), None, [(4, 3, 2), (1, 0, 3)]),
        cases.cross_gram((3, 1), (2, 1), [(5, 3, 2)]),
    ],
    ids=str,
)
def test_both_memory_formats(case, layout, form):
    check(case, form, SINGLE, layout)


@pytest.mark.parametrize(
    "case",
    [
        cases.cross_gram((5, 4), (3, 2), cases.MIXED),
        cases.cross_gram((5, 2), None, [*cases.MIXED, (1, 0, 70)]),
        cases.self_gram(2, 3, [*cases.MIXED, (1, 0, 35)]),
        cases.self_gram(2, 3, [(1, 0, 35)]),
        cases.self_gram(2, 1, [(1, 259, 3), (1, 3, 259)], diagonal=True),
        *(op(5, 2, 2, 3, (36,), (2,)) for op in BLOCK_OPS),
        *(op(5, 2, 4, 3, (36,), (1,)) for op in BLOCK_OPS),
        cases.squared_norms(3, 1, 40, 40, (4,), (2,)),
        cases.factor_moments(5, 12, (75,), (1,)),
        cases.outer_sum(37, 2, [(1, 3, 4), (1, 0, 5), (1, 5, 2)]),
        cases.gp_posterior(3, 2, 67),
        cases.gp_posterior(2, 13, 48, diagonal=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("precision", [SINGLE, DOUBLE], ids=str)
def test_paths_of_large_problems(case, precision, form, monkeypatch):
    """Under small limits a small problem runs in chunks, bands, splits and panels."""
    limits = {
        "_chunks._CPU_SCRATCH_SIZE": 40,
        "_chunks._GPU_SCRATCH_SIZE": 40,
        "_library._PANEL_WIDTH": 16,
        "_library._MIN_SPLIT_DEPTH": 16,
        "_triton.TARGET_PROGRAM_COUNT": 2,
        "_triton_rows._DENSE_TERM_WIDTH": 4,
    }
    for name, value in limits.items():
        monkeypatch.setattr(f"pylla.kernels.{name}", value)
    check(case, form, precision)


@pytest.mark.parametrize(
    "case",
    [
        cases.form_block(1, 2, 33, 35, (3,), (1,)),
        cases.squared_sum(2, 2, 35, 33, (3,), (1,)),
        cases.weighted_squares(2, 2, 35, 33, (3,), (1,)),
        cases.factor_moments(3, 200, (700,), (1,)),
        cases.factor_moments(2, 24, (4, 5), (2, 2), groups=2),
        cases.outer_sum(601, 2, [(1, 8, 2), (1, 0, 195)]),
        cases.gp_posterior(2, 3, 131),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_other_candidates(case, layout, form, monkeypatch):
    selected = []

    def select_last(key, candidates, run, device):
        selected.append(candidates[-1])
        return candidates[-1]

    monkeypatch.setattr(_autotune, "_load_or_measure", select_last)
    monkeypatch.setattr(_autotune, "_can_time", lambda device: True)
    monkeypatch.setattr(_autotune, "_choices", {})
    torch.use_deterministic_algorithms(False)
    check(case, form, SINGLE, layout)
    assert selected


@pytest.mark.parametrize("case", [*cases.FAR, cases.decoupled_kl(2)], ids=str)
def test_no_op_waits_for_the_device(case, form):
    """A value reaches the host through one of these operations, or a copy, which CUDA reports."""
    inputs = [x.to(form.device).requires_grad_() for x in case.draw(normal(0))]

    def run():
        with form.use():
            sum(y.sum() for y in as_tuple(case.op(*inputs, dtype=F64))).backward()

    run()  # compiles, and copies the index tables to the card
    if form.interpreted:
        with torch.autograd.profiler.profile() as profile:
            run()
        called = {event.name for event in profile.function_events}
        assert "aten::new_empty" in called
        assert not called & {"aten::item", "aten::nonzero", "aten::_linalg_check_errors"}
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
