"""The sparse variational GP, with a shared basis, a larger one for its mean, or a fixed mean."""

from typing import Self

import torch
from torch import Tensor

from .._utils.arguments import check_count, positive_scalar
from .._utils.inputs import check_finite
from .._utils.memory import check_fits
from ..io.gp import GPSettings, SparseFit, SparseSettings
from ..likelihoods.gaussian import NormalLikelihood
from . import diagnostics
from .functions import CovarianceLike, MeanLike, as_rows
from .process import Batch, GaussianProcess, chunk_rows
from .whitened import Basis, Marginals, Projected, Slopes, Whitened, inducing_factor

# Pairs of opposite draws for each row's data term in classification.
_DRAW_PAIRS = 8
# Where the prior variance is zero, so is q's, whose root has no derivative.
_LEAST_VARIANCE = 1e-30
# Inducing inputs move by this share of lr, in units of the data's spread.
_LOCATION_RATE = 0.2
# Passes that take q to its optimum stop at this gain in nats a row, or at this count.
_SETTLED, _PASSES = 1e-5, 20
_START_ROWS = 2048


class SparseGP(GaussianProcess):
    """Maximises the ELBO, Σ E_q[log p(y | f)] − KL, at a cost for each step that ignores N.

    q follows the natural gradient, and everything else follows Adam.

    Args:
        covariance: A GPyTorch kernel, or a module or function k(x1 [N, D], x2 [M, D]) -> [N, M].
        likelihood: "regression", "classification" or "bernoulli".
        inducing: The inducing inputs, or how many of the data's rows to start them on.
        mean_inducing: Likewise, further inputs that only the mean uses.
        mean: The prior mean: a number, or a fixed function such as a trained model.
        learn_mean: If False, the posterior's mean is `mean`, and only its covariance is learned.
            The ELBO would then drive the prior variance to zero, so its data term becomes
            Σ log E_q[p(y | f)], as in VaLLA.
        sigma_noise: Where a regression's σ starts; by default at a third of the targets' spread.
        seed: For the inducing inputs, the batches and the data term's draws.
    """

    def __init__(
        self,
        covariance: CovarianceLike,
        likelihood: str = "regression",
        inducing: int | Tensor = 100,
        *,
        mean_inducing: int | Tensor = 0,
        mean: MeanLike = 0.0,
        learn_mean: bool = True,
        learn_inducing: bool = True,
        sigma_noise: float | None = None,
        learn_noise: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(covariance, likelihood, mean, sigma_noise, learn_noise)
        self._wanted = (
            _checked_basis("inducing", inducing, 1),
            _checked_basis("mean_inducing", mean_inducing, 0),
        )
        self._M, self._extra = (len(z) if isinstance(z, Tensor) else z for z in self._wanted)
        if self._extra and not learn_mean:
            raise ValueError("mean_inducing has no meaning under learn_mean=False")
        self._alpha = 0 if learn_mean else 1
        self._learn_mean, self._learn_inducing = learn_mean, learn_inducing
        self._seed = check_count("seed", seed, least=0)

    def _basis(self) -> Tensor:
        return self._start.addcmul(self._shift, self._unit)

    @property
    def inducing(self) -> Tensor:
        """The inducing inputs [M, D], and after them those that only the mean uses."""
        self._check_fitted()
        return self._basis().detach()

    def _begin(self, data: Batch) -> None:
        """Place the inducing inputs, and set q to the prior."""
        (N, D), C, M, device = data.x.shape, data.offset.shape[1], self._M, data.x.device
        if (drawn := sum(z for z in self._wanted if isinstance(z, int))) > N:
            raise ValueError(
                f"{drawn} inducing inputs were asked for, but the data has only {N} rows; "
                "ask for fewer, or use an exact GP"
            )
        for z in self._wanted:
            if isinstance(z, Tensor) and z.shape[1] != D:
                raise ValueError(f"the data has {D} features, but inducing inputs {z.shape[1]}")
        size, what = M + self._extra, f"{M + self._extra:,} inducing inputs for {C:,} outputs"
        check_fits(8 * (12 + 6 * C) * size**2, device, what, "ask for fewer")
        self._start_noise(data)
        self._generator = torch.Generator(device).manual_seed(self._seed)
        rows = torch.randperm(N, generator=self._generator, device=device)
        ends = rows, rows.flip(0)  # so that the two sets share no row
        parts = zip(self._wanted, ends, strict=True)
        basis = [z.to(device) if isinstance(z, Tensor) else data.x[end[:z]] for z, end in parts]
        self._N, unit = N, _LOCATION_RATE * data.x.std(0, correction=0)
        self._start_at(torch.cat(basis), unit, data.x.new_zeros(size, C), data.x.new_zeros(C, M, M))

    def _start_at(self, basis: Tensor, unit: Tensor, mean: Tensor, inner: Tensor) -> None:
        """`unit` is the inducing inputs' step for each feature; `mean` is of the whole basis."""
        self._start, self._unit = basis, unit
        self._shift = torch.zeros_like(basis, requires_grad=self._learn_inducing)
        self._q, self._own_mean = Whitened(mean[: self._M], inner), mean[self._M :].clone()
        self._leaves = [self._shift] * self._learn_inducing + self.parameters()
        self._adam = torch.optim.Adam([*self._leaves, self._own_mean], fused=True, maximize=True)

    def _get_settings(self) -> GPSettings:
        sparse = SparseSettings(self._M, self._extra, self._learn_mean)
        return super()._get_settings()._replace(sparse=sparse)

    def _export_fit(self) -> SparseFit:
        mean = self._whole_mean(self._q)
        return SparseFit(self.inducing, self._unit, self.fit_history_, mean, self._q.inner)

    def _restore_fit(self, fit: SparseFit) -> None:
        self._generator = torch.Generator(self._device).manual_seed(self._seed)
        self.fit_history_: list[float] = fit.history
        self._start_at(fit.basis, fit.step_sizes, fit.whitened_mean, fit.inner)

    def _whole_mean(self, q: Whitened) -> Tensor:
        return torch.cat([q.mean, self._own_mean])

    @torch.enable_grad()
    def _data_term(
        self, marginals: Marginals, batch: Batch, weight: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Its value, still a function of σ, and its gradients in the means and the variances."""
        mean = (marginals.mean + batch.offset).requires_grad_()
        variance = marginals.variance.clamp(min=_LEAST_VARIANCE).requires_grad_()
        if isinstance(self.likelihood, NormalLikelihood):
            noise = self._log_noise.exp().to(mean.device)
            terms = self.likelihood.log_tilted(mean, variance, batch.y, noise, self._alpha)
        else:  # opposite draws cancel the term of ∂/∂v that grows as 1/√v
            half = torch.randn(_DRAW_PAIRS, *mean.shape, generator=generator, device=mean.device)
            draws = mean + variance.sqrt() * torch.cat([half, -half])
            terms = self.likelihood.log_tilted_sampled(draws, batch.y, self._alpha)
        fit = weight * terms.sum()
        by_mean, by_variance = torch.autograd.grad(fit, [mean, variance], retain_graph=True)
        return fit, by_mean, by_variance

    def _step(self, batch: Batch, N: int, lr: float, rate: float) -> float:
        basis, q = self._basis(), self._q
        both = self._covariance(torch.cat([basis, batch.x]), basis)  # one call, for its overhead
        prior = self._covariance.diagonal(batch.x)
        with torch.no_grad():
            gram, cross = both.split([len(basis), len(batch.x)])
            marginals = Marginals(Basis(q, gram, self._whole_mean(q)), cross, prior)
            fit, *by = self._data_term(marginals, batch, N / len(batch.x), self._generator)
            slopes, objective = (
                marginals.slopes(by[0], by[1]),
                (fit - _kl(q, self._own_mean)).item(),
            )
            by_kernel = marginals.by_kernel(by[0], by[1], slopes)
        gradients = [slopes.mean[self._M :] - self._own_mean]
        if self._leaves:
            rest = fit + (prior * by[1].sum(1)).sum() + self._covariance.log_prior()
            # A function of no leaf has no graph, as a fixed covariance on fixed inputs.
            pairs = (rest, torch.ones_like(rest)), (both, by_kernel)
            ends, seeds = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            gradients[:0] = torch.autograd.grad(ends, self._leaves, seeds, materialize_grads=True)
        for gradient in (*by, *gradients):
            check_finite(gradient, "the objective's gradients; lower lr, or learn less")
        self._q, self._cached = q.stepped(slopes, rate, self._learn_mean), None
        for leaf, gradient in zip([*self._leaves, self._own_mean], gradients, strict=True):
            leaf.grad = torch.empty_like(leaf).copy_(gradient)  # fused steps need its strides
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        return objective

    @torch.no_grad()
    def _survey(self, q: Whitened, own: Tensor, data: Batch, N: int) -> tuple[float, Slopes]:
        """The objective and its slopes on all of `data`, with the same draws each time."""
        basis, total, slopes = self._basis(), -_kl(q, own), None
        factors = Basis(q, self._covariance(basis, basis), torch.cat([q.mean, own]))
        step = chunk_rows(len(basis))
        generator = torch.Generator(basis.device).manual_seed(self._seed)
        for start in range(0, len(data.x), step):
            batch = data.take(slice(start, start + step))
            cross, prior = self._covariance(batch.x, basis), self._covariance.diagonal(batch.x)
            marginals = Marginals(factors, cross, prior)
            fit, *by = self._data_term(marginals, batch, N / len(data.x), generator)
            part = marginals.slopes(by[0], by[1], whole=bool(self._extra))
            total, slopes = total + fit, part if slopes is None else slopes.plus(part)
        assert slopes is not None
        return total.item(), slopes

    def _settle(self, data: Batch) -> None:
        """Take q, and the mean's own weights, to their optimum at the present hyperparameters."""
        self._cached, rate = None, 1.0
        value, slopes = self._survey(self._q, self._own_mean, data, self._N)
        for _ in range(_PASSES):
            trial, own = self._q.stepped(slopes, rate, self._learn_mean), self._own_mean
            if self._extra:
                mean = slopes.stepped_mean(self._whole_mean(self._q), rate)
                trial.mean, own = mean.split([self._M, self._extra])
            if self.likelihood.is_gaussian and self._learn_mean:
                self._q = trial
                self._own_mean.copy_(own)
                return
            surveyed = self._survey(trial, own, data, self._N)
            if (gain := surveyed[0] - value) > 0:
                self._q, (value, slopes) = trial, surveyed
                self._own_mean.copy_(own)
            else:
                rate /= 2
            if abs(gain) < _SETTLED * self._N:
                return

    @torch.inference_mode(False)
    def fit(
        self,
        x: Tensor,
        y: Tensor,
        *,
        iterations: int = 500,
        batch_size: int = 256,
        lr: float = 0.05,
        natural_lr: float = 0.1,
    ) -> Self:
        """Start from the present hyperparameters, take steps, and end with q at its optimum.

        Both rates fall to zero over the second half of the steps. `fit_history_` holds each
        step's estimate of the objective.

        Args:
            iterations: 0 leaves the hyperparameters as they are, and the inducing inputs where
                every fit starts them.
        """
        check_count("iterations", iterations, least=0)
        check_count("batch_size", batch_size)
        _check_rates(lr, natural_lr)
        data = self._batch(x, y)
        N, history = len(data.x), []

        def sample(size: int) -> Batch:
            if size >= N:
                return data
            return data.take(torch.randint(N, (size,), generator=self._generator, device=x.device))

        with self._or_as_before():
            self._adopt(x)
            self._begin(data)
            if iterations and self.likelihood.has_noise:
                diagnostics.check_targets(self._covariance, data.x, data.y - data.offset, adam=True)
            if iterations:  # the huge gradients under the prior would slow Adam long afterwards
                self._settle(sample(_START_ROWS))
            for index in range(iterations):
                decay = min(1, 2 - 2 * index / iterations)
                history.append(self._step(sample(batch_size), N, decay * lr, decay * natural_lr))
            self._settle(data)
        self.fit_history_ = history
        if iterations and self._learn_mean:
            diagnostics.check_inputs(self._covariance, data.x, self.inducing, self._noise_to_beat)
        return self

    def _later_batch(self, x: Tensor, y: Tensor) -> Batch:
        self._checked_rows(x)
        return self._batch(x, y, self._q.mean.shape[1])

    @torch.inference_mode(False)
    def step(
        self, x: Tensor, y: Tensor, num_data: int, *, lr: float = 0.05, natural_lr: float = 0.1
    ) -> float:
        """After a `fit`, take one more step on a batch out of `num_data` rows.

        Returns the batch's estimate of the objective before the step.
        """
        _check_rates(lr, natural_lr)
        batch = self._later_batch(x, y)
        return self._step(batch, check_count("num_data", num_data, len(x)), lr, natural_lr)

    @torch.inference_mode(False)
    def objective(self, x: Tensor, y: Tensor) -> float:
        """The objective on a data set: with a learned mean, a lower bound on log p(y | X)."""
        batch = self._later_batch(x, y)
        return self._survey(self._q, self._own_mean, batch, len(x))[0]

    def _condition(self) -> Projected:
        basis = self._basis()
        whole = inducing_factor(self._covariance(basis, basis))
        chol = whole[: self._M, : self._M]
        products = [chol @ part for part in self._q.chols]
        weights = torch.linalg.solve_triangular(whole.T, self._whole_mean(self._q), upper=True)
        return Projected(basis, weights, chol, products)


def _kl(q: Whitened, own: Tensor) -> Tensor:
    return q.kl + 0.5 * own.square().sum()


def _checked_basis(name: str, value: int | Tensor, least: int) -> int | Tensor:
    if isinstance(value, Tensor):
        return as_rows(value).detach().clone()
    return check_count(name, value, least)


def _check_rates(lr: float, natural_lr: float) -> None:
    positive_scalar("lr", lr)
    if not 0 < natural_lr <= 1:
        raise ValueError(f"natural_lr must be in (0, 1], got {natural_lr}")
