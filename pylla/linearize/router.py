"""Which route each parameter takes, as the probes decide, and the Jacobian of one trace."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError

from .._utils import checks, inputs
from .._utils.inputs import Inputs
from .._utils.memory import MEMORY_BUDGET
from . import dense
from .factors.jacobian import Jacobian
from .factors.terms import Dense, Term
from .model.settings import quiet_vmap
from .network import Network
from .tracing import probes
from .tracing.trace import Trace


def few_rows(x: Inputs) -> Inputs:
    N = inputs.count(x)
    return inputs.apply(Tensor.detach, inputs.take(x, sorted({0, N // 2, N - 1}) if N else []))


class Router:
    """Every parameter starts on the rules, and moves to the dense route if a probe fails it."""

    def __init__(self, network: Network) -> None:
        self._model, self._parameters = network.model, network.parameters
        self._ruled: dict[str, Tensor] = dict(network.parameters)
        self.dense: dict[str, Tensor] = {}
        self.reached = False  # whether any output has depended on a parameter
        self._precision, self._upcast_names = network.precision, set[str]()
        # Under torch.func, autograd would hold a float32 copy of each half-precision weight.
        self._vectorise = (
            self._precision.is_native or 2 * self._precision.half_bytes <= MEMORY_BUDGET
        )
        self._prefers_channels_last = any(
            isinstance(module, nn.Conv2d) and module.in_channels >= 16
            for module in network.module.modules()
        )
        self._vetted: set[int] = set()  # programs that passed agreement and coupling
        self._agreed: set[int] = set()  # those that passed agreement on one row, for one row
        self._seen: set[int] = set()  # structures that passed ownership
        self._runs: dict[int, Sequence[int]] = {}

    @property
    def channels_last(self) -> bool:
        """Whether to convert images. In a native part, that would change the rounding."""
        return self._prefers_channels_last and not self._precision.get_epsilon()

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {name: parameter.numel() for name, parameter in self._parameters.items()}

    def trace(self, x: Inputs) -> tuple[Trace, Sequence[int]]:
        """A trace that has passed the probes, and the run of each of its uses."""
        if self.channels_last:
            # Convolutions and pooling are faster so, but a model may assume another layout, and
            # then fail or disagree with the probes' passes.
            ruled, dense = dict(self._ruled), self.dense
            try:
                return self._trace(x)
            except Exception:
                self._prefers_channels_last, self._ruled, self.dense = False, ruled, dense
        return self._trace(x)

    def _trace(self, x: Inputs) -> tuple[Trace, Sequence[int]]:
        differentiable = any(tensor.requires_grad for tensor in inputs.tensors(x))
        while True:
            upcast_names = self._ruled if self._precision.is_opaque else self._upcast_names
            trace = Trace(
                self._model, x, self._ruled, differentiable, self.channels_last, upcast_names
            )
            if trace.rounded_names or trace.is_stale:
                self._upcast_names |= trace.rounded_names
                continue
            inputs.check_finite(trace.outputs, "the model's outputs")
            if trace.structure not in self._seen and len(trace.outputs) > 3:
                routes = len(self.dense)
                self._trace(few_rows(x))  # its verdict is cheaper, if it has the same structure
                if len(self.dense) > routes:
                    continue
            runs = None if trace.by_data else self._runs.get(trace.structure)
            failed = trace.strays
            if runs is None and not failed:
                try:
                    runs, failed = self._probe(trace)
                except CheckpointError:  # a block ran again, unwatched, in the backward pass
                    failed = {name for use in trace.uses for name in use.names}
                    if not failed:
                        raise
            if runs is not None and not failed:
                self.reached |= trace.outputs.requires_grad and bool(trace.uses or self.dense)
                return trace, runs
            for name in failed:
                del self._ruled[name]
            self.dense = {k: p for k, p in self._parameters.items() if k not in self._ruled}

    def _probe(self, trace: Trace) -> tuple[list[int], set[str]]:
        """The runs of a trace's uses, and the parameters that must take the dense route."""
        vetted = trace.program in self._vetted
        if not vetted or len(trace.outputs) > 1:  # otherwise no value is read and no verdict stored
            checks.settle()  # NaN would pass every probe
        # Where the data steer the model, each batch may couple its examples in its own way.
        informative = (
            (vetted and not trace.by_data) or probes.coupling(self._model, trace, vetted) or vetted
        )
        found, conclusive = probes.ownership(trace)
        runs = [run or 0 for run in found]
        pairs = zip(trace.uses, runs, strict=True)
        failed = {name for use, run in pairs if not run for name in use.names}
        alone = len(trace.outputs) == 1
        if not (failed or vetted or (alone and trace.program in self._agreed)):
            u = probes.random_cotangents(trace.outputs, 2)
            jacobian = self.jacobian(trace, runs, u)
            failed = probes.agreement(self._model, trace, self._parameters, self.dense, jacobian, u)
            if failed & self.dense.keys():
                self._vectorise = False
            failed -= self.dense.keys()
            if alone and not failed:
                self._agreed.add(trace.program)
        if informative and not failed:
            self._vetted.add(trace.program)
            self._seen.add(trace.structure)
            if conclusive:
                self._runs[trace.structure] = runs
        return runs, failed

    def jacobian(
        self, trace: Trace, runs: Sequence[int], cotangents: Tensor, allows_half: bool = False
    ) -> Jacobian:
        """Along cotangents [N, R, T·C], in all of each parameter."""
        blocks: dict[str, list[Term]] = {name: [] for name in self._parameters}
        for name, term in trace.terms(cotangents, runs, allows_half):
            blocks[name].append(term)
        if self.dense:
            with torch.set_grad_enabled(trace.differentiable):
                for name, g in self._dense_blocks(trace, cotangents).items():
                    blocks[name] = [Dense(g)]
        return Jacobian(trace.results, self._sizes, blocks, cotangents.shape[1])

    def _dense_blocks(self, trace: Trace, cotangents: Tensor) -> dict[str, Tensor]:
        if self._vectorise and not inputs.has_lists(trace.x):
            try:
                with quiet_vmap():
                    return dense.vectorised(self._model, trace.x, self.dense, cotangents)
            except (RuntimeError, NotImplementedError):
                self._vectorise = False  # a fault of the model's own comes up again below
        return dense.looped(self._model, trace.x, self.dense, cotangents, trace.outputs)
