"""`decode` and `merge`. They run for every layer at every step, so their host time matters."""

import json
from typing import Literal, TypeAlias, TypedDict, overload

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from typing_extensions import Unpack

from mixmla import _ops
from mixmla._cache import Cache, get_cache_tensors
from mixmla._formats import FORMATS
from mixmla._index import Index, Shard
from mixmla._library import (
    CONVERSION_ERRORS,
    any_requires_grad,
    check_tensors,
    increment_versions,
    native,
    raise_type_error,
)
from mixmla._workspace import Workspace

Query: TypeAlias = Tensor | tuple[Tensor, Tensor] | list[Tensor]

_decode = native.decode
_merge = native.merge

# An eager call passes names as ints, which tvm-ffi converts several times as fast as strings.
FORMAT_IDS: dict[str, int] = {name: native.get_format_id(name) for name in FORMATS}
INDEX_IDS: dict[str, int] = {name: id for id, name in enumerate(json.loads(native.get_indexes()))}

_EMPTY_SHAPE = (0, 0, 0, 0)
"""The output shape for an input of the wrong rank, for which the library then raises."""


class _Options(TypedDict, total=False):
    q_indptr: Tensor | None
    max_q_len: int | None
    q_scale: Tensor | None
    causal: bool
    sinks: Tensor | None
    batch_invariant: bool
    shard: Shard | None
    workspace: Workspace | None
    out: Tensor | None


