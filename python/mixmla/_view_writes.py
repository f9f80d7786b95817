"""Lets an operator write in place through a view that is taken inside a compiled function.

Inductor copies the whole base tensor to write through a `view(dtype)`, and in PyTorch 2.11 it
computes a wrong address for a view of an input that has a storage offset. So the traced operator
receives the base instead, with the view's layout as a list of integers, and rebuilds the view when
it runs. The layout of each view is:

    argument position, index in _DTYPES, byte offset from the base, rank, *shape, *strides
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

if TYPE_CHECKING:
    from torch._dynamo.comptime import ComptimeContext

_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


def replace_views_with_bases(context: ComptimeContext) -> None:
    """Rewrites the mixmla operator call that Dynamo has just added to its graph."""
    graph = context.graph()
    call = next(iter(reversed(graph.nodes)), None)
    if call is None or getattr(call.target, "namespace", None) != "mixmla":
        return  # A graph break ran the operator eagerly.
    arguments, layouts = list(call.args), []
    for position, view in enumerate(call.args):
        if call.target._schema.arguments[position].is_write and view is not None:
            base = arguments[position] = _find_base(view)
            if base is not view:
                with graph.inserting_before(call):
                    layouts += [position, *_trace_layout(view, base)]
    if layouts:
        call.args = (*arguments, layouts)


def rebuild_views(*operator_arguments: Any) -> list[Any]:
    """Returns the arguments that the operator had before `replace_views_with_bases`."""
    *arguments, layouts = operator_arguments
    while layouts:
        position, dtype_index, byte_offset, rank, *layouts = layouts
        shape, strides, layouts = layouts[:rank], layouts[rank : 2 * rank], layouts[2 * rank :]
        base, dtype = arguments[position], _DTYPES[dtype_index]
        offset = (base.storage_offset() * base.itemsize + byte_offset) // dtype.itemsize
        view = base.new_empty(0, dtype=dtype)
        arguments[position] = view.set_(base.untyped_storage(), offset, shape, strides)
    return arguments


def _get_value(node: Node) -> Any:
    return node.meta.get("example_value")


def _find_base(view: Node) -> Node:
    """Returns the earliest ancestor of `view` that shares its storage, or `view` itself."""
    storage = _get_value(view).untyped_storage()
    base, candidates = view, view.all_input_nodes
    while candidates:
        node = candidates.pop(0)
        tensors = [each for each in tree_leaves(_get_value(node)) if isinstance(each, Tensor)]
        if any(tensor.untyped_storage() is storage for tensor in tensors):
            candidates = node.all_input_nodes
            if isinstance(_get_value(node), Tensor):  # not the tuple of unbind or split
                base = node
    return base


def _trace_layout(view: Node, base: Node) -> list[Node | int]:
    """Adds nodes that compute the layout, since sizes and offsets may be symbolic."""
    graph, value = view.graph, _get_value(view)

    def trace_byte_offset(node: Node) -> Node:
        offset = graph.call_method("storage_offset", (node,))
        return graph.call_function(operator.mul, (offset, _get_value(node).itemsize))

    offset = graph.call_function(operator.sub, (trace_byte_offset(view), trace_byte_offset(base)))
    shape = [graph.call_method("size", (view, dim)) for dim in range(value.ndim)]
    strides = [graph.call_method("stride", (view, dim)) for dim in range(value.ndim)]
    return [_DTYPES.index(value.dtype), offset, value.ndim, *shape, *strides]
