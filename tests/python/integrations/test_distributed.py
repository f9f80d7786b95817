"""Context-parallel decode in real process groups, against the reference on the global cache."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import mixmla
import mixmla.distributed
from mixmla import reference

# With 4 ranks: an empty request, empty shards, a query that precedes every token, and a long one.
LENGTHS = (0, 1, 2, 5, 67, 700)
Q_INDPTR = (0, 1, 3, 6, 7, 11, 15)
HEADS = 5  # An odd number of rows leaves the message unaligned until it is padded.
SCALE = 0.1


def shard_cache(global_cache, lengths):
    """Returns this rank's cache and index, and the slot in `global_cache` of each local slot."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    requests = torch.arange(len(global_cache.data)).split(LENGTHS)
    global_slots = torch.cat([slots[rank::ranks] for slots in requests])
    scale = (
        global_cache.scale[global_slots] if global_cache.format == "mxfp4" else global_cache.scale
    )
    cache = mixmla.Cache(global_cache.data[global_slots], global_cache.format, scale)
    return cache, make_ragged(mixmla.distributed.local_lengths(lengths)), global_slots


def make_ragged(lengths):
    return mixmla.Ragged(torch.nn.functional.pad(lengths, (1, 0)).cumsum(0, dtype=torch.int32))


def assert_accurate_on_every_rank(expected, out, lse):
    error = reference.error(expected, out, lse)
    assert error.acceptable, error
    first = out.clone()
    dist.broadcast(first.view(torch.uint8), src=0)
    assert torch.equal(out, first)


def check_dense(format, dtype, **options):
    lengths = torch.tensor(LENGTHS, dtype=torch.int32)
    q = torch.randn(Q_INDPTR[-1], HEADS, 576, dtype=dtype)
    global_cache = mixmla.quantize(torch.randn(sum(LENGTHS), 576, dtype=dtype), format)
    cache, index, _ = shard_cache(global_cache, lengths)
    options |= {"softmax_scale": SCALE, "q_indptr": torch.tensor(Q_INDPTR, dtype=torch.int32)}

    result = mixmla.distributed.decode(
        q, cache, index, global_lengths=lengths, return_lse=True, **options
    )

    assert_accurate_on_every_rank(
        reference.decode(q, global_cache, make_ragged(lengths), **options), *result
    )
    with pytest.raises(ValueError, match="global_lengths"):
        mixmla.distributed.decode(q, cache, index, **options)


def check_top_k():
    q = torch.randn(3, HEADS, 576, dtype=torch.bfloat16)
    global_cache = mixmla.quantize(
        torch.randn(sum(LENGTHS), 576, dtype=torch.bfloat16), "fp8_block"
    )
    cache, _, global_slots = shard_cache(global_cache, torch.tensor(LENGTHS, dtype=torch.int32))
    slots = torch.randperm(sum(LENGTHS), dtype=torch.int32)[:90].view(3, 30)
    local_slot = torch.full((sum(LENGTHS),), -1, dtype=torch.int32)
    local_slot[global_slots] = torch.arange(len(global_slots), dtype=torch.int32)
    out = torch.empty(3, HEADS, 512, dtype=torch.bfloat16)

    index = mixmla.TopK(local_slot[slots])
    assert mixmla.distributed.decode(q, cache, index, softmax_scale=SCALE, out=out) is out

    expected = reference.decode(q, global_cache, mixmla.TopK(slots), softmax_scale=SCALE)
    assert_accurate_on_every_rank(expected, out, None)
    no_tokens = mixmla.distributed.decode(q[:0], cache, mixmla.TopK(slots[:0]), softmax_scale=SCALE)
    assert no_tokens.shape == (0, HEADS, 512)


def run_rank(rank, ranks, backend, store):
    torch.set_num_threads(1)
    torch.set_default_device("cuda:0" if backend == "nccl" else "cpu")
    torch.manual_seed(0)
    dist.init_process_group(
        backend, f"file://{store}", timedelta(seconds=120), world_size=ranks, rank=rank
    )
    check_dense("bf16", torch.bfloat16)
    check_dense("fp16", torch.float16, causal=False)
    check_dense("fp8", torch.bfloat16, sinks=torch.randn(HEADS) * 3)
    check_dense("mxfp4", torch.bfloat16)
    check_top_k()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("backend", "ranks"), [("gloo", 2), ("gloo", 4), pytest.param("nccl", 1, marks=pytest.mark.gpu)]
)
def test_sharded_decode_matches_the_unsharded_reference(backend, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (ranks, backend, tmp_path / "store"), nprocs=ranks)
