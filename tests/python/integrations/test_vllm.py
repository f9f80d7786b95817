"""The backend, driven on the CPU by vLLM's own plugin loader, builder and attention layer.

vLLM's prefill and cache-write kernels need a GPU, so the tests fill the cache and only decode.
"""

import pytest
import torch

pytest.importorskip("vllm")

from transformers import DeepseekV2Config
from vllm import distributed
from vllm.config import (
    CacheConfig,
    CompilationConfig,
    DeviceConfig,
    ModelConfig,
    ParallelConfig,
    SpeculativeConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import (
    KVCacheLayout,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)
from vllm.v1.worker.utils import customize_layer_config, select_common_block_size

import mixmla
from mixmla import reference
from mixmla._cache import make_plain_cache

HEADS, NOPE, VALUE = 16, 128, 128
SCALE = 0.1
PAGE_SIZE, PAGES_PER_REQUEST = 16, 10
K_SCALE = 0.02
LAYER_NAME = "layers.0.attn"


class NoPrefill(MLAPrefillBackend):
    """A stub: vLLM's layer requires a prefill backend, and all of vLLM's need a GPU."""

    get_name = run_prefill_new_tokens = run_prefill_context_chunk = None


@pytest.fixture(scope="module")
def backend():
    load_general_plugins()
    return AttentionBackendEnum.CUSTOM.get_class()


def make_engine_config(model_directory, dtype, cache_dtype, latent, rope):
    DeepseekV2Config(
        architectures=["DeepseekV2ForCausalLM"],
        hidden_size=2048,
        num_attention_heads=HEADS,
        kv_lora_rank=latent,
        qk_rope_head_dim=rope,
    ).save_pretrained(model_directory)
    model = ModelConfig(str(model_directory), dtype=dtype, skip_tokenizer_init=True)
    return VllmConfig(
        model_config=model,
        speculative_config=SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=3,
            target_model_config=model,
            target_parallel_config=ParallelConfig(),
        ),
        cache_config=CacheConfig(block_size=PAGE_SIZE, cache_dtype=cache_dtype),
        device_config=DeviceConfig("cpu"),
        compilation_config=CompilationConfig(mode=0, custom_ops=["none"]),
    )


@pytest.fixture(scope="module")
def process_groups(tmp_path_factory):
    store = tmp_path_factory.mktemp("vllm") / "store"
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    with pytest.MonkeyPatch.context() as patch, set_current_vllm_config(config):
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.initialize_model_parallel()
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture(
    params=[
        "bfloat16-auto-512-64",
        "float16-auto-512-64",
        "bfloat16-fp8-512-64",
        "bfloat16-auto-512-0",
        "float16-fp8-256-64",
    ]
)
def engine(request, backend, process_groups, tmp_path):
    dtype, cache_dtype, *width = request.param.split("-")
    latent, rope = map(int, width)
    config = make_engine_config(tmp_path, dtype, cache_dtype, latent, rope)
    torch.manual_seed(0)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        yield Engine(backend, config, latent, rope)


