"""With PDL a kernel may start before its predecessor ends, and must access no memory until then.

The producer triggers the launch at once and overwrites the poisoned inputs 100 us later. Both are
in one graph, so they overlap regardless of host latency.
"""

import torch
from concurrent_kernels import copy_after_delay
from support.cases import FORMATS, both_kernels, covering_cases, parametrize_cases
from support.checks import assert_same, assert_same_results, view_as_bits
from support.problems import capture_graph, make_normal, make_random_problem, make_random_rows

import mixmla

all_formats = parametrize_cases(formats=FORMATS, indexes=["block_table"])


def run_after_delayed_producer(device, inputs, function):
    pairs = [(tensor, tensor.clone()) for tensor in inputs]
    copy_after_delay([])

    def run_producer_and_consumer():
        for tensor in inputs:
            view_as_bits(tensor).fill_(-1 if tensor.element_size() > 1 else 0xFF)
        copy_after_delay(pairs)
        return function()

    replay, result = capture_graph(device, run_producer_and_consumer)
    for _ in range(3):
        replay()
    torch.cuda.synchronize()
    return result


@covering_cases
@both_kernels
def test_decode_waits_for_its_producer(gpu, case, heads):
    case = case.replace(
        lengths=(300, 0, 65), heads=heads, q_lens=(1, 1, 1), max_q_len=1, sinks=True
    )
    for batch_invariant in (False, True):
        problem = make_random_problem(case.replace(batch_invariant=batch_invariant), gpu)
        expected = problem.check_decode()
        arguments = {"out": problem.make_out(), "workspace": problem.make_workspace()}
        # The producer writes poison to `out`, which would overwrite a premature result.
        inputs = [*problem.get_tensors(), arguments["out"]]
        result = run_after_delayed_producer(
            gpu, inputs, lambda p=problem, a=arguments: p.call_decode(**a)
        )
        assert_same_results(result, expected, problem.case)


@covering_cases
@both_kernels
def test_back_to_back_calls_share_a_workspace(gpu, case, heads):
    """The library's kernels also trigger their dependent launch early."""
    case = case.replace(heads=heads)
    problems = [
        make_random_problem(case.replace(lengths=lengths, seed=len(lengths)), gpu)
        for lengths in ((4096,), (1, 700, 33), (2000, 2000))
    ]
    expected = [problem.check_decode() for problem in problems]
    workspace = mixmla.Workspace(gpu)
    replay, results = capture_graph(
        gpu, lambda: [p.call_decode(workspace=workspace) for p in 10 * problems]
    )
    replay()
    for call_index, result in enumerate(results):
        assert_same_results(result, expected[call_index % 3], f"{case}\ncall {call_index}")


@all_formats
def test_append_and_gather_wait_for_their_producer(gpu, case):
    problem = make_random_problem(case, gpu)
    rows, slots = make_random_rows(50, 576, gpu), problem.slots[:50].clone()
    stored = [tensor for tensor in (problem.cache.data, problem.cache.scale) if tensor is not None]

    def gather():
        return mixmla.gather(problem.cache, slots)

    def append_and_gather():
        mixmla.append(problem.cache, rows, slots)
        return gather()

    before = gather()
    assert_same(run_after_delayed_producer(gpu, [*stored, slots], gather), before, "gather")
    saved = [tensor.clone() for tensor in stored]
    after = append_and_gather()
    for tensor, contents in zip(stored, saved, strict=True):
        tensor.copy_(contents)
    result = run_after_delayed_producer(gpu, [*stored, slots, rows], append_and_gather)
    assert_same(result, after, "append, then gather")


@all_formats
def test_quantize_waits_for_its_producer(gpu, case):
    rows = make_random_rows(50, 576, gpu)
    expected = mixmla.quantize(rows, case.format)
    result = run_after_delayed_producer(gpu, [rows], lambda: mixmla.quantize(rows, case.format))
    assert_same(view_as_bits(result.data), view_as_bits(expected.data), "data")


def test_merge_waits_for_its_producer(gpu):
    parts = [
        make_normal((3, 4, 16, 512), gpu).bfloat16(),
        make_normal((3, 4, 16), gpu),
        make_normal((16,), gpu),
    ]
    expected = mixmla.merge(*parts)
    result = run_after_delayed_producer(gpu, parts, lambda: mixmla.merge(*parts))
    assert_same_results(result, expected, "merge")
