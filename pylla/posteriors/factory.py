"""`Laplace`, which picks a posterior by name, and `load`, which picks one from a file."""

import os
from functools import partial
from typing import Any

from torch import nn

from .._utils.arguments import check_choice
from ..curvature import STRUCTURES
from ..io.files import read_state
from ..io.posteriors import decode_header
from ..likelihoods import LikelihoodLike
from .ella import ELLA
from .functional import FunctionalLaplace
from .laplace import ParametricLaplace
from .state import KINDS
from .valla import VaLLA


def Laplace(
    model: nn.Module,
    likelihood: LikelihoodLike,
    subset_of_weights: str = "last_layer",
    hessian_structure: str = "kron",
    *args: Any,
    functional_approximation: str = "sod",
    **kwargs: Any,
) -> Any:
    """A Laplace approximation around a trained model. Further arguments go to the posterior.

    Args:
        likelihood: "classification", "regression", "bernoulli", "heteroscedastic_gaussian",
            "reward_modeling", a `Likelihood`, or a torch criterion.
        subset_of_weights: "last_layer", "all" (whatever requires gradients) or "subnetwork".
        hessian_structure: "diag", "kron", "ekfac", "full" or "lowrank" for a `ParametricLaplace`;
            "gp" for the posterior that `functional_approximation` names.
        functional_approximation: "sod" (`FunctionalLaplace`), "nystrom" (`ELLA`) or
            "variational" (`VaLLA`). The last two take all weights.
    """
    check_choice("hessian_structure", hessian_structure, (*STRUCTURES, "gp"))
    check_choice(
        "functional_approximation", functional_approximation, ("sod", "nystrom", "variational")
    )
    if functional_approximation != "sod":
        if (subset_of_weights, hessian_structure) != ("all", "gp"):
            raise ValueError(
                f"functional_approximation={functional_approximation!r} needs "
                'subset_of_weights="all" and hessian_structure="gp"'
            )
        kind = ELLA if functional_approximation == "nystrom" else VaLLA
        return kind(model, likelihood, *args, **kwargs)
    kwargs["subset_of_weights"] = subset_of_weights
    if hessian_structure == "gp":
        return FunctionalLaplace(model, likelihood, *args, **kwargs)
    if subset_of_weights == "subnetwork" and args:
        kwargs["subnetwork_indices"], *args = args  # type: ignore[assignment]
    return ParametricLaplace(
        model, likelihood, *args, hessian_structure=hessian_structure, **kwargs
    )


def _preset(
    subset: str, structure: str, model: nn.Module, likelihood: Any, *args: Any, **kwargs: Any
) -> Any:
    return Laplace(model, likelihood, subset, structure, *args, **kwargs)


# laplace-torch's names for the combinations.
FullLaplace = partial(_preset, "all", "full")
KronLaplace = partial(_preset, "all", "kron")
DiagLaplace = partial(_preset, "all", "diag")
LowRankLaplace = partial(_preset, "all", "lowrank")
FullLLLaplace = partial(_preset, "last_layer", "full")
KronLLLaplace = partial(_preset, "last_layer", "kron")
DiagLLLaplace = partial(_preset, "last_layer", "diag")
FunctionalLLLaplace = partial(_preset, "last_layer", "gp")
FullSubnetLaplace = partial(_preset, "subnetwork", "full")
DiagSubnetLaplace = partial(_preset, "subnetwork", "diag")


def load(path: str | os.PathLike[str], model: nn.Module) -> Any:
    """The posterior that `save` wrote, around `model`, which must have the weights it had then."""
    state = read_state(path)
    return KINDS[decode_header(state).kind]._from_state(state, model)
