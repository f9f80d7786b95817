"""Builds concurrent_kernels.cu with nvcc, and launches its kernels."""

import contextlib
import ctypes
import functools
import pathlib
import subprocess
import tempfile
import time

import torch

WAITING, RUNNING, RELEASED, TIMED_OUT = range(4)
COPY_CAPACITY = 8
OCCUPY_TIMEOUT_NS = 5 * 10**9


@functools.cache
def _load_library():
    source = pathlib.Path(__file__).with_suffix(".cu")
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    with tempfile.TemporaryDirectory() as output_directory:
        binary = f"{output_directory}/concurrent_kernels.so"
        flags = ["-shared", "-Xcompiler=-fPIC", f"-arch={architecture}"]
        subprocess.run(["nvcc", *flags, "-o", binary, source], check=True)
        return ctypes.CDLL(binary)


def _check_launch(status):
    assert status == 0, f"a test kernel's launch failed with CUDA error {status}"


@contextlib.contextmanager
def occupy_sms(free_sms):
    """Occupies all but `free_sms` SMs, and fails if the body does not finish before the timeout.

    The body may use only kernels that have run before, since loading one waits for the whole GPU.
    """
    properties = torch.cuda.get_device_properties()
    count = properties.multi_processor_count - free_sms
    flags = torch.zeros(1 + count, dtype=torch.int32).pin_memory()
    statuses = flags[1:]
    stream = torch.cuda.Stream(priority=-1)
    torch.cuda.synchronize()
    _check_launch(
        _load_library().occupy_sms(
            count,
            properties.shared_memory_per_block_optin,
            ctypes.c_void_p(flags.data_ptr()),
            ctypes.c_int64(OCCUPY_TIMEOUT_NS),
            ctypes.c_void_p(stream.cuda_stream),
        )
    )
    try:
        while (statuses == WAITING).any() and not stream.query():
            time.sleep(0.001)
        yield
    finally:
        flags[0] = 1
        stream.synchronize()
    assert (statuses == RELEASED).all(), f"the work did not finish on {free_sms} SMs"


def copy_after_delay(pairs, delay_ns=100_000):
    """Triggers the dependent launch, waits `delay_ns`, then copies (destination, source) pairs."""
    assert len(pairs) <= COPY_CAPACITY
    copies = torch.zeros(3, COPY_CAPACITY, dtype=torch.int64)
    for index, (destination, source) in enumerate(pairs):
        assert (
            destination.is_contiguous()
            and source.is_contiguous()
            and destination.nbytes == source.nbytes
        )
        copies[:, index] = torch.tensor(
            [destination.data_ptr(), source.data_ptr(), destination.nbytes]
        )
    _check_launch(
        _load_library().copy_after_delay(
            ctypes.c_void_p(copies.data_ptr()),
            ctypes.c_int64(delay_ns),
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        )
    )
