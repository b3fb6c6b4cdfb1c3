"""The curvature's leading eigenpairs."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from .._utils.inputs import check_finite
from .._utils.memory import check_fits
from ..distributed.communicator import ALONE, Ranks
from ..linearize import Jacobian, Linearizer
from ..linearize.factors.packed import pack
from .base import (
    ByScale,
    Curvature,
    Extent,
    Passes,
    Scale,
    check_resolved,
    inner,
    variances,
)
from .blockwise import Diagonal

# Subspace iteration stops when no wanted eigenvalue moves by more than this share of itself.
_TOLERANCE, _MOST_PASSES = 1e-3, 20


def _whiten(gram: Tensor) -> Tensor:
    """W with W gram Wᵀ the identity on gram's numerical range, and zero off it."""
    values, vectors = torch.linalg.eigh(gram)
    return (vectors * torch.where(values > 1e-14 * values[-1], values.rsqrt(), 0)).T


class LowRank(Curvature):
    """H ≈ rootᵀ root, whose K orthogonal rows [K, P] are eigenvectors times √eigenvalue."""

    def __init__(self, root: Tensor) -> None:
        self.root, self.width = root, len(root)
        self._parts = ByScale[tuple[Tensor, Tensor]]()

    @classmethod
    def fit(
        cls,
        passes: Passes,
        network: Linearizer,
        earlier: Self | None,
        ranks: Ranks = ALONE,
        **options: Any,
    ) -> Self:
        """By subspace iteration on twice the rank, with a Nyström approximation at each pass."""
        P, rank = sum(network.sizes.values()), options["rank"]
        K = min(P, 2 * rank + 10)
        check_fits(
            48 * K * P,
            network.device,
            f"rank {rank} over {P:,} weights",
            "lower low_rank",
            (rank, "ranks", 1),
        )
        generator = torch.Generator(network.device).manual_seed(options["seed"])
        basis = torch.randn(K, P, generator=generator, dtype=torch.float64, device=network.device)
        basis, values = torch.linalg.qr(basis.T).Q.T, torch.zeros_like(basis[:rank, 0])
        for _ in range(_MOST_PASSES):
            basis = ranks.first(basis.contiguous(), network.device)
            image = torch.zeros_like(basis)
            if earlier is not None and ranks.index == 0:
                image += basis @ earlier.root.T @ earlier.root
            for jacobian in passes(K):
                jacobian = jacobian.to(torch.float64)
                jacobian.add_vjp(jacobian.jvp(basis), image)
            ranks.add(image)
            check_finite(image, "the model's gradients")
            _, singular, basis = torch.linalg.svd(_whiten(image @ basis.T) @ image, False)
            previous, values = values, singular[:rank].square()
            settled = K == P or values.allclose(previous, _TOLERANCE, 1e-12 * values[0].item())
            if ranks.first(settled):
                break
        return cls(ranks.first(singular[:rank, None] * basis[:rank], network.device))

    def _decompose(self, scale: Scale) -> tuple[Tensor, Tensor]:
        """The eigenvalues and eigenvectors [K, P] of prior^-½ · gain H · prior^-½."""
        _, singular, rows = torch.linalg.svd(self.root * scale.diagonal().rsqrt(), False)
        return scale.gain * singular.square(), rows

    def covariance(self, jacobian: Jacobian, scale: Scale, extent: Extent) -> Tensor:
        values, rows = self._parts.get(scale, self._decompose)
        dtype, jacobian = jacobian.outputs.dtype, jacobian.to(torch.float64)
        flat = Diagonal({name: values.new_zeros(size) for name, size in scale.sizes.items()})
        prior = flat.covariance(jacobian, scale, extent)
        directions = (values / (1 + values)).sqrt()[:, None] * rows * scale.diagonal().rsqrt()
        posterior = prior - inner(jacobian.jvp(directions), extent)
        check_resolved(variances(posterior), variances(prior), dtype)
        return posterior

    def covariances(
        self, jacobian: Jacobian, scales: Iterable[Scale], extent: Extent
    ) -> Iterator[Tensor]:
        jacobian, values = jacobian.to(torch.float64), self.root.square().sum(1)
        kernel, features = pack(jacobian).self_gram(extent == "variance"), jacobian.jvp(self.root)
        for prior, gain, _ in scales:
            yield (kernel - inner(features * (values + prior / gain).rsqrt(), extent)) / prior

    def log_det_ratio(self, scale: Scale) -> Tensor:
        gram = scale.gain * (self.root / scale.diagonal()) @ self.root.T
        return (gram + torch.eye(len(gram), dtype=gram.dtype, device=gram.device)).logdet()

    def colour(self, noise: Tensor, scale: Scale) -> Tensor:
        values, rows = self._parts.get(scale, self._decompose)
        shrink = (1 + values).rsqrt() - 1
        return (noise + (noise @ rows.T * shrink) @ rows) * scale.diagonal().rsqrt()

    def quadratic(self, v: Tensor, scale: Scale) -> Tensor:
        return scale.gain * (self.root @ v).square().sum() + scale.diagonal() @ v.square()
