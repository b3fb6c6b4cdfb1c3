"""Bayesian optimisation in BoTorch, with a network in place of the Gaussian process.

Each round trains the network further on the points so far, and evaluates the objective where its
posterior expects the most improvement. Regret is how far the best value is from the true maximum.
"""

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from torch import Tensor, nn

import pylla
from pylla.integrations.botorch import PyllaModel

OBJECTIVE = Branin(negate=True)  # put your own costly function here
BOUNDS = torch.tensor([[-1.0, -1.0], [1.0, 1.0]], dtype=torch.float64)
START = 6  # random points


def evaluate(x: Tensor) -> Tensor:
    """Networks like centred inputs, so the search runs on [−1, 1]²."""
    low, high = OBJECTIVE.bounds
    return OBJECTIVE(low + (high - low) * (x + 1) / 2)[:, None]


def propose(network: nn.Module, x: Tensor, y: Tensor, steps: int) -> Tensor:
    y = -(-y).sqrt()  # Branin's steep corners would hide the rest; drop this for your own
    y = (y - y.mean()) / y.std()
    optimizer = torch.optim.Adam(network.parameters(), 0.01, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(network(x), y).backward()
        optimizer.step()

    # With so few rows, the exact posterior over all weights is also the cheapest.
    # A lower prior precision explores more.
    posterior = pylla.FunctionalLaplace(network, "regression", sigma_noise=0.01, prior_precision=10)
    posterior.fit((x, y))

    acquisition = LogExpectedImprovement(PyllaModel(posterior), best_f=y.max())
    candidate, _ = optimize_acqf(acquisition, BOUNDS, q=1, num_restarts=4, raw_samples=256)
    return candidate


def main(rounds: int = 24, steps: int = 100, seed: int = 0) -> tuple[Tensor, Tensor]:
    torch.manual_seed(seed)
    x = 2 * torch.rand(START, 2, dtype=torch.float64) - 1
    y = evaluate(x)
    # In float64, or the covariance of close candidates is singular to rounding.
    network = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    ).double()
    for _ in range(rounds):
        candidate = propose(network, x, y, steps)
        x, y = torch.cat([x, candidate]), torch.cat([y, evaluate(candidate)])

    # The baseline is the median of 100 random searches from the same start.
    tries = evaluate(2 * torch.rand(100 * rounds, 2, dtype=torch.float64) - 1).view(100, rounds)
    tries = torch.cat([y[:START].T.expand(100, -1), tries], 1)
    regret = OBJECTIVE.optimal_value - y[:, 0].cummax(0).values
    baseline = OBJECTIVE.optimal_value - tries.cummax(1).values.median(0).values
    print(f"{'evaluations':>11}{'regret':>9}{'random search':>15}")
    for count in range(START, len(y) + 1, 4):
        print(f"{count:11}{regret[count - 1]:9.3f}{baseline[count - 1]:15.3f}")
    return regret, baseline


if __name__ == "__main__":
    main()
