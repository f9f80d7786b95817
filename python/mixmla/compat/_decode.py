"""`mixmla.decode` on plain tensors, without the host time of a `Cache`, an index or a view."""

from typing import TypeAlias

from torch import Tensor, bfloat16, is_grad_enabled
from torch.compiler import is_compiling

from mixmla import _ops
from mixmla._attention import FORMAT_IDS, INDEX_IDS
from mixmla._cache import Cache
from mixmla._library import CONVERSION_ERRORS, check_tensors, increment_versions, native

IndexTensors: TypeAlias = tuple[str, Tensor, Tensor | None, Tensor | None]
"""The name of an index class, and its tensors padded with None. "LenientTopK" is a `TopK` that
skips every slot outside the cache."""

_decode_batched = native.decode_batched

_INDEX_TENSORS = {
    "Ragged": ("kv_indptr",),
    "BlockTable": ("block_table", "cache_seqlens"),
    "PageList": ("kv_indptr", "kv_indices", "kv_last_page_lens"),
    "LenientTopK": ("indices",),
}


def decode_tensors(
    q: Tensor,
    data: Tensor,
    format: str,
    scale: Tensor | None,
    index: IndexTensors,
    softmax_scale: float,
    out_shape: tuple[int, ...],
    q_indptr: Tensor | None = None,
    q_scale: Tensor | None = None,
    causal: bool = True,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    max_q_len: int | None = None,
    shard: tuple[int, int, Tensor | None] = (0, 1, None),
) -> Tensor:
    """Returns `out`, or a new tensor of `out_shape`, whose last element is the cache's latent_dim.

    The first dimension of `q`, `out`, `lse` and a TopK's slots may be given as [batch, q_len]. At
    q_len 1, `lse` is then [batch, heads, 1].
    """
    kind, index0, index1, index2 = index
    rank, ranks, global_lengths = shard
    latent_dim = out_shape[-1]
    try:
        if is_grad_enabled() and (
            q.requires_grad
            or data.requires_grad
            or (scale is not None and scale.requires_grad)
            or (q_scale is not None and q_scale.requires_grad)
            or (sinks is not None and sinks.requires_grad)
            or (out is not None and out.requires_grad)
        ):
            cache = {"cache.data": data, "cache.scale": scale}
            check_tensors({"q": q, **cache, "q_scale": q_scale, "sinks": sinks, "out": out})
        if out is not None:
            result = out
        elif q.itemsize == 2:  # A `dtype` argument takes host time, and so does a tuple.
            result = q.new_empty(*out_shape)
        else:
            result = q.new_empty(*out_shape, dtype=bfloat16)
        is_tracing = is_compiling()
        (_ops.decode_batched if is_tracing else _decode_batched)(
            q, None,
            data, format if is_tracing else FORMAT_IDS[format], scale, latent_dim,
            kind if is_tracing else INDEX_IDS[kind], index0, index1, index2,
            softmax_scale, q_indptr, max_q_len, q_scale, causal, sinks, batch_invariant,
            rank, ranks, global_lengths,
            result, lse, None,
        )  # fmt: skip
    except (*CONVERSION_ERRORS, KeyError, TypeError):
        Cache(data, format, scale, latent_dim)  # Raises for an invalid argument of its own.
        others = {"q_indptr": q_indptr, "q_scale": q_scale, "sinks": sinks, "out": out}
        check_tensors(
            {"q": q, **dict(zip(_INDEX_TENSORS[kind], index[1:], strict=False)), **others}
        )
        raise
    if out is not None and not is_tracing:
        increment_versions((out,))
    return result
