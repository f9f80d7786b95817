"""Properties over generated cases. The examples are seeded, so every run draws the same ones."""

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.analytic import (
    assert_output,
    compute_one_hot_mean,
    compute_uniform_lse,
    make_analytic_problem,
    make_one_hot_rows,
)
from support.caches import CACHE_LAYOUTS, SCALE_LAYOUTS, encode_to_bytes, read_cache_bytes
from support.cases import FORMATS, INDEXES, Case, get_q_types, get_widths
from support.checks import assert_same, assert_same_results, assert_same_values
from support.problems import (
    Q_LAYOUTS,
    check_decode,
    make_normal,
    make_random_problem,
    make_random_rows,
)

import mixmla
from mixmla import reference

# A failure prints its case, so the slow shrinking phase is skipped.
default_settings = settings(max_examples=60, phases=[Phase.generate])

lengths = st.lists(st.integers(0, 70) | st.integers(0, 700), min_size=1, max_size=6).map(tuple)
heads = st.integers(1, 20) | st.integers(1, 128)
page_sizes = st.sampled_from([1, 16, 64]) | st.integers(1, 130)


@st.composite
def cases(draw, indexes=INDEXES):
    def draw_from(options):
        return draw(st.sampled_from(options))

    format = draw_from(FORMATS)
    latent_dim, rope_dim = draw_from(get_widths(format))
    q_type = draw_from(get_q_types(format))
    exponents = (-8, 0, 8) if q_type == "fp16" else (-24, -9, 0, 24)
    cache_exponent, logit_std = draw_from(exponents), draw_from((1.0, 0.01, 5.0, 30.0))
    # A sink far above the logits shrinks the result out of its type's range.
    allows_sinks = logit_std <= 1 and cache_exponent >= 0 if q_type == "fp16" else logit_std <= 5
    case_lengths = draw(lengths)
    q_lens = draw(st.integers(1, 3) | st.tuples(*[st.integers(0, 4)] * len(case_lengths)))
    return Case(
        format=format,
        index=draw_from(indexes),
        lengths=case_lengths,
        heads=draw(heads),
        q_lens=q_lens,
        padding_tokens=draw_from((0, 2)) if isinstance(q_lens, tuple) else 0,
        max_q_len=draw_from((None, 1, 4)),
        causal=draw(st.booleans()),
        sinks=allows_sinks and draw(st.booleans()),
        batch_invariant=draw(st.booleans()),
        latent_dim=latent_dim,
        rope_dim=rope_dim,
        page_size=draw(page_sizes),
        cache_layout=draw_from(CACHE_LAYOUTS),
        scale_layout=draw_from(SCALE_LAYOUTS) if format == "mxfp4" else "paged",
        q_type=q_type,
        q_layout=draw_from(Q_LAYOUTS),
        logit_std=logit_std,
        q_exponent=draw_from(exponents),
        cache_exponent=cache_exponent,
        seed=draw(st.integers(0, 999)),
    )


@settings(default_settings, max_examples=200)
@given(case=cases())
def test_result_matches_the_reference(device, case):
    check_decode(case, device)


@default_settings
@given(case=cases(indexes=INDEXES[1:]))
def test_shuffling_pages_changes_no_bit(device, case):
    first, second = (
        make_random_problem(case.replace(page_seed=seed), device).decode() for seed in (0, 1)
    )
    assert_same_results(second, first, case)


@default_settings
@given(case=cases(indexes=["top_k"]), parts=st.integers(1, 5))
def test_merging_any_partition_matches_the_reference(device, case, parts):
    problem = make_random_problem(case, device)
    expected = problem.compute_reference()
    sinks = problem.options.pop("sinks", None)
    slots = problem.index_tensors[0]
    part_indices = (
        make_normal(slots.shape, device, case.seed).mul(1.5).abs().long().clamp(max=parts - 1)
    )

    results = []
    for part in range(parts):
        problem.index_tensors = [slots.masked_fill(part_indices != part, -1)]
        results.append(problem.decode())
    outs, lses = map(torch.stack, zip(*results, strict=True))
    problem.assert_accurate(mixmla.merge(outs, lses, sinks), expected)


@default_settings
@given(
    case=st.builds(
        Case,
        format=st.sampled_from(FORMATS),
        index=st.sampled_from(INDEXES),
        lengths=st.lists(st.integers(0, 512), min_size=1, max_size=24).map(tuple),
        heads=heads,
        page_size=page_sizes,
        batch_invariant=st.booleans(),
    )
)
def test_splits_cover_each_token_once(device, case):
    assert_output(
        make_analytic_problem(case, device, make_one_hot_rows()),
        compute_one_hot_mean(case.lengths),
        compute_uniform_lse(case.lengths),
    )


@default_settings
@given(
    format=st.sampled_from(FORMATS),
    count=st.integers(1, 40),
    exponent=st.integers(-40, 40),
    seed=st.integers(0, 999),
)
def test_encoding_is_exact_and_repeating_it_changes_no_value(device, format, count, exponent, seed):
    rows = make_random_rows(count, 576, "cpu", seed) * 2.0**exponent
    cache = mixmla.quantize(rows.to(device), format)
    assert_same(read_cache_bytes(cache), encode_to_bytes(rows, format), "[slots, bytes]")

    slots = torch.arange(count, device=device)
    values = mixmla.gather(cache, slots, dtype=torch.float32)
    mixmla.append(cache, values, slots)
    assert_same_values(reference.gather(cache, slots).float(), values, "[slots, columns]")
