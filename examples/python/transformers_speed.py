"""Compares `generate` on stock transformers and on mixmla: decoding speed, memory and logits.

The model has DeepSeek-V2-Lite's sizes and random weights. Its cache starts full of random rows, so
only decoding runs. The whole model needs a GPU with 48 GB; a CPU runs one layer at batch 1.
"""

import argparse
import inspect
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise

import torch
from transformers import (
    AutoModelForCausalLM,
    DeepseekV2Config,
    DynamicCache,
    DynamicLayer,
    LogitsProcessor,
    PreTrainedModel,
)

from mixmla.integrations.transformers import LatentLayer, enable

DEEPSEEK_V2_LITE = {
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "max_position_embeddings": 163840,
    "eos_token_id": None,
}


@dataclass
class Measurement:
    step_seconds: float
    cache_bytes: int
    first_logits: torch.Tensor


class StepRecorder(LogitsProcessor):
    """Records the logits of each step, and the time at which they are ready."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.logits: list[torch.Tensor] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if scores.is_cuda:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        self.logits.append(scores)
        return scores


def measure_decoding(
    model: PreTrainedModel, batch_size: int, context_length: int, step_count: int
) -> Measurement:
    torch.manual_seed(0)
    config = model.config
    cache = DynamicCache(config=config)
    widths = [config.kv_lora_rank, config.qk_rope_head_dim]
    with model.device:
        for layer in cache.layers:
            rows = torch.randn(batch_size, 1, context_length - 1, sum(widths), dtype=model.dtype)
            layer.update(*rows.split(widths, dim=-1))
        ids = torch.randint(config.vocab_size, (batch_size, context_length))

    # The cache's keyword differs between transformers 5.17 and 5.27.
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    recorder = StepRecorder()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=step_count + 1,
        logits_processor=[recorder],
        **{keyword: cache},
    )
    step_seconds = statistics.median(end - begin for begin, end in pairwise(recorder.times))
    return Measurement(step_seconds, sum(map(get_layer_bytes, cache.layers)), recorder.logits[0])


def get_layer_bytes(layer: DynamicLayer) -> int:
    if isinstance(layer, LatentLayer):
        return layer.nbytes
    return layer.keys.nbytes + layer.values.nbytes


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16 if on_gpu else 1)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=27 if on_gpu else 1)
    parser.add_argument("--steps", type=int, default=9, help="timed steps; the median is printed")
    parser.add_argument("--formats", nargs="+", default=["bf16", "fp8", "mxfp4"])
    arguments = parser.parse_args()
    sizes = arguments.batch, arguments.context, arguments.steps

    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}: {arguments.layers} layers, "
        f"batch {arguments.batch}, context {arguments.context}"
    )
    config = DeepseekV2Config(num_hidden_layers=arguments.layers, **DEEPSEEK_V2_LITE)
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    # PyTorch may tune its attention for each new length, so the stock model has a warm-up run.
    measure_decoding(model, *sizes)
    stock = measure_decoding(model, *sizes)
    print(f"{'':16}  ms/step  tokens/s  speed-up  cache MB  logit error")
    print_row("stock", stock, stock, arguments.batch)
    for format in arguments.formats:
        enable(model, format)
        print_row(f"mixmla {format}", measure_decoding(model, *sizes), stock, arguments.batch)


def print_row(name: str, run: Measurement, stock: Measurement, batch_size: int) -> None:
    error = (run.first_logits - stock.first_logits).norm() / stock.first_logits.norm()
    print(
        f"{name:16}{run.step_seconds * 1e3:9.1f}{batch_size / run.step_seconds:10.1f}"
        f"{stock.step_seconds / run.step_seconds:9.2f}x{run.cache_bytes / 1e6:10.1f}{error:13.1%}",
        flush=True,
    )


if __name__ == "__main__":
    main()
