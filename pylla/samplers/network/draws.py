"""A posterior that is a set of draws of a network's weights."""

from collections.abc import Sequence
from copy import copy
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..._utils import inputs
from ..._utils.arguments import check_count
from ...io.fits import DrawsFit
from ...likelihoods import LikelihoodLike
from ...likelihoods.normal import get_draw_device
from ...linearize import Inputs, Linearizer
from ...linearize.model.precision import ModelPrecision
from ...posteriors import ParametricLaplace
from ...posteriors.sampled import SampledPosterior
from ...posteriors.subsets import Subset
from .batched import Batched, linear_outputs

# The most draws that a prediction uses unless it is asked for more.
_DEFAULT_DRAWS = 1000


def check_laplace(laplace: Any) -> None:
    if not isinstance(laplace, ParametricLaplace):
        raise TypeError(
            'this needs a Laplace posterior in weight space ("diag", "kron", "ekfac", "full" or '
            f'"lowrank"), got {type(laplace).__name__}'
        )
    laplace._current()


class WeightDraws(SampledPosterior):
    """What `LogPosterior.posterior` and `sample_then_optimise` return.

    Args:
        linearised: Whether the draws are of the network's linearisation at the model's weights.
        subset_of_weights, last_layer_name, subnetwork_indices, subnetwork_names, class_axis,
            model_precision: As in `Laplace`.
        seed: For which draws a prediction uses, if not all.
    """

    _kind = "WeightDraws"
    _vectors: Tensor
    # Whether the draws' distribution is known to be symmetric about the model's weights.
    _centred = False

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        sigma_noise: float | Tensor = 1.0,
        prior_precision: float | Tensor = 1.0,
        *,
        linearised: bool = False,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        subset_of_weights: str = "all",
        last_layer_name: str | None = None,
        subnetwork_indices: Tensor | None = None,
        subnetwork_names: Sequence[str] | None = None,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        seed: int = 0,
        memory_budget: int | None = None,
        class_axis: int | None = None,
        model_precision: ModelPrecision = "float32",
    ) -> None:
        self.linearised, self.seed = bool(linearised), check_count("seed", seed, least=0)
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, temperature, enable_backprop),
            *(dict_key_x, dict_key_y, memory_budget),
            Subset(subset_of_weights, last_layer_name, subnetwork_indices, subnetwork_names),
            class_axis,
            model_precision,
        )

    @property
    def _gain(self) -> float:
        """γ, which the likelihood's loss is multiplied by."""
        return 1 / (self._noise.item() ** 2 * self.temperature)

    def _holding(self, vectors: Tensor, centred: bool = False) -> Self:
        """A copy with the draws [..., P]."""
        linearizer, P = self._current(), self.n_params
        if not isinstance(vectors, Tensor):
            raise TypeError(f"draws must be a tensor, such as result.draws, got {type(vectors)}")
        if vectors.ndim < 2 or vectors.shape[-1] != P or not vectors.numel():
            raise ValueError(f"draws must be [chains, draws, {P}], got {list(vectors.shape)}")
        inputs.check_finite(vectors, "the draws")
        other = copy(self)
        other._given, other._centred = dict(self._given), centred
        with torch.inference_mode(False):
            other._vectors = vectors.detach().to(linearizer.device, linearizer.dtype, copy=True)
            other._vectors = other._vectors.reshape(-1, P)
        return other

    @property
    def draws(self) -> Tensor:
        """All the draws of the uncertain weights, [S, P]."""
        self._check_fitted()
        return self._vectors

    @property
    def pred_types(self) -> tuple[str, ...]:
        return ("glm", "gp") if self.linearised else ("nn",)

    @property
    def _default_count(self) -> int:
        return min(len(self._vectors), _DEFAULT_DRAWS)

    def sample(self, n_samples: int = 100, generator: torch.Generator | None = None) -> Tensor:
        """So many of the draws [S, P], without replacement."""
        vectors, count = self.draws, check_count("n_samples", n_samples)
        if count > len(vectors):
            raise ValueError(f"n_samples is {count}, but there are only {len(vectors)} draws")
        if count == len(vectors):
            return vectors.clone()
        device = get_draw_device(generator, vectors.device)
        order = torch.randperm(len(vectors), generator=generator, device=device)
        return inputs.select_rows(vectors, order[:count])

    def _outputs(
        self, linearizer: Linearizer, x: Inputs, count: int, generator: torch.Generator | None
    ) -> Tensor:
        vectors = self.sample(count, generator)
        if self.linearised:
            return linear_outputs(*linearizer.features(x, vectors.sub_(linearizer.vector())))
        batched, step, parts = Batched(linearizer), linearizer.chunk_rows(x, 1), []
        for at in range(0, inputs.count(x), step):
            rows = linearizer.prepare(inputs.take(x, slice(at, at + step)))
            parts.append(
                torch.cat([batched.outputs(rows, v) for v in batched.groups(rows, vectors)])
            )
        return torch.cat(parts, 1).reshape(count, linearizer.count_rows(x), -1)

    def _exact_mean(self, x: Inputs) -> Tensor | None:
        if not self._centred:
            return None
        with self._linearizer.active():
            return self._linearizer.outputs(x)

    def _arguments(self) -> dict[str, Any]:
        return {"linearised": self.linearised, "seed": self.seed} | asdict(self._subset)

    def _export_fit(self) -> DrawsFit:
        return DrawsFit(self._vectors, self._centred)

    def _restore_fit(self, fit: DrawsFit, linearizer: Linearizer) -> None:
        self._vectors, self._centred = fit.draws, fit.is_centred


def settings_of(laplace: ParametricLaplace) -> dict[str, Any]:
    """The arguments of `WeightDraws` that give a fitted Laplace posterior's model of the data."""
    check_laplace(laplace)
    shared = ("model", "likelihood", "temperature", "enable_backprop", "dict_key_x", "dict_key_y")
    return {
        **{key: getattr(laplace, key) for key in shared},
        **asdict(laplace._subset),
        "sigma_noise": laplace._noise.detach(),
        "prior_precision": laplace._prior.detach(),
        "memory_budget": laplace._budget,
        "class_axis": laplace.class_axis,
        "model_precision": laplace.model_precision,
    }
