"""Variational linearised Laplace (Ortega, Rodríguez-Santana and Hernández-Lobato, 2024)."""

from collections.abc import Callable
from dataclasses import asdict, replace
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils import inputs
from ..._utils.arguments import check_choice, check_count, positive_scalar
from ..._utils.memory import check_fits
from ...curvature.base import Extent, check_resolved, variances
from ...curvature.tangent_kernel.decoupled import DecoupledGP, cross_gram
from ...curvature.tangent_kernel.prior import prior_covariance
from ...curvature.version import Version
from ...data.batches import Source
from ...distributed.process_group import ProcessGroup, joined
from ...distributed.shard import data_of
from ...io.fits import VaLLAFit
from ...likelihoods import LikelihoodLike
from ...linearize import Form, Inputs, Linearizer, Packed
from ...linearize.model.precision import ModelPrecision
from ..arguments import check_exact_backend
from ..base import Posterior
from ..subsets import Subset
from . import inducing
from .fitting import Fit, Schedule
from .objective import Learned, Objective, State


class VaLLA(Posterior):
    """A sparse variational GP under the network's tangent kernel, with the network as its mean.

    A step costs the same whatever the size of the data, and no Jacobian is stored.

    Args:
        likelihood: A `Likelihood`, its name, or a torch criterion.
        inducing_locations: "kmeans" (within each class), "random", or M inputs. Floating-point
            tensors are then learned. Tokens, mappings and tuples stay fixed, and for them "kmeans"
            picks the training rows that explain the most of the others' prior variance.
        num_inducing: M, needed with a strategy.
        inducing_classes: The output [M] that each inducing input carries. By default its class
            (for given inputs, the predicted one); in regression, each output in turn.
        sigma_noise: By default it is the training error, trained further if there is validation
            data to judge by. A number is a start for the objective to train.
        prior_precision: By default it is chosen for its predictive NLL, on the validation data
            if there is any. A number is instead a start for the objective to train.
        temperature: Divides the data term. Like σ, it acts on the covariance only through a fit.
        enable_backprop: Make predictions differentiable in their inputs.
        dict_key_y: Where a batch that is a mapping holds its targets.
        alpha: In [0, 1]. 0 gives the ELBO, and 1 the log predictive density.
        mc_softmax_samples: Draws for classification's data term, which α < 1 needs. 0 uses the
            probit approximation.
        class_axis: If the outputs have positions (tokens, pixels), their axis of C.
        memory_budget: Bytes of working memory to aim for.
        model_precision: "float32" or "native", as for `Laplace`.

    Attributes:
        fit_history_: "objective", each step's loss, and "val_nll", from the start and each round.
    """

    _kind = "VaLLA"

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        inducing_locations: Inputs | str = "kmeans",
        num_inducing: int | None = None,
        inducing_classes: Tensor | None = None,
        sigma_noise: float | Tensor | None = None,
        prior_precision: float | Tensor | None = None,
        prior_mean: float | Tensor = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: Any = None,
        backend_kwargs: dict[str, Any] | None = None,
        seed: int = 0,
        alpha: float = 1.0,
        mc_softmax_samples: int = 0,
        *,
        class_axis: int | None = None,
        memory_budget: int | None = None,
        model_precision: ModelPrecision = "float32",
    ) -> None:
        check_exact_backend(backend, backend_kwargs)
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, temperature, enable_backprop),
            *(dict_key_x, dict_key_y, memory_budget, Subset(), class_axis, model_precision),
        )
        if torch.as_tensor(prior_mean).any():
            raise ValueError("VaLLA's mean is the network itself, so prior_mean must be 0")
        self.seed, self.alpha = int(seed), float(alpha)
        self.mc_softmax_samples = check_count("mc_softmax_samples", mc_softmax_samples, least=0)
        self._check_objective()
        if isinstance(inducing_locations, str):
            check_choice("inducing_locations", inducing_locations, ("kmeans", "random"))
        else:
            given = inputs.count(inducing_locations)
            if num_inducing not in (None, given):
                raise ValueError(f"num_inducing is {num_inducing}, but {given} inputs were given")
            num_inducing = given
            inducing_locations = inputs.apply(lambda t: t.detach().clone(), inducing_locations)
        self.num_inducing = check_count("num_inducing", num_inducing)
        if inducing_classes is not None:
            inducing_classes = torch.as_tensor(inducing_classes)
            if inducing_classes.shape != (num_inducing,) or inducing_classes.is_floating_point():
                raise ValueError(
                    f"inducing_classes must be {num_inducing} integers, "
                    f"got {inducing_classes.dtype} {list(inducing_classes.shape)}"
                )
            inducing_classes = inducing_classes.to(torch.long, copy=True)
        self._locations, self._classes = inducing_locations, inducing_classes
        self._state: State | None = None
        self._gp: tuple[Tensor, DecoupledGP] | None = None
        self._gp_version: Version | None = None
        self.fit_history_: dict[str, list[float]] = {"objective": [], "val_nll": []}

    def _check_objective(self) -> None:
        if not 0 <= self.alpha <= 1:
            raise ValueError(f"alpha must be in [0, 1], got {self.alpha}")
        if self.alpha != 1 and not self.likelihood.is_gaussian and not self.mc_softmax_samples:
            raise ValueError(
                f"alpha = {self.alpha} needs mc_softmax_samples > 0 for {self.likelihood.name}: "
                "the probit approximation exists only at alpha = 1"
            )

    @property
    def inducing_locations(self) -> Inputs | None:
        """Z, as fitted; before a fit, as given. Rows of several shapes are a list of batches."""
        if self._state:
            return self._state.locations if self._state.locations[1:] else self._state.locations[0]
        return None if isinstance(self._locations, str) else self._locations

    @property
    def inducing_classes(self) -> Tensor | None:
        return self._state.classes if self._state else self._classes

    @property
    def variational_root(self) -> Tensor:
        """L [M, M], with A = LLᵀ."""
        return self._fitted_state().root

    def _fitted_state(self) -> State:
        self._check_fitted()
        assert self._state is not None
        precision, noise = self._prior[0].detach(), self._noise.detach()
        return replace(self._state, precision=precision, noise=noise)

    def fit(
        self,
        train_loader: Source,
        *,
        iterations: int | None = None,
        lr: float = 1e-2,
        val_loader: Source | None = None,
        val_steps: int | None = None,
        progress_bar: bool = False,
        override: bool = True,
        start: str = "closed_form",
        start_rows: int | None = None,
        patience: int = 4,
        max_iterations: int = 2000,
        learn_inducing: bool = True,
        learn_prior: bool = True,
        learn_noise: bool = True,
        batch_size: int = 100,
        process_group: ProcessGroup = None,
    ) -> None:
        """Train on a loader's batches, or on a pair (x, y). If it fails, an earlier fit stays.

        Args:
            iterations: Take exactly this many steps. By default, stop once `patience` rounds have
                not improved the validation NLL (or, without one, the loss), or at `max_iterations`.
            val_loader: The state with the best NLL here, the start included, is the one kept.
            val_steps: Steps in a round; 25 by default.
            override: If False, go on from the present fit, with its prior precision unless one
                was given to be learned.
            start: "closed_form" starts L at the ELBO's optimum. "identity" is the published
                recipe: L = I, δ and σ at 1 unless given, and Z stepped in the inputs' own units.
            start_rows: Rows to sample for the inducing inputs and the closed form; 20 M by default.
            learn_inducing, learn_prior, learn_noise: If False, that part stays at its start.
            batch_size: For data that is a pair of tensors.
            process_group: Fit on the shards that its ranks pass. All get the one posterior.
        """
        with joined(process_group, self.model) as ranks:
            self._check_objective()
            check_choice("start", start, ("closed_form", "identity"))
            check_count("batch_size", batch_size)
            M = self.num_inducing
            rows = check_count("start_rows", 20 * M if start_rows is None else start_rows, least=M)
            exact = iterations is not None
            schedule = Schedule(
                check_count("iterations", iterations if exact else max_iterations, least=0),
                check_count("val_steps", 25 if val_steps is None else val_steps),
                inf if exact else check_count("patience", patience),
                positive_scalar("lr", lr).item(),
                progress_bar,
            )
            resumed = self._fitted_state() if self._state and not override else None
            self._agree(
                ranks,
                **asdict(replace(schedule, progress_bar=False)),
                val_loader=val_loader is not None,
                start=[start, rows],
                learning=[learn_inducing, learn_prior, learn_noise],
                given=self._given,
                resumed=resumed and resumed.root,
            )
            data = data_of(train_loader, self.dict_key_y, ranks)
            sample, total = data.sample(rows, self.seed)
            linearizer = self._current() if resumed else self._new_linearizer(sample[0].x)
            check_fits(
                160 * M**2,
                linearizer.device,
                f"training {M:,} inducing points",
                "use fewer",
                (M, "points", 2),
            )
            validation = None if val_loader is None else data_of(val_loader, self.dict_key_y, ranks)
            taken = len(self.fit_history_["objective"]) if resumed else 0
            generator = torch.Generator().manual_seed(self.seed + taken)
            with linearizer.active():
                objective = Objective(
                    *(
                        self.likelihood,
                        self.alpha,
                        self.mc_softmax_samples,
                        total / self.temperature,
                    ),
                    torch.Generator(linearizer.device).manual_seed(
                        ranks.seed(generator.initial_seed())
                    ),
                )
                fit = Fit(
                    linearizer, objective, sample, total, validation, M, ranks, data.count / total
                )
                precision, noise = (
                    self._given[name].detach().reshape(()).to(linearizer.device, copy=True)
                    if name in self._given
                    else None
                    for name in ("prior_precision", "sigma_noise")
                )
                published = start == "identity"
                begin = fit.identity_start if published else fit.closed_form_start
                state = resumed or begin(
                    *fit.place(self._locations, M, self._classes, generator), precision, noise
                )
                state = fit.agreed(state)
                z = state.locations[0]
                learned = Learned(
                    learn_inducing and inducing.is_movable(z),
                    learn_prior and (published or precision is not None),
                    # On training rows alone, α = 1 gains by passing noise off as latent variance.
                    learn_noise
                    and self.likelihood.has_noise
                    and (published or noise is not None or validation is not None),
                )
                spread = 1.0 if published else fit.spread()
                stream = data.forever(batch_size, generator.initial_seed())
                chosen = learn_prior, noise is None and not published
                state = fit.agreed(fit.train(state, stream, spread, learned, schedule, *chosen))
                gp = state.gp()
                if not gp.kl.isfinite():
                    raise FloatingPointError(
                        "VaLLA's KL term is not finite: lower lr, or raise sigma_noise or "
                        "prior_precision"
                    )
                outputs = linearizer.count_outputs(z)
            history = {
                key: (self.fit_history_[key] if resumed else []) + values
                for key, values in fit.history.items()
            }
            own = {"_state": state, "_gp": (state.precision, gp), "fit_history_": history}
            ranks.finish()
            self._commit(
                linearizer, total, outputs, _prior=state.precision[None], _noise=state.noise, **own
            )

    def _arguments(self) -> dict[str, Any]:
        own = ("num_inducing", "seed", "alpha", "mc_softmax_samples")
        given = {"inducing_locations": self._locations, "inducing_classes": self._classes}
        return {key: getattr(self, key) for key in own} | given

    def _export_fit(self) -> VaLLAFit:
        state = self._fitted_state()
        return VaLLAFit(state.locations, state.classes, state.root, self.fit_history_)

    def _restore_fit(self, fit: VaLLAFit, linearizer: Linearizer) -> None:
        z, classes, self.fit_history_ = fit.locations, fit.classes, fit.history
        jacobian = inducing.jacobian(linearizer, z, classes)
        self._state = State(z, classes, jacobian, fit.root, self._prior[0], self._noise)

    @property
    def _form(self) -> Form:
        return Form(2 * self.num_inducing, packed=True)

    def _posterior(self) -> tuple[Tensor, DecoupledGP]:
        version = Version(self._prior)  # the values are read only if this has changed
        if self._gp is None or (version != self._gp_version and self._gp[0] != self._prior[0]):
            state = self._fitted_state()
            self._gp = state.precision.clone(), state.gp()
        self._gp_version = version
        return self._gp

    def _colour(self, noise: Tensor, more: Callable[..., Tensor]) -> Tensor:
        precision, gp = self._posterior()
        return gp.colour(noise, more(len(noise), self.num_inducing)) * precision.rsqrt()

    def _covariance(self, jacobian: Packed, extent: Extent) -> Tensor:
        precision, gp = self._posterior()
        prior = prior_covariance(jacobian, extent)
        posterior = gp.covariance(cross_gram(jacobian, gp.inducing), prior)
        check_resolved(variances(posterior), variances(prior), jacobian.g.dtype)
        return posterior / precision
