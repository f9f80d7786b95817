"""Values, logits and block scales at the ends of their types' ranges."""

import math

import pytest
import torch
from support.analytic import LATENT_DIM, WIDTH, assert_output, make_analytic_problem, make_rows
from support.caches import Encoded, encode_rows
from support.cases import Case, both_kernels, get_worker_count, parametrize_cases
from support.checks import assert_same_values
from support.problems import check_decode, make_problem, make_random_queries, make_random_rows

pytestmark = pytest.mark.untested_kernels

block_scaled_formats = parametrize_cases(["mxfp4", "fp8_block"], ["block_table"])


def iterate_split_variants(case, device, length):
    """Yields one split request, one request per worker, and a batch-invariant call."""
    yield case.replace(lengths=(length,))
    yield case.replace(lengths=(length,) * get_worker_count(device), shared_pages=True)
    yield case.replace(lengths=(length, 5), batch_invariant=True)


@pytest.mark.parametrize("heads", [16, 32, 128])
def test_fp16_cache_of_the_largest_value(device, heads):
    rows = make_random_rows(2048, WIDTH, device)
    rows[:, :LATENT_DIM] = 65504
    for case in iterate_split_variants(Case("fp16", heads=heads), device, 2048):
        queries = make_random_queries(case, device)
        queries[..., :LATENT_DIM] = 0
        out, _ = make_problem(case, encode_rows(rows, "fp16"), queries, 1 / 8).check_decode()
        assert (out[0] == 65504).all(), case


@parametrize_cases(indexes=["block_table"])
@both_kernels
@pytest.mark.parametrize("logit", [3e5, 7e6, 2e8, 1e10, 1e30, -1e10])
@pytest.mark.parametrize("peak_position", [0, 333, 699])
def test_very_large_logits(device, case, heads, logit, peak_position):
    """One token has three times the logit of the others, or a third of a negative one."""
    key, peak_key = (1, 3) if logit > 0 else (-3, -1)
    row_indices = (torch.arange(705) == peak_position).long()
    query = torch.linspace(1, 2, heads, device=device)
    for variant in iterate_split_variants(case.replace(heads=heads), device, 700):
        rows = make_rows((key, 1), (peak_key, 2))
        indices = row_indices if variant.batch_invariant else row_indices[:700]
        problem = make_analytic_problem(variant, device, rows, indices, query)
        problem.options["softmax_scale"] = abs(logit)
        out, _ = problem.check_decode()
        assert (out[0] == 2).all(), variant


@block_scaled_formats
@both_kernels
@pytest.mark.parametrize("exponent", [-110, -100, -80, -63, -60, 44, 50, 52, 100])
def test_random_caches_of_extreme_magnitude(device, case, heads, exponent):
    case = case.replace(heads=heads, cache_exponent=exponent, q_exponent=-exponent, sinks=True)
    for variant in iterate_split_variants(case, device, 300):
        check_decode(variant.replace(q_lens=2), device)


@both_kernels
@pytest.mark.parametrize("rope_dim", [64, 32])
def test_every_mxfp4_scale(device, heads, rope_dim):
    """Request i has 40 tokens of code 1.0 under the scale byte i. Their sum fits fp32."""
    count = 250
    latent_dim = 512 if rope_dim == 64 else 256
    case = Case(
        "mxfp4", lengths=(40,) * count, heads=heads, latent_dim=latent_dim, rope_dim=rope_dim
    )
    data = torch.full((count, case.width // 2), 0x22, dtype=torch.uint8)
    scale = (
        torch.arange(count, dtype=torch.uint8)[:, None].expand(-1, case.width // 32).contiguous()
    )
    queries = torch.zeros(count, heads, case.width, device=device)
    row_indices = torch.arange(count).repeat_interleave(40)
    out, lse = make_problem(
        case, Encoded(data, scale).to(device), queries, 1.0, row_indices
    ).decode()
    expected = (torch.arange(count, dtype=torch.float64) - 127).exp2().bfloat16()
    assert_same_values(out, expected[:, None, None].expand(out.shape), "[scale, head, column]")
    assert ((lse - math.log(40)).abs() < 2e-3).all()


@block_scaled_formats
@both_kernels
@pytest.mark.parametrize("position", [0, 20_000, 33_999])
def test_one_extreme_scale_in_a_long_request(gpu, case, heads, position):
    """The other work items of the request run the mainloop."""
    rows = make_rows((0, 1), (0, 2.0**60))
    row_indices = (torch.arange(34_000) == position).long()
    for lengths in ((34_000,), (34_000,) * 100):
        for batch_invariant in (False, True):
            variant = case.replace(
                heads=heads, lengths=lengths, shared_pages=True, batch_invariant=batch_invariant
            )
            problem = make_analytic_problem(variant, gpu, rows, row_indices)
            assert_output(problem, out=2.0**60 / 34_000, lse=math.log(34_000))
