"""The accuracy guarantee for every input, against a search for inputs whose roundings coincide.

Every latent column of a row has the same value, so no rounding error averages out. Each (request,
head) is a candidate with its own logit for the nonzero rows, and each generation mutates the worst.
"""

import math

import pytest
import torch
from support.analytic import FP8_SCALE, LATENT_DIM, WIDTH, make_rows
from support.caches import encode_rows
from support.cases import both_kernels, parametrize_cases
from support.problems import make_problem

from mixmla import reference

pytestmark = pytest.mark.untested_kernels

all_formats = parametrize_cases(indexes=["block_table"])


def encode_constant_rows(format, keys_and_values, block_scale):
    """RoPE columns 0 to 2 hold the key. fp8_block values are multiplied by `block_scale`."""
    rows = make_rows(*keys_and_values)
    rows[:, LATENT_DIM : LATENT_DIM + 3] = rows[:, LATENT_DIM, None]
    if format == "fp8_block":
        rows[:, :LATENT_DIM] *= block_scale
        return encode_rows(rows, format, torch.full((len(rows), 4), block_scale))
    return encode_rows(rows, format, torch.tensor([FP8_SCALE]) if format == "fp8" else None)


def make_queries(gaps):
    """Returns queries whose dot product with a key of -1 is -`gaps`, in three bf16 parts."""
    queries = gaps.new_zeros(*gaps.shape, WIDTH)
    for column in range(LATENT_DIM, LATENT_DIM + 3):
        queries[..., column] = (gaps - queries.sum(dim=-1)).bfloat16()
    return queries


def search_worst_case(case, device, keys_and_values, row_indices, gap_range, block_scale=1.0):
    """Returns the largest error found, as a multiple of the bound."""
    request_count, generation_count = (32, 4) if device.type == "cuda" else (1, 2)
    case = case.replace(lengths=(len(row_indices),) * request_count, shared_pages=True)
    encoded = encode_constant_rows(case.format, keys_and_values, block_scale).to(device)
    generator = torch.Generator().manual_seed(0)
    low, high = gap_range
    center, radius, max_error = (low + high) / 2, (high - low) / 2, 0.0
    for _ in range(generation_count):
        gaps = center + radius * (
            2 * torch.rand(request_count, case.heads, generator=generator) - 1
        )
        queries = make_queries(gaps).to(device)
        problem = make_problem(case, encoded, queries, 1.0, torch.tensor(row_indices))
        expected = problem.compute_reference()
        out, lse = problem.decode()
        assert reference.lse_errors(expected, lse).max() <= 1, case
        if case.out_dtype == torch.float16:  # its subnormals have a spacing of 2^-24
            expected.worst_case_bound.add_(2.0**-24 * math.sqrt(LATENT_DIM))
        errors = reference.compute_worst_case_errors(expected, out).flatten().cpu()
        if errors.max() > max_error:
            center, max_error = float(gaps.flatten()[errors.argmax()]), float(errors.max())
        radius /= 30
    return max_error


@all_formats
@both_kernels
@pytest.mark.parametrize(("pairs", "zeros"), [(1, 0), (1, 2), (100, 30), (256, 370)])
def test_one_repeated_value(device, case, heads, pairs, zeros):
    """Rows of zeros beside less probable rows of one value.

    The fp8_block scales put the value just below and above a bf16 rounding boundary.
    """
    block_scales = (1.0039, 1.00392, 1.0) if case.format == "fp8_block" else (1.0,)
    max_error = max(
        search_worst_case(
            case.replace(heads=heads),
            device,
            [(0, 0), (-1, value)],
            [0, 1] * pairs + [0] * zeros,
            (0, 1.4),
            block_scale,
        )
        for value in (1, 1.5)
        for block_scale in block_scales
    )
    # A working search comes near the rounding of the output.
    output_error = torch.finfo(case.out_dtype).eps / 2 / reference.WORST_CASE_TOLERANCE
    assert output_error / 2 < max_error <= 1


@all_formats
@both_kernels
def test_equal_terms_that_cancel(device, case, heads):
    """8192 tokens, alternately a row of 1 and a row of -2 with about half its probability."""
    case = case.replace(heads=heads)
    assert search_worst_case(case, device, [(0, 1), (-1, -2)], [0, 1] * 4096, (0.68, 0.70)) <= 1


@all_formats
@both_kernels
@pytest.mark.parametrize("zeros", [1, 300])
def test_dominant_rows_of_zeros(device, case, heads, zeros):
    """The only nonzero row has a probability near the underflow of an fp16 operand."""
    case = case.replace(heads=heads)
    assert search_worst_case(case, device, [(0, 0), (-1, 1.5)], [0] * zeros + [1], (10, 30)) <= 1


@all_formats
@both_kernels
def test_terms_below_the_accumulator_precision(device, case, heads):
    """A dominant token, then many that each add about one fp32 ulp of it."""
    case = case.replace(heads=heads)
    row_indices = [0] + [1] * (16383 if device.type == "cuda" else 2047)
    assert search_worst_case(case, device, [(0, 1), (-1, 1)], row_indices, (15, 19), 1.0039) <= 1
