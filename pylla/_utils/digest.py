"""A hash of named tensors, for file checksums and model fingerprints."""

from hashlib import sha256

import torch
from torch import Tensor


def compute_digest(named: dict[str, Tensor]) -> str:
    """SHA-256 of the tensors' names, dtypes, shapes and bytes."""
    state = sha256()
    for name, tensor in sorted(named.items()):
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            state.update(tensor.flatten().contiguous().cpu().view(torch.uint8).numpy().data)
    return state.hexdigest()
