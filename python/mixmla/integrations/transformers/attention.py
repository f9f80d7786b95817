"""Makes a model's MLA modules attend to the latent cache directly.

A stock module projects its input, applies RoPE, updates its cache, expands the whole history with
`expand_kv`, and calls the configured attention function. The first two stages differ between models
and are not changed. The cache update and the expansion are deferred to the attention function,
which skips the expansion if the absorbed form is known to compute the same result.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import find_packed_sequence_indices, sdpa_mask

import mixmla
from mixmla.integrations.transformers.cache import LatentLayer, run_outside_graph
from mixmla.integrations.transformers.patches import (
    count_kwargs_hooks,
    get_forward,
    is_defined_in,
)
from mixmla.integrations.transformers.projection import find_up_projection
from mixmla.integrations.transformers.storage import is_encodable

_IMPLEMENTATION = "mixmla"

# Each query token of a masked step reads the cache once; expansion moves about 20 times its bytes.
_MAX_ABSORBED_TOKENS = 16

_Attention = Any
"""A model's MLA module. The models share attribute names, but no base class."""


def enable(model: nn.Module, format: mixmla.Format | None = None) -> None:
    """Makes `model` decode in absorbed form, on a cache in `format` (by default, 16-bit).

    Call it again to change the format of later caches. `model.set_attn_implementation("sdpa")`
    undoes it.
    """
    modules: list[_Attention] = [
        module
        for module in model.modules()
        if hasattr(module, "expand_kv") and not hasattr(module, "indexer")
    ]
    if not modules:
        raise ValueError(
            f"model: got {type(model).__name__}, expected one of transformers' own models with "
            "dense multi-head latent attention, such as DeepSeek-V2 or V3, without "
            "trust_remote_code"
        )
    for module in modules:
        # Raises for an unsupported format or width before the model is changed.
        width = module.kv_lora_rank + module.qk_rope_head_dim
        rows = torch.zeros(1, width, dtype=torch.bfloat16, device="cpu")
        mixmla.quantize(rows, "bf16" if format is None else format, latent_dim=module.kv_lora_rank)

    for module in modules:
        if not _is_enabled(module):
            module.mixmla_replaces_flash = "flash" in (module.config._attn_implementation or "")

    for module in modules:
        if not hasattr(module, "mixmla_format"):
            module.register_forward_pre_hook(_defer_cache_update, with_kwargs=True)
        if "expand_kv" not in vars(module):
            module.expand_kv = functools.partial(_defer_expansion, module)
        module.mixmla_format = format
        module.config._attn_implementation = _IMPLEMENTATION


def _is_enabled(module: _Attention) -> bool:
    # Another model may share the configuration of an enabled one.
    return hasattr(module, "mixmla_format") and (
        module.config._attn_implementation == _IMPLEMENTATION
    )


def _is_expansion_deferred(module: _Attention) -> bool:
    """False if a patched `forward` or `expand_kv` may use the expanded keys and values."""
    return (
        _is_enabled(module)
        and getattr(module.expand_kv, "func", None) is _defer_expansion
        and is_defined_in(type(module).expand_kv, "transformers.")
        and is_defined_in(get_forward(module), "transformers.")
    )


