"""Guarantees 4 and 7: unused memory affects no result, and no access is out of bounds."""

import ctypes
import math
import mmap

import pytest
import torch
from support.analytic import (
    assert_output,
    compute_uniform_lse,
    make_analytic_problem,
    make_expected,
    make_ones_row,
    make_rows,
)
from support.caches import encode_rows, encode_to_bytes, make_empty_cache, read_cache_bytes
from support.cases import FORMATS, Case, all_cases, both_kernels, parametrize_cases
from support.checks import assert_accurate, assert_same, assert_same_results, view_as_bits
from support.indexes import make_index_tensors, make_int32
from support.invalid_indexes import INVALID_REQUEST, iterate_invalid_problems
from support.problems import make_random_problem

import mixmla
from mixmla import reference

# NaN in every format; e4m3 NaN; bf16 infinity; fp16 infinity.
POISON_PATTERNS = (0xFFFF, 0x7F7F, 0x7F80, 0x7C00)


@all_cases
@both_kernels
def test_unused_slots_do_not_affect_the_result(device, case, heads):
    case = case.replace(lengths=(1, 13, 63, 65), heads=heads)
    clean = assert_output(
        make_analytic_problem(case.replace(fill_pattern=0), device, make_ones_row()),
        out=1,
        lse=compute_uniform_lse(case.lengths),
    )
    for fill_pattern in POISON_PATTERNS:
        result = make_analytic_problem(
            case.replace(fill_pattern=fill_pattern), device, make_ones_row()
        ).decode()
        assert_same_results(result, clean, f"{case}\nunused memory {fill_pattern:#x} against 0")


@parametrize_cases(indexes=["block_table"])
@both_kernels
@pytest.mark.parametrize("padding", [0, -1, 2**31 - 1])
def test_padded_table_entries_are_not_dereferenced(device, case, heads, padding):
    problem = make_analytic_problem(
        case.replace(lengths=(70, 0), heads=heads), device, make_ones_row()
    )
    table = torch.nn.functional.pad(problem.index_tensors[0], (0, 2), value=-1)
    problem.index_tensors[0] = table.masked_fill(table == -1, padding)  # page 0 is all NaN
    assert_output(problem, out=1, lse=[[4.24850], [-math.inf]])


@all_cases
@both_kernels
def test_nan_in_one_request_affects_no_other(device, case, heads):
    problem = make_random_problem(case.replace(lengths=(45, 100, 3, 70), heads=heads), device)
    clean = problem.decode()
    poisoned = problem.slots[45:145]
    for table in (problem.cache.data, problem.cache.scale)[: 2 if case.format == "mxfp4" else 1]:
        table.view(torch.uint8).flatten(0, 1)[poisoned] = 0xFF
    view_as_bits(problem.q)[1] = -1
    valid_requests = [0, 2, 3]
    result = problem.decode()
    assert_same_results(
        *([part[valid_requests] for part in pair] for pair in (result, clean)), problem.case
    )
    assert result[0][1].isnan().all()


@pytest.mark.parametrize("format", FORMATS)
def test_padding_rows_are_not_appended(device, format):
    cache = make_empty_cache(Case(format, fill_pattern=0x1234), 2, device)
    expected = read_cache_bytes(cache)
    expected[7] = encode_to_bytes(
        make_ones_row(), format, torch.ones(1) if format == "fp8" else None
    )
    rows = torch.cat([torch.full((1, 576), math.nan), make_ones_row()]).to(device)
    mixmla.append(cache, rows, make_int32([-1, 7], device))
    assert_same(read_cache_bytes(cache), expected, "[slots, bytes]")


