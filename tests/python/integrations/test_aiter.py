"""The AITER drop-in, called as engines call the original, against the fp64 reference."""

import importlib
import math
import sys

import pytest
import torch
from support.drop_ins import (
    DEFAULT_SCALE,
    assert_matches,
    make_aiter_arguments,
    make_int32,
)

import mixmla
from mixmla import reference
from mixmla.compat import aiter

pytestmark = pytest.mark.usefixtures("default_device")


def compute_aiter_reference(arguments, **options):
    if arguments["kv_buffer"].dtype == aiter.dtypes.fp8:
        cache = mixmla.Cache(arguments["kv_buffer"], "fp8", arguments["kv_scale"])
    else:
        cache = mixmla.Cache(arguments["kv_buffer"], "bf16")
    return reference.decode(
        arguments["q"],
        cache,
        mixmla.PageList(
            arguments["kv_indptr"], arguments["kv_indices"], arguments["kv_last_page_lens"]
        ),
        softmax_scale=DEFAULT_SCALE,
        q_indptr=arguments["qo_indptr"],
        q_scale=arguments["q_scale"] if arguments["q"].dtype == aiter.dtypes.fp8 else None,
        **options,
    )


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("types", ["bf16-bf16", "bf16-fp8", "fp8-fp8"])
def test_aiter_decode(types, causal, page_size):
    arguments = make_aiter_arguments(
        *(getattr(aiter.dtypes, name) for name in types.split("-")), page_size
    )
    _, lse = aiter.mla.mla_decode_fwd(**arguments, causal=causal, return_lse=True)
    assert_matches(compute_aiter_reference(arguments, causal=causal), arguments["o"], lse)


@pytest.mark.parametrize("fast_mode", [False, True])
def test_aiter_accepts_its_layout_and_scheduling_arguments(fast_mode):
    arguments = make_aiter_arguments()
    aiter.mla_decode_fwd(
        **arguments,
        return_logits=None,
        kv_layout="token_major",
        seq_lens=make_int32(70, 30) if fast_mode else None,
        page_table=None,
        kv_csr_layout="page",
        fast_mode=fast_mode,
        q_aux=None,
        kv_aux=None,
        nvfp4_params=None,
        nvfp4_lse=None,
        has_partials=fast_mode,
    )
    assert_matches(compute_aiter_reference(arguments), arguments["o"])


def test_aiter_persistent_mode_accepts_its_metadata():
    arguments = make_aiter_arguments()
    sizes = aiter.get_mla_metadata_info_v1(2, 3, 16, torch.bfloat16, torch.bfloat16, False)
    work, work_indptr, work_info, *reduce = (torch.empty(s, dtype=dtype) for s, dtype in sizes)
    requests = arguments["qo_indptr"], arguments["kv_indptr"], arguments["kv_last_page_lens"]
    aiter.get_mla_metadata_v1(*requests, 16, 1, True, work, work_info, work_indptr, *reduce)
    names = ("reduce_indptr", "reduce_final_map", "reduce_partial_map")

    _, lse = aiter.mla_decode_fwd(
        **arguments,
        num_kv_splits=32,
        work_meta_data=work,
        work_indptr=work_indptr,
        work_info_set=work_info,
        **dict(zip(names, reduce, strict=True)),
    )

    assert lse is None
    assert_matches(compute_aiter_reference(arguments), arguments["o"])
    with pytest.raises(ValueError, match="topk"):
        aiter.get_mla_metadata_v1(
            *requests, 16, 1, True, work, work_info, work_indptr, *reduce, topk=2048
        )


def test_aiter_reads_a_last_page_length_above_the_page_size_as_a_full_page():
    arguments = make_aiter_arguments(page_size=16)
    aiter.mla_decode_fwd(**arguments | {"kv_last_page_lens": make_int32(70, 3)})
    assert_matches(compute_aiter_reference(arguments), arguments["o"])


