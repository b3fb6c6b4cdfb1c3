"""Choose among networks by their marginal likelihood, with no validation data.

The marginal likelihood rewards fit, and charges for the weights that the fit had to tune. Here it
picks the architecture, and within each one it learns the weight decay and the noise.
"""

import torch
from torch import Tensor, nn

import pylla
from pylla import metrics

NOISE = 0.2
CANDIDATES = {
    "linear": lambda: nn.Linear(1, 1),
    "2 tanh units": lambda: nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1)),
    "20 tanh units": lambda: nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1)),
    "20-20 tanh units": lambda: nn.Sequential(
        nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1)
    ),
}


def make_data(rows: int) -> tuple[Tensor, Tensor]:
    x = 4 * torch.rand(rows, 1) - 2
    return x, (4 * x).sin() + NOISE * torch.randn(rows, 1)


def main(names: tuple = tuple(CANDIDATES), epochs: int = 1000, seed: int = 0) -> dict[str, tuple]:
    torch.manual_seed(seed)
    training, (x, y) = make_data(100), make_data(2000)

    scores = {}
    print(f"{'':18}{'log p(y)':>9}{'noise':>8}{'test NLL':>10}")
    for name in names:
        # Every 50 epochs this fits a Laplace posterior, and tunes the noise and a prior for each
        # parameter on it. For a model that is trained already, see optimize_hyperparameters().
        posterior, *_ = pylla.marglik_training(
            CANDIDATES[name](),
            training,
            "regression",
            hessian_structure="full",
            optimizer_kwargs={"lr": 0.02},
            n_epochs=epochs,
            marglik_frequency=50,
            prior_prec_init=0.1,
            sigma_noise_init=0.3,
        )
        evidence, noise = posterior.log_marginal_likelihood().item(), posterior.sigma_noise.item()
        # The test rows only check the choice.
        scores[name] = evidence, noise, metrics.gaussian_nll(*posterior(x), y, sigma_noise=noise)
        print("{:18}{:9.1f}{:8.3f}{:10.3f}".format(name, *scores[name]))
    print(f"Chosen: {max(scores, key=scores.get)}. The true noise is {NOISE}.")
    return scores


if __name__ == "__main__":
    main()
