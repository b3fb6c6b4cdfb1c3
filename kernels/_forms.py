"""Which of an op's three forms runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from threading import Lock
from typing import Literal, get_args

import torch

from ._cpp import native

Form = Literal["reference", "cpp", "triton"]

# The form and instruction set of each open `use` block, oldest first. They are process-wide, since
# CUDA's backward passes run on threads of their own.
_overrides: dict[object, tuple[Form, str]] = {}
_forced_form: Form | None = None
_lock = Lock()


@cache
def _supports_triton(device: torch.device) -> bool:
    """Whether Triton is installed, and the card has the tensor cores of Ampere or later."""
    if find_spec("triton") is None:
        return False
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)


def is_form_forced() -> bool:
    return _forced_form is not None


def form_for(device: torch.device) -> Form:
    if _forced_form:
        return _forced_form
    if device.type == "cpu":
        return "cpp"
    # ROCm's devices also have the type "cuda".
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return "triton" if is_nvidia and _supports_triton(device) else "reference"


def instruction_sets() -> list[str]:
    """The C++ builds that this processor can run. The first, the widest, is the default."""
    return native.instruction_sets()


def _apply_newest_override() -> None:
    global _forced_form
    form, instruction_set = next(reversed(_overrides.values()), (None, instruction_sets()[0]))
    native.select_instruction_set(instruction_set)
    _forced_form = form


@contextmanager
def use(form: Form, instruction_set: str | None = None) -> Iterator[None]:
    """Run every op in one form, and the C++ form on one instruction set, within the block."""
    if form not in get_args(Form):
        raise ValueError(f"form must be one of {get_args(Form)}, got {form!r}")
    token = object()
    try:
        with _lock:
            _overrides[token] = form, instruction_set or native.selected_instruction_set()
            _apply_newest_override()
        yield
    finally:
        with _lock:
            _overrides.pop(token, None)
            _apply_newest_override()
