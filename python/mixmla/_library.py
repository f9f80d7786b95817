"""Loads the compiled library, and checks the torch properties that DLPack does not carry."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import tvm_ffi


def _load_library() -> Any:
    spec = importlib.util.find_spec("mixmla._native")
    if spec is None or spec.origin is None:
        raise ImportError("mixmla's compiled library is missing: install mixmla with pip")
    # The library calls this once per thread. It applies torch.set_num_threads to that thread.
    tvm_ffi.register_global_func("mixmla.initialize_thread", torch.get_num_threads, override=True)
    return tvm_ffi.load_module(spec.origin)


native = _load_library()
"""The functions of src/python/module.cpp."""

__version__: str = native.get_version()

increment_versions: Callable[[Sequence[Any]], None] = torch._C._increment_version
"""Tells autograd that the given tensors were written in place; skips inference tensors. The public
wrapper, torch.autograd.graph.increment_version, takes three times as long."""


def raise_type_error(name: str, value: object, expected: str) -> NoReturn:
    raise TypeError(f"{name}: got {type(value).__name__}, expected {expected}") from None


def any_requires_grad(*tensors: torch.Tensor | None) -> bool:
    for tensor in tensors:  # noqa: SIM110 (a generator takes twice as long)
        if tensor is not None and tensor.requires_grad:
            return True
    return False


CONVERSION_ERRORS = (AttributeError, BufferError, RuntimeError)
"""Raised for an argument that cannot be converted to DLPack. To save host time, the per-step calls
run `check_tensors` to name that argument only after one of these."""


def check_tensors(tensors: dict[str, object]) -> None:
    """Raises for a non-tensor, or a tensor with an unsupported grad mode, device or layout."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise_type_error(name, tensor, "a tensor")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name}: got a tensor that requires grad, expected one that does not: mixmla has "
                "no backward pass; detach it, or call under torch.no_grad()"
            )
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name}: got device {tensor.device}, expected cpu or cuda") from None
        if tensor.layout != torch.strided:
            raise TypeError(f"{name}: got layout {tensor.layout}, expected torch.strided") from None
