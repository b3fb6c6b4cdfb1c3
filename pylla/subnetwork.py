"""Ways to choose `subnetwork_indices`: positions in the vector of a model's trainable weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ._utils.arguments import check_count
from .data.batches import Source
from .likelihoods import LikelihoodLike
from .linearize.model import selection
from .linearize.network import Network
from .posteriors import ParametricLaplace


def _check_size(size: int, total: int) -> None:
    if check_count("size", size) > total:
        raise ValueError(f"size is {size}, but the model has {total} trainable weights")


def by_name(model: nn.Module, names: Iterable[str]) -> Tensor:
    """The weights of the named parameters and modules."""
    network = Network(model)
    chosen = selection.named(network.module, names)
    if frozen := set(chosen) - network.sizes.keys():
        raise ValueError(f"{min(frozen)!r} does not require gradients, so it has no indices")
    masks = [torch.full((size,), name in chosen) for name, size in network.sizes.items()]
    return torch.cat(masks).nonzero()[:, 0]


def by_magnitude(model: nn.Module, size: int) -> Tensor:
    """The `size` largest weights."""
    weights = Network(model).vector()
    _check_size(size, len(weights))
    return weights.abs().topk(size).indices.sort().values


def by_variance(
    model: nn.Module, likelihood: LikelihoodLike, train_loader: Source, size: int, **options: Any
) -> Tensor:
    """The `size` weights of largest variance under diagonal Laplace, which takes `options`."""
    if (subset := options.get("subset_of_weights", "all")) != "all":
        raise ValueError(
            f'indices count all trainable weights, so subset_of_weights must be "all", got '
            f"{subset!r}; freeze the parameters to leave out"
        )
    posterior = ParametricLaplace(model, likelihood, hessian_structure="diag", **options)
    _check_size(size, posterior.n_params)
    posterior.fit(train_loader)
    return posterior.posterior_variance.topk(size).indices.sort().values
