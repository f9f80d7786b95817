"""The GPU MODE drop-in, called as the leaderboard calls an entry."""

import pytest
import torch
from support.drop_ins import assert_matches, make_int32, make_leaderboard_input, make_normal

import mixmla
from mixmla import reference
from mixmla.compat import gpumode

pytestmark = pytest.mark.usefixtures("default_device")


@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
def test_the_leaderboard_entry_reads_the_chosen_format(format):
    data, caches = make_leaderboard_input()
    q, _, qo_indptr, kv_indptr, _ = data
    expected = reference.decode(
        q, caches[format], mixmla.Ragged(kv_indptr), softmax_scale=0.1, q_indptr=qo_indptr
    )
    assert_matches(expected, gpumode.custom_kernel(data, format=format))


def test_the_leaderboard_entry_defaults_to_fp8_and_names_the_formats():
    data, _ = make_leaderboard_input()
    assert torch.equal(gpumode.custom_kernel(data), gpumode.custom_kernel(data, "fp8"))
    with pytest.raises(ValueError, match=r"format: got 'int4'.*mxfp4"):
        gpumode.custom_kernel(data, "int4")


@pytest.mark.parametrize(
    ("message", "position", "make_value"),
    [
        ("q: got shape", 0, lambda: make_normal(2, 2, 16, 576)),
        ("q: got list", 0, lambda: [1.0]),
        ("q: got a tensor that requires grad", 0, lambda: make_normal(4, 16, 576).requires_grad_()),
        ("cache.data: got dtype", 1, lambda: {"fp8": (make_normal(300, 1, 576), torch.ones(1))}),
        ("kv_indptr: got device meta", 3, lambda: make_int32(0, 170, 300).to("meta")),
    ],
)
def test_the_leaderboard_entry_names_an_invalid_argument(message, position, make_value):
    data = list(make_leaderboard_input()[0])
    data[position] = make_value()
    with pytest.raises((ValueError, TypeError), match=message):
        gpumode.custom_kernel(data)


def test_the_leaderboard_entry_compiles():
    data, _ = make_leaderboard_input()
    compiled = torch.compile(gpumode.custom_kernel, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(data), gpumode.custom_kernel(data))
