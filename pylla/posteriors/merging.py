"""Joining posteriors that were fitted apart."""

from collections.abc import Iterable
from copy import copy
from typing import TypeVar

from ..linearize.model.fingerprint import first_difference
from .state import PosteriorState

P = TypeVar("P", bound=PosteriorState)


def merge(posteriors: Iterable[P]) -> P:
    """The posterior of all the rows that some posteriors were fitted on, which stay as they are.

    They need one model and equal settings, and "diag", "kron" or "full" structure, or "gp" with no
    `n_subset`. The result is around the first one's model.
    """
    parts = list(posteriors)
    if not parts or not all(isinstance(part, PosteriorState) for part in parts):
        kinds = [type(part).__name__ for part in parts]
        raise TypeError(f"merge takes a list of one or more fitted posteriors, got {kinds}")
    if len(set(map(id, parts))) < len(parts):
        raise ValueError("a posterior is listed twice, so its rows would count twice")
    settings = []
    for part in parts:
        linearizer = part._current()
        if not part._merges:
            kind = getattr(part, "hessian_structure", type(part).__name__)
            raise ValueError(
                f"these {kind} posteriors cannot be merged exactly, since each keeps only the "
                "directions or rows that its own data chose. Fit one with process_group, or merge "
                '"diag", "kron" or "full" structure, or "gp" with no n_subset'
            )
        own = {"uncertain parameters": linearizer.names, "outputs": part.n_outputs}
        # Where a merge is exact, a seed only draws the Monte Carlo Fisher's noise.
        settings.append(part._settings(**own, device=linearizer.device, seed=None))
    if difference := first_difference(settings):
        raise ValueError(f"posteriors {difference}. Only those with equal ones can be merged")
    merged = copy(parts[0])
    with merged._linearizer.active():
        merged._merge(parts)
    return merged
