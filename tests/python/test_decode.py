"""Random data against the reference: back end x format x index, through each option of `decode`."""

import pytest
import torch
from support.caches import CACHE_LAYOUTS, SCALE_LAYOUTS, make_poisoned
from support.cases import (
    FORMATS,
    INDEXES,
    QUANTIZED_FORMATS,
    WIDTHS,
    Case,
    all_cases,
    both_kernels,
    covering_cases,
    cycle_values,
    get_q_types,
    get_widths,
    get_worker_count,
    parametrize_cases,
)
from support.checks import assert_accurate, assert_same, assert_same_results, view_as_bits
from support.problems import Q_LAYOUTS, check_decode, make_normal, make_random_problem

import mixmla
from mixmla import reference

DENSE_INDEXES = INDEXES[:3]
TILE_BOUNDARY_LENGTHS = (1, 0, 2, 31, 32, 33, 63, 64, 65, 0, 127, 128, 129, 300)

all_formats = parametrize_cases(indexes=["block_table"])


@all_cases
@both_kernels
def test_lengths_around_tile_boundaries(device, case, heads):
    check_decode(case.replace(lengths=TILE_BOUNDARY_LENGTHS, heads=heads), device)


@all_cases
@both_kernels
def test_long_request_among_short_ones(device, case, heads):
    check_decode(case.replace(lengths=(5, 2500, 0, 77), heads=heads), device)


@all_cases
def test_page_sizes(device, case):
    for page_size in (1, 2, 7, 16, 48, 256):
        check_decode(case.replace(page_size=page_size), device)


@all_formats
def test_page_sizes_with_many_heads(device, case):
    for page_size in (1, 7, 16, 256):
        check_decode(case.replace(page_size=page_size, heads=64), device)


@parametrize_cases(formats=FORMATS[:4])
@pytest.mark.parametrize("width", WIDTHS[1:], ids="{0[0]}+{0[1]}".format)
def test_widths(device, case, width):
    for heads, page_size in ((16, 64), (20, 1), (64, 16)):
        latent_dim, rope_dim = width
        check_decode(
            case.replace(
                latent_dim=latent_dim, rope_dim=rope_dim, heads=heads, page_size=page_size
            ),
            device,
        )


@parametrize_cases(indexes=["block_table", "top_k"])
@pytest.mark.parametrize("heads", [24, 40, 64, 96, 128])
def test_every_wgmma_variant(gpu, case, heads):
    """Each width and query type, with more tiles per block than stages, and many work items."""
    for latent_dim, rope_dim in get_widths(case.format):
        for q_type in get_q_types(case.format):
            variant = case.replace(
                latent_dim=latent_dim, rope_dim=rope_dim, heads=heads, q_type=q_type, logit_std=3
            )
            check_decode(variant.replace(lengths=(30_000, 0, 777, 20_001), sinks=True), gpu)
            check_decode(variant.replace(lengths=cycle_values((70, 1, 130), 300)), gpu)


@covering_cases
@pytest.mark.parametrize("heads", [1, 5, 8, 15, 17, 31, 32, 33, 40, 48, 63, 64, 65, 96, 127])
def test_head_counts(device, case, heads):
    check_decode(case.replace(heads=heads, lengths=(70, 0, 333)), device)


@covering_cases
@pytest.mark.parametrize(
    ("heads", "q_len"),
    [
        (1, 3),
        (5, 3),
        (4, 8),
        (16, 2),
        (11, 3),
        (16, 3),
        (21, 3),
        (16, 4),
        (13, 5),
        (20, 7),
        (128, 2),
    ],
)
def test_query_rows_around_kernel_boundaries(device, case, heads, q_len):
    check_decode(case.replace(heads=heads, q_lens=q_len, lengths=(65, 2, 0, 258)), device)


@all_cases
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "unmasked"])
def test_several_query_tokens(device, case, causal):
    for q_len in (2, 4):
        check_decode(case.replace(q_lens=q_len, causal=causal, lengths=(33, 1, 0, 130, 64)), device)


@covering_cases
def test_short_prefill(device, case):
    check_decode(case.replace(heads=4, q_lens=70, lengths=(70, 150, 40)), device)


