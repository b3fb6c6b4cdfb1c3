"""The saved state of a public Gaussian process."""

from typing import Any, NamedTuple, Self

from torch import Tensor

from .files import FORMAT

# Precedes each key of the covariance module's own `state_dict`.
_COVARIANCE_PREFIX = "function."


class SparseSettings(NamedTuple):
    inducing_count: int
    mean_inducing_count: int
    learns_mean: bool


class GPSettings(NamedTuple):
    """What must be equal between the GP that saved a state and one that loads it."""

    kind: str
    likelihood_name: str
    sparse: SparseSettings | None = None

    def encode(self) -> dict[str, Any]:
        state = {"format": FORMAT, "kind": self.kind, "likelihood": self.likelihood_name}
        if self.sparse is None:
            return state
        return state | {
            "inducing": self.sparse.inducing_count,
            "mean_inducing": self.sparse.mean_inducing_count,
            "learn_mean": self.sparse.learns_mean,
        }


class DenseFit(NamedTuple):
    x: Tensor  # [N, D]
    prior_mean: Tensor  # [N, C]
    y: Tensor

    def encode(self) -> dict[str, Any]:
        return {"x": self.x, "offset": self.prior_mean, "y": self.y}

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Self:
        return cls(x=state["x"], prior_mean=state["offset"], y=state["y"])


class SparseFit(NamedTuple):
    basis: Tensor  # the inducing inputs, and then those that only the mean uses
    step_sizes: Tensor  # of the inducing inputs, for each feature
    history: list[float]
    whitened_mean: Tensor  # over the whole basis
    inner: Tensor  # as `gp.whitened.Whitened` holds it, [C, M, M]

    def encode(self) -> dict[str, Any]:
        return {
            "basis": self.basis,
            "unit": self.step_sizes,
            "history": self.history,
            "mean": self.whitened_mean,
            "inner": self.inner,
        }

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Self:
        return cls(
            basis=state["basis"],
            step_sizes=state["unit"],
            history=state["history"],
            whitened_mean=state["mean"],
            inner=state["inner"],
        )


class GPRecord(NamedTuple):
    """All that is saved of a GP.

    Attributes:
        covariance_state: The `state_dict` of the covariance function, if that is a module.
        probe_inputs: Rows on which `probe_covariance` and `probe_mean` identify the prior.
    """

    settings: GPSettings
    covariance_state: dict[str, Tensor]
    log_noise: Tensor
    probe_inputs: Tensor
    probe_covariance: Tensor
    probe_mean: Tensor
    fit: DenseFit | SparseFit


def encode_gp(record: GPRecord) -> dict[str, Any]:
    """Return a state of tensors and plain values, which shares the record's tensors."""
    return {
        "settings": record.settings.encode(),
        "covariance": {
            _COVARIANCE_PREFIX + key: value for key, value in record.covariance_state.items()
        },
        "log_noise": record.log_noise,
        "witnesses": record.probe_inputs,
        "prior": {"covariance": record.probe_covariance, "mean": record.probe_mean},
        "fit": record.fit.encode(),
    }


def decode_gp(state: dict[str, Any], settings: GPSettings) -> GPRecord:
    """Invert `encode_gp`. The record shares the tensors of `state`.

    Raises:
        ValueError: If `state` was saved with other `settings`, or in another format.
    """
    if (actual := state.get("settings")) != (expected := settings.encode()):
        raise ValueError(
            f"the state is of a GP with the settings {actual}, but this has {expected}"
        )
    return GPRecord(
        settings=settings,
        covariance_state={
            key.removeprefix(_COVARIANCE_PREFIX): value
            for key, value in state["covariance"].items()
        },
        log_noise=state["log_noise"],
        probe_inputs=state["witnesses"],
        probe_covariance=state["prior"]["covariance"],
        probe_mean=state["prior"]["mean"],
        fit=(DenseFit if settings.sparse is None else SparseFit).decode(state["fit"]),
    )
