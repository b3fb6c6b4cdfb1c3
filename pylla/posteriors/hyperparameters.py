"""What a posterior is before any fit: its model, likelihood, uncertain weights and prior."""

from typing import Any, get_args

import torch
from torch import Tensor, nn

from .._utils.arguments import check_choice, positive, positive_scalar
from ..likelihoods import LikelihoodLike, get_likelihood
from ..linearize import Convention, Inputs, Linearizer
from ..linearize.model.fingerprint import Checksums
from ..linearize.model.precision import ModelPrecision
from .subsets import Subset


class Hyperparameters:
    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        sigma_noise: float | Tensor | None,
        prior_precision: float | Tensor | None,
        temperature: float,
        enable_backprop: bool,
        dict_key_x: str,
        dict_key_y: str,
        memory_budget: int | None,
        subset: Subset,
        class_axis: int | None = None,
        model_precision: ModelPrecision = "float32",
    ) -> None:
        self.model, self._likelihood, self._subset = model, get_likelihood(likelihood), subset
        if class_axis is not None and (type(class_axis) is not int or not class_axis):
            raise ValueError(f"class_axis must be an axis other than the first, got {class_axis!r}")
        check_choice("model_precision", model_precision, get_args(ModelPrecision))
        self._model_precision = model_precision
        # The model gets a whole mapping, so nothing needs the key of its inputs.
        self.dict_key_x, self.dict_key_y = dict_key_x, dict_key_y
        self._class_axis, self._budget = class_axis, memory_budget
        self._linearizer = subset.linearizer(model, memory_budget, self._convention, None)
        self._checksums: Checksums | None = None
        # The hyperparameters that the user set, as opposed to those that a fit chose.
        self._given: dict[str, Tensor] = {}
        self._prior = torch.ones(1, dtype=torch.float64, device=self._linearizer.device)
        self._noise = self._prior[0].clone()
        if sigma_noise is not None:
            self.sigma_noise = sigma_noise
        if prior_precision is not None:
            self.prior_precision = prior_precision
        self.temperature, self.enable_backprop = temperature, enable_backprop
        self.n_data = self.n_outputs = 0

    @property
    def likelihood(self) -> Any:
        return self._likelihood

    @property
    def class_axis(self) -> int | None:
        return self._class_axis

    @property
    def model_precision(self) -> ModelPrecision:
        """That of the model's passes from the first uncertain parameter on."""
        return self._model_precision

    @property
    def _convention(self) -> Convention:
        return Convention(
            self.likelihood.paired,
            self.class_axis,
            self.dict_key_y,
            self.model_precision,
            self._subset.subset_of_weights == "last_layer",
        )

    @property
    def params(self) -> list[Tensor]:
        """The parameters that have an uncertain weight."""
        return list(self._linearizer.parameters.values())

    @property
    def n_params(self) -> int:
        """P, the number of uncertain weights."""
        return sum(self._linearizer.sizes.values())

    @property
    def n_layers(self) -> int:
        """The number of uncertain parameter tensors, which is a layerwise prior's length."""
        return len(self._linearizer.sizes)

    def _prior_lengths(self, sizes: dict[str, int]) -> dict[str, int]:
        """The length of each structure of prior that this posterior takes."""
        return {"scalar": 1}

    def _check_prior(self, prior: Tensor, linearizer: Linearizer) -> None:
        if len(prior) not in (lengths := self._prior_lengths(linearizer.sizes)).values():
            raise ValueError(f"prior_precision has {len(prior)} entries; here it takes {lengths}")

    @property
    def _knows_weights(self) -> bool:
        return self._checksums is not None or not self._subset.needs_data

    @property
    def prior_precision(self) -> Tensor:
        """δ: [1], or where the posterior allows, one for each parameter or for each weight."""
        return self._prior.to(self._linearizer.dtype, copy=True)

    @prior_precision.setter
    def prior_precision(self, value: float | Tensor) -> None:
        prior = positive("prior_precision", value).to(self._linearizer.device)
        if self._knows_weights:
            self._check_prior(prior, self._linearizer)
        self._prior = self._given["prior_precision"] = prior

    @property
    def sigma_noise(self) -> Tensor:
        """σ, the standard deviation of the noise in regression."""
        return self._noise.to(self._linearizer.dtype, copy=True)

    @sigma_noise.setter
    def sigma_noise(self, value: float | Tensor) -> None:
        noise = positive_scalar("sigma_noise", value)
        if not self.likelihood.has_noise and noise != 1:
            raise ValueError(f"sigma_noise must stay 1 for {self.likelihood!r}, got {value}")
        self._noise = self._given["sigma_noise"] = noise.to(self._linearizer.device)

    @property
    def temperature(self) -> float:
        """What the log-likelihood is divided by."""
        return self._temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._temperature = positive_scalar("temperature", value).item()

    def _new_linearizer(self, x: Inputs) -> Linearizer:
        """For a new fit: the model may have been moved, cast or partly frozen since the last."""
        linearizer = self._subset.linearizer(self.model, self._budget, self._convention, x)
        self._check_prior(self._prior, linearizer)
        return linearizer

    def _linearizer_over(self, names: list[str]) -> Linearizer:
        indices = self._subset.subnetwork_indices
        return Linearizer(self.model, self._budget, names, indices, self._convention)
