"""Thousands of runs, to expose intermittent failures. There is no host sync between runs."""

import random

import pytest
import torch
from support.analytic import (
    assert_output,
    compute_uniform_lse,
    make_analytic_problem,
    make_ones_row,
)
from support.cases import (
    Case,
    both_kernels,
    covering_cases,
    cycle_values,
    get_worker_count,
    parametrize_cases,
)
from support.checks import MismatchAccumulator
from support.problems import capture_graph, make_random_problem

REPLAYS = 10_000
RUNS = 1000


@pytest.mark.parametrize(
    "case",
    [
        Case("fp8", "block_table"),
        Case("mxfp4", "page_list", heads=32, page_size=16),
        Case("bf16", "ragged", heads=128),
    ],
    ids=lambda case: f"{case.format}-{case.index}",
)
def test_replays_with_changing_lengths(gpu, case):
    generator = random.Random(0)
    batch, capacity = 12, 2048
    problem = make_random_problem(case.replace(lengths=(capacity,) * batch), gpu)
    replay, result = capture_graph(gpu, problem.call_decode)

    # Each set of lengths is checked against the reference once, and must then be reproducible.
    states = []
    for _ in range(25):
        max_length = generator.choice((1, 40, 300, capacity))
        active_requests = generator.randint(1, batch)
        problem.set_lengths(
            generator.randint(0, max_length) * (i < active_requests) for i in range(batch)
        )
        contents = [tensor.clone() for tensor in problem.index_tensors]
        states.append((contents, MismatchAccumulator(problem.check_decode(), problem.case)))

    for contents, mismatches in generator.choices(states, k=REPLAYS):
        torch._foreach_copy_(problem.index_tensors, contents)
        replay()
        mismatches.add(result)
    for _, mismatches in states:
        mismatches.assert_no_mismatch()


def assert_reproducible(problem, expected):
    mismatches = MismatchAccumulator(expected, problem.case)
    workspace = problem.make_workspace()
    replay, _ = capture_graph(
        problem.device,
        lambda: [mismatches.add(problem.call_decode(workspace=workspace)) for _ in range(10)],
    )
    for _ in range(RUNS // 10):
        replay()
    mismatches.assert_no_mismatch()


@covering_cases
@pytest.mark.parametrize(("heads", "q_len"), [(16, 1), (16, 2), (128, 4)])
def test_runs_are_bitwise_equal(gpu, case, heads, q_len):
    problem = make_random_problem(case.replace(lengths=(2048,) * 8, heads=heads, q_lens=q_len), gpu)
    assert_reproducible(problem, problem.check_decode())


@parametrize_cases(indexes=["block_table"])
@both_kernels
def test_runs_are_bitwise_equal_when_blocks_read_several_requests_from_l2(gpu, case, heads):
    """Shared pages hit in L2, which minimizes load latency and the time between work tiles."""
    case = case.replace(lengths=(700,) * get_worker_count(gpu), heads=heads, shared_pages=True)
    problem = make_random_problem(case, gpu)
    assert_reproducible(problem, problem.check_decode())


@covering_cases
def test_large_uneven_batches_finish_every_run(gpu, case):
    for batch in (2, get_worker_count(gpu) - 1, get_worker_count(gpu) + 1, 512):
        lengths = cycle_values((4096, 0, 1, 129), batch)
        problem = make_analytic_problem(
            case.replace(lengths=lengths, shared_pages=True), gpu, make_ones_row()
        )
        assert_reproducible(
            problem, assert_output(problem, out=1, lse=compute_uniform_lse(lengths))
        )
