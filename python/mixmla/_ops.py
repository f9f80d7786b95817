"""The library's functions as PyTorch operators, used only under torch.compile.

Each operator takes the arguments of the native function and writes to tensors that it is given,
so its fake implementation is empty.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from mixmla._library import increment_versions, native
from mixmla._view_writes import rebuild_views, replace_views_with_bases

_INDUCTOR_WRITES_E8M0 = torch.__version__ >= "2.16"

_library = torch.library.Library("mixmla", "DEF")


def _is_e8m0(argument: object) -> TypeGuard[Tensor]:
    return isinstance(argument, Tensor) and argument.dtype is torch.float8_e8m0fnu


def _define_operator(name: str, parameters: str) -> Callable[..., None]:
    """Registers `native.<name>` as an operator, and returns a function for Dynamo to trace."""
    schema = f"{name}({parameters}, SymInt[]? view_layouts=None) -> ()"
    _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    operator: torch._ops.OpOverload = getattr(torch.ops.mixmla, name).default
    *native_parameters, _ = operator._schema.arguments
    output_positions = [i for i, parameter in enumerate(native_parameters) if parameter.is_write]
    function = getattr(native, name)

    def run_native(*arguments: Any) -> None:
        has_layouts = len(arguments) > len(native_parameters)
        function(*(rebuild_views(*arguments) if has_layouts else arguments))
        increment_versions([arguments[i] for i in output_positions if arguments[i] is not None])

    def trace_call(*arguments: Any) -> None:
        from torch._dynamo.comptime import comptime  # A top-level import would take seconds.

        # Older versions of Inductor reject any e8m0 argument of an operator that writes.
        operator(*[each.view(torch.uint8) if _is_e8m0(each) else each for each in arguments])
        comptime(replace_views_with_bases)

    _library.impl(name, run_native, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mixmla::{name}", lambda *_: None, lib=_library)
    return trace_call


_OUTPUT = "Tensor(a!) out, Tensor(b!)? lse"
_DECODE_PARAMETERS = (
    "Tensor q, Tensor? q_rope, Tensor data, str format, Tensor? scale, int latent_dim, "
    "str index, Tensor index0, Tensor? index1, Tensor? index2, "
    "float softmax_scale, Tensor? q_indptr, SymInt? max_q_len, Tensor? q_scale, bool causal, "
    "Tensor? sinks, bool batch_invariant, int rank, int ranks, Tensor? global_lengths, "
    f"{_OUTPUT}, Tensor(c!)? workspace"
)

decode = _define_operator("decode", _DECODE_PARAMETERS)
decode_batched = _define_operator("decode_batched", _DECODE_PARAMETERS)
_append = _define_operator(
    "append",
    "Tensor(a!) data, str format, Tensor(b!)? scale, int latent_dim, Tensor rows, Tensor slots",
)
merge = _define_operator("merge", f"Tensor outs, Tensor lses, Tensor? sinks, {_OUTPUT}")


def append(data: Tensor, format: str, scale: Tensor | None, *arguments: object) -> None:
    if _is_e8m0(scale) and not _INDUCTOR_WRITES_E8M0:
        raise TypeError(
            "cache.scale: got dtype float8_e8m0fnu, expected uint8 to append under torch.compile "
            "before PyTorch 2.16; take the uint8 view outside the compiled function"
        )
    _append(data, format, scale, *arguments)
