"""mixmla as an `Implementation`, through each of its interfaces."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import mixmla
from mixmla._formats import FORMATS
from mixmla.bench import leaderboard
from mixmla.bench.case import SOFTMAX_SCALE, Case
from mixmla.bench.implementation import Binder, Call, Implementation
from mixmla.bench.inputs import Inputs
from mixmla.bench.report import MIXMLA_NAME
from mixmla.compat import flash_mla, gpumode

INTERFACES = {
    "decode": "decode with out and workspace",
    "no_workspace": "decode with out",
    "gpumode": "compat.gpumode.custom_kernel",
    "flash_mla": "compat.flash_mla",
}


def make_implementation(format: str, interface: str) -> Implementation:
    if interface == "gpumode":
        kernel: Any = gpumode.custom_kernel  # `leaderboard` skips the formats that it lacks.
        return leaderboard.make_implementation(
            MIXMLA_NAME, partial(kernel, format=format), (format,)
        )
    if interface == "flash_mla":
        convert_case = partial(_convert_flash_mla_case, format)
        return Implementation(
            MIXMLA_NAME, (format,), convert_case, partial(_prepare_flash_mla, format)
        )
    return Implementation(
        MIXMLA_NAME,
        (format,),
        partial(_convert_case, format),
        partial(_prepare_decode, format, with_workspace=interface == "decode"),
    )


def _convert_case(format: str, case: Case) -> Case | None:
    return case if case.width in FORMATS[format].supported_dims else None


def _prepare_decode(format: str, inputs: Inputs, *, with_workspace: bool) -> Iterator[Binder]:
    case, q = inputs.case, inputs.get_query(format)
    options: dict[str, Any] = {
        "softmax_scale": SOFTMAX_SCALE,
        "batch_invariant": case.batch_invariant,
    }
    if with_workspace:
        nbytes = mixmla.workspace_bytes(q, inputs.get_caches(format, 1)[0], inputs.index, **options)
        options["workspace"] = mixmla.Workspace(inputs.device, nbytes=nbytes)
    options["out"] = q.new_full((len(q), case.heads, case.latent_dim), math.nan)
    yield lambda caches: partial(mixmla.decode, q, caches[format], inputs.index, **options)


def _convert_flash_mla_case(format: str, case: Case) -> Case | None:
    """FlashMLA's interface has no mxfp4, and its fp8 call has no top-k or batch invariance."""
    if format == "mxfp4" or (format == "fp8" and (case.top_k is not None or case.batch_invariant)):
        return None
    return _convert_case(format, replace(case.to_paged(), index="block_table"))


def _prepare_flash_mla(format: str, inputs: Inputs) -> Iterator[Binder]:
    case = inputs.case
    batch_shape = (case.batch, case.query_tokens)
    q = inputs.get_query(format).unflatten(0, batch_shape)
    metadata = flash_mla.get_mla_metadata()
    arguments = (inputs.table, inputs.lengths, case.latent_dim, *metadata, SOFTMAX_SCALE)
    causal = case.top_k is None
    indices = None if causal else inputs.top_k_slots.unflatten(0, batch_shape)

    def bind(caches: dict[str, mixmla.Cache]) -> Call:
        keys, scale = caches[format].data.unsqueeze(2), caches[format].scale
        if format == "fp8":
            call = partial(flash_mla.flash_mla_with_kvcache_fp8, descale_k=scale)
        else:
            call = partial(
                flash_mla.flash_mla_with_kvcache,
                is_fp8_kvcache=format == "fp8_block",
                indices=indices,
                enable_batch_invariant=case.batch_invariant,
            )
        call = partial(call, q, keys, *arguments, causal)
        return lambda: call()[0]

    yield bind
