"""Training a network and its hyperparameters together (Immer et al., 2021)."""

from copy import deepcopy
from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from tqdm import trange

from .._utils import inputs
from .._utils.arguments import check_choice, check_count, positive_scalar
from ..curvature import Scale
from ..data.batches import Data, Source
from ..data.observations import observed
from ..kernels._op import HALF_DTYPES
from ..likelihoods import GaussianLikelihood, LikelihoodLike
from ..linearize.model.adapter import call
from ..linearize.network import Network
from .arguments import refuse
from .laplace import ParametricLaplace


def _noise_by_mackay(posterior: ParametricLaplace, data: Data) -> Tensor:
    """σ_c² = squared error / (N − the number of weights that output c determines)."""
    errors = spread = posterior._prior.new_zeros(())
    for x, y in data:
        mean, variance = posterior(x, diagonal_output=True)
        errors = errors + (posterior.likelihood.targets(mean, y) - mean).square().sum(0)
        spread = spread + variance.sum(0)
    determined = spread / posterior.likelihood.sigma_noise.to(spread).square()
    return (errors / (posterior.n_data - determined).clamp(min=1)).sqrt()


@torch.inference_mode(False)
@torch.enable_grad()
def marglik_training(
    model: nn.Module,
    train_loader: Source,
    likelihood: LikelihoodLike = "classification",
    hessian_structure: str = "kron",
    backend: type | None = None,
    optimizer_cls: type[Optimizer] = Adam,
    optimizer_kwargs: dict[str, Any] | None = None,
    scheduler_cls: type[LRScheduler] | None = None,
    scheduler_kwargs: dict[str, Any] | None = None,
    n_epochs: int = 300,
    lr_hyp: float = 1e-1,
    prior_structure: str = "layerwise",
    n_epochs_burnin: int = 0,
    n_hypersteps: int = 10,
    marglik_frequency: int = 1,
    prior_prec_init: float = 1.0,
    sigma_noise_init: float = 1.0,
    temperature: float = 1.0,
    fix_sigma_noise: bool = False,
    progress_bar: bool = False,
    enable_backprop: bool = False,
    dict_key_x: str = "input_ids",
    dict_key_y: str = "labels",
    **options: Any,
) -> tuple[ParametricLaplace, nn.Module, list[float], list[float]]:
    """Train `model` in place on its log joint, and the prior and noise on the marginal likelihood.

    After `n_epochs_burnin`, every `marglik_frequency` epochs a Laplace approximation is fitted and
    the hyperparameters take `n_hypersteps` of Adam at `lr_hyp`. A scheduler steps every batch.
    `options` go to that approximation.

    Returns:
        The posterior and the model from the epoch with the best marginal likelihood; the negative
        log marginal likelihood at each hyperparameter step; and each epoch's mean loss.
    """
    refuse(
        "the prior is the weight decay", weight_decay=(optimizer_kwargs or {}).get("weight_decay")
    )
    check_count("n_hypersteps", n_hypersteps)
    check_count("marglik_frequency", marglik_frequency)
    options |= {"hessian_structure": hessian_structure, "backend": backend}
    options |= {"dict_key_x": dict_key_x, "dict_key_y": dict_key_y}

    def build(likelihood: LikelihoodLike, noise: Any, prior: Any) -> ParametricLaplace:
        return ParametricLaplace(
            model, likelihood, noise, prior, 0.0, temperature, enable_backprop, **options
        )

    posterior = build(
        likelihood, sigma_noise_init, positive_scalar("prior_prec_init", prior_prec_init)
    )
    density, data = posterior.likelihood, Data(train_loader, dict_key_y)
    convention = posterior._convention._replace(model_precision="native")  # for training
    network = Network(model, posterior._linearizer.names, convention=convention)
    has_half = any(parameter.dtype in HALF_DTYPES for parameter in network.parameters.values())
    if posterior._subset.subset_of_weights != "all" or has_half:
        raise ValueError("marglik_training needs all weights of a float32 or float64 model")
    refuse("it trains on one output vector an example", class_axis=posterior.class_axis)
    lengths = posterior._prior_lengths(network.sizes)
    check_choice("prior_structure", prior_structure, lengths)
    log_prior = posterior._prior.log().expand(lengths[prior_structure]).clone().requires_grad_()
    log_noise = posterior._noise.log().requires_grad_(density.has_noise and not fix_sigma_noise)
    tuner = Adam([log_prior, log_noise], lr_hyp)
    optimizer = optimizer_cls(model.parameters(), **(optimizer_kwargs or {}))
    scheduler = scheduler_cls(optimizer, **(scheduler_kwargs or {})) if scheduler_cls else None
    N = sum(len(batch.y) for batch in observed(density, data))
    # In regression the loss is in the units of a squared error, as learning rates expect.
    units = 2.0 if isinstance(density, GaussianLikelihood) else 1.0
    margliks, losses, best, lowest = list[float](), list[float](), None, inf
    for epoch in trange(1, check_count("n_epochs", n_epochs) + 1, disable=not progress_bar):
        prior = Scale(log_prior.detach().exp(), log_noise, network.sizes).blocks()
        weight, total = temperature * log_noise.detach().exp().square() / N, 0.0
        for x, y in observed(density, data):
            f = call(network.model, network.prepare(inputs.apply(Tensor.detach, x)))
            pairs = zip(prior, network.parameters.values(), strict=True)
            decay = sum((part.to(p) * p.flatten().square()).sum() for part, p in pairs)
            loss = units * (density.loss(f, density.targets(f, y)).mean() + 0.5 * weight * decay)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
            total += loss.item() * len(y)
        losses.append(total / N)
        if epoch % marglik_frequency or epoch < n_epochs_burnin:
            continue
        posterior = build(density, 1.0, 1.0)
        posterior.fit(train_loader)
        for _ in range(n_hypersteps):
            tuner.zero_grad()
            objective = -posterior.log_marginal_likelihood(log_prior.exp(), log_noise.exp())
            objective.backward()
            tuner.step()
            margliks.append(objective.item())
        if margliks[-1] < lowest:
            settings = density, posterior._noise.detach(), posterior._prior.detach()
            best, lowest = (deepcopy(model.state_dict()), settings), margliks[-1]
        if units == 2 and not density.has_noise and not fix_sigma_noise:
            density = replace(density, sigma_noise=_noise_by_mackay(posterior, data))
    settings = density, log_noise.detach().exp(), log_prior.detach().exp()
    if best:
        model.load_state_dict(best[0])
    posterior = build(*(best[1] if best else settings))
    posterior.fit(train_loader)
    return posterior, model, margliks, losses
