"""The package's files, dependencies and version."""

import importlib.resources
import importlib.util
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import mixmla
from mixmla.__main__ import main
from mixmla._formats import FORMATS

ROOT = Path(__file__).parents[2]


def test_the_package_ships_its_types():
    assert importlib.resources.files("mixmla").joinpath("py.typed").is_file()


def test_the_library_needs_neither_python_nor_torch_nor_a_cuda_runtime():
    path = importlib.util.find_spec("mixmla._native").origin
    headers = subprocess.check_output(["objdump", "--private-headers", path], text=True)
    needed = [line.split()[1] for line in headers.splitlines() if "NEEDED" in line]
    assert "libtvm_ffi.so" in needed
    assert not [
        name for name in needed if name.startswith(("libpy", "libtorch", "libc10", "libcu"))
    ]


def test_importing_loads_no_optional_dependency():
    program = "import sys, mixmla; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "mixmla.compat.flash_mla" in loaded
    assert not loaded & {"matplotlib", "transformers", "vllm", "torch._dynamo"}


def test_version_is_that_of_the_cmake_project(capsys):
    assert f"  VERSION {mixmla.__version__}\n" in (ROOT / "CMakeLists.txt").read_text()
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"mixmla {mixmla.__version__}\n"


def test_format_literal_lists_the_formats_of_the_library():
    assert typing.get_args(mixmla.Format) == tuple(FORMATS)


def test_the_example_in_the_manual_runs():
    page = (ROOT / "docs" / "api.md").read_text()
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["out"].isfinite().all()
