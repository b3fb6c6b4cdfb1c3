"""Scores of predictions, computed in float64 on the CPU from tensors or arrays.

The Gaussian scores take what a regression posterior returns: a mean [N, C], and variances [N, C]
or a covariance [N, C, C]. Those leave out the observation noise, so `sigma_noise` has no default:
pass `posterior.sigma_noise`, or 0 if the variance already holds the noise. Noise that belongs to
the likelihood may be [C] or [N, C]. With one output, [N] may stand for [N, 1].
"""

from math import pi, sqrt
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import MultivariateNormal
from torch.special import entr, ndtri, xlog1py, xlogy

from ._utils.arguments import check_count
from ._utils.inputs import check_finite
from .curvature.base import variances
from .likelihoods import CategoricalLikelihood

__all__ = [
    "Reliability",
    "bernoulli_nll",
    "brier",
    "coverage",
    "crps",
    "ece",
    "entropy",
    "gaussian_nll",
    "nll",
    "ood_auc",
    "reliability",
]

Values = Tensor | ArrayLike


class Reliability(NamedTuple):
    """For each bin of confidence that holds a row: mean confidence, accuracy and share of rows."""

    confidence: Tensor
    accuracy: Tensor
    share: Tensor


def nll(probabilities: Values, labels: Values) -> float:
    """The mean of −log p[label] in nats, for class probabilities [N, C] and labels [N]."""
    p, y = _labelled(probabilities, labels)
    return -p.gather(1, y[:, None]).log().mean().item()


def bernoulli_nll(probabilities: Values, targets: Values) -> float:
    """−log p(y) of independent binary outputs [N, C], summed over outputs, averaged over rows."""
    p = _unit("probabilities", _columns("probabilities", probabilities))
    y = _unit("targets", _columns("targets", targets, like=p))
    # binary_cross_entropy would cap each term at 100, and hide a certain, wrong answer.
    return -(xlogy(y, p) + xlog1py(1 - y, -p)).sum(1).mean().item()


def brier(probabilities: Values, labels: Values) -> float:
    """The mean squared distance from the probabilities to the one-hot label, in [0, 2]."""
    p, y = _labelled(probabilities, labels)
    hot = y[:, None] == torch.arange(p.shape[1], device=p.device)
    return torch.where(hot, 1 - p, p).square().sum(1).mean().item()


def reliability(probabilities: Values, labels: Values, bins: int = 15) -> Reliability:
    """Accuracy against the top class's probability, in equal bins [a, b); the last includes 1."""
    bins = check_count("bins", bins)
    p, y = _labelled(probabilities, labels)
    confidence, predicted = p.max(1)
    index = (confidence * bins).long().clamp(max=bins - 1)
    counts = index.bincount().double()
    means = (index.bincount(values) / counts for values in (confidence, (predicted == y).double()))
    return Reliability(*(values[counts > 0] for values in (*means, counts / len(y))))


def ece(probabilities: Values, labels: Values, bins: int = 15) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy."""
    confidence, accuracy, share = reliability(probabilities, labels, bins)
    return ((confidence - accuracy).abs() * share).sum().item()


def entropy(probabilities: Values) -> Tensor:
    """Each row's predictive entropy [N], in nats: a score for `ood_auc`."""
    return entr(_probabilities(probabilities)).sum(1)


def ood_auc(in_scores: Values, out_scores: Values) -> float:
    """The chance that an out-of-distribution row scores higher than an in-distribution one.

    A tie counts one half. The scores, [N] and [M], measure uncertainty, as `entropy` does.
    """
    inside, outside = _vector("in_scores", in_scores).sort()[0], _vector("out_scores", out_scores)
    below, up_to = (torch.searchsorted(inside, outside, right=right) for right in (False, True))
    return int((below + up_to).sum()) / (2 * len(inside) * len(outside))


def gaussian_nll(mean: Values, variance: Values, targets: Values, *, sigma_noise: Values) -> float:
    """The mean over rows of −log N(y; mean, Σ + σ²I). Variances [N, C] stand for a diagonal Σ."""
    mean, total = _gaussian(mean, variance, sigma_noise)
    errors = _columns("targets", targets, like=mean) - mean
    if total.ndim == 2:
        errors, total = errors.reshape(-1, 1), total.reshape(-1, 1, 1)
    root, failed = torch.linalg.cholesky_ex(total)
    if failed.any():
        raise ValueError(
            f"with sigma_noise={sigma_noise!r}, a variance is zero or a covariance is not positive "
            "definite, so there is no density; pass the posterior's sigma_noise"
        )
    normal = MultivariateNormal(torch.zeros_like(errors), scale_tril=root, validate_args=False)
    return -normal.log_prob(errors).sum().item() / len(mean)


def crps(mean: Values, variance: Values, targets: Values, *, sigma_noise: Values) -> float:
    """The continuous ranked probability score of each output's Gaussian, averaged over all."""
    errors, std = _errors(mean, variance, targets, sigma_noise)
    # E|X − y| − ½E|X − X′|, in a form that tends to |error| as the deviation vanishes.
    z = (errors / (sqrt(2) * std)).nan_to_num()
    return (errors * z.erf() + std * (sqrt(2) * (-z * z).exp() - 1) / sqrt(pi)).mean().item()


def coverage(
    mean: Values,
    variance: Values,
    targets: Values,
    *,
    sigma_noise: Values,
    level: float = 0.95,
) -> float:
    """The share of targets inside their Gaussian's central interval of probability `level`."""
    if not 0 < level < 1:
        raise ValueError(f"level must be a probability between 0 and 1, such as 0.95, got {level}")
    errors, std = _errors(mean, variance, targets, sigma_noise)
    return (errors.abs() <= -ndtri(std.new_tensor((1 - level) / 2)) * std).double().mean().item()


