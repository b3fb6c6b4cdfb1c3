import platform
import time

import pytest
import torch

from pylla.bench import measure
from pylla.bench.measure import Settings


@pytest.mark.parametrize(("rounds", "median"), [(1, 0.5), (2, 0.3), (3, 0.2)])
def test_each_step_is_timed_in_the_median_round(rounds, median, monkeypatch):
    now, durations = [0.0], iter([0.5, 0.1, 0.2])

    def first():
        now[0] += (duration := next(durations))
        return duration

    def second(duration):
        now[0] += 2 * duration

    monkeypatch.setattr(measure, "perf_counter", lambda: now[0])
    found = measure.median(first, second, settings=Settings(), least=rounds)
    assert found == pytest.approx([median, 2 * median])


def test_settling_waits_until_every_thread_runs(monkeypatch):
    wall, cpu, shares = [0.0], [0.0], iter([0.5, 0.5, 0.95, *[0.5] * 9])

    def second(*_, **__):
        wall[0] += 1
        cpu[0] += next(shares) * torch.get_num_threads()

    monkeypatch.setattr(measure, "rounds", second)
    monkeypatch.setattr(measure, "perf_counter", lambda: wall[0])
    monkeypatch.setattr(measure, "process_time", lambda: cpu[0])
    assert measure.settle() == pytest.approx(0.95)
    assert measure.settle() == pytest.approx(0.5)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="resident memory needs glibc")
def test_peak_memory_sees_a_temporary_that_an_earlier_call_freed(device):
    def run():
        return torch.ones(5_000_000, device=device).sum()

    run(), run()
    assert measure.peak_memory(run, device) == pytest.approx(20e6, rel=0.25)


def test_a_time_limit_gets_past_code_that_catches_exceptions():
    def stubborn():
        try:
            time.sleep(30)
        except Exception:
            return

    with pytest.raises(measure.OutOfTime), measure.time_limit(0.01):
        stubborn()


@pytest.mark.parametrize("inner_seconds", [0, 0.1])
def test_enclosing_time_limit_survives_an_inner_one(inner_seconds):
    def sleep_in_and_after_inner_limit():
        with measure.time_limit(10):
            time.sleep(inner_seconds)
        time.sleep(5)

    with pytest.raises(measure.OutOfTime), measure.time_limit(0.05):
        sleep_in_and_after_inner_limit()


@pytest.mark.parametrize(
    "configure",
    [
        lambda: None,
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
    ids=["default", "inherited", "explicit", "legacy"],
)
def test_cublas_precision_is_restored_with_its_inheritance(configure):
    matmul, onednn_matmul = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul

    def read_settings(precision):
        """Configure torch, optionally run a block, and read the settings under two root values."""
        try:
            configure()
            if precision:
                with measure.use_cublas_precision(precision):
                    assert matmul.fp32_precision == precision
            settings = [matmul.fp32_precision, onednn_matmul.fp32_precision]
            torch.backends.fp32_precision = "ieee"
            return [*settings, matmul.fp32_precision]
        finally:
            torch.set_float32_matmul_precision("highest")
            for owner in torch.backends, matmul, onednn_matmul:
                owner.fp32_precision = "none"

    assert read_settings("ieee") == read_settings("tf32") == read_settings(None)
