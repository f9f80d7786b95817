"""The default GPU workspace with CUDA graphs, memory pools, torch.compile and many streams."""

import ctypes
import gc
import subprocess
import sys

import pytest
import torch

import mixmla

MIB = 1 << 20


def make_decode(device, **options):
    """Returns a call on one request that is split over many SMs. Every output element is 1."""
    cache = mixmla.Cache(torch.ones(4096, 576, dtype=torch.bfloat16, device=device), "bf16")
    index = mixmla.Ragged(torch.tensor([0, 4096], dtype=torch.int32, device=device))
    q = cache.data.new_zeros(1, 16, 576)
    return lambda out=None: mixmla.decode(q, cache, index, softmax_scale=1.0, out=out, **options)


def count_allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


def measure_used_bytes():
    """Returns the device memory in use, including the library's own but not PyTorch's cache."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def capture_calls(decode, outs, **arguments):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **arguments):
        for out in outs:
            decode(out)
    return graph


def assert_replay_is_correct(graph, outs):
    for out in outs:
        out.zero_()
    graph.replay()
    assert (torch.stack(outs) == 1).all()


def test_default_stream_does_not_use_the_torch_allocator(gpu):
    decode = make_decode(gpu)
    out = decode()
    before = count_allocations()
    decode(out.zero_())
    assert count_allocations() == before
    assert (out == 1).all()


def test_short_lived_streams_retain_under_100_mib(gpu):
    decode = make_decode(gpu)
    outs = decode().new_zeros(100, 1, 16, 512)
    streams = [torch.cuda.Stream() for _ in outs]
    used, allocated = measure_used_bytes(), torch.cuda.memory_allocated()
    for stream, out in zip(streams, outs, strict=True):
        with torch.cuda.stream(stream):
            decode(out)
    assert torch.cuda.memory_allocated() == allocated
    assert measure_used_bytes() - used < 100 * MIB
    assert (outs == 1).all()


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_pool_handle_is_reusable_after_its_graph_is_deleted(gpu, batch_invariant):
    decode = make_decode(gpu, batch_invariant=batch_invariant)
    outs = [decode()]
    pool = torch.cuda.graph_pool_handle()
    for _ in range(3):
        graph = capture_calls(decode, outs, pool=pool)
        assert_replay_is_correct(graph, outs)
        del graph
        gc.collect()


def test_graphs_keep_their_workspaces_while_others_are_deleted(gpu):
    decode = make_decode(gpu)
    outs = [decode() for _ in range(3)]
    allocated = torch.cuda.memory_allocated()
    graphs = [capture_calls(decode, outs) for _ in range(4)]
    del graphs[::2]
    graphs += [capture_calls(decode, outs) for _ in range(2)]
    torch.cuda.empty_cache()
    poison = torch.full((64 * MIB,), 0xFF, dtype=torch.uint8, device=gpu)
    for graph in graphs:
        assert_replay_is_correct(graph, outs)
    assert (poison == 0xFF).all()
    del graphs, graph, poison
    assert torch.cuda.memory_allocated() <= allocated


def test_deleted_graphs_release_their_counters(gpu):
    decode = make_decode(gpu)
    outs = [decode()]

    def capture_and_delete(graph_count):
        for _ in range(graph_count):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin()
                decode(outs[0])
                graph.capture_end()
            assert_replay_is_correct(graph, outs)
            del graph
            torch.cuda.empty_cache()
        return measure_used_bytes()

    stream = torch.cuda.Stream()
    used = capture_and_delete(8)
    assert capture_and_delete(512) - used < 8 * MIB  # 16 MiB if none were reused


def test_graph_zeroes_the_counters_once(gpu):
    """A memset between two calls would prevent their overlap by PDL."""
    decode = make_decode(gpu)
    outs = [decode() for _ in range(3)]
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        for out in outs:
            decode(out)
    node_count = ctypes.c_size_t()
    handle = ctypes.c_void_p(graph.raw_cuda_graph())
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(node_count)) == 0
    assert node_count.value == len(outs) + 1
    assert_replay_is_correct(graph, outs)


def test_custom_op_compiles_with_reduce_overhead(gpu):
    cache = mixmla.Cache(torch.ones(4096, 576, dtype=torch.bfloat16, device=gpu), "bf16")
    index = mixmla.Ragged(torch.tensor([0, 4096], dtype=torch.int32, device=gpu))

    @torch.library.custom_op("mixmla_tests::attend", mutates_args=())
    def attend(q: torch.Tensor) -> torch.Tensor:
        return mixmla.decode(q, cache, index, softmax_scale=1.0)

    attend.register_fake(lambda q: q.new_empty(*q.shape[:2], 512))
    compiled = torch.compile(lambda q: attend(q * 2) + 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warm-up, capture and two replays
        assert (compiled(cache.data.new_zeros(1, 16, 576)) == 2).all()


NEW_THREAD_PROGRAM = """
import sys, threading, torch, mixmla
device = torch.device("cuda", int(sys.argv[1]))
torch.cuda.set_device(device)
cache = mixmla.Cache(torch.ones(64, 64, 576, dtype=torch.bfloat16, device=device), "bf16")
index = mixmla.Ragged(torch.tensor([0, 4096], dtype=torch.int32, device=device))
q, out = cache.data.new_zeros(1, 128, 576), cache.data.new_zeros(1, 128, 512)
decode = lambda: mixmla.decode(q, cache, index, softmax_scale=1.0, out=out)
thread = threading.Thread(target=lambda: (decode(), decode()))
thread.start()
thread.join()
assert (out == 1).all()
print(*[i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)])
"""


def test_new_thread_creates_no_context_on_another_gpu(gpu):
    last_device = str(torch.cuda.device_count() - 1)
    command = [sys.executable, "-c", NEW_THREAD_PROGRAM, last_device]
    assert subprocess.check_output(command, text=True).split() == [last_device]
