"""Renders a table as text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mixmla.bench.report import MIXMLA_NAME, Measurement, Table, compute_geomean, compute_ratio


@dataclass(frozen=True)
class _Column:
    heading: tuple[str, str]
    values: Sequence[float | None]
    pattern: str
    summary: Callable[[Sequence[float | None]], float | None] = compute_geomean


def render_table(table: Table) -> str:
    blocks = [f"== {table.suite}: {table.title}\n   {table.method}"]
    if table.kind == "operations":
        blocks.append(_render_operations(table))
    else:
        blocks += [_render_mixmla(table, format) for format in table.get_mixmla_formats()]
        if table.get_peer_keys():
            blocks.append(_render_peers(table))
    if not table.get_mixmla_formats():
        blocks.append("mixmla supports none of these cases with these formats and interface.")
    failures = [
        f"FAILED {row.contender} {row.format} {row.shape}: {row.failure}"
        for row in table.measurements
        if row.failure
    ]
    return "\n\n".join(filter(None, [*blocks, "\n".join(failures)])) + "\n"


def _render_mixmla(table: Table, format: str) -> str:
    rows = table.get_rows((MIXMLA_NAME, format))
    times_us = [None if row.failure else row.time_us for row in rows]

    def divide_by_time(amounts: Sequence[float | None]) -> list[float | None]:
        return [
            compute_ratio(amount, time_us)
            for amount, time_us in zip(amounts, times_us, strict=True)
        ]

    def divide_time_by(others_us: Sequence[float | None]) -> list[float | None]:
        return [compute_ratio(1, inverse) for inverse in divide_by_time(others_us)]

    def make_speedup_column(heading: tuple[str, str], others_us: dict[str, float]) -> _Column:
        return _Column(
            heading, divide_by_time([others_us.get(row.shape) for row in rows]), "{:.2f}x"
        )

    # Rates apply only to device times, which are the measurements that have a floor.
    gigabytes = [row.nbytes / 1e3 if row.floor_us else None for row in rows]
    gigaflops = [row.flops / 1e3 if row.floor_us else None for row in rows]
    matrix_us = [compute_ratio(row.flops / 1e3, row.matrix_gflops) for row in rows]
    columns = [
        _Column(("", "us"), times_us, "{:.1f}"),
        _Column(("", "GB/s"), divide_by_time(gigabytes), "{:.1f}" if any(matrix_us) else "{:.0f}"),
        _Column(("", "GFLOP/s"), divide_by_time(gigaflops), "{:.0f}"),
        _Column(("of fp32", "matmul"), divide_by_time(matrix_us), "{:.0%}"),
        _Column(("floor", "us"), [row.floor_us for row in rows], "{:.1f}"),
        _Column(("time /", "floor"), divide_time_by([row.floor_us for row in rows]), "{:.2f}"),
        _Column(
            ("time /", table.baseline or ""),
            divide_time_by([r.baseline_us for r in rows]),
            "{:.2f}",
        ),
        _Column(("", "error"), [row.error for row in rows], "{:.2%}", _get_max_error),
        _Column(
            ("error", "vs bf16"), [row.error_vs_bf16 for row in rows], "{:.1%}", _get_max_error
        ),
    ]
    comparable_peers = table.get_comparable_peers(format)
    if len(comparable_peers) > 1:
        columns.append(
            make_speedup_column(
                ("best", comparable_peers[0][1]), table.get_best_times_us(comparable_peers)
            )
        )
    columns += [
        make_speedup_column(peer, table.get_times_us(peer)) for peer in table.get_peer_keys()
    ]
    return _render_grid(f"{MIXMLA_NAME} {format}", [row.shape for row in rows], columns)


def _render_peers(table: Table) -> str:
    shapes = list(dict.fromkeys(row.shape for row in table.measurements))
    columns = []
    for peer in table.get_peer_keys():
        times_us, errors = (
            table.get_times_us(peer),
            {r.shape: r.error for r in table.get_rows(peer)},
        )
        columns += [
            _Column((peer[0], f"{peer[1]} us"), [times_us.get(s) for s in shapes], "{:.1f}"),
            _Column(("", "error"), [errors.get(s) for s in shapes], "{:.2%}", _get_max_error),
        ]
    return _render_grid("peers", shapes, columns)


def _render_operations(table: Table) -> str:
    rows = table.measurements

    def divide_by_time(amount: Callable[[Measurement], float | None]) -> list[float | None]:
        return [None if row.failure else compute_ratio(amount(row), row.time_us) for row in rows]

    columns = [
        _Column(("", "us"), [row.time_us for row in rows], "{:.1f}"),
        _Column(("", "GB/s"), divide_by_time(lambda row: row.nbytes / 1e3), "{:.0f}"),
        _Column(("of copy", "bandwidth"), divide_by_time(lambda row: row.floor_us), "{:.0%}"),
        _Column(("", "error"), [row.error for row in rows], "{:.2%}", _get_max_error),
    ]
    return _render_grid(MIXMLA_NAME, [f"{row.shape}, {row.format}" for row in rows], columns)


def _get_max_error(errors: Sequence[float | None]) -> float | None:
    return max((error for error in errors if error is not None), default=None)


def _render_grid(title: str, labels: Sequence[str], columns: Sequence[_Column]) -> str:
    """Aligns the non-empty `columns`, and adds a summary line if there are several rows."""
    first = ["", title, *labels, "geomean"]
    cells = [[label.ljust(max(map(len, first))) for label in first]]
    for column in columns:
        if any(value is not None for value in column.values):
            values = [*column.values, column.summary(column.values)]
            texts = [*column.heading]
            texts += ["-" if value is None else column.pattern.format(value) for value in values]
            cells.append([text.rjust(max(map(len, texts))) for text in texts])
    lines = ["  ".join(line).rstrip() for line in zip(*cells, strict=True)]
    return "\n".join(filter(None, lines if len(labels) > 1 else lines[:-1]))
