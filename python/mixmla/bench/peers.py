"""Other MLA kernels. Their scheduler metadata and query conversion are not timed."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from mixmla import Cache
from mixmla.bench import pytorch_impl
from mixmla.bench.case import SOFTMAX_SCALE, Case
from mixmla.bench.implementation import Binder, Call, Implementation
from mixmla.bench.inputs import Inputs

_WIDTH = (512, 64)
_LATENT_DIM = _WIDTH[0]
_FLASH_MLA_PAGE_SIZE = 64
_FLASH_MLA_HEAD_TILE = 64
_FLASHINFER_WORKSPACE_BYTES = 128 << 20
_FA3_MAX_SPLITS = 128

# FlashMLA's dense fp8 kernel exists only in vLLM's fork, which vLLM's wheel includes.
_VLLM_FLASH_MLA = "vllm.v1.attention.ops.flashmla"


def load_peer(name: str, device: torch.device) -> list[Implementation]:
    """Returns a peer's implementations. Raises ImportError if it cannot run on `device`."""
    if name == "pytorch":
        return [pytorch_impl.make_implementation()]
    is_rocm = device.type == "cuda" and torch.version.hip is not None
    if name == "aiter":
        if not is_rocm:
            raise ImportError("its kernel requires an AMD GPU")
        return make_aiter_implementations("aiter")
    if device.type != "cuda" or is_rocm or torch.cuda.get_device_capability(device) != (9, 0):
        raise ImportError("its kernel requires a Hopper GPU")
    return _HOPPER_PEERS[name]()


def _convert_to_paged_case(case: Case) -> Case | None:
    return case.to_paged() if case.width == _WIDTH and case.top_k is None else None


def _view_as_batch(inputs: Inputs, q: Tensor) -> Tensor:
    return q.view(inputs.case.batch, inputs.case.query_tokens, *q.shape[1:])


