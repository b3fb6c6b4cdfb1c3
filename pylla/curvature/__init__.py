"""The curvature Σ JᵀΛJ in weight space: accumulate, merge, solve, log-determinant, sample."""

from .base import Curvature, Extent, Scale, Solver
from .blockwise import Diagonal
from .full import Full
from .kronecker import CorrectedKronecker, Kronecker
from .low_rank import LowRank

__all__ = ["STRUCTURES", "Curvature", "Diagonal", "Extent", "Full", "Scale", "Solver"]

STRUCTURES: dict[str, type[Curvature]] = {
    "diag": Diagonal,
    "kron": Kronecker,
    "ekfac": CorrectedKronecker,
    "full": Full,
    "lowrank": LowRank,
}