@pytest.fixture(params=["functions", "operators"])
def aiter_namespace(request):
    aiter.install()
    return aiter if request.param == "functions" else torch.ops.aiter


def make_stage_arguments(arguments):
    """Returns stage 1's arguments up to `output`, and the reduction's up to `max_seqlen_q`."""
    sizes = aiter.get_mla_metadata_info_v1(2, 3, 16, torch.bfloat16, torch.bfloat16, False)
    metadata = [torch.empty(shape, dtype=dtype) for shape, dtype in sizes]
    partials = [torch.full((3 * len(metadata[-1]), 1, 16, n), math.nan) for n in (512, 1)]
    names = ("q", "kv_buffer", "qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_lens")
    inputs = [arguments[name] for name in names]
    options = (3, arguments["page_size"], 1, DEFAULT_SCALE)
    stage1 = [*inputs, None, *metadata[:3], *options, *partials, arguments["o"]]
    return stage1, [*partials, *metadata[3:], 3]


@pytest.mark.parametrize("has_lse_parameter", [False, True])
@pytest.mark.parametrize("types", ["bf16-bf16", "bf16-fp8", "fp8-fp8"])
def test_aiter_stages_take_both_signatures(aiter_namespace, types, has_lse_parameter):
    arguments = make_aiter_arguments(*(getattr(aiter.dtypes, n) for n in types.split("-")), 8)
    stage1, reduce = make_stage_arguments(arguments)
    scales = (None if types == "bf16-fp8" else arguments["q_scale"], arguments["kv_scale"])
    stage1_lse, final_lse = torch.full((2, 4, 16), math.nan)

    expected = compute_aiter_reference(arguments)
    if has_lse_parameter:
        aiter_namespace.mla_decode_stage1_asm_fwd(*stage1, stage1_lse, *scales)
        assert_matches(expected, arguments["o"], stage1_lse)
        aiter_namespace.mla_reduce_v1(*reduce, 32, arguments["o"], final_lse)
    else:
        aiter_namespace.mla_decode_stage1_asm_fwd(*stage1, *scales)
        aiter_namespace.mla_reduce_v1(*reduce, arguments["o"], final_lse)
    assert_matches(expected, arguments["o"], final_lse)


def test_aiter_stages_take_keywords(aiter_namespace):
    arguments = make_aiter_arguments(aiter.dtypes.fp8, aiter.dtypes.fp8)
    stage1, reduce = make_stage_arguments(arguments)
    scales, lse = {name: arguments[name] for name in ("q_scale", "kv_scale")}, torch.empty(4, 16)
    aiter_namespace.mla_decode_stage1_asm_fwd(*stage1, **scales, causal=False)
    aiter_namespace.mla_reduce_v1(*reduce, final_output=arguments["o"], final_lse=lse)
    assert_matches(compute_aiter_reference(arguments, causal=False), arguments["o"], lse)


def test_aiter_stages_reject_calls_that_need_partial_results(aiter_namespace):
    arguments = make_aiter_arguments()
    stage1, reduce = make_stage_arguments(arguments)
    with pytest.raises(ValueError, match="num_kv_splits_indptr"):
        aiter_namespace.mla_decode_stage1_asm_fwd(*stage1[:6], make_int32(0, 1, 2), *stage1[7:])
    with pytest.raises(ValueError, match=r"lse: got torch.float32 of shape \[16, 4\]"):
        aiter_namespace.mla_decode_stage1_asm_fwd(*stage1, torch.empty(16, 4))

    stage1[-2] = reduce[1] = torch.empty(1, 1, 16, 1)
    aiter_namespace.mla_decode_stage1_asm_fwd(*stage1)
    aiter_namespace.mla_reduce_v1(*reduce, arguments["o"], None)
    assert_matches(compute_aiter_reference(arguments), arguments["o"])
    with pytest.raises(ValueError, match=r"partial_lse.*at least 64"):
        aiter_namespace.mla_reduce_v1(*reduce, arguments["o"], torch.empty(4, 16))


