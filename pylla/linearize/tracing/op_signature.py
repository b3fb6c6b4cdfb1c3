"""What tells two forward passes apart, whatever their numbers of rows and of positions."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from torch import Tensor

# Their plain arguments are sizes or data, which follow the batch.
_SIZED = re.compile(
    r"__[gs]etitem__|(new_)?(zeros|ones|full|empty)|view|reshape|unflatten|expand|broadcast_to"
    r"|repeat|tile|narrow|split(_with_sizes)?|as_strided|arange|eye|(as_|new_)?tensor"
)
# No tensor has more axes, so a larger integer is a size.
_AXES = 8


@cache
def _takes_sizes(func: Any) -> bool:
    return bool(_SIZED.fullmatch(getattr(func, "__name__", "")))


def _settings(values: Iterable[Any]) -> Iterator[Any]:
    """The axes, flags and modes among some arguments, and which factors are zero."""
    for value in values:
        kind = type(value)
        if kind is int:
            yield 2 * max(-_AXES, min(value, _AXES))  # doubled, as hash(-1) is hash(-2)
        elif kind is float:
            yield value == 0
        elif kind is tuple or kind is list:
            yield from _settings(value)
        elif kind is bool or kind is str or value is None:
            yield value


def step(func: Any, operands: Iterable[Any], result: Any) -> Any:
    """Equal for two calls that treat the batch's rows alike."""
    if func is Tensor.__bool__:
        return result
    return func if _takes_sizes(func) else (func, *_settings(operands))
