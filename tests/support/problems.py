"""Small fitted problems."""

from functools import cache

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset
from zoo import mlp

from pylla import Laplace

LIKELIHOODS = ["regression", "classification"]


def problem(likelihood, rows=12, widths=(4, 8, 3), dtype=torch.float64, device="cpu"):
    """An untrained model, training inputs and targets, and test inputs."""
    torch.manual_seed(0)
    model = mlp(*widths).to(device, dtype)
    x, x_test = torch.randn(rows + 5, widths[0], dtype=dtype).to(device).split([rows, 5])
    if likelihood == "regression":
        y = model(x).detach() + 0.3 * torch.randn(rows, widths[-1], dtype=dtype).to(device)
    else:
        y = (torch.arange(rows) % widths[-1]).to(device)
    return model, x, y, x_test


def fitted(model, likelihood, x, y, structure="full", subset="all", **options):
    la = Laplace(model, likelihood, subset, structure, **options)
    la.fit(DataLoader(TensorDataset(x, y), batch_size=5))
    return la


def train(model, x, y, steps, lr):
    loss = F.mse_loss if y.is_floating_point() else F.cross_entropy
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    for _ in range(steps):
        loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@cache
def sine(seed=0):
    """A trained float32 1-20-1 network, its 128 points, and test inputs among and beyond them."""
    torch.manual_seed(seed)
    x = 4 * torch.rand(128, 1) - 2
    y = (2 * x).sin() + 0.1 * torch.randn_like(x)
    x_test = torch.cat([torch.linspace(-4, 4, 60)[:, None], x[:20]])
    return train(mlp(1, 20, 1), x, y, 400, 2e-2), x, y, x_test


@cache
def digits(seed=0, steps=300):
    """A network trained on scikit-learn's digits, and its training, validation and test rows."""
    torch.manual_seed(seed)
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    parts = [
        (x[rows].float() / 16, y[rows]) for rows in torch.randperm(1797).split([900, 300, 597])
    ]
    return train(mlp(64, 50, 50, 10), *parts[0], steps, 1e-2), *parts
