"""Small transformers models with random weights, and the comparison of enabled and stock ones."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import mixmla

transformers = pytest.importorskip("transformers")
integration = pytest.importorskip("mixmla.integrations.transformers")

VOCABULARY_SIZE = 97
LAYER_COUNT = 2
DENSE = {"first_k_dense_replace": LAYER_COUNT}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
FAMILIES = {
    "deepseek_v2": DENSE | {"q_lora_rank": None},
    "deepseek_v3": DENSE,
    "axk1": DENSE,
    "glm4_moe_lite": {"mlp_layer_types": ["dense", "dense"]},
    "kimi_linear": HYBRID,
    "bailing_hybrid": HYBRID,
    "longcat_flash": {
        "num_layers": 1,
        "head_dim": 64,
        "ffn_hidden_size": 64,
        "expert_ffn_hidden_size": 16,
        "n_routed_experts": 2,
        "zero_expert_num": 2,
        "moe_topk": 4,
    },
    "minicpm3": {"kv_lora_rank": 256, "qk_rope_head_dim": 32},
    "mistral4": DENSE | {"kv_lora_rank": 256},
    "youtu": {},
}

# Relative L2 error of logits against an fp32 stock model: a few times the cache's rounding error.
TOLERANCES = {"bf16": 0.01, "fp16": 0.002, "fp8": 0.1, "fp8_block": 0.07, "mxfp4": 0.35}


def make_stock_model(device, family="deepseek_v3", **overrides):
    sizes = {
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 64,
        "v_head_dim": 24,
        "initializer_range": 0.1,  # Large enough for attention to be far from uniform.
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    options = sizes | FAMILIES.get(family, {}) | overrides
    config = transformers.AutoConfig.for_model(family, **options)
    torch.manual_seed(0)
    model_class = getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"))
    return model_class(config).to(device).eval()


def make_enabled_copy(stock, format=None):
    model = copy.deepcopy(stock)
    integration.enable(model, format=format)
    return model


def make_cache(model):
    return transformers.DynamicCache(config=model.config)


def make_batch(device, length, padding=(0, 0, 0)):
    """Returns one random sequence for each count of left padding tokens in `padding`."""
    ids = torch.randint(2, VOCABULARY_SIZE, (len(padding), length), device=device)
    mask = torch.arange(length, device=device) >= torch.tensor(padding, device=device)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def get_attention_modules(model):
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")]


def run_step(model, input_ids, cache, attention_mask=None, **options):
    # The cache is positional, because its keyword differs between transformers 5.17 and 5.27.
    return model(input_ids, attention_mask, None, cache, use_cache=True, **options)


@torch.no_grad()
def run_steps(model, batch, token_counts, cache=None):
    """Feeds `batch` in steps of `token_counts`. Returns each step's last logits, and the cache."""
    cache = make_cache(model) if cache is None else cache
    logits, end = [], int(cache.get_seq_length())
    for token_count in token_counts:
        end += token_count
        ids = batch["input_ids"][:, end - token_count : end]
        logits.append(run_step(model, ids, cache, batch["attention_mask"][:, :end]).logits[:, -1])
    return torch.stack(logits), cache


def assert_close(actual, expected, tolerance=TOLERANCES["bf16"]):
    """Checks the relative L2 error of every vector along the last dimension."""
    assert actual.shape == expected.shape
    errors = (actual.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance


@contextmanager
def assert_absorbed_steps(step_count):
    """Checks that the block calls `mixmla.decode` once per layer in `step_count` steps."""
    with mock.patch.object(mixmla, "decode", wraps=mixmla.decode) as decode:
        yield
    assert decode.call_count == step_count * LAYER_COUNT
