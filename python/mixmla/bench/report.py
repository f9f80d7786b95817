"""The results of a run. The field names are the keys of its JSON file."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mixmla._formats import FORMATS

MIXMLA_NAME = "mixmla"

_COMMON_PEER_FORMATS = ("fp8", "bf16")  # narrowest first

SeriesKey = tuple[str, str]
"""An implementation's name and the format that it read."""


@dataclass
class Measurement:
    """One implementation on one shape. A value that was not measured is None."""

    shape: str
    contender: str
    """The name of the implementation."""
    format: str
    time_us: float | None = None
    nbytes: int = 0
    """Cache bytes for decode; for another operation, bytes read and written over every pass."""
    flops: int = 0
    floor_us: float | None = None
    """The time to read `nbytes` for decode, or to copy as many for another operation."""
    baseline_us: float | None = None
    matrix_gflops: float | None = None
    error: float | None = None
    """Relative L2 against fp64 on the values that the cache holds."""
    error_vs_bf16: float | None = None
    """Relative L2 against fp64 on the cache before it was quantized."""
    failure: str | None = None

    @property
    def series_key(self) -> SeriesKey:
        return self.contender, self.format


@dataclass
class Table:
    suite: str
    title: str
    method: str
    kind: str = "decode"
    """One of "decode" and "operations"."""
    baseline: str | None = None
    measurements: list[Measurement] = field(default_factory=list)

    def get_series_keys(self) -> list[SeriesKey]:
        return list(dict.fromkeys(row.series_key for row in self.measurements))

    def get_mixmla_formats(self) -> list[str]:
        return [format for name, format in self.get_series_keys() if name == MIXMLA_NAME]

    def get_peer_keys(self) -> list[SeriesKey]:
        return [series_key for series_key in self.get_series_keys() if series_key[0] != MIXMLA_NAME]

    def get_rows(self, series_key: SeriesKey) -> list[Measurement]:
        return [row for row in self.measurements if row.series_key == series_key]

    def get_times_us(self, series_key: SeriesKey) -> dict[str, float]:
        """Returns the time by shape, without failed measurements."""
        return {
            row.shape: row.time_us
            for row in self.get_rows(series_key)
            if row.time_us and not row.failure
        }

    def get_comparable_peers(self, format: str) -> list[SeriesKey]:
        """Returns the peers that read `format`, or else those of the nearest wider format."""
        itemsize = FORMATS[format].element_dtype.itemsize
        wider = [f for f in _COMMON_PEER_FORMATS if FORMATS[f].element_dtype.itemsize >= itemsize]
        for candidate in (format, *wider):
            if peers := [peer for peer in self.get_peer_keys() if peer[1] == candidate]:
                return peers
        return []

    def get_best_times_us(self, series_keys: Iterable[SeriesKey]) -> dict[str, float]:
        best: dict[str, float] = {}
        for series_key in series_keys:
            for shape, time_us in self.get_times_us(series_key).items():
                best[shape] = min(time_us, best.get(shape, time_us))
        return best


@dataclass
class Report:
    device: str
    versions: dict[str, str]
    tables: list[Table] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether every call of mixmla ran and was accurate."""
        rows = (row for table in self.tables for row in table.measurements)
        return not any(row.failure for row in rows if row.contender == MIXMLA_NAME)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1, allow_nan=False) + "\n")

    @classmethod
    def load(cls, path: Path) -> Report:
        fields = json.loads(path.read_text())
        for table in fields["tables"]:
            table["measurements"] = [Measurement(**row) for row in table["measurements"]]
        return cls(**{**fields, "tables": [Table(**table) for table in fields["tables"]]})


def compute_geomean(values: Iterable[float | None]) -> float | None:
    """Returns None if a value is missing: a mean over fewer shapes would not be comparable."""
    values = list(values)
    present = [value for value in values if value]
    return statistics.geometric_mean(present) if values and present == values else None


def compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None