class Engine:
    """One attention layer with its metadata builder, assembled as in vLLM's model runner."""

    def __init__(self, backend, config, latent, rope):
        self.backend, self.config, self.latent, self.rope = backend, config, latent, rope
        kv_b_proj = ColumnParallelLinear(latent, HEADS * (NOPE + VALUE), bias=False)
        kv_b_proj.weight.data.normal_(std=latent**-0.5)
        self.layer = MLAAttention(
            *(HEADS, SCALE, NOPE, rope, VALUE, None, latent, kv_b_proj),
            cache_config=config.cache_config,
            prefix=LAYER_NAME,
            attn_backend=backend,
            prefill_backend_cls=NoPrefill,
        )
        self.layer.process_weights_after_loading()
        self.layer._k_scale.fill_(K_SCALE)
        layer_config = self.layer.get_kv_cache_config(config)
        self.spec = customize_layer_config(backend, layer_config, LAYER_NAME).spec
        self.make_builder()

    def make_builder(self):
        self.builder = self.backend.get_builder_cls()(
            self.spec, [LAYER_NAME], self.config, torch.device("cpu")
        )

    def allocate(self, pages, layout):
        """Binds the layer to the second half of a two-layer pool. Unwritten bytes are NaN."""
        pool = torch.full((2 * pages * self.spec.page_size_bytes,), -1, dtype=torch.int8)
        strides = compute_layout_strides(self.spec, pages, 2, layout)
        placement = KVCacheTensor(len(pool), ["another", LAYER_NAME], *strides[:2])
        views = create_kv_cache_views(pool, self.spec, pages, layout, placement)
        self.layer.bind_kv_cache(views[1])
        return self.layer.kv_cache

    def store(self, rows, layout=KVCacheLayout.LBHNC):
        """Stores [requests, tokens, width] rows; returns (cache tensor, block table, values)."""
        table = torch.randperm(len(rows) * PAGES_PER_REQUEST, dtype=torch.int32)
        is_fp8 = self.spec.dtype == torch.uint8
        codes = (rows / K_SCALE).to(torch.float8_e4m3fn) if is_fp8 else rows
        kv_cache = self.allocate(len(table), layout)
        kv_cache[table] = codes.view(self.spec.dtype).view(kv_cache.shape)
        return kv_cache, table.view(len(rows), -1), codes.double() * (K_SCALE if is_fp8 else 1)

    def make_batch(self, table, lengths, q_lens, padding=0, **context_parallel):
        q_indptr = torch.tensor([0, *q_lens]).cumsum(0, dtype=torch.int32)
        return CommonAttentionMetadata(
            query_start_loc=q_indptr,
            query_start_loc_cpu=q_indptr.clone(),
            seq_lens=torch.tensor(lengths, dtype=torch.int32),
            num_reqs=len(lengths),
            num_actual_tokens=sum(q_lens) + padding,
            max_query_len=max(q_lens),
            max_seq_len=max(lengths),
            block_table_tensor=table,
            slot_mapping=torch.full((sum(q_lens) + padding,), -1),
            **context_parallel,
        )

    def build_metadata(self, *batch, **context_parallel):
        return self.builder.build(0, self.make_batch(*batch, **context_parallel))

    def make_random_rows(self, requests):
        return torch.randn(requests, PAGES_PER_REQUEST * PAGE_SIZE, self.latent + self.rope)


def compute_unabsorbed_attention(q, rows, kv_b_proj):
    """One request's attention as the model defines it, with no absorption, in fp64."""
    latent = kv_b_proj.input_size
    expanded = (rows[:, :latent] @ kv_b_proj.weight.double().T).view(len(rows), HEADS, NOPE + VALUE)
    keys = torch.cat([expanded[..., :NOPE], rows[:, None, latent:].expand(-1, HEADS, -1)], dim=-1)
    logits = torch.einsum("qhd,khd->hqk", q.double(), keys) * SCALE
    mask = torch.ones(len(q), len(rows), dtype=torch.bool).tril(len(rows) - len(q))
    probs = logits.masked_fill(~mask, -torch.inf).softmax(dim=-1)
    return torch.einsum("hqk,khd->qhd", probs, expanded[..., NOPE:]).flatten(1)


