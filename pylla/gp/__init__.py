"""Gaussian processes under any covariance function.

`pylla.gp.covariances` needs GPyTorch, so it is imported by name.
"""

from .classifier import GPClassifier
from .process import GaussianProcess
from .regressor import GPRegressor
from .sparse import SparseGP

__all__ = ["GPClassifier", "GPRegressor", "GaussianProcess", "SparseGP"]
