"""Telling on the host that tensors still hold the values that they held earlier."""

import weakref
from typing import Any

from torch import Tensor


class Version:
    """The identities and version counters of some tensors, and a plain value.

    Equal versions imply equal values, given that no tensor is written through `.data`. A version
    does not keep its tensors alive, and a copy of it equals no version of a tensor.
    """

    def __init__(self, *tensors: Tensor, value: float | None = None) -> None:
        self._references = list(map(weakref.ref, tensors))
        # An inference tensor has no version counter.
        self._values = (
            [0 if tensor.is_inference() else tensor._version for tensor in tensors],
            value,
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Version) or self._values != other._values:
            return False
        pairs = zip(self._references, other._references, strict=True)
        return all(own() is not None and own() is theirs() for own, theirs in pairs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Version, ()
