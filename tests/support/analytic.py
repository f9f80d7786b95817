"""Problems with closed-form results, whose rows every format stores exactly.

The query is zero except in its first RoPE column, and the softmax scale is 1, so a token's logit is
its first RoPE value times the query's.
"""

import math

import torch

from mixmla import reference
from support.caches import encode_rows
from support.problems import make_problem

LATENT_DIM = 512
WIDTH = 576

# Not 1, so that an fp8 cache whose scale is not applied fails every test.
FP8_SCALE = 2.0


def make_rows(*logits_and_values):
    """Returns a row per (logit, value): RoPE column 0 is `logit`, the latent part is `value`."""
    rows = torch.zeros(len(logits_and_values), WIDTH)
    for row, (logit, value) in zip(rows, logits_and_values, strict=True):
        row[:LATENT_DIM], row[LATENT_DIM] = value, logit
    return rows


def make_ones_row():
    return make_rows((0, 1))


def make_one_hot_rows():
    """Token t is 1 in column t mod 512 only, so a skipped or repeated token changes the result."""
    return torch.eye(LATENT_DIM, WIDTH)


def compute_one_hot_mean(lengths):
    """Returns [len(lengths), 1, 512]: the mean of the first `length` one-hot tokens."""
    lengths = torch.tensor(lengths, dtype=torch.float64)[:, None, None]
    counts = ((lengths - torch.arange(LATENT_DIM)) / LATENT_DIM).ceil()
    return counts / lengths.clamp(min=1)


def compute_uniform_lse(lengths):
    """Returns [len(lengths), 1]: the lse of `length` zero logits."""
    return torch.tensor(lengths, dtype=torch.float64).log()[:, None]


def make_analytic_problem(case, device, rows, row_indices=None, query=1.0):
    """`query` is the query's first RoPE value: a scalar, or one value per head."""
    scale = torch.tensor([FP8_SCALE]) if case.format == "fp8" else None
    encoded = encode_rows(rows, case.format, scale).to(device)
    queries = torch.zeros(case.tokens, case.heads, WIDTH, device=device)
    queries[..., LATENT_DIM] = query
    return make_problem(case, encoded, queries, 1.0, row_indices)


def make_expected(problem, out, lse):
    """Broadcasts `out` and `lse` to a `reference.Result`. Rows whose `lse` is -inf are 0."""
    shape = (problem.case.tokens, problem.case.heads)
    out, lse = (
        torch.as_tensor(part, dtype=torch.float64).to(problem.device) for part in (out, lse)
    )
    out = torch.where(lse[..., None] == -math.inf, 0, out)
    out = out.expand(*shape, LATENT_DIM)
    bound = reference.WORST_CASE_TOLERANCE * out.norm(dim=-1)
    return reference.Result(out, lse.expand(shape), torch.zeros_like(bound), bound)


def assert_output(problem, out, lse):
    __tracebackhide__ = True
    return problem.check_decode(make_expected(problem, out, lse))
