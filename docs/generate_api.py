"""Write api.md from pylla's signatures and the first paragraphs of its docstrings.

Nothing is taken from torch or the standard library (no annotation, inherited member or generated
docstring), so the page does not depend on their versions.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = [
    "pylla",
    "pylla.metrics",
    "pylla.plot",
    "pylla.subnetwork",
    "pylla.per_sample",
    "pylla.samplers",
    "pylla.variational",
    "pylla.gp",
    "pylla.gp.covariances",
    "pylla.integrations.botorch",
    "pylla.integrations.gpytorch",
    "pylla.integrations.laplace_torch",
    "pylla.integrations.scipy",
    "pylla.kernels",
]
# Members that only pylla, or the library that a class plugs into, calls. Subclasses inherit these.
INTERNAL = {
    "Jacobian": "add_vjp from_dense is_formed of_slots pieces term",
    "Likelihood": "anchors check_outputs classes has_noise link log_tilted log_tilted_sampled "
    "observed rank sampled_root",
    "Projection": "gram rank rows squares",
    "Sampler": "adaptation after_window doubts draw observe refresh replace step_sizes warm_up",
    "LaplaceMetric": "formed_covariance",
    "SampledPosterior": "pred_types",
    "Kernel": "forward num_outputs_per_input",
}
# Classes that users are given or subclass, and do not call.
UNBUILT = {"GaussianProcess", "Jacobian", "Likelihood", "Result", "WeightDraws"}
# Of the classes that share a private base, these describe its members, and the others point here.
FIRST = {"GPRegressor", "ParametricLaplace", "Posterior", "PyllaGGN"}
HEADER = """# API reference

Every public name, with the start of its docstring; `help()` has the rest and the types. Anything
that the manual does not name is internal. Sizes are those of [the mathematics](mathematics.md).
`make api` writes this page from the source.
"""


def is_ours(item: Any) -> bool:
    return getattr(item, "__module__", "").partition(".")[0] == "pylla"


def public_names() -> Iterator[tuple[ModuleType, str, Any]]:
    """Each module's `__all__`, or else what it defines without an underscore."""
    for module in map(import_module, MODULES):
        defined = [
            name
            for name, item in vars(module).items()
            if name[0] != "_" and getattr(item, "__module__", None) == module.__name__
        ]
        for name in sorted(getattr(module, "__all__", defined), key=lambda n: (n.lower(), n)):
            if not inspect.ismodule(item := getattr(module, name)):
                yield module, name, item


def summary(item: Any) -> str:
    """One line on `item`, or nothing if it has no docstring of its own."""
    if isinstance(item, partial):
        return f"`Laplace` with {' and '.join(f'`{value!r}`' for value in item.args)}."
    if inspect.isclass(item) and issubclass(item, Enum):
        return f"The strings {', '.join(f'`{member.value!r}`' for member in item)}."
    text = inspect.cleandoc(item.__doc__ or "")
    if inspect.isclass(item) and text.startswith(f"{item.__name__}("):  # a record's default
        return ""
    first, *rest = text.split("\n\n")
    if first.endswith((":", ",")):  # it leads into a formula
        first = " ".join([first, *rest[:1]])
    return re.sub(r"(`.*?`)|\*", lambda found: found[1] or r"\*", " ".join(first.split()))


def arguments(function: Callable, bound: bool = False) -> str:
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(plain))


def line(name: str, signature: str, text: str) -> str:
    return f"- **`{name}`**" + (signature and f"`{signature}`") + (text and f": {text}")


def describe_class(name: str, kind: type, public: set[Any], seen: dict[Any, str]) -> Iterator[str]:
    """With the members of its private bases, each described under the first class that has it."""
    lineage = [base for base in kind.__mro__ if is_ours(base)]
    parent = next((base for base in lineage[1:] if base in public), None)
    is_built = "__init__" in vars(kind) or not inspect.isabstract(kind)
    is_built = is_built and not getattr(kind, "_is_protocol", False) and name not in UNBUILT
    makers = [vars(b)[key] for b in lineage for key in ("__init__", "__new__") if key in vars(b)]
    signature = arguments(makers[0], bound=True) if makers and is_built else ""
    yield line(
        name, signature, summary(kind) + (f" Extends `{parent.__name__}`." if parent else "")
    )

    own = [base for base in lineage if not parent or base not in parent.__mro__]
    hidden = {key for base in kind.__mro__ for key in INTERNAL.get(base.__name__, "").split()}
    lists = defaultdict(list)
    for key in sorted({key for base in own for key in vars(base)} - hidden):
        if key[0] == "_" and key != "__call__":
            continue
        forms = [vars(base)[key] for base in own if key in vars(base)]
        if isinstance(forms[0], property | cached_property):
            signature = ""
        elif inspect.isfunction(function := getattr(forms[0], "__func__", forms[0])):
            signature = arguments(function, bound=not isinstance(forms[0], staticmethod))
        else:
            continue
        if seen.setdefault(forms[0], name) != name:
            lists[f"As in `{seen[forms[0]]}`:"].append(f"`{key}`")
        elif text := next(filter(None, map(summary, forms)), ""):
            yield f"  - `{key}{signature}`: {text}"
        elif key not in dir(parent):
            lists["Also"].append(f"`{key}{signature}`")
    for start, members in lists.items():
        yield f"  - {start} {', '.join(members)}."


def render() -> str:
    names = list(public_names())
    public, lines, section = {item for *_, item in names}, [HEADER.rstrip()], None
    homes, seen = dict[Any, str](), dict[Any, str]()
    for module, name, item in sorted(names, key=lambda n: getattr(n[2], "__name__", "") != n[1]):
        homes.setdefault(item, f"{module.__name__}.{name}")
    for _, name, item in names:
        if name in FIRST:
            list(describe_class(name, item, public, seen))
    for module, name, item in names:
        if module is not section:
            section = module
            lines += ["", f"## `{module.__name__}`", "", summary(module), ""]
        if homes[item] != f"{module.__name__}.{name}":
            lines.append(line(name, "", f"The same as `{homes[item]}`."))
        elif inspect.isfunction(item):
            lines.append(line(name, arguments(item), summary(item)))
        elif inspect.isclass(item) and not issubclass(item, Enum):
            lines += describe_class(name, item, public, seen)
        else:
            lines.append(line(name, "", summary(item)))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
