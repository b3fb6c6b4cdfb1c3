"""Kronecker-factored curvature (KFAC), and its eigenvalue-corrected form (EKFAC).

A weight's block is G ⊗ A, with G = Σ ggᵀ over examples, outputs and positions, and A the mean of
aaᵀ over examples and positions. A layer's bias gets G alone. Any other parameter gets its exact
block if that is small, and its diagonal if not.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from .._utils import checks
from .._utils.inputs import check_finite
from ..distributed.communicator import ALONE, Ranks
from ..linearize import Jacobian, Linearizer
from .base import ByScale, Extent, Passes, Scale, gram_eigh, variances
from .blockwise import Basis, Blockwise, squared_sums
from .moments import Moments, accumulate, added

# How far an eigenvalue may be off, as a share of the largest.
_EIGENVALUE_ERROR = 4e-16


class _Decompositions:
    """Equal matrices are decomposed once: a weight and its bias have one G, and q, k, v one A."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[tuple[Tensor, tuple[Tensor, Tensor]]]] = {}

    def __call__(self, sums: Tensor, rows: int = 1) -> tuple[Tensor, Tensor]:
        alike = self._known.setdefault((sums.shape, rows, sums[0, 0, 0].item()), [])
        for other, found in alike:
            if other.equal(sums):
                return found
        check_finite(sums, "the model's gradients")
        alike.append((sums, gram_eigh(sums / rows)))
        return alike[-1][1]


class _Rotated(Blockwise):
    # Whether the eigenvalues come from Jacobians that were rotated in the model's dtype.
    _values_spill = False

    def __init__(self, bases: Mapping[str, Basis], values: Mapping[str, Tensor]) -> None:
        super().__init__(bases, values)
        self._largest = torch.stack(
            [part.max() * (bases[name].left is not None) for name, part in values.items()]
        )
        self._error_weights = ByScale[list[Tensor] | None]()

    def _compute_error_weights(self, scale: Scale, dtype: torch.dtype) -> list[Tensor] | None:
        """Weights that contract to the error of the variances; None if that is negligible."""
        spill = torch.finfo(dtype).eps ** 2
        blurs = (_EIGENVALUE_ERROR + spill * self._values_spill) * scale.gain * self._largest
        if (blurs < 1e-3 * torch.cat(list(scale.blocks()))).all():
            return None
        # What it does to these variances if each eigenvalue is off by its blur, and rounding
        # spills ε of the Jacobian into every direction.
        pairs = zip(self._inverses(scale, dtype), blurs, strict=True)
        return [s * (blur * s).clamp(max=1) + spill * s.mean() * (blur > 0) for s, blur in pairs]

    def covariance(self, jacobian: Jacobian, scale: Scale, extent: Extent) -> Tensor:
        covariance, dtype = super().covariance(jacobian, scale, extent), jacobian.outputs.dtype
        weights = self._error_weights.get(scale, partial(self._compute_error_weights, dtype=dtype))
        if weights is not None:
            error = self._contract(self._rotated(jacobian), weights, "variance", jacobian)
            checks.require(
                ~(error > 1e-2 * variances(covariance)).any(),
                f"the curvature exceeds the prior precision by more than a {dtype} model can "
                "resolve. Raise sigma_noise or prior_precision",
                FloatingPointError,
            )
        return covariance


class Kronecker(_Rotated):
    """With `damping`, the prior is split between the factors: (G + √δ I) ⊗ (A + √δ I)."""

    merges = True

    def __init__(self, moments: Mapping[str, Moments], damping: bool = False) -> None:
        self.moments = dict(moments)
        self.damping = damping
        self._spectra: dict[str, tuple[Tensor, Tensor]] = {}
        bases, values, decompose = {}, {}, _Decompositions()
        for name, (outputs, inputs, rows, transposed) in self.moments.items():
            spectrum, left = decompose(outputs) if outputs.ndim == 3 else (outputs, None)
            right = None
            if inputs is not None:
                other, right = decompose(inputs, rows)
                if transposed:
                    spectrum, left, other, right = other, right, spectrum, left
                self._spectra[name] = spectrum[:, :, None], other[:, None]
                spectrum = torch.mul(*self._spectra[name])
            bases[name], values[name] = Basis(left, right), spectrum.flatten()
        super().__init__(bases, values)

    @classmethod
    def fit(
        cls,
        passes: Passes,
        network: Linearizer,
        earlier: Self | None,
        ranks: Ranks = ALONE,
        **options: Any,
    ) -> Self:
        known = {} if earlier is None else earlier.moments
        totals = accumulate(passes, network, {k: m for k, m in known.items() if m.is_used}, ranks)
        zero = torch.zeros((), dtype=torch.float64, device=network.device)
        sizes = network.sizes.items()
        return cls({k: totals.get(k) or Moments(zero.repeat(p)) for k, p in sizes}, **options)

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        return cls(parts[0].moments | added([part.moments for part in parts]), parts[0].damping)

    def precisions(self, scale: Scale) -> list[Tensor]:
        precisions = super().precisions(scale)
        for index, (name, prior) in enumerate(zip(self.values, scale.blocks(), strict=True)):
            if self.damping and name in self._spectra:
                left, right = (
                    scale.gain.sqrt() * part + prior.sqrt() for part in self._spectra[name]
                )
                precisions[index] = (left * right).flatten()
        return precisions


class CorrectedKronecker(_Rotated):
    """KFAC's eigenbasis, with the curvature's exact diagonal in it. Added data keep the basis."""

    _values_spill = True

    @classmethod
    def fit(
        cls,
        passes: Passes,
        network: Linearizer,
        earlier: Self | None,
        ranks: Ranks = ALONE,
        **_: Any,
    ) -> Self:
        found = (earlier or Kronecker.fit(passes, network, None, ranks)).bases
        # Eigenvectors are not unique, and the sums must all be in one basis.
        bases = {k: Basis(*factors) for k, factors in ranks.first(found, network.device).items()}
        return cls(bases, squared_sums(passes, network, bases, earlier, ranks))
