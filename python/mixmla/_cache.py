"""`Cache`, and the calls that encode and decode its rows."""

from dataclasses import dataclass

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from mixmla import _ops
from mixmla._formats import FORMATS, get_plain_format
from mixmla._library import (
    CONVERSION_ERRORS,
    any_requires_grad,
    check_tensors,
    increment_versions,
    native,
    raise_type_error,
)

_append = native.append
_native_get_row_width = native.get_row_width


@dataclass(eq=False)
class Cache:
    """A view of the caller's memory, with one row per past token.

    Attributes:
        data: `[slots, row]`, `[pages, page_size, row]` or `[pages, page_size, 1, row]`. A slot is
            `page * page_size + offset`.
        format: one of the names in `mixmla.Format`.
        scale: for fp8, one float32 in a tensor; for mxfp4, e8m0 `[slots, blocks]` or
            `[pages, page_size, blocks]`, at any strides, optionally padded.
        latent_dim: the number of latent values in a row; the rest are RoPE.
    """

    data: Tensor
    format: str
    scale: Tensor | None = None
    latent_dim: int = 512

    def __post_init__(self) -> None:
        if not is_compiling():
            _get_row_width(self)

    @classmethod
    def empty(
        cls,
        num_pages: int,
        page_size: int,
        format: str,
        *,
        device: torch.device | str | int | None = None,
        latent_dim: int = 512,
        rope_dim: int = 64,
        scale: Tensor | float | None = None,
    ) -> "Cache":
        """Allocates an uninitialized cache. fp8 requires the quantization `scale`."""
        if num_pages < 0:
            raise ValueError(f"num_pages: got {num_pages}, expected 0 or more")
        if page_size < 1:
            raise ValueError(f"page_size: got {page_size}, expected 1 or more")
        data, block_scales = _allocate_tensors(
            (num_pages, page_size), format, latent_dim, rope_dim, device
        )
        if scale is None:
            return cls(data, format, block_scales, latent_dim)
        if not FORMATS[format].has_per_tensor_scale:
            value = "a tensor" if isinstance(scale, Tensor) else scale
            raise ValueError(f'scale: got {value}, expected None for format="{format}"')
        if not isinstance(scale, Tensor):
            if not 0 < scale < float("inf"):
                raise ValueError(f"scale: got {scale}, expected a positive, finite number")
            scale = data.new_full((1,), scale, dtype=torch.float32)
        return cls(data, format, scale, latent_dim)


def make_plain_cache(name: str, data: Tensor, scale: Tensor | None, latent_dim: int) -> Cache:
    """Wraps a serving engine's cache tensor, whose dtype determines the format.

    Engines pass the checkpoint's `scale` with every cache, so it is dropped if the format has none.
    """
    format = get_plain_format(name, data.dtype)
    return Cache(data, format.name, scale if format.has_per_tensor_scale else None, latent_dim)


def get_cache_tensors(cache: Cache) -> dict[str, object]:
    if not isinstance(cache, Cache):
        raise_type_error("cache", cache, "a mixmla.Cache")
    return {"cache.data": cache.data, "cache.scale": cache.scale}


def _get_row_width(cache: Cache) -> int:
    """Validates the cache and returns `latent_dim + rope_dim`."""
    try:
        if is_grad_enabled() and any_requires_grad(cache.data, cache.scale):
            check_tensors(get_cache_tensors(cache))
        width: int = _native_get_row_width(cache.data, cache.format, cache.scale, cache.latent_dim)
    except CONVERSION_ERRORS:
        check_tensors(get_cache_tensors(cache))
        raise
    return width


def _allocate_tensors(
    pages: tuple[int, ...],
    format: str,
    latent_dim: int,
    rope_dim: int,
    device: torch.device | str | int | None,
) -> tuple[Tensor, Tensor | None]:
    """Returns a new cache's data, and its block scales or None."""
    element_count = native.get_row_elements(format, latent_dim, rope_dim)
    block_count = native.get_row_block_scales(format, latent_dim, rope_dim)
    data = torch.empty((*pages, element_count), dtype=FORMATS[format].storage_dtype, device=device)
    return data, data.new_empty((*pages, block_count), dtype=torch.uint8) if block_count else None


def quantize(rows: Tensor, format: str, *, latent_dim: int = 512) -> Cache:
    """Encodes `[slots, width]` or `[pages, page_size, width]` rows into a new cache.

    For fp8 the scale is the largest finite magnitude divided by 448.
    """
    if not isinstance(rows, Tensor):
        raise_type_error("rows", rows, "a tensor")
    check_tensors({"rows": rows})
    if rows.ndim < 2 or rows.shape[2:-1] not in ((), (1,)) or rows.shape[-1] < latent_dim:
        raise ValueError(
            f"rows: got shape {list(rows.shape)}, expected [slots, width] or "
            f"[pages, page_size, width], where width is latent_dim ({latent_dim}) + rope_dim"
        )
    *pages, width = rows.shape
    data, scale = _allocate_tensors(
        tuple(pages), format, latent_dim, width - latent_dim, rows.device
    )
    if FORMATS[format].has_per_tensor_scale:
        scale = rows.new_empty(1, dtype=torch.float32)
    native.quantize(data, format, scale, latent_dim, rows)
    return Cache(data, format, scale, latent_dim)


def append(cache: Cache, rows: Tensor, slots: Tensor) -> None:
    """Encodes `rows[i]` into slot `slots[i]`. Slots are distinct, int32 or int64; -1 is skipped."""
    try:
        data, format, scale = cache.data, cache.format, cache.scale
        if is_grad_enabled() and (
            rows.requires_grad or data.requires_grad or (scale is not None and scale.requires_grad)
        ):
            check_tensors({**get_cache_tensors(cache), "rows": rows})
        if is_compiling():
            _ops.append(data, format, scale, cache.latent_dim, rows, slots)
        else:
            _append(data, format, scale, cache.latent_dim, rows, slots)
            increment_versions((data, scale) if FORMATS[format].has_block_scale_tensor else (data,))
    except CONVERSION_ERRORS:
        check_tensors({**get_cache_tensors(cache), "rows": rows, "slots": slots})
        raise


def gather(cache: Cache, slots: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Decodes slots into `[len(slots), width]` rows of bfloat16, float16 or float32.

    Slot -1 gives zeros.
    """
    width = _get_row_width(cache)
    if not isinstance(slots, Tensor):
        raise_type_error("slots", slots, "a tensor")
    check_tensors({"slots": slots})
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(
            f"dtype: got {dtype}, expected torch.bfloat16, torch.float16 or torch.float32"
        )
    rows = cache.data.new_empty((slots.numel(), width), dtype=dtype)
    native.gather(cache.data, cache.format, cache.scale, cache.latent_dim, slots, rows)
    return rows
