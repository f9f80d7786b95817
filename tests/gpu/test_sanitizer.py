"""Small calls that cover every code path, to run under compute-sanitizer.

All but the library's own work is done on the CPU. Without PyTorch's caching allocator each tensor
is then an allocation of its exact size, and no cache has an unused page.
"""

import pytest
import torch
from support.caches import encode_to_bytes, read_cache_bytes
from support.cases import FORMATS, INDEXES, Case, get_worker_count
from support.checks import assert_accurate, assert_same
from support.indexes import make_int32
from support.invalid_indexes import INVALID_REQUEST, iterate_invalid_problems
from support.problems import make_normal, make_random_problem, make_random_rows

import mixmla
from mixmla import reference

CPU = torch.device("cpu")

# More requests than there are blocks, so that a block processes several work tiles.
MANY_LENGTHS = (33, 0, 1) * 50

CASES = [
    # MMA kernel: tensors that end in the middle of a tile, then split requests.
    Case("bf16", "ragged", (1,), heads=3, page_size=1),
    Case("mxfp4", "top_k", (1,), heads=3, page_size=1, latent_dim=256, rope_dim=32),
    Case("bf16", "block_table", (300, 0, 5)),
    Case("fp16", "page_list", (70, 33), heads=20, page_size=1, rope_dim=0),
    Case("fp8", "block_table", (0, 400), q_lens=2, q_type="e4m3", sinks=True),
    Case("fp8", "page_list", (300,), page_size=16, batch_invariant=True),
    Case("mxfp4", "block_table", (300, 0, 5)),
    Case("mxfp4", "ragged", (70, 33), page_size=1, q_lens=(2, 1), padding_tokens=1),
    Case("fp8_block", "top_k", (100, 7), page_size=1),
    Case("fp8", "ragged", MANY_LENGTHS, heads=2, page_size=1),
    Case("bf16", "block_table", (1200,) + (200,) * 140, heads=2, batch_invariant=True),
    # WGMMA kernel, likewise.
    Case("bf16", "ragged", (1,), heads=65, page_size=1),
    Case("bf16", "top_k", (70,), heads=40, page_size=1, latent_dim=256, rope_dim=32),
    Case("mxfp4", "ragged", (130,), heads=40, page_size=1, latent_dim=256, rope_dim=32),
    Case("mxfp4", "block_table", (130,), heads=20, rope_dim=0, q_type="fp16"),
    Case("bf16", "block_table", (200, 0), heads=64),
    Case("fp8", "page_list", (200, 5), heads=16, q_lens=4, page_size=16),
    Case("mxfp4", "block_table", (130,), heads=128, batch_invariant=True),
    Case("fp8_block", "top_k", (130,), heads=65, page_size=1),
    Case("fp16", "page_list", MANY_LENGTHS, heads=66, page_size=16),
    # The fp32 fallback of each kernel.
    pytest.param(
        Case("mxfp4", "block_table", (70, 5), heads=2, cache_exponent=60, q_exponent=-60),
        marks=pytest.mark.untested_kernels,
    ),
    pytest.param(
        Case("fp8_block", "ragged", (70, 5), heads=17, cache_exponent=60, q_exponent=-60),
        marks=pytest.mark.untested_kernels,
    ),
]


def copy_to_gpu(problem):
    return problem.map_tensors(torch.Tensor.cuda)


def decode_on_gpu(problem):
    return [part.cpu() for part in copy_to_gpu(problem).call_decode()]


@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: f"{case.format}-{case.index}-{case.heads}heads"
)
def test_decode(gpu, case):
    problem = make_random_problem(case.replace(unused_pages=False), CPU)
    problem.assert_accurate(decode_on_gpu(problem))


@pytest.mark.parametrize(
    ("format", "heads", "tokens_per_block", "page_size"),
    [
        ("mxfp4", 16, 320, 64),
        ("bf16", 16, 128, 64),
        ("bf16", 64, 256, 64),
        ("fp8", 128, 192, 64),
        ("fp8", 128, 192, 1),  # Each block of a cluster then multicasts to the other.
    ],
)
def test_decode_refills_its_pipeline(gpu, format, heads, tokens_per_block, page_size):
    """Each block processes more tiles than its pipeline has stages."""
    lengths = (tokens_per_block * get_worker_count(gpu),)
    case = Case(format, lengths=lengths, heads=heads, page_size=page_size, unused_pages=False)
    problem = make_random_problem(case, CPU)
    problem.assert_accurate(decode_on_gpu(problem))


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_append_and_gather(gpu, format):
    rows = make_random_rows(5, 576, CPU).bfloat16()
    cache = mixmla.quantize(rows.cuda(), format)
    slots = make_int32([4, -1, 5, -2, 2**31 - 1], gpu)
    mixmla.append(cache, rows.flip(0).cuda(), slots)
    assert_same(read_cache_bytes(cache), encode_to_bytes(rows, format), "[slots, bytes]")
    gathered = mixmla.gather(cache, slots).cpu()
    assert gathered[0].any() and not gathered[1].any() and gathered[2:].isnan().all()


def test_merge(gpu):
    parts = (
        make_normal((3, 1, 3, 512), CPU).bfloat16(),
        make_normal((3, 1, 3), CPU),
        make_normal((3,), CPU),
    )
    result = mixmla.merge(*(part.cuda() for part in parts))
    assert_accurate(reference.merge(*parts), *(part.cpu() for part in result), "merge")


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize(("format", "heads"), [("mxfp4", 16), ("bf16", 64)])
def test_index_out_of_range(gpu, format, heads, index):
    for description, problem in iterate_invalid_problems(Case(format, index, heads=heads), CPU):
        out, _ = decode_on_gpu(problem)
        assert out[INVALID_REQUEST].isnan().all() and (out[0] == 1).all(), description


@pytest.mark.parametrize("index", ["ragged", "page_list"])
@pytest.mark.parametrize("heads", [16, 64])
def test_indptr_out_of_range_and_order(gpu, index, heads):
    """The result is unspecified, but accesses must stay in bounds and the workspace usable."""
    case = Case("fp8", index, (70, 130, 5), heads, q_lens=(1, 1, 1), unused_pages=False)
    problem = make_random_problem(case, CPU)
    workspace = mixmla.Workspace(gpu)
    for indptr in ([3, 0, 2, 1], [0, 3, 0, 3], [3, 3, 3, 3], [-(2**31), 2**31 - 1, -1, 2]):
        invalid = copy_to_gpu(problem)
        invalid.index_tensors[0] = make_int32(indptr, gpu)
        invalid.call_decode(workspace=workspace)
        copy_to_gpu(problem).call_decode(workspace=workspace, q_indptr=make_int32(indptr, gpu))
    problem.assert_accurate(
        [part.cpu() for part in copy_to_gpu(problem).call_decode(workspace=workspace)]
    )
