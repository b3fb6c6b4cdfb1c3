from typing import Any

from .._cpp import call, native


def squared_sum(*args: Any) -> None:
    call(native.squared_sum, *args)