def _quantize_query(q: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `q` in e4m3, and its float32 scale."""
    scale = q.abs().max().float().reshape(1) / torch.finfo(torch.float8_e4m3fn).max
    return (q / scale).to(torch.float8_e4m3fn), scale


# FlashMLA


def _make_flash_mla(module: ModuleType, format: str) -> Implementation:
    """Returns FlashMLA's sparse kernel for fp8_block, or its dense kernel for another format."""
    kernels = {
        "bf16": _prepare_flash_mla_bf16,
        "fp8": _prepare_flash_mla_fp8,
        "fp8_block": _prepare_flash_mla_sparse,
    }
    prepare = partial(kernels[format], module)
    return Implementation("FlashMLA", (format,), partial(_convert_flash_mla_case, format), prepare)


def _load_flash_mla() -> list[Implementation]:
    try:
        module = importlib.import_module("flash_mla")
    except ImportError:
        module = importlib.import_module(_VLLM_FLASH_MLA)
    return [_make_flash_mla(module, format) for format in ("bf16", "fp8_block")]


def _load_flash_mla_fp8() -> list[Implementation]:
    return [_make_flash_mla(importlib.import_module(_VLLM_FLASH_MLA), "fp8")]


def _convert_flash_mla_case(format: str, case: Case) -> Case | None:
    if case.width != _WIDTH or (format == "fp8_block") != (case.top_k is not None):
        return None
    return replace(case.to_paged(), page_size=_FLASH_MLA_PAGE_SIZE)


def _prepare_flash_mla_bf16(module: ModuleType, inputs: Inputs) -> Iterator[Binder]:
    case, q = inputs.case, _view_as_batch(inputs, inputs.q)
    metadata = module.get_mla_metadata(inputs.lengths, case.query_tokens * case.heads, 1)
    arguments = (inputs.table, inputs.lengths, _LATENT_DIM, *metadata, SOFTMAX_SCALE)
    causal = case.query_tokens > 1

    def call(keys: Tensor) -> Tensor:
        out: Tensor = module.flash_mla_with_kvcache(q, keys, *arguments, causal=causal)[0]
        return out

    yield lambda caches: partial(call, caches["bf16"].data.unsqueeze(2))


def _prepare_flash_mla_fp8(module: ModuleType, inputs: Inputs) -> Iterator[Binder]:
    case, (q, q_scale) = inputs.case, _quantize_query(inputs.q)
    q = _view_as_batch(inputs, q)
    metadata = module.get_mla_metadata_dense_fp8(inputs.lengths, case.query_tokens * case.heads, 1)
    arguments = (inputs.table, inputs.lengths, _LATENT_DIM, *metadata, SOFTMAX_SCALE)
    causal = case.query_tokens > 1

    def call(keys: Tensor, scale: Tensor) -> Tensor:
        out: Tensor = module.flash_mla_with_kvcache_fp8(
            q, keys, *arguments, causal=causal, descale_q=q_scale, descale_k=scale
        )[0]
        return out

    def bind(caches: dict[str, Cache]) -> Call:
        cache = caches["fp8"]
        assert cache.scale is not None
        return partial(call, cache.data.unsqueeze(2), cache.scale.reshape(1))

    yield bind


def _prepare_flash_mla_sparse(module: ModuleType, inputs: Inputs) -> Iterator[Binder]:
    heads = inputs.case.heads
    padding = (0, 0, 0, -heads % _FLASH_MLA_HEAD_TILE)
    q = _view_as_batch(inputs, torch.nn.functional.pad(inputs.q, padding))
    slots = _view_as_batch(inputs, inputs.top_k_slots)
    arguments = (None, None, _LATENT_DIM, *module.get_mla_metadata(), SOFTMAX_SCALE)

    def call(keys: Tensor) -> Tensor:
        out: Tensor = module.flash_mla_with_kvcache(
            q, keys, *arguments, is_fp8_kvcache=True, indices=slots
        )[0]
        return out[:, :, :heads]

    yield lambda caches: partial(call, caches["fp8_block"].data.unsqueeze(2))


# FlashInfer


def _load_flashinfer() -> list[Implementation]:
    prepare = partial(_prepare_flashinfer, importlib.import_module("flashinfer.mla"))
    return [
        Implementation("FlashInfer", (format,), _convert_to_paged_case, partial(prepare, format))
        for format in ("bf16", "fp8")
    ]


def _load_flashinfer_fp8() -> list[Implementation]:
    module = importlib.import_module("flashinfer.mla")
    prepare = partial(_prepare_flashinfer, module, "fp8", has_fp8_query=True)
    return [Implementation("FlashInfer e4m3 q", ("fp8",), _convert_flashinfer_fp8_case, prepare)]


def _convert_flashinfer_fp8_case(case: Case) -> Case | None:
    """The limits are those that FlashInfer documents for its kernel with an e4m3 query."""
    paged_case = _convert_to_paged_case(case)
    if (
        paged_case is None
        or case.heads != 8
        or case.batch > 128
        or case.query_tokens > min(6, *case.lengths)
        or max(case.lengths) > 1 << 18
    ):
        return None
    return replace(paged_case, page_size=64)


def _prepare_flashinfer(
    module: ModuleType, format: str, inputs: Inputs, *, has_fp8_query: bool = False
) -> Iterator[Binder]:
    case, first, q = inputs.case, inputs.get_caches(format, 1)[0], inputs.q
    options: dict[str, object] = {"out": q.new_empty(len(q), case.heads, _LATENT_DIM)}
    if first.scale is not None:
        options.update(ckv_scale=float(first.scale), kpe_scale=float(first.scale))
    if has_fp8_query:
        q, q_scale = _quantize_query(q)
        options["q_scale"] = float(q_scale)
    workspace = torch.empty(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=inputs.device)
    # "specialized" raises where FlashInfer would otherwise dequantize an e4m3 query.
    wrapper = module.BatchMLAPagedAttentionWrapper(
        workspace, backend="fa3", fp8q_backend="specialized" if has_fp8_query else "auto"
    )
    wrapper.plan(
        metadata=module.MLAPlanMetadata.csr(
            inputs.q_indptr, inputs.page_indptr, inputs.pages, inputs.lengths
        ),
        num_heads=case.heads,
        head_dim_ckv=_LATENT_DIM,
        head_dim_kpe=_WIDTH[1],
        page_size=case.page_size,
        causal=has_fp8_query or case.query_tokens > 1,
        sm_scale=SOFTMAX_SCALE,
        q_data_type=q.dtype,
        kv_data_type=first.data.dtype,
    )
    yield lambda caches: partial(wrapper.run, query=q, kv_cache=caches[format].data, **options)


# FlashAttention-3


def _load_fa3() -> list[Implementation]:
    module = importlib.import_module("vllm.vllm_flash_attn")
    return [Implementation("FA3", ("bf16",), _convert_to_paged_case, partial(_prepare_fa3, module))]


def _prepare_fa3(module: ModuleType, inputs: Inputs) -> Iterator[Binder]:
    """Yields one variant per `num_splits`. FA3 takes the RoPE part as the key."""
    case = inputs.case
    q_latent, q_rope = inputs.q.split(_WIDTH, dim=-1)
    shared = {
        "max_seqlen_q": case.query_tokens,
        "max_seqlen_k": max(case.lengths),
        "cu_seqlens_q": inputs.q_indptr,
        "causal": case.query_tokens > 1,
    }

    def bind(caches: dict[str, Cache], *, num_splits: int, metadata: Tensor) -> Call:
        latent, rope = caches["bf16"].data.unsqueeze(2).split(_WIDTH, dim=-1)
        return partial(
            module.flash_attn_varlen_func,
            *(q_rope, rope, latent),
            q_v=q_latent,
            seqused_k=inputs.lengths,
            block_table=inputs.table,
            softmax_scale=SOFTMAX_SCALE,
            scheduler_metadata=metadata,
            num_splits=num_splits,
            fa_version=3,
            **shared,
        )

    for num_splits in _get_fa3_split_counts(inputs):
        metadata = module.get_scheduler_metadata(
            batch_size=case.batch,
            num_heads_q=case.heads,
            num_heads_kv=1,
            headdim=q_rope.shape[-1],
            headdim_v=_LATENT_DIM,
            cache_seqlens=inputs.lengths,
            page_size=case.page_size,
            num_splits=num_splits,
            **shared,
        )
        yield partial(bind, num_splits=num_splits, metadata=metadata)


def _get_fa3_split_counts(inputs: Inputs) -> list[int]:
    """Returns 0 (FA3's heuristic), and the split counts for 0.25 to 2 blocks per SM."""
    case = inputs.case
    blocks = case.batch * math.ceil(case.heads * case.query_tokens / 64)
    splits_per_wave = torch.cuda.get_device_properties(inputs.device).multi_processor_count / blocks
    counts = (int(splits_per_wave * waves) for waves in (0.25, 0.5, 1, 2))
    return sorted({0, *(min(max(count, 1), _FA3_MAX_SPLITS) for count in counts)})


# AITER


def make_aiter_implementations(package: str) -> list[Implementation]:
    """Omits fp8 where AITER's is e4m3fnuz, as on gfx942, since mixmla's caches are e4m3fn."""
    prepare = partial(_prepare_aiter, importlib.import_module(f"{package}.mla"))
    has_e4m3fn = importlib.import_module(package).dtypes.fp8 is torch.float8_e4m3fn
    return [
        Implementation("AITER", (format,), _convert_aiter_case, partial(prepare, format))
        for format in (("bf16", "fp8") if has_e4m3fn else ("bf16",))
    ]


def _convert_aiter_case(case: Case) -> Case | None:
    """The kernel reads pages of one token, and has variants for 16 and 128 heads."""
    if case.width != _WIDTH or case.top_k is not None or case.heads not in (16, 128):
        return None
    return case


def _prepare_aiter(module: ModuleType, format: str, inputs: Inputs) -> Iterator[Binder]:
    case, q, q_scale = inputs.case, inputs.q, None
    if format == "fp8":
        q, q_scale = _quantize_query(q)
    out = inputs.q.new_empty(len(q), case.heads, _LATENT_DIM)
    positions = torch.arange(max(case.lengths), device=inputs.device)
    slots = inputs.table[:, positions // case.page_size] * case.page_size
    slots = (slots + positions % case.page_size)[positions < inputs.lengths[:, None]].int()
    index = (inputs.q_indptr, inputs.kv_indptr, slots, torch.ones_like(inputs.lengths))

    def call(cache: Cache) -> Tensor:
        module.mla_decode_fwd(
            *(q, cache.data.view(-1, 1, 1, case.row_dim), out, *index, case.query_tokens),
            sm_scale=SOFTMAX_SCALE,
            q_scale=q_scale,
            kv_scale=cache.scale,
        )
        return out

    yield lambda caches: partial(call, caches[format])


_HOPPER_PEERS: dict[str, Callable[[], list[Implementation]]] = {
    "flashmla": _load_flash_mla,
    "flashmla-fp8": _load_flash_mla_fp8,
    "flashinfer": _load_flashinfer,
    "flashinfer-fp8": _load_flashinfer_fp8,
    "fa3": _load_fa3,
}
NAMES = ("pytorch", *_HOPPER_PEERS, "aiter")
