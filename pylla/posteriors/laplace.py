"""The Laplace approximation in weight space."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain, islice
from math import log, pi
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._utils.arguments import check_choice, check_count
from .._utils.inputs import check_finite
from ..curvature import STRUCTURES, Curvature, Diagonal, Full, Scale
from ..data.batches import Data, Source
from ..data.observations import Root, Tally, observe_tiles
from ..distributed.communicator import Ranks
from ..distributed.process_group import ProcessGroup, joined
from ..distributed.shard import data_of, summed
from ..io.fits import ParametricFit
from ..likelihoods import LikelihoodLike
from ..linearize import Form, Inputs, Jacobian, Linearizer
from ..linearize.model.precision import ModelPrecision
from ..linearize.tiles import parts
from .arguments import fisher_of, refuse
from .subsets import Subset
from .tuning import LaplacePosterior


class ParametricLaplace(LaplacePosterior):
    """N(θ̂, (H / (σ² · temperature) + diag(δ))⁻¹) over some of a network's weights.

    Args:
        likelihood: A `Likelihood`, its name, or a torch criterion.
        sigma_noise, prior_precision, prior_mean, temperature: May be changed after the fit.
        enable_backprop: Make predictions differentiable in their inputs.
        subset_of_weights: "all" that require gradients, the "last_layer" (found by running the
            model, or `last_layer_name`), or a "subnetwork": the `subnetwork_indices` into the
            vector of all, or the parameters and modules in `subnetwork_names`.
        hessian_structure: "diag", "kron", "ekfac", "full", or "lowrank" of rank `low_rank`.
        fisher: H is the exact GGN ("ggn"), its estimate from `fisher_samples` draws for each
            example ("mc"), or the "empirical" Fisher.
        damping: Under "kron", split the prior between the two factors.
        dict_key_y: Where a batch that is a mapping holds its targets.
        class_axis: If the outputs have positions (tokens, pixels), their axis of C.
        seed: For the Monte Carlo Fisher and the start of "lowrank".
        memory_budget: Bytes of working memory to aim for, beyond the posterior itself.
        model_precision: From the first uncertain parameter on, passes run in IEEE "float32" (or
            float64), or with the model's "native" dtype, autocast and TF32 settings.
    """

    _kind = "Laplace"
    _solver: Curvature
    pred_types = ("glm", "gp", "nn")

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        sigma_noise: float | Tensor = 1.0,
        prior_precision: float | Tensor = 1.0,
        prior_mean: float | Tensor = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        *,
        subset_of_weights: str = "all",
        hessian_structure: str = "kron",
        last_layer_name: str | None = None,
        subnetwork_indices: Tensor | None = None,
        subnetwork_names: Sequence[str] | None = None,
        fisher: str | None = None,
        fisher_samples: int | None = None,
        low_rank: int | None = None,
        damping: bool = False,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: type | None = None,
        backend_kwargs: dict[str, Any] | None = None,
        asdl_fisher_kwargs: None = None,
        feature_reduction: None = None,
        seed: int = 0,
        class_axis: int | None = None,
        memory_budget: int | None = None,
        model_precision: ModelPrecision = "float32",
    ) -> None:
        refuse("use fisher and fisher_samples", asdl_fisher_kwargs=asdl_fisher_kwargs)
        refuse("the last layer is linearised where it is", feature_reduction=feature_reduction)
        check_choice("hessian_structure", hessian_structure, STRUCTURES)
        self.hessian_structure = structure = next(s for s in STRUCTURES if s == hessian_structure)
        backend_kwargs = dict(backend_kwargs or {})
        low_rank = backend_kwargs.pop("low_rank", low_rank)
        self.fisher, self.fisher_samples = fisher_of(
            backend, backend_kwargs, fisher, fisher_samples
        )
        refuse(f"it is not for {structure!r}", damping=damping and structure != "kron")
        refuse(f"it is not for {structure!r}", low_rank=low_rank and structure != "lowrank")
        if structure == "lowrank":
            low_rank = check_count("low_rank", 10 if low_rank is None else low_rank)
        if subnetwork_indices is not None and structure in ("kron", "ekfac"):
            raise ValueError(
                f"single weights have no {structure!r} structure; use subnetwork_names, or "
                '"full", "diag" or "lowrank"'
            )
        self.low_rank, self.damping, self.seed = low_rank, bool(damping), int(seed)
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, temperature, enable_backprop),
            *(dict_key_x, dict_key_y, memory_budget),
            Subset(subset_of_weights, last_layer_name, subnetwork_indices, subnetwork_names),
            class_axis,
            model_precision,
        )
        self.prior_mean = prior_mean

    def _arguments(self) -> dict[str, Any]:
        own = ("hessian_structure", "fisher", "fisher_samples", "low_rank", "damping", "seed")
        return {key: getattr(self, key) for key in own} | asdict(self._subset)

    def _export_fit(self) -> ParametricFit:
        return ParametricFit(self._export_evidence(), self._solver)

    def _restore_fit(self, fit: ParametricFit, linearizer: Linearizer) -> None:
        self._restore_evidence(fit.evidence, linearizer)
        self._solver = fit.curvature

    def _prior_lengths(self, sizes: dict[str, int]) -> dict[str, int]:
        lengths = {"scalar": 1, "layerwise": len(sizes), "diag": sum(sizes.values())}
        if self.hessian_structure in ("kron", "ekfac"):  # it would not share their eigenbasis
            del lengths["diag"]
        return lengths

    def _scale(self, prior: Tensor | None = None) -> Scale:
        scale = super()._scale(prior)
        if self.fisher != "empirical":
            return scale
        # A gradient goes as 1/σ², and enters twice.
        return scale._replace(gain=scale.gain / self._noise.square())

    def _root(self, device: torch.device, seed: int) -> Root:
        if self.fisher == "empirical":
            return Root(self.likelihood.gradient, lambda _: 1, summed=True)
        if self.fisher == "ggn":
            return Root.of(self.likelihood)
        count, generator = self.fisher_samples or 1, torch.Generator(device).manual_seed(seed)
        rows = partial(self.likelihood.sampled_root, count=count, generator=generator)
        return Root(rows, lambda _: count, summed=True)

    def fit(
        self,
        train_loader: Source,
        override: bool = True,
        progress_bar: bool = False,
        *,
        process_group: ProcessGroup = None,
    ) -> None:
        """Take the curvature of a loader's rows, or of (x, y). If it fails, an earlier fit stays.

        Args:
            override: If False, add to the present curvature, and move the mean to the model's
                present weights.
            process_group: Fit on the shards that its ranks pass. All get the one posterior.
        """
        adding = not override and self._checksums is not None
        with joined(process_group, self.model) as ranks:
            self._agree(ranks, **{"the fit to add to": adding and [self.n_data, self._loss]})
            self._fit(data_of(train_loader, self.dict_key_y, ranks), adding, progress_bar, ranks)

    def _fit(self, data: Data, adding: bool, progress_bar: bool, ranks: Ranks) -> None:
        first = list(islice(batches := iter(data), 1))
        x, names = first[0].x if first else None, self._linearizer.names if adding else None
        tallies: list[Tally] = []
        with (
            self._shared_linearizer(x, ranks, names) as (linearizer, outputs),
            tqdm(unit="row", disable=not progress_bar) as bar,
        ):
            if adding and (linearizer.sizes, outputs) != (self._linearizer.sizes, self.n_outputs):
                raise ValueError("override=False needs the weights and outputs of the earlier fit")

            def passes(
                width: int = 0, formed: bool = True, heads: bool = False
            ) -> Iterator[Jacobian]:
                rows = data if tallies else chain(first, batches)
                root = self._root(linearizer.device, ranks.seed(self.seed + adding * self.n_data))
                tallies.append(Tally(self.likelihood, linearizer.device, bar))
                form = Form(width, formed=formed, split=True, heads=heads)
                tiles = observe_tiles(linearizer, self.likelihood, rows, root, form, ranks.size > 1)
                return parts(tallies[-1].count(tiles))

            options = {"rank": self.low_rank, "seed": self.seed} if self.low_rank else {}
            options |= {"damping": True} if self.damping else {}
            structure, earlier = (
                STRUCTURES[self.hessian_structure],
                self._solver if adding else None,
            )
            solver = structure.fit(passes, linearizer, earlier, ranks, **options)
            loss, rows = summed(tallies[-1].loss, tallies[-1].rows, ranks)
            linearizer.check_reached(ranks.gather)
            if adding:
                loss, rows = loss + self._loss, rows + self._rows
            ranks.finish()
            self._commit_curvature(linearizer, solver, loss, rows, outputs, rows)

    @property
    def _merges(self) -> bool:
        return self._solver.merges

    def _merge(self, parts: list[Any]) -> None:
        self._commit_merged(parts, self._solver.merged([part._solver for part in parts]))

    def _in_model(self, vectors: Tensor) -> Tensor:
        """A subnetwork's vectors [..., k] among the other trainable weights; else, as they are."""
        if not (subnetwork := self._linearizer.subnetwork):
            return vectors
        parameters = dict(self._linearizer.module.named_parameters())
        whole = torch.cat([parameters[name].detach().flatten() for name in self._linearizer.names])
        whole = whole.to(self._linearizer.dtype)
        return whole.expand(*vectors.shape[:-1], -1).index_copy(-1, subnetwork.indices, vectors)

    @property
    def mean(self) -> Tensor:
        """θ̂ at the fit, as one vector. For a subnetwork, it holds the other weights too."""
        self._check_fitted()
        return self._in_model(self._theta.clone())

    def _colour(self, noise: Tensor, more: Callable[..., Tensor]) -> Tensor:
        return self._solver.colour(noise, self._get_detached_scale())

    def _draws(self, count: int, generator: torch.Generator | None) -> Iterator[Tensor]:
        return (
            (self._theta + part).to(self._theta) for part in self._weight_draws(count, generator)
        )

    def sample(self, n_samples: int = 100, generator: torch.Generator | None = None) -> Tensor:
        """Draws [S, P] of the weights, laid out as `mean`."""
        self._check_fitted()
        draws = self._draws(check_count("n_samples", n_samples), generator)
        return self._in_model(torch.cat(list(draws)))

    def _network_draws(self, x: Inputs, count: int, generator: torch.Generator | None) -> Tensor:
        linearizer, x = self._begin(x)
        with linearizer.active():
            vectors = chain.from_iterable(self._draws(count, generator))
            draws = torch.stack([linearizer.outputs(x, vector) for vector in vectors])
        check_finite(draws, "the model's outputs under draws of its weights")
        return draws

    @property
    def prior_precision_diag(self) -> Tensor:
        """δ for each weight, [P]."""
        return self._scale().diagonal().to(self._linearizer.dtype)

    @property
    def log_det_prior_precision(self) -> Tensor:
        return self._scale().diagonal().log().sum()

    @property
    def log_det_posterior_precision(self) -> Tensor:
        fitted = self._checksums is not None
        return self.log_det_prior_precision + (self.log_det_ratio if fitted else 0)

    def square_norm(self, value: Tensor) -> Tensor:
        """(value − θ̂)ᵀ precision (value − θ̂) for a vector [P]; before a fit, under the prior."""
        if not self._knows_weights:
            self._check_fitted()
        if value.shape != (self.n_params,):
            raise ValueError(f"value must be {self.n_params} weights, got {list(value.shape)}")
        if self._checksums is None:
            return self._scale().diagonal() @ (value.double() - self._prior_mean).square()
        return self._solver.quadratic(value.double() - self._theta, self._scale())

    def log_prob(self, value: Tensor, normalized: bool = True) -> Tensor:
        """The log-density at a vector of weights [P], differentiable in it: a prior for the next
        task in continual learning. Before a fit, it is the prior's."""
        energy = self.square_norm(value)
        if normalized:
            energy = energy + self.n_params * log(2 * pi) - self.log_det_posterior_precision
        return -0.5 * energy

    def _curvature(self) -> Tensor:
        self._check_fitted()
        if isinstance(self._solver, Diagonal):
            return torch.cat(list(self._solver.values.values()))
        if isinstance(self._solver, Full):
            return self._solver.matrix
        raise ValueError(f"{self.hessian_structure!r} structure has no such tensor; see sample()")

    @property
    def H(self) -> Tensor:
        """The curvature at unit noise: [P] under "diag" and [P, P] under "full"."""
        return self._curvature().to(self._linearizer.dtype, copy=True)

    def _precision(self) -> Tensor:
        curvature, scale = self._curvature(), self._scale()
        prior = scale.diagonal()
        return scale.gain * curvature + (prior.diag() if curvature.ndim == 2 else prior)

    @property
    def posterior_precision(self) -> Tensor:
        """Shaped as `H`."""
        return self._precision().to(self._linearizer.dtype)

    def _inverse(self) -> Tensor:
        precision = self._precision()
        return (
            precision.reciprocal()
            if precision.ndim == 1
            else torch.linalg.cholesky(precision).cholesky_inverse()
        )

    @property
    def posterior_covariance(self) -> Tensor:
        """Shaped as `H`."""
        return self._inverse().to(self._linearizer.dtype)

    @property
    def posterior_variance(self) -> Tensor:
        """Each weight's variance [P], under "diag" or "full"."""
        covariance = self.posterior_covariance
        return covariance if covariance.ndim == 1 else covariance.diagonal()

    @property
    def posterior_scale(self) -> Tensor:
        """The standard deviations under "diag"; the covariance's Cholesky factor under "full"."""
        covariance = self._inverse()
        root = covariance.sqrt() if covariance.ndim == 1 else torch.linalg.cholesky(covariance)
        return root.to(self._linearizer.dtype)
