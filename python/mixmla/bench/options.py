"""Command-line options, and their conversion to table specifications."""

from __future__ import annotations

import argparse
import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mixmla._formats import FORMATS
from mixmla.bench import mixmla_impl, peers
from mixmla.bench.case import INDEXES, WIDTHS, Case
from mixmla.bench.suites import SUITES, DecodeSpec, TableSpec
from mixmla.bench.timing import GPU_TIMERS

_WIDTHS = {"{}+{}".format(*width): width for width in WIDTHS}
_MAX_HEADS = 128


class UsageError(Exception):
    """The command line is invalid, or cannot run on this machine."""


def format_suite_help() -> str:
    lines = [f"  {name:13}{suite.summary}" for name, suite in SUITES.items()]
    return "\n".join(["suites:", *lines, f"  {'all':13}every suite for the device"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to run").add_argument
    add(
        "--device",
        type=_parse_device,
        help="cpu, cuda or cuda:N (default: the GPU, if there is one)",
    )
    add("--suite", nargs="+", choices=[*SUITES, "all"], metavar="NAME", help="see below")
    add("--formats", nargs="+", choices=list(FORMATS))
    add("--peers", nargs="*", choices=[*peers.NAMES, "all", "none"], help="default: all installed")
    add("--submission", action="append", type=Path, metavar="FILE", help="a leaderboard entry")
    add("--timing", choices=list(GPU_TIMERS), help="GPU only (default: graph)")
    add(
        "--interface",
        choices=list(mixmla_impl.INTERFACES),
        help="how to call mixmla (default: decode)",
    )

    add = parser.add_argument_group(
        "overrides of a suite's cases; lists form a Cartesian product"
    ).add_argument
    add(
        "--shapes",
        nargs="+",
        type=_parse_shape,
        metavar="BATCHxLENGTH",
        help="such as 4x1024 32x8K",
    )
    add("--batch", nargs="+", type=_parse_count, metavar="N")
    add("--length", nargs="+", type=_parse_count, metavar="N")
    add("--heads", nargs="+", type=_parse_count, metavar="N")
    add("--query-tokens", nargs="+", type=_parse_count, metavar="N")
    add("--width", nargs="+", choices=list(_WIDTHS), help="latent_dim+rope_dim")
    add("--index", nargs="+", choices=INDEXES)
    add("--page-size", nargs="+", type=_parse_count, metavar="N")
    add("--top-k", nargs="+", type=_parse_count, metavar="K", help="sparse attention over K tokens")
    add(
        "--threads", nargs="+", type=_parse_count, metavar="N", help="CPU only (default: PyTorch's)"
    )
    add("--contiguous", action="store_true", help="do not shuffle the pages")
    add("--batch-invariant", action="store_true")

    add = parser.add_argument_group("files").add_argument
    add("--json", type=Path, metavar="FILE", help="save the report")
    add("--plot", type=Path, metavar="FILE", help="plot the first table; requires matplotlib")
    add(
        "--load", type=Path, metavar="FILE", help="print a saved --json report instead of measuring"
    )


def get_device(arguments: argparse.Namespace) -> torch.device:
    device = arguments.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"--device: got {device}, expected cpu or one of the {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def make_table_specs(
    arguments: argparse.Namespace, device: torch.device
) -> list[tuple[str, TableSpec]]:
    """Returns each table to measure, with the name of its suite."""
    names = arguments.suite or ["eight" if device.type == "cuda" else "cpu"]
    if "all" in names:
        names = [name for name, suite in SUITES.items() if device.type in suite.devices]
    specs = [(name, spec) for name in names for spec in SUITES[name].tables]
    if arguments.suite is None and (arguments.shapes or arguments.heads):
        specs = [("custom", specs[0][1])]

    updated: list[tuple[str, TableSpec]] = []
    for name, spec in specs:
        spec = replace(spec, formats=tuple(dict.fromkeys(arguments.formats or spec.formats)))
        if isinstance(spec, DecodeSpec):
            spec = _apply_overrides(spec, arguments)
            _validate_spec(spec, device)
        updated.append((name, spec))
    return list(dict.fromkeys(updated))


def _apply_overrides(spec: DecodeSpec, arguments: argparse.Namespace) -> DecodeSpec:
    cases = [updated for case in spec.cases for updated in _expand_case(case, arguments)]
    return replace(
        spec,
        cases=tuple(dict.fromkeys(cases)),
        timing=arguments.timing or spec.timing,
        interface=arguments.interface or spec.interface,
        with_peers=spec.with_peers if arguments.peers is None else bool(get_peer_names(arguments)),
    )


def get_peer_names(arguments: argparse.Namespace) -> list[str]:
    if arguments.peers is None or "all" in arguments.peers:
        return list(peers.NAMES)
    return [name for name in peers.NAMES if name in arguments.peers]


def _expand_case(case: Case, arguments: argparse.Namespace) -> list[Case]:
    shapes = arguments.shapes or []
    if arguments.batch or arguments.length:
        batches, lengths = arguments.batch or [case.batch], arguments.length or [max(case.lengths)]
        shapes = [*shapes, *itertools.product(batches, lengths)]
    choices: dict[str, list[Any] | None] = {
        "lengths": [(length,) * batch for batch, length in shapes],
        "heads": arguments.heads,
        "query_tokens": arguments.query_tokens,
        "width": [_WIDTHS[width] for width in arguments.width or []],
        "index": arguments.index,
        "page_size": arguments.page_size,
        "top_k": arguments.top_k,
        "threads": arguments.threads,
        "shuffled": [False] if arguments.contiguous else None,
        "batch_invariant": [True] if arguments.batch_invariant else None,
    }
    overrides = {name: values for name, values in choices.items() if values}
    cases = [
        replace(case, **dict(zip(overrides, values, strict=True)))
        for values in itertools.product(*overrides.values())
    ]
    return [case.to_ragged() if case.index == "ragged" else case for case in cases]


def _validate_spec(spec: DecodeSpec, device: torch.device) -> None:
    if spec.timing and device.type != "cuda":
        raise UsageError(
            f"--device: got {device}, expected cuda: {spec.timing!r} timing requires a GPU"
        )
    for case in spec.cases:
        if case.threads and device.type != "cpu":
            raise UsageError(f"--device: got {device}, expected cpu for a case with a thread count")
        if case.heads > _MAX_HEADS:
            raise UsageError(f"--heads: got {case.heads}, expected at most {_MAX_HEADS}")
        length = min(case.lengths)
        for option, count in (("--top-k", case.top_k or 1), ("--query-tokens", case.query_tokens)):
            if count > length:
                raise UsageError(f"{option}: got {count}, expected at most the length, {length}")


def _parse_count(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)([kK]?)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a count such as 64 or 8K")
    return int(match[1]) * (1024 if match[2] else 1)


def _parse_shape(text: str) -> tuple[int, int]:
    batch, separator, length = text.partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected batch x length such as 32x8K")
    return _parse_count(batch), _parse_count(length)


def _parse_device(text: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected cpu, cuda or cuda:N")
    return torch.device(text)
