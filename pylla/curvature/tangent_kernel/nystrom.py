"""The leading directions in weight space of a sample of gradients, from their kernel alone."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._utils import inputs
from ..._utils.memory import check_fits
from ..._utils.transfer import send_tensor
from ...data.batches import Batch, gather, join
from ...linearize import Along, Form, Inputs, Linearizer, Packed
from ...linearize.factors import packed
from ...linearize.tiles import parts

# Eigenvalues below this share of the largest are rounding error.
_RANK = 1e-13
# How many memory budgets' worth of factors are held, to save taking them again; and the bytes
# beyond which one budget's worth is enough.
_PANEL_BUDGETS, _PANEL_BYTES = 8, 512 << 20


Sample = Sequence[tuple[Inputs, Tensor]]


def one_output_each(linearizer: Linearizer, x: Inputs, outputs: Tensor) -> Packed:
    """The Jacobian of output `outputs[n]` of each example n, counting through its positions.

    If the examples have positions, the host reads `outputs`: pass them there to avoid a wait.
    """
    cost = linearizer.footprint(x)
    T, K = cost.rows, cost.outputs
    keep = F.one_hot(outputs.cpu() // K, T) if T > 1 else None
    outputs = send_tensor(outputs, linearizer.device)
    classes = torch.arange(K, device=outputs.device)
    along = Along(lambda _, rows: outputs[rows, None, None] % K == classes, 1, summed=True)
    tiles = linearizer.tiles(x, along, Form(packed=True), keep)
    return packed.cat(list(parts(tiles)))


def _panels(linearizer: Linearizer, sample: Sample) -> Sample:
    panels, budget = [], linearizer.memory_budget
    for x, outputs in sample:
        row = linearizer.packed_bytes(x) + sum(t[0].nbytes for t in inputs.tensors(x))
        step = max(1, max(budget, min(_PANEL_BUDGETS * budget, _PANEL_BYTES)) // row)
        for start in range(0, len(outputs), step):
            rows = slice(start, start + step)
            panels.append((inputs.take(x, rows), outputs[rows]))
    return panels


def sample_kernel(linearizer: Linearizer, sample: Sample) -> tuple[Tensor, Packed]:
    """J̃J̃ᵀ, where J̃ has one output of each example; and the last panel of J̃'s rows.

    Only two panels exist at a time; the others are taken again when needed.
    """
    panels = _panels(linearizer, sample)
    sizes = [len(outputs) for _, outputs in panels]
    M, device = sum(sizes), linearizer.device
    check_fits(32 * M**2, device, f"the kernel of {M:,} rows", "sample fewer", (M, "rows", 2))
    kernel = torch.zeros(M, M, dtype=torch.float64, device=device)
    blocks = [rows.split(sizes, 1) for rows in kernel.split(sizes)]
    for row, panel in enumerate(panels):
        held = one_output_each(linearizer, *panel)
        blocks[row][row].copy_(held.gram()[:, 0, :, 0])
        for column, other in enumerate(panels[:row]):
            blocks[row][column].copy_(held.gram(one_output_each(linearizer, *other))[:, 0, :, 0])
            blocks[column][row].copy_(blocks[row][column].T)
    inputs.check_finite(kernel, "the model's gradients")
    return kernel, held


def directions(linearizer: Linearizer, sample: Sample, rank: int) -> Tensor:
    """Orthonormal rows J̃ᵀu/√λ [K, P] for the top eigenpairs of the sample's kernel.

    K is `rank`, or the kernel's numerical rank if that is less.
    """
    P, panels = sum(linearizer.sizes.values()), _panels(linearizer, sample)
    what, grows = f"a rank-{rank} basis of {P:,} weights", (rank, "directions", 1)
    check_fits(16 * rank * P, linearizer.device, what, "lower n_eigenvalues", grows)
    kernel, held = sample_kernel(linearizer, panels)
    sizes = [len(outputs) for _, outputs in panels]
    values, vectors = (part[..., -rank:].flip(-1) for part in torch.linalg.eigh(kernel))
    if not (kept := values > _RANK * values[0]).any():
        raise ValueError("the model's gradients are zero on the whole subsample")
    # J̃ᵀu cancels down to √λ, which the model's own dtype survives only if λ is not too small.
    dtype = linearizer.dtype if values[kept][-1] > 1e-4 * values[0] else torch.float64
    weights = (vectors[:, kept] * values[kept].rsqrt()).to(dtype)[:, None].split(sizes)
    total = held.to(dtype).unpack().vjp(weights[-1])
    del held
    for panel, part in zip(panels[:-1], weights, strict=False):
        one_output_each(linearizer, *panel).to(dtype).unpack().add_vjp(part, total)
    return total


def random_outputs(linearizer: Linearizer, batches: list[Batch], seed: int) -> Sample:
    """The batches' inputs, each with one of its outputs."""
    generator, sample = torch.Generator().manual_seed(seed), []
    rows = sum(len(batch.y) for batch in batches)
    for x, y in map(join, gather(batches, lambda _: rows)):
        cost = linearizer.footprint(x)
        count = cost.rows * cost.outputs
        outputs = torch.randint(count, (len(y),), generator=generator, device="cpu")
        sample.append((x, send_tensor(outputs, linearizer.device)))
    return sample
