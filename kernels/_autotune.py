"""The choice among equivalent implementations, by timing them on the user's card.

A choice serves all calls whose sizes lie within the same powers of two. It is stored on disk in a
file of its own, so that concurrent processes need no lock.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from importlib import import_module
from importlib.metadata import version
from math import inf
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

Candidate = TypeVar("Candidate", bound=Hashable)

_MAX_ROUNDS = 7
# Seconds of timing after which no further round starts.
_TIME_LIMIT = 0.03

_choices: dict[Hashable, Any] = {}


def _get_bucket(value: Any) -> Hashable:
    """The properties of an argument on which the fastest candidate depends."""
    if isinstance(value, Tensor):
        sizes = tuple(map(int.bit_length, value.shape))
        return value.dtype, sizes, value.stride()[-1:] == (1,), value.requires_grad
    return tuple(map(int.bit_length, value)) if isinstance(value, list | tuple) else value


def _can_time(device: torch.device) -> bool:
    """Timing synchronises with the device, which the capture of a CUDA graph forbids."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


@cache
def _describe_platform(device: torch.device) -> str:
    versions = torch.__version__, import_module("triton").__version__, version("pylla")
    return " ".join([torch.cuda.get_device_name(device), *versions])


def _get_cache_path(key: Hashable, device: torch.device) -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    directory = Path(os.environ.get("PYLLA_CACHE_DIR") or Path(user_cache, "pylla"))
    digest = sha256(f"{_describe_platform(device)} {key}".encode()).hexdigest()
    return directory / "autotune" / digest[:32]


def _measure_latency(run: Callable[[], Any], device: torch.device) -> float:
    """Seconds from the call until the device is idle, since a small op is bound by the host."""
    stream, event = torch.cuda.current_stream(device), torch.cuda.Event()
    stream.record_event(event).synchronize()
    start = perf_counter()
    run()
    stream.record_event(event).synchronize()
    return perf_counter() - start


def _is_close(actual: Tensor | None, expected: Tensor | None) -> bool:
    """Whether the difference is within 1% of the largest entry; false for NaN."""
    if actual is None or expected is None or not expected.numel():
        return True
    return bool((actual - expected).abs_().max() <= 0.01 * expected.abs().max())


def _list_usable(
    candidates: Sequence[Candidate], run: Callable[[Candidate], Any]
) -> list[Candidate]:
    """Those that fit in memory, and agree with the "reference" if that is among them.

    A compiler for a card that the tests have not seen can miscompile a kernel.
    """
    results = {}
    for candidate in candidates:
        with suppress(torch.OutOfMemoryError):
            results[candidate] = tree_leaves(run(candidate))
    expected = results.get(cast(Candidate, "reference"), ())
    return [
        candidate
        for candidate, actual in results.items()
        if actual is expected or all(map(_is_close, actual, expected))
    ]


def _measure_candidates(
    candidates: Sequence[Candidate], run: Callable[[Candidate], Any], device: torch.device
) -> dict[Candidate, float]:
    """The least latency of each usable candidate. The call that compiles it is not timed."""
    best, start = dict.fromkeys(_list_usable(candidates, run), inf), perf_counter()
    for _ in range(_MAX_ROUNDS):
        for candidate, latency in best.items():
            with suppress(torch.OutOfMemoryError):
                best[candidate] = min(latency, _measure_latency(partial(run, candidate), device))
        if perf_counter() - start > _TIME_LIMIT:
            break
    return best


def _load_or_measure(
    key: Hashable,
    candidates: Sequence[Candidate],
    run: Callable[[Candidate], Any],
    device: torch.device,
) -> Candidate:
    path = _get_cache_path(key, device)
    # Without a readable and writable cache, each process times the candidates again.
    with suppress(OSError):
        stored = path.read_bytes()
        for candidate in candidates:
            if repr(candidate).encode() == stored:
                return candidate
    # A selective checkpoint would replay the timed operators' results in place of the user's.
    with _disable_current_modes():
        latencies = _measure_candidates(candidates, run, device)
    choice = min(latencies, key=latencies.__getitem__, default=candidates[0])
    if len(latencies) == len(candidates):  # another call may find all of them usable
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(repr(choice))
    return choice


def select_fastest(
    name: str,
    args: Sequence[Any],
    candidates: tuple[Candidate, ...],
    run: Callable[[Candidate], Any],
) -> Candidate:
    """The candidate for which `run` takes the least time, or the first if none may be timed.

    Args:
        name: Identifies the computation.
        args: Its tensors and options. The first is a tensor on the device that runs it.
        candidates: Values with a stable `repr`. They must not depend on the batch size, so that
            the first call compiles every kernel that a later call may select.
        run: Performs the computation, any number of times, in the way that a candidate says.
    """
    if len(candidates) == 1 or torch.are_deterministic_algorithms_enabled():
        return candidates[0]
    device, key = args[0].device, (name, candidates, *map(_get_bucket, args))
    if (choice := _choices.get((device, key))) is not None:
        return choice
    if not _can_time(device):
        return candidates[0]
    return _choices.setdefault((device, key), _load_or_measure(key, candidates, run, device))


def run_fastest(
    name: str,
    args: Sequence[Any],
    candidates: tuple[Candidate, ...],
    run: Callable[[Candidate], Any],
) -> Any:
    """Call `run` with the candidate that `select_fastest` gives."""
    return run(select_fastest(name, args, candidates, run))
