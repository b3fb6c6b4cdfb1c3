"""What its training rows can tell of how a network does on new ones."""

from math import inf, log

import torch
from torch import Tensor

# The NLL, in nats an example, that a prior may cost the training rows. They always favour the plain
# network, so this bounds the harm done if that network needed no softening.
TRAINING_SLACK = 5e-3
# The most outputs whose exact posterior is solved, to foresee a regression's error.
SOLVED_OUTPUTS = 300


def pick(nll: Tensor, slack: float) -> int:
    """The first candidate, so the widest prior, among those within `slack` of the best."""
    return int((nll <= nll.min() + slack).int().argmax())


def _determined(curvatures: Tensor, square_norm: float) -> float:
    """γ = Σ λ/(λ + δ), the number of weights that the data determine, at the evidence's δ = γ/‖θ‖².

    MacKay's iteration falls toward it from above.
    """
    count = float(len(curvatures))
    for _ in range(50):
        count = (curvatures / (curvatures + count / square_norm)).sum().item()
    return count


def error_growth(kernel: Tensor, total: int, square_norm: float) -> float:
    """A generous estimate of a regression's squared error on new rows, over that on its own.

    This is generalised cross-validation's (1 − γ/total)⁻², for `total` outputs. `kernel` is that of
    a random few of them, in units of the training error. log γ flattens as log n grows, so carrying
    on its slope between half of them and all of them overstates γ.
    """
    n = len(kernel)
    if n < 2 or not square_norm:
        return inf
    half, count = (
        _determined(torch.linalg.eigvalsh(kernel[:k, :k]).clamp(min=1e-300), square_norm)
        for k in (n // 2, n)
    )
    count *= (total / n) ** (log(count / half) / log(n / (n // 2)))
    return (1 - count / total) ** -2 if count < total else inf


def narrowing(variances: Tensor, growth: float) -> float:
    """The factor, 1 at most, that brings the mean of training rows' `variances` down to `growth`.

    They include the noise, and are in units of the training error. A few wide rows can make up that
    mean, so the factor stays above the one under which errors of that size are likeliest.
    """
    return min(1, max(growth / variances.mean().item(), variances.reciprocal().mean().item()))