def _tensor(name: str, values: Values) -> Tensor:
    """Finite and not empty, on the CPU, in the type it came in. It may be the caller's memory."""
    # NumPy keeps Python's floats in 64 bits, and its copy has no negative strides.
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if tensor.numel() == 0:
        raise ValueError(f"{name} must not be empty, got shape {list(tensor.shape)}")
    if tensor.is_complex():
        raise ValueError(f"{name} must be real, got {tensor.dtype}")
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        check_finite(tensor, name)
    return tensor


def _columns(name: str, values: Values, like: Tensor | None = None) -> Tensor:
    """As float64 [N, C]. [N] becomes [N, 1], and nothing is broadcast."""
    given = _tensor(name, values)
    tensor = given[:, None] if given.ndim == 1 else given
    if tensor.ndim != 2 or (like is not None and tensor.shape != like.shape):
        wanted = "[N] or [N, C]" if like is None else list(like.shape)
        raise ValueError(f"{name} must have shape {wanted}, got {list(given.shape)}")
    return tensor.double()


def _vector(name: str, values: Values) -> Tensor:
    tensor = _columns(name, values)
    if tensor.shape[1] != 1:
        raise ValueError(f"{name} must hold one number a row, got shape {list(tensor.shape)}")
    return tensor[:, 0].contiguous()


def _unit(name: str, tensor: Tensor) -> Tensor:
    """In [0, 1], which a float32 average of probabilities can overshoot by a rounding."""
    low, high = map(float, tensor.aminmax())
    if low < 0 or high > 1 + 1e-6:
        hint = "; if these are logits, apply softmax or sigmoid" if name == "probabilities" else ""
        raise ValueError(f"{name} must lie in [0, 1], got {low if low < 0 else high:.7g}{hint}")
    return tensor.clamp(max=1)


def _probabilities(values: Values) -> Tensor:
    given = _tensor("probabilities", values)
    if given.ndim != 2 or given.shape[1] < 2:
        raise ValueError(
            f"probabilities must have shape [N, C] with C ≥ 2, got {list(given.shape)}; "
            "for one binary output, pass the columns 1 − p and p"
        )
    p = _unit("probabilities", given.double())
    sums = p.sum(1)
    row = int((sums - 1).abs().argmax())
    rounding = torch.finfo(given.dtype).eps if given.is_floating_point() else 0
    if abs(sums[row] - 1) > max(1e-4, rounding):
        raise ValueError(
            f"probabilities must sum to 1, but row {row} sums to {sums[row]:.6g}; apply softmax "
            "to logits, or use bernoulli_nll for independent binary outputs"
        )
    return p


def _labelled(probabilities: Values, labels: Values) -> tuple[Tensor, Tensor]:
    p, y = _probabilities(probabilities), _tensor("labels", labels)
    if y.shape == p.shape:  # the likelihood would take these as probabilities
        raise ValueError(
            f"labels must be class indices [{len(p)}], got {list(y.shape)}; "
            "for one-hot labels, pass labels.argmax(1)"
        )
    return p, CategoricalLikelihood().targets(p, y)


def _noise(sigma_noise: Values, mean: Tensor) -> Tensor:
    """σ [N, C], from one number, one for each output, or one for each target."""
    noise, (N, C) = _tensor("sigma_noise", sigma_noise).double(), mean.shape
    if noise.numel() == 1 or (noise.shape == (N,) and C == 1):
        noise = noise.reshape(-1, 1)
    elif noise.shape not in ((C,), (N, C)):
        raise ValueError(
            f"sigma_noise must be one number, or have shape {[C]} or {[N, C]}, "
            f"got {list(noise.shape)}"
        )
    if (least := noise.min()) < 0:
        raise ValueError(f"sigma_noise must not be negative, got {least:.6g}")
    return noise.expand(N, C)


def _gaussian(mean: Values, variance: Values, sigma_noise: Values) -> tuple[Tensor, Tensor]:
    """The mean [N, C], and the variances [N, C] or covariance [N, C, C] with the noise added."""
    mean, given = _columns("mean", mean), _tensor("variance", variance).double()
    N, C = mean.shape
    spread = given[:, None] if given.ndim == 1 else given
    if spread.shape not in ((N, C), (N, C, C)):
        raise ValueError(
            f"variance must have shape {[N, C]} or {[N, C, C]}, got {list(given.shape)}; "
            "predict the same rows as for the mean, without joint=True"
        )
    if (least := variances(spread).min()) < 0:
        raise ValueError(f"variance must not be negative, got {least:.6g}")
    scatter = _noise(sigma_noise, mean).square()
    if spread.ndim == 2:
        return mean, spread + scatter
    total = spread + scatter.diag_embed()
    std = variances(total).sqrt()
    if ((total - total.mT).abs() > 1e-2 * std[:, :, None] * std[:, None]).any():
        raise ValueError("a covariance must be symmetric; if this is a factor L, pass L @ L.mT")
    return mean, total


def _marginals(mean: Values, variance: Values, sigma_noise: Values) -> tuple[Tensor, Tensor]:
    """Each output's mean and standard deviation [N, C], with the noise."""
    mean, total = _gaussian(mean, variance, sigma_noise)
    return mean, variances(total).sqrt()


def _errors(
    mean: Values, variance: Values, targets: Values, sigma_noise: Values
) -> tuple[Tensor, Tensor]:
    mean, std = _marginals(mean, variance, sigma_noise)
    return _columns("targets", targets, like=mean) - mean, std
