"""Choosing the prior: by the marginal likelihood, or on a validation grid."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm, trange

from .._utils.arguments import check_choice, check_count, positive, positive_scalar
from ..curvature.base import variances
from ..curvature.tangent_kernel.nystrom import random_outputs, sample_kernel
from ..data.batches import Batch, Data, Source
from ..data.observations import observe_tiles, observed, targets
from ..linearize import Tile
from ..tuning.train_set_tuning import SOLVED_OUTPUTS, TRAINING_SLACK, error_growth, narrowing, pick
from .evidence import EvidencePosterior

Loss = Callable[..., Tensor | float]
# A candidate's index, the model's outputs, their spread (for "nn", probabilities or a variance
# from draws), and the targets.
Trial = tuple[int, Tensor, Tensor, Tensor]


class LaplacePosterior(EvidencePosterior):
    _method_given_data = "marglik"

    def optimize_prior_precision(
        self,
        pred_type: str = "glm",
        method: str | None = None,
        n_steps: int = 100,
        lr: float = 1e-1,
        init_prior_prec: float | Tensor = 1.0,
        prior_structure: str = "scalar",
        val_loader: Source | None = None,
        loss: Loss | None = None,
        log_prior_prec_min: float = -4,
        log_prior_prec_max: float = 4,
        grid_size: int = 100,
        link_approx: str = "probit",
        n_samples: int = 100,
        verbose: bool = False,
        progress_bar: bool = False,
        log_prior_prec_base: float = 10.0,
    ) -> None:
        """Set `prior_precision` by the marginal likelihood, or by a search on validation data.

        Args:
            method: "marglik" takes `n_steps` of Adam from `init_prior_prec`, on a "scalar",
                "layerwise" or "diag" prior. "gridsearch" tries `grid_size` scalar priors, all in
                one pass over `val_loader`. The default is "marglik", but for ELLA with a loader.
            loss: For the search, in place of the NLL: loss(probabilities, y), or in regression
                loss(mean, covariance, y).
            pred_type, link_approx, n_samples: How the search predicts.
        """
        self._check_fitted()
        method = method or ("marglik" if val_loader is None else self._method_given_data)
        check_choice("method", method, ("marglik", "gridsearch"))
        searching = method == "gridsearch"
        lengths = {"scalar": 1} if searching else self._prior_lengths(self._linearizer.sizes)
        check_choice("prior_structure", prior_structure, lengths)
        if searching != (val_loader is not None) or (loss is not None and not searching):
            raise ValueError('method="gridsearch" needs val_loader, and only it takes that or loss')
        if val_loader is None:
            start = positive("init_prior_prec", init_prior_prec).to(self._linearizer.device)
            start = start.expand(lengths[prior_structure]) if len(start) == 1 else start
            self._check_prior(start, self._linearizer)
            steps = trange(check_count("n_steps", n_steps, least=0), disable=not progress_bar)
            self.prior_precision = self._ascend(start, steps, positive_scalar("lr", lr).item())
        else:
            self._check_prediction(pred_type, link_approx, n_samples)
            bounds = log_prior_prec_min, log_prior_prec_max, check_count("grid_size", grid_size)
            grid = torch.logspace(*bounds, log_prior_prec_base, dtype=torch.float64).tolist()
            options = pred_type, link_approx, n_samples, loss, progress_bar
            self._search(val_loader, [(prior, None) for prior in grid], *options)
        if verbose:
            print(f"prior_precision: {self.prior_precision}")

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _ascend(self, start: Tensor, steps: Iterable[int], lr: float) -> Tensor:
        log_prior = start.detach().log().requires_grad_()
        adam = torch.optim.Adam([log_prior], lr)
        for _ in steps:
            scale = self._scale(log_prior.exp())
            adam.zero_grad()
            (0.5 * (self._scatter(scale) + self._solver.log_det_ratio(scale))).backward(
                inputs=log_prior
            )
            adam.step()
        return log_prior.detach().exp()

    @torch.no_grad()
    def optimize_hyperparameters(
        self,
        val_loader: Source | None = None,
        grid: Iterable[float | Tensor | Sequence[float]] | None = None,
        *,
        train_loader: Source | None = None,
    ) -> list[float]:
        """Set a scalar δ, and in regression σ, by the NLL on `val_loader` or else by the evidence.

        Args:
            grid: Values of δ, or pairs (δ, σ). By default δ runs up to where the posterior is the
                plain network, and each has its best σ, which takes a second pass.
            train_loader: In place of `val_loader`. The evidence can leave a posterior far too
                unsure. So a classifier's prior is narrowed until it costs these rows under 0.005
                nats each. With no grid, a regression that has a σ to set is narrowed to the error
                foreseen on new rows.

        Returns:
            Each candidate's NLL, or negative log marginal likelihood, for a row.
        """
        self._check_fitted()
        if val_loader is not None and train_loader is not None:
            raise ValueError("train_loader stands in for val_loader; pass one of them")
        if grid is None:
            pairs = self._default_grid(val_loader)
        else:
            pairs = [tuple(item) if isinstance(item, Sequence) else (item, None) for item in grid]
        if val_loader is not None:
            return self._search(val_loader, pairs, "glm", "probit", 1, None, False)
        candidates = self._candidates(pairs)
        scores = [-c.log_marginal_likelihood().item() / self._rows for c in candidates]
        best = candidates[scores.index(min(scores))]
        if train_loader is not None and not self.likelihood.is_gaussian:
            priors = sorted(c._prior.item() for c in candidates if c._prior >= best._prior)
            nll = torch.tensor(best.optimize_hyperparameters(train_loader, priors))
            best.prior_precision = priors[pick(nll, TRAINING_SLACK)]
        elif train_loader is not None and self.likelihood.has_noise and grid is None:
            s = best._narrowing(train_loader)
            best.prior_precision, best.sigma_noise = best._prior / s, best._noise * s**0.5
        self._adopt_hyperparameters(best)
        return scores

    def _adopt_hyperparameters(self, candidate: "LaplacePosterior") -> None:
        """Take δ and σ from `candidate` in one step, which Ctrl-C cannot split."""
        prior, noise = candidate._prior, candidate._noise
        given = self._given | {"prior_precision": prior, "sigma_noise": noise}
        vars(self).update(_prior=prior, _noise=noise, _given=given)

    @property
    def _training_error(self) -> float:
        """A regression's mean squared error on the rows that it is conditioned on."""
        return 2 * self._loss.item() / (self._rows * self.n_outputs)

    def _narrowing(self, train_loader: Source) -> float:
        """The factor for a regression's variances, which an inexact curvature can overstate."""
        linearizer, error = self._current(), self._training_error
        if not error:
            return 1
        batches, total = Data(train_loader, self.dict_key_y).sample(SOLVED_OUTPUTS, 0)
        spread = torch.cat([self._moments(x, "variance")[1] for x, _ in batches])
        with linearizer.active():
            kernel, _ = sample_kernel(linearizer, random_outputs(linearizer, batches, 0))
        # The loader may hold only some of the fit's rows, such as one rank's.
        outputs = max(total * spread.numel() // len(kernel), self._rows * self.n_outputs)
        square_norm = (self.scatter / self._scale().prior).item()
        growth = error_growth(kernel / error, outputs, square_norm)
        return narrowing((spread + self._noise.square()) / error, growth)

    def _default_grid(self, val_loader: Source | None) -> list[Any]:
        """(δ / s, σ√s) multiplies every variance by s, so the best s has a closed form."""
        priors = torch.logspace(-4, 10, 71, dtype=torch.float64).tolist()
        if not self.likelihood.has_noise:
            return [(prior, None) for prior in priors]
        if isinstance(val_loader, Iterator):
            raise TypeError("val_loader is read twice, so it cannot be an iterator; pass a list")
        count = self._rows * self.n_outputs
        error = self._training_error
        variance = error or self._noise.item() ** 2
        candidates = self._candidates([(prior, variance**0.5) for prior in priors])
        if val_loader is None:
            gain = self.temperature / count
            factors = [error / variance + gain * c.scatter.item() for c in candidates]
        else:
            sums, count = self._prior.new_zeros(len(priors)), 0
            with self._current().active():
                data = Data(val_loader, self.dict_key_y)
                for index, f, spread, y in self._linear_trials(data, candidates, "", 1, False):
                    sums[index] += ((y - f).square() / (spread + variance)).sum()
                    count += y.numel() * (index == 0)
            factors = (sums / count).tolist()
        pairs = zip(priors, factors, strict=True)
        if found := [(prior / s, (variance * s) ** 0.5) for prior, s in pairs if s > 0]:
            return found
        raise ValueError("the model fits its targets exactly, so σ has no best value; give a grid")

    def _candidates(self, grid: Sequence[Any]) -> list[Any]:
        if not grid:
            raise ValueError("the grid is empty")
        candidates = [copy(self) for _ in grid]
        for candidate, (prior, noise) in zip(candidates, grid, strict=True):
            candidate.prior_precision = positive_scalar("a grid's prior_precision", prior)
            candidate.sigma_noise = candidate._noise if noise is None else noise
        return candidates

    def _search(
        self,
        val_loader: Source,
        grid: Sequence[Any],
        pred_type: str,
        link: str,
        n_samples: int,
        loss: Loss | None,
        progress_bar: bool,
    ) -> list[float]:
        linearizer, likelihood = self._current(), self.likelihood
        candidates = self._candidates(grid)
        totals, counts = torch.zeros(2, len(grid), dtype=torch.float64, device=linearizer.device)
        kept: list[list[tuple[Tensor, ...]]] = [[] for _ in grid]
        with linearizer.active():
            batches = iter(Data(val_loader, self.dict_key_y))
            data = chain([first := next(batches)], batches)
            first = first.take(slice(32))
            if pred_type == "nn":
                trials = self._sampled_trials(list(data), candidates, n_samples)
            else:
                trials = self._linear_trials(data, candidates, link, n_samples, loss is not None)
            for index, f, spread, y in tqdm(trials, unit="trial", disable=not progress_bar):
                counts[index] += len(y)
                if loss is None and likelihood.is_gaussian:
                    noise = candidates[index]._noise
                    totals[index] -= likelihood.log_predictive(f, variances(spread), y, noise).sum()
                elif loss is None:
                    totals[index] += likelihood.loss(likelihood.link(spread), y).sum()
                elif likelihood.paired:
                    mean, own = likelihood.split(f)
                    kept[index].append((mean, own + variances(spread), y))
                else:
                    kept[index].append((f, spread, y) if likelihood.is_gaussian else (spread, y))
            scores = torch.where(counts > 0, totals / counts, torch.inf)
            for index, parts in enumerate(kept):
                if loss is not None and parts:
                    joined = (torch.cat(part) for part in zip(*parts, strict=True))
                    cast = (t.to(linearizer.dtype) if t.is_floating_point() else t for t in joined)
                    scores[index] = torch.as_tensor(loss(*cast)).sum()
            scores = scores.nan_to_num(torch.inf, torch.inf)
            while scores.isfinite().any():
                best = candidates[index := int(scores.argmin())]
                try:  # a sweep does not check that its variances are resolved
                    best._moments(first.x, "variance")
                except FloatingPointError:
                    scores[index] = torch.inf
                else:
                    self._adopt_hyperparameters(best)
                    return scores.tolist()
        raise ValueError(f"none of the grid's {len(grid)} candidates has a finite score")

    def _linear_trials(
        self,
        data: Iterable[Batch],
        candidates: Sequence[Any],
        link: str,
        n_samples: int,
        blocks: bool,
    ) -> Iterator[Trial]:
        gaussian, scales = self.likelihood.is_gaussian, [c._scale().detach() for c in candidates]
        extent = self._extent(("mc" if blocks else "probit") if gaussian else link)
        generator = torch.Generator(self._linearizer.device)
        form = self._form_for(extent)

        def spreads(tile: Tile) -> Iterable[Tensor]:
            found = partial(self._solver.covariances, scales=scales, extent=extent)
            if extent != "variance":  # blocks are large, so one candidate's exist at a time
                return map(torch.cat, zip(*map(found, tile.parts()), strict=True))
            return tile.map(lambda part: torch.stack(list(found(part)), 2)).unbind(2)

        # A sweep forms each block once, for all of its candidates.
        form = form._replace(width=form.width + len(scales), stays_factored=None)
        tiles = observe_tiles(self._linearizer, self.likelihood, data, None, form)
        for step, (tile, y) in enumerate(tiles):
            f = tile.outputs.double()
            for index, spread in enumerate(spreads(tile)):
                if not gaussian:  # every candidate gets the same draws
                    spread = self._link(f, spread, link, n_samples, generator.manual_seed(step))
                yield index, f, spread, y

    def _sampled_trials(
        self, data: Iterable[Batch], candidates: Sequence[Any], count: int
    ) -> Iterator[Trial]:
        generator = torch.Generator(self._linearizer.device)
        for index, candidate in enumerate(candidates):
            try:
                candidate.sample(1, generator)
            except FloatingPointError:
                continue
            for batch in observed(self.likelihood, data):
                y, keep = targets(self._linearizer, self.likelihood, batch)
                found = candidate._sampled(batch.x, count, generator.manual_seed(0), True)
                found = [part if keep is None else part[keep.flatten()] for part in found]
                *f, spread = found if self.likelihood.is_gaussian else found * 2
                yield index, torch.cat(f, 1).double(), spread.double(), y
