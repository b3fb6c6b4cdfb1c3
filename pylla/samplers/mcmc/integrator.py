"""Hamiltonian dynamics."""

import torch
from torch import Tensor

from ..base import State
from ..density import LogProb, value_and_grad
from ..metric import Metric


def energy(state: State, momentum: Tensor) -> Tensor:
    """[chains], in float64. The momentum is standard normal under every metric."""
    return momentum.double().square().sum(1) / 2 - state.log_prob


def leapfrog(
    log_prob: LogProb,
    metric: Metric,
    state: State,
    momentum: Tensor,
    step_size: Tensor,
    num_steps: int,
) -> tuple[State, Tensor]:
    """The state and momentum after so many steps, of a size [chains, 1].

    A chain that meets a non-finite density or gradient on the way ends with a non-finite energy.
    The density is only ever given finite positions.
    """
    position, values, gradient = state.position, state.log_prob, state.gradient
    momentum = torch.addcmul(momentum, step_size, metric.force(gradient), value=0.5)
    # With LLᵀ at hand, a step takes one product and not two: the velocity is kicked directly, and
    # the momentum catches up at the end.
    formed = getattr(metric, "formed_covariance", None) if num_steps > 1 else None
    covariance = formed(position) if formed else None
    velocity, kicks, seen = metric.velocity(momentum), None, []
    for left in reversed(range(num_steps)):
        position = torch.addcmul(position, step_size, velocity)
        values, gradient = value_and_grad(log_prob, position.nan_to_num_(0, 0, 0))
        if left and covariance is not None:
            velocity.addcmul_(step_size, gradient @ covariance)
            kicks = gradient.clone() if kicks is None else kicks.add_(gradient)
        else:
            total = gradient if kicks is None else kicks.mul_(2).add_(gradient)
            momentum.addcmul_(step_size, metric.force(total), value=1 if left else 0.5)
            velocity = metric.velocity(momentum) if left else velocity
        seen.append(values * 0)
    return State(position, values + torch.stack(seen).sum(0), gradient), momentum
