"""`decode` on a trained model's activations, and the perplexity example that embeds them in MLA.

The model is downloaded from the Hugging Face hub. If MIXMLA_ACTIVATIONS names a file, the
activations are loaded from it, or saved to it if it does not exist, for a machine with no network.
"""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.transformers_models import (
    TOLERANCES,
    VOCABULARY_SIZE,
    assert_absorbed_steps,
    assert_close,
    make_stock_model,
    transformers,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import mixmla
from mixmla import reference

EXAMPLE_PATH = Path(__file__).parents[3] / "examples" / "python" / "perplexity.py"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE_PATH)))

TOKEN_COUNT = 256
# The queries are those of every 32nd token, and of the last 8.
SINGLE_POSITIONS = list(range(1, TOKEN_COUNT, 32))
LAST_POSITIONS = list(range(TOKEN_COUNT - 8, TOKEN_COUNT))


@torch.no_grad()
def record_activations():
    """Returns (queries, keys, values, softmax_scale) of each layer, as [tokens, heads, 64]."""
    layers = []

    def record(module, *tensors, scaling, **options):
        queries, keys, values = (tensor[0].transpose(0, 1).half() for tensor in tensors[:3])
        layers.append((queries[SINGLE_POSITIONS + LAST_POSITIONS], keys, values, scaling))
        return sdpa_attention_forward(module, *tensors, scaling=scaling, **options)

    transformers.AttentionInterface.register("record", record)
    try:
        model = transformers.AutoModel.from_pretrained(
            example.DEFAULT_MODEL, dtype=torch.float32, attn_implementation="record"
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(example.DEFAULT_MODEL)
    except OSError as error:
        pytest.skip(f"cannot download {example.DEFAULT_MODEL}; set MIXMLA_ACTIVATIONS: {error}")
    ids = tokenizer.encode(example.DEFAULT_TEXT.read_text())[:TOKEN_COUNT]
    model(torch.tensor([ids]), use_cache=False)
    return layers


@pytest.fixture(scope="module")
def activations():
    path = os.environ.get("MIXMLA_ACTIVATIONS")
    if path and Path(path).exists():
        return torch.load(path)
    layers = record_activations()
    if path:
        torch.save(layers, path)
    return layers


# With 9 heads, one query token per request selects Hopper's MMA kernel, and 8 its WGMMA kernel.
@pytest.mark.parametrize("q_len", [1, len(LAST_POSITIONS)])
@pytest.mark.parametrize("format", example.FORMATS)
def test_decode_is_accurate_on_the_activations_of_every_layer(device, activations, format, q_len):
    lengths = [position + 1 for position in SINGLE_POSITIONS] if q_len == 1 else [TOKEN_COUNT]
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    index = mixmla.BlockTable(lengths.new_zeros(len(lengths), 1), lengths)
    assert len(activations) == 30

    for layer_index, (queries, keys, values, softmax_scale) in enumerate(activations):
        queries = queries[: len(lengths)] if q_len == 1 else queries[-q_len:]
        q = example.embed_queries(queries, keys.shape[1])
        q = q.to(device, torch.float16 if format == "fp16" else torch.bfloat16)
        cache = mixmla.quantize(example.embed_rows(keys, values)[None].to(device), format)

        out, lse = mixmla.decode(q, cache, index, softmax_scale=softmax_scale, return_lse=True)
        expected = reference.decode(q, cache, index, softmax_scale=softmax_scale)
        error = reference.error(expected, out, lse)
        assert error.row <= 1e-2 and error.tensor <= 5e-3 and error.lse <= 1, (layer_index, error)

        # The K columns of `out` have the larger norm, so the model's own output is checked too.
        columns = values[0].numel()
        value_error = (out - expected.out)[..., :columns].norm() / expected.out[
            ..., :columns
        ].norm()
        assert value_error <= 5e-3, layer_index


def test_the_embedding_of_gqa_preserves_the_model(device):
    model = make_stock_model(device, "llama", num_attention_heads=8, num_key_value_heads=2)
    ids = torch.randint(VOCABULARY_SIZE, (40,), device=device)
    expected = example.compute_log_probs(model, ids)
    example.enable_embedded(model, "fp16")
    with assert_absorbed_steps(1):
        assert_close(example.compute_log_probs(model, ids), expected, TOLERANCES["fp16"])


def test_the_example_prints_the_perplexity_of_an_mla_checkpoint(tmp_path, monkeypatch, capsys):
    stock, tokens = make_stock_model("cpu"), list(range(2, 36))
    stock.save_pretrained(tmp_path / "model")
    vocabulary = {f"w{token}": token for token in range(VOCABULARY_SIZE)}
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(f"w{token}" for token in tokens))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["perplexity.py", "model", "--text", "text"])
    with assert_absorbed_steps(2 * len(example.FORMATS)):
        example.main()
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()[2:]}

    ids = torch.tensor([tokens])
    expected = stock(ids, labels=ids).loss.exp().item()
    assert float(rows["stock"][0]) == pytest.approx(expected, rel=1e-3)
    assert float(rows["bf16"][0]) == pytest.approx(expected, rel=1e-2)
    assert float(rows["bf16"][1]) < float(rows["fp8"][1]) < float(rows["mxfp4"][1])
