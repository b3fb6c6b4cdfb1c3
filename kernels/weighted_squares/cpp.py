from typing import Any

from .._cpp import call, native


def weighted_squares(*args: Any) -> None:
    call(native.weighted_squares, *args)
