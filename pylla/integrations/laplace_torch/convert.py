"""A fitted laplace-torch object, rewritten as the state that pylla saves, and loaded."""

from collections.abc import Mapping
from math import log, nan, pi
from typing import Any, NamedTuple

import laplace
import torch
from laplace.curvature import EFInterface, GGNInterface
from laplace.utils import FeatureExtractor
from torch import Tensor, nn

from ..._utils import inputs
from ...curvature import Curvature, Diagonal, Full
from ...curvature.blockwise import Basis
from ...curvature.kronecker import CorrectedKronecker
from ...data.batches import Data
from ...io.fits import ELLAFit, EvidenceTerms, Fit, FunctionalFit, ParametricFit, VaLLAFit
from ...io.posteriors import PosteriorRecord, encode_posterior
from ...likelihoods import HeteroscedasticGaussianLikelihood
from ...linearize import Linearizer
from ...linearize.model import selection
from ...linearize.model.fingerprint import fingerprint
from ...linearize.model.weights import uncompiled
from ...posteriors import ELLA, FunctionalLaplace, ParametricLaplace, VaLLA
from .translate import last_layer_name, likelihood_of


class _Form(NamedTuple):
    """A class of posterior, and what is its own in a saved state."""

    kind: Any
    arguments: dict[str, Any]
    fit: Fit


def _wide(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64).detach()


def _eigenbasis(la: Any, sizes: dict[str, int]) -> CorrectedKronecker:
    """Kronecker factors as EKFAC holds them. To hold them as KFAC does, and so add data to them,
    takes each layer's number of positions, which laplace-torch does not keep."""
    if la.damping:
        raise ValueError("damping=True does not convert; fit pylla.Laplace(..., damping=True)")
    bases, values = {}, {}
    for name, vectors, spectra in zip(sizes, la.H.eigenvectors, la.H.eigenvalues, strict=True):
        bases[name] = Basis(*(_wide(factor)[None] for factor in vectors))
        values[name] = torch.kron(*map(_wide, spectra)) if spectra[1:] else _wide(spectra[0])
    return CorrectedKronecker(bases, values)


def _parametric(la: Any, sizes: dict[str, int], evidence: EvidenceTerms) -> _Form:
    if isinstance(la.backend, EFInterface):
        fisher = "empirical"
    elif isinstance(la.backend, GGNInterface):
        fisher = "mc" if la.backend.stochastic else "ggn"
    else:
        name = type(la.backend).__name__
        raise ValueError(f"the curvature of {name} does not convert; only a GGN or an EF does")
    curvature: Curvature
    if isinstance(la, laplace.KronLaplace):
        structure, curvature = "ekfac", _eigenbasis(la, sizes)
    elif isinstance(la, laplace.DiagLaplace):
        parts = zip(sizes, _wide(la.H).split(list(sizes.values())), strict=True)
        structure, curvature = "diag", Diagonal(dict(parts))
    else:
        structure, curvature = "full", Full(_wide(la.H))
    arguments = {"hessian_structure": structure, "fisher": fisher}
    return _Form(ParametricLaplace, arguments, ParametricFit(evidence, curvature))


def _functional(la: Any, sizes: dict[str, int], evidence: EvidenceTerms) -> _Form:
    if la.independent_outputs:
        raise ValueError("independent_outputs=True does not convert; fit pylla.FunctionalLaplace")
    batches = list(Data(iter(la.train_loader), la.dict_key_y))
    evidence = evidence._replace(row_count=la.n_subset)
    fit = FunctionalFit(evidence, la.n_subset / la.n_data, batches, None)
    return _Form(FunctionalLaplace, {"n_subset": la.n_subset, "seed": la.seed}, fit)


def _ella(la: Any, sizes: dict[str, int], evidence: EvidenceTerms) -> _Form:
    arguments = {key: getattr(la, key) for key in ("subsample_size", "n_eigenvalues", "seed")}
    directions, curvature = la.dual_directions.T.contiguous(), Full(_wide(la.feature_gram))
    # laplace-torch's ELLA keeps no loss, so its marginal likelihood has no value.
    evidence = evidence._replace(loss=_wide(nan))
    history: dict[str, list[float]] = {"processed_examples": [], "val_nll": []}
    return _Form(ELLA, arguments, ELLAFit(evidence, directions, history, curvature))


