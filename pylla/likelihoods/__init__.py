"""Observation models: log-density, roots of its curvature in the outputs, and predictive links."""

from dataclasses import fields

from torch import nn

from .base import Likelihood
from .bernoulli import BernoulliLikelihood
from .categorical import BradleyTerryLikelihood, CategoricalLikelihood
from .gaussian import GaussianLikelihood, HeteroscedasticGaussianLikelihood

__all__ = [
    "BernoulliLikelihood",
    "BradleyTerryLikelihood",
    "CategoricalLikelihood",
    "GaussianLikelihood",
    "HeteroscedasticGaussianLikelihood",
    "Likelihood",
    "LikelihoodLike",
    "get_likelihood",
]

LikelihoodLike = Likelihood | str | nn.Module

_BY_CRITERION: dict[type, type[Likelihood]] = {
    nn.MSELoss: GaussianLikelihood,
    nn.CrossEntropyLoss: CategoricalLikelihood,
    nn.BCEWithLogitsLoss: BernoulliLikelihood,
    nn.GaussianNLLLoss: HeteroscedasticGaussianLikelihood,
}
BY_NAME = {kind.name: kind for kind in _BY_CRITERION.values()}
BY_NAME[BradleyTerryLikelihood.name] = BradleyTerryLikelihood

Likelihood.REGRESSION = GaussianLikelihood()
Likelihood.CLASSIFICATION = CategoricalLikelihood()
Likelihood.BERNOULLI = BernoulliLikelihood()
Likelihood.REWARD_MODELING = BradleyTerryLikelihood()


def get_likelihood(likelihood: LikelihoodLike) -> Likelihood:
    """A likelihood from itself, its name, or a torch criterion, whose options carry over."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, str) and likelihood in BY_NAME:
        return BY_NAME[likelihood]()
    if kind := _BY_CRITERION.get(type(likelihood)):
        return kind(**{f.name: getattr(likelihood, f.name, f.default) for f in fields(kind)})
    raise ValueError(
        f"likelihood must be a pylla.Likelihood, one of {list(BY_NAME)} or one of "
        f"{[kind.__name__ for kind in _BY_CRITERION]}, got {likelihood!r}"
    )
