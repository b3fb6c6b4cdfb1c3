"""The Python state that a function can reach, so that a change in it is seen at once.

A tape holds what its function read from there as constants. State that cannot be looked into, such
as an iterator, a clock or NumPy's generator, may change unseen, and so rules a tape out.
"""

import builtins
import dis
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from inspect import isroutine
from itertools import chain
from operator import call, is_
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Past these, looking at everything before each gradient would cost what a tape saves.
_MAX_OBJECTS, _MAX_ARRAY_BYTES = 2000, 2**16
_CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), int, float, complex, str, bytes, range, slice),
    *(np.number, np.bool_, np.dtype, np.ufunc, torch.dtype, torch.device, torch.Size),
    *(GetSetDescriptorType, MemberDescriptorType),
)
_CONTAINERS = (dict, OrderedDict, list, tuple, set, frozenset)
_TRANSPARENT = {object, SimpleNamespace, partial, *_CONTAINERS}
# Their functions depend on their arguments alone, or else on what a tape sees.
_LIBRARIES = {"torch", "numpy", "math", "builtins", "_operator", "abc", "typing"}
_WHOLE = {"torch", "math"}  # and these need no look at which functions are used
_IMPURE = {"print", "input", "eval", "exec", "globals", "vars", "id", "__import__"}
_IMPURE |= {"load", "loadtxt", "fromfile"}
# Parts of a class that no density depends on.
_INERT = {"_abc_impl", "__repr__", "__annotations__", "__orig_bases__", "__parameters__"}
_INERT |= {"__dataclass_fields__", "__dataclass_params__"}


class _Opaque(Exception):
    pass


def _from_library(module: Any) -> bool:
    module = str(module)
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("numpy.random")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class Surroundings:
    """What `function` reaches by closures, globals and attributes. Use it only if `visible`."""

    def __init__(self, function: Any) -> None:
        self._seen: dict[int, Any] = {}  # holds the objects, so that no id is reused
        self._views: list[Collection[Any]] = []
        self._getters: list[Callable[[], Any]] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray] = []
        try:
            self._visit(function)
            self.visible, self._objects, self._stamps = True, self._held(), self._stamp()
        except (_Opaque, RecursionError, AttributeError, ValueError, RuntimeError):
            self.visible = False  # also for an empty cell or slot, and a tensor with no storage

    def _held(self) -> list[Any]:
        return [*map(call, self._getters), *chain.from_iterable(self._views)]

    def _stamp(self) -> list[Any]:
        stamps = [(x.data_ptr(), x.is_inference() or x._version) for x in self._tensors]
        return [*stamps, *map(np.ndarray.tobytes, self._arrays), *map(len, self._views)]

    def unchanged(self) -> bool:
        return self._stamp() == self._stamps and all(map(is_, self._held(), self._objects))

    def _watch(self, getter: Callable[[], Any], names: Iterable[str] | None = None) -> None:
        """Of a module, only the attributes in `names` can be reached."""
        self._getters.append(getter)
        found = getter()
        if not isinstance(found, ModuleType) or names is None:
            self._visit(found)
        elif found.__name__.partition(".")[0] not in _WHOLE:
            for name in vars(found).keys() & names:
                self._watch(partial(vars(found).get, name), set(names) - {name})

    def _visit_function(self, function: FunctionType) -> None:
        scope, ours = function.__globals__, not _from_library(function.__globals__.get("__name__"))
        steps = list(_instructions(function.__code__)) if ours else []
        uses = {(step.opname, step.argval) for step in steps if isinstance(step.argval, str)}
        names = {name for _, name in uses}
        for cell in function.__closure__ or ():
            self._watch(partial(getattr, cell, "cell_contents"), names)
        for opname, name in uses:
            if opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                source = scope if name in scope else vars(builtins)
                self._watch(partial(source.get, name), names)
            elif opname == "IMPORT_NAME" and name.partition(".")[0] not in _WHOLE:
                raise _Opaque
        if ours:
            self._visit_all(function.__defaults__, function.__kwdefaults__, vars(function))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in _TRANSPARENT and not _from_library(base.__module__):
                for name in vars(base).keys() - _INERT:
                    self._watch(partial(vars(base).get, name))

    def _visit_instance(self, found: Any) -> None:
        for base in set(type(found).__mro__) - _TRANSPARENT:
            for member in vars(base).values():
                if isinstance(member, WrapperDescriptorType):  # a type with state of its own in C
                    raise _Opaque
                if isinstance(member, MemberDescriptorType):
                    self._watch(partial(member.__get__, found))
        self._visit_all(type(found), getattr(found, "__dict__", None))
        if isinstance(found, partial):
            self._visit_all(found.func, found.args, found.keywords)
        elif isinstance(found, _CONTAINERS):
            views: list[Any] = (
                [found.keys(), found.values()] if isinstance(found, dict) else [found]
            )
            self._views += [] if isinstance(found, tuple) else views
            if len(found) > _MAX_OBJECTS:
                raise _Opaque
            self._visit_all(*chain(*views))

    def _visit_all(self, *objects: Any) -> None:
        for found in objects:
            self._visit(found)

    def _visit(self, found: Any) -> None:
        if isinstance(found, _CONSTANTS) or id(found) in self._seen:
            return
        self._seen[id(found)] = found
        if len(self._seen) > _MAX_OBJECTS:
            raise _Opaque
        if isinstance(found, Tensor):
            self._tensors.append(found)
            self._visit(vars(found) or None)
        elif isinstance(found, np.ndarray):
            if found.nbytes > _MAX_ARRAY_BYTES or found.dtype.hasobject:
                raise _Opaque
            self._arrays.append(found)
        elif isinstance(found, FunctionType):
            self._visit_function(found)
        elif isinstance(found, MethodType):
            self._visit_all(found.__func__, found.__self__)
        elif isinstance(found, staticmethod | classmethod):
            self._visit(found.__func__)
        elif isinstance(found, property):
            self._visit_all(found.fget, found.fset)
        elif isinstance(found, cached_property):
            self._visit(found.func)
        elif isinstance(found, type):
            self._visit_class(found)
        elif not _library_routine(found):
            self._visit_instance(found)


def _library_routine(found: Any) -> bool:
    """Whether it is a compiled function, and bound to no object."""
    owner = getattr(found, "__self__", None)
    return (
        isroutine(found)
        and (owner is None or isinstance(owner, ModuleType))
        and _from_library(getattr(found, "__module__", None))
        and getattr(found, "__name__", None) not in _IMPURE
    )
