"""`merge`, without `decode`."""

import math

import pytest
import torch
from support.caches import make_poisoned
from support.checks import assert_accurate, assert_same, assert_same_results
from support.problems import make_normal, make_random_sinks

import mixmla
from mixmla import reference

all_dtypes = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"]
)


def make_random_parts(shape, dtype, device):
    """A third of the parts are empty, and hold NaN."""
    lses = 4 * make_normal(shape[:3], device, seed=1)
    empty = make_normal(shape[:3], device, seed=2) > 0.4
    outs = make_normal(shape, device).to(dtype)
    return outs.masked_fill(empty[..., None], math.nan), lses.masked_fill(empty, -math.inf)


def check_merge(outs, lses, sinks=None):
    __tracebackhide__ = True
    out, lse = mixmla.merge(outs, lses, sinks)
    assert (out.dtype, lse.dtype) == (outs.dtype, torch.float32)
    assert_accurate(reference.merge(outs, lses, sinks), out, lse, f"merge of {list(outs.shape)}")
    return out, lse


@all_dtypes
@pytest.mark.parametrize("parts", [1, 2, 3, 8, 33, 161, 257])
def test_part_counts(device, dtype, parts):
    check_merge(*make_random_parts((parts, 3, 5, 512), dtype, device))


@all_dtypes
@pytest.mark.parametrize("shape", [(2, 1, 1, 256), (4, 21, 65, 512), (3, 0, 16, 512)], ids=str)
def test_shapes(device, dtype, shape):
    check_merge(*make_random_parts(shape, dtype, device))


@all_dtypes
def test_sinks(device, dtype):
    check_merge(*make_random_parts((3, 7, 20, 512), dtype, device), make_random_sinks(20, device))


@pytest.mark.parametrize("offset", [-3000.0, 3000.0])
def test_extreme_lses(device, offset):
    outs, lses = make_random_parts((4, 3, 16, 512), torch.bfloat16, device)
    check_merge(outs, lses + offset)


@all_dtypes
def test_strided_parts(device, dtype):
    outs, lses = make_random_parts((3, 4, 5, 512), dtype, device)
    outs_view = (
        make_poisoned((5, 4, 3, 520), dtype, device).permute(2, 1, 0, 3)[..., 8:].copy_(outs)
    )
    lses_view = make_poisoned((5, 3, 4, 2), lses.dtype, device)[..., 1].permute(1, 2, 0).copy_(lses)
    assert_same_results(mixmla.merge(outs_view, lses_view), check_merge(outs, lses), "views")


@all_dtypes
def test_empty_parts_leave_the_result_bitwise_unchanged(device, dtype):
    outs, lses = make_poisoned((3, 2, 16, 512), dtype, device), torch.full((3, 2, 16), -math.inf)
    outs[1], lses[1] = make_normal((2, 16, 512), device), 0
    out, _ = check_merge(outs, lses.to(device))
    assert_same(out, outs[1], "one part between empty ones")


def test_nan_affects_only_its_row(device):
    outs, lses = torch.ones(2, 3, 4, 512, device=device), torch.zeros(2, 3, 4, device=device)
    lses[1, 2, 0] = math.nan
    out, lse = mixmla.merge(outs, lses)
    assert_same(lse.isnan(), lses[1].isnan(), "NaN in lse")
    assert_same(out.isnan(), lses[1].isnan()[..., None].expand_as(out), "NaN in out")


@all_dtypes
@pytest.mark.untested_kernels
def test_positive_infinite_lse_marks_an_empty_part(device, dtype):
    """FlashMLA and FlashAttention return +inf for a query that sees no token."""
    outs = make_poisoned((3, 2, 16, 512), dtype, device)
    outs[1, 0] = 1
    lses = torch.tensor([[math.inf, math.inf], [1.38629, math.inf], [math.inf, -math.inf]])
    out, lse = mixmla.merge(outs, lses[..., None].repeat(1, 1, 16).to(device))
    assert (out[0] == 1).all() and (out[1] == 0).all()
    torch.testing.assert_close(lse.cpu(), torch.tensor([[1.38629], [-math.inf]]).expand(2, 16))
