"""What each kind of posterior saves of its fit: a record, and the keys of its fields."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from ..curvature import Curvature, Full
from ..linearize import Inputs
from .curvatures import decode_curvature, encode_curvature

History = dict[str, list[float]]  # the public `fit_history_`, saved as it is


class EvidenceTerms(NamedTuple):
    """What a marginal likelihood needs besides the curvature."""

    loss: Tensor
    row_count: int
    prior_mean: Tensor

    def encode(self) -> dict[str, Any]:
        return {"loss": self.loss, "rows": self.row_count, "prior_mean": self.prior_mean}

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Self:
        return cls(loss=state["loss"], row_count=state["rows"], prior_mean=state["prior_mean"])


class ParametricFit(NamedTuple):
    evidence: EvidenceTerms
    curvature: Curvature

    def encode(self) -> dict[str, Any]:
        return self.evidence.encode() | {"curvature": encode_curvature(self.curvature)}

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Self:
        return cls(EvidenceTerms.decode(state), decode_curvature(state["curvature"]))


class FunctionalFit(NamedTuple):
    """In weight space, a curvature. In function space, the rows: their kernel is larger."""

    evidence: EvidenceTerms
    subset_fraction: float
    batches: Sequence[tuple[Inputs, Tensor]]
    curvature: Full | None

    def encode(self) -> dict[str, Any]:
        own = {"share": self.subset_fraction, "batches": [[x, y] for x, y in self.batches]}
        matrix = {} if self.curvature is None else {"matrix": self.curvature.matrix}
        return self.evidence.encode() | own | matrix

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Self:
        return cls(
            evidence=EvidenceTerms.decode(state),
            subset_fraction=state["share"],
            batches=[(x, y) for x, y in state["batches"]],
            curvature=Full(state["matrix"]) if "matrix" in state else None,
        )


class ELLAFit(NamedTuple):
    evidence: EvidenceTerms
    directions: Tensor  # [K, P]
    history: History
    curvature: Full

    def encode(self) -> dict[str, Any]:
        return self.evidence.encode() | {
            "directions": self.directions,
            "history": self.history,
            "matrix": self.curvature.matrix,
        }

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Self:
        return cls(
            evidence=EvidenceTerms.decode(state),
            directions=state["directions"],
            history=state["history"],
            curvature=Full(state["matrix"]),
        )


class VaLLAFit(NamedTuple):
    locations: list[Inputs]  # a batch for each shape of input
    classes: Tensor  # [M]
    root: Tensor  # [M, M]
    history: History

    def encode(self) -> dict[str, Any]:
        return {
            "locations": self.locations[0],
            "classes": self.classes,
            "root": self.root,
            "more_locations": self.locations[1:],
            "history": self.history,
        }

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Self:
        return cls(
            locations=[state["locations"], *state.get("more_locations", [])],
            classes=state["classes"],
            root=state["root"],
            history=state["history"],
        )


class VariationalFit(NamedTuple):
    mean: Tensor  # [P]
    scale: Tensor  # [P]
    history: History

    def encode(self) -> dict[str, Any]:
        return {"mean": self.mean, "scale": self.scale, "history": self.history}

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Self:
        return cls(mean=state["mean"], scale=state["scale"], history=state["history"])


class DrawsFit(NamedTuple):
    draws: Tensor  # [S, P]
    is_centred: bool

    def encode(self) -> dict[str, Any]:
        return {"draws": self.draws, "centred": self.is_centred}

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Self:
        return cls(draws=state["draws"], is_centred=state["centred"])


Fit = ParametricFit | FunctionalFit | ELLAFit | VaLLAFit | VariationalFit | DrawsFit
