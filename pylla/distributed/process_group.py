"""All that passes between processes: tensors and JSON, over torch.distributed.

Every exchange opens with a roll call of one fixed shape. A rank that has raised answers the next
one with its error, wherever the others have got to, so that all leave together and the group stays
in step for later use.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from .communicator import ALONE, Ranks

ProcessGroup: TypeAlias = "dist.ProcessGroup | None"

_TENSOR = "__tensor__"


class Group(Ranks):
    def __init__(self, group: "dist.ProcessGroup", device: torch.device) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a torch.distributed group that this process belongs to, "
                f"such as torch.distributed.group.WORLD, got {group!r}"
            )
        self._group, self.index, self.size = group, group.rank(), group.size()
        backends = dist.get_backend_config(group)
        if "nccl" in backends and device.type == "cuda":
            self._wire = device
        elif "cpu:" in backends:
            self._wire = torch.device("cpu")
        else:
            self._wire = torch.device("cuda", torch.cuda.current_device())
        self._listening = True  # whether the others will come to another roll call

    @contextmanager
    def _talking(self) -> Iterator[None]:
        self._listening = False
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.index} lost contact with another, which has died or passed the "
                f"group's timeout. The posterior is as it was before this fit. ({error})"
            ) from error
        self._listening = True

    def _all(self, own: Tensor) -> Tensor:
        parts = own.new_empty(self.size, len(own), device=self._wire)
        dist.all_gather(list(parts), own.to(self._wire), self._group)
        return parts.cpu()

    def _roll_call(self, text: str = "", failed: bool = False) -> list[str]:
        """Each rank's text."""
        own = torch.tensor(np.frombuffer(text.encode(errors="replace"), np.uint8), device="cpu")
        with self._talking():
            status = torch.tensor([len(own), failed], device="cpu")
            lengths, failures = self._all(status).T.tolist()
            texts = [""] * self.size
            if any(lengths):
                rows = self._all(nn.functional.pad(own, (0, max(lengths) - len(own)))).numpy()
                texts = [row[:n].tobytes().decode() for row, n in zip(rows, lengths, strict=True)]
        if any(failures):
            self._listening, rank = False, failures.index(1)
            raise RuntimeError(f"the fit failed on rank {rank}, with {texts[rank]}")
        return texts

    def add(self, *tensors: Tensor) -> None:
        # One by one: nothing is copied, and tensors that are equal on each rank stay equal.
        sent = [tensor.detach().to(self._wire).contiguous() for tensor in tensors]
        self._roll_call()
        with self._talking():
            for work in [dist.all_reduce(t, group=self._group, async_op=True) for t in sent]:
                work.wait()
        for tensor, total in zip(tensors, sent, strict=True):
            tensor.detach().copy_(total)

    def gather(self, value: Any, device: torch.device | str = "cpu") -> list[Any]:
        held: list[list[Tensor]] = [[] for _ in range(self.size)]

        def describe(item: Any) -> Any:
            if isinstance(item, np.generic):
                return item.item()
            if not isinstance(item, Tensor):
                raise TypeError(f"cannot send a {type(item).__name__} without pickling it")
            copy = torch.empty(item.shape, dtype=item.dtype, device=self._wire)
            held[self.index].append(copy.copy_(item.detach()))
            return {_TENSOR: [str(item.dtype).removeprefix("torch."), list(item.shape)]}

        def decode(text: str, tensor: Any) -> Any:
            return json.loads(
                text, object_hook=lambda d: tensor(*d[_TENSOR]) if list(d) == [_TENSOR] else d
            )

        texts = self._roll_call(json.dumps(value, default=describe))
        for rank, text in enumerate(texts):
            if rank != self.index:
                specs: list[Any] = []
                decode(text, lambda *spec: specs.append(spec))  # noqa: B023
                held[rank] = [
                    torch.empty(shape, dtype=getattr(torch, dtype), device=self._wire)
                    for dtype, shape in specs
                ]
        if any(held):
            self._roll_call()  # everyone has found the memory
            with self._talking():
                for rank, tensors in enumerate(held):
                    for tensor in filter(Tensor.numel, tensors):
                        raw = tensor.view(-1).view(torch.uint8)
                        dist.broadcast(raw, group=self._group, group_src=rank)
        arrived = (tensor.to(device) for tensors in held for tensor in tensors)
        return [decode(text, lambda *_: next(arrived)) for text in texts]

    def finish(self) -> None:
        self._roll_call()
        self._listening = False

    def report(self, error: BaseException) -> None:
        """Have the others raise too."""
        if self._listening:
            with suppress(RuntimeError):
                self._roll_call(f"{type(error).__name__}: {error}", failed=True)


@contextmanager
def joined(group: ProcessGroup, model: nn.Module) -> Iterator[Ranks]:
    """Within the block, an error on one rank before `finish` is an error on all."""
    if group is None:
        yield ALONE
        return
    ranks = Group(group, next(model.parameters()).device)
    try:
        with torch.inference_mode(False):
            yield ranks if ranks.size > 1 else ALONE
    except BaseException as error:
        if ranks.size > 1:
            ranks.report(error)
        raise
