"""Detect inputs that are unlike the training data.

The network sees only the digits 0 to 4. A score of uncertainty should then rank any other image
above a new 0 to 4. The AUC is the chance that it does: 0.5 is guessing, and 1 is perfect.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import pylla
from pylla import metrics


def main(steps: int = 500, seed: int = 0) -> dict[str, list[tuple[float, float]]]:
    torch.manual_seed(seed)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    known = (labels < 5).nonzero()[:, 0]
    training, validation, test = known[torch.randperm(len(known))].tensor_split([400, 650])
    x, y, familiar = images[training], labels[training], images[test]
    foreign = {
        "digits 5-9": images[labels >= 5],
        "upside down": familiar.view(-1, 8, 8).flip(1).flatten(1),
        "noise": torch.rand(250, 64),
    }

    model = nn.Sequential(nn.Linear(64, 50), nn.ReLU(), nn.Linear(50, 5))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    # All weights, since an image can be strange in ways that the last layer no longer sees.
    posterior = pylla.Laplace(model, "classification", "all", "kron")
    posterior.fit((x, y))
    # The marginal likelihood's wide prior is good for telling inputs apart, but can blur every
    # probability. For calibration, use optimize_hyperparameters.
    posterior.optimize_prior_precision()

    def disagreement(x: Tensor) -> Tensor:
        """The mutual information: how far plausible networks differ on an image's class."""
        draws = posterior.predictive_samples(x, n_samples=200)  # probabilities [S, N, C]
        each = metrics.entropy(draws.flatten(0, 1)).view(len(draws), -1)
        return metrics.entropy(draws.mean(0)) - each.mean(0)

    scores = {
        "plain entropy": lambda x: metrics.entropy(model(x).detach().softmax(1)),
        "posterior entropy": lambda x: metrics.entropy(posterior(x)),
        "mutual information": disagreement,
    }
    found = {}
    print(f"{'AUC (share flagged)':20}" + "".join(f"{name:>15}" for name in foreign))
    for name, score in scores.items():
        # A threshold needs no foreign data: this one flags 5% of held-out familiar images.
        threshold, usual = score(images[validation]).quantile(0.95), score(familiar)
        found[name] = [
            (metrics.ood_auc(usual, values), (values > threshold).double().mean().item())
            for values in map(score, foreign.values())
        ]
        print(f"{name:20}" + "".join(f"{auc:9.3f} ({share:3.0%})" for auc, share in found[name]))
    return found


if __name__ == "__main__":
    main()
