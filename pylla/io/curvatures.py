"""The saved form of each curvature."""

from typing import Any

from torch import Tensor

from ..curvature import Curvature, Diagonal, Full
from ..curvature.blockwise import Basis
from ..curvature.kronecker import CorrectedKronecker, Kronecker
from ..curvature.low_rank import LowRank
from ..curvature.moments import Moments


def encode_curvature(curvature: Curvature) -> dict[str, Any]:
    """Return the tensors and plain values that `decode_curvature` takes. No tensor is copied."""
    match curvature:
        case Kronecker():
            moments = {
                name: [sums.outputs, sums.inputs, sums.rows, sums.transposed]
                for name, sums in curvature.moments.items()
            }
            return {"moments": moments, "damping": curvature.damping}
        case CorrectedKronecker():
            bases = {name: [basis.left, basis.right] for name, basis in curvature.bases.items()}
            return {"bases": bases, "values": dict(curvature.values)}
        case Diagonal():
            return {"values": dict(curvature.values)}
        case Full():
            return {"matrix": curvature.matrix}
        case LowRank():
            return {"root": curvature.root}
    raise TypeError(f"format 1 cannot hold a curvature of type {type(curvature).__name__}")


def _decode_moments(
    outputs: Tensor, inputs: Tensor | None, row_count: int, transposed: bool = False
) -> Moments:
    """Older files lack `transposed`."""
    return Moments(outputs=outputs, inputs=inputs, rows=row_count, transposed=transposed)


def decode_curvature(state: dict[str, Any]) -> Curvature:
    """Build the curvature that the keys of `state` identify, on the device of its tensors."""
    match state:
        case {"moments": lists, "damping": damping}:
            moments = {name: _decode_moments(*entries) for name, entries in lists.items()}
            return Kronecker(moments, damping)
        case {"bases": lists, "values": values}:
            bases = {name: Basis(left=left, right=right) for name, (left, right) in lists.items()}
            return CorrectedKronecker(bases, values)
        case {"values": values}:
            return Diagonal(values)
        case {"matrix": matrix}:
            return Full(matrix)
        case {"root": root}:
            return LowRank(root)
    raise ValueError(f"no curvature of format 1 has the keys {list(state)}")
