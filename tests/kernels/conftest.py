import dataclasses
import os

import pytest
import torch
from kernel_checks import TRITON

# cuBLAS asks for this once deterministic algorithms are on.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan():
    """In deterministic mode `empty` fills with NaN, so an entry that a kernel skips shows."""
    previous = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan().all()
    yield
    torch.use_deterministic_algorithms(previous)


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """Spare Triton's interpreter two costs that change no result and double its time.

    It patches `triton.language` anew at every call of a device function, where once for each
    module is enough, and it computes overflow checks that only a debug build would assert.
    """
    if not (TRITON and TRITON[0].interpreted):
        yield
        return
    from triton.runtime import interpreter

    call, patched = interpreter.InterpretedFunction.__call__, set()

    def call_patching_once(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_patching_once)
        patch.setattr(
            builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
        )
        yield
