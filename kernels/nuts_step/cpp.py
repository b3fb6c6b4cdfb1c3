from typing import Any

from .._cpp import call, native


def nuts_step(*args: Any) -> None:
    call(native.nuts_step, *args[:7], args[7].item(), *args[8:])
