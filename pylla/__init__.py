"""Calibrated uncertainty for trained PyTorch networks."""

from importlib.metadata import version
from pkgutil import extend_path

# Python started in a checkout finds these sources first; the extension lies in the installed copy.
__path__ = extend_path(__path__, __name__)

from . import gp, kernels, metrics, plot, samplers, subnetwork, variational
from ._utils.cotangents import Projection
from .likelihoods import (
    BernoulliLikelihood,
    BradleyTerryLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    HeteroscedasticGaussianLikelihood,
    Likelihood,
    get_likelihood,
)
from .linearize import Jacobian, jacobian, ntk
from .per_sample import per_sample_gradient_norms, per_sample_gradients
from .posteriors import ELLA, FunctionalLaplace, ParametricLaplace, Posterior, VaLLA
from .posteriors.factory import (
    DiagLaplace,
    DiagLLLaplace,
    DiagSubnetLaplace,
    FullLaplace,
    FullLLLaplace,
    FullSubnetLaplace,
    FunctionalLLLaplace,
    KronLaplace,
    KronLLLaplace,
    Laplace,
    LowRankLaplace,
    load,
)
from .posteriors.marglik import marglik_training
from .posteriors.merging import merge
from .posteriors.options import (
    FunctionalApproximation,
    HessianStructure,
    LinkApprox,
    PredType,
    PriorStructure,
    SubsetOfWeights,
    TuningMethod,
)

__version__ = version("pylla")

BaseLaplace = Posterior  # laplace-torch's name for it

__all__ = [
    "ELLA",
    "BaseLaplace",
    "BernoulliLikelihood",
    "BradleyTerryLikelihood",
    "CategoricalLikelihood",
    "DiagLLLaplace",
    "DiagLaplace",
    "DiagSubnetLaplace",
    "FullLLLaplace",
    "FullLaplace",
    "FullSubnetLaplace",
    "FunctionalApproximation",
    "FunctionalLLLaplace",
    "FunctionalLaplace",
    "GaussianLikelihood",
    "HessianStructure",
    "HeteroscedasticGaussianLikelihood",
    "Jacobian",
    "KronLLLaplace",
    "KronLaplace",
    "Laplace",
    "Likelihood",
    "LinkApprox",
    "LowRankLaplace",
    "ParametricLaplace",
    "Posterior",
    "PredType",
    "PriorStructure",
    "Projection",
    "SubsetOfWeights",
    "TuningMethod",
    "VaLLA",
    "get_likelihood",
    "gp",
    "jacobian",
    "kernels",
    "load",
    "marglik_training",
    "merge",
    "metrics",
    "ntk",
    "per_sample_gradient_norms",
    "per_sample_gradients",
    "plot",
    "samplers",
    "subnetwork",
    "variational",
]
