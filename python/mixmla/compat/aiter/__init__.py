"""AITER's MLA decode calls and their metadata calls, under AITER's module paths."""

from mixmla.compat.aiter import dtypes, mla
from mixmla.compat.aiter.installation import install
from mixmla.compat.aiter.metadata import get_mla_metadata_info_v1, get_mla_metadata_v1
from mixmla.compat.aiter.mla import mla_decode_fwd
from mixmla.compat.aiter.quant import dynamic_per_tensor_quant
from mixmla.compat.aiter.stages import mla_decode_stage1_asm_fwd, mla_reduce_v1

__all__ = [
    "dtypes",
    "dynamic_per_tensor_quant",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "install",
    "mla",
    "mla_decode_fwd",
    "mla_decode_stage1_asm_fwd",
    "mla_reduce_v1",
]
