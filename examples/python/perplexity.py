"""Prints a trained model's perplexity on a text, with stock attention and in each cache format.

An MLA model, such as deepseek-ai/DeepSeek-V2-Lite, runs through `enable`. A small model with
grouped-query attention (GQA), such as the default, is embedded exactly in MLA: a token's row is
[V | K | zeros], and a query head is zero outside the K columns of its group.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    PreTrainedModel,
)

import mixmla
from mixmla.integrations.transformers import enable

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TEXT = Path(__file__).with_name("perplexity_sample.txt")
FORMATS = ["bf16", "fp16", "fp8", "fp8_block", "mxfp4"]
LATENT_DIM, ROW_WIDTH = 512, 576
# `enable` runs steps of up to this many tokens on the encoded cache.
STEP_TOKENS = 16


def embed_rows(keys: Tensor, values: Tensor) -> Tensor:
    """Maps keys and values [tokens, groups, head_dim] to rows [tokens, ROW_WIDTH]."""
    rows = torch.cat([values.flatten(1), keys.flatten(1)], dim=1)
    if rows.shape[1] > LATENT_DIM:
        raise ValueError(
            f"model: got {rows.shape[1]} key and value columns per token, expected MLA or at most "
            f"{LATENT_DIM}"
        )
    return functional.pad(rows, (0, ROW_WIDTH - rows.shape[1]))


def embed_queries(queries: Tensor, group_count: int) -> Tensor:
    """Maps queries [tokens, heads, head_dim] to [tokens, heads, ROW_WIDTH]."""
    _, head_count, head_dim = queries.shape
    embedded = queries.new_zeros(len(queries), head_count, ROW_WIDTH)
    for head in range(head_count):
        begin = (group_count + head * group_count // head_count) * head_dim
        embedded[:, head, begin : begin + head_dim] = queries[:, head]
    return embedded


def extract_output(out: Tensor, group_count: int, head_dim: int) -> Tensor:
    """Selects from `out` [tokens, heads, LATENT_DIM] the V columns of each head's group."""
    heads = torch.arange(out.shape[1], device=out.device)
    values = out[..., : group_count * head_dim].unflatten(-1, (group_count, head_dim))
    return values[:, heads, heads * group_count // len(heads)]


def enable_embedded(model: PreTrainedModel, format: mixmla.Format) -> None:
    """Makes a GQA model run causal attention over one whole sequence with `mixmla.decode`."""
    if getattr(model.config, "sliding_window", None) is not None:
        raise ValueError(f"sliding_window: got {model.config.sliding_window}, expected None")

    def run_attention(
        module: nn.Module, *tensors: Tensor, scaling: float, **_: object
    ) -> tuple[Tensor, None]:
        queries, keys, values = (tensor[0].transpose(0, 1) for tensor in tensors[:3])
        token_count, group_count, head_dim = values.shape
        q = embed_queries(queries, group_count)
        out = mixmla.decode(
            q.to(torch.float16 if format == "fp16" else torch.bfloat16),
            mixmla.quantize(embed_rows(keys, values), format),
            mixmla.Ragged(torch.tensor([0, token_count], dtype=torch.int32, device=q.device)),
            softmax_scale=scaling,
        )
        return extract_output(out, group_count, head_dim)[None].to(q.dtype), None

    AttentionInterface.register("embedded_mla", run_attention)
    model.config._attn_implementation = "embedded_mla"


def is_mla(model: PreTrainedModel) -> bool:
    return any(hasattr(module, "kv_b_proj") for module in model.modules())


@torch.no_grad()
def compute_log_probs(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """Returns the distribution [tokens - 1, vocabulary] of each token after the first."""
    inputs = ids[None, :-1]
    if is_mla(model):
        # A prompt attends to unrounded rows, so it has only one token.
        steps = [inputs[:, :1], *inputs[:, 1:].split(STEP_TOKENS, dim=1)]
        cache = DynamicCache(config=model.config)
        logits = torch.cat([model(step, None, None, cache).logits for step in steps], dim=1)
    else:
        logits = model(inputs, use_cache=False).logits
    return logits[0].float().log_softmax(dim=-1)


def print_row(name: str, log_probs: Tensor, stock_log_probs: Tensor, ids: Tensor) -> None:
    perplexity = functional.nll_loss(log_probs, ids[1:]).exp()
    divergence = functional.kl_div(
        log_probs, stock_log_probs, reduction="batchmean", log_target=True
    )
    agreement = (log_probs.argmax(dim=-1) == stock_log_probs.argmax(dim=-1)).float().mean()
    print(f"{name:10}{perplexity:12.2f}{divergence:15.5f}{agreement:16.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub name or a directory")
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=512, help="the maximum number to read")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = arguments.text.read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text)[: arguments.tokens]
    if len(tokens) < 3:
        parser.error(f"text: got {len(tokens)} tokens, expected at least 3")
    ids = torch.tensor(tokens, device=device)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype).to(device)

    print(f"{arguments.model}, {model.dtype}, {len(ids)} tokens")
    print(f"{'format':10}{'perplexity':>12}{'KL from stock':>15}{'same top token':>16}")
    stock_log_probs = compute_log_probs(model, ids)
    print_row("stock", stock_log_probs, stock_log_probs, ids)
    for format in arguments.formats:
        try:
            (enable if is_mla(model) else enable_embedded)(model, format)
        except ValueError as error:  # fp8_block, for example, has only one row width.
            print(f"{format:10}{error}")
            continue
        print_row(format, compute_log_probs(model, ids), stock_log_probs, ids)


if __name__ == "__main__":
    main()
