"""Time, peak memory, and the machine's roofline."""

import ctypes
import gc
import platform
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from math import isinf
from pathlib import Path
from time import perf_counter, process_time
from types import ModuleType
from typing import Any

import torch

from .. import kernels
from .results import Entry

# Seconds.
_LONG = 4.0
# Seconds in which the caller of an inner time limit leaves its `except` clause.
_ALARM_DELAY = 0.1
# GPU memory still allocated after a benchmark that justifies a full garbage collection.
_COLLECTED_BYTES = 2**30
# The share of its threads' time that a process gets on a machine with nothing else to do.
IDLE = 0.85


@dataclass(frozen=True)
class Settings:
    """What a run's cases share. The command line explains each.

    Attributes:
        is_warm_up: Whether the run only compiles pylla's kernels, and omits the baselines.
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    seconds: float = 0.3
    scale: float = 1.0
    data: Path | None = None
    backends: str = "fastest"
    peer_limit: float = 200.0
    is_warm_up: bool = False

    def rows(self, count: int) -> int:
        return max(1, round(count * self.scale))


class MissingPackage(Exception):
    """An optional package is not installed, so the benchmark is recorded as skipped."""


def import_optional(module_name: str) -> ModuleType:
    """Raise `MissingPackage` if the package is absent. A broken package raises its own error."""
    if find_spec(package := module_name.partition(".")[0]) is None:
        raise MissingPackage(f"{package} is not installed")
    return import_module(module_name)


def reset_device(device: torch.device) -> bool:
    """Release unused GPU memory. Return False if an error has invalidated the CUDA context."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
            if torch.cuda.memory_allocated(device) > _COLLECTED_BYTES:
                gc.collect()
            torch.cuda.empty_cache()
        except RuntimeError:
            return False
    return True


def read_clock(device: torch.device) -> float:
    """The time in seconds, once `device` has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()


def rounds(
    first: Callable[[], Any],
    *later: Callable[[Any], Any],
    device: torch.device,
    seconds: float,
    least: int = 1,
) -> list[list[float]]:
    """Each step's time in each round, fastest round first. A step takes the last one's result.

    Rounds go on until they have taken `seconds`, and there are `least` of them or two long ones.
    """
    found: list[list[float]] = []
    start = perf_counter()
    while True:
        before = read_clock(device)
        value = first()
        times = [(after := read_clock(device)) - before]
        for step in later:
            before, value = after, step(value)
            times.append((after := read_clock(device)) - before)
        found.append(times)
        del value
        enough = min(least, 2) if after - start > _LONG else least
        if len(found) >= enough and after - start >= seconds:
            return sorted(found, key=sum)


def median(*steps: Callable[..., Any], settings: Settings, least: int = 1) -> list[float]:
    """Each step's time in the median round, or its mean over the middle two."""
    seconds, least = (0, 1) if settings.is_warm_up else (settings.seconds, least)
    found = rounds(*steps, device=settings.device, seconds=seconds, least=least)
    middle = found[(len(found) - 1) // 2], found[len(found) // 2]
    return [(lower + upper) / 2 for lower, upper in zip(*middle, strict=True)]


def time_warm_call(call: Callable[[], Any], settings: Settings, least: int = 3) -> float:
    """The median time of `call`, after an untimed call that compiles and autotunes its kernels."""
    call()
    return median(call, settings=settings, least=least)[0]


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_memory(run: Callable[[], Any], device: torch.device) -> int | None:
    """The most bytes that a call holds at once, its result included. On CPU it needs glibc."""
    gc.collect(1)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    if platform.libc_ver()[0] != "glibc":
        return None
    # Resident pages, since torch's profiler does not see the C++ kernels' buffers. Free pages go
    # back to the system first, or the call could reuse them unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    held = run()
    peak = _status("VmHWM")
    del held
    return max(0, peak - before)


class OutOfTime(BaseException):
    """Not an `Exception`, which the interrupted code might catch."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` in the block, between two tensor operations, once it has run this long.

    If an enclosing limit expires during the block, it raises after the block.
    """
    if isinf(seconds):
        yield
        return

    def interrupt(*_: Any) -> None:
        raise OutOfTime

    previous, start = signal.signal(signal.SIGALRM, interrupt), perf_counter()
    enclosing_seconds, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        remaining = max(enclosing_seconds - (perf_counter() - start), _ALARM_DELAY)
        signal.setitimer(signal.ITIMER_REAL, remaining if enclosing_seconds else 0)
        signal.signal(signal.SIGALRM, previous)


def settle(patience: float = 8.0) -> float:
    """Wait until each of torch's threads has a core, and return the share of them that do.

    A new process's threads can share one core for seconds, which would halve the first figures.
    """
    x, start = torch.randn(2, 1024, 1024), perf_counter()
    while True:
        wall, cpu = perf_counter(), process_time()
        rounds(lambda: x[0] @ x[1], device=x.device, seconds=0.2)
        share = (process_time() - cpu) / (perf_counter() - wall) / torch.get_num_threads()
        if share >= IDLE or perf_counter() - start > patience:
            return share


def _best(run: Callable[[], Any], device: torch.device) -> float:
    return rounds(run, device=device, seconds=0.3, least=3)[0][0]


@contextmanager
def use_cublas_precision(precision: str) -> Iterator[None]:
    """Set the precision of cuBLAS's float32 products, "ieee" or "tf32", within the block."""
    matmul: Any = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        # The getter also returns inherited values, which must not become explicit ones.
        matmul.fp32_precision = "none"
        if matmul.fp32_precision != previous:
            matmul.fp32_precision = previous


def _peak_flops(dtype: torch.dtype, device: torch.device) -> float:
    """The best of the products at hand, since on some processors torch's is far from the peak."""
    cuda = device.type == "cuda"
    n = 6144 if cuda else 384 * round(2 * torch.get_num_threads() ** 0.5)
    x, y = torch.randn(2, n, 1, n, dtype=dtype, device=device)
    with use_cublas_precision("ieee"):
        seconds = [_best(lambda: x[:, 0] @ y[:, 0], device)]
    if not cuda:
        none, dense = x[:, 0, :0], [kernels.Segment(1, 0, n)]
        seconds.append(_best(lambda: kernels.cross_gram(none, x, none, y, dense), device))
    elif dtype == torch.float32:  # three TF32 products keep float32's accuracy
        with use_cublas_precision("tf32"):
            seconds.append(3 * _best(lambda: x[:, 0] @ y[:, 0], device))
    return 2 * n**3 / min(seconds)


def roofline(device: torch.device) -> Entry:
    """The peak FLOP/s in "float32" and "float64", and the "bandwidth" in bytes a second."""
    # Past the caches, and as fast as either a copy or a read goes.
    size = 2**28 if device.type == "cuda" else 2**25
    x, y = torch.ones(2, size, device=device)
    seconds = min(_best(lambda: y.copy_(x), device) / 2, _best(x.sum, device))
    peaks = {name: _peak_flops(getattr(torch, name), device) for name in ("float32", "float64")}
    return peaks | {"bandwidth": x.nbytes / seconds}
