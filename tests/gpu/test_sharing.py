"""Guarantee 8: streams, threads and graphs, also while another kernel occupies most SMs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from concurrent_kernels import occupy_sms
from support.cases import Case, both_kernels, covering_cases
from support.checks import MismatchAccumulator
from support.problems import capture_graph, make_random_problem

import mixmla

CASES = (
    Case("fp8", lengths=(300,)),
    Case("bf16", "ragged", lengths=(4096,)),
    Case("mxfp4", "page_list", lengths=(1000, 0, 129), heads=32),
    Case("fp8_block", "top_k", lengths=(512, 512), heads=128),
)


class Client:
    """One problem, decoded repeatedly on its own stream."""

    def __init__(self, case, device, *, explicit_workspace, graph):
        problem = make_random_problem(case, device)
        self.mismatches = mismatches = MismatchAccumulator(problem.check_decode(), case)
        workspace = mixmla.Workspace(device) if explicit_workspace else None
        self.decode = lambda: mismatches.add(
            problem.call_decode(workspace=workspace)
        )  # keeps the tensors alive
        self.step = capture_graph(device, self.decode)[0] if graph else self.decode
        self.stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        self.run(2)  # loads the kernels, and fills the allocator's cache for this stream
        self.stream.synchronize()

    def run(self, steps):
        with torch.cuda.stream(self.stream):
            for _ in range(steps):
                self.step()

    def synchronize(self):
        self.stream.synchronize()


def run_concurrently(clients, steps, use_threads):
    if use_threads:
        with ThreadPoolExecutor(len(clients)) as pool:
            list(pool.map(lambda client: client.run(steps), clients))
    else:
        for _ in range(steps):
            for client in clients:
                client.run(1)
    for client in clients:
        client.synchronize()


@pytest.mark.parametrize("explicit_workspace", [True, False], ids=["workspaces", "none"])
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graphs"])
def test_concurrent_streams_do_not_interfere(gpu, explicit_workspace, graph):
    clients = [
        Client(case, gpu, explicit_workspace=explicit_workspace, graph=graph) for case in CASES
    ]
    run_concurrently(clients, 1000, use_threads=False)
    for client in clients:
        client.mismatches.assert_no_mismatch()


@covering_cases
@both_kernels
def test_split_request_finishes_on_a_few_sms(gpu, case, heads):
    """Its blocks cannot all be resident at once, so the split barrier must time out."""
    case = case.replace(lengths=(8192, 0, 700), heads=heads)
    client = Client(case, gpu, explicit_workspace=True, graph=False)
    # The WGMMA kernel's clusters of two blocks need two free SMs in one GPC.
    for free_sms in (12, 60) if heads > 32 else (1, 12, 60):
        with occupy_sms(free_sms):
            run_concurrently([client], 3, use_threads=False)
    run_concurrently([client], 3, use_threads=False)
    client.mismatches.assert_no_mismatch()


@pytest.mark.parametrize("explicit_workspace", [True, False], ids=["workspaces", "none"])
def test_threads_and_graphs_while_another_kernel_occupies_most_sms(gpu, explicit_workspace):
    clients = [
        Client(case, gpu, explicit_workspace=explicit_workspace, graph=graph)
        for case in CASES
        for graph in (False, True)
    ]
    run_concurrently(clients, 100, use_threads=True)
    with occupy_sms(free_sms=20):
        run_concurrently(clients, 10, use_threads=True)
    for client in clients:
        client.mismatches.assert_no_mismatch()
