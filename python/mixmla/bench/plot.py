"""Plots a decode table: mean times with their errors, and the ratio on each shape."""

from __future__ import annotations

import itertools
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mixmla._formats import FORMATS
from mixmla.bench.report import MIXMLA_NAME, SeriesKey, Table, compute_geomean, compute_ratio

_PALETTE = ("#2b6cb0", "#6b46c1", "#159570", "#e0662b", "#b7791f", "#c53070", "#0e8fa3", "#5f7f1f")
_FORMAT_COLORS = dict(zip(FORMATS, itertools.cycle(_PALETTE)))
_PEER_COLOR = "#c3cad3"
_TEXT_COLOR = "#1f2933"
_SECONDARY_TEXT_COLOR = "#616e7c"
_GROUP_GAP = 0.6


def save_plot(table: Table, device: str, path: Path) -> None:
    figure = Figure(figsize=(12, 5.2), dpi=130, layout="constrained")
    means, ratios = figure.subplots(1, 2, width_ratios=(1, 1.15), gridspec_kw={"wspace": 0.06})
    _draw_means(means, table)
    _draw_ratios(ratios, table)
    for axes in (means, ratios):
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.spines["bottom"].set_color(_PEER_COLOR)
        axes.tick_params(length=0, colors=_TEXT_COLOR)
    footnote = (
        f"{device}; {table.title}; {table.method}.\n"
        "Error is the largest relative L2 against fp64 on the values that the cache holds; "
        "it leaves out the cost of quantizing the cache."
    )
    figure.supxlabel(footnote, size=8.5, color=_SECONDARY_TEXT_COLOR)
    figure.savefig(path, facecolor="white", bbox_inches="tight", pad_inches=0.2)


def _draw_means(axes: Axes, table: Table) -> None:
    shapes = list(dict.fromkeys(row.shape for row in table.measurements))
    means_us: dict[SeriesKey, float] = {}
    for series_key in table.get_series_keys():
        if mean_us := compute_geomean(map(table.get_times_us(series_key).get, shapes)):
            means_us[series_key] = mean_us

    position, ticks = 0.0, {}
    for format, color in _FORMAT_COLORS.items():
        group = sorted((e for e in means_us if e[1] == format), key=means_us.__getitem__)
        for series_key in group:
            is_mixmla, rows = series_key[0] == MIXMLA_NAME, table.get_rows(series_key)
            error = max(row.error or 0 for row in rows)
            bar = axes.barh(
                position, means_us[series_key], color=color if is_mixmla else _PEER_COLOR
            )
            axes.bar_label(
                bar,
                [f"{means_us[series_key]:,.1f} µs, error {error:.1%}"],
                padding=4,
                size=9,
                color=_TEXT_COLOR if is_mixmla else _SECONDARY_TEXT_COLOR,
                weight="bold" if is_mixmla else "normal",
            )
            if floor_us := compute_geomean(row.floor_us for row in rows):
                axes.vlines(floor_us, position - 0.4, position + 0.4, color="white", linewidth=1.5)
            ticks[position] = " ".join(series_key)
            position += 1
        position += _GROUP_GAP if group else 0

    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.invert_yaxis()
    axes.set_xlim(0, 1.45 * max(means_us.values(), default=1))
    axes.set_xlabel("µs per call; a white mark is the time to only read the cache", size=9)
    _set_title(axes, f"Geometric mean of {len(shapes)} shapes" if len(shapes) > 1 else shapes[0])


def _draw_ratios(axes: Axes, table: Table) -> None:
    formats = table.get_mixmla_formats()
    shapes = list(dict.fromkeys(row.shape for row in table.measurements))
    bar_width = 0.84 / len(formats)
    for format_index, format in enumerate(formats):
        label, ratios = _compute_ratios(table, format)
        offset = (format_index - (len(formats) - 1) / 2) * bar_width
        bars = axes.bar(
            [shapes.index(shape) + offset for shape in ratios],
            list(ratios.values()),
            bar_width,
            color=_FORMAT_COLORS[format],
            label=label,
        )
        axes.bar_label(bars, fmt="%.2f", size=8, padding=3, rotation=90, color=_TEXT_COLOR)

    axes.axhline(1, color=_TEXT_COLOR, linewidth=0.8, linestyle=(0, (4, 3)))
    rotate_labels = sum(map(len, shapes)) > 60
    axes.set_xticks(range(len(shapes)), shapes, rotation=90 if rotate_labels else 0)
    axes.set_xlabel("batch x length", size=9)
    axes.set_yticks([1], ["1x"])
    axes.margins(x=0.02, y=0.22)
    axes.legend(frameon=False, ncols=len(formats), loc="upper center", fontsize=9)
    _set_title(
        axes, "Speed-up over the best peer on each shape" if table.get_peer_keys() else "Time ratio"
    )


def _compute_ratios(table: Table, format: str) -> tuple[str, dict[str, float]]:
    """Returns a legend label, and by shape the speed-up or the time over baseline or floor."""
    rows = [row for row in table.get_rows((MIXMLA_NAME, format)) if not row.failure]
    if comparable_peers := table.get_comparable_peers(format):
        best_us = table.get_best_times_us(comparable_peers)
        label = f"{format} vs {comparable_peers[0][1]} peers"
        ratios = {row.shape: compute_ratio(best_us.get(row.shape), row.time_us) for row in rows}
    else:
        label = f"{format} / {table.baseline or 'floor'}"
        ratios = {
            row.shape: compute_ratio(row.time_us, row.baseline_us or row.floor_us) for row in rows
        }
    return label, {shape: value for shape, value in ratios.items() if value}


def _set_title(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="left", size=12, weight="bold", color=_TEXT_COLOR)
