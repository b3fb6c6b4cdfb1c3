"""Which weights a posterior is over."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from .._utils import inputs
from .._utils.arguments import check_choice, check_float64_support
from ..linearize import Convention, Inputs, Linearizer
from ..linearize.model import selection
from ..linearize.model.weights import uncompiled


@dataclass
class Subset:
    """All weights are those that require gradients; a subnetwork's indices count within them."""

    subset_of_weights: str = "all"
    last_layer_name: str | None = None
    subnetwork_indices: Tensor | None = None
    subnetwork_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        kind = self.subset_of_weights
        check_choice("subset_of_weights", kind, ("all", "last_layer", "subnetwork"))
        if self.last_layer_name is not None and kind != "last_layer":
            raise ValueError(f'last_layer_name needs subset_of_weights="last_layer", got {kind!r}')
        given = (self.subnetwork_indices is not None) + (self.subnetwork_names is not None)
        if given != (kind == "subnetwork"):
            raise ValueError(
                'subset_of_weights="subnetwork", and only that, takes one of subnetwork_indices '
                "and subnetwork_names"
            )
        # Plain copies, which can be saved, and which the caller cannot change.
        self.subset_of_weights = "".join(kind)
        if self.subnetwork_indices is not None:
            self.subnetwork_indices = torch.as_tensor(self.subnetwork_indices).clone()
        if (names := self.subnetwork_names) is not None:
            self.subnetwork_names = [names] if isinstance(names, str) else list(names)

    @property
    def needs_data(self) -> bool:
        return self.subset_of_weights == "last_layer" and self.last_layer_name is None

    def linearizer(
        self, model: nn.Module, budget: int | None, convention: Convention, x: Inputs | None
    ) -> Linearizer:
        """Without `x`, a last layer that must be found by running the model is all weights."""
        wanted = self.subnetwork_names if self.last_layer_name is None else [self.last_layer_name]
        names = None if wanted is None else selection.named(uncompiled(model), wanted)
        found = Linearizer(model, budget, names, self.subnetwork_indices, convention)
        check_float64_support(found.device, "a posterior")
        if x is None or not self.needs_data:
            return found
        with found.active():
            rows = found.prepare(inputs.take(x, slice(2)))
            names = selection.last_layer(found.module, partial(found.mean_outputs, rows))
        return Linearizer(model, budget, names, None, convention)
