"""Checks of the arguments that come from laplace-torch."""

from typing import Any

from .._utils.arguments import check_choice, check_count


def refuse(reason: str, **arguments: Any) -> None:
    """Reject by name those of laplace-torch's arguments that would otherwise be ignored."""
    for name, value in arguments.items():
        if value:
            raise ValueError(f"{name} has no meaning here: {reason}")


def fisher_of(
    backend: type | None,
    backend_kwargs: dict[str, Any] | None,
    fisher: str | None = None,
    samples: int | None = None,
) -> tuple[str, int | None]:
    """The curvature and its number of draws, from pylla's arguments or laplace-torch's.

    All that a laplace-torch backend means here is the curvature that its name stands for.
    """
    options, implied = dict(backend_kwargs or {}), None
    if options.pop("stochastic", False):
        implied = "mc"
    samples = options.pop("num_samples", samples)
    if options:
        raise ValueError(f"backend_kwargs {list(options)} have no meaning here")
    if backend is not None:
        name = getattr(backend, "__name__", repr(backend))
        if name.endswith("EF") or name == "EFInterface":
            implied = "empirical"
        elif name.endswith("GGN") or name == "GGNInterface":
            implied = implied or "ggn"
        else:
            raise ValueError(f"backend {name} has no meaning here: only a GGN or an EF does")
    if fisher and implied and fisher != implied:
        raise ValueError(f"fisher is {fisher!r}, but the backend arguments ask for {implied!r}")
    check_choice("fisher", fisher := fisher or implied or "ggn", ("ggn", "mc", "empirical"))
    refuse('it is for fisher="mc"', fisher_samples=samples is not None and fisher != "mc")
    return fisher, None if samples is None else check_count("fisher_samples", samples)


def check_exact_backend(backend: type | None, backend_kwargs: dict[str, Any] | None) -> None:
    refuse(
        "this posterior takes the exact GGN", backend=fisher_of(backend, backend_kwargs)[0] != "ggn"
    )
