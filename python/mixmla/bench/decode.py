"""Times and checks decode."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mixmla import reference
from mixmla.bench import mixmla_impl
from mixmla.bench.case import Case
from mixmla.bench.implementation import Implementation
from mixmla.bench.inputs import CachePools, Inputs, count_copies
from mixmla.bench.report import MIXMLA_NAME, Measurement, Table
from mixmla.bench.roofline import Roofline
from mixmla.bench.suites import DecodeSpec
from mixmla.bench.timing import GraphTimer, HostTimer, Timer

# With this many query rows a GPU reaches its power limit, which would lower the clock during the
# next measurement.
_THROTTLING_QUERY_ROWS = 128
_COOLDOWN_SECONDS = 0.2

MAX_PEER_ERROR = 0.25
"""A larger error marks a peer as failed. Rounding to fp8 alone causes up to 10%."""

_LAYOUTS_PER_CASE = 4


class DecodeBench:
    def __init__(self, device: torch.device, roofline: Roofline) -> None:
        self._device = device
        self._roofline = roofline
        pools = CachePools(device)
        self._get_inputs = functools.lru_cache(_LAYOUTS_PER_CASE)(lambda case: Inputs(case, pools))
        # Many tables share cases and baselines, so each is measured only once.
        self._measure_mixmla_cached = functools.cache(self._measure_mixmla)

    def run(
        self,
        suite: str,
        spec: DecodeSpec,
        peers: Sequence[Implementation],
        timer: Timer,
        progress: Callable[[str], None],
    ) -> Table:
        shared, labels = _split_labels(spec.cases)
        table = Table(
            suite,
            title=", ".join(shared),
            method=f"{mixmla_impl.INTERFACES[spec.interface]}; {timer.description}",
            baseline=spec.baseline.name if spec.baseline else None,
        )
        for case, label in zip(spec.cases, labels, strict=True):
            progress(label)
            rows = [
                self._measure_with_baseline(spec, case, format, timer) for format in spec.formats
            ]
            rows += [self._measure(peer, case, timer) for peer in peers]
            table.measurements += [replace(row, shape=label) for row in rows if row]
        return table

    def _measure_with_baseline(
        self, spec: DecodeSpec, case: Case, format: str, timer: Timer
    ) -> Measurement | None:
        # error_vs_bf16 is reported only if the table computes the bf16 reference anyway.
        settings = (format, spec.interface, timer, "bf16" in spec.formats)
        row = self._measure_mixmla_cached(case, *settings)
        if row is None or spec.baseline is None:
            return row
        baseline = self._measure_mixmla_cached(spec.baseline.make_case(case), *settings)
        if baseline is None:
            return row
        failure = row.failure or (baseline.failure and f"its baseline: {baseline.failure}")
        return replace(row, baseline_us=baseline.time_us, failure=failure)

    def _measure_mixmla(
        self, case: Case, format: str, interface: str, timer: Timer, versus_bf16: bool
    ) -> Measurement | None:
        implementation = mixmla_impl.make_implementation(format, interface)
        row = self._measure(implementation, case, timer, versus_bf16=versus_bf16)
        if row is not None and row.time_us and not isinstance(timer, HostTimer):
            with _use_threads(case.threads):
                row.floor_us = self._roofline.measure_read_us(row.nbytes, timer)
                if self._device.type == "cpu":
                    row.matrix_gflops = self._roofline.measure_matrix_gflops()
        return row

    def _measure(
        self, implementation: Implementation, case: Case, timer: Timer, *, versus_bf16: bool = False
    ) -> Measurement | None:
        converted_case = implementation.convert_case(case)
        if converted_case is None:
            return None
        row = Measurement("", implementation.name, implementation.formats[0], flops=case.flops)
        inputs = self._get_inputs(converted_case)
        try:
            with _use_threads(case.threads):
                row.time_us, out = _time_fastest_variant(implementation, inputs, timer)
            _check_output(row, out, implementation, inputs)
            if versus_bf16 and row.format != "bf16" and not row.failure:
                row.error_vs_bf16 = reference.error(inputs.get_expected("bf16"), out).tensor
        except Exception as error:  # One failure must not abort the run.
            row.failure = format_exception(error)
        row.nbytes = case.get_nbytes(row.format)
        return row


def format_exception(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _time_fastest_variant(
    implementation: Implementation, inputs: Inputs, timer: Timer
) -> tuple[float, Tensor]:
    """Returns the time in microseconds and the output of the fastest variant."""
    case, formats = inputs.case, implementation.formats
    copies = max(count_copies(case.get_nbytes(format)) for format in formats)
    caches = [
        dict(zip(formats, copy, strict=True))
        for copy in zip(*(inputs.get_caches(format, copies) for format in formats), strict=True)
    ]
    results = []
    for bind in implementation.prepare(inputs):
        if (
            isinstance(timer, GraphTimer)
            and case.heads * case.query_tokens >= _THROTTLING_QUERY_ROWS
        ):
            time.sleep(_COOLDOWN_SECONDS)
        time_us, out = timer([bind(copy) for copy in caches])
        # Cloned, because the next graph reuses this one's memory.
        results.append((time_us, out.reshape(-1, case.heads, case.latent_dim).clone()))
    return min(results, key=lambda result: result[0])


def _check_output(
    row: Measurement, out: Tensor, implementation: Implementation, inputs: Inputs
) -> None:
    errors = {
        format: reference.error(inputs.get_expected(format), out)
        for format in implementation.formats
    }
    row.format, error = min(errors.items(), key=lambda item: item[1].tensor)
    row.error = error.tensor if math.isfinite(error.tensor) else None
    if not (
        error.acceptable if implementation.name == MIXMLA_NAME else error.tensor <= MAX_PEER_ERROR
    ):
        row.failure = f"wrong result: error {error.tensor:.2%}, worst row {error.row:.2%}"


def _split_labels(cases: Sequence[Case]) -> tuple[list[str], list[str]]:
    """Returns the labels that all `cases` share, and each case's other labels, joined."""
    case_labels = [case.get_labels() for case in cases]
    shared = [label for label in case_labels[0][1:] if all(label in other for other in case_labels)]
    return shared, [
        ", ".join(label for label in labels if label not in shared) for labels in case_labels
    ]


@contextlib.contextmanager
def _use_threads(count: int | None) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
