"""Oracles and recorders for models that run in reduced precision."""

import weakref

import oracle
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pylla.kernels._precision import is_float32_reduced
from pylla.linearize import Convention, Linearizer
from pylla.linearize.factors.jacobian import cat

HALF_DTYPES = [torch.bfloat16, torch.float16]
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "convolution"}


def compute_relative_error(actual, expected):
    expected = expected.detach().cpu().double()
    return float((actual.detach().cpu().double() - expected).norm() / expected.norm())


def compute_expected_jacobian(model, x):
    """The float64 Jacobian [N, C, P]. cuDNN's recurrent layers have no gradient in eval mode."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return oracle.jacobian(model, x)[1]
    finally:
        torch.backends.cudnn.enabled = enabled


def linearize(model, x, **options):
    """The factored Jacobian and each parameter's route, under a `Convention` with `options`."""
    linearizer = Linearizer(model, convention=Convention(class_axis="all", **options))
    with linearizer.active():
        return cat(list(linearizer.jacobians(x, formed=False))), linearizer.routes


def _get_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class ProductRecorder(TorchDispatchMode):
    """Records each product's format: a dtype, or "tf32" for float32 under reduced settings."""

    def __init__(self):
        super().__init__()
        self.formats = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ in _PRODUCTS:
            is_reduced = result.dtype == torch.float32 and is_float32_reduced(result.device)
            self.formats.append("tf32" if is_reduced else result.dtype)
        return result


class MemoryRecorder(TorchDispatchMode):
    """Records the peak size of the live storages that operators have allocated."""

    def __init__(self):
        super().__init__()
        self._sizes, self.peak_bytes = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        operands = [tensor.untyped_storage() for tensor in _get_tensors((args, kwargs))]
        for tensor in _get_tensors(result):
            if not any(tensor.untyped_storage() is storage for storage in operands):
                self._sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak_bytes = max(self.peak_bytes, sum(self._sizes.values()))
        return result
