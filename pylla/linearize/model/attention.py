"""Multi-head attention in a form whose operations a `TorchFunctionMode` can intercept."""

from types import FunctionType

import torch.nn.functional as F

# The same function, less the dispatch at its top, which would hide its linear layers from a mode.
# torch 2.11 has no `redispatch_function`.
run_attention_without_dispatch = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
