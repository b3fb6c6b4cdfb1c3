"""Linearised Laplace as the exact Gaussian process that it is."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from .._utils.arguments import check_count
from .._utils.memory import check_fits
from ..curvature import Full, Scale
from ..curvature.tangent_kernel.exact import ExactGP
from ..data.batches import Batch, Data, Source
from ..data.observations import Root, Tally, observe_tiles
from ..distributed.communicator import ALONE, Ranks
from ..distributed.process_group import ProcessGroup, joined
from ..distributed.shard import data_of, pooled, summed
from ..io.fits import FunctionalFit
from ..likelihoods import LikelihoodLike
from ..linearize import Form, Linearizer
from ..linearize.factors import packed
from ..linearize.model.precision import ModelPrecision
from ..linearize.tiles import parts
from .arguments import check_exact_backend, refuse
from .subsets import Subset
from .tuning import LaplacePosterior


class FunctionalLaplace(LaplacePosterior):
    """The linearised Laplace posterior under a scalar prior, with no approximation.

    It keeps the whole softmax Hessian, and works in function space or in weight space, whichever
    is smaller: with D the lesser of P and n·C, it takes O(D²) memory and O(D³) time.

    Args:
        n_subset: Condition on this many random rows of the N that the loader yields, with the
            kernel scaled by n_subset / N. By default, on all of them. The marginal likelihood is
            then that of those rows under the scaled kernel.
        seed: Chooses the subset.

    The other arguments are `Laplace`'s.
    """

    _kind = "FunctionalLaplace"
    _solver: Full | ExactGP
    _batches: list[Batch]
    _share: float  # of the rows that it is conditioned on

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        n_subset: int | None = None,
        sigma_noise: float | Tensor = 1.0,
        prior_precision: float | Tensor = 1.0,
        prior_mean: float | Tensor = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: type | None = None,
        backend_kwargs: dict[str, Any] | None = None,
        independent_outputs: bool = False,
        seed: int = 0,
        *,
        subset_of_weights: str = "all",
        last_layer_name: str | None = None,
        subnetwork_indices: Tensor | None = None,
        subnetwork_names: Sequence[str] | None = None,
        feature_reduction: None = None,
        class_axis: int | None = None,
        memory_budget: int | None = None,
        model_precision: ModelPrecision = "float32",
    ) -> None:
        refuse("it keeps the covariance between outputs", independent_outputs=independent_outputs)
        refuse("the last layer is linearised where it is", feature_reduction=feature_reduction)
        check_exact_backend(backend, backend_kwargs)
        self.n_subset = None if n_subset is None else check_count("n_subset", n_subset)
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, temperature, enable_backprop),
            *(dict_key_x, dict_key_y, memory_budget),
            Subset(subset_of_weights, last_layer_name, subnetwork_indices, subnetwork_names),
            class_axis,
            model_precision,
        )
        self.seed, self.prior_mean = int(seed), prior_mean

    def fit(
        self,
        train_loader: Source,
        progress_bar: bool = False,
        *,
        process_group: ProcessGroup = None,
    ) -> None:
        """Condition on a loader's rows, or on a pair (x, y). If it fails, an earlier fit stays.

        Args:
            process_group: Fit on the shards that its ranks pass. All get the one posterior.
        """
        with joined(process_group, self.model) as ranks:
            self._agree(ranks)
            batches, total = self._own_rows(data_of(train_loader, self.dict_key_y, ranks), ranks)
            x = batches[0].x if batches else None
            with self._shared_linearizer(x, ranks) as (linearizer, outputs):
                solver, loss, rows, held = self._solve(
                    linearizer, batches, outputs, ranks, progress_bar
                )
                linearizer.check_reached(ranks.gather)
                share = (self.n_subset or total) / total
                own = {"_batches": [batch.clone() for batch in held], "_share": share}
                ranks.finish()
                self._commit_curvature(linearizer, solver, loss, rows, outputs, total, **own)

    def _own_rows(self, data: Data, ranks: Ranks) -> tuple[list[Batch], int]:
        """This rank's part of the rows to condition on, and the number of rows in all the data."""
        if self.n_subset is None:
            batches = list(data)
            return batches, sum(ranks.gather(sum(len(batch.y) for batch in batches)))
        batches, total = data.sample(self.n_subset, self.seed)
        if self.n_subset > total:
            raise ValueError(f"n_subset is {self.n_subset}, but the data has {total} rows")
        own = slice(ranks.index, None, ranks.size)
        return [batch.take(own) for batch in batches if len(batch.y) > ranks.index], total

    def _solve(
        self,
        linearizer: Linearizer,
        batches: list[Batch],
        outputs: int,
        ranks: Ranks = ALONE,
        progress_bar: bool = False,
        earlier: Full | None = None,
    ) -> tuple[Full | ExactGP, Tensor, int, list[Batch]]:
        """The solver, the loss and number of the rows that count, and the rows that it needs."""
        rows = sum(ranks.gather(sum(linearizer.count_rows(batch.x) for batch in batches)))
        P, R = sum(linearizer.sizes.values()), self.likelihood.rank(outputs)
        if in_weights := earlier is not None or rows * R > P:
            nbytes = 24 * P**2
        else:  # predictions need every row, so each rank takes all
            batches = pooled(batches, ranks)
            nbytes = 2 * rows * R * (8 * rows * R + linearizer.packed_bytes(batches[0].x))
        what = f"the exact posterior of {rows:,} rows"
        grows = (P, "weights", 2) if in_weights else (rows, "rows", 2)
        check_fits(nbytes, linearizer.device, what, "lower n_subset, or use VaLLA", grows)
        with tqdm(total=rows, unit="row", disable=not progress_bar) as bar:
            tally, root = Tally(self.likelihood, linearizer.device, bar), Root.of(self.likelihood)
            form = Form(packed=not in_weights, split=in_weights)
            shard = in_weights and ranks.size > 1
            tiles = observe_tiles(linearizer, self.likelihood, batches, root, form, shard)
            chunks = parts(tally.count(tiles))
            if not in_weights:
                return ExactGP(packed.cat(list(chunks))), tally.loss, tally.rows, batches
            solver = Full.fit(lambda *_, **__: chunks, linearizer, earlier, ranks)
            return solver, *summed(tally.loss, tally.rows, ranks), []

    @property
    def _merges(self) -> bool:
        return self.n_subset is None

    def _merge(self, parts: list[Any]) -> None:
        matrices = [part._solver for part in parts if isinstance(part._solver, Full)]
        solver: Any = Full.merged(matrices) if matrices else None
        if held := [batch for part in parts for batch in part._batches]:
            solver, _, _, held = self._solve(self._linearizer, held, self.n_outputs, earlier=solver)
        self._commit_merged(parts, solver, _batches=held)

    @property
    def _form(self) -> Form:
        return Form(self._solver.width, packed=isinstance(self._solver, ExactGP))

    def _colour(self, noise: Tensor, more: Callable[..., Tensor]) -> Tensor:
        scale = self._get_detached_scale()
        if isinstance(self._solver, Full):
            return self._solver.colour(noise, scale)
        return self._solver.colour(noise, more(len(noise), self._solver.width), scale)

    def _scale(self, prior: Tensor | None = None) -> Scale:
        scale = super()._scale(prior)
        return scale._replace(prior=scale.prior / self._share)

    def _arguments(self) -> dict[str, Any]:
        return {"n_subset": self.n_subset, "seed": self.seed} | asdict(self._subset)

    def _export_fit(self) -> FunctionalFit:
        curvature = self._solver if isinstance(self._solver, Full) else None
        return FunctionalFit(self._export_evidence(), self._share, self._batches, curvature)

    def _restore_fit(self, fit: FunctionalFit, linearizer: Linearizer) -> None:
        self._restore_evidence(fit.evidence, linearizer)
        self._share, self._batches = fit.subset_fraction, [Batch(x, y) for x, y in fit.batches]
        self._solver = fit.curvature or self._solve(linearizer, self._batches, self.n_outputs)[0]
