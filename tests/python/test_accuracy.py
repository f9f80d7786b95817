"""Guarantee 1 at its limits: extreme logits and magnitudes, scales, and very long contexts."""

import math

import pytest
import torch
from support.analytic import assert_output, make_analytic_problem, make_expected, make_rows
from support.caches import E4M3, Encoded, encode_rows
from support.cases import (
    QUANTIZED_FORMATS,
    all_cases,
    both_kernels,
    covering_cases,
    get_q_types,
    get_worker_count,
    parametrize_cases,
)
from support.checks import assert_same_values
from support.problems import (
    check_decode,
    encode_with_fp32_scales,
    make_normal,
    make_problem,
    make_random_encoded,
    make_random_queries,
    make_random_rows,
)

from mixmla import reference

LENGTHS = (1, 3, 45, 600)
WIDE_RANGE_FORMATS = ("bf16", "mxfp4", "fp8_block")

all_formats = parametrize_cases(indexes=["block_table"])


def iterate_split_and_unsplit_cases(case, device, length):
    """Yields one request that is split across all workers, then one request per worker."""
    yield case.replace(lengths=(length,))
    if case.index != "ragged" or length < 10_000:  # ragged requests cannot share memory
        yield case.replace(lengths=(length,) * get_worker_count(device), shared_pages=True)


def repeat_per_request(case, row_indices):
    """Repeats one request's `row_indices` for each request that has its own slots."""
    return row_indices.repeat(len(case.lengths) if case.index == "ragged" else 1)


@all_formats
@both_kernels
@pytest.mark.parametrize("logit_std", [0.01, 0.3, 3, 10, 30])
def test_logit_standard_deviations(device, case, heads, logit_std):
    check_decode(case.replace(logit_std=logit_std, heads=heads, lengths=LENGTHS), device)


@all_formats
@pytest.mark.parametrize("q_exponent", [-24, 0, 24], ids="q{:+}".format)
@pytest.mark.parametrize("cache_exponent", [-24, 0, 24], ids="cache{:+}".format)
def test_magnitudes(device, case, q_exponent, cache_exponent):
    for q_type in get_q_types(case.format):
        exponents = {"q_exponent": q_exponent, "cache_exponent": cache_exponent}
        if q_type == "fp16":  # keep the queries and the result in fp16's range
            exponents = {
                "q_exponent": min(q_exponent, 13),
                "cache_exponent": max(min(cache_exponent, 12), -10),
            }
        for heads in (16, 64):
            check_decode(
                case.replace(
                    q_type=q_type, heads=heads, logit_std=4, lengths=(2, 150), **exponents
                ),
                device,
            )


@parametrize_cases(WIDE_RANGE_FORMATS, ["block_table"])
@both_kernels
def test_requests_of_opposite_magnitudes_share_a_batch(device, case, heads):
    case = case.replace(heads=heads, lengths=(70,) * 6)
    magnitudes = torch.tensor([24.0, -24, 0, -24, 24, 11]).exp2().to(device)
    rows = make_random_rows(420, 576, device) * magnitudes.repeat_interleave(70)[:, None]
    queries = make_random_queries(case, device) / magnitudes[:, None, None]
    make_problem(
        case, encode_with_fp32_scales(rows, case.format), queries, 1 / 8, torch.arange(420)
    ).check_decode()


