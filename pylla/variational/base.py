"""What the variational posteriors share: independent Gaussian weights, fitted by the ELBO."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.arguments import check_choice, check_count, positive_scalar
from .._utils.warn import warn
from ..data.batches import Data, Source
from ..io.fits import VariationalFit
from ..likelihoods import LikelihoodLike
from ..likelihoods.normal import draw_noise
from ..linearize import Inputs, Linearizer
from ..linearize.model.precision import ModelPrecision
from ..linearize.model.weights import uncompiled
from ..posteriors.sampled import SampledPosterior
from ..posteriors.subsets import Subset
from .diagnostics import doubt
from .noise import ESTIMATORS
from .problem import Problem
from .training import Family, State, Trainer


class VariationalPosterior(SampledPosterior):
    """N(mean, diag(scale²)) over some of a network's weights. The model keeps its own.

    Args:
        sigma_noise: In regression, σ. By default it is learned.
        temperature: What the log-likelihood is divided by.
        enable_backprop: Make predictions differentiable in their inputs.
        subset_of_weights, last_layer_name, subnetwork_names, class_axis, model_precision: As in
            `Laplace`.
        estimator: "local" reparameterises every linear and convolutional layer locally, and
            "pathwise" none. "auto" does so where it is unbiased: in a linear layer that each
            example passes once.
        seed: For the fit, and for the draws that predictions average.
    """

    _mean: Tensor
    _scale: Tensor
    _settles = True  # whether the objective of a good fit levels off

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        sigma_noise: float | Tensor | None = None,
        *,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        subset_of_weights: str = "all",
        last_layer_name: str | None = None,
        subnetwork_names: Sequence[str] | None = None,
        estimator: str = "auto",
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        seed: int = 0,
        memory_budget: int | None = None,
        class_axis: int | None = None,
        model_precision: ModelPrecision = "float32",
    ) -> None:
        check_choice("estimator", estimator, ESTIMATORS)
        self.estimator, self.seed = estimator, check_count("seed", seed, least=0)
        self.fit_history_: dict[str, list[float]] = {}
        super().__init__(
            *(model, likelihood, sigma_noise, None, temperature, enable_backprop),
            *(dict_key_x, dict_key_y, memory_budget),
            Subset(subset_of_weights, last_layer_name, None, subnetwork_names),
            class_axis,
            model_precision,
        )

    @property
    @abstractmethod
    def _default_iterations(self) -> int: ...

    @abstractmethod
    def _family(self, problem: Problem) -> Family: ...

    def _finish(self, state: State) -> State:
        return state

    def fit(
        self,
        train_loader: Source,
        val_loader: Source | None = None,
        *,
        iterations: int | None = None,
        lr: float = 1e-2,
        batch_size: int = 128,
        progress_bar: bool = False,
    ) -> None:
        """Start from the model's weights, and ascend the ELBO. If it fails, an earlier fit stays.

        Args:
            val_loader: Chooses the amount of noise where none was given, and the state to keep.
            lr: Adam's rate for logarithms of scales, and for means relative to their size.
            batch_size: For data given as (x, y). A loader has its own.
        """
        steps = self._default_iterations if iterations is None else iterations
        steps, lr = check_count("iterations", steps, least=0), positive_scalar("lr", lr).item()
        data = Data(train_loader, self.dict_key_y)
        stream = data.forever(check_count("batch_size", batch_size), self.seed, evened=True)
        validation = None if val_loader is None else Data(val_loader, self.dict_key_y)
        linearizer, noise = self._new_linearizer(next(iter(data)).x), self._given.get("sigma_noise")
        with linearizer.active():
            problem = Problem(
                linearizer, self.likelihood, data, validation, noise, self.temperature, self.seed
            )
            family, learn_noise = self._family(problem), self.likelihood.has_noise and noise is None
            trainer = Trainer(problem, family, self.estimator, learn_noise, lr)
            state = self._finish(trainer.run(stream, steps, progress_bar))
            judged = trainer.history["objective"] if self._settles and trainer.kept_last else []
            message = doubt(judged, problem, family.anchored)
        fit = {"_mean": state.mean, "_scale": state.scale, "_noise": state.noise}
        fit |= {} if family.prior is None else {"_prior": family.prior}
        self._commit(linearizer, problem.rows, problem.outputs, fit_history_=trainer.history, **fit)
        if message:
            warn(message, UserWarning)

    @property
    def mean(self) -> Tensor:
        """The uncertain weights' means, [P]."""
        self._check_fitted()
        return self._mean.clone()

    @property
    def posterior_scale(self) -> Tensor:
        """Their standard deviations, [P]."""
        self._check_fitted()
        return self._scale.clone()

    @property
    def posterior_variance(self) -> Tensor:
        return self.posterior_scale.square()

    def _by_name(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split(list(self._linearizer.sizes.values()))
        pairs = zip(self._linearizer.parameters.items(), parts, strict=True)
        return {name: part.view(parameter.shape) for (name, parameter), part in pairs}

    def mean_model(self) -> nn.Module:
        """A copy of the model that holds the means."""
        self._current()
        model = copy.deepcopy(uncompiled(self.model))
        with torch.no_grad():
            for name, value in self._by_name(self._mean).items():
                model.get_parameter(name).copy_(value)
        return model

    def _vectors(self, count: int, generator: torch.Generator | None) -> Iterator[Tensor]:
        for _ in range(count):
            noise = draw_noise(self._mean.shape, generator, self._mean.dtype, self._mean.device)
            yield torch.addcmul(self._mean, self._scale, noise, out=noise)

    def sample(self, n_samples: int = 100, generator: torch.Generator | None = None) -> Tensor:
        """Draws [S, P] of the uncertain weights."""
        self._check_fitted()
        return torch.stack(list(self._vectors(check_count("n_samples", n_samples), generator)))

    def _outputs(
        self, linearizer: Linearizer, x: Inputs, count: int, generator: torch.Generator | None
    ) -> Tensor:
        return torch.stack([linearizer.outputs(x, v) for v in self._vectors(count, generator)])

    def _arguments(self) -> dict[str, Any]:
        subset = ("subset_of_weights", "last_layer_name", "subnetwork_names")
        own = {"estimator": self.estimator, "seed": self.seed}
        return own | {key: getattr(self._subset, key) for key in subset}

    def _export_fit(self) -> VariationalFit:
        return VariationalFit(self._mean, self._scale, self.fit_history_)

    def _restore_fit(self, fit: VariationalFit, linearizer: Linearizer) -> None:
        self._mean, self._scale, self.fit_history_ = fit.mean, fit.scale, fit.history
