"""Two unbiased gradients of the ELBO, on Bayesian linear regression with q = N(m, diag(s²)).

With w = m + s·ε and ℓ(w) = log p(y, w), the gradient of E_q[ℓ] is the mean of either

    ∇ ℓ(m + s·ε)            pathwise, which uses ℓ's slope, or
    ℓ(w) ∇ log q(w)         log-derivative, which uses only its value.

The entropy adds 1 to the gradient in each log s. `pylla.variational.MeanField` is pathwise too,
but by default draws a linear layer's outputs and not its weights, which lowers the variance again.
"""

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from torch import Tensor

from pylla.variational import MeanField

SIGMA = 0.5  # of the noise; the prior is N(0, I)


def make_data(rows: int = 40) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, 2) @ torch.tensor([[1.0, 0.8], [0.0, 0.6]])
    return x, x @ torch.tensor([1.0, -0.5]) + SIGMA * torch.randn(rows)


def posterior(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Its mean, and its precision Λ. The best q has that mean, and s² = 1 / diag Λ."""
    precision = x.T @ x / SIGMA**2 + torch.eye(x.shape[1])
    return torch.linalg.solve(precision, x.T @ y / SIGMA**2), precision


def log_joint(w: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """ℓ [S] at weights [S, D], less a constant."""
    return -0.5 * (((y - w @ x.T) / SIGMA).square().sum(1) + w.square().sum(1))


def pathwise(m: Tensor, s: Tensor, x: Tensor, y: Tensor, draws: int) -> Tensor:
    """Estimates [S, 2·D] of the gradient in (m, log s), one from each draw."""
    noise = torch.randn(draws, len(m))
    slope = torch.func.grad(lambda w: log_joint(w, x, y).sum())(m + s * noise)
    return torch.cat([slope, slope * s * noise + 1], 1)


def log_derivative(m: Tensor, s: Tensor, x: Tensor, y: Tensor, draws: int) -> Tensor:
    noise = torch.randn(draws, len(m))
    value = log_joint(m + s * noise, x, y)[:, None]
    return torch.cat([value * noise / s, value * (noise.square() - 1) + 1], 1)


def mean_field(x: Tensor, y: Tensor, iterations: int = 2000) -> tuple[Tensor, Tensor]:
    """m and s, from pylla."""
    model = torch.nn.Linear(x.shape[1], 1, bias=False)
    q = MeanField(model, "regression", sigma_noise=SIGMA, prior_precision=1.0)
    q.fit((x, y[:, None]), iterations=iterations, lr=0.05)
    return q.mean, q.posterior_scale


def main(iterations: int = 2000) -> Figure:
    torch.manual_seed(0)
    x, y = make_data()
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for estimator in (log_derivative, pathwise):
        estimates = estimator(torch.zeros(2), torch.full((2,), 0.1), x, y, 20_000)[:, 0]
        label = f"{estimator.__name__}: {estimates.mean():.0f} ± {estimates.std():.0f}"
        left.hist(estimates, 200, range=(-1000, 1000), density=True, alpha=0.7, label=label)
    left.set(xlabel="one draw's estimate of ∂ELBO/∂m₁", yscale="log")

    (mean, precision), (m, s) = posterior(x, y), mean_field(x, y, iterations)
    angles = torch.linspace(0, 2 * torch.pi, 200)
    circle = 2 * torch.stack([angles.cos(), angles.sin()], 1)
    right.plot(*(mean + circle @ torch.linalg.cholesky(precision).inverse()).T, label="posterior")
    right.plot(*(mean + circle * precision.diagonal().rsqrt()).T, label="the best q")
    right.plot(*(m + circle * s).T, "--", label="MeanField")
    right.set(xlabel="w₁", ylabel="w₂", title="two standard deviations")
    left.legend()
    right.legend()
    return figure


if __name__ == "__main__":
    main().savefig("gradient_estimators.png")