def copy_before_guard_page(tensor):
    """Returns a copy of `tensor` that is followed directly by an inaccessible page."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = mmap.mmap(-1, size + mmap.PAGESIZE)
    buffer = torch.frombuffer(mapping, dtype=torch.uint8)
    guard_page = ctypes.c_void_p(buffer.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(guard_page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = buffer[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape)
    view_as_bits(copy).copy_(view_as_bits(tensor))
    return copy


@all_cases
@pytest.mark.parametrize("heads", [3, 65])
def test_no_access_past_the_end_of_a_tensor(case, heads):
    """tests/gpu/test_sanitizer.py checks this on a GPU."""
    case = case.replace(lengths=(1,), heads=heads, page_size=1, unused_pages=False)
    problem = make_analytic_problem(case, torch.device("cpu"), make_ones_row()).map_tensors(
        copy_before_guard_page
    )
    result = problem.call_decode(out=copy_before_guard_page(problem.make_out()))
    problem.assert_accurate(result, make_expected(problem, out=1, lse=0))


@all_cases
def test_cpu_rejects_an_index_out_of_range(case):
    for _, problem in iterate_invalid_problems(case, torch.device("cpu")):
        out = problem.make_out()
        with pytest.raises(ValueError, match="expected"):
            problem.call_decode(out=out)
        assert_same(out, problem.make_out(), "out after the error")


@all_cases
@both_kernels
def test_gpu_returns_nan_only_for_the_request_out_of_range(gpu, case, heads):
    for batch_invariant in (False, True):
        variant = case.replace(heads=heads, batch_invariant=batch_invariant)
        for description, problem in iterate_invalid_problems(variant, gpu):
            out, lse = problem.call_decode(out=problem.make_out().zero_())
            context = f"{problem.case}\n{description}"
            assert out[INVALID_REQUEST].isnan().all(), context
            assert lse[INVALID_REQUEST].isnan().all(), context
            expected = make_expected(problem, out=1, lse=compute_uniform_lse(problem.case.lengths))
            valid_requests = reference.Result(
                *(part[:INVALID_REQUEST] for part in vars(expected).values())
            )
            assert_accurate(valid_requests, out[:INVALID_REQUEST], lse[:INVALID_REQUEST], context)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("slot", [-2, 128, 2**32 + 1])
def test_slots_out_of_range(device, format, slot):
    cache = make_empty_cache(Case(format, fill_pattern=0x1234), 2, device)
    expected = read_cache_bytes(cache)
    rows, slots = make_ones_row().repeat(2, 1).to(device), torch.tensor([5, slot], device=device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match="slots"):
            mixmla.append(cache, rows, slots)
        with pytest.raises(ValueError, match="slots"):
            mixmla.gather(cache, slots)
    else:
        mixmla.append(cache, rows, slots)
        expected[5] = encode_to_bytes(
            make_ones_row(), format, torch.ones(1) if format == "fp8" else None
        )
        gathered = mixmla.gather(cache, slots, dtype=torch.float32)
        assert_same(gathered[0], rows[0], "the slot in range")
        assert gathered[1].isnan().all()
    assert_same(read_cache_bytes(cache), expected, "[slots, bytes]")


@parametrize_cases(indexes=["block_table"])
def test_strided_or_int64_lengths_are_rejected(device, case):
    problem = make_analytic_problem(case.replace(lengths=(5, 9)), device, make_ones_row())
    for lengths in (torch.tensor([5, 9], device=device), make_int32([5, 1, 9, 1], device)[::2]):
        problem.index_tensors[1] = lengths
        with pytest.raises((TypeError, ValueError), match="lengths"):
            problem.call_decode()


@parametrize_cases(formats=["bf16", "fp16"], indexes=["block_table"])
def test_scale_is_never_applied_to_a_16_bit_cache(device, case):
    data = make_empty_cache(case, 1, device).data
    with pytest.raises((TypeError, ValueError), match="scale"):
        mixmla.Cache(data, case.format, scale=torch.tensor([0.25], device=device))


@pytest.mark.parametrize("format", FORMATS)
def test_cache_over_8_gib(device, format):
    """Only the pages in use are touched, so on a CPU this takes only address space."""
    row = encode_rows(make_ones_row(), format).data
    page_bytes = 64 * row.nbytes
    boundary_pages = [2**31 // page_bytes + 1, 2**32 // page_bytes + 1, 2**33 // page_bytes + 1]
    data = torch.empty(boundary_pages[-1] + 1, 64, row.nbytes, dtype=torch.uint8, device=device)
    scale = torch.ones(1, device=device) if format == "fp8" else None
    if format == "mxfp4":  # padded, so that the scales' offsets pass 2^32 too
        scale = torch.empty(len(data), 64, 160, dtype=torch.uint8, device=device)[..., :18]
    small = make_empty_cache(Case(format), 1, device)
    cache = mixmla.Cache(data.view(small.data.dtype), format, scale=scale)

    # The page before each of `boundary_pages` straddles a 2, 4 or 8 GiB offset.
    for pages in (boundary_pages, [page - 1 for page in boundary_pages]):
        slots = (torch.tensor(pages)[:, None] * 64 + torch.arange(64)).flatten().to(device)
        rows = make_rows((0, 1), (0, 2), (0, 6)).repeat_interleave(64, dim=0).to(device)
        mixmla.append(cache, rows, slots)
        assert_same(reference.gather(cache, slots).float(), rows, f"append to pages {pages}")
        assert_same(mixmla.gather(cache, slots.int(), dtype=rows.dtype), rows, "gather")

        for heads in (16, 128):
            for index in ("block_table", "page_list", "top_k"):
                problem = make_analytic_problem(
                    Case(format, index, (192,), heads), device, make_ones_row()
                )
                problem.cache = cache
                problem.index_tensors = make_index_tensors(
                    problem.case, make_int32([pages], "cpu"), device
                )
                assert_output(problem, out=3, lse=math.log(192))
            problem = make_analytic_problem(
                Case(format, "ragged", (64,), heads), device, make_ones_row()
            )
            problem.cache = cache
            problem.index_tensors = [make_int32([pages[2] * 64, pages[2] * 64 + 64], device)]
            assert_output(problem, out=6, lse=math.log(64))
