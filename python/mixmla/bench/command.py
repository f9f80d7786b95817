"""Runs `mixmla bench`: tables go to standard output, progress to standard error."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from mixmla.bench import leaderboard, operations, options, peers, text
from mixmla.bench.decode import DecodeBench, format_exception
from mixmla.bench.implementation import Implementation
from mixmla.bench.options import UsageError
from mixmla.bench.report import Report
from mixmla.bench.roofline import Roofline
from mixmla.bench.suites import DecodeSpec, TableSpec
from mixmla.bench.timing import GPU_TIMERS, Timer, WallTimer

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def run(arguments: argparse.Namespace) -> int:
    """Returns 0, or 1 if a call of mixmla failed or was inaccurate."""
    _check_output_paths(arguments.json, arguments.plot)
    report = _print_saved_report(arguments.load) if arguments.load else _run_suites(arguments)
    if arguments.json:
        report.save(arguments.json)
    if arguments.plot:
        _save_plot(report, arguments.plot)
    return 0 if report.passed else 1


def _check_output_paths(json: Path | None, plot: Path | None) -> None:
    """Runs before any measurement, so that a mistyped path does not discard the results."""
    for option, path in (("--json", json), ("--plot", plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise UsageError(f"{option}: got {path}, expected a file in an existing directory")
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot: got {plot}, expected a suffix of {', '.join(_PLOT_SUFFIXES)}")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot requires matplotlib: pip install matplotlib")


def _print_saved_report(path: Path) -> Report:
    try:
        report = Report.load(path)
        tables = [text.render_table(table) for table in report.tables]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"--load: got {path}, expected a report saved by --json ({format_exception(error)})"
        ) from error
    print(_format_heading(report), *tables, sep="\n")
    return report


def _run_suites(arguments: argparse.Namespace) -> Report:
    device = options.get_device(arguments)
    specs = options.make_table_specs(arguments, device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    submissions = [_load_submission(path) for path in arguments.submission or []]
    needs_peers = any(isinstance(spec, DecodeSpec) and spec.with_peers for _, spec in specs)
    installed_peers = _load_peers(arguments, device) if needs_peers else []

    report = Report(_get_device_name(device), _get_versions())
    print(_format_heading(report), flush=True)
    roofline = Roofline(device)
    bench = DecodeBench(device, roofline)
    progress = _make_progress_printer([spec for _, spec in specs])

    @functools.cache
    def get_timer(name: str) -> Timer:
        return GPU_TIMERS[name]() if device.type == "cuda" else WallTimer()

    for suite, spec in specs:
        step = functools.partial(progress, suite)
        if isinstance(spec, DecodeSpec):
            other_implementations = [*(installed_peers if spec.with_peers else []), *submissions]
            table = bench.run(
                suite, spec, other_implementations, get_timer(spec.timing or "graph"), step
            )
        else:
            table = operations.run(suite, spec, device, roofline, get_timer("graph"), step)
        report.tables.append(table)
        print(text.render_table(table), flush=True)
        if arguments.json:  # An interrupted run keeps its finished tables.
            report.save(arguments.json)
    return report


def _load_submission(path: Path) -> Implementation:
    try:
        return leaderboard.load_submission(path)
    except Exception as error:  # The file is the user's program, and may raise anything.
        raise UsageError(f"--submission {path}: {format_exception(error)}") from error


def _load_peers(arguments: argparse.Namespace, device: torch.device) -> list[Implementation]:
    implementations = []
    for name in options.get_peer_names(arguments):
        try:
            implementations += peers.load_peer(name, device)
        except ImportError as error:
            if name in (arguments.peers or []):
                raise UsageError(f"--peers {name}: {error}") from error
            if device.type == "cuda":
                print(f"skipping peer {name}: {error}", file=sys.stderr)
    return implementations


def _make_progress_printer(specs: Sequence[TableSpec]) -> Callable[[str, str], None]:
    total = sum(len(spec.cases if isinstance(spec, DecodeSpec) else spec.formats) for spec in specs)
    steps, start = itertools.count(1), time.monotonic()

    def print_progress(suite: str, step: str) -> None:
        elapsed = time.monotonic() - start
        print(f"[{next(steps)}/{total}, {elapsed:.1f} s] {suite}: {step}", file=sys.stderr)

    return print_progress


def _get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()}), threads: {torch.get_num_threads()}"


def _get_versions() -> dict[str, str]:
    """Returns `__version__` of mixmla, PyTorch and each imported peer package that has one."""
    names = ("mixmla", "torch", "flash_mla", "vllm", "flashinfer")
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    return {name: str(version) for name, version in versions.items() if version}


def _format_heading(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    return f"{report.device}; {versions}\n"


def _save_plot(report: Report, path: Path) -> None:
    from mixmla.bench import plot  # matplotlib is optional.

    tables = [
        table for table in report.tables if table.kind == "decode" and table.get_mixmla_formats()
    ]
    if not tables:
        raise UsageError("--plot: got a report with no decode table, expected at least one")
    plot.save_plot(tables[0], report.device, path)
