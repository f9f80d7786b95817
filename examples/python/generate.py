"""Generates text with an MLA model from the Hugging Face hub or a directory, on mixmla."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixmla.integrations.transformers import enable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a directory, or a name: deepseek-ai/DeepSeek-V2-Lite")
    parser.add_argument("prompts", nargs="*", default=["The capital of France is"])
    parser.add_argument("--format", choices=["bf16", "fp16", "fp8", "fp8_block", "mxfp4"])
    parser.add_argument("--max-new-tokens", type=int, default=32)
    arguments = parser.parse_intermixed_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device)
    enable(model, format=arguments.format)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(
        arguments.prompts, return_tensors="pt", padding=True, return_token_type_ids=False
    )
    sequences = model.generate(**batch.to(device), max_new_tokens=arguments.max_new_tokens)
    print(*tokenizer.batch_decode(sequences, skip_special_tokens=True), sep="\n")


if __name__ == "__main__":
    main()
