"""The reference and the error measure, on which the other tests depend."""

import math

import pytest
import torch
from support.analytic import (
    compute_one_hot_mean,
    compute_uniform_lse,
    make_analytic_problem,
    make_one_hot_rows,
)
from support.cases import Case, all_cases
from support.problems import make_random_problem

from mixmla import reference

CPU = torch.device("cpu")


@all_cases
def test_reference_matches_closed_form_results(case):
    kv_lengths = [0, 1, 0, 0, 2499, 2500]
    result = make_analytic_problem(
        case.replace(lengths=(1, 0, 2500), q_lens=2, heads=1), CPU, make_one_hot_rows()
    ).compute_reference()
    torch.testing.assert_close(result.out, compute_one_hot_mean(kv_lengths))
    torch.testing.assert_close(result.lse, compute_uniform_lse(kv_lengths))


def test_reference_agrees_with_pytorch_attention():
    problem = make_random_problem(Case(index="ragged", lengths=(4000,), q_lens=3, logit_std=5), CPU)
    keys = problem.cache.data.flatten(0, 1)[problem.slots].double()
    queries, scale = problem.q.double().transpose(0, 1), problem.options["softmax_scale"]
    mask = torch.ones(3, 4000, dtype=torch.bool).tril(3997)
    out = torch.nn.functional.scaled_dot_product_attention(
        queries, keys[None], keys[None, :, :512], attn_mask=mask, scale=scale
    )
    logits = (scale * queries @ keys.T).masked_fill(~mask, -math.inf)
    squares = logits.softmax(dim=-1).square() @ keys[:, :512].square().sum(dim=-1)

    result = problem.compute_reference()
    torch.testing.assert_close(result.out, out.transpose(0, 1))
    torch.testing.assert_close(result.lse, logits.logsumexp(dim=-1).T)
    torch.testing.assert_close(result.uncancelled_norm, squares.sqrt().T)


@pytest.fixture(scope="module")
def expected():
    return make_random_problem(Case(lengths=(8192, 0, 100, 100)), CPU).compute_reference()


def test_rounding_to_bf16_is_acceptable(expected):
    assert reference.error(expected, expected.out.bfloat16(), expected.lse.float()).acceptable


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda out, lse: out[0].zero_(), id="zeros_at_length_8192"),
        pytest.param(lambda out, lse: out[0, 3].mul_(1.02), id="one_row_off_by_2_percent"),
        pytest.param(lambda out, lse: out.mul_(1.006), id="every_row_off_by_0.6_percent"),
        pytest.param(lambda out, lse: out[2, 0, 0].fill_(math.nan), id="one_nan"),
        pytest.param(lambda out, lse: out[1, 0, 0].fill_(1e-30), id="empty_row_not_zero"),
        pytest.param(lambda out, lse: lse[2, 0].add_(3e-3), id="one_lse"),
        pytest.param(lambda out, lse: lse[2, 0].fill_(-math.inf), id="lse_of_a_nonempty_row"),
        pytest.param(lambda out, lse: lse[1, 0].fill_(math.inf), id="lse_of_an_empty_row"),
    ],
)
def test_any_single_outlier_is_unacceptable(expected, corrupt):
    out, lse = expected.out.clone(), expected.lse.clone()
    corrupt(out, lse)
    assert not reference.error(expected, out, lse).acceptable
