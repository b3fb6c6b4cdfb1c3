from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pylla.bench import op_cases, ops
from pylla.bench.measure import Settings
from pylla.bench.oracle import WrongResult
from pylla.kernels import Segment

MIXED = [Segment(1, 5, 3), Segment(1, 0, 7), Segment(2, 9, 8)]
CASES = {
    "cross_gram": op_cases.cross_gram(29, 2, (3, 3), MIXED),
    "symmetric": op_cases.cross_gram(13, 2, None, MIXED, torch.float32),
    "self_gram": op_cases.self_gram(14, 3, MIXED, False),
    "diagonal": op_cases.self_gram(5, 3, MIXED, True),
    "form_block": op_cases.shared("form_block", 3, 2, 4, 6, (5, 6), 3, groups=2),
    "squared_sum": op_cases.shared("squared_sum", 3, 2, 4, 6, (64,)),
    "factor_moments": op_cases.shared("factor_moments", 3, 1, 4, 4, (5, 6), 3, groups=2),
    "outer_sum": op_cases.outer_sum(7, 2, [(9, 8), (8, 3)]),
    "gp_posterior": op_cases.gp_posterior(15, 2, 6),
    "decoupled_kl": op_cases.decoupled_kl(6),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def spoiled(case, change):
    def op(*inputs):
        result = case.op(*inputs)
        return (result[0], change(result[1])) if isinstance(result, tuple) else change(result)

    return replace(case, op=op)


@every_case
def test_the_check_passes_the_op_and_fails_a_wrong_last_row_or_gradient(case, device):
    def last_row(y):
        return torch.cat([y[:-1], 1.01 * y[-1:]])

    torch.manual_seed(0)
    inputs = case.draw(partial(torch.randn, device=device))
    ops.check(case, inputs)
    for change in last_row, lambda y: y * torch.nan:
        with pytest.raises(WrongResult, match="the result"):
            ops.check(spoiled(case, change), inputs)
    with pytest.raises(WrongResult, match="a gradient"):
        ops.check(spoiled(case, lambda y: y + 0.01 * (y - y.detach())), inputs)


@every_case
def test_backward_pass_is_timed_for_the_op_and_its_reference(case, device):
    peaks = {"float32": 1.0, "float64": 1.0, "bandwidth": 1.0}
    seconds, reference_seconds = ops.run(case, Settings(device, seconds=1e-4), peaks)["backward"]
    assert min(seconds, reference_seconds) > 0


@pytest.mark.parametrize("name", ["cross_gram", "symmetric", "factor_moments", "outer_sum"])
def test_useful_flops_are_no_more_than_torch_counts_in_the_dense_route(name):
    case = CASES[name]
    with FlopCounterMode(display=False) as counter:
        case.dense(*case.draw(torch.randn))
    assert 0 < case.flops < counter.get_total_flops()


def test_useful_flops_take_one_triangle():
    dense = [Segment(1, 0, 10)]
    assert op_cases.cross_gram(4, 1, (4, 1), dense).flops == 2 * 16 * 10
    assert op_cases.cross_gram(4, 1, None, dense).flops == 2 * 10 * 10
    assert op_cases.self_gram(5, 4, dense, False).flops == 2 * 5 * 10 * 10
    assert op_cases.shared("factor_moments", 2, 1, 4, 1, (7,)).flops == 2 * 10 * 14
    assert CASES["form_block"].flops == 2 * 3 * 2 * 6 * 18 * 12


def test_the_share_is_of_whichever_limit_binds():
    case, settings = CASES["gp_posterior"], Settings(seconds=1e-4)
    nbytes = 8 * (36 + 180 + 60 + 60)
    for peak, bandwidth, floor in [(1e3, 1e9, case.flops / 1e3), (1e9, 1e3, nbytes / 1e3)]:
        entry = ops.run(case, settings, {"float64": peak, "bandwidth": bandwidth})
        assert entry["share"] == pytest.approx(floor / entry["forward"][0])
