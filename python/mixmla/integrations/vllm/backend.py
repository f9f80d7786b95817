"""An MLA backend for vLLM. It does decode only; vLLM does absorption, prefill and cache writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer, max_decode_query_len
from vllm.v1.kv_cache_interface import AttentionSpec

import mixmla
from mixmla._cache import make_plain_cache


class MixMLABackend(MLACommonBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        # vLLM looks this name up in its own enumeration of backends.
        return "CUSTOM"

    @staticmethod
    def get_builder_cls() -> type[MixMLAMetadataBuilder]:
        return MixMLAMetadataBuilder

    @staticmethod
    def get_impl_cls() -> type[MixMLAImpl]:
        return MixMLAImpl

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


@dataclass
class MixMLADecodeMetadata(MLACommonDecodeMetadata):
    """Views of vLLM's own buffers, so a captured graph sees each step's contents."""

    q_indptr: Tensor
    max_q_len: int
    round_robin: bool


class MixMLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        # `Shard` assumes an interleave size of 1. With any other size vLLM sends one query token
        # per request, which needs no mask. The size is read here because the engine may change it
        # after it has constructed the layers.
        self._round_robin = vllm_config.parallel_config.cp_kv_cache_interleave_size == 1
        super().__init__(
            kv_cache_spec,
            layer_names,
            vllm_config,
            device,
            supports_dcp_with_varlen=self._round_robin,
        )

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec
    ) -> int:
        # `decode` reads `q_indptr` on the device, so one graph serves any query lengths.
        return int(max_decode_query_len(vllm_config))

    def _build_decode(
        self,
        *,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **_unused: object,
    ) -> MixMLADecodeMetadata:
        return MixMLADecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            q_indptr=query_start_loc_device,
            # During graph capture `max_query_len` may be 0.
            max_q_len=max(max_query_len, 1),
            round_robin=self._round_robin,
        )


class MixMLAImpl(MLACommonImpl):
    supports_dcp = True
    can_return_lse_for_decode = True
    lse_base_on_e = True

    def __init__(self, **arguments: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if arguments[name]:
                raise ValueError(f"{name}: got {arguments[name]}, expected None with mixmla")
        super().__init__(**arguments)
        # An fp8 cache is read with the 16-bit query: rounding it would only add error.
        self.supports_quant_query_input = False

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: AttentionLayer,
    ) -> tuple[Tensor, Tensor]:
        """Returns out [tokens, heads, latent_dim] and lse [tokens, heads]."""
        decode_metadata = attn_metadata.decode
        shard = None
        if decode_metadata.dcp_tot_seq_lens is not None and decode_metadata.round_robin:
            shard = mixmla.Shard(
                self.dcp_rank, self.dcp_world_size, decode_metadata.dcp_tot_seq_lens
            )

        return mixmla.decode(
            q,
            make_plain_cache("kv_cache", kv_c_and_k_pe_cache, layer._k_scale, self.kv_lora_rank),
            mixmla.BlockTable(decode_metadata.block_table, decode_metadata.seq_lens),
            softmax_scale=self.scale,
            q_indptr=decode_metadata.q_indptr,
            max_q_len=decode_metadata.max_q_len,
            shard=shard,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            return_lse=True,
        )
