"""`quantize`, `append` and `gather`: layouts, rounding, and every code of every format."""

import math
import struct

import pytest
import torch
from support.caches import (
    CACHE_LAYOUTS,
    SCALE_LAYOUTS,
    Encoded,
    encode_rows,
    encode_to_bytes,
    make_empty_cache,
    make_poisoned,
    read_cache_bytes,
    saturate_to_bytes,
)
from support.cases import FORMATS, Case, both_kernels, get_widths, parametrize_cases
from support.checks import assert_same, assert_same_values
from support.problems import make_normal, make_problem, make_random_problem, make_random_rows

import mixmla
from mixmla import reference

ROW_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

all_formats = pytest.mark.parametrize("format", FORMATS)
all_row_dtypes = pytest.mark.parametrize("dtype", ROW_DTYPES, ids=["bf16", "fp16", "fp32"])


def get_all_slots(cache):
    return torch.arange(cache.data.shape[:-1].numel(), device=cache.data.device)


def pad_to_rows(values):
    """Rows of 576 that hold `values`, then zeros."""
    return torch.cat([values, values.new_zeros(-len(values) % 576)]).view(-1, 576)


def make_all_bit_patterns(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def compute_expected_gather(cache, slots, dtype):
    """The value in fp32, rounded once more with saturation."""
    values = reference.gather(cache, slots).float()
    rounded = saturate_to_bytes(values, dtype).view(dtype)
    return torch.where(values.isinf(), values.to(dtype), rounded)


def round_trip(rows, format, device, fp8_scale=1.0):
    scale = fp8_scale if format == "fp8" else None
    cache = mixmla.Cache.empty(len(rows), 1, format, device=device, scale=scale)
    mixmla.append(cache, rows.to(device), get_all_slots(cache))
    return cache, mixmla.gather(cache, get_all_slots(cache), dtype=torch.float32)


# One row, and its bytes in each format, derived from the formats' definitions.
GOLDEN_VALUES = {0: 1.0, 1: -2.0, 2: 0.5, 3: 6.0, 160: -448.0, 511: 0.375, 512: 3.0, 575: -1.5}
GOLDEN_BYTES = {
    "bf16": (1152, {0: "803f00c0003fc040", 320: "e0c3", 1022: "c03e4040", 1150: "c0bf"}),
    "fp16": (1152, {0: "003c00c000380046", 320: "00df", 1022: "00360042", 1150: "00be"}),
    "fp8": (576, {0: "38c0304c", 160: "fe", 511: "2c44", 575: "bc"}),
    # 288 bytes of codes, then the 18 scales. -448 is -3.5 x 2^7, a tie that goes to -4.
    "mxfp4": (
        306,
        {0: "c271", 80: "0e", 255: "7007", 287: "f0", 288: "7f", 293: "86", 303: "7b7e7d"},
    ),
    "fp8_block": (
        656,
        {
            0: "68f0607c",
            160: "fe",
            511: "7c",
            512: struct.pack("<4f", 2**-6, 1, 1, 2**-10).hex(),
            528: "4040",
            654: "c0bf",
        },
    ),
}


@all_formats
def test_golden_bytes(device, format):
    row = torch.zeros(1, 576)
    row[0, list(GOLDEN_VALUES)] = torch.tensor(list(GOLDEN_VALUES.values()))
    size, spans = GOLDEN_BYTES[format]
    golden = torch.zeros(1, size, dtype=torch.uint8)
    for offset, text in spans.items():
        golden[0, offset : offset + len(text) // 2] = torch.tensor(list(bytes.fromhex(text)))

    cache = mixmla.quantize(row.to(device), format)
    assert_same(read_cache_bytes(cache), golden, "the library's encoder")
    assert_same(encode_to_bytes(row, format), golden, "the tests' encoder")
    if format == "mxfp4":
        row[0, 160] = -512
    assert_same(
        mixmla.gather(cache, get_all_slots(cache), dtype=row.dtype), row, "the library's decoder"
    )
    assert_same(
        reference.gather(cache, get_all_slots(cache)).float(), row, "the reference's decoder"
    )


@all_formats
@all_row_dtypes
def test_quantize(device, format, dtype):
    for latent_dim, rope_dim in get_widths(format):
        rows = make_random_rows(105, latent_dim + rope_dim, "cpu").to(dtype)
        expected = encode_to_bytes(rows, format)
        for shape in ((105, -1), (15, 7, -1)):
            cache = mixmla.quantize(rows.to(device).view(shape), format, latent_dim=latent_dim)
            assert cache.data.shape[:-1] == shape[:-1]
            assert_same(
                read_cache_bytes(cache), expected, f"{latent_dim}+{rope_dim} [slots, bytes]"
            )
            if format == "fp8":
                assert_same(cache.scale, encode_rows(rows, "fp8").scale, "scale")


@all_formats
def test_quantize_strided_rows(device, format):
    rows = make_random_rows(35, 576, "cpu").bfloat16()
    view = make_poisoned((5, 9, 579), rows.dtype, device)[:, 1:8, 1:577].copy_(rows.view(5, 7, 576))
    cache = mixmla.quantize(view, format)
    assert_same(read_cache_bytes(cache), encode_to_bytes(rows, format), "[slots, bytes]")


@pytest.mark.parametrize("element", [0, 1234567, -1])
def test_fp8_scale_comes_from_the_largest_value_anywhere(device, element):
    rows = torch.ones(3001, 576, dtype=torch.bfloat16, device=device)
    rows.view(-1)[element] = -896
    cache = mixmla.quantize(rows, "fp8")
    assert cache.scale.item() == 2
    assert_same(mixmla.gather(cache, get_all_slots(cache)), rows, "[slots, columns]")


@all_formats
def test_zero_rows_and_empty_input(device, format):
    zeros = torch.zeros(3, 576, device=device)
    cache = mixmla.quantize(zeros, format)
    assert format != "fp8" or cache.scale.item() == 1
    mixmla.append(cache, zeros[:0], get_all_slots(cache)[:0])
    assert_same(mixmla.gather(cache, get_all_slots(cache), dtype=zeros.dtype), zeros, "zeros")
    assert mixmla.gather(cache, get_all_slots(cache)[:0]).shape == (0, 576)
    assert len(mixmla.quantize(zeros[:0], format).data) == 0


def check_append_and_gather(case, device, dtype, slot_dtype):
    cache = make_empty_cache(case.replace(fill_pattern=0x1234), 30, device, fp8_scale=0.013)
    expected = read_cache_bytes(cache)
    slots = make_normal((len(expected),), "cpu").argsort()[:27]
    slots[::5] = -1
    rows = make_random_rows(len(slots), case.width, "cpu").to(dtype)
    scale = cache.scale if case.format == "fp8" else None
    expected[slots[slots >= 0]] = encode_to_bytes(rows, case.format, scale)[slots >= 0]

    slots = slots.to(device, slot_dtype)
    strided_rows = make_poisoned((len(rows), case.width + 3), dtype, device)[:, 1:-2].copy_(rows)
    for source in (rows.to(device), strided_rows):
        mixmla.append(cache, source, slots)
        assert_same(read_cache_bytes(cache), expected, f"{case}\nappend [slots, bytes]")
    gathered = mixmla.gather(cache, slots, dtype=dtype)
    assert_same(
        gathered, compute_expected_gather(cache, slots, dtype), f"{case}\ngather [rows, columns]"
    )


@all_formats
@all_row_dtypes
def test_append_writes_only_its_slots_and_gather_reads_them(device, format, dtype):
    for latent_dim, rope_dim in get_widths(format):
        case = Case(format, latent_dim=latent_dim, rope_dim=rope_dim)
        check_append_and_gather(case.replace(page_size=1), device, dtype, torch.int32)
        check_append_and_gather(case.replace(page_size=7), device, dtype, torch.int64)


@all_formats
@pytest.mark.parametrize("layout", CACHE_LAYOUTS[1:])
def test_append_and_gather_in_views(device, format, layout):
    for page_size in (1, 16):
        case = Case(format, cache_layout=layout, page_size=page_size)
        check_append_and_gather(case, device, torch.bfloat16, torch.int32)


@pytest.mark.parametrize("layout", SCALE_LAYOUTS[1:])
def test_append_and_gather_with_strided_scales(device, layout):
    for latent_dim, rope_dim in ((512, 64), (256, 32)):
        case = Case("mxfp4", scale_layout=layout, latent_dim=latent_dim, rope_dim=rope_dim)
        check_append_and_gather(case.replace(page_size=5), device, torch.bfloat16, torch.int32)


@all_formats
def test_decode_sees_the_token_just_appended(device, format):
    problem = make_random_problem(Case(format, lengths=(65, 300)), device)
    before = problem.decode()
    rows = 3 * problem.q[:, 0].float().sign()  # head 0 attends to these
    mixmla.append(problem.cache, rows, problem.slots[[64, 364]])
    after = problem.decode()
    problem.assert_accurate(after)
    assert (after[1][:, 0] > before[1][:, 0] + 10).all()


@pytest.mark.parametrize("format", ["fp8", "fp8_block"])
def test_e4m3_rounds_to_even_and_saturates_at_448(device, format):
    values = [272.0, 300, 304, 448] + ([1000] if format == "fp8" else [])
    _, rows = round_trip(pad_to_rows(torch.tensor(values)), format, device)
    assert rows[0, : len(values)].tolist() == [256, 288, 320, 448, 448][: len(values)]


def test_e2m1_rounds_to_even_and_saturates(device):
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6.9, -0.26, -5.01])
    _, rows = round_trip(pad_to_rows(values), "mxfp4", device)
    assert rows[0, :10].tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -6]


