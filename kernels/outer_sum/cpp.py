from typing import Any

from .._cpp import call, native


def outer_sum(*args: Any) -> None:
    call(native.outer_sum, *args)