def _valla(la: Any, sizes: dict[str, int], evidence: EvidenceTerms) -> _Form:
    z, M = la.inducing_locations, la.num_inducing
    z, root = inputs.apply(Tensor.detach, z), _wide(la.L).new_zeros(M, M)
    root[tuple(torch.tril_indices(M, M))] = _wide(la.L)
    own = ("inducing_classes", "seed", "alpha", "mc_softmax_samples")
    arguments = {key: getattr(la, key) for key in own} | {"inducing_locations": z}
    fit = VaLLAFit([z], la.inducing_classes, root, {"objective": [], "val_nll": []})
    return _Form(VaLLA, arguments, fit)


_FORMS = {
    (laplace.DiagLaplace, laplace.KronLaplace, laplace.FullLaplace): _parametric,
    (laplace.FunctionalLaplace,): _functional,
    (laplace.ELLA,): _ella,
    (laplace.VaLLA,): _valla,
}


def _weights(la: Any) -> tuple[nn.Module, list[str], Mapping[str, Any]]:
    """The model, its uncertain parameters, and the arguments that choose them."""
    if isinstance(la.model, FeatureExtractor):
        name = last_layer_name(la.model)
        subset = {"subset_of_weights": "last_layer", "last_layer_name": name}
        return la.model.model, selection.named(uncompiled(la.model.model), [name]), subset
    held = set(map(id, la.params))
    names = [name for name, p in uncompiled(la.model).named_parameters() if id(p) in held]
    if not isinstance(la, laplace.SubnetLaplace):
        return la.model, names, {}
    indices = la.backend.subnetwork_indices
    return la.model, names, {"subset_of_weights": "subnetwork", "subnetwork_indices": indices}


def from_laplace(la: Any) -> Any:
    """The pylla posterior that a fitted laplace-torch 0.5.1 object holds, whatever its backend.

    It needs no data, and leaves `la` as it is. Kronecker structure becomes "ekfac", with KFAC's
    own eigenvalues, so it predicts the same.
    """
    form = next((form for kinds, form in _FORMS.items() if isinstance(la, kinds)), None)
    if form is None:
        names = [kind.__name__ for kinds in _FORMS for kind in kinds]
        raise TypeError(f"la must be one of laplace-torch's {names}, got {type(la).__name__}")
    if not la.n_data:
        raise RuntimeError(f"this {type(la).__name__} has not been fitted; call fit() first")
    if (likelihood := likelihood_of(la.likelihood)) is None:
        raise TypeError(f"pylla has no form of the likelihood {type(la.likelihood).__name__}")
    if la.n_obs > la.n_data:
        raise ValueError(f"outputs must be [N, C], but {la.n_data} rows had {la.n_obs} targets")
    model, names, subset = _weights(la)
    # ELLA and VaLLA keep no copy of the weights.
    if hasattr(la, "mean") and not Linearizer(model, names=names).vector().to(la.mean).equal(
        la.mean
    ):
        raise RuntimeError("the model's weights have changed since the fit; fit again")
    sizes = Linearizer(model, names=names, indices=subset.get("subnetwork_indices")).sizes
    rows, outputs, loss = la.n_obs or la.n_data, la.n_outputs // (1 + likelihood.paired), la.loss
    if isinstance(likelihood, HeteroscedasticGaussianLikelihood) and likelihood.full:
        loss = _wide(loss) - 0.5 * rows * outputs * log(2 * pi)
    kind, arguments, fit = form(la, sizes, EvidenceTerms(_wide(loss), rows, _wide(la.prior_mean)))
    shared = ("temperature", "enable_backprop", "dict_key_x", "dict_key_y")
    record = PosteriorRecord(
        kind=kind._kind,
        model_fingerprint=fingerprint(model),
        likelihood=likelihood,
        arguments=arguments | {key: getattr(la, key) for key in shared} | dict(subset),
        parameter_names=names,
        prior_precision=_wide(la.prior_precision).reshape(-1),
        sigma_noise=_wide(la.sigma_noise).reshape(()),
        given_hyperparameters={},
        row_count=rows,
        output_count=outputs,
        fit=fit,
    )
    return kind._from_state(encode_posterior(record), model)
