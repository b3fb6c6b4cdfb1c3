"""Three checks that a trace's reading of a model is right: ownership, agreement and coupling."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._utils import checks, inputs
from ..._utils.transfer import send_tensor
from ..factors.jacobian import Jacobian
from ..model.adapter import Interface, call
from ..model.precision import Switch
from ..model.upcasts import upcast
from .trace import Trace
from .tracer import Use

# Examples that one pass tells apart. Their scales, up to 2¹⁵ or 2³, stay far from overflow.
_RADIX, _FLOAT16_RADIX = 16, 4
# The most entries of random cotangents that are cached.
_CACHED_SIZE = 1 << 16


def tolerance(dtype: torch.dtype, native_epsilon: float = 0.0) -> float:
    """For two ways to one gradient. Many a float64 model still normalises in float32.

    Args:
        native_epsilon: The machine epsilon of a coarser format in which the two ways differ.
    """
    return max(10 * torch.finfo(dtype).eps ** 0.5, 1e-4, 8 * native_epsilon)


def _draw_normal(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    with torch.inference_mode(False):
        values = torch.randn(shape, generator=generator, dtype=dtype, device="cpu")
        return send_tensor(values, device)


_get_cached_normal = lru_cache(32)(_draw_normal)


def random_cotangents(outputs: Tensor, count: int) -> Tensor:
    """[N, count, C], the same at every call, and drawn without touching the global generator."""
    (N, C), dtype, device = outputs.shape, outputs.dtype, outputs.device
    if N * count * C > _CACHED_SIZE:
        generator = torch.Generator(device).manual_seed(0)
        return torch.randn(N, count, C, generator=generator, dtype=dtype, device=device)
    if type(outputs) is not Tensor:  # a fake tensor must not outlive its mode
        return _draw_normal((N, count, C), dtype, device)
    return _get_cached_normal((N, count, C), dtype, device).clone()


def ownership(trace: Trace) -> tuple[list[int | None], bool]:
    """Find which example each row of each use belongs to.

    Scaling example n's cotangent by a power of two scales its rows' gradients by exactly that, so
    the ratio spells out n, one digit a pass.

    Returns:
        For each use, the run such that row r is example r // run % N's (T when examples come
        first, 1 when time does), or None if there is none; and whether these runs are the only
        ones that fit, and so hold for other batches. Rows without gradient fit any run.
    """
    N, u = len(trace.outputs), random_cotangents(trace.outputs, 1)[:, 0]
    if N == 1:
        return [use.rows for use in trace.uses], False
    half_dtypes = trace.precision.get_gradient_dtypes()
    gradient_epsilon = trace.precision.get_gradient_epsilon()
    half_limits = [torch.finfo(dtype) for dtype in half_dtypes]
    radix = _FLOAT16_RADIX if torch.float16 in half_dtypes else _RADIX
    places = [radix**power for power in range(N.bit_length()) if radix**power < N]
    examples = torch.arange(N, device=u.device)
    passes = [
        trace.gradients(u * (examples // place % radix).to(u.dtype).exp2()[:, None])
        for place in places
    ]

    def evaluate_runs(use: Use, base: Tensor, scaled: list[Tensor], runs: list[int]) -> Tensor:
        """Whether several examples have rows with a gradient, and whether each run fits them."""
        base = upcast(base).reshape(use.rows, -1)
        size, limits = base.abs().amax(1), torch.finfo(base.dtype)
        eps = max(limits.eps, gradient_epsilon)
        smallest = max([limits.tiny / limits.eps**2, *(16 * each.tiny for each in half_limits)])
        live = (size > smallest) & size.isfinite()
        owner, mixed = torch.zeros_like(size), torch.zeros_like(live)
        for place, g in zip(places, scaled, strict=True):
            g = upcast(g).reshape(use.rows, -1)
            digit = (g.abs().amax(1) / size).log2().round()
            mixed |= (g / digit.exp2()[:, None] - base).abs().amax(1) > eps**0.5 * size
            owner += digit * place
        rows, dead = torch.arange(use.rows, device=u.device), ~live
        has_several = owner.masked_fill(dead, 0).max() > owner.masked_fill(dead, N).min()
        owner = owner.masked_fill(mixed, -1)
        fits = [((owner == rows // run % N) | dead).all() for run in runs]
        return torch.stack([has_several, *fits])

    candidates, flags = dict[int, list[int]](), []
    gradients = zip(trace.uses, trace.gradients(u), *passes, strict=True)
    for index, (use, base, *scaled) in enumerate(gradients):
        if base is not None:
            T = 0 if use.rows % N else use.rows // N
            candidates[index] = [run for run in range(1, T + 1) if T % run == 0]
            flags.append(evaluate_runs(use, base, scaled, candidates[index]))
    values = iter(torch.cat(flags).tolist() if flags else ())  # one read for all uses
    found: list[int | None] = [use.rows for use in trace.uses]
    conclusive = True
    for index, runs in candidates.items():
        has_several, fitting = next(values), [run for run in runs if next(values)]
        found[index] = fitting[-1] if fitting else None
        conclusive = conclusive and len(fitting) == 1 and has_several
    return found, conclusive


def parameter_gradients(
    outputs: Tensor, parameters: Mapping[str, Tensor], u: Tensor, create_graph: bool = False
) -> Sequence[Tensor]:
    """Jᵀu by one ordinary backward pass."""
    values = list(parameters.values())
    if not outputs.requires_grad:
        return [upcast(torch.zeros_like(value)) for value in values]
    gradients = torch.autograd.grad(
        outputs, values, u, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return [upcast(gradient.to_dense()) for gradient in gradients]


def agreement(
    model: Interface,
    trace: Trace,
    parameters: Mapping[str, Tensor],
    dense_names: Collection[str],
    jacobian: Jacobian,
    u: Tensor,
) -> set[str]:
    """The parameters for which `jacobian`, taken along the cotangents u [N, R, C], is wrong.

    The rows are summed with unequal weights, so that swapping two examples shows.
    """
    (N, R, _), precision = u.shape, model.precision
    weights = torch.linspace(1, 2, N * R, dtype=u.dtype, device=u.device).view(N, R)
    # With the trace's kernels and batch, a native prefix rounds exactly as it did there.
    switch = Switch.AT_PARAMETER if trace.switch is Switch.AFTER_HEAD else trace.switch
    with (
        precision.substitute_leaves(parameters) as leaves,
        sdpa_kernel(SDPBackend.MATH) if trace.differentiable else nullcontext(),
    ):
        outputs = call(partial(model, switch=switch), trace.x)
        expected = parameter_gradients(outputs, leaves, (weights[..., None] * u).sum(1))
    found = jacobian.vjp(weights).detach().split(list(jacobian.sizes.values()))
    pairs = zip(expected, found, strict=True)
    errors = torch.stack([torch.dist(one.flatten(), other) for one, other in pairs]).tolist()
    norms = torch.stack([gradient.norm() for gradient in expected]).tolist()
    largest, native_epsilon, failed = max(norms), precision.get_epsilon(), set()
    for name, error, norm in zip(parameters, errors, norms, strict=True):
        # The dense route repeats the prefix on single examples.
        epsilon = native_epsilon if precision.is_native or name in dense_names else 0.0
        # This part is for gradients that are zero but for rounding, like a bias before a norm.
        floor = max(100 * torch.finfo(u.dtype).eps, epsilon) * largest
        if error > tolerance(u.dtype, epsilon) * norm + floor:
            failed.add(name)
    return failed


def _measure_change(
    found: Tensor, expected: Tensor, batch: Tensor, slack: float, native_epsilon: float = 0.0
) -> Tensor:
    """The largest change of an output if any exceeds rounding within `batch`, and otherwise 0."""
    eps, batch = torch.finfo(batch.dtype).eps, batch.detach()
    # Each output by its own spread. One that is small by cancellation rounds as others do.
    sizes = batch.abs().amax(0)
    rounding = max(100 * eps, 4 * native_epsilon) * sizes.maximum(
        sizes.median().minimum(1e3 * sizes)
    )
    tolerance = slack * (eps**0.5 * (batch.amax(0) - batch.amin(0)) + rounding)
    changes = (found - expected).detach().abs()
    return changes.max().where((changes > tolerance).any(), 0)


def _create_coupling_error(change: Tensor | float) -> ValueError:
    return ValueError(
        f"an example's output changed by up to {change:.3g} when the rest of its batch did, "
        "so the model has no per-example Jacobian. Look for batch statistics, an axis order "
        "that mixes examples, or randomness that stays on in eval mode"
    )


def check_single_outputs(found: Tensor, expected: Tensor, native_epsilon: float) -> None:
    """Refuse a model whose outputs on single examples differ from those `expected` of a batch."""
    change = _measure_change(found, expected, expected, 30, native_epsilon)
    checks.raise_if(change, partial(_create_coupling_error, change), _create_coupling_error)


@torch.no_grad()
def _measure_coupling(
    model: Interface, trace: Trace, switch: Switch, native_epsilon: float = 0.0
) -> float:
    """Both ends are kept in turn, since a model that scans along the batch leaves one untouched.

    Each is run with copies of itself, in a batch of another size.
    """
    run_model = partial(call, partial(model, switch=switch))
    outputs = trace.outputs if switch is trace.switch else run_model(trace.x)
    count, kept = 2 + (len(outputs) == 2), (0, -1)
    found = torch.stack([run_model(inputs.take(trace.x, [n] * count))[n] for n in kept])
    expected = torch.stack([outputs[n] for n in kept])
    return _measure_change(found, expected, outputs, 3, native_epsilon).item()


def coupling(model: Interface, trace: Trace, vetted: bool) -> bool:
    """Refuse a model whose examples affect one another; return whether this batch could tell.

    Rounding in a native part depends on the batch size, and a tolerance for it hides weak coupling.
    The first verdict on a program therefore comes from float32 passes, and so does any refusal.
    """
    if all((tensor == tensor[:1]).all() for tensor in inputs.tensors(trace.x)):
        return False
    epsilon = model.precision.get_epsilon()
    change = _measure_coupling(model, trace, trace.switch, epsilon)
    if epsilon and (change or not vetted):
        with suppress(RuntimeError):  # an operation without a float32 form
            change = _measure_coupling(model, trace, Switch.AT_INPUT)
    if change:
        raise _create_coupling_error(change)
    return True
