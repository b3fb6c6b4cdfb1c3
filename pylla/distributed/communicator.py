"""What a fit asks of the processes that share its data."""

from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """One process with all of the data. With several, each makes the same calls in one order."""

    index, size = 0, 1

    def add(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the ranks."""

    def gather(self, value: T, device: torch.device | str = "cpu") -> list[T]:
        """Each rank's plain values and tensors. Between processes, tuples become lists."""
        return [value]

    def first(self, value: T, device: torch.device | str = "cpu") -> T:
        """Rank 0's value: for whatever rounding on another machine could decide otherwise."""
        return self.gather(value if self.index == 0 else None, device)[0]  # type: ignore[return-value]

    def finish(self) -> None:
        """Return only if every rank has got this far."""

    def seed(self, seed: int) -> int:
        """For noise that must be independent of the other ranks'."""
        return seed + 0x9E3779B1 * self.index


ALONE = Ranks()