@all_cases
def test_ragged_query_counts(device, case):
    case = case.replace(q_lens=(0, 1, 3, 0, 5, 2, 0), lengths=(40, 70, 2, 0, 200, 0, 9))
    check_decode(case, device)
    check_decode(case.replace(causal=False, padding_tokens=3, heads=12), device)


@parametrize_cases(indexes=["page_list"])
@pytest.mark.parametrize("max_q_len", [1, 2, 5, 100])
def test_max_q_len_is_only_a_hint(device, case, max_q_len):
    check_decode(case.replace(q_lens=(1, 5, 2), lengths=(70, 200, 1), max_q_len=max_q_len), device)


@parametrize_cases(formats=QUANTIZED_FORMATS)
@pytest.mark.parametrize("q_type", ["fp16", "e4m3"])
def test_query_types(device, case, q_type):
    for heads in (16, 32, 64):
        check_decode(case.replace(q_type=q_type, heads=heads), device)


@all_formats
@pytest.mark.parametrize("q_layout", Q_LAYOUTS[1:])
def test_query_strides(device, case, q_layout):
    for heads in (12, 40):
        check_decode(case.replace(q_layout=q_layout, heads=heads, q_lens=2), device)
        if case.format in QUANTIZED_FORMATS:
            check_decode(
                case.replace(q_layout=q_layout, heads=heads, q_lens=2, q_type="e4m3"), device
            )


@all_cases
@pytest.mark.parametrize("cache_layout", CACHE_LAYOUTS[1:])
def test_cache_strides(device, case, cache_layout):
    for heads, page_size in ((16, 64), (16, 1), (64, 16)):
        check_decode(
            case.replace(cache_layout=cache_layout, heads=heads, page_size=page_size), device
        )


@parametrize_cases(formats=["mxfp4"])
@pytest.mark.parametrize("scale_layout", SCALE_LAYOUTS[1:])
def test_mxfp4_scale_strides(device, case, scale_layout):
    case = case.replace(scale_layout=scale_layout)
    check_decode(case, device)
    check_decode(case.replace(page_size=1, latent_dim=256, rope_dim=32), device)
    check_decode(case.replace(page_size=5, heads=64), device)


@parametrize_cases(indexes=["block_table", "top_k"])
def test_table_sliced_from_a_larger_one(device, case):
    problem = make_random_problem(case, device)
    table = problem.index_tensors[0]
    larger_table = table.new_zeros(2 * len(table), table.shape[1] + 5)
    problem.index_tensors[0] = larger_table[1::2, 1:-4].copy_(table)
    problem.check_decode()


@covering_cases
@both_kernels
def test_strided_out_is_written_and_its_gaps_are_not(device, case, heads):
    problem = make_random_problem(case.replace(heads=heads, lengths=(700, 0, 3)), device)
    buffer = make_poisoned((heads + 1, 4, 528), case.out_dtype, device)
    out = buffer[:heads, :3, 8:520].transpose(0, 1)
    result = problem.call_decode(out=out)
    assert result[0].data_ptr() == out.data_ptr()
    problem.assert_accurate(result)
    view_as_bits(out).fill_(-1)
    assert_same(buffer, make_poisoned(buffer.shape, buffer.dtype, device), "memory around out")


@all_cases
def test_out_lse_and_workspace_are_optional(device, case):
    problem = make_random_problem(case.replace(lengths=(600, 0, 9)), device)
    expected = problem.check_decode()
    assert_same_results(problem.call_decode(), expected, "without out and workspace")
    assert_same(problem.call_decode(return_lse=False), expected[0], "without lse")


@all_cases
@both_kernels
def test_sinks(device, case, heads):
    check_decode(case.replace(sinks=True, heads=heads, lengths=(1, 0, 40, 700)), device)


@parametrize_cases(indexes=["top_k"])
@both_kernels
def test_top_k_with_skipped_duplicate_and_unordered_slots(device, case, heads):
    problem = make_random_problem(case.replace(heads=heads, lengths=(301,) * 5), device)
    slots = problem.index_tensors[0]
    slots.copy_(slots.gather(1, make_normal(slots.shape, device).argsort(dim=1)))
    slots[0].masked_fill_(make_normal((301,), device, seed=1) > 0, -1)
    slots[1, :-1] = -1
    slots[2, 30:200] = -1
    slots[3] = -1
    slots[4, 100:] = slots[4, :1]
    problem.check_decode()


