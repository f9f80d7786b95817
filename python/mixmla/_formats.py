"""The properties of the cache formats, read from the compiled library's traits."""

import json
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from mixmla._library import native

Format: TypeAlias = Literal["bf16", "fp16", "fp8", "mxfp4", "fp8_block"]


@dataclass(frozen=True)
class FormatProperties:
    """Mirrors `mixmla::FormatProperties` of the C++ API."""

    name: Format
    element_dtype: torch.dtype
    storage_dtype: torch.dtype
    has_per_tensor_scale: bool
    has_block_scale_tensor: bool
    supported_dims: tuple[tuple[int, int], ...]


def _parse_properties(fields: dict[str, Any]) -> FormatProperties:
    dtypes = {key: getattr(torch, fields[key]) for key in ("element_dtype", "storage_dtype")}
    dims: dict[str, Any] = {"supported_dims": tuple(map(tuple, fields["supported_dims"]))}
    return FormatProperties(**fields | dtypes | dims)


FORMATS: dict[str, FormatProperties] = {
    fields["name"]: _parse_properties(fields) for fields in json.loads(native.get_formats())
}

_PLAIN_FORMATS = {
    format.storage_dtype: format
    for format in FORMATS.values()
    if format.storage_dtype == format.element_dtype
}


def get_plain_format(name: str, dtype: torch.dtype) -> FormatProperties:
    """Returns the format whose rows are plain arrays of `dtype`. `name` is used in the error."""
    format = _PLAIN_FORMATS.get(dtype)
    if format is None:
        raise TypeError(f"{name}: got {dtype}, expected one of {list(_PLAIN_FORMATS)}")
    return format
