"""Context-parallel decode: each rank of a process group holds a shard of every request's cache.

Tokens are interleaved: the token at position p of a request is token p // ranks of the
shard on rank p % ranks.
"""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

import mixmla

# `merge` reads each rank's message in place, and requires this alignment.
_MESSAGE_ALIGNMENT_BYTES = 16


def local_lengths(global_lengths: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Returns the number of each request's tokens that this rank holds."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    return -((rank - global_lengths) // ranks)  # rounds up without overflowing int32


@overload
def decode(
    q: Tensor | tuple[Tensor, Tensor],
    cache: mixmla.Cache,
    index: mixmla.Index,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> Tensor: ...


@overload
def decode(
    q: Tensor | tuple[Tensor, Tensor],
    cache: mixmla.Cache,
    index: mixmla.Index,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...


def decode(
    q: Tensor | tuple[Tensor, Tensor],
    cache: mixmla.Cache,
    index: mixmla.Index,
    *,
    global_lengths: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over the shards of all ranks, by one all-gather. Every rank gets the same bits.

    All ranks of `group` call it with the same `q` and options, and their own `cache` and `index`.
    `global_lengths`, int32 [batch], counts each request's tokens on all ranks; `TopK` has no mask
    and takes none. The other arguments are those of `mixmla.decode`.
    """
    if global_lengths is not None:
        shard = mixmla.Shard(dist.get_rank(group), dist.get_world_size(group), global_lengths)
    elif isinstance(index, mixmla.TopK):
        shard = None
    else:
        raise ValueError(
            "global_lengths: got None, expected int32 [batch], to mask by global position"
        )

    local_out, local_lse = mixmla.decode(q, cache, index, shard=shard, return_lse=True, **options)
    out, lse = mixmla.merge(*_all_gather_results(local_out, local_lse, group), sinks=sinks, out=out)
    return (out, lse) if return_lse else out


def _all_gather_results(
    out: Tensor, lse: Tensor, group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """Returns every rank's `out` and `lse`, stacked. Both are sent in one message."""
    if out.numel() == 0:
        return out[None], lse[None]
    ranks = dist.get_world_size(group)
    padding = out.new_empty(-lse.nbytes % _MESSAGE_ALIGNMENT_BYTES, dtype=torch.uint8)
    message = torch.cat([part.flatten().view(torch.uint8) for part in (out, lse)] + [padding])
    received = message.new_empty(ranks, len(message))
    dist.all_gather_into_tensor(received.flatten(), message, group=group)

    outs, lses, _ = received.split([out.nbytes, lse.nbytes, padding.nbytes], dim=1)
    return (
        outs.view(out.dtype).unflatten(1, out.shape),
        lses.view(lse.dtype).unflatten(1, lse.shape),
    )
