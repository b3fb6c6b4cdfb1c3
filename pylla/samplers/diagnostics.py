"""Signs that chains have not mixed."""

import torch
from torch import Tensor

# The fewest draws a chain that are judged, and the R-hat above which they are doubted.
_DRAWS, _RHAT = 100, 1.5


def _split_rhat(values: Tensor) -> Tensor:
    """For each entry of [chains, draws, ...]. It is zero for one that is the same throughout."""
    if values.shape[1] < _DRAWS:
        return values.new_zeros(())
    half = values.shape[1] // 2
    within, means = torch.var_mean(values[:, : 2 * half].unflatten(1, (2, half)), 2)
    return (1 + means.var((0, 1)) / within.mean((0, 1))).sqrt().nan_to_num(0, torch.inf)


def unmixed_density(log_prob: Tensor) -> list[str]:
    """Symmetric modes do not raise the R-hat of the log-density [chains, draws]."""
    if (rhat := _split_rhat(log_prob.double())) <= _RHAT:
        return []
    return [
        f"the chains, or their halves, disagree on log_prob (R-hat {rhat:.1f}): warm up for "
        "longer, move further between draws, or look for several modes."
    ]


def unmixed_entry(draws: Tensor) -> list[str]:
    """log_prob does not show an entry that has explored only a sliver of its range."""
    if (rhat := _split_rhat(draws)).max() <= _RHAT:
        return []
    return [
        f"the chains, or their halves, disagree on entry {rhat.argmax()} (R-hat {rhat.max():.1f}): "
        "warm up for longer, rescale it, or look for several modes."
    ]
