"""Exact draws from the linearised Laplace posterior, without its P × P matrix.

With the precision A = γ Σ JᵀΛJ + Δ and standard normal ε and ε', the vector
b = √γ Σ JᵀΛ^½ ε + Δ^½ ε' has covariance A, so A⁻¹b has covariance A⁻¹ (Papandreou and Yuille,
2010). Conjugate gradients find it from products with the Jacobians' factors.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from ..._utils.arguments import check_count, positive_scalar
from ..._utils.inputs import check_finite
from ..._utils.memory import check_fits
from ...curvature.base import gram_eigh
from ...data.batches import Data, Source
from ...data.chunks import Chunk
from ...data.observations import Root, observe
from ...posteriors import ParametricLaplace
from .chunk_cache import Kept
from .draws import WeightDraws, settings_of

Operator = Callable[[Tensor], Tensor]


def conjugate_gradients(
    multiply: Operator, precondition: Operator, b: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless estimates of A⁻¹b for rows b [S, P], and their residuals. All change in place."""
    solution, residual, direction = torch.zeros_like(b), b, precondition(b).clone()
    size, tiny = (residual * direction).sum(1), torch.finfo(b.dtype).tiny
    while True:
        image = multiply(direction)
        step = (size / ((direction * image).sum(1) + tiny))[:, None]
        yield solution.addcmul_(step, direction), residual.addcmul_(step, image, value=-1)
        scaled = precondition(residual)
        previous, size = size, (residual * scaled).sum(1)
        torch.addcmul(scaled, (size / (previous + tiny))[:, None], direction, out=direction)


def nystrom_preconditioner(curvature: Operator, prior: Tensor, sketch: Tensor) -> Operator:
    """(Ĥ + diag(prior))⁻¹, for the Nyström approximation Ĥ on the random rows `sketch` [K, P].

    Most eigenvalues of a GGN are next to zero, a cluster that conjugate gradients pass in one step.
    This keeps it. A diagonal or Kronecker preconditioner scatters it, and does worse than none.
    """
    unit = prior.rsqrt()
    image = curvature(sketch * unit).mul_(unit)
    values, vectors = gram_eigh(image @ sketch.T)
    whiten = vectors * torch.where(values > 1e-12 * values[-1], values.rsqrt(), 0)
    basis, singular, _ = torch.linalg.svd(image.T @ whiten, full_matrices=False)
    shrink, basis = singular.square() / (1 + singular.square()), basis.T * unit
    return lambda v: (v / prior).addmm_(v @ basis.T * shrink, basis, alpha=-1)


def sample_then_optimise(
    laplace: ParametricLaplace,
    data: Source,
    n_samples: int = 32,
    *,
    tolerance: float = 0.1,
    max_iterations: int = 1000,
    rank: int | None = None,
    seed: int = 0,
    progress_bar: bool = False,
) -> WeightDraws:
    """Draws from what `laplace` would be under "full" structure and the exact GGN of `data`.

    Args:
        laplace: Fitted, with any structure in weight space. It gives the weights, the likelihood
            and the prior. Its own curvature is not used.
        tolerance: A bound on the error in any output of any draw, in posterior standard deviations.
        max_iterations: The most passes over the data. It is an error to need more.
        rank: That of the preconditioner, by default twice `n_samples`. More saves passes, at the
            cost of memory.
    """
    empty = WeightDraws(**settings_of(laplace), linearised=True, seed=seed)
    S, most = check_count("n_samples", n_samples), check_count("max_iterations", max_iterations)
    tolerance = positive_scalar("tolerance", tolerance).item()
    linearizer, likelihood, rows = (
        laplace._current(),
        laplace.likelihood,
        Data(data, empty.dict_key_y),
    )
    device, P = linearizer.device, laplace.n_params
    K = min(P, 2 * S if rank is None else check_count("rank", rank))
    what = f"{S} draws of {P:,} weights, at rank {K},"
    check_fits((64 * S + 40 * K) * P, device, what, "lower n_samples or rank")
    generator = torch.Generator(device).manual_seed(seed)
    gain = empty._gain

    def read() -> Iterator[Chunk]:
        for jacobian, y in observe(linearizer, likelihood, rows, max(S, K), Root.of(likelihood)):
            yield Chunk(jacobian.to(torch.float64), y, jacobian.outputs.shape[1])

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device=device)

    def curvature(v: Tensor) -> Tensor:
        image = torch.zeros_like(v)
        for jacobian, *_ in chunks:
            image += jacobian.vjp(gain * jacobian.jvp(v))
        return image

    with linearizer.active(), tqdm(unit="pass", disable=not progress_bar) as bar:
        prior = laplace._scale().detach().diagonal()
        chunks, b = Kept(read, linearizer), prior.sqrt() * normal(S, P)
        for jacobian, *_ in chunks:
            b.add_(jacobian.vjp(normal(*jacobian.shape[:2], S)), alpha=gain**0.5)
        check_finite(b, "the model's gradients")
        precondition = nystrom_preconditioner(curvature, prior, normal(K, P))
        steps = conjugate_gradients(lambda v: curvature(v).addcmul_(prior, v), precondition, b)
        for _ in range(most):
            offsets, residual = next(steps)
            # For a row j of any Jacobian, |jᵀA⁻¹r| ≤ √(jᵀA⁻¹j) √(rᵀA⁻¹r), and A⁻¹ ≤ Δ⁻¹.
            error = (residual.square() @ prior.reciprocal()).max().sqrt().item()
            bar.set_postfix(error=error, refresh=False)
            bar.update()
            if error <= tolerance:
                empty._commit(linearizer, laplace.n_data, laplace.n_outputs)
                return empty._holding(linearizer.vector() + offsets, centred=True)
    raise RuntimeError(
        f"after {most} passes the draws may still be {error:.3g} standard deviations off; raise "
        "rank, max_iterations or tolerance"
    )
