"""Calling the user's covariance and mean functions, and checking what they return."""

from collections.abc import Callable
from copy import deepcopy
from inspect import signature
from math import isfinite
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.arguments import check_float64_support
from .._utils.inputs import check_finite
from ..linearize.model.weights import get_tensors
from .stationary import Stationary

CovarianceLike = Callable[..., Any]
MeanLike = Callable[[Tensor], Any] | float

# A function with no `diag` argument gives its diagonal from square blocks of this many rows.
_DIAGONAL_ROWS = 128
_MEAN_ROWS = 512


def as_rows(x: Tensor) -> Tensor:
    """Inputs as a covariance function takes them: float64 [N, D]."""
    if not isinstance(x, Tensor):
        raise TypeError(f"inputs must be a tensor, got {type(x).__name__}; use torch.as_tensor")
    if not x.ndim or not x.numel() or x.is_complex():
        raise ValueError(f"inputs must be real and have rows, got {x.dtype} {list(x.shape)}")
    check_float64_support(x.device, "a Gaussian process")
    check_finite(x, "the inputs")
    return x.reshape(len(x), -1).double()


def _copy_in_float64(module: nn.Module) -> nn.Module:
    for tensor in get_tensors(module):
        check_float64_support(tensor.device, "a Gaussian process")
    return deepcopy(module).double()


class Covariance(nn.Module):
    """k(x1 [N, D], x2 [M, D]) -> [N, M]. A module is copied, and the copy is in float64."""

    def __init__(self, function: CovarianceLike) -> None:
        super().__init__()
        if isinstance(function, type) or not callable(function):
            raise TypeError(
                "covariance must be an instance of a GPyTorch kernel, or a function k(x1, x2); "
                f"got {function!r}"
            )
        self.function = _copy_in_float64(function) if isinstance(function, nn.Module) else function
        # Dropout and batch statistics are no covariance function. GPyTorch's own modules stay in
        # train mode: otherwise some keep matrices that would not follow their hyperparameters.
        for module in self.modules():
            module.training = hasattr(module, "named_priors")
        self._has_diag = "diag" in signature(getattr(function, "forward", function)).parameters

    def get_module(self) -> nn.Module:
        """Return the function if it is a module, and otherwise a module without state."""
        return self.function if isinstance(self.function, nn.Module) else nn.Module()

    def _evaluate(self, shape: tuple[int, ...], x1: Tensor, x2: Tensor, **options: bool) -> Tensor:
        if (quick := self._stationary) is not None and quick.takes(x1):
            result = quick.diagonal(x1) if options else quick.matrix(x1, x2)
        else:
            result = self.function(x1, x2, **options)
        if not hasattr(result, "to_dense"):  # tensors have it, as do GPyTorch's lazy matrices
            raise TypeError(f"the covariance function must return a tensor, got {type(result)}")
        if (result := result.to_dense()).shape != shape:
            raise ValueError(
                f"on {len(x1)} and {len(x2)} rows the covariance function must return "
                f"{list(shape)}, got {list(result.shape)}. Batched and multi-task kernels are "
                "not supported: fit a GP for each"
            )
        if result.dtype != torch.float64:
            raise TypeError(
                f"the covariance function must keep its inputs' float64, got {result.dtype}"
            )
        check_finite(result, "the covariance function's values")
        return result

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self._evaluate((len(x1), len(x2)), x1, x2)

    def diagonal(self, x: Tensor) -> Tensor:
        if self._has_diag:
            return self._evaluate((len(x),), x, x, diag=True)
        return torch.cat([self(part, part).diagonal() for part in x.split(_DIAGONAL_ROWS)])

    def prepare(self, device: torch.device) -> None:
        """Before a fit, look at the function as it now is."""
        self.to(device)
        self._stationary = Stationary.recognise(self.function)
        self._priors = {
            (owner, prior): value_of
            for module in self.modules()
            if hasattr(module, "named_priors")
            for _, owner, prior, value_of, _ in module.named_priors()  # type: ignore[operator]
        }

    def log_prior(self) -> Tensor | float:
        """The log density of the hyperparameters, under the priors that GPyTorch has on them."""
        pairs = self._priors.items()
        return sum(prior.log_prob(value_of(owner)).sum() for (owner, prior), value_of in pairs)


class Mean:
    """A number, or a fixed function of the inputs. A module is copied, and gets its own dtype."""

    def __init__(self, function: MeanLike) -> None:
        if isinstance(function, nn.Module):
            function = deepcopy(function).eval().requires_grad_(False)
        elif not callable(function) and not (isinstance(function, Real) and isfinite(function)):
            raise TypeError(f"mean must be a finite number or a function, got {function!r}")
        self.function: Any = function
        weights = function.parameters() if isinstance(function, nn.Module) else ()
        self._dtype = next((w.dtype for w in weights if w.is_floating_point()), None)

    def __call__(self, x: Tensor) -> Tensor:
        """Float64 [N, C], or [N, 1] from a number."""
        if not callable(self.function):
            return torch.full((len(x), 1), self.function, dtype=torch.float64, device=x.device)
        parts, x = [], x.to(dtype=self._dtype) if x.is_floating_point() else x
        for rows in x.split(_MEAN_ROWS):
            part = torch.as_tensor(self.function(rows), dtype=torch.float64, device=x.device)
            if part.shape[:1] != rows.shape[:1] or part.ndim > 2:
                raise ValueError(
                    f"on {len(rows)} rows the mean function must return [{len(rows)}] or "
                    f"[{len(rows)}, C], got {list(part.shape)}"
                )
            parts.append(part.reshape(len(rows), -1))
        check_finite(values := torch.cat(parts), "the mean function's values")
        return values
