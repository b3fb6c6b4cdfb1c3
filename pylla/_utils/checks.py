"""Checks of tensor values that do not synchronise the host with an accelerator.

Outside a scope, a check reads its flag at once. Within one, it only records the flag on its
device. The flags are read together: when the scope exits, before a result is stored, and before
another exception propagates, since a failed check is the likelier cause.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial, wraps
from time import monotonic
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from .transfer import HostCopy, is_asynchronous

P = ParamSpec("P")
T = TypeVar("T")

# Seconds between two non-blocking reads of a fit's flags.
_POLL_INTERVAL = 1.0


class _Check(NamedTuple):
    failed: Tensor  # a scalar that is nonzero or NaN if the check has failed
    create_error: Callable[[], Exception]


class _Scope:
    def __init__(self, is_prediction: bool) -> None:
        self.is_prediction = is_prediction
        self.checks: dict[Hashable, _Check] = {}
        self.error: Exception | None = None
        self.copies: list[HostCopy] = []
        self.poll_time = monotonic()

    def __enter__(self) -> None:
        settle()
        self._token = _scope.set(self)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        _scope.reset(self._token)
        if error is None or (isinstance(error, Exception) and error is not self.error):
            self.read_flags()

    def read_flags(self, *conditions: Tensor) -> list[bool]:
        """Raise the error of the first failed check, or return the values of `conditions`."""
        if self.error is None:
            checks = list(self.checks.values())
            values = _read_scalars([*(check.failed for check in checks), *conditions])
            if not any(values[: len(checks)]):
                if self.is_prediction:  # a fit's flags stay, for a CUDA graph that writes to them
                    self.checks.clear()
                return values[len(checks) :]
            # Stored, so that a caller that handles it and retries cannot suppress it.
            self.error = checks[values.index(True)].create_error()
        raise self.error


_scope: ContextVar[_Scope | None] = ContextVar("scope", default=None)


def _read_scalars(scalars: list[Tensor]) -> list[bool]:
    """Whether each is nonzero, by one read of each device."""
    devices = [scalar.device for scalar in scalars]
    if len(set(devices)) == 1:
        return list(map(bool, torch.stack(scalars).tolist()))
    values = {}
    for device in set(devices):
        group = [scalar for scalar, own in zip(scalars, devices, strict=True) if own == device]
        values[device] = iter(_read_scalars(group))
    return [next(values[device]) for device in devices]


def defers(tensor: Tensor) -> bool:
    """Whether a check of `tensor` would be deferred."""
    scope = _scope.get()
    return scope is not None and (scope.is_prediction or is_asynchronous(tensor))


def is_pending(key: Hashable) -> bool:
    """Whether the current prediction has recorded the check `key`, and not read it yet."""
    scope = _scope.get()
    return scope is not None and scope.is_prediction and key in scope.checks


def raise_if(failed: Tensor, create_error: Callable[[], Exception], key: Hashable) -> None:
    """Raise `create_error()`, now or later, if the scalar `failed` is nonzero or NaN.

    Checks with one `key` share a flag. `failed` may be overwritten.
    """
    scope = _scope.get()
    if scope is None or not defers(failed):
        if failed:
            raise create_error()
        return
    previous = scope.checks.get(key)
    if previous is not None and previous.failed.device != failed.device:
        raise_if(failed, create_error, (key, failed.device))
    elif previous is None:
        scope.checks[key] = _Check(failed, create_error)
    elif scope.is_prediction:  # out of place, since the flag may be an inference tensor
        scope.checks[key] = previous._replace(failed=previous.failed + failed)
    else:  # in place, so that the replays of a CUDA graph count too
        previous.failed.add_(failed)


def require(holds: Tensor, message: str, error_type: type[Exception] = ValueError) -> None:
    """Raise `error_type(message)`, now or later, unless the boolean scalar `holds` is true."""
    raise_if(~holds, partial(error_type, message), message)


def settle() -> None:
    """Read the deferred checks, and raise the error of the first that has failed."""
    if (scope := _scope.get()) is not None:
        scope.read_flags()


def read_condition(condition: Tensor) -> bool:
    """The value of a boolean scalar. The same synchronisation settles the deferred checks."""
    scope = _scope.get()
    return bool(condition) if scope is None else scope.read_flags(condition)[0]


def poll_flags() -> None:
    """`settle` if an earlier copy of the flags shows a failure. Otherwise, this never blocks."""
    if (scope := _scope.get()) is None or monotonic() - scope.poll_time < _POLL_INTERVAL:
        return
    if all(copy.is_complete() for copy in scope.copies):
        if any(copy.get_result() for copy in scope.copies):
            settle()
        scope.copies = [HostCopy(check.failed) for check in scope.checks.values()]
        scope.poll_time = monotonic()


def deferred(is_prediction: bool = False) -> AbstractContextManager[None]:
    """A scope that defers the checks of tensors on an accelerator.

    A prediction's scope defers them on every device, and absorbs the scopes within it, so that the
    whole call reads each device once.
    """
    outer = _scope.get()
    return nullcontext() if outer is not None and outer.is_prediction else _Scope(is_prediction)


def defer_until_return(predict: Callable[P, T]) -> Callable[P, T]:
    """Decorates a method that predicts, so that each call is one prediction's scope."""

    @wraps(predict)
    def call_in_scope(*args: P.args, **kwargs: P.kwargs) -> T:
        outer = _scope.get()
        try:
            with deferred(is_prediction=True):
                return predict(*args, **kwargs)
        finally:
            # Ctrl-C can skip `__exit__`. The open scope would absorb all later checks, unread.
            _scope.set(outer)

    return call_in_scope
