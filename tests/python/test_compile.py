"""decode, append and merge under torch.compile."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mixmla

FORMATS = ["bf16", "fp16", "fp8", "mxfp4", "fp8_block"]
PAGES, PAGE_SIZE, HEADS = 8, 16, 4
INDEXES = {
    "ragged": (mixmla.Ragged, [[0, 20, 50]]),
    "block_table": (mixmla.BlockTable, [[[3, 1], [0, 7]], [20, 30]]),
    "page_list": (mixmla.PageList, [[0, 2, 4], [3, 1, 0, 7], [4, 14]]),
    "top_k": (mixmla.TopK, [[[5, -1, 17], [90, 3, 4]]]),
}


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def make_int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def make_query_and_cache(device, format, tokens=2):
    dtype = torch.float16 if format == "fp16" else torch.bfloat16
    cache = mixmla.quantize(torch.randn(PAGES, PAGE_SIZE, 576, device=device), format)
    return torch.randn(tokens, HEADS, 576, device=device).to(dtype), cache


def clone_cache(cache):
    scale = None if cache.scale is None else cache.scale.clone()
    return mixmla.Cache(cache.data.clone(), cache.format, scale)


def assert_bitwise_equal(got, expected):
    for got_tensor, expected_tensor in zip(got, expected, strict=True):
        assert got_tensor.dtype == expected_tensor.dtype
        assert torch.equal(got_tensor.view(torch.uint8), expected_tensor.view(torch.uint8))


def run_step(q, cache, index, rows, slots):
    mixmla.append(cache, rows, slots)
    out, lse = mixmla.decode(q * 2, cache, index, softmax_scale=0.1, return_lse=True)
    return mixmla.merge(torch.stack([out, out]), torch.stack([lse, lse]))


def make_step_arguments(device, format):
    q, cache = make_query_and_cache(device, format)
    index = mixmla.Ragged(make_int32([0, 20, 50], device))
    return q, cache, index, torch.randn(2, 576, device=device), make_int32([19, 49], device)


def assert_compiled_step_matches(compiled, q, cache, *rest):
    eager_cache = clone_cache(cache)
    assert_bitwise_equal(compiled(q, cache, *rest), run_step(q, eager_cache, *rest))
    assert_bitwise_equal([cache.data], [eager_cache.data])
    if cache.scale is not None:
        assert_bitwise_equal([cache.scale], [eager_cache.scale])


@pytest.mark.parametrize("format", FORMATS)
def test_a_compiled_step_appends_before_it_decodes(device, format):
    compiled = torch.compile(run_step, fullgraph=True)
    assert_compiled_step_matches(compiled, *make_step_arguments(device, format))


def test_compiled_code_reads_and_writes_e8m0_scales(device):
    q, cache, index, rows, slots = make_step_arguments(device, "mxfp4")
    data, scale = cache.data.view(torch.float4_e2m1fn_x2), cache.scale.view(torch.float8_e8m0fnu)
    typed = mixmla.Cache(data, "mxfp4", scale)
    out = torch.compile(mixmla.decode, fullgraph=True)(q, typed, index, softmax_scale=0.1)
    assert_bitwise_equal([out], [mixmla.decode(q, cache, index, softmax_scale=0.1)])
    if torch.__version__ >= "2.16":
        compiled = torch.compile(run_step, fullgraph=True)
        assert_compiled_step_matches(compiled, q, typed, index, rows, slots)
    else:
        with pytest.raises(Exception, match="expected uint8 to append"):
            torch.compile(mixmla.append, fullgraph=True)(typed, rows, slots)


def test_a_compiled_step_replays_as_a_cuda_graph(gpu):
    compiled = torch.compile(run_step, fullgraph=True, mode="reduce-overhead")
    q, cache, index, rows, slots = make_step_arguments(gpu, "fp8")
    for tensor in (cache.data, cache.scale):
        torch._dynamo.mark_static_address(tensor)
    for length in (20, 21, 22, 23):
        index.kv_indptr[1] = length
        assert_compiled_step_matches(compiled, q, cache, index, rows * length / 32, slots)


@pytest.mark.parametrize("kind", INDEXES)
def test_compiled_code_may_build_the_cache_and_the_index(device, kind):
    q, cache = make_query_and_cache(device, "mxfp4")
    index_class, values = INDEXES[kind]

    def attend(q, data, scale, *tensors):
        cache = mixmla.Cache(data, "mxfp4", scale=scale)
        return mixmla.decode(q, cache, index_class(*tensors), softmax_scale=0.1, return_lse=True)

    arguments = q, cache.data, cache.scale, *(make_int32(value, device) for value in values)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_bitwise_equal(compiled(*arguments), attend(*arguments))


def test_compiled_code_appends_to_one_layer_of_a_pool(device):
    def store(pool, rows, slots):
        mixmla.append(mixmla.Cache(pool[:, 1], "bf16"), rows, slots)

    pool = torch.zeros(PAGES, 3, PAGE_SIZE, 576, dtype=torch.bfloat16, device=device)
    torch.compile(store, fullgraph=True)(pool, pool.new_ones(1, 576), make_int32([35], device))
    assert pool.any(dim=-1).nonzero().tolist() == [[2, 1, 3]]


def test_compiled_code_takes_every_option(device):
    q, cache = make_query_and_cache(device, "fp8", tokens=3)
    index = mixmla.Ragged(make_int32([0, 20, 50], device))
    options = {
        "q_indptr": make_int32([0, 2, 3], device),
        "max_q_len": 2,
        "q_scale": torch.tensor([0.5], device=device),
        "sinks": torch.randn(HEADS, device=device),
        "batch_invariant": True,
        "shard": mixmla.Shard(1, 2, make_int32([40, 61], device)),
    }
    q = q.to(torch.float8_e4m3fn)
    workspace = mixmla.Workspace(device, mixmla.workspace_bytes(q, cache, index, **options))

    def attend(q, out):
        pair = q[..., :512], q[..., 512:]
        mixmla.decode(
            pair, cache, index, softmax_scale=0.1, workspace=workspace, out=out, **options
        )

    expected, got = torch.zeros(2, 3, HEADS, 512, dtype=torch.bfloat16, device=device)
    attend(q, expected)
    torch.compile(attend, fullgraph=True)(q, got)
    assert expected.any()
    assert_bitwise_equal([got], [expected])


def test_one_compilation_serves_every_batch_size(device):
    compiled = torch.compile(run_step, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (5, 7, 9):
        q, cache = make_query_and_cache(device, "bf16", tokens=batch)
        index = mixmla.Ragged(make_int32(range(0, 10 * batch + 1, 10), device))
        rows, slots = torch.randn(batch, 576, device=device), make_int32(range(batch), device)
        with torch.compiler.set_stance("default" if batch == 5 else "fail_on_recompile"):
            assert_compiled_step_matches(compiled, q, cache, index, rows, slots)


def test_compiled_code_raises_the_same_error_as_eager(device):
    q, cache = make_query_and_cache(device, "bf16")
    compiled = torch.compile(mixmla.decode, fullgraph=True, backend="aot_eager")
    with pytest.raises(TypeError, match="kv_indptr: got dtype int64, expected int32"):
        compiled(q, cache, mixmla.Ragged(torch.arange(3, device=device)), softmax_scale=0.1)


class OperatorRecorder(TorchDispatchMode):
    """Records the arguments with which mixmla's operators are called."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mixmla":
            self.arguments[operator] = args
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("format", FORMATS)
def test_the_operators_pass_opcheck(device, format):
    recorder = OperatorRecorder()

    def recording_backend(graph, _):
        def run(*inputs):
            with recorder:
                return graph(*inputs)

        return run

    torch.compile(run_step, fullgraph=True, backend=recording_backend)(
        *make_step_arguments(device, format)
    )
    operators = torch.ops.mixmla
    expected = {operators.append.default, operators.decode.default, operators.merge.default}
    assert set(recorder.arguments) == expected
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if format != "fp8":  # This one needs torch.allclose, which has no float8 kernel.
        checks.append("test_schema")
    for operator, arguments in recorder.arguments.items():
        results = torch.library.opcheck(operator, arguments, test_utils=checks)
        assert results == dict.fromkeys(checks, "SUCCESS")
