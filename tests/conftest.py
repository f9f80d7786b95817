"""Fixtures shared by all tests. A test that takes `device` runs on both back ends."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")
    config.addinivalue_line(
        "markers", "untested_kernels: on NVIDIA, needs a build with MIXMLA_UNTESTED_KERNELS=ON"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("MIXMLA_REQUIRE_GPU"):
            pytest.exit("these tests need a CUDA device, and PyTorch finds none", returncode=1)
        pytest.skip("no CUDA device")
    has_released_kernels = torch.version.cuda and os.environ.get("MIXMLA_UNTESTED_KERNELS") != "ON"
    if (
        has_released_kernels
        and item.get_closest_marker("gpu")
        and item.get_closest_marker("untested_kernels")
    ):
        pytest.skip("needs MIXMLA_UNTESTED_KERNELS=ON: see docs/untested-kernels.md")


def pytest_runtest_teardown(item):
    """Ends the process after a kernel fault, which would fail every later test in it too.

    pytest-xdist then starts a new worker.
    """
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except torch.AcceleratorError as error:
        if not hasattr(item.config, "workerinput"):
            pytest.exit(f"{item.nodeid} broke the CUDA context: {error}", returncode=1)
        os._exit(1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def gpu(request):
    """The device for a test that applies only to a GPU."""
    return torch.device(request.param)


@pytest.fixture
def default_device(device):
    """Makes `device` PyTorch's default, and seeds its generator."""
    torch.manual_seed(0)
    with device:
        yield
