"""The posteriors that users build: each composes a linearizer, a likelihood and a solver."""

from .base import Posterior
from .ella import ELLA
from .functional import FunctionalLaplace
from .laplace import ParametricLaplace
from .valla import VaLLA

__all__ = ["ELLA", "FunctionalLaplace", "ParametricLaplace", "Posterior", "VaLLA"]
