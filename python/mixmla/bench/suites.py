"""The named suites. Each is a list of table specifications."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from mixmla._formats import FORMATS
from mixmla.bench.case import WIDTHS, Case

HEADLINE_FORMATS = ("bf16", "fp8", "mxfp4")


@dataclass(frozen=True)
class Baseline:
    """A case's time is divided by that of `make_case(case)` in the same format."""

    name: str
    make_case: Callable[[Case], Case]


@dataclass(frozen=True)
class DecodeSpec:
    cases: tuple[Case, ...]
    formats: tuple[str, ...] = HEADLINE_FORMATS
    with_peers: bool = False
    baseline: Baseline | None = None
    timing: str | None = None
    """None: a graph on a GPU, the wall clock on a CPU."""
    interface: str = "decode"


@dataclass(frozen=True)
class OperationsSpec:
    formats: tuple[str, ...] = tuple(FORMATS)


TableSpec = DecodeSpec | OperationsSpec


@dataclass(frozen=True)
class Suite:
    summary: str
    tables: tuple[TableSpec, ...]
    devices: tuple[str, ...] = ("cuda",)
    """The kinds of device on which `--suite all` includes it."""


def _make_uniform(batch: int, length: int, **properties: Any) -> Case:
    return Case((length,) * batch, **properties)


def _replace_all(cases: Iterable[Case], **properties: Any) -> tuple[Case, ...]:
    return tuple(replace(case, **properties) for case in cases)


def _make_baseline(name: str, **properties: Any) -> Baseline:
    return Baseline(name, lambda case: replace(case, **properties))


def _make_random_batch(batch: int, max_length: int) -> Case:
    generator = random.Random(batch)
    return Case(tuple(generator.randint(1, max_length) for _ in range(batch)))


def _make_uniform_32(case: Case) -> Case:
    return replace(case, lengths=(max(round(sum(case.lengths) / 32), 1),) * 32)


_EIGHT = tuple(
    _make_uniform(batch, length) for batch in (4, 32, 64, 256) for length in (1024, 8192)
)

# The compute-bound shapes come last: they lower the GPU's clock for whichever shape runs next.
_OTHER = (
    _make_uniform(1, 4096),
    _make_uniform(4, 4096, heads=128),
    _make_uniform(1, 131072),
    _make_uniform(64, 4096, query_tokens=2),
    _make_uniform(64, 4096, heads=32),
    _make_uniform(64, 4096, query_tokens=4),
    _make_uniform(64, 4096, heads=64),
    _make_uniform(64, 4096, heads=128),
    _make_uniform(64, 4096, heads=128, query_tokens=2),
)

_RAGGED = (
    Case((32768, *[512] * 15)),
    Case((131072, *[1024] * 31)),
    Case((*[200] * 127, 65536)),
    Case((*[1024] * 100, 262144, *[1024] * 155)),
    _make_random_batch(7, 10000),
    _make_random_batch(37, 8191),
    _make_random_batch(133, 3001),
    _make_random_batch(301, 5003),
)

# Powers of two, their midpoints, and both sides of divisors and multiples of an H100's 132 SMs.
_BATCHES = sorted(
    {2**power for power in range(10)}
    | {3 * 2**power for power in range(8)}
    | {sm_count + extra for sm_count in (33, 66, 132, 264) for extra in (0, 1)}
)

_PAGE_VARIANTS = (
    tuple(case.to_ragged() for case in _EIGHT),
    _replace_all(_EIGHT, page_size=16),
    _replace_all(_EIGHT, page_size=1),
    _replace_all(_EIGHT, page_size=1, index="page_list"),
)

_TOP_K = tuple(
    _make_uniform(128, 32768, heads=heads, query_tokens=2, top_k=2048) for heads in (128, 64, 16)
)

_HEADS = (
    *(_make_uniform(4, 1024, heads=heads) for heads in (1, 4, 5, 8, 12, 16)),
    *(
        _make_uniform(64, 4096, heads=heads)
        for heads in (1, 4, 5, 8, 12, 16, 20, 32, 40, 64, 96, 128)
    ),
)

_CPU_16_HEADS = (
    _make_uniform(1, 4096),
    _make_uniform(4, 1024),
    _make_uniform(4, 8192),
    _make_uniform(32, 1024),
    _make_uniform(32, 8192),
)
_CPU_128_HEADS = (_make_uniform(1, 4096, heads=128), _make_uniform(4, 4096, heads=128))

_PAGES_OF_64 = _make_baseline("pages of 64", index="block_table", page_size=64, shuffled=True)

SUITES = {
    "eight": Suite(
        "the eight shapes, with peers (the default on a GPU)",
        (DecodeSpec(_EIGHT, with_peers=True),),
    ),
    "other": Suite(
        "one request, more heads and more query tokens, with peers",
        (DecodeSpec(_OTHER, with_peers=True),),
    ),
    "top-k": Suite(
        "sparse attention on fp8_block, with peers",
        (DecodeSpec(_TOP_K, formats=("fp8_block",), with_peers=True),),
    ),
    "ragged": Suite(
        "uneven batches against a uniform batch of 32 with as many tokens",
        (DecodeSpec(_RAGGED, baseline=Baseline("uniform 32", _make_uniform_32)),),
    ),
    "batch": Suite(
        "batch 1 to 512",
        (DecodeSpec(tuple(_make_uniform(batch, 2048) for batch in _BATCHES)),),
    ),
    "pages": Suite(
        "Ragged and pages of 16 and 1 against pages of 64",
        tuple(DecodeSpec(cases, baseline=_PAGES_OF_64) for cases in _PAGE_VARIANTS),
    ),
    "widths": Suite(
        "every row width",
        (DecodeSpec(tuple(_make_uniform(64, 4096, width=width) for width in WIDTHS)),),
    ),
    "heads": Suite(
        "1 to 128 heads against 16",
        (DecodeSpec(_HEADS, baseline=_make_baseline("16 heads", heads=16)),),
    ),
    "invariant": Suite(
        "batch_invariant=True against the default",
        (
            DecodeSpec(
                _replace_all(_EIGHT, batch_invariant=True),
                baseline=_make_baseline("default", batch_invariant=False),
            ),
        ),
    ),
    "host": Suite(
        "host time of an eager call",
        tuple(
            DecodeSpec(_EIGHT[:1], timing="host", interface=interface)
            for interface in ("decode", "no_workspace", "gpumode", "flash_mla")
        ),
    ),
    "leaderboard": Suite(
        "the eight shapes through custom_kernel, timed as the leaderboard does",
        (DecodeSpec(_EIGHT, timing="leaderboard", interface="gpumode"),),
    ),
    "operations": Suite(
        "append, gather, quantize and merge against a copy",
        (OperationsSpec(),),
        devices=("cuda", "cpu"),
    ),
    "cpu": Suite(
        "1x4K to 32x8K against PyTorch's fused attention (the default on a CPU)",
        (DecodeSpec(_CPU_16_HEADS, with_peers=True), DecodeSpec(_CPU_128_HEADS, with_peers=True)),
        devices=("cpu",),
    ),
    "threads": Suite(
        "one CPU thread against two",
        (
            DecodeSpec(
                _replace_all([_make_uniform(1, 32768), _make_uniform(32, 1024)], threads=1),
                baseline=_make_baseline("2 threads", threads=2),
            ),
        ),
        devices=("cpu",),
    ),
}
