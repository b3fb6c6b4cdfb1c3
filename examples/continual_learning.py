"""Learn tasks one after another, with each posterior as the next task's prior.

Each task is the handwritten digits with their pixels in another order, and its data is gone when
the next arrives. Plain training forgets. The posterior holds the weights that the earlier tasks
need and leaves the others free.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import pylla


def learn(tasks: list[tuple[Tensor, Tensor]], steps: int, remember: bool) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 100), nn.Tanh(), nn.Linear(100, 10))
    # A lower temperature holds the old tasks harder, and leaves less room for new ones.
    posterior = pylla.Laplace(model, "classification", "all", "kron", temperature=0.1)
    for x, y in tasks:
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(steps):
            # Until the first fit, log_prob is the prior's: ordinary weight decay.
            weights = parameters_to_vector(model.parameters())
            log_prior = posterior.log_prob(weights, normalized=False)
            loss = nn.functional.cross_entropy(model(x), y, reduction="sum") - log_prior
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if remember:  # add this task's curvature, and move the mean to the present weights
            posterior.fit((x, y), override=False)
    return model


def main(count: int = 4, steps: int = 200, seed: int = 0) -> dict[str, list[float]]:
    torch.manual_seed(seed)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    training, test = torch.randperm(len(labels)).tensor_split([800])
    versions = [images[:, torch.randperm(64)].float() / 16 for _ in range(count)]

    accuracies = {}
    print("Test accuracy on each task, after the last")
    for name, remember in {"plain": False, "Laplace": True}.items():
        torch.manual_seed(seed)  # the same start for both
        model = learn([(x[training], labels[training]) for x in versions], steps, remember)
        right = [model(x[test]).argmax(1) == labels[test] for x in versions]
        accuracies[name] = torch.stack(right).float().mean(1).tolist()
        print(f"{name:8}" + "".join(f"{value:7.3f}" for value in accuracies[name]))
    return accuracies


if __name__ == "__main__":
    main()
