"""Tests for the simulated HIP back end, in addition to the `device` tests of tests/python.

tests/hip/run passes this file to pytest. Its name keeps it out of every other run.
"""

import ctypes
import math
import os
import subprocess
import sys

import pytest
import torch
from support.analytic import assert_output, make_analytic_problem, make_rows
from support.cases import FORMATS, Case
from support.checks import assert_same_results
from support.problems import check_decode, make_random_problem
from test_memory import test_gpu_returns_nan_only_for_the_request_out_of_range  # noqa: F401
from triton._C.libtriton import amd, gluon_ir, ir
from triton.experimental.gluon import language as gl

CU_COUNT = int(os.environ["MIXMLA_SIMULATOR_CUS"])
TILE_TOKENS = 128
WORK_ITEM_TOKENS = 1 << 14


@pytest.fixture
def gpu():
    """The simulator's tensors are in host memory."""
    return torch.device("cpu")


def get_triton_coordinates(layout, shape):
    """Returns the row and the column of each [lane, element] in Triton's `layout`."""
    context = ir.context()
    ir.load_dialects(context)
    amd.load_dialects(context)
    builder = gluon_ir.GluonOpBuilder(context)
    linear = builder.to_linear_layout(layout._to_ir(builder), shape)
    coordinates = torch.zeros(1, 2, dtype=torch.int64)
    for basis in (*linear.reg_bases, *linear.lane_bases):
        coordinates = torch.cat([coordinates, coordinates ^ torch.tensor(basis)])
    return coordinates.view(64, -1, 2).unbind(-1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("cdna_version", "depth"), [(3, 16), (4, 32)])
def test_mfma_layouts_are_those_of_triton(cdna_version, depth, dtype):
    result_layout = gl.amd.AMDMFMALayout(cdna_version, [16, 16, depth], False, [1, 1])
    a_layout, b_layout = (gl.DotOperandLayout(i, result_layout, depth // 4) for i in (0, 1))
    generator = torch.Generator().manual_seed(0)
    a, b, c = (
        torch.randint(-99, 99, shape, generator=generator).float()
        for shape in ((16, depth), (depth, 16), (16, 16))
    )
    result_coordinates = get_triton_coordinates(result_layout, [16, 16])
    registers = (
        a[get_triton_coordinates(a_layout, [16, depth])].to(dtype).contiguous(),
        b[get_triton_coordinates(b_layout, [depth, 16])].to(dtype).contiguous(),
        c[result_coordinates].contiguous(),
    )
    ctypes.CDLL(os.environ["MIXMLA_MFMA_PROBE"]).run_mfma(
        dtype == torch.float16,
        depth // 4,
        *(ctypes.c_void_p(tensor.data_ptr()) for tensor in registers),
    )
    assert torch.equal(registers[2], (a @ b + c)[result_coordinates])


@pytest.mark.parametrize(("heads", "latent_dim"), [(16, 512), (3, 256)])
def test_split_counts(gpu, heads, latent_dim):
    """Each tile of a single request is a split; the combine's layout depends on their count."""
    case = Case("bf16", heads=heads, latent_dim=latent_dim, logit_std=4.0, sinks=True)
    for split_count in (2, 3, 5, 8, 9, 17, 33, 64, 65, 129, 256, 257, 304):
        if split_count <= CU_COUNT:
            check_decode(case.replace(lengths=(split_count * TILE_TOKENS - 5,)), gpu)


@pytest.mark.parametrize("format", FORMATS)
def test_splits_of_several_work_items(gpu, format):
    """The first request is unsplit, and the second has splits. All are above WORK_ITEM_TOKENS."""
    length = WORK_ITEM_TOKENS + 300
    case = Case(format, lengths=(length, length * (CU_COUNT - 1)), heads=9, logit_std=3.0)
    problem = make_random_problem(case.replace(shared_pages=True), gpu)
    problem.assert_accurate(problem.decode())


@pytest.mark.parametrize("format", ["mxfp4", "fp8_block"])
def test_one_extreme_scale_in_a_long_split(gpu, format):
    """One work item of the split needs the fp32 fallback, and the other runs the mainloop."""
    length = (WORK_ITEM_TOKENS + 300) * CU_COUNT
    row_indices = (torch.arange(length) == length - 1).long()
    case = Case(format, lengths=(length,), heads=1)
    problem = make_analytic_problem(case, gpu, make_rows((0, 1), (0, 2.0**60)), row_indices)
    assert_output(problem, out=2.0**60 / length, lse=math.log(length))


@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_invariant_bits_do_not_depend_on_how_workers_share_a_request(gpu, format):
    case = Case(format, lengths=(9000,) * 4, shared_pages=True, batch_invariant=True)
    problem = make_random_problem(case, gpu)
    results = []
    for lengths in ((9000, 0, 0, 0), (9000, 2000, 0, 0), (9000,) * 4):
        problem.set_lengths(lengths)
        results.append([part[:1] for part in problem.decode()])
    assert_same_results(results[1], results[0], "two requests")
    assert_same_results(results[2], results[0], "four requests")


def test_another_gpu_is_rejected():
    program = "import mixmla; mixmla.Workspace('cpu')"
    environment = {**os.environ, "MIXMLA_SIMULATOR_TARGET": "gfx90a:xnack-"}
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert "RuntimeError: device: got Simulator (gfx90a), expected gfx942" in run.stderr
