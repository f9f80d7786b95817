"""Guarantees 3, 6 and 8: graphs, workspaces, streams, threads, and bitwise reproducibility."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.analytic import (
    compute_uniform_lse,
    make_analytic_problem,
    make_expected,
    make_ones_row,
    make_rows,
)
from support.caches import make_poisoned
from support.cases import (
    Case,
    all_cases,
    both_kernels,
    covering_cases,
    cycle_values,
    get_worker_count,
    parametrize_cases,
)
from support.checks import assert_same, assert_same_results, view_as_bits
from support.indexes import make_indptr
from support.problems import (
    capture_graph,
    make_problem,
    make_random_encoded,
    make_random_problem,
    make_random_queries,
)

import mixmla

STALL_CYCLES = 50_000_000


def assert_mean_of_ones(problem, result):
    __tracebackhide__ = True
    problem.assert_accurate(
        result, make_expected(problem, out=1, lse=compute_uniform_lse(problem.case.lengths))
    )


@all_cases
@both_kernels
def test_graph_replay_reads_updated_lengths(device, case, heads):
    problem = make_analytic_problem(
        case.replace(lengths=(65, 4096), heads=heads), device, make_ones_row()
    )
    problem.set_lengths((64, 64))
    replay, result = capture_graph(device, problem.call_decode)
    for lengths in ((64, 64), (65, 4096), (1, 0)):
        problem.set_lengths(lengths)
        replay()
        assert_mean_of_ones(problem, result)


@all_cases
@both_kernels
def test_graph_writes_zeros_to_padded_requests(device, case, heads):
    max_length = 131072 if device.type == "cuda" else 2048
    problem = make_analytic_problem(
        case.replace(lengths=(max_length, 64, 64, 64), heads=heads), device, make_ones_row()
    )
    out, workspace = problem.make_out(), mixmla.Workspace(device)
    replay, result = capture_graph(
        device, lambda: problem.call_decode(out=out, workspace=workspace)
    )
    problem.set_lengths((200, 3, 0, 0))
    view_as_bits(problem.q)[2:] = -1
    view_as_bits(out).fill_(-1)
    replay()
    assert_mean_of_ones(problem, result)


@all_cases
def test_graph_replay_reads_every_updated_tensor(device, case):
    q_type = "e4m3" if case.format in ("fp8", "mxfp4") else None
    case = case.replace(lengths=(90, 200, 33), q_lens=(1, 2, 3), sinks=True, q_type=q_type)
    problem = make_random_problem(case, device)
    replay, result = capture_graph(device, problem.call_decode)
    replay()

    changes = {"seed": 7, "page_seed": 7, "q_exponent": 1, "cache_exponent": -2}
    other = make_random_problem(case.replace(**changes), device)
    if "q_indptr" in other.options:
        other.options["q_indptr"] = make_indptr((3, 0, 2), device)
    other.options["sinks"] += 2
    other.options["softmax_scale"] = problem.options["softmax_scale"]
    for old, new in zip(problem.get_tensors(), other.get_tensors(), strict=True):
        view_as_bits(old).copy_(view_as_bits(new))
    replay()
    other.assert_accurate(result)


@covering_cases
def test_append_decode_and_merge_in_one_graph(device, case):
    problem = make_analytic_problem(case.replace(lengths=(300,)), device, make_ones_row())
    rows = make_rows((0, 1)).repeat(300, 1).to(device)

    def step():
        mixmla.append(problem.cache, rows, problem.slots)
        out, lse = problem.call_decode()
        return mixmla.merge(torch.stack([out, out]), torch.stack([lse, lse]))

    replay, result = capture_graph(device, step)
    for value in (2, 6):
        rows[:, :512] = value
        replay()
        problem.assert_accurate(result, make_expected(problem, out=value, lse=math.log(600)))


@covering_cases
def test_no_allocation_when_out_and_workspace_are_given(gpu, case):
    problem = make_random_problem(case, gpu)
    arguments = {"out": problem.make_out(), "workspace": mixmla.Workspace(gpu), "return_lse": False}
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    problem.call_decode(**arguments)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@covering_cases
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["default", "invariant"])
def test_workspace_bytes_is_the_exact_minimum(device, case, batch_invariant):
    batch = 1024 if device.type == "cuda" else 8
    case = case.replace(heads=128, causal=False, page_size=1, batch_invariant=batch_invariant)
    for variant in (case.replace(lengths=(1,) * batch, q_lens=2), case.replace(lengths=(1500,))):
        problem = make_analytic_problem(variant, device, make_ones_row())
        nbytes = problem.get_workspace_bytes()
        buffer = make_poisoned((256 + nbytes + 4096,), torch.uint8, device)
        workspace = mixmla.Workspace.from_tensor(buffer[256 : 256 + nbytes])
        out, lse = problem.decode(workspace)
        assert (out == 1).all() and ((lse - math.log(variant.lengths[0])).abs() < 2e-3).all(), (
            variant
        )
        assert_same(problem.call_decode(workspace=workspace, return_lse=False), out, "without lse")
        assert (buffer[:256] == 0xFF).all() and (buffer[256 + nbytes :] == 0xFF).all(), variant
        with pytest.raises(ValueError, match="workspace"):
            problem.call_decode(workspace=mixmla.Workspace(device, nbytes=nbytes - 1))


@covering_cases
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["default", "invariant"])
def test_workspace_of_a_large_batch_serves_smaller_ones(device, case, batch_invariant):
    batch, length = (64, 8192) if device.type == "cuda" else (8, 512)
    case = case.replace(batch_invariant=batch_invariant, shared_pages=True)
    shapes = [(length,) * batch, (length,), (length // 3,) * (batch - 1)]
    problems = [
        make_analytic_problem(case.replace(lengths=lengths), device, make_ones_row())
        for lengths in shapes
    ]
    workspace = problems[0].make_workspace()
    graphs = [
        capture_graph(device, lambda variant=variant: variant.call_decode(workspace=workspace))
        for variant in problems
    ]
    for problem, (replay, result) in 2 * list(zip(problems, graphs, strict=True)):
        workspace.partials.fill_(0xFF)
        replay()
        assert_mean_of_ones(problem, result)


@covering_cases
@pytest.mark.parametrize("stale_byte", [0x00, 0x3F])
def test_stale_finite_partials_are_not_combined(device, case, stale_byte):
    """Blocks finish at different times, so some load a partial result before it is written."""
    workspace = mixmla.Workspace(device)
    repeat_count = get_worker_count(device) // 2 + 1
    for lengths in ((4001,), (900, 40, 2500, 333, 1700), (700, 40, 300) * repeat_count):
        problem = make_random_problem(case.replace(lengths=lengths), device)
        expected = problem.decode(workspace)
        for _ in range(5):
            workspace.partials.fill_(stale_byte)
            assert_same_results(
                problem.call_decode(workspace=workspace), expected, f"{len(lengths)} requests"
            )


def test_one_workspace_serves_every_kind_of_call(device):
    workspace = mixmla.Workspace(device)
    for case in (
        Case("fp8", lengths=(4096,)),
        Case("bf16", "ragged", lengths=(700, 0, 900), heads=128, q_lens=2),
        Case("mxfp4", "page_list", lengths=(2000, 5), heads=20, latent_dim=256, rope_dim=32),
        Case("fp8_block", "top_k", lengths=(512, 300), heads=64),
        Case("fp8", lengths=(4096,)),
    ):
        problem = make_random_problem(case, device)
        problem.assert_accurate(problem.decode(workspace))


def decode_identical_requests(case, device):
    """Every request has the same queries, and the same tokens up to its length."""
    queries = make_random_queries(case.replace(lengths=(1,), q_lens=1), device).expand(
        case.tokens, -1, -1
    )
    return make_problem(
        case, make_random_encoded(case.format, 576, 0, device), queries, 0.1
    ).decode()


@all_cases
@both_kernels
def test_invariant_bits_do_not_depend_on_the_batch(device, case, heads):
    case = case.replace(heads=heads, batch_invariant=True)
    unbatched = decode_identical_requests(case.replace(lengths=(3000,)), device)
    for count in (2, 200 if device.type == "cuda" else 9):
        # All requests of a TopK have one k, which must stay 3000.
        max_length = 3000 if case.index == "top_k" else 4000
        others = (1, max_length) if count == 2 else cycle_values((129, 0, 1, 70), count)
        for position, lengths in ((0, (3000, *others)), (-1, (*others, 3000))):
            result = [
                part[[position]]
                for part in decode_identical_requests(case.replace(lengths=lengths), device)
            ]
            assert_same_results(result, unbatched, f"{case}\nat {position} among {count} others")


@parametrize_cases(indexes=["block_table"])
def test_invariant_bits_do_not_depend_on_other_query_counts(device, case):
    case = case.replace(batch_invariant=True, lengths=(1000, 70))
    unbatched = decode_identical_requests(case.replace(lengths=(1000,)), device)
    for count in (1, 2, 9):
        result = decode_identical_requests(case.replace(q_lens=(1, count), max_q_len=count), device)
        assert_same_results(
            [part[:1] for part in result], unbatched, f"batched with {count} query tokens"
        )


@covering_cases
@pytest.mark.parametrize("explicit_workspace", [True, False], ids=["workspaces", "none"])
def test_concurrent_threads_do_not_interfere(device, case, explicit_workspace):
    problems = [
        make_analytic_problem(case.replace(lengths=(length,)), device, make_rows((0, value)))
        for length, value in ((300, 1), (4096, 2))
    ]

    def run(problem):
        workspace = mixmla.Workspace(device) if explicit_workspace else None
        return torch.stack([problem.call_decode(workspace=workspace)[0] for _ in range(20)])

    with ThreadPoolExecutor(2) as pool:
        for value, outs in enumerate(pool.map(run, problems), start=1):
            assert_same(outs, torch.full_like(outs, value), "[calls, tokens, heads, columns]")


@covering_cases
def test_calls_are_ordered_behind_a_stalled_stream(gpu, case):
    """Each call must see what the stream's earlier work wrote, though the host is far ahead."""
    problem = make_analytic_problem(case.replace(lengths=(300,)), gpu, make_ones_row())
    full_index_tensors = [tensor.clone() for tensor in problem.index_tensors]
    twos = make_rows((0, 2)).repeat(300, 1).to(gpu)
    problem.set_lengths((64,))
    problem.call_decode()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(STALL_CYCLES)
        first = problem.call_decode()
        mixmla.append(problem.cache, twos, problem.slots)
        for tensor, contents in zip(problem.index_tensors, full_index_tensors, strict=True):
            tensor.copy_(contents)
        second = problem.call_decode()
        merged = mixmla.merge(second[0][None], second[1][None])
        gathered = mixmla.gather(problem.cache, problem.slots, dtype=twos.dtype)
        quantized = mixmla.quantize(gathered, "bf16")
    stream.synchronize()
    problem.assert_accurate(first, make_expected(problem, out=1, lse=4.15888))
    problem.assert_accurate(merged, make_expected(problem, out=2, lse=5.70378))
    assert_same(quantized.data, twos.bfloat16(), "gather, then quantize")


def test_tensors_on_another_device_than_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with torch.cuda.device(0):
        make_random_problem(Case(lengths=(4096, 3)), torch.device("cuda", 1)).check_decode()
        assert torch.cuda.current_device() == 0
