from typing import Any

from .._cpp import call, native


def perceptron_density(*args: Any) -> None:
    call(native.perceptron_density, *args)
