"""Classification by the Laplace approximation (Rasmussen and Williams, 2006, chapter 3).

The likelihood's curvature W is a diagonal D_c for each output, less ppᵀ on each row under the
softmax. With B_c = I + √D_c K √D_c and E_c = √D_c B_c⁻¹ √D_c, the blocks of Q = (K + W⁻¹)⁻¹ are

    Q_cd = δ_cd E_c − E_c (Σ E)⁻¹ E_d,    and    log|I + KW| = Σ log|B_c| + log|Σ E|,

the last term of each being the softmax's. So C classes cost C·N³, and not (C·N)³.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.arguments import check_choice
from ..curvature.algebra import checked_cholesky, independent, solve
from ..curvature.base import Extent, condition, variances
from .evidence import DenseGP, WithGradients
from .functions import CovarianceLike, MeanLike

_NEWTON_STEPS = 100
_HALVINGS = 40
# Newton's method converges quadratically, so a last step this small leaves about its square.
_LAST_STEP = 1e-6


class _Curvature:
    """Q, at the probabilities p [N, C]."""

    def __init__(self, gram: Tensor, p: Tensor, softmax: bool) -> None:
        self.roots = (p if softmax else p * (1 - p)).sqrt().T.contiguous()  # √D [C, N]
        whitened = (self.roots[:, :, None] * gram).mul_(self.roots[:, None])
        self.chols = checked_cholesky(whitened, 1)
        self.log_det = 2 * self.chols.diagonal(0, 1, 2).log().sum()
        self.coupling: tuple[Tensor, Tensor] | None = None  # E, and the factor of Σ E
        if softmax:
            blocks = self._blocks()
            self.coupling = blocks, checked_cholesky(blocks.sum(0), 0)
            self.log_det += 2 * self.coupling[1].diagonal().log().sum()

    def _blocks(self) -> Tensor:
        inverses = torch.cholesky_inverse(self.chols).mT
        return inverses.mul_(self.roots[:, :, None]).mul_(self.roots[:, None])

    def times(self, v: Tensor) -> Tensor:
        """Q v, for v [N, C]."""
        if self.coupling is None:
            solved = solve(self.chols, (self.roots * v.T)[..., None])
            return (self.roots * solved[..., 0]).T
        blocks, chol = self.coupling
        own = blocks @ v.T[..., None]
        return (own - blocks @ solve(chol, own.sum(0)))[..., 0].T

    def block_trace(self) -> Tensor:
        """Σ Q_cc [N, N]."""
        if self.coupling is None:
            return self._blocks().sum(0)
        blocks, chol = self.coupling
        solved = torch.linalg.solve_triangular(chol, blocks.flatten(0, 1).T, upper=False).T
        halves = solved.unflatten(0, blocks.shape[:2])
        return blocks.sum(0).addbmm_(halves, halves.mT, alpha=-1)

    def covariance(self, cross: Tensor, prior: Tensor, extent: Extent) -> Tensor:
        pairs = zip(self.chols, self.roots, strict=True)
        own = [condition(chol, cross * root, prior) for chol, root in pairs]
        if self.coupling is None:
            return independent(own, extent)
        blocks, chol = self.coupling
        shared = (cross[:, 0] @ blocks.flatten(0, 1).T).unflatten(1, blocks.shape[:2])
        return -condition(chol, shared, -independent(own, extent))


@dataclass
class _Mode:
    basis: Tensor
    weights: Tensor  # a, with the mode at the prior mean plus K a
    curvature: _Curvature

    def covariance(self, cross: Tensor, prior: Tensor, extent: Extent) -> Tensor:
        return self.curvature.covariance(cross, prior, extent)


class GPClassifier(DenseGP):
    """A Gaussian at the mode of the latent functions' posterior.

    Args:
        covariance: A GPyTorch kernel, or a module or function k(x1 [N, D], x2 [M, D]) -> [N, M].
        likelihood: "classification", a softmax over class indices [N] or probabilities [N, C];
            or "bernoulli", a sigmoid for each column of targets [N] or [N, C].
        mean: The logits' prior mean: a number, or a fixed function such as a trained model.
    """

    _start: Tensor | None = None  # the last mode's weights

    def __init__(
        self,
        covariance: CovarianceLike,
        likelihood: str = "classification",
        *,
        mean: MeanLike = 0.0,
    ) -> None:
        check_choice("likelihood", likelihood, ("classification", "bernoulli"))
        super().__init__(covariance, likelihood, mean)
        self._softmax = likelihood == "classification"

    def _matrices(self, outputs: int) -> int:
        return 8 + 6 * outputs

    def _log_joint(self, gram: Tensor, weights: Tensor) -> Tensor:
        shift = gram @ weights
        loss = self.likelihood.loss(self._data.offset + shift, self._data.y)
        return -loss.sum() - 0.5 * (weights * shift).sum()

    def _mode(self, gram: Tensor) -> _Mode:
        x, offset, y = self._data
        if y.ndim == 1:
            y = torch.nn.functional.one_hot(y, offset.shape[1])
        starts = [torch.zeros_like(offset)]
        if self._start is not None and self._start.shape == offset.shape:
            starts.append(self._start.to(offset))
        weights, moved = max(starts, key=lambda a: self._log_joint(gram, a).item()), torch.inf
        for _ in range(_NEWTON_STEPS):
            p = self.likelihood.inverse_link(offset + gram @ weights)
            curvature = _Curvature(gram, p, self._softmax)
            if moved < _LAST_STEP:
                self._start = weights
                return _Mode(x, weights, curvature)
            # The step is (I + WK)⁻¹ r = r − QKr.
            residual = y - p - weights
            step = residual - curvature.times(gram @ residual)
            before = self._log_joint(gram, weights)
            for _ in range(_HALVINGS):
                if self._log_joint(gram, weights + step) >= before - 1e-12 * before.abs():
                    break
                step /= 2
            weights, moved = weights + step, (gram @ step).abs().max().item()
        raise FloatingPointError(
            f"Newton's method found no mode in {_NEWTON_STEPS} steps: the covariance function "
            f"is not positive semi-definite, or its variance, {gram.max():.3g}, is too large"
        )

    def _condition(self) -> _Mode:
        return self._mode(self._gram())

    def _evidence(self, gram: Tensor) -> Tensor:
        K = gram.detach()
        mode = self._mode(K)
        a, curvature = mode.weights, mode.curvature
        value = self._log_joint(K, a) - 0.5 * curvature.log_det
        if not gram.requires_grad:
            return value
        # The mode moves by (I − KQ) dK a, which matters through W alone: −½ tr(Σ dW) on each row.
        f = (self._data.offset + K @ a).requires_grad_()
        p = self.likelihood.inverse_link(f)
        spread = curvature.covariance(K[:, None], K.diagonal()[:, None], "marginal")
        outer = p[:, :, None] * p[:, None] if self._softmax else p.square().diag_embed()
        trace = (variances(spread) * p).sum() - (spread * outer).sum()
        (slope,) = torch.autograd.grad(-0.5 * trace, f)
        left = 0.5 * a + slope - curvature.times(K @ slope)
        gradient = curvature.block_trace().addmm_(left, a.T, beta=-0.5)
        return WithGradients.apply(value, [gradient], gram)
