"""Fused operations on tensors. This package knows nothing of models.

Each op has three forms: a pure-PyTorch reference, C++ (the default on CPU) and Triton (the
default on CUDA). Sizes: N and M examples, C and D outputs, T positions that share a weight,
I and O a layer's input and output width.
"""

from ._forms import instruction_sets, use
from ._segments import Segment
from .cross_gram import cross_gram
from .decoupled_kl import decoupled_kl
from .factor_moments import factor_moments
from .form_block import form_block
from .gp_posterior import gp_posterior
from .langevin_step import langevin_step
from .nuts_step import nuts_step
from .outer_sum import outer_sum
from .perceptron_density import perceptron_density
from .self_gram import self_gram
from .squared_norms import squared_norms
from .squared_sum import squared_sum
from .weighted_squares import weighted_squares

__all__ = [
    "Segment",
    "cross_gram",
    "decoupled_kl",
    "factor_moments",
    "form_block",
    "gp_posterior",
    "instruction_sets",
    "langevin_step",
    "nuts_step",
    "outer_sum",
    "perceptron_density",
    "self_gram",
    "squared_norms",
    "squared_sum",
    "use",
    "weighted_squares",
]