def test_aiter_operators_compile():
    aiter.install()
    arguments = make_aiter_arguments(kv_dtype=aiter.dtypes.fp8)
    stage1, reduce = make_stage_arguments(arguments)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run_stages(lse):
        torch.ops.aiter.mla_decode_stage1_asm_fwd(*stage1, None, arguments["kv_scale"])
        torch.ops.aiter.mla_reduce_v1(*reduce, arguments["o"], lse)

    run_stages(lse := torch.empty(4, 16))
    assert_matches(compute_aiter_reference(arguments), arguments["o"], lse)


def test_aiter_per_tensor_quantization(aiter_namespace):
    out, scale = torch.empty(2, 2, dtype=aiter.dtypes.fp8), torch.empty(1)
    values = torch.tensor([[-896, 2], [0, 51]], dtype=torch.bfloat16)
    aiter_namespace.dynamic_per_tensor_quant(out, values, scale)
    assert (out.float().tolist(), scale.item()) == ([[-448, 1], [0, 26]], pytest.approx(2))

    aiter_namespace.dynamic_per_tensor_quant(out, torch.zeros_like(values), scale)
    assert (out.float() * scale).tolist() == [[0, 0], [0, 0]]
    with pytest.raises(TypeError, match=r"out: got dtype torch\.int8"):
        aiter_namespace.dynamic_per_tensor_quant(out.view(torch.int8), values, scale)
    with pytest.raises(ValueError, match="scale"):
        aiter_namespace.dynamic_per_tensor_quant(out, values, torch.empty(2))


def test_aiter_install_provides_the_modules_and_keeps_an_imported_aiter(monkeypatch):
    aiter.install()
    assert importlib.import_module("aiter") is aiter
    assert importlib.import_module("aiter.mla").mla_decode_fwd is aiter.mla_decode_fwd
    assert importlib.import_module("aiter.dtypes") is aiter.dtypes

    monkeypatch.setitem(sys.modules, "aiter", math)
    with pytest.raises(ImportError, match="before `import aiter`"):
        aiter.install()
    assert sys.modules["aiter"] is math


def test_aiter_context_parallel_masks_by_global_position():
    arguments = make_aiter_arguments()
    _, lse = aiter.mla_decode_fwd(
        **arguments,
        return_lse=True,
        g_kv_indptr=make_int32(0, 140, 201),
        cp_world_size=2,
        cp_rank=1,
    )
    assert_matches(
        compute_aiter_reference(arguments, shard=mixmla.Shard(1, 2, make_int32(140, 61))),
        arguments["o"],
        lse,
    )


@pytest.mark.parametrize(
    ("message", "make_overrides"),
    [
        ("logit_cap", lambda: {"logit_cap": 30.0}),
        ("return_logits", lambda: {"return_logits": True}),
        ("kv_layout: got 'kv_shuffled'", lambda: {"kv_layout": "kv_shuffled"}),
        ("kv_csr_layout: got 'token'", lambda: {"kv_csr_layout": "token"}),
        ("kv_aux", lambda: {"kv_aux": make_int32(1)}),
        ("nhead_kv", lambda: {"nhead_kv": 2}),
        ("page_size", lambda: {"page_size": 64}),
        ("g_kv_indptr", lambda: {"cp_world_size": 2}),
        (
            "kv_scale",
            lambda: make_aiter_arguments(kv_dtype=torch.float8_e4m3fn) | {"kv_scale": None},
        ),
        ("kv_buffer", lambda: make_aiter_arguments(kv_dtype=torch.float8_e4m3fnuz)),
    ],
)
def test_aiter_rejects_unsupported_arguments(message, make_overrides):
    arguments = make_aiter_arguments() | make_overrides()
    before = arguments["o"].clone()
    with pytest.raises((ValueError, TypeError), match=message):
        aiter.mla_decode_fwd(**arguments)
    assert torch.equal(arguments["o"], before)
