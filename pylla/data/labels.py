"""Class labels are kept on the host.

They decide which rows count, and so the shapes of a batch's tensors. Reading them from an
accelerator batch by batch would drain its queue each time.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._utils import inputs
from .._utils.transfer import HostCopy, is_asynchronous

if TYPE_CHECKING:
    from .batches import Batch

# The size of the batches whose labels share one copy to the host. Two such windows are held.
_WINDOW_BYTES = 64 << 20


def _is_label_on_device(y: Tensor) -> bool:
    return is_asynchronous(y) and not y.is_floating_point()


def move_labels_to_host(y: Tensor) -> Tensor:
    """Integer targets on the host; floating-point ones as they are."""
    return y.cpu() if _is_label_on_device(y) else y


def _enqueue_copies(batches: Iterable["Batch"]) -> Iterator[tuple[list["Batch"], HostCopy]]:
    """Windows of batches, each with the copy of its flattened labels."""
    batches = iter(batches)
    for first in batches:
        window, byte_count = [first], _count_bytes(first)
        while byte_count < _WINDOW_BYTES and (batch := next(batches, None)) is not None:
            window.append(batch)
            byte_count += _count_bytes(batch)
        yield window, HostCopy(torch.cat([batch.y.flatten() for batch in window]))


def _count_bytes(batch: "Batch") -> int:
    return batch.y.nbytes + sum(tensor.nbytes for tensor in inputs.tensors(batch.x))


def prefetch_labels(batches: Iterable["Batch"]) -> Iterator["Batch"]:
    """The batches with their integer targets on the host.

    A window's copy is enqueued before the work on the window that precedes it, so the device has
    that work to do while the host waits for the copy.
    """
    for device, group in groupby(batches, lambda b: _is_label_on_device(b.y) and b.y.device):
        if not device:
            yield from group
            continue
        windows = _enqueue_copies(group)
        current = next(windows, None)
        while current is not None:
            (window, copy), current = current, next(windows, None)
            parts = copy.get_result().split([batch.y.numel() for batch in window])
            for batch, labels in zip(window, parts, strict=True):
                yield batch._replace(y=labels.view(batch.y.shape).to(batch.y.dtype))
