"""Timers.

A timer takes one call for each copy of the inputs. It returns microseconds per call, and the result
of the first call from a timed run.
"""

from __future__ import annotations

import itertools
import math
import statistics
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")

SAMPLES = 7
MIN_CALLS_PER_GRAPH = 8
LEADERBOARD_SAMPLES = 25
L2_FLUSH_BYTES = 256 << 20
HOST_CALLS_PER_SAMPLE = 200  # Few enough that a full launch queue never blocks the host.
WALL_SAMPLE_SECONDS = 0.04


class Timer(ABC):
    description: str

    @abstractmethod
    def __call__(self, calls: Sequence[Callable[[], T]]) -> tuple[float, T]: ...


class GraphTimer(Timer):
    description = f"median of {SAMPLES} CUDA graph replays, cold L2"

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        # Kept alive so that the next graph can reuse its memory pool.
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, calls: Sequence[Callable[[], T]]) -> tuple[float, T]:
        # Reversed, so that an output buffer which the calls share ends with the first's result.
        sequence = list(reversed(calls)) * math.ceil(MIN_CALLS_PER_GRAPH / len(calls))
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            sequence[0]()
            _check_no_host_sync(sequence[0])
            graph, result = self._capture(sequence)
            events = [_make_event() for _ in range(SAMPLES + 1)]
            for event in events:
                graph.replay()
                event.record()
        torch.cuda.synchronize()
        replays_ms = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        return 1e3 * statistics.median(replays_ms) / len(sequence), result

    def _capture(self, sequence: Sequence[Callable[[], T]]) -> tuple[torch.cuda.CUDAGraph, T]:
        # torch.cuda.graph would also empty the allocator, which takes longer than the replays.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._graph.pool() if self._graph else None)
        try:
            for call in sequence:
                result = call()
        finally:
            graph.capture_end()
        self._graph = graph
        return graph, result


class LeaderboardTimer(Timer):
    description = f"median of {LEADERBOARD_SAMPLES} eager calls, each after an L2 flush"

    def __init__(self) -> None:
        self._flush = torch.empty(L2_FLUSH_BYTES // 8, dtype=torch.int64, device="cuda")

    def __call__(self, calls: Sequence[Callable[[], T]]) -> tuple[float, T]:
        result = calls[0]()
        event_pairs = [(_make_event(), _make_event()) for _ in range(LEADERBOARD_SAMPLES)]
        for start, end in event_pairs:
            torch.cuda.synchronize()
            self._flush.fill_(1)
            start.record()
            result = calls[0]()
            end.record()
        torch.cuda.synchronize()
        return 1e3 * statistics.median(
            start.elapsed_time(end) for start, end in event_pairs
        ), result


class HostTimer(Timer):
    description = f"host time of an eager call, median of {SAMPLES} runs"

    def __call__(self, calls: Sequence[Callable[[], T]]) -> tuple[float, T]:
        samples_us = []
        for _ in range(SAMPLES + 1):
            torch.cuda.synchronize()
            samples_us.append(_measure_mean_us([calls[0]] * HOST_CALLS_PER_SAMPLE))
        return statistics.median(samples_us[1:]), calls[0]()


class WallTimer(Timer):
    description = f"wall clock, median of {SAMPLES} runs"

    def __call__(self, calls: Sequence[Callable[[], T]]) -> tuple[float, T]:
        # A whole rotation would take seconds, so each sample continues where the last stopped.
        rotation = itertools.cycle(calls)
        calls_per_sample = math.ceil(1e6 * WALL_SAMPLE_SECONDS / _measure_mean_us([next(rotation)]))
        samples_us = [
            _measure_mean_us(list(itertools.islice(rotation, calls_per_sample)))
            for _ in range(SAMPLES)
        ]
        return statistics.median(samples_us), calls[0]()


GPU_TIMERS: dict[str, Callable[[], Timer]] = {
    "graph": GraphTimer,
    "leaderboard": LeaderboardTimer,
    "host": HostTimer,
}


def _make_event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


def _measure_mean_us(calls: Sequence[Callable[[], object]]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return 1e6 * (time.perf_counter() - start) / len(calls)


def _check_no_host_sync(call: Callable[[], object]) -> None:
    """Raises if `call` synchronizes, which during a capture would break all later captures."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The debug mode warns that it is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        raise RuntimeError(f"{error}; --timing leaderboard needs no graph") from error
    finally:
        torch.cuda.set_sync_debug_mode("default")