def check_layer(engine, kv_cache, values, metadata, lengths, q_lens):
    tokens = metadata.num_actual_tokens
    q = torch.randn(tokens, HEADS, NOPE + engine.rope)
    out = torch.full((tokens, HEADS * VALUE), torch.nan)

    prefill_only = torch.empty(tokens, engine.latent), torch.empty(tokens, 1, engine.rope)
    engine.layer.forward_impl(q, *prefill_only, kv_cache, metadata, output=out)

    requests = zip(q[: sum(q_lens)].split(q_lens), values, lengths, strict=True)
    expected = torch.cat(
        [
            compute_unabsorbed_attention(q, rows[:length], engine.layer.kv_b_proj)
            for q, rows, length in requests
        ]
    )
    errors = (out[: len(expected)] - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 1e-2
    assert not out[len(expected) :].any()


@pytest.mark.parametrize(
    ("lengths", "q_lens", "padding"),
    [([150, 1, 17], [1, 1, 1], 0), ([150, 4, 17], [4, 2, 3], 0), ([90, 33, 0], [2, 2, 0], 2)],
    ids=["one-token", "speculative", "graph-padding"],
)
@pytest.mark.parametrize("batch_invariant", "01")
def test_the_layer_matches_unabsorbed_attention(
    engine, lengths, q_lens, padding, batch_invariant, monkeypatch
):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", batch_invariant)
    kv_cache, table, values = engine.store(engine.make_random_rows(len(lengths)))
    metadata = engine.build_metadata(table, lengths, q_lens, padding)
    check_layer(engine, kv_cache, values, metadata, lengths, q_lens)


def test_every_cache_layout_is_read_in_place(engine):
    lengths, q_lens = [150, 17], [1, 2]
    for layout in KVCacheLayout:
        kv_cache, table, values = engine.store(engine.make_random_rows(len(lengths)), layout)
        metadata = engine.build_metadata(table, lengths, q_lens)
        check_layer(engine, kv_cache, values, metadata, lengths, q_lens)


def test_captured_metadata_reads_buffers_updated_in_place(engine):
    lengths, q_lens = [150, 4, 17], [4, 1, 1]
    kv_cache, table, values = engine.store(engine.make_random_rows(len(lengths)))
    table_buffer = torch.zeros_like(table)
    common = engine.make_batch(table_buffer, [2, 2, 2], [2, 2, 2])
    metadata = engine.builder.build_for_cudagraph_capture(common)

    # Adaptive verification moves the boundaries only on the device.
    common.query_start_loc[1:] = torch.tensor(q_lens).cumsum(0)
    common.seq_lens[:] = torch.tensor(lengths)
    table_buffer[:] = table

    assert engine.builder.get_varlen_cudagraph_max_query_len(engine.config, engine.spec) == 4
    check_layer(engine, kv_cache, values, metadata, lengths, q_lens)


@pytest.mark.parametrize(("interleave", "q_lens"), [(1, [4, 1, 2]), (PAGE_SIZE, [1, 1, 1])])
def test_merged_context_parallel_results_match_the_reference(engine, interleave, q_lens):
    ranks, lengths = 2, [301, 1, 8]
    q = torch.randn(sum(q_lens), HEADS * ranks, engine.latent + engine.rope)
    impl = engine.layer.impl
    # The engine also sets the interleave size after it has constructed the layers.
    engine.config.parallel_config.cp_kv_cache_interleave_size = interleave
    engine.make_builder()
    engine.builder.dcp_world_size = impl.dcp_world_size = ranks
    parts, shards = [], []
    for impl.dcp_rank in range(ranks):
        kv_cache, table, _ = engine.store(engine.make_random_rows(len(lengths)))
        local_lengths = get_dcp_local_seq_lens(
            torch.tensor(lengths), ranks, impl.dcp_rank, interleave
        )
        metadata = engine.build_metadata(table, lengths, q_lens, dcp_local_seq_lens=local_lengths)
        kv_cache = kv_cache.view(torch.float8_e4m3fn) if kv_cache.dtype == torch.uint8 else kv_cache
        parts.append(impl.forward_mqa(q, kv_cache, metadata, engine.layer))
        shards.append(kv_cache[table].flatten(1, 2).unflatten(1, (-1, interleave)))

    global_cache = torch.stack(shards, dim=2).flatten(1, 3)
    pages = torch.arange(len(lengths), dtype=torch.int32)[:, None]
    expected = reference.decode(
        q,
        make_plain_cache("global_cache", global_cache, engine.layer._k_scale, engine.latent),
        mixmla.BlockTable(pages, metadata.decode.dcp_tot_seq_lens),
        softmax_scale=SCALE,
        q_indptr=metadata.query_start_loc,
    )
    outs, lses = zip(*parts, strict=True)
    error = reference.error(expected, *mixmla.merge(torch.stack(outs), torch.stack(lses)))
    assert error.acceptable, error


@pytest.mark.parametrize(
    ("changes", "accepted"),
    [
        ({}, True),
        ({"kv_cache_dtype": "fp8", "block_size": 1, "head_size": 320}, True),
        ({"head_size": 512}, True),
        ({"use_dcp": True, "use_batch_invariant": True}, True),
        ({"use_adaptive_verification": True}, True),
        ({"device_capability": DeviceCapability(7, 5)}, False),
        ({"kv_cache_dtype": "fp8_e5m2"}, False),
        ({"use_sparse": True}, False),
        ({"has_sink": True}, False),
        ({"kv_cache_dtype": "fp8_ds_mla"}, False),
        ({"kv_cache_dtype": "mxfp4_mla"}, False),
        ({"head_size": 288}, False),
        ({"has_sliding_window": True}, False),
        ({"use_non_causal": True}, False),
    ],
)
def test_vllm_accepts_the_configurations_that_work(backend, changes, accepted):
    selector = AttentionSelectorConfig(576, torch.bfloat16, "auto", 64, use_mla=True)
    settings = selector._asdict() | {"device_capability": DeviceCapability(9, 0)} | changes
    assert (backend.validate_configuration(**settings) == []) == accepted


@pytest.mark.parametrize("block_size", [1, 16, 48, 1024])
def test_the_model_runner_does_not_split_blocks(backend, block_size):
    assert select_common_block_size(block_size, [backend]) == block_size
