"""The device's bandwidth and compute limits, measured with the implementations' timers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mixmla.bench.inputs import count_copies, make_generator
from mixmla.bench.timing import Timer, WallTimer

MATRIX_SIZE = 2048
_CACHE_LINE_BYTES = 128


class Roofline:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._random_words = torch.empty(0, dtype=torch.int32, device=device)
        self._read_us: dict[tuple[Timer, int, int], float] = {}
        self._matrix_gflops: dict[int, float] = {}

    def measure_read_us(self, nbytes: int, timer: Timer) -> float:
        """Returns the floor: the time to read `nbytes` contiguous bytes and compute nothing."""
        key = (timer, nbytes, torch.get_num_threads())
        if key not in self._read_us:
            read = self._get_read_function()
            buffers = self._get_buffers(nbytes, count_copies(nbytes))
            self._read_us[key], _ = timer([partial(read, buffer) for buffer in buffers])
        return self._read_us[key]

    def measure_copy_us(self, nbytes: int, timer: Timer) -> float:
        """Returns the time of a copy whose bytes read and written total `nbytes`."""
        source, target = self._get_buffers(nbytes // 2, 2)
        return timer([partial(target.copy_, source)])[0]

    def measure_matrix_gflops(self) -> float:
        """Returns the CPU's GFLOP/s on a large fp32 GEMM, with the current thread count."""
        threads = torch.get_num_threads()
        if threads not in self._matrix_gflops:
            shape = (3, MATRIX_SIZE, MATRIX_SIZE)
            left, right, out = torch.randn(shape, generator=make_generator(self._device, 4))
            time_us, _ = WallTimer()([partial(torch.mm, left, right, out=out)])
            self._matrix_gflops[threads] = 2 * MATRIX_SIZE**3 / time_us / 1e3
        return self._matrix_gflops[threads]

    def _get_read_function(self) -> Callable[[Tensor], object]:
        if self._device.type == "cpu":
            return partial(torch.sum, dtype=torch.int32)
        from mixmla.bench import read_kernel  # Triton comes only with PyTorch's GPU builds.

        return partial(
            read_kernel.read, scratch=self._random_words.new_empty(read_kernel.WORDS_PER_BLOCK)
        )

    def _get_buffers(self, nbytes: int, count: int) -> tuple[Tensor, ...]:
        words = math.ceil(nbytes / _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES // 4
        if len(self._random_words) < count * words:
            # Over-allocate by 25%, so that a slightly larger request reuses the buffer.
            self._random_words = self._random_words.new_empty(count * words * 5 // 4)
            self._random_words.random_(generator=make_generator(self._device, 5))
        return self._random_words[: count * words].view(count, words).unbind()
