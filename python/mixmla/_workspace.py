"""Scratch memory for `decode`."""

import torch
from torch import Tensor

from mixmla._library import check_tensors, increment_versions, native


class Workspace:
    """Initialized once on the current stream, then usable by any number of non-concurrent calls.

    The default size suffices for every CPU call, and for every GPU call without `batch_invariant`.
    `workspace_bytes` returns the size for a specific call.
    """

    buffer: Tensor
    """The whole workspace."""

    partials: Tensor
    """The part of `buffer` that may be overwritten between calls."""

    def __init__(self, device: torch.device | str | int, nbytes: int | None = None) -> None:
        if nbytes is None:
            probe = torch.empty(0, device=device)
            check_tensors({"device": probe})
            nbytes = native.get_device_workspace_bytes(probe)
        elif nbytes < 0:
            raise ValueError(f"nbytes: got {nbytes}, expected 0 or more")
        self._prepare_buffer(torch.empty(nbytes, dtype=torch.uint8, device=device))

    @classmethod
    def from_tensor(cls, buffer: Tensor) -> "Workspace":
        """Wraps a contiguous uint8 vector, which on a GPU is aligned to 256 bytes."""
        workspace = cls.__new__(cls)
        workspace._prepare_buffer(buffer)
        return workspace

    def _prepare_buffer(self, buffer: Tensor) -> None:
        check_tensors({"workspace": buffer})
        counter_bytes = native.prepare_workspace(buffer)
        increment_versions((buffer,))
        self.buffer = buffer
        self.partials = buffer[counter_bytes:]