def test_mxfp4_divides_by_the_scale_that_it_stores(device):
    rows = pad_to_rows(torch.tensor([4.0] * 32 + [0] * 32 + [5] * 32 + [7] * 32))
    _, gathered = round_trip(rows, "mxfp4", device)
    assert_same(
        gathered, pad_to_rows(torch.tensor([4.0] * 32 + [0] * 32 + [4] * 32 + [8] * 32)), "blocks"
    )


@all_formats
@pytest.mark.parametrize("dtype", ROW_DTYPES[:2], ids=["bf16", "fp16"])
def test_every_finite_16_bit_value_is_encoded(device, format, dtype):
    values = make_all_bit_patterns(dtype)
    values = values[values.isfinite()]
    # In order, each value is near its block's largest; interleaved, many are far below it.
    rows = torch.cat([pad_to_rows(values), pad_to_rows(values).T.reshape(-1, 576)])
    for fp8_scale in (1.0, 0.3) if format == "fp8" else (1.0,):
        cache, _ = round_trip(rows, format, device, fp8_scale)
        expected = encode_to_bytes(rows, format, cache.scale if format == "fp8" else None)
        assert_same(read_cache_bytes(cache), expected, f"fp8 scale {fp8_scale}, [slots, bytes]")


@all_formats
def test_nan_is_preserved_and_affects_no_other_row(device, format):
    rows = torch.ones(3, 576, device=device)
    rows[1, [5, 570]] = math.nan
    cache = mixmla.quantize(rows, format)
    gathered = mixmla.gather(cache, get_all_slots(cache))
    assert gathered[1, [5, 570]].isnan().all()
    assert (gathered[[0, 2]] == 1).all()