@overload
def decode(
    q: Query,
    cache: Cache,
    index: Index,
    *,
    softmax_scale: float,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def decode(
    q: Query,
    cache: Cache,
    index: Index,
    *,
    softmax_scale: float,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def decode(
    q: Query,
    cache: Cache,
    index: Index,
    *,
    softmax_scale: float,
    return_lse: bool,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...
def decode(
    q: Query,
    cache: Cache,
    index: Index,
    *,
    softmax_scale: float,
    q_indptr: Tensor | None = None,
    max_q_len: int | None = None,
    q_scale: Tensor | None = None,
    causal: bool = True,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    shard: Shard | None = None,
    workspace: Workspace | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes `softmax(softmax_scale * K q) K[:, :latent_dim]` over the rows K that q may see.

    Args:
        q: `[tokens, heads, width]`, or a (latent, rope) pair; bfloat16, float16 or float8_e4m3fn.
        cache: the rows.
        index: which rows belong to which request.
        softmax_scale: the model's own, which is not `width ** -0.5`.
        q_indptr: int32 `[batch + 1]`; without it each request has `tokens / batch` query tokens.
        max_q_len: a bound on those counts. It only selects the kernel.
        q_scale: with a float8 `q`, one float32 in a tensor.
        causal: a request's queries are its last tokens. `TopK` has no mask.
        sinks: float32 `[heads]`; `exp(sink)` joins the denominator of `out`, not of `lse`.
        batch_invariant: a request's bits do not depend on the rest of the batch.
        shard: the cache holds one rank's shard of each request.
        workspace: scratch memory, for one call at a time.
        out: the output tensor.
        return_lse: also return the natural log of the softmax's denominator.

    Returns:
        `out`, `[tokens, heads, latent_dim]`, float16 for a float16 `q` and otherwise bfloat16; with
        `return_lse`, also float32 `lse`, `[tokens, heads]`. Without a visible row: 0, -inf.
    """
    if type(q) is Tensor:  # Only Dynamo traces with this type, and its check is the faster one.
        q_rope, is_tracing = None, is_dynamo_compiling()
    else:
        q, q_rope = (q, None) if isinstance(q, Tensor) else _unpack_query(q)
        is_tracing = is_compiling()
    try:
        data, format, scale = cache.data, cache.format, cache.scale
        # `any_requires_grad`, inlined to save its call.
        if is_grad_enabled() and (
            q.requires_grad
            or data.requires_grad
            or (q_rope is not None and q_rope.requires_grad)
            or (scale is not None and scale.requires_grad)
            or (q_scale is not None and q_scale.requires_grad)
            or (sinks is not None and sinks.requires_grad)
            or (out is not None and out.requires_grad)
        ):
            _check_arguments(
                q, q_rope, cache, index, shard, workspace, q_scale=q_scale, sinks=sinks, out=out
            )
        has_out, lse = out is not None, None
        if out is None or return_lse:
            shape = q.shape
            tokens, heads, _ = shape if len(shape) == 3 else _EMPTY_SHAPE[:3]
            if out is None and q.itemsize == 2:  # Omitting `dtype` saves host time.
                out = q.new_empty(tokens, heads, cache.latent_dim)
            elif out is None:
                out = q.new_empty(tokens, heads, cache.latent_dim, dtype=torch.bfloat16)
            if return_lse:
                lse = q.new_empty(tokens, heads, dtype=torch.float32)
        kind, index0, index1, index2 = index._flatten()
        rank, ranks, global_lengths = (0, 1, None) if shard is None else shard._flatten()
        buffer = None if workspace is None else workspace.buffer
        (_ops.decode if is_tracing else _decode)(
            q, q_rope,
            data, format if is_tracing else FORMAT_IDS[format], scale, cache.latent_dim,
            kind if is_tracing else INDEX_IDS[kind], index0, index1, index2,
            softmax_scale, q_indptr, max_q_len, q_scale, causal, sinks, batch_invariant,
            rank, ranks, global_lengths,
            out, lse, buffer,
        )  # fmt: skip
    except CONVERSION_ERRORS:
        others = {"q_indptr": q_indptr, "q_scale": q_scale, "sinks": sinks, "out": out}
        _check_arguments(q, q_rope, cache, index, shard, workspace, **others)
        raise
    except KeyError:
        cache.__post_init__()  # Raises for a `format` that was assigned after construction.
        raise
    if not is_tracing:
        if buffer is not None:
            increment_versions((out, buffer))
        elif has_out:
            increment_versions((out,))
    return out if lse is None else (out, lse)


def workspace_bytes(
    q: Query,
    cache: Cache,
    index: Index,
    *,
    softmax_scale: float = 1.0,
    q_indptr: Tensor | None = None,
    max_q_len: int | None = None,
    q_scale: Tensor | None = None,
    causal: bool = True,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    shard: Shard | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> int:
    """Returns the minimum `Workspace` size for `decode` with these arguments."""
    q, q_rope = (q, None) if isinstance(q, Tensor) else _unpack_query(q)
    _check_arguments(
        q, q_rope, cache, index, shard, None, q_indptr=q_indptr, q_scale=q_scale, sinks=sinks
    )
    nbytes: int = native.get_call_workspace_bytes(
        q, q_rope,
        cache.data, cache.format, cache.scale, cache.latent_dim,
        *index._flatten(),
        softmax_scale, q_indptr, max_q_len, q_scale, causal, sinks, batch_invariant,
        *((0, 1, None) if shard is None else shard._flatten()),
    )  # fmt: skip
    return nbytes


def merge(
    outs: Tensor, lses: Tensor, sinks: Tensor | None = None, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Combines results over disjoint sets of tokens into `(out, lse)` over their union.

    Args:
        outs: `[parts, tokens, heads, latent_dim]`, computed without sinks; bfloat16, float16 or
            float32, which `out` is too.
        lses: float32 `[parts, tokens, heads]`. -inf or +inf marks an empty part.
        sinks: as in `decode`.
        out: the output tensor.
    """
    if not isinstance(outs, Tensor):
        raise_type_error("outs", outs, "a tensor")
    try:
        if is_grad_enabled() and any_requires_grad(outs, lses, sinks, out):
            check_tensors({"outs": outs, "lses": lses, "sinks": sinks, "out": out})
        _, tokens, heads, columns = outs.shape if outs.ndim == 4 else _EMPTY_SHAPE
        if out is None:
            out = outs.new_empty(tokens, heads, columns)
        lse = outs.new_empty(tokens, heads, dtype=torch.float32)
        if is_compiling():
            _ops.merge(outs, lses, sinks, out, lse)
        else:
            _merge(outs, lses, sinks, out, lse)
            increment_versions((out,))
    except CONVERSION_ERRORS:
        check_tensors({"outs": outs, "lses": lses, "sinks": sinks, "out": out})
        raise
    return out, lse


def _unpack_query(q: object) -> tuple[Tensor, Tensor]:
    if isinstance(q, (tuple, list)) and len(q) == 2:
        latent, rope = q
        if isinstance(latent, Tensor) and isinstance(rope, Tensor):
            return latent, rope
    raise_type_error("q", q, "a tensor or a (latent, rope) pair of tensors")


def _check_arguments(
    q: Tensor,
    q_rope: Tensor | None,
    cache: Cache,
    index: Index,
    shard: Shard | None,
    workspace: Workspace | None,
    **others: object,
) -> None:
    if not isinstance(index, Index):
        raise_type_error("index", index, "a mixmla.Ragged, BlockTable, PageList or TopK")
    if not isinstance(shard, Shard | None):
        raise_type_error("shard", shard, "a mixmla.Shard")
    if not isinstance(workspace, Workspace | None):
        raise_type_error("workspace", workspace, "a mixmla.Workspace; see Workspace.from_tensor")
    lengths = {"shard.global_lengths": shard and shard.global_lengths}
    check_tensors(
        {"q": q, "q (rope)": q_rope, **get_cache_tensors(cache), **vars(index), **lengths, **others}
    )
