"""Times and checks append, gather, quantize and merge on large inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import mixmla
from mixmla import reference
from mixmla._formats import FORMATS
from mixmla.bench.case import DEFAULT_WIDTH, get_row_bytes
from mixmla.bench.decode import format_exception
from mixmla.bench.inputs import make_generator, make_normal
from mixmla.bench.report import MIXMLA_NAME, Measurement, Table
from mixmla.bench.roofline import Roofline
from mixmla.bench.suites import OperationsSpec
from mixmla.bench.timing import Timer

ROWS = {"cuda": 1 << 19, "cpu": 1 << 17}
PAGE_SIZE = 64
ROW_DIM, LATENT_DIM, HEADS = sum(DEFAULT_WIDTH), DEFAULT_WIDTH[0], 16
MERGE_PARTS = (2, 8)

# By element type, the quantization error on unit-normal rows plus a margin. A wrong row gives 140%.
_ENCODING_ERROR = {
    torch.bfloat16: 1e-6,
    torch.float16: 1e-6,
    torch.float8_e4m3fn: 0.03,
    torch.float4_e2m1fn_x2: 0.12,
}
_BF16_ROUNDING_ERROR = 2**-8
_CHECK_STRIDE = 61

_OperationResult = tuple[float, float, float]
"""(time in microseconds, error, tolerance)"""


def run(
    suite: str,
    spec: OperationsSpec,
    device: torch.device,
    roofline: Roofline,
    timer: Timer,
    progress: Callable[[str], None],
) -> Table:
    count = ROWS[device.type]
    title = f"{count} bf16 rows, shuffled pages of {PAGE_SIZE}"
    table = Table(suite, title, timer.description, kind="operations")
    rows = make_normal(count, ROW_DIM, device=device, seed=6)
    pages = torch.randperm(count // PAGE_SIZE, device=device, generator=make_generator(device, 7))
    slots = (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)).flatten().int()
    copy_us_per_byte = roofline.measure_copy_us(2 * rows.nbytes, timer) / (2 * rows.nbytes)

    def measure(
        name: str, format: str, nbytes: int, operation: Callable[[], _OperationResult]
    ) -> None:
        row = Measurement(
            name, MIXMLA_NAME, format, nbytes=nbytes, floor_us=nbytes * copy_us_per_byte
        )
        try:
            row.time_us, error, tolerance = operation()
            row.error = error if math.isfinite(error) else None
            row.failure = None if error <= tolerance else f"wrong result: error {error:.2%}"
        except Exception as failure:  # One failure must not abort the run.
            row.failure = format_exception(failure)
        table.measurements.append(row)

    for format in spec.formats:
        progress(format)
        if DEFAULT_WIDTH not in FORMATS[format].supported_dims:
            continue
        nbytes = rows.nbytes + count * get_row_bytes(format, DEFAULT_WIDTH)
        amax_pass = rows.nbytes if FORMATS[format].has_per_tensor_scale else 0
        measure(
            "quantize", format, nbytes + amax_pass, partial(_time_quantize, rows, format, timer)
        )
        measure("append", format, nbytes, partial(_time_append, rows, slots, format, timer))
        measure("gather", format, nbytes, partial(_time_gather, rows, slots, format, timer))

    for parts in MERGE_PARTS:
        tokens = count // parts // HEADS
        outs = make_normal(parts, tokens, HEADS, LATENT_DIM, device=device, seed=8)
        lses = make_normal(parts, tokens, HEADS, device=device, seed=9).float()
        nbytes = (outs.nbytes + lses.nbytes) * (parts + 1) // parts
        measure(f"merge of {parts}", "bf16", nbytes, partial(_time_merge, outs, lses, timer))
    return table


def _time_quantize(rows: Tensor, format: str, timer: Timer) -> _OperationResult:
    time_us, cache = timer([partial(mixmla.quantize, rows, format)])
    slots = torch.arange(len(rows), device=rows.device)
    return (
        time_us,
        _compute_error(cache, slots, rows),
        _ENCODING_ERROR[FORMATS[format].element_dtype],
    )


def _time_append(rows: Tensor, slots: Tensor, format: str, timer: Timer) -> _OperationResult:
    cache = _make_paged_cache(rows, format)
    time_us, _ = timer([partial(mixmla.append, cache, rows, slots)])
    return (
        time_us,
        _compute_error(cache, slots, rows),
        _ENCODING_ERROR[FORMATS[format].element_dtype],
    )


def _time_gather(rows: Tensor, slots: Tensor, format: str, timer: Timer) -> _OperationResult:
    cache = _make_paged_cache(rows, format)
    time_us, gathered = timer([partial(mixmla.gather, cache, slots)])
    return time_us, _compute_error(cache, slots, gathered), _BF16_ROUNDING_ERROR


def _time_merge(outs: Tensor, lses: Tensor, timer: Timer) -> _OperationResult:
    time_us, (out, _) = timer([partial(mixmla.merge, outs, lses)])
    expected = reference.merge(outs[:, ::_CHECK_STRIDE], lses[:, ::_CHECK_STRIDE])
    error = reference.error(expected, out[::_CHECK_STRIDE])
    return time_us, error.tensor, reference.TENSOR_TOLERANCE


def _make_paged_cache(rows: Tensor, format: str) -> mixmla.Cache:
    return mixmla.quantize(rows.view(-1, PAGE_SIZE, ROW_DIM), format)


def _compute_error(cache: mixmla.Cache, slots: Tensor, rows: Tensor) -> float:
    """Returns the relative L2 distance of a sample of `rows` from the cache's `slots`."""
    stored = reference.gather(cache, slots[::_CHECK_STRIDE])
    return float((stored - rows[::_CHECK_STRIDE]).norm() / stored.norm())
