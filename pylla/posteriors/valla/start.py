"""Where VaLLA's training starts, and how its prior precision is chosen."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from ...curvature.base import gram_eigh
from ...curvature.tangent_kernel.decoupled import PriorSweep, closed_form, inducing_gram
from ...likelihoods import Likelihood
from ...likelihoods.gaussian import NormalLikelihood
from ...linearize import Packed
from ...linearize.factors import packed
from ...tuning.train_set_tuning import SOLVED_OUTPUTS
from .objective import State
from .reference_set import ReferenceSet

# The NLL, in nats an example, within which held-out rows leave the choice to the evidence.
HELD_OUT_SLACK = 5e-4


class ClosedForm(NamedTuple):
    """L, σ, and the δ that maximises the marginal likelihood within the inducing points' span."""

    root: Tensor
    noise: Tensor
    evidence_precision: Tensor


def solve(
    likelihood: Likelihood,
    sample: ReferenceSet,
    inducing: Packed,
    dtype: torch.dtype,
    weight: float,
    noise: Tensor | None,
    square_norm: Tensor,
) -> ClosedForm:
    """The ELBO's best L under the likelihood's quadratic approximation, from one pass.

    Args:
        dtype: That of the products in K(X, Z).
        weight: What the sample's log-likelihood is multiplied by.
        noise: σ; by default the sample's root mean squared error.
        square_norm: ‖θ̂‖².
    """
    rows: list[tuple[Tensor, Tensor]] = []

    def crosses() -> Iterator[Tensor]:
        for chunk, cross in sample.against(inducing, dtype):
            rows.append((chunk.mean, chunk.y))
            yield likelihood.hessian_factor(chunk.mean, chunk.y) @ cross

    root, curvatures = closed_form(inducing_gram(inducing), crosses())
    if noise is None:
        f, y = (torch.cat(part) for part in zip(*rows, strict=True))
        # A network that fits exactly is given a noise that its dtype can resolve.
        floor = (
            1e-4 * (f - f.mean(0)).abs().max() + torch.finfo(inducing.g.dtype).eps * f.abs().max()
        )
        noise = (y - f).square().mean().sqrt().maximum(floor.where(floor > 0, 1e-4))
    gain = weight / noise.square()
    # Minimise δ‖θ̂‖² + Σ log(1 + λ/δ).
    grid = torch.logspace(-10, 10, 161, dtype=torch.float64, device=curvatures.device)
    evidence = grid * square_norm + (gain * curvatures / grid[:, None]).log1p().sum(1)
    return ClosedForm(root * gain.sqrt(), noise, grid[evidence.argmin()])


def excess_error(
    likelihood: Likelihood,
    sample: ReferenceSet,
    rows: int,
    total: int,
    state: State,
    precision: Tensor,
    square_norm: Tensor,
) -> Tensor:
    """How much more than the noise variance, as a multiple of it, a regression errs on new rows.

    Training residuals cannot tell: an overfitted network has none. This is what exact LLA on a few
    of the sample's `rows` expects of one that is left out, taken to fall as 1/N to all `total`.
    δ starts at `precision` and takes one step of MacKay's update.
    """
    parts, roots = [], []
    for chunk, _ in sample.against(state.inducing, torch.float64):
        few = chunk.take(slice(None, None, ceil(rows * chunk.prior.shape[1] / SOLVED_OUTPUTS)))
        parts.append(few.jacobian.to(few.jacobian.g.dtype, copy=True))
        roots.append(likelihood.hessian_factor(few.mean, few.y).d.flatten())
    scales, jacobian = torch.cat(roots)[:SOLVED_OUTPUTS] / state.noise, packed.cat(parts)
    jacobian = jacobian[: ceil(SOLVED_OUTPUTS / jacobian.g.shape[1])]
    kernel = jacobian.gram().flatten(2).flatten(0, 1)[:SOLVED_OUTPUTS, :SOLVED_OUTPUTS]
    values, vectors = gram_eigh(kernel * scales.outer(scales))
    precision = precision.maximum(
        (values / (values + precision)).sum() / square_norm.clamp(min=1e-30)
    )
    unexplained = vectors.square() @ (precision / (values + precision))  # 1 − leverage
    return (-unexplained.log().mean()).expm1() * len(jacobian) / total


def summed_nll(
    likelihood: Likelihood,
    rows: ReferenceSet,
    state: State,
    precisions: Tensor,
    dtype: torch.dtype,
    excess: Tensor | None = None,
) -> tuple[Tensor, int]:
    """The NLL of `rows` with each of `precisions` in place of the state's, and their number.

    In regression, `excess` times the noise variance is added to each squared residual.
    """
    sweep = PriorSweep(inducing_gram(state.inducing), state.root, precisions)
    total, count = torch.zeros_like(precisions), 0
    for chunk, cross in rows.against(state.inducing, dtype):
        f, y, spread = chunk.mean.to(dtype), chunk.y, sweep.variances(cross, chunk.prior)
        if excess is not None and isinstance(likelihood, NormalLikelihood):
            mean, unit = likelihood.split(f)
            y = mean + ((y - mean).square() + excess * unit * state.noise.square()).sqrt()
        total -= likelihood.log_predictive(f, spread, y, state.noise).double().sum(1)
        count += len(y)
    return total, count


def first_candidates(evidence: Tensor) -> Tensor:
    """Priors to try at the start. The evidence's choice is too wide, if anything: it takes no
    account of the variance that the inducing points leave unexplained."""
    return evidence * torch.logspace(0, 7, 22, dtype=evidence.dtype, device=evidence.device)


def next_candidates(precision: Tensor) -> Tensor:
    return precision * torch.logspace(-0.2, 0.2, 5, dtype=precision.dtype, device=precision.device)