@all_formats
@all_row_dtypes
def test_gpu_and_cpu_write_identical_bytes(gpu, format, dtype):
    """On any bit pattern: NaN, infinities and subnormal numbers too."""
    generator = torch.Generator().manual_seed(0)
    random_bytes = torch.randint(
        256, (200, 576 * dtype.itemsize), generator=generator, dtype=torch.uint8
    )
    magnitudes = torch.linspace(-150, 126, 300).exp2()[:, None]
    rows = torch.cat(
        [random_bytes.view(dtype), (make_random_rows(300, 576, "cpu") * magnitudes).to(dtype)]
    )
    rows[::7, 33] = math.inf
    on_cpu, on_gpu = (mixmla.quantize(rows.to(target), format) for target in ("cpu", gpu))
    assert_same(read_cache_bytes(on_gpu), read_cache_bytes(on_cpu), "quantize [slots, bytes]")
    on_cpu, on_gpu = (round_trip(rows, format, target, 0.3)[0] for target in ("cpu", gpu))
    assert_same(read_cache_bytes(on_gpu), read_cache_bytes(on_cpu), "append [slots, bytes]")


@all_formats
def test_many_rows_on_a_gpu(gpu, format):
    """More rows than one wave of blocks processes."""
    distinct = make_random_rows(509, 576, "cpu").bfloat16()
    row_indices = torch.arange(70001) % 509
    cache = mixmla.quantize(distinct.to(gpu)[row_indices.to(gpu)], format)
    assert_same(
        read_cache_bytes(cache), encode_to_bytes(distinct, format)[row_indices], "[slots, bytes]"
    )
    slots = get_all_slots(cache).flip(0)
    assert_same(
        mixmla.gather(cache, slots), compute_expected_gather(cache, slots, torch.bfloat16), "gather"
    )


