"""What the posteriors' linear algebra has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from .. import kernels
from .._utils import checks
from ..distributed.communicator import ALONE, Ranks
from ..linearize import Jacobian, Linearizer
from ..linearize.factors.terms import Term
from .version import Version

# How much of a predictive covariance: [N, C], [N, C, C] or [N, C, N, C].
Extent = Literal["variance", "marginal", "joint"]

# The least share of a quantity that a subtraction may leave, if variances are to be good to 1%.
# It goes by the dtype of the Jacobian's factors; their products are float64 either way.
RESOLUTION = {torch.float32: 1e-11, torch.float64: 1e-12}


def create_resolution_error(dtype: torch.dtype) -> FloatingPointError:
    return FloatingPointError(
        f"the data shrink a prior variance more than {1 / RESOLUTION[dtype]:.0e} times, which "
        f"a {dtype} model cannot resolve. Raise sigma_noise or prior_precision"
    )


def check_resolved(left: Tensor, whole: Tensor, dtype: torch.dtype) -> None:
    """Refuse variances or pivots that are mostly the rounding error of a subtraction."""
    failed = (left < RESOLUTION[dtype] * whole).any()
    checks.raise_if(failed, partial(create_resolution_error, dtype), check_resolved)


def gram_eigh(gram: Tensor) -> tuple[Tensor, Tensor]:
    """A Gram matrix's eigenvalues, which only rounding could make negative, and eigenvectors."""
    values, vectors = torch.linalg.eigh(gram)
    return values.clamp(min=0), vectors


def condition(chol: Tensor, cross: Tensor, prior: Tensor) -> Tensor:
    """prior − cross (RRᵀ)⁻¹ crossᵀ for cross [N, C, M], to the extent that `prior` has."""
    if prior.ndim < 4:
        return kernels.gp_posterior(chol, cross, prior)
    solved = torch.linalg.solve_triangular(chol, cross.flatten(0, 1).T, upper=False)
    return prior - (solved.T @ solved).view(prior.shape)


def variances(covariance: Tensor) -> Tensor:
    """The [N, C] diagonal of a covariance of any extent."""
    if covariance.ndim == 4:
        return covariance.diagonal(0, 0, 2).diagonal(0, 0, 1)
    return covariance.diagonal(0, 1, 2) if covariance.ndim == 3 else covariance


def inner(rows: Tensor, extent: Extent) -> Tensor:
    """The products of rows [N, C, D] with one another."""
    if extent == "joint":
        return torch.tensordot(rows, rows, ([2], [2]))
    return torch.linalg.vecdot(rows, rows) if extent == "variance" else rows @ rows.mT


class Scale(NamedTuple):
    """What turns a curvature H into a posterior precision, gain · H + diag(prior).

    Attributes:
        prior: In float64: one precision, one for each block of `sizes`, or one for each weight.
    """

    prior: Tensor
    gain: Tensor
    sizes: dict[str, int]

    def detach(self) -> "Scale":
        return Scale(self.prior.detach().clone(), self.gain.detach().clone(), self.sizes)

    def blocks(self) -> Sequence[Tensor]:
        """Each block's prior, [1] or [p]."""
        if len(self.prior) == 1:
            return [self.prior] * len(self.sizes)
        layerwise = len(self.prior) == len(self.sizes)
        return self.prior.split(1 if layerwise else list(self.sizes.values()))

    def diagonal(self) -> Tensor:
        """The prior of each weight, [P]."""
        pairs = zip(self.blocks(), self.sizes.values(), strict=True)
        return torch.cat([prior.expand(size) for prior, size in pairs])


T = TypeVar("T")


class ByScale(Generic[T]):
    """Remembers what `compute` gave for the last scale.

    Given the same, unmodified tensors as last time, it does not read their values.
    """

    def __init__(self) -> None:
        self._last: tuple[Version, Scale, T] | None = None

    def get(self, scale: Scale, compute: Callable[[Scale], T]) -> T:
        last, version = self._last, Version(scale.prior, scale.gain)
        if last is not None and (
            last[0] == version or (last[1].prior.equal(scale.prior) and last[1].gain == scale.gain)
        ):
            last = self._last = version, last[1], last[2]
        else:
            last = self._last = None  # free it first
            with torch.inference_mode(False):
                scale = scale.detach()
                last = self._last = version, scale, compute(scale)
        return last[2]


class Solver(ABC):
    """A curvature H = Σ JᵀΛJ, in any form that yields predictions and the marginal likelihood."""

    # How many float64 values `covariance` needs for each output of each example.
    width = 0
    # Whether its variances have closed forms for `Head` terms.
    takes_heads = False

    def stays_factored(self, name: str, terms: Sequence[Term]) -> bool:
        """Whether `covariance` takes the variances of these terms without forming their block."""
        return False

    @abstractmethod
    def covariance(self, jacobian: Any, scale: Scale, extent: Extent) -> Tensor:
        """J (gain · H + prior)⁻¹ Jᵀ in float64, differentiable in J."""

    @abstractmethod
    def covariances(
        self, jacobian: Any, scales: Iterable[Scale], extent: Extent
    ) -> Iterator[Tensor]:
        """Marginal `covariance`s under many scalar priors, sharing what work can be."""

    @abstractmethod
    def log_det_ratio(self, scale: Scale) -> Tensor:
        """log|gain · H + prior| − log|prior|, differentiable in the scale."""


class Passes(Protocol):
    def __call__(
        self, width: int = 0, formed: bool = True, heads: bool = False
    ) -> Iterator[Jacobian]:
        """Start a pass over the data: Jacobians along groups of roots of Λ, as `Form` says."""


class Curvature(Solver):
    """A curvature in weight space, which also gives draws and the density of the weights."""

    # Whether the curvature of some data follows exactly from those of its parts.
    merges = False

    @classmethod
    @abstractmethod
    def fit(
        cls,
        passes: Passes,
        network: Linearizer,
        earlier: Self | None,
        ranks: Ranks = ALONE,
        **options: Any,
    ) -> Self:
        """The curvature of all ranks' data, plus that of `earlier`, which stays as it is."""

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        """The curvature of all their data, if it `merges`."""
        raise NotImplementedError

    @abstractmethod
    def colour(self, noise: Tensor, scale: Scale) -> Tensor:
        """Turn standard normal noise [S, P] into draws from the posterior, less its mean."""

    @abstractmethod
    def quadratic(self, v: Tensor, scale: Scale) -> Tensor:
        """vᵀ (gain · H + prior) v, differentiable in v."""
