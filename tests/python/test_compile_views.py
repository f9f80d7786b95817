"""Compiled calls that write through a view taken inside the compiled function."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import mixmla

E4M3, E8M0, E2M1 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
PAGES, PAGE_SIZE = 8, 16

requires_e8m0_writes = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="Inductor cannot write e8m0"
)


def view_whole_pool(pool, scale):
    return mixmla.Cache(pool.view(E4M3).view(-1, 576), "fp8", scale)


def view_layer_as_fp8(pool, scale):
    return mixmla.Cache(pool[:, 1].view(E4M3)[..., :576], "fp8", scale)


def view_unbound_layer_as_bf16(pool, scale):
    return mixmla.Cache(pool.view(torch.bfloat16).unbind(1)[1], "bf16")


def view_layer_without_dtype_change(pool, scale):
    return mixmla.Cache(pool[:, 1, :, :656], "fp8_block")


def view_inline_scales(pool, scale):
    return mixmla.Cache(pool[:, 1, :, :288].view(E2M1), "mxfp4", pool[:, 1, :, 288:306])


def view_inline_e8m0_scales(pool, scale):
    return mixmla.Cache(pool[:, 1, :, :288], "mxfp4", pool[:, 1, :, 288:306].view(E8M0))


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def assert_no_kernel_is_generated(source):
    """Any copy of a tensor would be a generated kernel or an ATen call."""
    body = source[source.index("def call(") :].split("return (")[0]
    statements = [line for line in body.splitlines() if not line.lstrip().startswith("#")]
    copies = ("cpp_fused", "triton_", "copy_(", "copy_.", "clone")
    assert [line for line in statements if any(name in line for name in copies)] == []


@pytest.mark.parametrize(
    "make_cache",
    [
        view_whole_pool,
        view_layer_as_fp8,
        view_unbound_layer_as_bf16,
        view_layer_without_dtype_change,
        view_inline_scales,
        pytest.param(view_inline_e8m0_scales, marks=requires_e8m0_writes),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_append_writes_in_place(device, make_cache, dynamic):
    def append_rows(pool, scale, rows, slots):
        mixmla.append(make_cache(pool, scale), rows, slots)

    shape = (3, PAGES, 2, PAGE_SIZE, 1152)
    pools = torch.zeros(shape, dtype=torch.uint8, device=device)
    expected = pools.clone()
    scale, slots = torch.ones(1, device=device), torch.tensor([35, 100], device=device)
    rows = torch.randn(2, 576, device=device)
    compiled = torch.compile(append_rows, fullgraph=True, dynamic=dynamic)

    # The two pools have different storage offsets, neither of them 0.
    _, (source,) = run_and_get_code(compiled, pools[1], scale, rows, slots)
    compiled(pools[2], scale, rows, slots)
    for pool in expected[1:]:
        append_rows(pool, scale, rows, slots)
    assert expected.any()
    assert torch.equal(pools, expected)
    assert_no_kernel_is_generated(source)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("inference_mode", [False, True])
def test_decode_reads_the_appended_row_and_writes_through_a_view(device, backend, inference_mode):
    def run_step(pool, buffer, q, rows, slots, kv_indptr):
        cache = mixmla.Cache(pool.view(torch.bfloat16), "bf16")
        mixmla.append(cache, rows, slots)
        out = buffer[1].view(torch.bfloat16)
        mixmla.decode(q, cache, mixmla.Ragged(kv_indptr), softmax_scale=1.0, out=out)

    with torch.inference_mode(inference_mode):
        pool = torch.zeros(2, 1152, dtype=torch.uint8, device=device)
        buffer = pool.new_zeros(2, 1, 4, 1024)
        q = pool.new_zeros(1, 4, 576, dtype=torch.bfloat16)
        kv_indptr = torch.tensor([0, 2], dtype=torch.int32, device=device)
        arguments = q, q.new_full((1, 576), 6), kv_indptr.new_ones(1), kv_indptr
        torch.compile(run_step, fullgraph=True, backend=backend)(pool, buffer, *arguments)
        assert not buffer[0].any()
        assert (buffer[1].view(torch.bfloat16) == 3).all()
