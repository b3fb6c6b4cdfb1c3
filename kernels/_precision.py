"""IEEE float32 matrix products, convolutions and recurrent layers, whatever torch's settings.

torch keeps `fp32_precision` in a process-wide tree: generic, backend, operator. Its getters return
inherited values, and from torch 2.13 cuDNN's operators start in a state that no setter can restore.
The override therefore sets the root and clears only the values that were set explicitly.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import RLock, local
from typing import Any

import torch

_get_precision = torch._C._get_fp32_precision_getter
_set_precision = torch._C._set_fp32_precision_setter

_ROOT = "generic", "all"
_ONEDNN_KEYS = ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn")
_CUDNN_KEYS = ("cuda", "conv"), ("cuda", "rnn")
# Parents precede their children, so each key is read after its ancestors have been cleared.
_CLEARED_KEYS = _ROOT, ("cuda", "all"), ("mkldnn", "all"), ("cuda", "matmul"), *_ONEDNN_KEYS
# The override writes the root, and `set_float32_matmul_precision` writes the other two.
_OVERWRITTEN_KEYS = _ROOT, ("cuda", "matmul"), ("mkldnn", "matmul")
_DEVICE_KEYS = {"cpu": _ONEDNN_KEYS, "cuda": (("cuda", "matmul"), *_CUDNN_KEYS)}
_REDUCED = "tf32", "bf16"


class _ThreadState(local):
    depth = 0  # the open `use_ieee_float32` blocks of this thread


class _Override:
    """The override, which is applied while `count` is positive.

    The `flags` context managers of `torch.backends` save the settings and write them back later,
    and cuDNN's raises if they disagree with its legacy flag. During the override, their accessors
    are wrapped so that they read and write the user's settings.
    """

    def __init__(self) -> None:
        self.lock, self.count = RLock(), 0
        self._saved: dict[tuple[str, str], str] = {}
        self._matmul_precision = "highest"
        backends: Any = torch.backends
        allow_tf32 = vars(vars(type(backends.cudnn))["allow_tf32"])
        modules = backends.m, backends.cudnn.m, backends.mkldnn.m
        accessors = [(vars(module), "set_flags") for module in modules]
        accessors += [(allow_tf32, "getter"), (allow_tf32, "setter")]
        self._accessors = [
            (namespace, name, namespace[name], self._wrap_accessor(namespace[name]))
            for namespace, name in accessors
        ]

    def _wrap_accessor(self, accessor: Callable[..., Any]) -> Callable[..., Any]:
        def access_user_settings(*args: Any, **kwargs: Any) -> Any:
            with self.lock:
                count = self.count
                self.add(-count)
                try:
                    return accessor(*args, **kwargs)
                finally:
                    self.add(count)

        return access_user_settings

    def add(self, increment: int) -> None:
        """Change `count`, and apply or remove the override when it leaves or reaches zero."""
        with self.lock:
            previous, self.count = self.count, self.count + increment
            if self.count and not previous:
                self._apply()
            elif previous and not self.count:
                self._restore()

    def _apply(self) -> None:
        self._saved = saved = dict.fromkeys(_OVERWRITTEN_KEYS, "none")
        for key in _CLEARED_KEYS:
            if (precision := _get_precision(*key)) != "none":
                saved[key] = precision
                _set_precision(*key, "none")
        _set_precision(*_ROOT, "ieee")
        for key in _CUDNN_KEYS:
            if (precision := _get_precision(*key)) != "ieee":
                saved[key] = precision
                _set_precision(*key, "ieee")
        # The legacy getters raise unless this agrees with the tree.
        self._matmul_precision = torch.get_float32_matmul_precision()
        if self._matmul_precision != "highest":
            torch.set_float32_matmul_precision("highest")
        for namespace, name, _, wrapper in self._accessors:
            namespace[name] = wrapper

    def _restore(self) -> None:
        for namespace, name, accessor, _ in self._accessors:
            namespace[name] = accessor
        if self._matmul_precision != "highest":
            torch.set_float32_matmul_precision(self._matmul_precision)
        for (backend, operator), precision in self._saved.items():
            _set_precision(backend, operator, precision)


_override, _thread = _Override(), _ThreadState()


class _IeeeBlock:
    def __enter__(self) -> None:
        _override.add(1)
        _thread.depth += 1

    def __exit__(self, *exception: object) -> None:
        _thread.depth -= 1
        _override.add(-1)


_IEEE_BLOCK, _EMPTY_BLOCK = _IeeeBlock(), nullcontext()


def is_float32_reduced(device: torch.device) -> bool:
    """Whether the current settings allow TF32 or bfloat16 in float32 operators on `device`."""
    for backend, operator in _DEVICE_KEYS.get(device.type, ()):
        if _get_precision(backend, operator) in _REDUCED:
            return True
    return False


def use_ieee_float32(device: torch.device) -> AbstractContextManager[None]:
    """A context in which float32 operators on `device` use neither TF32 nor bfloat16.

    The settings are process-wide. They are restored when the last block of any thread exits.
    """
    with _override.lock:
        return _IEEE_BLOCK if _override.count or is_float32_reduced(device) else _EMPTY_BLOCK


@contextmanager
def suspend_ieee_float32() -> Iterator[None]:
    """Restore the user's settings within this thread's blocks, unless another thread is in one."""
    depth, _thread.depth = _thread.depth, 0
    _override.add(-depth)
    try:
        yield
    finally:
        _override.add(depth)
        _thread.depth += depth
