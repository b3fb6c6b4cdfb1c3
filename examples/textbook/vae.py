"""A variational autoencoder on scikit-learn's digits, and two ways to score outliers with it.

An image's ELBO is E_q[log p(x | z)] − KL(q(z | x) ‖ p(z)). A low ELBO says that the model cannot
explain the image. A high KL says only that its code is unusual, and an outlier's need not be.
With no hidden layer, the model is probabilistic PCA.
"""

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence


def network(inputs: int, hidden: int, outputs: int) -> nn.Module:
    if not hidden:
        return nn.Linear(inputs, outputs)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class VAE(nn.Module):
    def __init__(self, pixels: int, latents: int, hidden: int) -> None:
        super().__init__()
        self.encoder = network(pixels, hidden, 2 * latents)
        self.decoder = network(latents, hidden, pixels)
        self.log_noise = nn.Parameter(torch.tensor(-1.0))

    def forward(self, x: Tensor, draws: int = 1) -> tuple[Tensor, Tensor]:
        """Each row's ELBO, from pathwise draws, and its KL term."""
        mean, log_scale = self.encoder(x).chunk(2, 1)
        q = Normal(mean, log_scale.exp())
        fit = Normal(self.decoder(q.rsample((draws,))), self.log_noise.exp()).log_prob(x)
        kl = kl_divergence(q, Normal(0, 1)).sum(1)
        return fit.sum(2).mean(0) - kl, kl


def train(x: Tensor, latents: int = 8, hidden: int = 128, steps: int = 3000) -> VAE:
    vae = VAE(x.shape[1], latents, hidden)
    optimizer = torch.optim.Adam(vae.parameters())
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        optimizer.zero_grad()
        (-vae(x[torch.randint(len(x), (128,))])[0].mean()).backward()
        optimizer.step()
    return vae.requires_grad_(False)


def outlier_scores(vae: VAE, x: Tensor) -> dict[str, Tensor]:
    elbo, kl = vae(x, draws=20)
    return {"−ELBO": -elbo, "KL": kl}


def main(steps: int = 3000) -> Figure:
    torch.manual_seed(0)
    x, labels = map(torch.tensor, load_digits(return_X_y=True))
    known, outliers = x[labels != 4].float() / 16, x[labels == 4].float() / 16
    known = known[torch.randperm(len(known))]
    vae, digits = train(known[len(outliers) :], steps=steps), known[: len(outliers)]
    figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    images = nn.functional.pad(vae.decoder(torch.randn(36, 8)).view(6, 6, 8, 8), (1, 1, 1, 1))
    axes[0].imshow(images.transpose(1, 2).reshape(60, 60), "gray_r", vmin=0, vmax=1)
    axes[0].set(title="decoded draws from the prior", xticks=[], yticks=[])
    scores = outlier_scores(vae, torch.cat([digits, outliers]))
    for ax, (name, score) in zip(axes[1:], scores.items(), strict=True):
        auc = roc_auc_score(torch.arange(len(score)) >= len(digits), score)
        names = ["held-out digits", "fours, never seen"]
        ax.hist(score.view(2, -1).T, 40, histtype="stepfilled", alpha=0.6, label=names)
        ax.set(xlabel=name, title=f"AUC {auc:.3f}")
    axes[1].legend()
    return figure


if __name__ == "__main__":
    main().savefig("vae.png")
