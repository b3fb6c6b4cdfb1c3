"""Closed-form approximations to the mean of a softmax or sigmoid under a Gaussian."""

from math import log, pi

import torch
from torch import Tensor


def probit_scaled(mean: Tensor, variance: Tensor) -> Tensor:
    """Logits whose link approximates the link's mean (MacKay, 1992)."""
    return mean * (1 + pi / 8 * variance).rsqrt()


def bridge(mean: Tensor, covariance: Tensor, normalise: bool) -> Tensor:
    """The mean [N, C] of the Dirichlet that the Laplace bridge (Hobbhahn et al., 2022) gives:

        α_c = (1 − 2/C + exp(μ_c) Σ exp(−μ) / C²) / Σ_cc,

    after conditioning the logits on a zero sum and, to `normalise`, scaling their mean variance
    to √(C/2).
    """
    C = mean.shape[1]
    sums, variance = covariance.sum(2), covariance.diagonal(0, 1, 2)
    total = sums.sum(1, keepdim=True)
    free = total > 1e-12 * variance.sum(1, keepdim=True)  # else the sum is certain already
    gain = sums / total.where(free, 1)
    mean = mean - gain.where(free, 1 / C) * mean.sum(1, keepdim=True)
    variance = variance - gain.where(free, 0) * sums
    spread = (variance > 0).all(1, keepdim=True)  # a certain logit has no Dirichlet
    fallback, variance = probit_scaled(mean, variance.clamp(min=0)), variance.where(spread, 1)
    if normalise:
        mean = mean * (variance.mean(1, keepdim=True) / (C / 2) ** 0.5).rsqrt()
    log_alpha = mean + (-mean).logsumexp(1, keepdim=True) - 2 * log(C)
    if C > 2:
        log_alpha = log_alpha.logaddexp(torch.full_like(mean, log(1 - 2 / C)))
    return (log_alpha - variance.log()).where(spread, fallback).softmax(1)
