"""Makes the drop-in available under AITER's own module and operator names."""

import functools
import sys

import torch

from mixmla.compat.aiter.quant import dynamic_per_tensor_quant
from mixmla.compat.aiter.stages import mla_decode_stage1_asm_fwd, mla_reduce_v1

_MODULES = ("aiter", "aiter.dtypes", "aiter.mla")

_REDUCE_INPUTS = (
    "Tensor partial_output, Tensor partial_lse, Tensor reduce_indptr, Tensor? reduce_final_map, "
    "Tensor reduce_partial_map, SymInt max_seqlen_q"
)
_REDUCE_OUTPUTS = "Tensor(a!) final_output, Tensor(b!)? final_lse=None"
_OPERATORS = {
    "mla_decode_stage1_asm_fwd": (
        mla_decode_stage1_asm_fwd,
        "Tensor Q, Tensor KV, Tensor qo_indptr, Tensor kv_indptr, Tensor kv_page_indices, "
        "Tensor kv_last_page_lens, Tensor? num_kv_splits_indptr, Tensor? work_meta_data, "
        "Tensor? work_indptr, Tensor? work_info_set, SymInt max_seqlen_q, SymInt page_size, "
        "SymInt nhead_kv, float softmax_scale, Tensor splitData, Tensor(a!) splitLse, "
        "Tensor(b!) output, Tensor(c!)? lse=None, Tensor? q_scale=None, Tensor? kv_scale=None, "
        "Tensor? g_kv_indptr=None, int cp_world_size=1, int cp_rank=0, "
        "Tensor? valid_split_count=None, int use_valid_split_count_reduce=0, bool causal=True",
    ),
    "mla_reduce_v1": (mla_reduce_v1, f"{_REDUCE_INPUTS}, SymInt num_kv_splits, {_REDUCE_OUTPUTS}"),
    "mla_reduce_v1.without_splits": (mla_reduce_v1, f"{_REDUCE_INPUTS}, {_REDUCE_OUTPUTS}"),
    "dynamic_per_tensor_quant": (
        dynamic_per_tensor_quant,
        "Tensor(a!) out, Tensor input, Tensor(b!) scale",
    ),
}


def install() -> None:
    """Makes `import aiter` and `torch.ops.aiter` resolve to the drop-in, in this process."""
    modules = {name: sys.modules[f"mixmla.compat.{name}"] for name in _MODULES}
    imported = sys.modules.get("aiter")
    if imported is not None and imported is not modules["aiter"]:
        raise ImportError(f"aiter: got {imported!r}, expected install() before `import aiter`")
    _register_operators()
    sys.modules.update(modules)


@functools.cache
def _register_operators() -> torch.library.Library:
    """The cache holds the library, whose destruction would remove the operators."""
    library = torch.library.Library("aiter", "FRAGMENT")
    for name, (function, parameters) in _OPERATORS.items():
        library.define(f"{name}({parameters}) -> ()")
        library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"aiter::{name}", lambda *_: None, lib=library)
    return library
