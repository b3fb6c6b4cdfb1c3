"""The ways to predict that every posterior shares."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._utils import checks
from .._utils.arguments import check_choice, check_count
from ..curvature.base import Extent
from ..likelihoods import links, normal
from ..linearize import Inputs, Jacobian, Tile
from ..linearize.model.precision import use_full_precision
from .linearised import LinearisedOutputs


class Posterior(LinearisedOutputs):
    """A Gaussian over a network's outputs, whose mean is the network itself."""

    pred_types: ClassVar[tuple[str, ...]] = ("glm", "gp")

    def _network_draws(self, x: Inputs, count: int, generator: torch.Generator | None) -> Tensor:
        """The outputs [S, N, C] under draws of the weights, where `pred_types` has "nn"."""
        raise NotImplementedError

    def _extent(self, link_approx: str, diagonal_output: bool = False) -> Extent:
        """What a link needs."""
        diagonal = link_approx == "probit" or (link_approx == "mc" and diagonal_output)
        return "variance" if diagonal else "marginal"

    def _link(
        self, f: Tensor, spread: Tensor, link: str, count: int, generator: torch.Generator | None
    ) -> Tensor:
        """Probabilities [N, C], in float64."""
        if link == "probit":
            return self.likelihood.inverse_link(links.probit_scaled(f, spread))
        if link != "mc":
            return links.bridge(f.double(), spread, normalise=link == "bridge_norm")
        step = max(1, self._linearizer.memory_budget // (32 * count * f.shape[1]))
        pairs = zip(f.split(step), normal.compute_root(f, spread).split(step), strict=True)
        draws = (normal.draw_from_root(mean, root, count, generator) for mean, root in pairs)
        return torch.cat([self.likelihood.inverse_link(part).mean(0) for part in draws])

    @checks.defer_until_return
    def predictive_moments(self, x: Inputs, *, joint: bool = False) -> tuple[Tensor, Tensor]:
        """The outputs' mean [N, C] and covariance [N, C, C], without observation noise.

        With `joint`, the mean is [N·C] and the covariance [N·C, N·C].
        """
        moments = self._gaussian(x, "joint" if joint else "marginal")
        return moments[0], moments[-1]

    def _check_prediction(self, pred_type: str, link_approx: str, n_samples: int) -> None:
        check_choice("pred_type", pred_type, self.pred_types)
        check_choice("link_approx", link_approx, self.likelihood.links)
        check_count("n_samples", n_samples)
        if pred_type == "nn" and link_approx != "mc":
            raise ValueError(f'pred_type="nn" needs link_approx="mc", got {link_approx!r}')

    @checks.defer_until_return
    def __call__(
        self,
        x: Inputs,
        pred_type: str = "glm",
        joint: bool = False,
        link_approx: str = "probit",
        n_samples: int = 100,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        fitting: bool = False,
    ) -> Any:
        """Predict probabilities [N, C]; in regression, `predictive_moments`.

        A heteroscedastic model gets (mean, its own variance, the mean's covariance).

        Args:
            pred_type: "glm" or "gp" for the linearised network; "nn" for the network itself under
                `n_samples` draws of its weights, which in regression gives variances [N, C].
            joint: In regression, give the covariance between rows too.
            link_approx: "probit", "mc" for the mean over `n_samples` draws, "bridge" or
                "bridge_norm".
            diagonal_output: Drop the covariance between outputs; regression then gives
                variances [N, C].
            fitting: In reward modelling, take pairs and give the preferences' probabilities.
        """
        self._check_prediction(pred_type, link_approx, n_samples)
        moments = self._gives_moments(fitting)
        if joint and (pred_type == "nn" or not moments):
            raise ValueError("joint needs linearised regression; see predictive_moments")
        if pred_type == "nn":
            check_count("n_samples", n_samples, least=1 + moments)
            found = self._shaped(x, self._sampled(x, n_samples, generator, fitting))
            return tuple(found) if moments else found[0]
        if moments:
            extent: Extent = "joint" if joint else "variance" if diagonal_output else "marginal"
            return tuple(self._gaussian(x, extent))
        if link_approx == "mc" and not diagonal_output and self._draws_weights(x, n_samples):
            return self._shaped(x, [self._pushed_draws(x, n_samples, generator, True)])[0]

        def link(f: Tensor, spread: Tensor) -> list[Tensor]:
            return [self._link(f, spread, link_approx, n_samples, generator).to(f.dtype)]

        return self._shaped(x, self._reduced(x, self._extent(link_approx, diagonal_output), link))[
            0
        ]

    def _sampled(
        self, x: Inputs, count: int, generator: torch.Generator | None, fitting: bool
    ) -> list[Tensor]:
        """The network's own predictions, averaged over draws of its weights."""
        draws = self._network_draws(x, count, generator)
        if not self._gives_moments(fitting):
            return [self.likelihood.inverse_link(draws).mean(0)]
        mean, variance = self._mean(draws).mean(0), self._mean(draws).var(0)
        if not self.likelihood.paired:
            return [mean, variance]
        linearizer, x = self._begin(x)
        with linearizer.active():
            return [mean, linearizer.outputs(x).chunk(2, 1)[1], variance]

    def _function_draws(
        self,
        x: Inputs,
        pred_type: str,
        count: int,
        diagonal: bool,
        generator: torch.Generator | None,
        joint: bool,
    ) -> Tensor:
        self._check_prediction(pred_type, "mc", count)
        if pred_type == "nn":
            return self._mean(self._network_draws(x, count, generator))
        if not diagonal and self._draws_weights(x, count):
            return self._pushed_draws(x, count, generator)

        def draw(outputs: Tensor, spread: Tensor) -> list[Tensor]:
            mean = self._mean(outputs)
            if not joint:
                draws = normal.draw(mean, spread, count, generator)
            elif diagonal:
                by_output = spread.diagonal(0, 1, 3).permute(2, 0, 1)
                draws = normal.draw(mean.T, by_output, count, generator).mT
            else:
                draws = normal.draw(
                    mean.flatten(), spread.flatten(2).flatten(0, 1), count, generator
                )
            return [draws.reshape(count, *mean.shape).to(mean.dtype).transpose(0, 1)]

        extent = "joint" if joint else self._extent("mc", diagonal)
        return self._reduced(x, extent, draw)[0].transpose(0, 1).contiguous()

    def predictive(self, x: Inputs, pred_type: str, link_approx: str, n_samples: int) -> Any:
        return self(x, pred_type, link_approx=link_approx, n_samples=n_samples)

    @checks.defer_until_return
    def functional_samples(
        self,
        x: Inputs,
        pred_type: str = "glm",
        n_samples: int = 100,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        joint: bool = False,
    ) -> Tensor:
        """Draws of the outputs, [S, N, C]. With `joint`, each draw is one function of all rows."""
        draws = self._function_draws(x, pred_type, n_samples, diagonal_output, generator, joint)
        return self._shaped(x, [draws], 1)[0]

    @checks.defer_until_return
    def predictive_samples(
        self,
        x: Inputs,
        pred_type: str = "glm",
        n_samples: int = 100,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        *,
        joint: bool = False,
        fitting: bool = False,
    ) -> Tensor:
        """`functional_samples` through the inverse link: probabilities in classification."""
        draws = self._function_draws(x, pred_type, n_samples, diagonal_output, generator, joint)
        draws = draws if self._gives_moments(fitting) else self.likelihood.inverse_link(draws)
        return self._shaped(x, [draws], 1)[0]

    def _of_dense(self, dense: Tensor, extent: Extent) -> Tensor:
        self._check_fitted()
        if dense.ndim != 3 or dense.shape[2] != self.n_params:
            raise ValueError(f"Jacobians must be [N, C, {self.n_params}], got {list(dense.shape)}")
        rows = dense.to(self._linearizer.device, self._linearizer.dtype)
        jacobian = Jacobian.from_dense(rows[..., 0], rows, self._linearizer.sizes)
        form = self._form._replace(formed=False)
        tile = Tile.in_form(
            jacobian.outputs, iter([jacobian]), form, self._linearizer.memory_budget
        )
        with use_full_precision(rows.device):
            return self._covariance(next(tile.parts()), extent).to(dense)

    def functional_variance(self, Js: Tensor) -> Tensor:
        """The covariance [N, C, C] of outputs with the dense Jacobian [N, C, P]."""
        return self._of_dense(Js, "marginal")

    def functional_covariance(self, Js: Tensor) -> Tensor:
        """The joint covariance [N·C, N·C] of outputs with the dense Jacobian [N, C, P]."""
        return self._of_dense(Js, "joint").flatten(2).flatten(0, 1)
