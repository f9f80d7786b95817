"""The benchmark's interface to an implementation of decode."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from mixmla import Cache
from mixmla.bench.case import Case
from mixmla.bench.inputs import Inputs

Call = Callable[[], Tensor]
"""The function that is timed. Its result reshapes to [tokens, heads, latent_dim]."""

Binder = Callable[[dict[str, Cache]], Call]
"""Binds one copy of the cache, given in each of the implementation's formats, to a `Call`."""


@dataclass(frozen=True)
class Implementation:
    name: str
    formats: tuple[str, ...]
    """The formats that it may read. It is checked against the one that gives the smallest error."""
    convert_case: Callable[[Case], Case | None]
    """Returns the case in a layout that it reads, or None if it does not support the case."""
    prepare: Callable[[Inputs], Iterable[Binder]]
    """Does the untimed set-up, and yields a `Binder` per variant. The fastest one is reported."""
