"""Posteriors over a network's weights: for samplers, and from their draws."""

from .density import LogPosterior
from .draws import WeightDraws
from .metric import LaplaceMetric
from .optimise import sample_then_optimise

__all__ = [
    "LaplaceMetric",
    "LogPosterior",
    "WeightDraws",
    "sample_then_optimise",
]
