"""Accelerated linearised Laplace (Deng, Zhou and Zhu, 2022)."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._utils.arguments import check_count
from ..curvature import Full, Scale
from ..curvature.full import gram
from ..curvature.tangent_kernel import nystrom
from ..curvature.tangent_kernel.nystrom import random_outputs
from ..data.batches import Batch, Data, Source
from ..data.observations import Root, Tally, observe_tiles, observed
from ..distributed.communicator import Ranks
from ..distributed.process_group import ProcessGroup, joined
from ..distributed.shard import data_of, summed
from ..io.fits import ELLAFit
from ..likelihoods import LikelihoodLike
from ..likelihoods.normal import draw_noise
from ..linearize import Form, Linearizer
from ..linearize.factors.jacobian import cat
from ..linearize.model.precision import ModelPrecision
from ..linearize.tiles import parts
from .arguments import check_exact_backend, refuse
from .subsets import Subset
from .tuning import LaplacePosterior


class ELLA(LaplacePosterior):
    """Full Laplace on K features φ(x) = J(x)V, with V from a Nyström view of the tangent kernel.

    Args:
        subsample_size: How many training rows, each with one random output, give V.
        n_eigenvalues: K. Directions that the subsample does not span are left out.
        seed: Chooses those rows and outputs.

    The other arguments are `Laplace`'s; the prior is scalar.

    Attributes:
        fit_history_: "val_nll" at each check, and the "processed_examples" by then.
    """

    _kind = "ELLA"
    _method_given_data = "gridsearch"
    _solver: Full
    _directions: Tensor

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        subsample_size: int,
        n_eigenvalues: int,
        sigma_noise: float | Tensor = 1.0,
        prior_precision: float | Tensor = 1.0,
        prior_mean: float | Tensor = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: type | None = None,
        backend_kwargs: dict[str, Any] | None = None,
        seed: int = 1234,
        *,
        class_axis: int | None = None,
        memory_budget: int | None = None,
        model_precision: ModelPrecision = "float32",
    ) -> None:
        check_exact_backend(backend, backend_kwargs)
        self.n_eigenvalues = check_count("n_eigenvalues", n_eigenvalues)
        self.subsample_size = check_count("subsample_size", subsample_size, least=n_eigenvalues)
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, temperature, enable_backprop),
            *(dict_key_x, dict_key_y, memory_budget, Subset(), class_axis, model_precision),
        )
        self.seed, self.prior_mean = int(seed), prior_mean
        self.fit_history_: dict[str, list[float]] = {"processed_examples": [], "val_nll": []}

    @property
    def dual_directions(self) -> Tensor:
        """V, [P, K]."""
        self._check_fitted()
        return self._directions.T

    @property
    def feature_gram(self) -> Tensor:
        """Σ φᵀΛφ at unit noise, [K, K]."""
        self._check_fitted()
        return self._solver.matrix

    @property
    def _form(self) -> Form:
        return Form(self._solver.width, onto=self._directions)

    def _directions_of_draws(
        self, count: int, generator: torch.Generator | None
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        V = self._directions
        noise = draw_noise((count, len(V)), generator, torch.float64, V.device)
        yield V, self._solver.colour(noise, self._get_detached_scale()).to(V.dtype)

    def _basis(self, linearizer: Linearizer, batches: list[Batch]) -> Tensor:
        sample = random_outputs(linearizer, batches, self.seed)
        return nystrom.directions(linearizer, sample, self.n_eigenvalues).to(linearizer.dtype)

    def fit(
        self,
        train_loader: Source,
        *,
        val_loader: Source | None = None,
        val_steps: int | None = None,
        balanced: bool = False,
        progress_bar: bool = False,
        batch_size: int = 100,
        process_group: ProcessGroup = None,
    ) -> None:
        """Find V, then pass once over the data. If it fails, an earlier fit stays.

        Args:
            val_loader: Keep the curvature from the point of the pass with the best NLL here.
            val_steps: Batches between those checks; 1 by default.
            balanced: Draw the subsample evenly from the classes.
            batch_size: For the checks, if the data is a pair of tensors.
            process_group: Fit on the shards that its ranks pass. All get the one posterior.
        """
        with joined(process_group, self.model) as ranks:
            self._agree(
                ranks, val_loader=val_loader is not None, val_steps=val_steps, balanced=balanced
            )
            data = data_of(train_loader, self.dict_key_y, ranks)
            self._fit(data, val_loader, val_steps, balanced, progress_bar, batch_size, ranks)

    def _fit(
        self,
        data: Data,
        val_loader: Source | None,
        val_steps: int | None,
        balanced: bool,
        progress_bar: bool,
        batch_size: int,
        ranks: Ranks,
    ) -> None:
        refuse("it needs val_loader", val_steps=val_steps and val_loader is None)
        refuse("an example has no one class", balanced=balanced and self.class_axis is not None)
        steps = check_count("val_steps", 1 if val_steps is None else val_steps)
        likelihood, shard = self.likelihood, ranks.size > 1
        sample, total = data.sample(
            self.subsample_size, self.seed, likelihood if balanced else None
        )
        if self.subsample_size > total:
            raise ValueError(
                f"subsample_size is {self.subsample_size}, but the data has {total} rows"
            )
        linearizer = self._new_linearizer(sample[0].x)
        history: dict[str, list[float]] = {"processed_examples": [], "val_nll": []}
        with (
            linearizer.active(),
            tqdm(total=data.count, unit="row", disable=not progress_bar) as bar,
        ):
            basis = self._basis(linearizer, sample) if ranks.index == 0 else torch.empty(0)
            directions = ranks.first(basis, linearizer.device)
            K, tally = len(directions), Tally(likelihood, linearizer.device, bar)

            def curvature(batches: Iterable[Batch]) -> Tensor:
                root, form = Root.of(likelihood), Form(K, onto=directions)
                tiles = tally.count(
                    observe_tiles(linearizer, likelihood, batches, root, form, shard)
                )
                matrix = reduce(torch.add, map(gram, parts(tiles)), tally.loss.new_zeros(K, K))
                ranks.add(matrix)
                return matrix

            if val_loader is None:
                solver = Full(curvature(data))
                loss, rows = summed(tally.loss, tally.rows, ranks)
            else:
                score = self._scorer(linearizer, directions, val_loader, ranks)
                batches = data.epoch(check_count("batch_size", batch_size), self.seed)
                counted, matrix = observed(likelihood, batches, shard), tally.loss.new_zeros(K, K)
                while any(ranks.gather(bool(run := list(islice(counted, steps))))):
                    candidate = Full(matrix := matrix + curvature(run))
                    so_far = summed(tally.loss, tally.rows, ranks)
                    if (nll := score(candidate)) <= min(history["val_nll"], default=nll):
                        solver, (loss, rows) = candidate, so_far
                    history["processed_examples"].append(so_far[1])
                    history["val_nll"].append(nll)
                summed(tally.loss, tally.rows, ranks)  # refuses data in which no row counts
            outputs = linearizer.count_outputs(sample[0].x)
            own = {"_directions": directions, "fit_history_": history}
            ranks.finish()
            self._commit_curvature(linearizer, solver, loss, rows, outputs, rows, **own)

    def _scorer(
        self, linearizer: Linearizer, directions: Tensor, val_loader: Source, ranks: Ranks
    ) -> Callable[[Full], float]:
        """From a curvature to its validation NLL. The rows' features are taken once."""
        data = data_of(val_loader, self.dict_key_y, ranks)
        form = Form(len(directions), onto=directions)
        seen = list(observe_tiles(linearizer, self.likelihood, data, None, form, ranks.size > 1))
        features = cat(list(parts(tile for tile, _ in seen))) if seen else None
        y = torch.cat([y for _, y in seen]) if seen else torch.empty(0)
        prior, gain, noise = (
            t.detach().to(directions.device) for t in (*self._scale()[:2], self._noise)
        )

        def score(solver: Full) -> float:
            total = torch.zeros_like(gain)
            if features is not None:
                spread = solver.covariance(features, Scale(prior, gain, features.sizes), "variance")
                f = features.outputs.double()
                total = self.likelihood.log_predictive(f, spread, y, noise).sum()
            total, rows = summed(total, len(y), ranks)
            return -total.item() / rows

        return score

    def _arguments(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("subsample_size", "n_eigenvalues", "seed")}

    def _export_fit(self) -> ELLAFit:
        return ELLAFit(self._export_evidence(), self._directions, self.fit_history_, self._solver)

    def _restore_fit(self, fit: ELLAFit, linearizer: Linearizer) -> None:
        self._restore_evidence(fit.evidence, linearizer)
        self._directions, self.fit_history_ = fit.directions, fit.history
        self._solver = fit.curvature
