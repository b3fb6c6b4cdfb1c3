"""Chunks of examples on the model's device, with their checked targets."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .._utils.transfer import send_tensor
from ..likelihoods import Likelihood
from ..linearize import Linearizer
from .batches import Batch, gather, join
from .observations import observed, targets


class Chunk(NamedTuple):
    """Examples, or their Jacobian, and the checked targets of their rows that count.

    Attributes:
        width: C.
        keep: The indices of the rows that count, where outputs have positions and some are ignored.
    """

    x: Any
    y: Tensor
    width: int
    keep: Tensor | None = None

    def rows(self, f: Tensor) -> Tensor:
        """The rows [S, rows, C] that have targets, of S passes' outputs."""
        f = f.reshape(len(f), -1, self.width)
        return f if self.keep is None else f[:, self.keep]


def checked(
    linearizer: Linearizer, likelihood: Likelihood, batches: Iterable[Batch]
) -> Iterator[Chunk]:
    """The examples that count, on the model's device, in chunks that fit the budget."""
    capacity = partial(linearizer.chunk_rows, columns=1)
    for run in gather(observed(likelihood, batches), capacity):
        batch = join(run)
        step, width = capacity(batch.x), linearizer.blank_outputs(batch.x).shape[1]
        for at in range(0, len(batch.y), step):
            part = batch.take(slice(at, at + step))
            y, keep = targets(linearizer, likelihood, part)
            if len(y):
                if keep is not None:
                    keep = send_tensor(keep.flatten().nonzero()[:, 0], linearizer.device)
                yield Chunk(linearizer.prepare(part.x), y, width, keep)
