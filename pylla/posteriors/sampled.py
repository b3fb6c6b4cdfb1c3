"""Predicting by running the network under draws of its weights."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from .._utils import checks, inputs
from .._utils.arguments import check_choice, check_count
from .._utils.memory import check_fits
from ..curvature.base import Extent, inner
from ..likelihoods.links import probit_scaled
from ..linearize import Inputs, Linearizer
from .state import PosteriorState


class SampledPosterior(PosteriorState):
    """A posterior whose predictions are averages over draws, in the shapes of `Laplace`'s.

    With no generator, an average uses the same draws at every call, those of `seed`, so that a
    row's prediction does not depend on its batch. Samples then come from torch's own generator.
    """

    seed: int

    @property
    def pred_types(self) -> tuple[str, ...]:
        return ("nn",)

    @property
    def _default_count(self) -> int:
        return 100

    def _prior_lengths(self, sizes: dict[str, int]) -> dict[str, int]:
        return {"scalar": 1, "layerwise": len(sizes), "diag": sum(sizes.values())}

    @abstractmethod
    def _outputs(
        self, linearizer: Linearizer, x: Inputs, count: int, generator: torch.Generator | None
    ) -> Tensor:
        """The model's outputs [S, rows, C] under `count` draws."""

    def _exact_mean(self, x: Inputs) -> Tensor | None:
        """The outputs' mean [N, C], if it is known without draws."""
        return None

    def _draws(
        self, x: Inputs, count: int | None, generator: torch.Generator | None, least: int = 1
    ) -> Tensor:
        linearizer = self._current()
        count = check_count("n_samples", self._default_count if count is None else count, least)
        with linearizer.active():
            N, remedy = linearizer.count_rows(x), "pass fewer rows, or lower n_samples"
            nbytes = 24 * count * N * linearizer.count_outputs(x)
            check_fits(nbytes, linearizer.device, f"{count:,} draws at {N:,} rows", remedy)
            draws = self._outputs(linearizer, x, count, generator)
        inputs.check_finite(draws, "the model's outputs under draws of its weights")
        return draws

    def _seeded(self, generator: torch.Generator | None) -> torch.Generator:
        return generator or torch.Generator(self._linearizer.device).manual_seed(self.seed)

    def _moments(
        self, x: Inputs, extent: Extent, count: int | None, generator: torch.Generator | None
    ) -> list[Tensor]:
        """(mean, covariance), with the mean of the model's own variances between them, if any."""
        x = self._input(x)
        draws = self._draws(x, count, self._seeded(generator), least=2)
        (S, N, C), parts = draws.shape, 1 + self.likelihood.paired
        size = N * C * {"variance": 1, "marginal": C, "joint": N * C}[extent]
        check_fits(16 * size, draws.device, f"{size:,} covariances", "pass fewer rows")
        known = self._exact_mean(x)
        centre = draws.mean(0, dtype=torch.float64) if known is None else known.double()
        deviations = (draws - centre).chunk(parts, 2)[0].permute(1, 2, 0)
        spread = (inner(deviations, extent) / (S - (known is None))).to(draws.dtype)
        means = centre.to(draws.dtype).chunk(parts, 1)
        if extent == "joint":
            return [*map(Tensor.flatten, means), spread.flatten(2).flatten(0, 1)]
        return [*means, spread]

    @checks.defer_until_return
    def predictive_moments(
        self,
        x: Inputs,
        *,
        joint: bool = False,
        n_samples: int | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The outputs' mean [N, C] and covariance [N, C, C], without observation noise.

        With `joint`, the mean is [N·C] and the covariance [N·C, N·C], of rank below `n_samples`.
        """
        moments = self._moments(x, "joint" if joint else "marginal", n_samples, generator)
        mean, *_, covariance = moments if joint else self._shaped(x, moments)
        return mean, covariance

    def _check_type(self, pred_type: str | None) -> None:
        if pred_type is not None:
            check_choice("pred_type", pred_type, self.pred_types)

    @checks.defer_until_return
    def __call__(
        self,
        x: Inputs,
        pred_type: str | None = None,
        joint: bool = False,
        link_approx: str = "mc",
        n_samples: int | None = None,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        fitting: bool = False,
    ) -> Any:
        """Predict probabilities [N, C]; in regression, `predictive_moments`.

        A heteroscedastic model gets (mean, its own variance, the mean's covariance).

        Args:
            pred_type: Only what the draws are. As in `Laplace`, naming "nn" makes regression give
                variances [N, C], and so does `diagonal_output`.
            link_approx: "mc" averages the draws' probabilities; "probit" takes their moments.
            fitting: In reward modelling, take pairs and give the preferences' probabilities.
        """
        self._check_type(pred_type)
        check_choice("link_approx", link_approx, ("mc", "probit"))
        if self._gives_moments(fitting):
            diagonal = diagonal_output or pred_type == "nn"
            extent: Extent = "joint" if joint else "variance" if diagonal else "marginal"
            moments = self._moments(x, extent, n_samples, generator)
            return tuple(moments if joint else self._shaped(x, moments))
        if joint:
            raise ValueError("joint needs regression; see predictive_moments")
        if link_approx == "probit":
            logits = probit_scaled(*self._moments(x, "variance", n_samples, generator))[None]
        else:
            logits = self._draws(self._input(x), n_samples, self._seeded(generator))
        return self._shaped(x, [self.likelihood.inverse_link(logits).mean(0)])[0]

    def _functions(
        self,
        x: Inputs,
        pred_type: str | None,
        count: int | None,
        diagonal: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        self._check_type(pred_type)
        if diagonal:
            raise ValueError("diagonal_output has no meaning here: a draw moves all the outputs")
        return self._draws(self._input(x), count, generator).chunk(1 + self.likelihood.paired, 2)[0]

    @checks.defer_until_return
    def functional_samples(
        self,
        x: Inputs,
        pred_type: str | None = None,
        n_samples: int | None = None,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        joint: bool = False,
    ) -> Tensor:
        """Draws of the outputs, [S, N, C]. Each is one function of all rows, `joint` or not."""
        draws = self._functions(x, pred_type, n_samples, diagonal_output, generator)
        return self._shaped(x, [draws], 1)[0]

    @checks.defer_until_return
    def predictive_samples(
        self,
        x: Inputs,
        pred_type: str | None = None,
        n_samples: int | None = None,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        *,
        joint: bool = False,
        fitting: bool = False,
    ) -> Tensor:
        """`functional_samples` through the inverse link: probabilities in classification."""
        draws = self._functions(x, pred_type, n_samples, diagonal_output, generator)
        draws = draws if self._gives_moments(fitting) else self.likelihood.inverse_link(draws)
        return self._shaped(x, [draws], 1)[0]
