"""Autograd's version counters, PyTorch's thread count, and `torch.save`."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mixmla

MODIFIED = "modified by an inplace operation"


def make_ones(*shape, device, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=device)


def append_to_tensor(tensor):
    rows = make_ones(1, 576, device=tensor.device) * 2
    mixmla.append(mixmla.Cache(tensor[0], "bf16"), rows, torch.tensor([0], device=tensor.device))


def decode_to_tensor(tensor, **options):
    cache = mixmla.Cache(make_ones(4, 576, device=tensor.device) * 2, "bf16")
    index = mixmla.Ragged(torch.tensor([0, 4], dtype=torch.int32, device=tensor.device))
    q = make_ones(1, 1, 576, device=tensor.device)
    mixmla.decode(q, cache, index, softmax_scale=1.0, out=tensor[..., :512], **options)


def decode_with_workspace(tensor):
    decode_to_tensor(tensor, workspace=mixmla.Workspace(tensor.device))


def merge_to_tensor(tensor):
    outs = make_ones(1, 1, 1, 512, device=tensor.device) * 2
    mixmla.merge(outs, outs.new_zeros(1, 1, 1, dtype=torch.float32), out=tensor[..., :512])


WRITERS = [append_to_tensor, decode_to_tensor, decode_with_workspace, merge_to_tensor]


@pytest.mark.parametrize("write", WRITERS)
def test_backward_raises_after_a_write_to_a_saved_tensor(device, write):
    tensor = make_ones(1, 1, 576, device=device)
    loss = (tensor * torch.ones((), device=device, requires_grad=True)).sum()
    write(tensor)
    with pytest.raises(RuntimeError, match=MODIFIED):
        loss.backward()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_backward_raises_after_a_compiled_write_to_a_saved_tensor(device, backend):
    tensor = make_ones(1, 1, 576, device=device)
    loss = (tensor * torch.ones((), device=device, requires_grad=True)).sum()
    torch.compiler.reset()
    torch.compile(append_to_tensor, fullgraph=True, backend=backend)(tensor)
    with pytest.raises(RuntimeError, match=MODIFIED):
        loss.backward()


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("allocation_mode", [torch.inference_mode, contextlib.nullcontext])
def test_writes_work_in_inference_mode(device, write, allocation_mode):
    with allocation_mode():
        tensor = make_ones(1, 1, 576, device=device)
    with torch.inference_mode():
        write(tensor)
    assert (tensor[..., :512] == 2).all()


@pytest.mark.parametrize(("format", "writes_scale"), [("fp8", False), ("mxfp4", True)])
def test_append_increments_the_version_of_block_scales_only(device, format, writes_scale):
    rows = make_ones(1, 576, device=device)
    cache = mixmla.quantize(rows, format)
    version = cache.scale._version
    mixmla.append(cache, rows, torch.tensor([0], device=device))
    assert (cache.scale._version > version) == writes_scale


def test_rejected_call_keeps_the_version(device):
    cache = mixmla.Cache(make_ones(1, 576, device=device), "bf16")
    with pytest.raises(ValueError, match="rows"):
        mixmla.append(cache, make_ones(1, 8, device=device), torch.tensor([0], device=device))
    assert cache.data._version == 0


THREAD_COUNT_PROGRAM = """
import os, threading, torch, mixmla
torch.set_num_threads(1)
rows = torch.randn(4096, 576).bfloat16()
cache, slots = mixmla.Cache(rows.clone(), "bf16"), torch.arange(4096)
index = mixmla.Ragged(torch.tensor([0, 4096], dtype=torch.int32))
q, out = rows[None, :16], torch.empty(1, 16, 512, dtype=torch.bfloat16)
outs, lses = torch.ones(8, 1, 16, 512).bfloat16(), torch.zeros(8, 1, 16)

def print_new_thread_count(function):
    before = set(os.listdir("/proc/self/task"))
    function()
    print(len(set(os.listdir("/proc/self/task")) - before))

for function in (
    lambda: mixmla.decode(q, cache, index, softmax_scale=0.1, out=out),
    lambda: mixmla.append(cache, rows, slots),
    lambda: mixmla.gather(cache, slots),
    lambda: mixmla.quantize(rows, "fp8"),
    lambda: mixmla.merge(outs, lses, out=out),
):
    thread = threading.Thread(target=print_new_thread_count, args=[function])
    thread.start()
    thread.join()
"""


def test_set_num_threads_applies_to_the_first_call_of_a_new_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    output = subprocess.check_output([sys.executable, "-c", THREAD_COUNT_PROGRAM], text=True)
    assert output.split() == ["0"] * 5


def test_caches_saved_by_version_0_1_0_load():
    """Each cache holds the rows [1] * 576 and [-3] * 576."""
    with torch.serialization.safe_globals([mixmla.Cache]):
        caches = torch.load(Path(__file__).parent / "data" / "caches_0.1.0.pt")
    assert [cache.format for cache in caches] == ["bf16", "fp16", "fp8", "mxfp4", "fp8_block"]
    for cache in caches:
        rows = mixmla.gather(cache, torch.arange(2), torch.float32)
        assert torch.equal(rows, torch.tensor([[1.0], [-3.0]]).expand(2, 576))
