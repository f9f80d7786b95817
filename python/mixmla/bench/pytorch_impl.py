"""PyTorch as a peer: a bf16 cache without pages, and a request's heads as its query rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from mixmla.bench.case import SOFTMAX_SCALE, Case
from mixmla.bench.implementation import Binder, Implementation
from mixmla.bench.inputs import Inputs


def make_implementation() -> Implementation:
    return Implementation("PyTorch", ("bf16",), Case.to_ragged, _prepare)


def _prepare(inputs: Inputs) -> Iterator[Binder]:
    case = inputs.case
    attend = _attend_fused if inputs.device.type == "cpu" else _attend_unfused
    attend = partial(attend, latent_dim=case.latent_dim)

    def attend_sparse(rows: Tensor) -> Tensor:
        return attend(inputs.q, rows[inputs.top_k_slots], None)

    # Consecutive requests of equal length share one call, so nothing is padded.
    groups = [(len(list(requests)), length) for length, requests in itertools.groupby(case.lengths)]
    queries = inputs.q.view(case.batch, -1, case.row_dim).split([count for count, _ in groups])
    masks = [_make_causal_mask(inputs, length) for _, length in groups]

    def attend_dense(rows: Tensor) -> Tensor:
        keys = rows.split([count * length for count, length in groups])
        outs = [
            attend(q, group_keys.view(len(q), -1, case.row_dim), mask)
            for q, group_keys, mask in zip(queries, keys, masks, strict=True)
        ]
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    call = attend_dense if case.top_k is None else attend_sparse
    yield lambda caches: partial(call, caches["bf16"].data.flatten(0, 1))


def _make_causal_mask(inputs: Inputs, length: int) -> Tensor | None:
    """Returns the additive mask, [query tokens x heads, length]."""
    tokens = inputs.case.query_tokens
    if tokens == 1:
        return None
    mask = inputs.q.new_full((tokens, length), -math.inf).triu(length - tokens + 1)
    return mask.repeat_interleave(inputs.case.heads, dim=0)


def _attend_fused(q: Tensor, keys: Tensor, mask: Tensor | None, latent_dim: int) -> Tensor:
    # The fused CPU kernel runs only when values are as wide as keys.
    keys = keys.unsqueeze(1)
    out = torch.nn.functional.scaled_dot_product_attention(
        q.unsqueeze(1), keys, keys, attn_mask=mask, scale=SOFTMAX_SCALE
    )
    return out[..., :latent_dim]


def _attend_unfused(q: Tensor, keys: Tensor, mask: Tensor | None, latent_dim: int) -> Tensor:
    # On a GPU the fused kernel that takes rows this wide has no split-KV.
    if mask is None:
        logits = torch.baddbmm(q.new_empty(()), q, keys.mT, beta=0, alpha=SOFTMAX_SCALE)
    else:
        logits = torch.baddbmm(mask, q, keys.mT, alpha=SOFTMAX_SCALE)
    return logits.softmax(dim=-1) @ keys[..., :latent_dim]
