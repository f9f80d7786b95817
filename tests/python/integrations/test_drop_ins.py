"""Every drop-in in one CUDA graph, and vLLM's mxfp4_mla rows."""

import pytest
import torch
from support.drop_ins import (
    HEADS,
    assert_matches,
    make_aiter_arguments,
    make_int32,
    make_leaderboard_input,
    make_normal,
    make_paged_requests,
)

import mixmla
from mixmla import reference
from mixmla.compat import aiter, flash_mla, gpumode

pytestmark = pytest.mark.usefixtures("default_device")


def test_mxfp4_rows_with_inline_scales_are_read_in_place():
    """The example in docs/vllm.md."""
    q, index = make_normal(1, HEADS, 512), mixmla.Ragged(make_int32(3, 200))
    separate = mixmla.quantize(make_normal(4, 64, 512), "mxfp4")
    buffer = torch.cat([separate.data, separate.scale], dim=-1)
    assert buffer.shape[-1] == 272
    cache = mixmla.Cache(buffer[..., :256], "mxfp4", scale=buffer[..., 256:])
    out = mixmla.decode(q, cache, index, softmax_scale=0.1)
    assert_matches(reference.decode(q, separate, index, softmax_scale=0.1), out)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")], ids=["cuda"])
def test_graph_replay_reads_updated_lengths():
    data, _ = make_leaderboard_input()
    arguments = make_aiter_arguments()
    q, k_cache = make_normal(4, 2, HEADS, 576), make_normal(12, 64, 1, 576)
    table, lengths = make_paged_requests()

    def run():
        metadata = flash_mla.get_mla_metadata(lengths, 2 * HEADS, 1)
        return [
            gpumode.custom_kernel(data),
            aiter.mla_decode_fwd(**arguments)[0].clone(),
            *flash_mla.flash_mla_with_kvcache(q, k_cache, table, lengths, 512, *metadata),
        ]

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    data[3][1] = arguments["kv_indptr"][1] = lengths[1] = 9
    graph.replay()

    for replayed, eager in zip(captured, run(), strict=True):
        assert torch.equal(replayed, eager)