@all_formats
@both_kernels
def test_heads_with_different_logit_stds_share_a_tile(device, case, heads):
    case = case.replace(heads=heads, lengths=LENGTHS)
    logit_stds = torch.logspace(-2, math.log10(30), 16, device=device).repeat(heads // 16)
    queries = make_random_queries(case, device) * logit_stds[:, None]
    make_problem(
        case, make_random_encoded(case.format, 576, 0, device), queries, 1 / 24
    ).check_decode()


@all_formats
@both_kernels
def test_outlier_tokens_and_columns(device, case, heads):
    """As in real models: a tiny first token, a few large ones, and a large RoPE part."""
    case = case.replace(heads=heads, lengths=LENGTHS)
    rows = make_random_rows(600, 576, device)
    rows[0] /= 256
    rows[37::101] *= 8
    rows[:, 512:] *= 32
    rows[:, 77] *= 16
    queries = make_random_queries(case, device)
    queries[..., 512:] /= 16
    make_problem(case, encode_with_fp32_scales(rows, case.format), queries, 1 / 24).check_decode()


@all_formats
@both_kernels
@pytest.mark.parametrize("trend", ["rising", "falling", "late_peak", "all_low"])
def test_online_softmax_row_max(device, case, heads, trend):
    ramp = torch.linspace(-6, 6, 700, device=device)
    rows = make_random_rows(700, 576, device)
    rows[:, 512] = {
        "rising": ramp,
        "falling": -ramp,
        "late_peak": torch.where(ramp == ramp[-2], 6.0, 0.0),
        "all_low": torch.full_like(ramp, -6),
    }[trend]
    for variant in iterate_split_and_unsplit_cases(case.replace(heads=heads), device, 700):
        queries = make_random_queries(variant, device)
        queries[..., 512] = torch.linspace(0, 400, heads, device=device)
        make_problem(
            variant, encode_with_fp32_scales(rows, case.format), queries, 1 / 24
        ).check_decode()


@all_formats
@both_kernels
def test_zero_queries_and_zero_caches(device, case, heads):
    case = case.replace(heads=heads)
    queries = make_random_queries(case, device)
    make_problem(
        case, make_random_encoded(case.format, 576, 0, device), 0 * queries, 1.0
    ).check_decode()
    make_problem(
        case, encode_rows(queries.new_zeros(1, 576), case.format), queries, 1.0
    ).check_decode()


@all_cases
def test_large_logits_do_not_overflow(device, case):
    for variant in iterate_split_and_unsplit_cases(case, device, 1024):
        assert_output(
            make_analytic_problem(variant, device, make_rows((256, 1))), out=1, lse=262.93147
        )


@parametrize_cases(formats=["fp8"])
@both_kernels
def test_fp8_scales_apply_once_to_logits_and_values(device, case, heads):
    case = case.replace(lengths=(2,), heads=heads, q_type="e4m3")
    problem = make_analytic_problem(case, device, make_rows((0, 0), (8, 8)))  # codes 0 and 4
    problem.cache.scale.fill_(0.25)
    problem.q = (problem.q.float().sign() * 4).to(E4M3)
    problem.options["q_scale"].fill_(0.5)
    assert_output(problem, out=0.88080, lse=2.12693)


@parametrize_cases(formats=QUANTIZED_FORMATS)
def test_query_scale_applies_once(device, case):
    case = case.replace(lengths=(2,), q_type="e4m3")
    assert_output(
        make_analytic_problem(case, device, make_rows((0, 0), (1, 1)), query=2.0),
        out=0.88080,
        lse=2.12693,
    )


@parametrize_cases(formats=["fp8_block"])
@both_kernels
def test_fp8_block_scales_are_not_rounded(device, case, heads):
    scales = torch.tensor([[0.3, 0.7, 1.1, 3]], device=device)
    values = scales.repeat_interleave(128, dim=1)
    encoded = encode_rows(torch.nn.functional.pad(values, (0, 64)), "fp8_block", scales)
    case = case.replace(lengths=(1,), heads=heads)

    # Rounded to bf16, the scale 0.3 would move this logit by 0.1: seven times the limit.
    queries = torch.zeros(1, heads, 576, device=device)
    queries[..., :128] = 1
    out, _ = assert_output(make_problem(case, encoded, queries, 1.0), out=values, lse=38.4)
    assert_same_values(out, values.bfloat16().expand_as(out), "one token's values")


@all_cases
def test_small_probabilities_are_not_flushed(device, case):
    tail_mass = 4096 * math.exp(-8)
    lse = math.log1p(tail_mass)
    for variant in iterate_split_and_unsplit_cases(case, device, 4097):
        for peak_position, peak_value, out in ((0, 1, 1), (0, 0, 0.57878), (4096, 0, 0.57878)):
            row_indices = repeat_per_request(variant, (torch.arange(4097) == peak_position).long())
            assert_output(
                make_analytic_problem(
                    variant, device, make_rows((-8, 1), (0, peak_value)), row_indices
                ),
                out,
                lse,
            )


@all_formats
@both_kernels
@pytest.mark.parametrize(
    ("pairs", "zeros", "probability"),
    [(1, 0, 0.51756), (256, 370, 0.5028)],
    ids=["unsplit", "split"],
)
def test_rounding_errors_do_not_accumulate(device, case, heads, pairs, zeros, probability):
    """Pairs of a row of zeros and a less probable row of 1.5, then more zeros.

    All output elements are equal, so no error averages out, and the output's rounding uses most of
    the bound. The error is 1.5 times the bound if the probability ("unsplit") or a partial output
    ("split") is also rounded to bf16.
    """
    row_indices = torch.tensor([0, 1] * pairs + [0] * zeros)
    case = case.replace(heads=heads, lengths=(len(row_indices),))
    problem = make_analytic_problem(case, device, make_rows((0, 0), (-1, 1.5)), row_indices)
    problem.options["softmax_scale"] = -math.log(probability)
    row_sum = pairs * (1 + probability) + zeros
    exact = 1.5 * pairs * probability / row_sum
    has_bf16_probs = case.format == "mxfp4" or (heads > 16 and case.format in WIDE_RANGE_FORMATS)
    if pairs == 1 and device.type == "cuda" and has_bf16_probs:
        # The probability is rounded to one bf16, so only the worst-case bound applies.
        expected = make_expected(problem, out=exact, lse=math.log(row_sum))
        out, lse = problem.decode()
        error = reference.error(expected, out, lse)
        assert error.worst_case <= 1 and error.row <= 1e-2 and error.lse <= 1, error
        return
    assert_output(problem, out=exact, lse=math.log(row_sum))


@parametrize_cases(WIDE_RANGE_FORMATS, ["block_table"])
@both_kernels
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["default", "invariant"])
def test_heads_of_opposite_magnitudes_share_a_split_request(device, case, heads, batch_invariant):
    """Partial results are fp16, so each row of each split needs a scale of its own."""
    case = case.replace(heads=heads, lengths=(1500,), batch_invariant=batch_invariant)
    rows = make_rows((6, 2.0**24), (-6, 2.0**-24))
    row_indices = (torch.arange(1500) % 2) | (torch.arange(1500) >= 1000)
    query = torch.tensor([8.0, -8.0], device=device).repeat(heads // 2)
    make_analytic_problem(case, device, rows, row_indices, query).check_decode()


@covering_cases
def test_tiny_probabilities_accumulate_over_a_long_context(device, case):
    tail_mass = 131072 * math.exp(-14)
    for variant in iterate_split_and_unsplit_cases(case, device, 131073):
        row_indices = (torch.arange(131073) == 0).long()
        problem = make_analytic_problem(
            variant, device, make_rows((-1, 1), (0, 1)), row_indices, query=14.0
        )
        assert_output(problem, out=1, lse=math.log1p(tail_mass))


@covering_cases
def test_error_does_not_grow_with_length(device, case):
    for variant in iterate_split_and_unsplit_cases(case, device, 131072):
        assert_output(
            make_analytic_problem(variant, device, make_rows((0, 1.5))), out=1.5, lse=11.78350
        )


@covering_cases
@both_kernels
def test_long_random_context(gpu, case, heads):
    for variant in iterate_split_and_unsplit_cases(
        case.replace(heads=heads, logit_std=3), gpu, 20011
    ):
        check_decode(variant, gpu)
    check_decode(case.replace(heads=heads, lengths=(131072,), batch_invariant=True), gpu)


@parametrize_cases(formats=["mxfp4"], indexes=["ragged"])
@both_kernels
def test_mxfp4_blocks_of_zeros_may_have_any_scale(device, case, heads):
    """Encoders differ on the scale of an all-zero block: 2^-127 and 1 are both in use."""
    case = case.replace(heads=heads)
    data, scale = (part.clone() for part in make_random_encoded("mxfp4", 576, -20, device))
    zeros = make_normal(scale.shape, device) > 1
    data.unflatten(1, (18, 16)).masked_fill_(zeros[..., None], 0)
    for code in (0, 127):
        encoded = Encoded(data, scale.masked_fill(zeros, code))
        make_problem(case, encoded, make_random_queries(case, device), 2.0**20 / 24).check_decode()
