"""A posterior's fit: taking one on, checking that it still holds, and saving it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import checks, inputs
from ..distributed.communicator import Ranks
from ..io.files import write_state
from ..io.fits import Fit
from ..io.posteriors import PosteriorRecord, decode_header, decode_posterior, encode_posterior
from ..linearize import Inputs, Linearizer
from ..linearize.model.fingerprint import Checksums, fingerprint, first_difference, summaries
from ..linearize.model.selection import trainable
from ..linearize.model.weights import evaluating, uncompiled
from .hyperparameters import Hyperparameters


def _moved(value: Any, device: torch.device) -> Any:
    """A copy of a state, with its tensors on `device`."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    return [_moved(item, device) for item in value] if isinstance(value, list | tuple) else value


# Each class of posterior, by its name in a saved file.
KINDS: dict[str, type["PosteriorState"]] = {}


class PosteriorState(Hyperparameters, ABC):
    _kind: str

    def __init_subclass__(cls) -> None:
        if "_kind" in vars(cls):
            KINDS[cls._kind] = cls

    def routes(self, x: Inputs | None = None) -> dict[str, str]:
        """How each uncertain parameter's derivatives are taken, on the inputs so far and on x.

        A route is "factored", "indexed", "summed" or several of those; "dense", which is slow; or
        "unused".
        """
        linearizer = self._linearizer
        if x is not None:
            linearizer = self._new_linearizer(x) if self._checksums is None else self._current()
            with linearizer.active():
                linearizer.footprint(x)
        if linearizer.routes is None:
            raise RuntimeError("the posterior has not run its model yet; pass some inputs")
        return linearizer.routes

    def _settings(self, **more: Any) -> dict[str, str]:
        """All that must be equal for fits on parts of the data to make up one."""
        kind = {"class": self._kind, "likelihood": [self.likelihood.name, vars(self.likelihood)]}
        scales = {"prior_precision": self._prior, "sigma_noise": self._noise}
        keys = "temperature", "prior_mean", "class_axis", "model_precision"
        shared = {key: getattr(self, key, None) for key in keys}
        return summaries(self.model, kind | self._arguments() | scales | shared | more)

    def _agree(self, ranks: Ranks, **options: Any) -> None:
        """Refuse ranks whose models, settings or `options` for the fit differ."""
        if ranks.size == 1:
            return
        options["the parameters that require gradients"] = list(trainable(uncompiled(self.model)))
        if difference := first_difference(ranks.gather(self._settings(**options))):
            raise ValueError(
                f"ranks {difference}. Each needs the same settings, weights and buffers; after "
                "training with batch norm, broadcast rank 0's buffers"
            )

    @contextmanager
    def _shared_linearizer(
        self, x: Inputs | None, ranks: Ranks, names: list[str] | None = None
    ) -> Iterator[tuple[Linearizer, int]]:
        """An active one, new or over `names`, and its number of outputs. Empty shards have no x."""
        with ExitStack() as active:
            found = None
            if x is not None:
                linearizer = self._linearizer_over(names) if names else self._new_linearizer(x)
                active.enter_context(linearizer.active())
                found = linearizer.names, linearizer.count_outputs(x)
            if not (reports := [report for report in ranks.gather(found) if report]):
                raise ValueError("the data has no rows on any rank")
            if len(counts := sorted({outputs for _, outputs in reports})) > 1:
                raise ValueError(f"the ranks' data give different numbers of outputs: {counts}")
            # As in one process, the first rows decide which layer is the last.
            if found is None or found[0] != reports[0][0]:
                active.close()
                linearizer = self._linearizer_over(reports[0][0])
                active.enter_context(linearizer.active())
            yield linearizer, counts[0]

    @property
    def _merges(self) -> bool:
        return False

    def _merge(self, parts: list[Any]) -> None:
        """If it `_merges`, become the posterior of all the rows of `parts`, which are like it."""
        raise NotImplementedError

    def _commit(self, linearizer: Linearizer, rows: int, outputs: int, **fit: Any) -> None:
        """Take on a new fit's attributes in one step, which Ctrl-C cannot split."""
        checks.settle()
        moved = {name: getattr(self, name).to(linearizer.device) for name in ("_prior", "_noise")}
        shared = {"_linearizer": linearizer, "_checksums": Checksums(self.model)}
        vars(self).update(moved | shared | fit, n_data=rows, n_outputs=outputs)

    def _check_fitted(self) -> Checksums:
        if self._checksums is None:
            raise RuntimeError(f"{type(self).__name__} has not been fitted; call fit() first")
        return self._checksums

    def _current(self) -> Linearizer:
        """The fit's linearizer, given that the model has the weights that it had then."""
        self._check_fitted().check_model(self.model)
        if not self._linearizer.is_current():
            self._linearizer = self._linearizer_over(self._linearizer.names)
        return self._linearizer

    def _input(self, x: Inputs) -> Inputs:
        """x, in its graph only if predictions are to be differentiable."""
        differentiable = self.enable_backprop and torch.is_grad_enabled()
        return x if differentiable else inputs.apply(Tensor.detach, x)

    def _gives_moments(self, fitting: bool) -> bool:
        return self.likelihood.is_gaussian or (self.likelihood.predicts_moments and not fitting)

    def _shaped(self, x: Inputs, parts: Sequence[Tensor], at: int = 0) -> list[Tensor]:
        """From a row for each position, on axis `at`, to the model's own layout of its outputs.

        Covariances keep their two axes last.
        """
        if self.class_axis is None:
            return list(parts)
        with self._linearizer.active():
            positions, model = self._linearizer.footprint(x).positions, self._linearizer.model
        return [
            model.restore(part, positions, at)
            if part.ndim == 2 + at
            else part.unflatten(0, (-1, *positions))
            for part in parts
        ]

    def __getstate__(self) -> dict[str, Any]:
        # Tuning leaves hyperparameters inside a graph, where they cannot be copied.
        detached = {key: vars(self)[key] for key in ("_prior", "_noise", "_given")}
        return vars(self) | _moved(detached, self._linearizer.device)

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that are this class's own."""

    @abstractmethod
    def _export_fit(self) -> Fit:
        """Return the record of what `fit` has computed."""

    @abstractmethod
    def _restore_fit(self, fit: Any, linearizer: Linearizer) -> None:
        """Invert `_export_fit`, within the active `linearizer`."""

    def state_dict(self) -> dict[str, Any]:
        """The fitted posterior, less the model's weights, as tensors and plain values."""
        linearizer = self._current()
        shared_arguments = {
            "temperature": self.temperature,
            "enable_backprop": self.enable_backprop,
            "dict_key_x": self.dict_key_x,
            "dict_key_y": self.dict_key_y,
            "class_axis": self.class_axis,
            "model_precision": self.model_precision,
            "memory_budget": self._budget,
        }
        record = PosteriorRecord(
            kind=self._kind,
            model_fingerprint=fingerprint(self.model),
            likelihood=self.likelihood,
            arguments=self._arguments() | shared_arguments,
            parameter_names=linearizer.names,
            prior_precision=self._prior.detach(),
            sigma_noise=self._noise.detach(),
            given_hyperparameters={name: value.detach() for name, value in self._given.items()},
            row_count=self.n_data,
            output_count=self.n_outputs,
            fit=self._export_fit(),
        )
        return encode_posterior(record)

    @classmethod
    def _from_state(cls, state: dict[str, Any], model: nn.Module) -> Any:
        header = decode_header(state)
        if fingerprint(model) != header.model_fingerprint:
            raise ValueError(
                "the posterior belongs to another model: the layers, or the names, dtypes or "
                "values of the parameters and buffers, differ from those that it was fitted on"
            )
        model = uncompiled(original := model)
        parameters = dict(model.named_parameters())
        uncertain = [parameters[name] for name in header.parameter_names]
        with torch.inference_mode(False), evaluating(model, uncertain):
            record = decode_posterior(_moved(state, uncertain[0].device))
            self = cls(original, record.likelihood, **record.arguments)
            self._prior, self._noise = record.prior_precision, record.sigma_noise
            self._given = record.given_hyperparameters
            linearizer = self._linearizer_over(record.parameter_names)
            self._commit(linearizer, record.row_count, record.output_count)
            with linearizer.active():
                self._restore_fit(record.fit, linearizer)
        return self

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Become the saved posterior, settings included. If this fails, nothing has changed."""
        header = decode_header(state_dict)
        actual = header.kind, header.likelihood_name, header.hessian_structure
        expected = self._kind, self.likelihood.name, self._arguments().get("hessian_structure")
        if actual != expected:
            raise ValueError(f"the state is of a posterior {actual}, but this one is {expected}")
        self.__dict__ = vars(self._from_state(state_dict, self.model))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file for `pylla.load`. A failure leaves an earlier file whole."""
        write_state(self.state_dict(), path)
