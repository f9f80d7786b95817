"""Builds caches without the library, so that an encoder bug cannot mask a decoder bug."""

import itertools
from typing import NamedTuple

import torch

import mixmla
from mixmla.reference import E2M1_MAGNITUDES

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0

CACHE_LAYOUTS = ("dense", "typed", "layer", "padded_rows")
SCALE_LAYOUTS = ("paged", "flat", "padded", "column_major", "layer", "odd_address")


class Encoded(NamedTuple):
    data: torch.Tensor  # uint8 [rows, bytes]
    scale: torch.Tensor | None = None  # fp8: fp32 [1]; mxfp4: uint8 [rows, blocks]

    def to(self, device):
        return Encoded(*(part if part is None else part.to(device) for part in self))


def encode_rows(rows, format, scale=None):
    """Encodes finite rows. `scale` overrides fp8's [1] or fp8_block's [rows, 4] scales."""
    rows = rows.float()
    if format == "fp8":
        if scale is None:
            amax = rows.abs().max().reshape(1)
            scale = torch.where(amax > 0, amax / E4M3_MAX, 1.0)
        return Encoded(saturate_to_bytes(rows / scale, E4M3), scale)
    if format == "mxfp4":
        return _encode_mxfp4(rows)
    if format == "fp8_block":
        return _encode_fp8_block(rows, scale)
    return Encoded(saturate_to_bytes(rows, _get_data_dtype(format)))


def saturate_to_bytes(values, dtype):
    max_value = torch.finfo(dtype).max
    return values.clamp(-max_value, max_value).to(dtype).view(torch.uint8)


def _encode_mxfp4(rows):
    blocks = rows.double().unflatten(-1, (-1, 32))
    amax = blocks.abs().amax(dim=-1)
    fraction, exponent = torch.frexp(amax)  # fraction is in [0.5, 1)
    exponent = torch.where(amax > 0, exponent - 3 + (fraction >= 0.875).int(), -127).clamp(min=-127)
    magnitudes = blocks.abs() * 2.0 ** -exponent.double()[..., None]

    midpoints = blocks.new_tensor([(a + b) / 2 for a, b in itertools.pairwise(E2M1_MAGNITUDES)])
    ties_down = torch.bucketize(magnitudes, midpoints, out_int32=True)
    ties_up = torch.bucketize(magnitudes, midpoints, out_int32=True, right=True)
    codes = torch.where(ties_down % 2 == 0, ties_down, ties_up) + 8 * blocks.signbit()
    codes = codes.flatten(-2).to(torch.uint8)
    return Encoded(codes[:, 0::2] + 16 * codes[:, 1::2], (exponent + 127).to(torch.uint8))


def _encode_fp8_block(rows, scales):
    groups = rows[:, :512].unflatten(-1, (4, 128))
    if scales is None:
        amax = groups.abs().amax(dim=-1).double()
        exponent = (amax / E4M3_MAX).log2().ceil().clamp(-126, 119)
        scales = torch.where(amax > 0, exponent.exp2(), 1.0).float()
    codes = saturate_to_bytes(groups / scales[..., None], E4M3).flatten(-2)
    rope = saturate_to_bytes(rows[:, 512:], torch.bfloat16)
    return Encoded(torch.cat([codes, scales.view(torch.uint8), rope], dim=-1))


def _get_data_dtype(format, typed=False):
    return {
        "bf16": torch.bfloat16,
        "fp16": torch.float16,
        "fp8": E4M3,
        "mxfp4": torch.float4_e2m1fn_x2 if typed else torch.uint8,
        "fp8_block": E4M3 if typed else torch.uint8,
    }[format]


