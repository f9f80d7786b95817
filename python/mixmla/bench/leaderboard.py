"""Adapts a GPU MODE leaderboard `custom_kernel` to `Implementation`."""

from __future__ import annotations

import importlib.util
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mixmla import Cache
from mixmla._formats import FORMATS
from mixmla.bench.case import SOFTMAX_SCALE, Case
from mixmla.bench.implementation import Binder, Call, Implementation
from mixmla.bench.inputs import Inputs
from mixmla.compat import aiter

LEADERBOARD_FORMATS = ("bf16", "fp8", "mxfp4")

CustomKernel = Callable[[Any], Tensor]


def make_implementation(
    name: str, kernel: CustomKernel, formats: tuple[str, ...]
) -> Implementation:
    return Implementation(name, formats, partial(_convert_case, formats), partial(_prepare, kernel))


def load_submission(path: Path) -> Implementation:
    """Imports `path` and returns its `custom_kernel`, which may read any of the three formats."""
    # Submissions import these from the leaderboard's own modules.
    _provide_module("task", input_t=Any, output_t=Any)
    _provide_module("utils", make_match_reference=_make_match_reference)
    if torch.version.hip is None:  # AITER itself runs only on ROCm.
        aiter.install()

    spec = importlib.util.spec_from_file_location(f"submission_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("expected a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return make_implementation(path.name, module.custom_kernel, LEADERBOARD_FORMATS)


def _provide_module(name: str, **attributes: object) -> None:
    module = types.ModuleType(name)
    vars(module).update(attributes)
    sys.modules.setdefault(name, module)


def _make_match_reference(
    reference: CustomKernel, **tolerances: Any
) -> Callable[[Any, Tensor], tuple[bool, str]]:
    """Returns the leaderboard's `check_implementation`, which the benchmark does not call."""

    def check_implementation(data: Any, output: Tensor) -> tuple[bool, str]:
        is_close = torch.allclose(output, reference(data), **tolerances)
        return is_close, "" if is_close else f"output differs from the reference at {tolerances}"

    return check_implementation


def _convert_case(formats: tuple[str, ...], case: Case) -> Case | None:
    is_supported = (
        set(formats) <= set(LEADERBOARD_FORMATS) and case.width == (512, 64) and case.top_k is None
    )
    return case.to_ragged() if is_supported and not case.batch_invariant else None


def _prepare(kernel: CustomKernel, inputs: Inputs) -> Iterator[Binder]:
    case = inputs.case
    config = {
        "batch_size": case.batch,
        "num_heads": case.heads,
        "num_kv_heads": 1,
        "qk_head_dim": case.row_dim,
        "kv_lora_rank": case.latent_dim,
        "qk_rope_head_dim": case.row_dim - case.latent_dim,
        "v_head_dim": case.latent_dim,
        "q_seq_len": case.query_tokens,
        "kv_seq_len": max(case.lengths),
        "sm_scale": SOFTMAX_SCALE,
    }

    def bind(caches: dict[str, Cache]) -> Call:
        kv_data = {format: _make_kv_data(cache) for format, cache in caches.items()}
        return partial(kernel, (inputs.q, kv_data, inputs.q_indptr, inputs.kv_indptr, config))

    yield bind


def _make_kv_data(cache: Cache) -> Tensor | tuple[Tensor, Tensor]:
    if cache.scale is None:
        return cache.data
    format = FORMATS[cache.format]
    if format.has_per_tensor_scale:
        return cache.data, cache.scale.reshape(1)
    scale = cache.scale.flatten(0, 1).view(torch.float8_e8m0fnu)
    return cache.data.view(format.element_dtype), scale
