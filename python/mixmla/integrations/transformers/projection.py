"""The up-projection `kv_b_proj` as matrices that can be absorbed into the query and the output."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mixmla.integrations.transformers.patches import is_unpatched


@dataclass
class UpProjection:
    """The matrix `weight + sum(scaling * lora_b @ lora_a)`, whose sum is never formed.

    `weight` and each `lora_b` have heads * (nope_dim + value_dim) rows: for each head, those of its
    key and then those of its value.
    """

    weight: Tensor
    adapters: list[tuple[Tensor, Tensor, float]] = field(default_factory=list)
    """(lora_a, lora_b, scaling) of each active LoRA adapter."""

    def project_query(self, q_nope: Tensor) -> Tensor:
        """Maps [heads, tokens, nope_dim] to [heads, tokens, latent_dim]."""
        head_count, _, nope_dim = q_nope.shape
        q_latent = torch.bmm(q_nope, _split_heads(self.weight, head_count)[:, :nope_dim])
        for lora_a, lora_b, scaling in self.adapters:
            low_rank = torch.bmm(q_nope.to(lora_b), _split_heads(lora_b, head_count)[:, :nope_dim])
            q_latent.add_(low_rank @ lora_a, alpha=scaling)
        return q_latent

    def project_output(self, out_latent: Tensor, nope_dim: int) -> Tensor:
        """Maps [heads, tokens, latent_dim] to [heads, tokens, value_dim]."""
        head_count = len(out_latent)
        out = torch.bmm(out_latent, _split_heads(self.weight, head_count)[:, nope_dim:].mT)
        for lora_a, lora_b, scaling in self.adapters:
            low_rank = out_latent.to(lora_a) @ lora_a.T
            value_rows = _split_heads(lora_b, head_count)[:, nope_dim:]
            out.add_(torch.bmm(low_rank, value_rows.mT), alpha=scaling)
        return out


def find_up_projection(kv_b_proj: nn.Module, device: torch.device) -> UpProjection | None:
    """Returns the matrices of `kv_b_proj`, or None unless it is known to be linear in its input.

    Probing cannot establish linearity: a quantized layer may round or saturate its input.
    """
    weight = _find_weight(kv_b_proj, device)
    if weight is not None:
        return UpProjection(weight)
    if type(kv_b_proj).__name__ == "Linear" and is_unpatched(kv_b_proj, "peft.tuners.lora.layer"):
        return _find_lora_projection(kv_b_proj, device)
    return None


def _find_weight(module: nn.Module, device: torch.device) -> Tensor | None:
    """Returns the weight of an unpatched `nn.Linear` on `device` without a bias, else None."""
    if type(module) is not nn.Linear or not is_unpatched(module, "torch.nn.modules.linear"):
        return None
    weight = module.weight
    # Quantization and sharding libraries replace the weight with a tensor subclass.
    is_dense = type(weight) is nn.Parameter and weight.layout == torch.strided
    return weight if is_dense and weight.device == device and module.bias is None else None


def _find_lora_projection(layer: Any, device: torch.device) -> UpProjection | None:
    """Returns the matrices of a `peft.tuners.lora.Linear` whose active adapters are plain LoRA."""
    weight = _find_weight(layer.base_layer, device)
    # A merged layer that is disabled unmerges its weight in its next `forward`.
    if weight is None or (layer.merged and layer.disable_adapters):
        return None
    projection = UpProjection(weight)
    if layer.merged or layer.disable_adapters:
        return projection
    for name in layer.active_adapters:
        if name not in layer.lora_A:
            continue
        lora_a = _find_weight(layer.lora_A[name], device)
        lora_b = _find_weight(layer.lora_B[name], device)
        if lora_a is None or lora_b is None or name in layer.lora_variant:
            return None
        if not _is_identity(layer.lora_dropout[name]):
            return None
        projection.adapters.append((lora_a, lora_b, layer.scaling[name]))
    return projection


def _is_identity(dropout: nn.Module) -> bool:
    is_inactive = type(dropout) is nn.Dropout and not dropout.training
    return (is_inactive or type(dropout) is nn.Identity) and is_unpatched(dropout, "torch.nn.")


def _split_heads(matrix: Tensor, head_count: int) -> Tensor:
    return matrix.reshape(head_count, -1, matrix.shape[1])
