"""For functions that are given a model at each call, and return plain tensors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary, proxy

import torch
from torch import Tensor, nn

from .._utils import inputs
from .._utils.cotangents import Along
from .._utils.inputs import Inputs
from .._utils.memory import budget, check_fits, empty
from .factors.jacobian import Jacobian
from .factors.terms import SCRATCH, Outer
from .linearizer import Linearizer
from .model.adapter import FLATTENED, Convention
from .model.weights import get_tensors, uncompiled

_PLAIN = frozenset({bool, int, float, str, type(None)})
# A container of more entries than this holds data, not settings.
_MOST_SETTINGS = 256


class _Probed(NamedTuple):
    """A linearizer, and what its probes' verdicts rest on.

    Attributes:
        zeros: The places of the tensors that were all zero, and so hid a branch from the probes.
    """

    linearizer: Linearizer
    key: object
    zeros: list[int]


_RECENT: WeakKeyDictionary[nn.Module, _Probed] = WeakKeyDictionary()


def _setting(value: Any, opened: bool = True) -> Any:
    """What tells that an attribute has changed, or an entry of it. It keeps no object alive."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return value.shape
    held = value if isinstance(value, tuple | list | dict) else getattr(value, "__dict__", None)
    if not opened or held is None or len(held) > _MOST_SETTINGS:
        return id(value)
    entries = held.values() if isinstance(held, dict) else held
    return [_setting(entry, False) for entry in entries], held is value or id(value)


def _settings(model: nn.Module) -> list[Any]:
    """Each module's attributes, hooks and buffers: they change a pass, and not its operations."""
    return [
        (name, _setting(value))
        for module in model.modules()
        for name, value in [("class", id(type(module))), *vars(module).items()]
        if name not in ("training", "_parameters") and (not isinstance(value, dict) or value)
    ]


def _tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in get_tensors(model) if tensor.layout == torch.strided]


def _woken(model: nn.Module, zeros: list[int]) -> bool:
    tensors = _tensors(model) if zeros else []
    return any(tensors[place].any() for place in zeros)


def _budget(model: nn.Module) -> int:
    """More than a fit's: the caller chose a batch that it could back-propagate whole."""
    return max(512 << 20, budget(None, model, next(model.parameters(), torch.empty(0)).device))


@contextmanager
def linearized(
    model: nn.Module,
    names: Sequence[str] | None = None,
    indices: Tensor | None = None,
    convention: Convention = FLATTENED,
) -> Iterator[Linearizer]:
    """An active `Linearizer`: the model's last one, if its probes' verdicts still hold.

    On a small batch, probing costs more than linearising.
    """
    model = uncompiled(model)
    parameters = dict(model.named_parameters())
    held = [(k, id(p), p.requires_grad, p.dtype, p.device, p.shape) for k, p in parameters.items()]
    chosen = names and list(names), indices is not None and indices.tolist()
    key, recent = (held, _settings(model), chosen, convention), _RECENT.get(model)
    if recent and recent.key == key and not _woken(model, recent.zeros):
        linearizer = recent.linearizer
    else:
        # The model is held through a proxy, so that the entry does not keep its own key alive.
        module = cast(nn.Module, proxy(model))
        linearizer = Linearizer(module, _budget(model), names, indices, convention)
        zeros = [place for place, tensor in enumerate(_tensors(model)) if not tensor.any()]
        _RECENT[model] = _Probed(linearizer, key, zeros)
    with linearizer.active():
        yield linearizer
    if linearizer.has_run:
        linearizer.check_reached()


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A large result's memory, not yet filled."""
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    check_fits(nbytes, device, f"a dense {list(shape)} tensor", "pass fewer rows")
    return empty(shape, dtype, device)


def _write(jacobian: Jacobian, blocks: Iterable[Tensor]) -> None:
    """Form each parameter's block in its place [N, C, p]."""
    for (name, terms), out in zip(jacobian.blocks.items(), blocks, strict=True):
        if len(terms) == 1 and isinstance(term := terms[0], Outer) and term.is_flat:
            torch.mul(term.g.mT, term.a[:, None], out=term.matrices(out))
        else:
            out.copy_(jacobian.block(name))


def dense_jacobian(
    linearizer: Linearizer, x: Inputs, along: Along | None = None
) -> tuple[Tensor, Tensor]:
    """The Jacobian [N, C, P], each entry written once, and the outputs. Neither has a graph."""
    x, sizes = inputs.apply(Tensor.detach, x), list(linearizer.sizes.values())
    columns = along.columns if along else linearizer.count_outputs(x)
    shape = linearizer.count_rows(x), columns, sum(sizes)
    dense = allocate(shape, linearizer.dtype, linearizer.device)
    outputs, end = [], 0
    for jacobian in linearizer.jacobians(x, along, formed=False):
        for piece in jacobian.pieces(SCRATCH):
            _write(piece, dense[end : (end := end + len(piece))].split(sizes, 2))
        outputs.append(jacobian.outputs)
    return dense, torch.cat(outputs)
