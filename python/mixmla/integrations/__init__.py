"""Adapters for model libraries. Each needs the extra of its own name, and is imported on use."""

import importlib
from types import ModuleType

__all__ = ["transformers", "vllm"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
