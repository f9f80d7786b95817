"""Assertions whose failure messages give the indices and values that differ."""

import itertools

import pytest
import torch

from mixmla import reference

MAX_ROWS_SHOWN = 3
MAX_RANGES_SHOWN = 8


def view_as_bits(tensor):
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integer[tensor.element_size()])


def format_ranges(mask):
    """Formats the indices at which the vector `mask` is true, as in '0-3,7'."""
    indices = mask.nonzero().flatten().tolist()
    spans = [
        [index for _, index in group]
        for _, group in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    ]
    texts = [f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in spans]
    return (
        ",".join(texts[:MAX_RANGES_SHOWN]) + (",..." if len(texts) > MAX_RANGES_SHOWN else "")
        or "none"
    )


def assert_same(got, expected, context, *, equal=None):
    """Asserts bitwise equality, or `equal(got, expected)` for every element if `equal` is given."""
    __tracebackhide__ = True
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), context
    expected = expected.to(got.device)
    mismatch = (
        view_as_bits(got) != view_as_bits(expected) if equal is None else ~equal(got, expected)
    )
    if not mismatch.any():
        return
    mismatch, got, expected = mismatch.cpu(), got.cpu(), expected.cpu()
    axes = [
        f"axis {axis}: {format_ranges(mismatch.movedim(axis, 0).reshape(size, -1).any(dim=1))}"
        for axis, size in enumerate(mismatch.shape)
    ]
    first = [
        f"{index}: {got[tuple(index)].item()!r}, expected {expected[tuple(index)].item()!r}"
        for index in mismatch.nonzero()[:4].tolist()
    ]
    pytest.fail(
        f"{context}\n{int(mismatch.sum())} elements of {list(mismatch.shape)} differ;"
        f" {'; '.join(axes)}\n{'; '.join(first)}",
        pytrace=False,
    )


def assert_same_values(got, expected, context):
    """Asserts equal values: any NaN equals any other, and -0 equals 0."""
    __tracebackhide__ = True
    assert_same(got, expected, context, equal=lambda a, b: (a == b) | (a.isnan() & b.isnan()))


def assert_same_results(got, expected, context):
    """Asserts that two (out, lse) pairs are bitwise equal."""
    __tracebackhide__ = True
    assert_same(got[0], expected[0], f"{context}: out [tokens, heads, columns]")
    assert_same(got[1], expected[1], f"{context}: lse [tokens, heads]")


def assert_accurate(expected, out, lse, context, describe_token="token {}".format):
    """Asserts that `out` and `lse` meet the accuracy guarantee for a `reference.Result`."""
    __tracebackhide__ = True
    error = reference.error(expected, out, lse)
    if error.acceptable:
        return
    expected = reference.Result(*(tensor.cpu() for tensor in vars(expected).values()))
    out = out.cpu()
    lse = expected.lse if lse is None else lse.cpu()
    out_excess = reference.row_errors(expected, out) / reference.ROW_TOLERANCE
    lse_excess = reference.lse_errors(expected, lse)

    lines = [
        f"{context}",
        f"row error {error.row:.3g} (limit {reference.ROW_TOLERANCE}), tensor error"
        f" {error.tensor:.3g} ({reference.TENSOR_TOLERANCE}), lse {error.lse:.3g} x its limit;"
        f" {int(out.isnan().sum())} NaN in out,"
        f" {int((view_as_bits(out) == -1).sum())} of them 0xFFFF",
        _describe_mismatched_rows("out", out_excess > 1),
        _describe_mismatched_rows("lse", lse_excess > 1),
    ]
    excess = torch.maximum(out_excess, lse_excess).flatten()
    for row in excess.argsort(descending=True, stable=True)[:MAX_ROWS_SHOWN].tolist():
        index = token, head = divmod(row, out.shape[1])
        lines.append(
            f"{describe_token(token)} head {head}: lse {lse[index]:.6g}, expected"
            f" {expected.lse[index]:.6g};"
            f" {_compare_rows(out[index].double(), expected.out[index])}"
        )
    pytest.fail("\n".join(lines), pytrace=False)


def _describe_mismatched_rows(name, mismatch):
    return (
        f"{name} is wrong in {int(mismatch.sum())} of {mismatch.numel()} rows:"
        f" tokens {format_ranges(mismatch.any(dim=1))}; heads {format_ranges(mismatch.any(dim=0))}"
    )


def _compare_rows(got, expected):
    """Describes a mismatch: a pure factor suggests a scale bug, a few columns a layout bug."""
    factor = got.dot(expected) / expected.dot(expected)
    residual = (got - factor * expected).norm() / got.norm()
    mismatch = ~((got - expected).abs() <= 0.03 * expected.square().mean().sqrt())
    first = int(mismatch.int().argmax())
    got_text, expected_text = (
        " ".join(f"{value:.4g}" for value in row[first : first + 4]) for row in (got, expected)
    )
    return (
        f"out = {factor:.4g} x reference + {residual:.2g} residual;"
        f" columns {format_ranges(mismatch)}; from {first}: {got_text}, expected {expected_text}"
    )


class MismatchAccumulator:
    """Accumulates the bits in which results differ from `expected`, with no host sync."""

    def __init__(self, expected, context):
        self.expected = expected
        self.context = context
        self.differences = [torch.zeros_like(view_as_bits(part)) for part in expected]

    def add(self, result):
        for flipped_bits, got, expected in zip(
            self.differences, result, self.expected, strict=True
        ):
            flipped_bits |= view_as_bits(got) ^ view_as_bits(expected)

    def assert_no_mismatch(self):
        __tracebackhide__ = True
        corrupted = [
            (view_as_bits(part) ^ flipped_bits).view(part.dtype)
            for part, flipped_bits in zip(self.expected, self.differences, strict=True)
        ]
        assert_same_results(corrupted, self.expected, f"{self.context}\nbits flipped in any run")
