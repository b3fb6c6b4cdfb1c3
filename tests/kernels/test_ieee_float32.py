"""The IEEE override of torch's float32 settings. The settings exist in builds without CUDA too."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import torch
from float32_settings import CONFIGURATIONS, get_operator_precisions, get_settings, use_settings

from pylla.kernels._precision import suspend_ieee_float32, use_ieee_float32

CUDA = torch.device("cuda")


def is_ieee(backend="cuda"):
    return set(get_operator_precisions(backend)) <= {"ieee", "none"}


@pytest.fixture(params=CONFIGURATIONS)
def expected(request):
    with use_settings(request.param):
        yield get_settings()


@pytest.mark.parametrize(("device_type", "backend"), [("cuda", "cuda"), ("cpu", "mkldnn")])
def test_operators_are_ieee_and_settings_are_restored(expected, device_type, backend):
    with suppress(KeyError), use_ieee_float32(torch.device(device_type)):
        assert is_ieee(backend)
        raise KeyError
    assert get_settings() == expected


def test_the_initial_settings_are_restored():
    """From torch 2.13 no setter can produce them, so this needs a new process."""
    source = f"""if True:
        import sys, torch
        sys.path[:0] = {sys.path!r}
        from float32_settings import get_settings
        from pylla.kernels._precision import use_ieee_float32
        expected = get_settings()
        with use_ieee_float32(torch.device("cuda")):
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
            assert torch.backends.cudnn.allow_tf32
        assert get_settings() == expected
    """
    subprocess.run([sys.executable, "-P", "-c", source], check=True, timeout=120)


def test_legacy_matmul_getters_work_within_a_block():
    with use_settings("medium"), use_ieee_float32(CUDA):
        assert torch.get_float32_matmul_precision() == "highest"
        assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("flags_enter_first", [False, True])
@pytest.mark.parametrize("flags_exit_first", [False, True])
def test_cudnn_flags_may_overlap_a_block(flags_enter_first, flags_exit_first):
    with use_settings("high"):
        expected, flags, block = get_settings(), ExitStack(), ExitStack()
        with flags, block:
            if not flags_enter_first:
                block.enter_context(use_ieee_float32(CUDA))
            flags.enter_context(torch.backends.cudnn.flags(allow_tf32=not flags_enter_first))
            block.enter_context(use_ieee_float32(CUDA))
            assert is_ieee()
            assert not torch.backends.cudnn.enabled
            if flags_exit_first:
                flags.close()
                assert is_ieee()
        assert get_settings() == expected


def test_suspension_restores_the_settings_unless_another_thread_is_in_a_block():
    with use_settings("high"), ThreadPoolExecutor(1) as pool, ExitStack() as other:
        expected = get_settings()
        with use_ieee_float32(CUDA), use_ieee_float32(CUDA):
            with suspend_ieee_float32():
                assert get_settings() == expected
                pool.submit(other.enter_context, use_ieee_float32(CUDA)).result()
            with suspend_ieee_float32():
                assert is_ieee()
        assert is_ieee()
        pool.submit(other.close).result()
        assert get_settings() == expected


def test_concurrent_blocks():
    def count_violations(_):
        count = 0
        for _ in range(3000):
            with use_ieee_float32(CUDA):
                count += not is_ieee()
        return count

    with use_settings("high"), ThreadPoolExecutor(4) as pool:
        expected = get_settings()
        assert not any(pool.map(count_violations, range(4)))
        assert get_settings() == expected


def test_products_are_accurate_under_reduced_settings(device):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(n, 64, 8, 8, generator=generator) for n in (32, 64))
    for compute in (torch.conv2d, lambda a, b: a.flatten(1) @ b.flatten(1).T):
        expected = compute(x.double(), weight.double())
        with use_settings("medium"), use_ieee_float32(device):
            actual = compute(x.to(device), weight.to(device)).cpu()
        assert (actual - expected).norm() < 2e-5 * expected.norm()
