"""The FlashMLA drop-in, called as engines call the original, against the fp64 reference."""

import math

import pytest
import torch
from support.drop_ins import (
    DEFAULT_SCALE,
    HEADS,
    assert_matches,
    make_int32,
    make_normal,
    make_paged_requests,
    make_permutation,
)

import mixmla
from mixmla import reference
from mixmla.compat import flash_mla

pytestmark = pytest.mark.usefixtures("default_device")


def assert_matches_flash_mla(expected, out, lse):
    batch, q_len, heads, _ = out.shape
    assert lse.shape == (batch, heads, q_len)
    assert lse.is_contiguous()
    lse = lse.transpose(1, 2).flatten(0, 1)
    assert torch.equal(lse == math.inf, expected.lse == -math.inf)
    assert_matches(expected, out.flatten(0, 1), lse.where(lse != math.inf, -math.inf))


@pytest.mark.parametrize(("format", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize(("q_len", "causal"), [(1, False), (2, False), (2, True)])
def test_flash_mla_dense_decode(format, dtype, q_len, causal):
    q, k_cache = (
        make_normal(4, q_len, HEADS, 576, dtype=dtype),
        make_normal(12, 64, 1, 576, dtype=dtype),
    )
    table, lengths = make_paged_requests()

    result = flash_mla.flash_mla_with_kvcache(
        q, k_cache, table, lengths, 512, *flash_mla.get_mla_metadata(), causal=causal
    )

    cache, index = mixmla.Cache(k_cache, format), mixmla.BlockTable(table, lengths)
    expected = reference.decode(
        q.flatten(0, 1), cache, index, softmax_scale=DEFAULT_SCALE, causal=causal
    )
    assert result[0].dtype == dtype
    assert_matches_flash_mla(expected, *result)


@pytest.mark.parametrize("kv_heads", [1, 3])
def test_flash_mla_batch_invariant_mode(kv_heads):
    q, k_cache = make_normal(3, 1, HEADS, 576), make_normal(150, 64, kv_heads, 576)
    table, lengths = make_permutation(150).view(3, 50), make_int32(3000, 3200, 700)

    def decode_first_request(batch):
        inputs = q[:batch], k_cache, table[:batch], lengths[:batch]
        out, lse = flash_mla.flash_mla_with_kvcache(*inputs, 512, None, enable_batch_invariant=True)
        return out[0], lse[0]

    torch.testing.assert_close(decode_first_request(3), decode_first_request(1), rtol=0, atol=0)


@pytest.mark.parametrize("kv_heads", [1, 3])
def test_flash_mla_writes_each_kv_head_group_to_out(kv_heads):
    q, k_cache = make_normal(4, 2, HEADS, 576), make_normal(12, 64, kv_heads, 576)
    table, lengths = make_paged_requests()
    out = make_normal(4, 2, HEADS, 512)

    _, lse = flash_mla.flash_mla_with_kvcache(q, k_cache, table, lengths, 512, None, out=out)

    for group, heads in enumerate(torch.arange(HEADS).chunk(kv_heads)):
        expected = reference.decode(
            q[:, :, heads].flatten(0, 1),
            mixmla.Cache(k_cache[:, :, group], "bf16"),
            mixmla.BlockTable(table, lengths),
            softmax_scale=DEFAULT_SCALE,
            causal=False,
        )
        assert_matches_flash_mla(expected, out[:, :, heads], lse[:, heads].contiguous())


@pytest.mark.parametrize("descaled", [False, True])
def test_flash_mla_dense_fp8_decode(descaled):
    q = make_normal(4, 2, HEADS, 576, dtype=torch.float8_e4m3fn)
    k_cache = make_normal(12, 64, 1, 576, dtype=torch.float8_e4m3fn)
    table, lengths = make_paged_requests()
    q_scale, k_scale = torch.tensor([[0.7], [0.3]] if descaled else [[1.0], [1.0]])
    descales = {"descale_q": q_scale, "descale_k": k_scale} if descaled else {}

    metadata = flash_mla.get_mla_metadata_dense_fp8(lengths, 2 * HEADS, 1)
    result = flash_mla.flash_mla_with_kvcache_fp8(
        q, k_cache, table, lengths, 512, *metadata, softmax_scale=0.1, causal=True, **descales
    )

    cache, index = mixmla.Cache(k_cache, "fp8", k_scale), mixmla.BlockTable(table, lengths)
    expected = reference.decode(q.flatten(0, 1), cache, index, softmax_scale=0.1, q_scale=q_scale)
    assert_matches_flash_mla(expected, *result)


@pytest.mark.parametrize("topk_length", [None, (40, 0, 7)])
def test_flash_mla_sparse_decode(topk_length):
    q = make_normal(3, 2, HEADS, 576)
    cache = mixmla.quantize(make_normal(5, 61, 576), "fp8_block")
    indices = make_permutation(3 * 2 * 40).view(3, 2, 40)
    indices[0, 1] = indices[2, 0, ::3] = -1
    sinks = torch.tensor([0.5, -math.inf, math.inf, 3, -1, 0])

    result = flash_mla.flash_mla_with_kvcache(
        q,
        cache.data[:, :, None].view(torch.float8_e4m3fn),
        None,
        None,
        512,
        *flash_mla.get_mla_metadata(),
        is_fp8_kvcache=True,
        indices=indices,
        attn_sink=sinks,
        topk_length=topk_length and make_int32(*topk_length),
    )

    for request, length in enumerate(topk_length or ()):
        indices[request, :, length:] = -1
    index = mixmla.TopK(indices.flatten(0, 1))
    expected = reference.decode(
        q.flatten(0, 1), cache, index, softmax_scale=DEFAULT_SCALE, sinks=sinks
    )
    assert_matches_flash_mla(expected, *result)


def decode_sparse(q, k_cache, indices, metadata=None):
    return flash_mla.flash_mla_with_kvcache(
        q, k_cache, None, None, 512, metadata, is_fp8_kvcache=True, indices=indices
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("heads", [HEADS, 64])
@pytest.mark.untested_kernels
def test_flash_mla_sparse_decode_skips_indices_outside_the_cache(heads, dtype):
    q = make_normal(3, 1, heads, 576)
    cache = mixmla.quantize(make_normal(5, 61, 576), "fp8_block")
    indices = make_permutation(3 * 100).view(3, 1, 100)
    indices[0, 0, :6] = make_int32(304, 305, 306, 2**31 - 1, -2, -(2**31))
    indices[1] = 305

    result = decode_sparse(q, cache.data[:, :, None].view(dtype), indices)

    index = mixmla.TopK(indices.masked_fill((indices < 0) | (indices >= 305), -1).flatten(0, 1))
    expected = reference.decode(q.flatten(0, 1), cache, index, softmax_scale=DEFAULT_SCALE)
    assert_matches_flash_mla(expected, *result)


@pytest.mark.untested_kernels  # some indices are outside the cache
def test_flash_mla_sparse_decode_compiles():
    q = make_normal(2, 1, HEADS, 576)
    k_cache = mixmla.quantize(make_normal(2, 8, 1, 576), "fp8_block").data.view(torch.int8)
    indices = make_permutation(20).view(2, 1, 10)
    compiled = torch.compile(decode_sparse, fullgraph=True, backend="aot_eager")
    result = compiled(q, k_cache, indices, flash_mla.get_mla_metadata()[0])
    torch.testing.assert_close(result, decode_sparse(q, k_cache, indices), rtol=0, atol=0)


def test_flash_mla_writes_to_a_permuted_out():
    q, k_cache = make_normal(4, 2, HEADS, 576), make_normal(12, 64, 1, 576)
    arguments = q, k_cache, *make_paged_requests(), 512, None
    out = make_normal(2, 4, HEADS, 512).transpose(0, 1)
    result = flash_mla.flash_mla_with_kvcache(*arguments, out=out)
    assert result[0] is out
    torch.testing.assert_close(result, flash_mla.flash_mla_with_kvcache(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("q_len", [1, 2])
@pytest.mark.parametrize("layout", ["permuted", "padded"])
def test_flash_mla_reads_strided_queries_and_indices(layout, q_len):
    def restride(tensor):
        if layout == "permuted":
            return tensor.transpose(0, 1).contiguous().transpose(0, 1)
        return torch.cat([tensor, tensor], dim=1)[:, :q_len]

    q, indices = make_normal(3, q_len, HEADS, 576), make_permutation(30 * q_len).view(3, q_len, 10)
    k_cache = mixmla.quantize(make_normal(8, 8, 1, 576), "fp8_block").data
    result = decode_sparse(restride(q), k_cache, restride(indices))
    torch.testing.assert_close(result, decode_sparse(q, k_cache, indices), rtol=0, atol=0)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("q_len", [1, 2])
def test_flash_mla_writes_to_a_slice_and_increments_its_version(q_len, is_compiled):
    arguments = make_normal(4, q_len, HEADS, 576), make_normal(12, 64, 1, 576)
    arguments += (*make_paged_requests(), 512, None)

    def decode_to_slice(buffer):
        return flash_mla.flash_mla_with_kvcache(*arguments, out=buffer[:, :, 1:])[1]

    if is_compiled:
        decode_to_slice = torch.compile(decode_to_slice, fullgraph=True, backend="aot_eager")
    buffer = make_normal(4, q_len, HEADS + 1, 512)
    first_head, version = buffer[:, :, 0].clone(), buffer._version
    lse = decode_to_slice(buffer)

    expected = flash_mla.flash_mla_with_kvcache(*arguments)
    torch.testing.assert_close((buffer[:, :, 1:], lse), expected, rtol=0, atol=0)
    assert torch.equal(buffer[:, :, 0], first_head)
    assert buffer._version > version


def test_flash_mla_metadata_records_its_first_call_and_stays_valid():
    q, k_cache = make_normal(4, 2, HEADS, 576), make_normal(12, 64, 1, 576)
    table, lengths = make_paged_requests()
    metadata, num_splits = flash_mla.get_mla_metadata(lengths, 2 * HEADS, 1, is_fp8_kvcache=False)
    assert (metadata, num_splits) == (flash_mla.FlashMLASchedMeta(False, None, None, None), None)

    for batch in (4, 1):
        arguments = q[:batch], k_cache, table[:batch], lengths[:batch], 512
        result = flash_mla.flash_mla_with_kvcache(*arguments, metadata, causal=True)
        expected = flash_mla.flash_mla_with_kvcache(*arguments, None, causal=True)
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        assert metadata.have_initialized
        assert metadata.config == flash_mla.FlashMLASchedMeta.Config(
            4, 2, HEADS, 64, 1, True, False, None, None, None, False
        )


def test_flash_mla_dense_fp8_metadata_is_tensors_for_graph_buffers():
    metadata, num_splits = flash_mla.get_mla_metadata_dense_fp8(make_int32(5, 9, 2), 16, 1)
    assert (metadata.dtype, metadata.shape[1]) == (torch.int32, 8)
    assert (num_splits.dtype, num_splits.shape) == (torch.int32, (4,))


@pytest.mark.parametrize(
    ("message", "make_overrides"),
    [
        ("extra_k_cache", lambda: {"extra_k_cache": make_normal(1, 64, 1, 576)}),
        ("topk_length", lambda: {"topk_length": make_int32(1, 1, 1, 1)}),
        (
            "topk_length: got shape",
            lambda: {"topk_length": make_int32(1), "indices": make_permutation(16).view(4, 2, 2)},
        ),
        ("causal", lambda: {"causal": True, "indices": make_permutation(16).view(4, 2, 2)}),
        ("indices", lambda: {"indices": make_permutation(16).view(2, 4, 2)}),
        ("block_table", lambda: {"block_table": None}),
        ("cache_seqlens", lambda: {"cache_seqlens": make_int32(1, 1)}),
        ("k_cache", lambda: {"k_cache": make_normal(12, 64, 4, 576)}),
        ("584 bytes", lambda: {"k_cache": make_normal(1, 64, 1, 584), "is_fp8_kvcache": True}),
        ("q: got shape", lambda: {"q": make_normal(8, HEADS, 576)}),
        ("latent_dim: got -1", lambda: {"head_dim_v": -1}),
        ("q: .* requires grad", lambda: {"q": make_normal(4, 2, HEADS, 576).requires_grad_()}),
        ("out: got shape", lambda: {"out": make_normal(2, 4, HEADS, 512)}),
    ],
)
def test_flash_mla_rejects_unsupported_arguments(message, make_overrides):
    table, lengths = make_paged_requests()
    arguments = {
        "q": make_normal(4, 2, HEADS, 576),
        "k_cache": make_normal(12, 64, 1, 576),
        "block_table": table,
        "cache_seqlens": lengths,
        "head_dim_v": 512,
        "tile_scheduler_metadata": None,
    }
    with pytest.raises(ValueError, match=message):
        flash_mla.flash_mla_with_kvcache(**arguments | make_overrides())
