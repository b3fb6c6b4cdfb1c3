"""Probabilistic PCA by EM, on scikit-learn's digits: x = Wz + μ + N(0, σ²I), with z ~ N(0, I).

At the optimum W spans the leading principal axes, and σ² is the mean of the other eigenvalues.
Being a density, the model can also fill in missing pixels.
"""

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor
from torch.distributions import LowRankMultivariateNormal


def em(x: Tensor, rank: int, steps: int = 300) -> LowRankMultivariateNormal:
    """The fitted density of x, N(μ, WWᵀ + σ²I)."""
    (N, D), mean = x.shape, x.mean(0)
    x, W, variance = x - mean, torch.randn(D, rank, dtype=x.dtype), x.var()
    for _ in range(steps):
        # E: given x, z is Gaussian.
        covariance = (W.T @ W / variance + torch.eye(rank)).inverse()
        z = x @ W @ covariance / variance
        # M: regress x on z, with z's second moments in place of its squares.
        W = torch.linalg.solve(N * covariance + z.T @ z, z.T @ x).T
        variance = ((x - z @ W.T).square().sum() / N + (W @ covariance * W).sum()) / D
    return LowRankMultivariateNormal(mean, W, variance.expand(D))


def fill_in(model: LowRankMultivariateNormal, x: Tensor, seen: Tensor) -> Tensor:
    """Rows x [N, D], with the pixels outside the mask `seen` [D] at their conditional means."""
    W, noise = model.cov_factor[seen], model.cov_diag[0]
    precision = W.T @ W + noise * torch.eye(W.shape[1])
    z = torch.linalg.solve(precision, W.T @ (x - model.mean)[:, seen].T)
    return x.where(seen, model.mean + (model.cov_factor @ z).T)


def main(steps: int = 300) -> Figure:
    torch.manual_seed(0)
    x = torch.tensor(load_digits().data) / 16
    held_out, model, seen = x[:10], em(x[10:], 12, steps), torch.randperm(64) < 36
    figure, (left, right) = plt.subplots(1, 2, figsize=(13, 3.6), width_ratios=(1, 2.2))
    left.plot(torch.linalg.eigvalsh(x[10:].T.cov()).flip(0), ".", label="the data's")
    left.plot(torch.linalg.eigvalsh(model.covariance_matrix).flip(0), label="the model's")
    left.set_title("eigenvalues of the covariance")
    left.legend()
    rows = torch.stack([held_out, held_out.where(seen, torch.nan), fill_in(model, held_out, seen)])
    sheet = rows.view(3, 10, 8, 8).transpose(1, 2).reshape(24, 80)
    right.imshow(sheet, plt.get_cmap("gray_r").with_extremes(bad="lightblue"), vmin=0, vmax=1)
    right.set(xticks=[], yticks=[4, 12, 20], yticklabels=["held out", "seen", "filled in"])
    figure.tight_layout()
    return figure


if __name__ == "__main__":
    main().savefig("probabilistic_pca.png")