def make_poisoned(shape, dtype, device, pattern=0xFFFF):
    """Returns a tensor filled with the 16-bit `pattern`; the default is NaN in every float type."""
    size = torch.Size(shape).numel() * dtype.itemsize
    signed = pattern - 0x10000 if pattern >= 0x8000 else pattern
    words = torch.full((size // 2 + 4,), signed, dtype=torch.int16, device=device)
    return words.view(torch.uint8)[:size].view(dtype).view(shape)


def make_cache(case, num_pages, encoded, row_indices, slots):
    """Returns a cache in the case's layout whose slot `slots[i]` holds row `row_indices[i]`.

    All other bytes hold `case.fill_pattern`.
    """
    device = encoded.data.device
    pages, offsets = slots // case.page_size, slots % case.page_size

    def allocate(*shape):
        return make_poisoned(shape, torch.uint8, device, case.fill_pattern)

    data = _make_data_view(case, num_pages, encoded.data.shape[1], allocate)
    # Copying int64 elements is several times faster than copying bytes.
    data.view(torch.int64)[pages, offsets] = encoded.data.view(torch.int64)[row_indices]
    typed = case.cache_layout == "typed"
    data = data.view(_get_data_dtype(case.format, typed))
    if typed:
        data = data[:, 0] if case.page_size == 1 else data[:, :, None]

    scale = encoded.scale.clone() if case.format == "fp8" else None
    if case.format == "mxfp4":
        blocks = case.width // 32
        scale = _make_scale_view(case, num_pages, blocks, allocate)
        location = (slots,) if scale.dim() == 2 else (pages, offsets)
        scale[..., :blocks][location] = encoded.scale[row_indices]
        if typed:
            scale = scale.view(torch.float8_e8m0fnu)
    return mixmla.Cache(data, case.format, scale=scale, latent_dim=case.latent_dim)


def _make_data_view(case, num_pages, row_bytes, allocate):
    if case.cache_layout == "layer":
        return allocate(num_pages, 3, case.page_size, row_bytes)[:, 1]
    if case.cache_layout == "padded_rows":
        return allocate(num_pages, case.page_size, row_bytes + 48)[..., 16 : 16 + row_bytes]
    return allocate(num_pages, case.page_size, row_bytes)


def _make_scale_view(case, num_pages, blocks, allocate):
    num_slots = num_pages * case.page_size
    return {
        "paged": lambda: allocate(num_pages, case.page_size, blocks),
        "flat": lambda: allocate(num_slots, blocks),
        "padded": lambda: allocate(num_slots + 255 - (num_slots - 1) % 256, 24),
        "column_major": lambda: allocate(blocks, num_slots).T,
        "layer": lambda: allocate(num_pages, 3, case.page_size, blocks)[:, 1],
        "odd_address": lambda: allocate(num_slots * blocks + 1)[1:].view(num_slots, blocks),
    }[case.scale_layout]()


def make_empty_cache(case, num_pages, device, fp8_scale=1.0):
    """Returns a cache in the case's layout that holds only `case.fill_pattern`."""
    scale = torch.tensor([fp8_scale], device=device) if case.format == "fp8" else None
    encoded = encode_rows(torch.zeros(1, case.width, device=device), case.format, scale)
    no_indices = torch.zeros(0, dtype=torch.int64, device=device)
    return make_cache(case, num_pages, encoded, no_indices, no_indices)


def read_cache_bytes(cache):
    """Returns [slots, bytes] on the CPU: each row's data, followed for mxfp4 by its scales."""
    data = cache.data.view(torch.uint8).flatten(0, -2).cpu()
    if cache.format != "mxfp4":
        return data.clone()
    scales = cache.scale.view(torch.uint8).flatten(0, -2).cpu()
    return torch.cat([data, scales[: len(data), : data.shape[1] // 16]], dim=1)


def encode_to_bytes(rows, format, scale=None):
    """Returns the expected result of `read_cache_bytes` for a cache that holds `rows`."""
    encoded = encode_rows(rows.cpu(), format, None if scale is None else scale.cpu())
    return torch.cat(encoded, dim=1) if format == "mxfp4" else encoded.data
