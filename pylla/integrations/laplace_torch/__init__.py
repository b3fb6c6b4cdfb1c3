"""pylla inside laplace-torch, as a backend; and laplace-torch's fits inside pylla."""

from .backend import PyllaEF, PyllaGGN
from .convert import from_laplace

__all__ = ["PyllaEF", "PyllaGGN", "from_laplace"]
