"""Many passes over a data set's inputs, or over their Jacobians."""

from collections.abc import Callable, Iterable, Iterator

from ..._utils import inputs
from ...data.chunks import Chunk
from ...linearize import Inputs, Jacobian, Linearizer


def _nbytes(x: Inputs | Jacobian) -> int:
    if not isinstance(x, Jacobian):
        return sum(tensor.nbytes for tensor in inputs.tensors(x))
    factors = (t for terms in x.blocks.values() for term in terms for t in term.factors().values())
    return sum({factor.data_ptr(): factor.nbytes for factor in factors}.values())


class Kept:
    """The chunks that `read` gives, held after the first pass if they fit four memory budgets."""

    def __init__(self, read: Callable[[], Iterable[Chunk]], linearizer: Linearizer) -> None:
        self._read, self._budget = read, 4 * linearizer.memory_budget
        self.held: list[Chunk] = []

    def __iter__(self) -> Iterator[Chunk]:
        if self.held:
            yield from self.held
            return
        chunks: list[Chunk] = []
        room = self._budget
        for chunk in self._read():
            room -= _nbytes(chunk.x)
            chunks = [*chunks, chunk] if room >= 0 else []
            yield chunk
        self.held = chunks
