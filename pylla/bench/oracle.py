"""Posterior covariances by brute force in float64, from plain autograd and nothing of pylla's."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The rows in one float64 pass of a large model.
_CHUNK_ROWS = 32


class WrongResult(Exception):
    """A result that is not the oracle's, and so is not worth timing."""


def check(what: str, error: Tensor, tolerance: float) -> None:
    if not error <= tolerance:
        raise WrongResult(
            f"{what} is {error:.2g} off the float64 oracle; {tolerance:.2g} is allowed"
        )


def _jacobians(model: nn.Module, x: Tensor) -> dict[Tensor, Tensor]:
    """Each trainable parameter's [N, C, p]."""
    weights = [p for p in model.parameters() if p.requires_grad]
    rows = [
        torch.autograd.grad(output, weights, retain_graph=True)
        for row in x.split(1)
        for output in model(row)[0]
    ]
    blocks = zip(weights, zip(*rows, strict=True), strict=True)
    return {p: torch.stack(parts).view(len(x), -1, p.numel()) for p, parts in blocks}


def _jacobian(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat(list(_jacobians(model, x).values()), 2)


def _hessian_root(likelihood: str, f: Tensor) -> Tensor:
    """S [N, C, C] with Λ = SᵀS, at unit noise."""
    identity = torch.eye(f.shape[1]).to(f)
    if likelihood == "regression":
        return identity.expand(len(f), -1, -1)
    p = f.softmax(1)
    return p.sqrt()[:, :, None] * (identity - p[:, None])


def _conditioned(J: Tensor, rows: Tensor, prior: float) -> Tensor:
    """J (δI + rowsᵀ rows)⁻¹ Jᵀ, by Woodbury's identity."""
    cross, inner = J @ rows.T, rows @ rows.T + prior * torch.eye(len(rows)).to(rows)
    return (J @ J.mT - cross @ inner.inverse() @ cross.mT) / prior


def to_float64(x: Tensor) -> Tensor:
    """Token indices are unchanged."""
    return x.double() if x.is_floating_point() else x


def _compute_factors(
    model: nn.Module, x: Tensor, get_cotangents: Callable[[Tensor], Iterable[Tensor]]
) -> dict[Any, tuple[Tensor, Tensor]]:
    """G = Σ ggᵀ and A = the mean of aaᵀ, for each linear layer and plain convolution.

    Each must be used once. `get_cotangents` maps the outputs [N, C] to cotangents of that shape.
    """
    seen: dict[Any, tuple[Tensor, Tensor]] = {}
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(
                    layer.register_forward_hook(lambda m, a, out: seen.update({m: (a[0], out)}))
                )
        f = model(x)
    outputs, factors = [out for _, out in seen.values()], {}
    passes = [torch.autograd.grad(f, outputs, u, retain_graph=True) for u in get_cotangents(f)]
    for (layer, (a, _)), grads in zip(seen.items(), zip(*passes, strict=True), strict=True):
        a, g = a.detach(), torch.cat(grads)
        if isinstance(layer, nn.Conv2d):
            padding: Any = layer.padding
            a = F.unfold(a, layer.kernel_size, layer.dilation, padding, layer.stride)
            a, g = a.movedim(1, -1), g.movedim(1, -1)
        a, g = a.flatten(0, -2), g.flatten(0, -2)
        factors[layer] = g.T @ g, a.T @ a / len(a)
    return factors


def compute_empirical_factors(
    model: nn.Module, x: Tensor, y: Tensor
) -> dict[str, tuple[Tensor, Tensor]]:
    """The factors (G, A) of a classifier's empirical Fisher, by the name of each layer's weight."""
    model, totals = deepcopy(model).double().eval(), dict[Any, tuple[Any, Any]]()
    for rows, labels in zip(x.split(_CHUNK_ROWS), y.split(_CHUNK_ROWS), strict=True):

        def get_cotangents(f: Tensor, labels: Tensor = labels) -> list[Tensor]:
            return [f.detach().softmax(1) - F.one_hot(labels, f.shape[1])]

        for layer, (G, A) in _compute_factors(model, to_float64(rows), get_cotangents).items():
            G_total, A_total = totals.get(layer, (0, 0))
            totals[layer] = G_total + G, A_total + A * (len(rows) / len(x))
    return {f"{name}.weight": totals[m] for name, m in model.named_modules() if m in totals}


def compute_head_moments(
    head: nn.Linear, train_features: Tensor, test_features: Tensor, prior: float
) -> tuple[Tensor, Tensor]:
    """The test logits [N, C] and their variances, under a classifier's last-layer KFAC posterior.

    It forms no Jacobian, so it serves 1,000 classes.
    """
    head, a, a_test = deepcopy(head).double(), train_features.double(), test_features.double()
    p = head(a).softmax(1)
    u, U = torch.linalg.eigh(p.sum(0).diag() - p.T @ p)
    v, V = torch.linalg.eigh(a.T @ a / len(a))
    rotated_variances = (a_test @ V).square() @ (1 / (v[:, None] * u + prior)) + 1 / (u + prior)
    return head(a_test), rotated_variances @ U.square().T


def _kronecker(model: nn.Module, root: Tensor, x: Tensor, x_test: Tensor, prior: float) -> Tensor:
    """For a model whose trainable layers are linear or plain convolutions, each used once."""
    blocks, total = _jacobians(model, x_test), []
    for layer, (G, A) in _compute_factors(model, x, lambda _: root.unbind(1)).items():
        (u, U), (v, V) = torch.linalg.eigh(G), torch.linalg.eigh(A)
        rotated = U.T @ blocks[layer.weight].unflatten(2, (len(u), len(v))) @ V
        total.append((rotated / (u[:, None] * v + prior).sqrt()).flatten(2))
        if layer.bias is not None:
            total.append(blocks[layer.bias] @ U / (u + prior).sqrt())
    return (whitened := torch.cat(total, 2)) @ whitened.mT


def covariance(
    method: str, posterior: Any, model: nn.Module, likelihood: str, x: Tensor, x_test: Tensor
) -> Tensor:
    """The outputs' covariance [N, C, C] at `x_test`, after a fit on all of x.

    Of the posterior it reads only what a fit is free to choose: the prior, ELLA's basis, and
    VaLLA's inducing points and L.
    """
    model, x, x_test = deepcopy(model).double().eval(), x.double(), x_test.double()
    prior, root = float(posterior.prior_precision), _hessian_root(likelihood, model(x).detach())
    if method == "kron":
        return _kronecker(model, root, x, x_test, prior).detach()
    J = _jacobian(model, x_test)
    if method == "VaLLA":
        inducing = _jacobian(model, posterior.inducing_locations.double())
        chosen = inducing[torch.arange(len(inducing)), posterior.inducing_classes]
        return _conditioned(J, posterior.variational_root.double().T @ chosen, prior)
    rows = (root @ _jacobian(model, x)).flatten(0, 1)
    if method == "diag":
        return J / (rows.square().sum(0) + prior) @ J.mT
    if method == "ELLA":
        basis = torch.linalg.qr(posterior.dual_directions.double()).Q
        J, rows = J @ basis, rows @ basis
    return _conditioned(J, rows, prior)
