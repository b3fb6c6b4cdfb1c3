"""From a model and inputs to its factored Jacobian."""

import torch
from torch import Tensor, nn

from .._utils import inputs
from .._utils.cotangents import Along
from .._utils.inputs import Inputs
from .._utils.memory import MEMORY_BUDGET, check_fits
from .factors import packed
from .factors.jacobian import Jacobian, cat
from .factors.packed import Packed
from .linearizer import Linearizer
from .model.adapter import FLATTENED, Convention
from .tiles import Form, Tile

__all__ = [
    "MEMORY_BUDGET",
    "Along",
    "Convention",
    "Form",
    "Inputs",
    "Jacobian",
    "Linearizer",
    "Packed",
    "Tile",
    "jacobian",
    "ntk",
]


def _as_called(x: Inputs) -> Inputs:
    """Honour the caller's no_grad, which a linearizer has to switch off."""
    inputs.count(x)
    return x if torch.is_grad_enabled() else inputs.apply(Tensor.detach, x)


def jacobian(model: nn.Module, x: Inputs, *, memory_budget: int | None = None) -> Jacobian:
    """The Jacobian of `model(x)` [N, C], in eval mode, in the parameters that require gradients.

    Outputs with more axes are flattened. The result is factored; `.dense()` is the plain [N, C, P].
    It is differentiable in x if x requires gradients. Beyond the result, the work aims to stay
    within `memory_budget` bytes.
    """
    linearizer, x = Linearizer(model, memory_budget, convention=FLATTENED), _as_called(x)
    with linearizer.active():
        found = cat(list(linearizer.jacobians(x, formed=False)))
    linearizer.check_reached()
    return found


def ntk(
    model: nn.Module,
    x1: Inputs,
    x2: Inputs | None = None,
    *,
    dtype: torch.dtype | None = None,
    memory_budget: int | None = None,
) -> Tensor:
    """The empirical neural tangent kernel J(x1) J(x2)ᵀ, [N1, C, N2, C]. x2 defaults to x1.

    Products and the result are in `dtype`, by default the model's; ask for float64 if the matrix
    will be factorised. It is differentiable in the inputs that require gradients. The factors of
    the input with fewer rows are kept; the other input is taken in chunks.
    """
    linearizer, x1 = Linearizer(model, memory_budget, convention=FLATTENED), _as_called(x1)
    x2 = None if x2 is None else _as_called(x2)
    dtype = dtype or linearizer.dtype
    with linearizer.active():
        N1, N2 = inputs.count(x1), inputs.count(x1 if x2 is None else x2)
        C = linearizer.count_outputs(x1)
        nbytes = N1 * N2 * C * C * dtype.itemsize
        check_fits(nbytes, linearizer.device, f"a [{N1}, {C}, {N2}, {C}] kernel", "pass fewer rows")
        if x2 is None:
            kernel = packed.cat(list(linearizer.packed(x1))).gram(None, dtype)
        elif N2 <= N1:
            kept = packed.cat(list(linearizer.packed(x2)))
            kernel = torch.cat([chunk.gram(kept, dtype) for chunk in linearizer.packed(x1)])
        else:
            kept = packed.cat(list(linearizer.packed(x1)))
            kernel = torch.cat([kept.gram(chunk, dtype) for chunk in linearizer.packed(x2)], 2)
    linearizer.check_reached()
    return kernel