@parametrize_cases(indexes=DENSE_INDEXES)
@pytest.mark.parametrize(("heads", "ranks"), [(8, 2), (32, 3)])
def test_merged_shards_match_the_unsharded_result(device, case, heads, ranks):
    case = case.replace(heads=heads, q_lens=3, lengths=(0, 1, 2, 4, 65, 200))
    for rank in range(ranks):
        check_decode(case.replace(shard=(rank, ranks)), device)

    # Shard the tokens of one cache, and merge the results.
    unsharded = make_random_problem(case.replace(index="block_table", page_size=1), device)
    table, lengths = unsharded.index_tensors
    parts = [
        mixmla.decode(
            unsharded.q,
            unsharded.cache,
            mixmla.BlockTable(
                table[:, rank::ranks].contiguous(), (lengths - rank - 1) // ranks + 1
            ),
            shard=mixmla.Shard(rank, ranks, lengths),
            return_lse=True,
            **unsharded.options,
        )
        for rank in range(ranks)
    ]
    unsharded.assert_accurate(mixmla.merge(*map(torch.stack, zip(*parts, strict=True))))


@all_cases
@both_kernels
def test_batch_invariant_is_accurate(device, case, heads):
    case = case.replace(batch_invariant=True, heads=heads, sinks=True)
    check_decode(case.replace(lengths=(129, 0, 1100, 1, 128), q_lens=(1, 1, 2, 1, 0)), device)


@covering_cases
@pytest.mark.parametrize("heads", [16, 32, 64], ids="{}heads".format)
def test_batch_sizes_around_the_worker_count(device, case, heads):
    count = get_worker_count(device)
    for batch in {1, 3, count // 2, count - 1, count, count + 1, 2 * count + 1} - {0}:
        check_decode(case.replace(heads=heads, lengths=(160,) * batch), device)
        check_decode(
            case.replace(heads=heads, lengths=cycle_values((97, 0, 411, 1, 32), batch)), device
        )


@pytest.mark.parametrize(
    ("heads", "latent_dim"), [(3, 512), (16, 512), (16, 256), (24, 512), (40, 512), (64, 512)]
)
def test_split_counts(gpu, heads, latent_dim):
    """Each tile of a single request is a split; the combine's layout depends on `num_splits`."""
    case = Case("bf16", heads=heads, latent_dim=latent_dim, logit_std=4.0, sinks=True)
    tile_tokens = 32 if heads <= 32 else 64
    for num_splits in (
        *range(2, 11),
        15,
        16,
        17,
        27,
        31,
        32,
        33,
        44,
        63,
        64,
        65,
        110,
        128,
        129,
        132,
    ):
        check_decode(case.replace(lengths=(num_splits * tile_tokens - 5,)), gpu)


@covering_cases
def test_more_requests_than_a_block_has_threads(device, case):
    lengths = cycle_values((3, 0, 1, 0, 0, 9, 2), 1100)
    check_decode(case.replace(heads=2, page_size=4, lengths=(*lengths, 150, 0)), device)


@parametrize_cases(formats=["bf16", "fp8", "mxfp4"], indexes=["block_table"])
@pytest.mark.parametrize("batch", [4, 32, 64, 256])
@pytest.mark.parametrize("length", [1024, 8192])
def test_leaderboard_shapes(gpu, case, batch, length):
    problem = make_random_problem(case.replace(lengths=(length,) * 4), gpu)
    pages = problem.index_tensors[0].flatten()
    table = pages[make_normal((batch, len(pages)), gpu).argsort(dim=1)[:, : length // 64]]
    index = mixmla.BlockTable(table, table.new_full((batch,), length))
    arguments = make_normal((batch, 16, 576), gpu).bfloat16(), problem.cache, index
    result = mixmla.decode(*arguments, softmax_scale=1 / 24, return_lse=True)
    expected = reference.decode(*arguments, softmax_scale=1 / 24)
    assert_accurate(expected, *result, f"{case.format}, {batch} x {length}")
