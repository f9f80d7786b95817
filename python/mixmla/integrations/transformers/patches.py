"""Detects the hooks and replaced methods that a call would skip if it bypassed a module."""

from __future__ import annotations

import functools

from torch import nn
from torch.nn.modules.module import (
    _global_forward_hooks,
    _global_forward_hooks_with_kwargs,
    _global_forward_pre_hooks,
)


def is_defined_in(function: object, package: str) -> bool:
    """Whether the code of a function or bound method belongs to a module under `package`."""
    # `functools.wraps` copies `__module__` to a wrapper, but not `__globals__`.
    module_name: str = getattr(function, "__globals__", {}).get("__name__", "")
    return module_name.startswith(package)


def get_forward(module: nn.Module) -> object:
    """Returns `module.forward`, without accelerate's `device_map` wrapper, which moves tensors."""
    forward = module.forward
    if (
        isinstance(forward, functools.partial)
        and is_defined_in(forward.func, "accelerate.hooks")
        and type(module._hf_hook).__name__ == "AlignDevicesHook"
    ):
        return module._old_forward
    return forward


def is_unpatched(module: nn.Module, package: str) -> bool:
    """Whether calling `module` runs only its own `forward` from `package`, with no hooks."""
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    if _global_forward_hooks or _global_forward_pre_hooks:
        return False
    forward = get_forward(module)
    return getattr(forward, "__self__", None) is module and is_defined_in(forward, package)


def count_kwargs_hooks(module: nn.Module) -> int:
    """Counts the hooks that receive the keyword arguments of a call to `module`."""
    return (
        len(module._forward_pre_hooks_with_kwargs)
        + len(module._forward_hooks_with_kwargs)
        + len(_global_forward_hooks_with_kwargs)
    )
