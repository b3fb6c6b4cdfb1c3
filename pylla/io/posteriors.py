"""The saved state of a network's posterior."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from torch import Tensor

from .._utils.arguments import check_choice
from ..likelihoods import BY_NAME, Likelihood
from . import fits
from .files import FORMAT, check_format

_NAMED_SUBSET = "subset_of_weights", "last_layer_name", "subnetwork_names"
_SUBSET = "subset_of_weights", "last_layer_name", "subnetwork_indices", "subnetwork_names"
_CURVATURE = "hessian_structure", "fisher", "fisher_samples", "low_rank", "damping", "seed"
_VALLA = "num_inducing", "seed", "alpha", "mc_softmax_samples"
_VARIATIONAL = "estimator", "seed", *_NAMED_SUBSET

# For each kind of posterior, the record of its fit and the constructor's keywords that are its own.
_KINDS: dict[str, tuple[type[fits.Fit], tuple[str, ...]]] = {
    "Laplace": (fits.ParametricFit, (*_CURVATURE, *_SUBSET)),
    "FunctionalLaplace": (fits.FunctionalFit, ("n_subset", "seed", *_SUBSET)),
    "ELLA": (fits.ELLAFit, ("subsample_size", "n_eigenvalues", "seed")),
    "VaLLA": (fits.VaLLAFit, (*_VALLA, "inducing_locations", "inducing_classes")),
    "WeightDraws": (fits.DrawsFit, ("linearised", "seed", *_SUBSET)),
    "MeanField": (fits.VariationalFit, (*_VARIATIONAL, "prior_precision", "prior_mean")),
    "GaussianDropout": (fits.VariationalFit, (*_VARIATIONAL, "rate", "adaptive")),
    "SparseVariationalDropout": (fits.VariationalFit, (*_VARIATIONAL, "threshold")),
}
_SHARED_ARGUMENTS = (
    *("temperature", "enable_backprop", "dict_key_x", "dict_key_y"),
    *("class_axis", "model_precision", "memory_budget"),
)
# Older files lack these arguments. They are omitted at these values, so that older releases can
# open a posterior that does not use them.
_DEFAULT_ARGUMENTS = {"class_axis": None, "model_precision": "float32"}

_LIKELIHOOD_OPTIONS = {
    "regression": ("sigma_noise",),
    "heteroscedastic_gaussian": ("eps", "full"),
    "classification": ("weight", "ignore_index", "label_smoothing"),
    "reward_modeling": ("weight", "ignore_index", "label_smoothing"),
    "bernoulli": ("weight", "pos_weight"),
}


class PosteriorRecord(NamedTuple):
    """All that is saved of a posterior.

    Attributes:
        arguments: The constructor's keyword arguments.
        parameter_names: Of the parameters that have an uncertain weight.
        given_hyperparameters: Those that the user set, as opposed to those that a fit chose.
    """

    kind: str
    model_fingerprint: str
    likelihood: Likelihood
    arguments: dict[str, Any]
    parameter_names: list[str]
    prior_precision: Tensor
    sigma_noise: Tensor
    given_hyperparameters: dict[str, Tensor]
    row_count: int
    output_count: int
    fit: fits.Fit


class Header(NamedTuple):
    """What decides whether, and on which device, a state can be loaded."""

    kind: str
    likelihood_name: str
    hessian_structure: str | None
    model_fingerprint: str
    parameter_names: list[str]


def _select_keys(entries: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Return `entries`, whose keys are public keywords, in the order of `keys`.

    Some of `keys` may be absent. Any other key raises: to drop it would change the posterior.
    """
    if unknown_keys := [key for key in entries if key not in keys]:
        raise ValueError(
            f"the state has the unknown keys {unknown_keys} where format {FORMAT} has "
            f"{list(keys)}; if a newer pylla saved it, upgrade pylla"
        )
    return {key: entries[key] for key in keys if key in entries}


def _select_arguments(kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return _select_keys(arguments, (*_KINDS[kind][1], *_SHARED_ARGUMENTS))


def _encode_likelihood(likelihood: Likelihood) -> dict[str, Any]:
    if type(likelihood) is not BY_NAME.get(likelihood.name):
        raise TypeError(f"cannot save the likelihood {type(likelihood).__name__}, not pylla's")
    options = _select_keys(asdict(likelihood), _LIKELIHOOD_OPTIONS[likelihood.name])
    return {"name": likelihood.name, "options": options}


def _decode_likelihood(state: dict[str, Any]) -> Likelihood:
    check_choice("the saved likelihood", name := state["name"], _LIKELIHOOD_OPTIONS)
    return BY_NAME[name](**_select_keys(state["options"], _LIKELIHOOD_OPTIONS[name]))


def encode_posterior(record: PosteriorRecord) -> dict[str, Any]:
    """Return a state of tensors and plain values, which shares the tensors of the record's fit.

    Raises:
        TypeError: If the likelihood's class is not one of pylla's.
    """
    arguments = {
        key: value
        for key, value in _select_arguments(record.kind, record.arguments).items()
        if key not in _DEFAULT_ARGUMENTS or value != _DEFAULT_ARGUMENTS[key]
    }
    return {
        "format": FORMAT,
        "kind": record.kind,
        "model": record.model_fingerprint,
        "likelihood": _encode_likelihood(record.likelihood),
        "arguments": arguments,
        "parameters": list(record.parameter_names),
        "prior_precision": record.prior_precision,
        "sigma_noise": record.sigma_noise,
        "given": _select_keys(record.given_hyperparameters, ("sigma_noise", "prior_precision")),
        "n_data": record.row_count,
        "n_outputs": record.output_count,
        "fit": record.fit.encode(),
    }


def decode_header(state: dict[str, Any]) -> Header:
    """Read the header of `state`, and none of its tensors.

    Raises:
        ValueError: If `state` is not pylla's, or is of another format or an unknown kind.
    """
    if "format" not in state:
        raise ValueError("this is not a pylla state_dict; laplace-torch's cannot be loaded")
    check_format(state["format"])
    check_choice("the file's kind of posterior", state["kind"], _KINDS)
    return Header(
        kind=state["kind"],
        likelihood_name=state["likelihood"]["name"],
        hessian_structure=state["arguments"].get("hessian_structure"),
        model_fingerprint=state["model"],
        parameter_names=state["parameters"],
    )


def decode_posterior(state: dict[str, Any]) -> PosteriorRecord:
    """Invert `encode_posterior`. The record shares the tensors of `state`.

    Raises:
        ValueError: As `decode_header`, and for an unknown argument, likelihood or curvature.
    """
    header = decode_header(state)
    return PosteriorRecord(
        kind=header.kind,
        model_fingerprint=header.model_fingerprint,
        likelihood=_decode_likelihood(state["likelihood"]),
        arguments=_DEFAULT_ARGUMENTS | _select_arguments(header.kind, state["arguments"]),
        parameter_names=header.parameter_names,
        prior_precision=state["prior_precision"],
        sigma_noise=state["sigma_noise"],
        given_hyperparameters=state["given"],
        row_count=state["n_data"],
        output_count=state["n_outputs"],
        fit=_KINDS[header.kind][0].decode(state["fit"]),
    )
