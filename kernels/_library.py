"""Plain products and triangular solves, arranged so that cuBLAS runs them near its peak."""

import torch
from torch import Tensor

from ._autotune import run_fastest

# cuBLAS needs about this many entries of results in one call to fill a card.
_TARGET_ENTRY_COUNT = 2**21
_MIN_SPLIT_DEPTH = 512
_MIN_BAND_HEIGHT, _MAX_BAND_COUNT = 192, 8
_PANEL_WIDTH = 128


def multiply_rows(left: Tensor, right: Tensor) -> Tensor:
    """left [..., R, K] times right [..., S, K] transposed, split along K if the result is small."""
    depth, entry_count = left.shape[-1], left.shape[:-1].numel() * right.shape[-2]
    split_count = min(_TARGET_ENTRY_COUNT // max(entry_count, 64 * 64), depth // _MIN_SPLIT_DEPTH)
    if split_count < 2 or left.ndim > 2:
        return left @ right.mT
    # Aligned splits keep cuBLAS on its vectorised kernels.
    split_depth = depth // split_count // 16 * 16
    end = depth - depth % split_depth
    x, y = (z[:, :end].unflatten(1, (-1, split_depth)).transpose(0, 1) for z in (left, right))
    total = torch.bmm(x, y.mT).sum(0)
    return total if end == depth else total.addmm_(left[:, end:], right[:, end:].T)


def add_lower_gram(rows: Tensor, out: Tensor) -> None:
    """Add rows rowsᵀ to the lower triangle of `out`, by bands that stop at the diagonal."""
    size = rows.shape[-2]
    height = max(_MIN_BAND_HEIGHT, -(-size // (64 * _MAX_BAND_COUNT)) * 64)
    for top in range(0, size, height):
        end = top + height
        out[..., top:end, :end].add_(multiply_rows(rows[..., top:end, :], rows[..., :end, :]))


def mirror_lower(x: Tensor, out: Tensor) -> None:
    """Fill `out`, which may be x, with the symmetric matrices that have x's lower triangles."""
    torch.add(x.tril(), x.tril(-1).mT, out=out)


def _solve_by_panels(factor: Tensor, rhs: Tensor, out: Tensor, upper: bool) -> None:
    """Substitute by panels of columns, with products alone.

    A product with the inverse of a diagonal block loses the small variances of an ill-conditioned
    factor. One step of iterative refinement restores the accuracy of substitution.
    """
    M, width = len(factor), _PANEL_WIDTH
    panels = [slice(start, min(start + width, M)) for start in range(0, M, width)]
    identity = torch.eye(width, dtype=factor.dtype, device=factor.device)
    blocks = identity.repeat(len(panels), 1, 1)
    if whole := M // width:
        diagonal = factor.unfold(0, width, width).unfold(1, width, width).diagonal()
        blocks[:whole] = diagonal.permute(2, 0, 1)
    if remainder := M % width:
        blocks[-1, :remainder, :remainder] = factor[-remainder:, -remainder:]
    blocks = blocks.triu_() if upper else blocks.tril_()
    inverses = torch.linalg.solve_triangular(blocks, identity, upper=upper)
    for panel, block, inverse in list(zip(panels, blocks, inverses, strict=True))[
        :: -1 if upper else 1
    ]:
        size, known = (
            panel.stop - panel.start,
            slice(panel.stop, M) if upper else slice(panel.start),
        )
        residual = torch.addmm(rhs[:, panel], out[:, known], factor[panel, known].T, alpha=-1)
        inverse = inverse[:size, :size].T
        solved = torch.mm(residual, inverse, out=out[:, panel])
        solved.addmm_(residual.addmm_(solved, block[:size, :size].T, alpha=-1), inverse)


def solve_rows(factor: Tensor, rhs: Tensor, out: Tensor, upper: bool = False) -> None:
    """out[r] = factor⁻¹ rhs[r] for rows [R, M], from one triangle of `factor`."""

    def run(method: str) -> None:
        if method == "panels":
            _solve_by_panels(factor, rhs, out, upper)
        else:
            torch.linalg.solve_triangular(factor, rhs.T, upper=upper, out=out.T)

    methods = ("panels", "trsm") if len(factor) > _PANEL_WIDTH else ("trsm",)
    run_fastest("solve_rows", (factor, rhs, upper), methods, run)
