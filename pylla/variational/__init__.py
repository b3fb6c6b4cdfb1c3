"""Variational posteriors over the weights of an existing model, which they leave as it is."""

from .base import VariationalPosterior
from .dropout import GaussianDropout, SparseVariationalDropout
from .mean_field import MeanField

__all__ = ["GaussianDropout", "MeanField", "SparseVariationalDropout", "VariationalPosterior"]
