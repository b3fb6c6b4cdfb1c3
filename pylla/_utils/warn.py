"""Warnings that are attributed to the user's calling line."""

import warnings
from inspect import currentframe
from traceback import walk_stack


def warn(message: str, category: type[Warning]) -> None:
    """At the first caller outside pylla and torch's decorators."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    outside = (i for i, name in enumerate(modules, 1) if not name.startswith(("pylla.", "torch.")))
    warnings.warn(message, category, stacklevel=next(outside, 1))
