from typing import Any

from .._cpp import call, native


def factor_moments(*args: Any) -> None:
    call(native.factor_moments, *args)
