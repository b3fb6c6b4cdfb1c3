"""Calibrate an image classifier after training, without touching its weights.

A network that fits its training images is too sure of its mistakes. A posterior softens each
prediction by its own variance, which lowers the negative log-likelihood (NLL) of new images.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pylla
from pylla import metrics


def train(loader: DataLoader, epochs: int) -> nn.Module:
    """Put your own trained model here. It must return logits."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 4 * 4, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


def main(epochs: int = 100, inducing: int = 100, seed: int = 0) -> dict[str, tuple]:
    torch.manual_seed(seed)
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    splits = torch.randperm(len(labels)).tensor_split([300, 700])
    training, validation, (x, y) = ((images[rows], labels[rows]) for rows in splits)
    loader = DataLoader(TensorDataset(*training), batch_size=100, shuffle=True)
    model = train(loader, epochs)

    # The cheapest posterior: the last layer alone, in one pass. Its prior is then chosen on images
    # that the network has not trained on. Data is a loader, or just a pair of tensors.
    laplace = pylla.Laplace(model, "classification")
    laplace.fit(loader)
    laplace.optimize_hyperparameters(validation)

    # VaLLA makes every weight uncertain, and chooses its own prior.
    valla = pylla.VaLLA(model, "classification", num_inducing=inducing)
    valla.fit(loader, val_loader=validation)

    # Calling a posterior gives probabilities [N, C].
    predictions = {"plain": model(x).detach().softmax(1), "Laplace": laplace(x), "VaLLA": valla(x)}
    scores = {}
    print(f"{'':9}{'accuracy':>9}{'NLL':>8}{'ECE':>8}{'confidence when wrong':>23}")
    for name, p in predictions.items():
        confidence, predicted = p.max(1)
        accuracy, wrong = (predicted == y).float().mean(), confidence[predicted != y].mean()
        scores[name] = accuracy.item(), metrics.nll(p, y), metrics.ece(p, y), wrong.item()
        print("{:9}{:9.3f}{:8.3f}{:8.3f}{:23.3f}".format(name, *scores[name]))
    return scores


if __name__ == "__main__":
    main()
