"""Signs, in a fit's history, that it has ended far from a good posterior."""

import torch
from torch import Tensor

from .problem import Problem

# The fewest steps that are judged, and the fall that matters, in nats an example.
_STEPS, _FALL = 100, 0.05


def _fall(before: Tensor, after: Tensor) -> float:
    """Of the objective's mean between two runs of steps; zero, unless it is clear of the noise."""
    # Successive differences hold the batches' noise, and little of the trend.
    error = sum(part.diff().square().mean() / (2 * len(part)) for part in (before, after)) ** 0.5
    fall = float(before.mean() - after.mean())
    return fall if fall > max(_FALL, 3 * float(error)) else 0.0


def doubt(objective: list[float], problem: Problem, anchored: bool) -> str | None:
    """What is amiss, and its remedy. An `anchored` fit keeps the means near the model's weights."""
    if len(objective) < _STEPS:
        return None
    values = torch.tensor(objective, dtype=torch.float64, device="cpu")
    first, *_, seventh, last = values.tensor_split(8)
    if anchored and (fall := _fall(first, last)) and fall > problem.knowledge():
        return (
            "the model's weights seem untrained on this data, and this fit keeps close to them: "
            "train the model first, or give MeanField a prior_precision."
        )
    if fall := _fall(seventh, last):
        return (
            f"the objective still fell by {fall:.2g} nats an example in the last eighth of "
            f"{len(objective)} steps: raise iterations, or standardise and decorrelate the inputs."
        )
    return None
