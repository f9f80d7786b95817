"""Contexts of up to 2^30 tokens, made by listing one page repeatedly."""

import math

import pytest
import torch
from support.analytic import LATENT_DIM, WIDTH
from support.cases import FORMATS, both_kernels, get_worker_count
from support.checks import assert_accurate, assert_same_results
from support.indexes import make_int32
from support.problems import make_normal

import mixmla
from mixmla import reference

pytestmark = pytest.mark.untested_kernels

PAGE_SIZE = 1024
MIB = 1 << 20

all_formats = pytest.mark.parametrize("format", FORMATS)


def make_repeating_call(format, heads, lengths, device, first_logit=0.0, query_noise=0.0):
    """Each request is page 0, then page 1 repeatedly. Values are near 1, and only the first token
    has a key in RoPE column 0, for which it gets `first_logit`."""
    rows = torch.zeros(2, PAGE_SIZE, WIDTH, device=device)
    rows[..., :LATENT_DIM] = 1 + make_normal((2, PAGE_SIZE, LATENT_DIM), device) / 8
    rows[0, 0, LATENT_DIM] = 1
    cache = mixmla.quantize(rows, format)
    key = reference.gather(cache, make_int32([0], device))[0, LATENT_DIM]
    q = query_noise * make_normal((1, heads, WIDTH), device, seed=1)
    q[..., LATENT_DIM] = first_logit / key
    q = q.to(torch.float16 if format == "fp16" else torch.bfloat16).expand(len(lengths), -1, -1)
    table = torch.ones(
        len(lengths), -(-max(lengths) // PAGE_SIZE), dtype=torch.int32, device=device
    )
    table[:, 0] = 0
    return q, cache, mixmla.BlockTable(table, make_int32(lengths, device))


def assert_repeating_call_is_accurate(call, **options):
    """The reference merges the two pages' results. All lengths are one multiple of PAGE_SIZE."""
    q, cache, index = call
    pages = mixmla.Ragged(make_int32([0, PAGE_SIZE, 2 * PAGE_SIZE], q.device))
    parts = reference.decode(q[:1].expand(2, -1, -1), cache, pages, softmax_scale=1.0)
    parts.lse[1] += math.log(int(index.lengths[0]) // PAGE_SIZE - 1)
    expected = reference.merge(
        parts.out[:, None].expand(-1, len(q), -1, -1), parts.lse[:, None].expand(-1, len(q), -1)
    )
    result = mixmla.decode(*call, softmax_scale=1.0, return_lse=True, **options)
    assert_accurate(expected, *result, f"{cache.format}, {options}")


@all_formats
@pytest.mark.parametrize("first_logit", [0, 17])
def test_unsplit_requests_of_a_million_tokens(device, format, first_logit):
    for heads in (16, 32, 128) if device.type == "cuda" else (4,):
        lengths = (1 << 20,) * get_worker_count(device)
        assert_repeating_call_is_accurate(
            make_repeating_call(format, heads, lengths, device, first_logit)
        )


@all_formats
@both_kernels
@pytest.mark.parametrize("length_bits", [22, 27, 30])
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["default", "invariant"])
def test_one_request_up_to_the_maximum_length(gpu, format, heads, length_bits, batch_invariant):
    call = make_repeating_call(format, heads, (1 << length_bits,), gpu)
    assert_repeating_call_is_accurate(call, batch_invariant=batch_invariant)


@all_formats
@both_kernels
@pytest.mark.parametrize("batch", [3, 50, 150])
def test_long_splits_with_varied_logits(gpu, format, heads, batch):
    call = make_repeating_call(format, heads, (1 << (20 if batch == 3 else 16),) * batch, gpu, 3, 1)
    assert_repeating_call_is_accurate(call)
    assert_repeating_call_is_accurate(call, batch_invariant=True)


@all_formats
@pytest.mark.parametrize("heads", [16, 32, 128])
@pytest.mark.parametrize("length", [700, 40_000, 140_000, 2_200_000])
def test_invariant_bits_do_not_depend_on_how_workers_share_a_request(gpu, format, heads, length):
    def decode(batch):
        call = make_repeating_call(format, heads, (length,) * batch, gpu, 3, 1)
        return mixmla.decode(*call, softmax_scale=1.0, return_lse=True, batch_invariant=True)

    unbatched = decode(1)
    for batch in (5, 29, 50, 100, 171):
        expected = [part.expand(batch, *part.shape[1:]).contiguous() for part in unbatched]
        assert_same_results(decode(batch), expected, f"batch {batch}")


@pytest.mark.parametrize("heads", [16, 128])
def test_invariant_workspace_does_not_grow_with_the_batch_or_the_table(device, heads):
    def get_bytes(batch, table_tokens):
        q, cache, index = make_repeating_call("bf16", heads, (table_tokens,) * batch, device)
        q = q[:1].expand(4 * batch, -1, -1)
        return mixmla.workspace_bytes(q, cache, index, softmax_scale=1.0, batch_invariant=True)

    # The size is proportional to the SM count: the limit is that of an H100, with 132.
    max_bytes = 170 * MIB * max(1, get_worker_count(device) / 132)
    assert get_bytes(256, 131072) == get_bytes(256, 64) == get_bytes(16, 64) < max_bytes
