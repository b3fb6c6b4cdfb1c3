from typing import Any

from .._cpp import call, native


def langevin_step(*args: Any) -> None:
    call(native.langevin_step, *args[:4], args[4].item(), *args[5:])