def make_all_codes(format):
    """Rows that hold each code of the format, NaN included; for mxfp4, under each scale."""
    if format in ("bf16", "fp16"):
        return Encoded(pad_to_rows(make_all_bit_patterns(torch.int16)).view(torch.uint8))
    codes = (torch.arange(256)[:, None] + torch.arange(576)).to(torch.uint8)
    if format == "fp8":
        return Encoded(codes, torch.tensor([0.3]))
    if format == "mxfp4":
        return Encoded(codes[:, :288].contiguous(), codes[:, :1].expand(-1, 18).contiguous())
    scales = torch.tensor([0.3, -7.1, 2**-20, 1e30]).expand(256, -1).contiguous()
    rope = make_all_bit_patterns(torch.int16)[::4].contiguous().view(256, 64)
    return Encoded(torch.cat([codes[:, :512], scales.view(torch.uint8), rope.view(torch.uint8)], 1))


def make_one_token_requests(case, encoded, device):
    """Request i sees only row i, with a query of zeros: its result is the row's latent part."""
    count = len(encoded.data)
    queries = torch.zeros(count, case.heads, 576, device=device)
    case = case.replace(lengths=(1,) * count, page_size=1)
    return make_problem(case, encoded.to(device), queries, 1.0, torch.arange(count))


@all_formats
@all_row_dtypes
def test_gather_dequantizes_every_code(device, format, dtype):
    cache = make_one_token_requests(Case(format, heads=1), make_all_codes(format), device).cache
    slots = get_all_slots(cache)
    gathered = mixmla.gather(cache, slots, dtype=dtype)
    assert_same_values(gathered, compute_expected_gather(cache, slots, dtype), "[rows, columns]")


@parametrize_cases(formats=["fp8", "fp8_block", "mxfp4"], indexes=["block_table"])
@both_kernels
def test_decode_reads_every_code_in_every_column(device, case, heads):
    data = make_all_codes(case.format).data.clone()
    if case.format == "mxfp4":
        scale = (103 + torch.arange(256)[:, None] % 43 + torch.arange(18) % 5).to(torch.uint8)
    else:
        data.masked_fill_(data % 128 == 127, 0)
        scale = torch.tensor([0.25]) if case.format == "fp8" else None
    if case.format == "fp8_block":
        data[:, 512:] = 0
        data[:, 512:528] = torch.tensor([0.25, 1, 2, 8]).view(torch.uint8)

    problem = make_one_token_requests(case.replace(heads=heads), Encoded(data, scale), device)
    out, _ = problem.decode()
    values = reference.gather(problem.cache, problem.slots)[:, None, :512]
    assert_same_values(out, values.to(out.dtype).expand_as(out), "[rows, heads, columns]")


@parametrize_cases(formats=["mxfp4"])
@both_kernels
def test_manually_packed_mxfp4_token_in_every_slot(device, case, heads):
    """Column d has code d mod 16 and block k has scale 2^(k - 8)."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
    latent = (values.repeat(16, 2) * (torch.arange(16.0) - 8).exp2()[:, None]).flatten()
    data = torch.zeros(2, 288, dtype=torch.uint8)
    data[1] = torch.tensor(list(bytes.fromhex("1032547698badcfe") * 36))
    scale = (119 + torch.arange(18)).repeat(2, 1).to(torch.uint8)

    # Request i has that token in slot i, after i tokens of zeros whose logits are 1024 lower.
    case = case.replace(lengths=tuple(range(1, 65)), heads=heads)
    row_indices = torch.cat([torch.arange(length) == length - 1 for length in case.lengths]).long()
    queries = torch.zeros(64, heads, 576, device=device)
    queries[..., 516] = 2
    out, _ = make_problem(case, Encoded(data, scale).to(device), queries, 1.0, row_indices).decode()
    assert_same_values(out, latent.to(out).expand_as(out), "[slots, heads, columns]")
