"""Proving from autograd's graph that each output depends on one entry of a layer's result.

The proof holds for every row, and reads no value from the device.
"""

import re

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .batched_backward import sort_nodes

# If an operand has as many entries as the result, entry i of the result depends on its entry i and
# on no other, counting in row-major order.
_PRESERVES_ORDER = re.compile(
    "(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Alias|Clone|ToCopy|Expand|Slice|Select"
    "|Add|Sub|Rsub|Mul|Div|Neg|Abs|Pow|Sqrt|Exp|Log|Log1P|Clamp|ClampMin|ClampMax|Where|MaskedFill"
    "|Relu|LeakyRelu|Elu|Gelu|Silu|Mish|Softplus|Tanh|Hardtanh|Sigmoid|LogSigmoid"
    "|Celu|Hardsigmoid|Hardswish|Erf|Erfc|Exp2|Expm1|Reciprocal|Rsqrt|Sin|Cos|Atan|Sinh|Asinh"
    "|Maximum|Minimum)Backward\\d"
)
_PERMUTES_AXES = re.compile(r"(Permute|Transpose|T)Backward0")


def find_output_indices(outputs: Tensor, edge: GradientEdge) -> Tensor | None:
    """A meta tensor shaped as the tensor at `edge`. The storage offset of each entry is the flat
    index of the one output that depends on that entry. None if the graph does not prove this."""
    if not outputs.requires_grad:
        return None
    root = get_gradient_edge(outputs)
    layouts = {(root.node, root.output_nr): torch.empty(outputs.shape, device="meta")}
    order = sort_nodes(root.node, [edge])
    on_path = {*order, edge.node}
    for node in order:
        if _PERMUTES_AXES.fullmatch(node.name()):
            layout = node(layouts[node, 0])
        elif _PRESERVES_ORDER.fullmatch(node.name()):
            layout = layouts[node, 0]
        else:
            return None
        for child, slot in node.next_functions:
            if child in on_path:
                try:
                    operand = layout.view(child._input_metadata[slot].shape)
                except RuntimeError:  # the operand is broadcast or sliced, or no strides fit
                    return None
                if layouts.setdefault((child, slot), operand).stride() != operand.stride():
                    return None
    return layouts.get((edge.node, edge.output_nr))
