"""Guarantees 2 and 5: each visible token counts once, and a row that sees none is (0, -inf)."""

import math

import pytest
import torch
from support.analytic import (
    assert_output,
    compute_one_hot_mean,
    compute_uniform_lse,
    make_analytic_problem,
    make_expected,
    make_one_hot_rows,
    make_ones_row,
    make_rows,
)
from support.cases import all_cases, both_kernels, covering_cases, cycle_values, get_worker_count
from support.checks import assert_accurate

import mixmla


def assert_one_hot_mean(case, device, kv_lengths):
    __tracebackhide__ = True
    assert_output(
        make_analytic_problem(case, device, make_one_hot_rows()),
        compute_one_hot_mean(kv_lengths),
        compute_uniform_lse(kv_lengths),
    )


def merge_results(*results):
    return mixmla.merge(*map(torch.stack, zip(*results, strict=True)))


@all_cases
@both_kernels
def test_short_requests_batched_with_a_split_request(device, case, heads):
    for batch_invariant in (False, True):
        variant = case.replace(lengths=(500, 1, 65), heads=heads, batch_invariant=batch_invariant)
        assert_one_hot_mean(variant, device, variant.lengths)


@covering_cases
def test_every_length_up_to_five_tiles(device, case):
    assert_one_hot_mean(case.replace(lengths=tuple(range(162)), heads=2), device, range(162))


@all_cases
def test_any_page_size_with_a_table_of_exact_width(device, case):
    for page_size in (1, 16, 32, 48, 64, 128, 256):
        assert_one_hot_mean(case.replace(lengths=(130,), page_size=page_size), device, [130])


@all_cases
@pytest.mark.parametrize("heads", [4, 16], ids="{}heads".format)
def test_causal_mask_may_empty_a_split_or_a_row(device, case, heads):
    case = case.replace(q_lens=4, heads=heads)
    assert_one_hot_mean(case.replace(lengths=(257,)), device, [254, 255, 256, 257])
    assert_one_hot_mean(
        case.replace(lengths=(257,), batch_invariant=True), device, [254, 255, 256, 257]
    )
    assert_one_hot_mean(case.replace(lengths=(2, 0)), device, [0, 0, 1, 2, 0, 0, 0, 0])


@all_cases
@both_kernels
def test_empty_requests(device, case, heads):
    for lengths in ((0, 5, 0), (0, 0, 0)):
        assert_output(
            make_analytic_problem(
                case.replace(lengths=lengths, heads=heads), device, make_ones_row()
            ),
            1,
            compute_uniform_lse(lengths),
        )


@all_cases
def test_empty_batch(device, case):
    out, lse = make_analytic_problem(
        case.replace(lengths=()), device, make_ones_row()
    ).call_decode()
    assert (out.shape, lse.shape) == ((0, 16, 512), (0, 16))


@all_cases
def test_empty_results_can_be_merged(device, case):
    empty = make_analytic_problem(case.replace(lengths=(0,)), device, make_ones_row())
    full = make_analytic_problem(case.replace(lengths=(4,)), device, make_ones_row())
    assert_accurate(
        make_expected(full, 1, 1.38629), *merge_results(empty.decode(), full.decode()), case
    )
    assert_accurate(
        make_expected(full, 0, -math.inf), *merge_results(empty.decode(), empty.decode()), case
    )


@all_cases
def test_lse_is_a_natural_logarithm(device, case):
    first = make_analytic_problem(case.replace(lengths=(1,)), device, make_rows((0, 0)))
    second = make_analytic_problem(case.replace(lengths=(3,)), device, make_rows((0, 4)))
    result = merge_results(
        assert_output(first, out=0, lse=0), assert_output(second, out=4, lse=1.09861)
    )
    assert_accurate(make_expected(first, 3, 1.38629), *result, case)


@all_cases
def test_sink_is_added_to_the_denominator_but_not_to_lse(device, case):
    problem = make_analytic_problem(case.replace(lengths=(3, 0), heads=4), device, make_ones_row())
    problem.options["sinks"] = torch.tensor([0, math.log(9), -math.inf, math.inf], device=device)
    assert_output(problem, out=[[0.75], [0.25], [1], [0]], lse=compute_uniform_lse([3, 0]))


@all_cases
@pytest.mark.parametrize("q_len", [1, 3], ids="{}tokens".format)
def test_head_counts_of_tensor_parallel_models(device, case, q_len):
    for heads in (1, 4, 5, 8, 12, 20, 32, 48, 96, 128):
        logits = torch.arange(heads, device=device) / 32
        variant = case.replace(lengths=(2,), heads=heads, q_lens=q_len, causal=False)
        problem = make_analytic_problem(variant, device, make_rows((0, 0), (1, 1)), query=logits)
        assert_output(problem, out=logits.sigmoid()[:, None], lse=logits.exp().log1p())


@covering_cases
def test_no_limit_on_request_count(device, case):
    case = case.replace(lengths=(1,) * 16385, heads=1, page_size=1)
    values = torch.arange(16385) % 3
    problem = make_analytic_problem(case, device, make_rows((0, 1), (0, 2), (0, 4)), values)
    assert_output(problem, out=2.0 ** values[:, None, None], lse=0)


@all_cases
def test_no_limit_on_split_count(device, case):
    problem = make_analytic_problem(case.replace(lengths=(32768,)), device, make_one_hot_rows())
    for batch_invariant in (False, True):
        problem.case = problem.case.replace(batch_invariant=batch_invariant)
        assert_output(problem, out=1 / 512, lse=math.log(32768))


@all_cases
def test_large_uneven_batches_finish(device, case):
    count = get_worker_count(device)
    for batch in {2, max(count - 1, 1), count + 1, 512 if device.type == "cuda" else 4}:
        lengths = cycle_values((0, 1, 129, 4096), batch)
        variant = case.replace(lengths=lengths, shared_pages=True)
        assert_output(
            make_analytic_problem(variant, device, make_ones_row()),
            out=1,
            lse=compute_uniform_lse(lengths),
        )
