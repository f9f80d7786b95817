"""One layer of a transformers cache, stored in a mixmla format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from transformers import DynamicLayer

import mixmla
from mixmla.integrations.transformers.storage import RowStorage, is_encodable

_Function = TypeVar("_Function", bound=Callable[..., Any])


def run_outside_graph(function: _Function) -> _Function:
    """Excludes `function` from `torch.compile`, which cannot trace the allocation of a cache."""
    reason = "mixmla cannot trace a DynamicCache; use fullgraph=False or a StaticCache"
    return cast(_Function, torch.compiler.disable(function, reason=reason))


def _make_dense_property(name: str) -> Any:
    """Returns a property over the instance attribute `name` that first dequantizes the layer."""

    def get_tensor(layer: LatentLayer) -> Tensor | None:
        layer.dequantize()
        return cast("Tensor | None", layer.__dict__[name])

    def set_tensor(layer: LatentLayer, tensor: Tensor | None = None) -> None:
        layer.dequantize()
        layer.__dict__[name] = tensor

    return property(get_tensor, set_tensor, set_tensor)


class LatentLayer(DynamicLayer):
    """A `DynamicLayer` whose rows are encoded in `format` between steps.

    As in the stock layer of an MLA model, `keys` [batch, 1, length, latent_dim] is the latent part
    of the rows and `values` is their RoPE part. Any access to either dequantizes the rows, and the
    layer is then an ordinary `DynamicLayer`, whose tensors may be edited or replaced. The next step
    without gradients encodes them again.
    """

    keys = _make_dense_property("keys")
    values = _make_dense_property("values")

    # Holds the rows while they are encoded; `keys` and `values` hold them while this is None.
    _storage: RowStorage | None = None

    def __init__(self, format: mixmla.Format) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.format = format

    @classmethod
    @run_outside_graph
    def convert(cls, layer: DynamicLayer, format: mixmla.Format) -> LatentLayer:
        """Converts a stock layer in place, so that existing references to it remain valid."""
        layer.__class__ = cls
        converted = cast(LatentLayer, layer)
        converted.format = format
        return converted

    @property
    def nbytes(self) -> int:
        """The size of the layer's memory."""
        if self._storage is not None:
            return self._storage.nbytes
        return sum(tensor.nbytes for tensor in (self.keys, self.values) if tensor is not None)

    def append(self, latent: Tensor, rope: Tensor) -> RowStorage:
        """Appends rows [batch, 1, tokens, columns], and returns the storage of all encoded rows."""
        if self.get_seq_length() == 0:
            self.lazy_initialization(latent, rope)
            storage = RowStorage(self.format, latent, rope)
        else:
            storage = self._storage or self._encode(latent, rope)
            storage.append(latent, rope)
        self._storage = storage
        self.__dict__.update(keys=None, values=None)
        return storage

    @run_outside_graph
    def dequantize(self) -> None:
        """Moves the encoded rows, if any, into `keys` and `values`."""
        if self._storage is not None:
            latent, rope = self._storage.gather()
            self.__dict__.update(keys=latent.contiguous(), values=rope.contiguous())
            self._storage = None

    def _encode(self, new_latent: Tensor, new_rope: Tensor) -> RowStorage:
        """Encodes `keys` and `values`, after checking that the new rows can follow them."""
        for name, new_rows in ("keys", new_latent), ("values", new_rope):
            shape = list(getattr(self, name).shape)
            expected = [len(new_rows), 1, self.get_seq_length(), new_rows.shape[-1]]
            if shape != expected:
                raise ValueError(f"{name}: got shape {shape}, expected {expected}")
        return RowStorage(self.format, self.keys.to(new_latent), self.values.to(new_rope))

    def __copy__(self) -> LatentLayer:
        """Copies the encoded rows: unlike a stock layer's `update`, `append` writes in place."""
        layer = object.__new__(type(self))
        layer.__dict__.update(self.__dict__)
        if self._storage is not None:
            layer._storage = self._storage.select_sequences(slice(None))
        return layer

    # Overrides of `DynamicLayer` that keep the rows encoded.

    @run_outside_graph
    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Appends, and returns the dequantized history followed by the unrounded new rows."""
        if torch.is_grad_enabled() or not is_encodable(key_states):
            return super().update(key_states, value_states, *args, **kwargs)
        parts = [(key_states, value_states)]
        if self.get_seq_length() > 0:
            parts.insert(0, self._storage.gather() if self._storage else (self.keys, self.values))
        self.append(key_states, value_states)
        latent, rope = (torch.cat(tensors, dim=2) for tensors in zip(*parts, strict=True))
        return latent, rope

    def get_seq_length(self) -> int:
        if self._storage is not None and self.is_initialized:
            return self._storage.length
        return super().get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        """Removes `-tokens_to_remove` tokens. A positive value is the length to keep."""
        length = self.get_seq_length()
        count = int(tokens_to_remove)
        removed_count = max(length - count, 0) if count > 0 else min(-count, length)
        if self._storage is not None:
            self._storage.length -= removed_count
        else:
            super().crop(-removed_count)

    def reset(self) -> None:
        self._storage = None
        self.keys = self.values = None
        self.is_initialized = False

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if self._storage is not None:
            self._storage = self._storage.select_sequences(beam_idx)
        else:
            super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._storage is not None:
            self._storage = self._storage.select_sequences(indices)
        else:
            super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._storage is not None:
            self._storage = self._storage.repeat_sequences(repeats)
        else:
            super().batch_repeat_interleave(repeats)
