"""Copies between the host and an accelerator that do not synchronise them."""

import torch
from torch import Tensor

# Device types whose operations the host only enqueues, so that reading a value blocks it.
ASYNCHRONOUS = {"cuda"}


def is_asynchronous(tensor: Tensor) -> bool:
    return tensor.device.type in ASYNCHRONOUS


def send_tensor(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor` on `device`. A copy to an accelerator does not wait for its queued work."""
    return tensor.to(device, dtype, non_blocking=device.type in ASYNCHRONOUS)


class HostCopy:
    """A copy of a tensor to the host, enqueued on the current stream of its device."""

    def __init__(self, tensor: Tensor) -> None:
        self._event = None
        self._copy = tensor.to("cpu", non_blocking=is_asynchronous(tensor))
        if tensor.is_cuda:
            self._event = torch.cuda.current_stream(tensor.device).record_event()

    def is_complete(self) -> bool:
        return self._event is None or self._event.query()

    def get_result(self) -> Tensor:
        """Blocks until the copy is complete, but not for work that was enqueued after it."""
        if self._event is not None:
            self._event.synchronize()
        return self._copy