def _defer_expansion(module: _Attention, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    if _is_expansion_deferred(module):
        return latent, rope
    keys, values = type(module).expand_kv(module, latent, rope)
    return keys, values


def _defer_cache_update(
    module: _Attention, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A pre-hook that removes the cache from `kwargs`, and passes its layer to `_run_attention`."""
    # The keyword is `past_key_values` or `cache`, depending on the version and the model.
    keyword = next((name for name, value in kwargs.items() if isinstance(value, Cache)), None)
    # mixmla has no backward pass.
    if keyword is None or torch.is_grad_enabled() or not _is_enabled(module):
        return None
    hidden_states = args[0] if args else kwargs["hidden_states"]
    layer = _get_latent_layer(module, kwargs[keyword], hidden_states)
    # Any other hook that receives `kwargs` must find the cache there.
    if layer is None or not _is_expansion_deferred(module) or count_kwargs_hooks(module) > 1:
        return None
    return args, {**kwargs, keyword: None, "mixmla_layer": layer}


def _get_latent_layer(
    module: _Attention, cache: Cache, hidden_states: Tensor
) -> LatentLayer | None:
    """Returns the module's layer of `cache` as a `LatentLayer`, or None if it must stay stock."""
    if cache.layer_class_to_replicate is not None:
        while len(cache.layers) <= module.layer_idx:
            cache.layers.append(cache.layer_class_to_replicate())
    layer: Any = cache.layers[module.layer_idx]
    format = module.mixmla_format

    if not is_encodable(hidden_states):
        unsupported = f"a {hidden_states.dtype} model on {hidden_states.device}"
    elif cache.offloading:
        unsupported = "an offloaded cache"
    elif type(layer) not in (DynamicLayer, LatentLayer):
        unsupported = f"a {type(cache).__name__} with a {type(layer).__name__}"
    elif not is_defined_in(cache.update, "transformers.") or "update" in vars(layer):
        unsupported = f"a {type(cache).__name__} with a custom update method"
    elif isinstance(layer, LatentLayer):
        return layer
    else:
        default_format: mixmla.Format = "fp16" if hidden_states.dtype == torch.float16 else "bf16"
        return LatentLayer.convert(layer, format or default_format)

    if format not in (None, "bf16", "fp16"):
        raise ValueError(
            f'format: got "{format}", expected None for {unsupported}, which mixmla cannot quantize'
        )
    return None


def _run_attention(
    module: _Attention,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    mixmla_layer: LatentLayer | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """If the expansion is deferred, `keys` and `values` are the rows' latent and RoPE parts."""
    kwargs.setdefault("output_attentions", module.config.output_attentions)
    if mixmla_layer is not None:
        if _is_decode_step(query, attention_mask, mixmla_layer, kwargs):
            out = _run_absorbed(module, query, keys, values, mixmla_layer, attention_mask, scaling)
            if out is not None:
                return out, None
        keys, values = mixmla_layer.update(keys, values)
    if _is_expansion_deferred(module):
        keys, values = type(module).expand_kv(module, keys, values)
    if attention_mask is None and getattr(module, "mixmla_replaces_flash", False):
        attention_mask = _make_packed_mask(kwargs.get("position_ids"), keys.shape[2])
    run_expanded = _run_eager if kwargs["output_attentions"] else sdpa_attention_forward
    return run_expanded(module, query, keys, values, attention_mask, scaling=scaling, **kwargs)


def _is_decode_step(
    query: Tensor, mask: Tensor | None, layer: LatentLayer, options: dict[str, Any]
) -> bool:
    """Whether a few tokens follow a history, with only options that `mixmla.decode` supports."""
    if options.get("dropout") or options.get("position_bias") is not None:
        return False
    if options["output_attentions"] or layer.get_seq_length() == 0:
        return False
    q_len = query.shape[2]
    if mask is None:
        return q_len == 1
    is_shared_by_heads = mask.ndim == 4 and mask.shape[1] == 1
    return q_len <= _MAX_ABSORBED_TOKENS and mask.dtype == torch.bool and is_shared_by_heads


@run_outside_graph
def _run_absorbed(
    module: _Attention,
    query: Tensor,
    latent: Tensor,
    rope: Tensor,
    layer: LatentLayer,
    mask: Tensor | None,
    scaling: float,
) -> Tensor | None:
    """Appends the new rows to `layer`, and attends to all of its rows.

    `query` is [batch, heads, q_len, nope_dim + rope_dim] and the result [batch, q_len, heads,
    value_dim]. Returns None, with `layer` unchanged, if `kv_b_proj` cannot be absorbed.
    """
    projection = find_up_projection(module.kv_b_proj, query.device)
    if projection is None:
        return None
    storage = layer.append(latent, rope)

    batch_size, head_count, q_len, _ = query.shape
    nope_dim = module.qk_nope_head_dim
    tokens = query.transpose(1, 2).flatten(0, 1)
    q_nope, q_rope = tokens.split_with_sizes([nope_dim, module.qk_rope_head_dim], dim=-1)
    if mask is not None:
        mask = mask.expand(batch_size, 1, q_len, storage.length)

    q_latent = projection.project_query(q_nope.transpose(0, 1)).transpose(0, 1)
    out_latent = storage.attend(q_latent, q_rope, mask, scaling)
    out = projection.project_output(out_latent.transpose(0, 1), nope_dim)
    return out.transpose(0, 1).view(batch_size, q_len, head_count, -1)


def _make_packed_mask(position_ids: Tensor | None, kv_length: int) -> Tensor | None:
    """Returns the causal mask of the sequences packed in `position_ids`, or None for only one.

    FlashAttention separates them in every call, and SDPA only in a call without a cache.
    """
    if position_ids is None or position_ids.shape[-1] != kv_length:
        return None
    sequences: Tensor | None = find_packed_sequence_indices(position_ids)
    if sequences is None:
        return None
    return (sequences[:, None, :, None] == sequences[:, None, None, :]).tril()


def _run_eager(
    module: _Attention,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Runs the model's eager attention, which returns the probabilities, on an SDPA mask."""
    if mask is None:
        q_len = query.shape[2]
        mask = query.new_ones(q_len, keys.shape[2], dtype=torch.bool)
        is_causal = q_len > 1 and kwargs.get("is_causal") is not False
        mask = mask.tril() if is_causal else mask
    if mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
    model_class = next(base for base in type(module).__mro__[::-1] if "expand_kv" in vars(base))
    run_eager = sys.modules[model_class.__module__].eager_attention_forward
    out, probs = run_eager(module, query, keys, values, mask, **kwargs)
    return out, probs


AttentionInterface.register(_IMPLEMENTATION, _run_attention)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
