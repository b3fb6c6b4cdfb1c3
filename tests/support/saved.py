"""One small posterior of each kind, as in tests/posteriors/format1, and what each predicts."""

import torch
from torch import nn

import pylla


def ramp(*shape):
    """Values that need no random generator and are exact in binary, so the same everywhere."""
    return (torch.arange(torch.Size(shape).numel()).mul(7).remainder(17).view(shape) - 8) / 16


def model():
    layers = nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.LayerNorm(4), nn.Linear(4, 3)
    network = nn.Sequential(*layers)
    for parameter in network.parameters():
        parameter.data = ramp(*parameter.shape)
    return network.double()


X, X_TEST = ramp(16, 1, 3).double().split([13, 3])
LABELS, TARGETS = torch.arange(13) % 3, ramp(13, 3)
WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5]), label_smoothing=0.1)
NOISY = {"sigma_noise": 0.3, "prior_precision": 2.0, "temperature": 1.5}

BUILDERS = {
    "diag": lambda m: pylla.Laplace(m, "regression", "all", "diag", fisher="empirical", **NOISY),
    "kron": lambda m: pylla.Laplace(m, WEIGHTED, "all", "kron", 1.0, ramp(6) + 1, damping=True),
    "ekfac": lambda m: pylla.Laplace(m, "classification", "last_layer", "ekfac", prior_mean=0.1),
    "full": lambda m: pylla.Laplace(
        m, "regression", "subnetwork", "full", torch.tensor([20, 1, 7])
    ),
    "lowrank": lambda m: pylla.Laplace(m, "regression", "all", "lowrank", low_rank=3, **NOISY),
    "gp": lambda m: pylla.FunctionalLaplace(m, "classification", 5),
    "gp_weights": lambda m: pylla.Laplace(m, "regression", "last_layer", "gp", **NOISY),
    "ella": lambda m: pylla.ELLA(m, "regression", 8, 3, **NOISY),
    "valla": lambda m: pylla.VaLLA(m, "classification", "kmeans", 4),
}

SAMPLED = ["MeanField", "GaussianDropout", "SparseVariationalDropout", "WeightDraws"]


def fit(name):
    if name == "WeightDraws":
        density = pylla.samplers.LogPosterior(model(), "regression", (X, TARGETS))
        return density.posterior(ramp(2, 3, 29).double())
    if name in SAMPLED:
        posterior = getattr(pylla.variational, name)(model(), "regression")
        posterior.fit((X, TARGETS), iterations=3)
        return posterior
    posterior = BUILDERS[name](model())
    y = TARGETS if posterior.likelihood.name == "regression" else LABELS
    posterior.fit((X, y), **({"iterations": 3} if name == "valla" else {}))
    return posterior


def answers(posterior):
    found = posterior.predictive_moments(X_TEST)[1].flatten().tolist()
    has_evidence = hasattr(posterior, "log_marginal_likelihood")
    evidence = [posterior.log_marginal_likelihood()] if has_evidence else []
    return [*found, posterior.sigma_noise.item(), *map(float, evidence)]
