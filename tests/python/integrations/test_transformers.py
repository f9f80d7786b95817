"""Enabled models against stock ones: families, formats, generation modes, masks and dtypes."""

import copy
import io
from pathlib import Path

import pytest
import torch
from support.transformers_models import (
    FAMILIES,
    TOLERANCES,
    assert_absorbed_steps,
    assert_close,
    integration,
    make_batch,
    make_cache,
    make_enabled_copy,
    make_stock_model,
    run_step,
    run_steps,
    transformers,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_stock(device, family):
    pytest.importorskip(f"transformers.models.{family}")
    stock = make_stock_model(device, family)
    batch, steps = make_batch(device, 23, padding=(0, 7)), [20, 1, 1, 1]
    model = make_enabled_copy(stock)
    # A hybrid model has MLA in one of its two layers.
    with assert_absorbed_steps(1.5 if "layer_types" in FAMILIES[family] else 3):
        logits, cache = run_steps(model, batch, steps)
    assert isinstance(cache.layers[-1], integration.LatentLayer)
    assert_close(logits, run_steps(stock, batch, steps)[0])


@pytest.mark.parametrize("padding", [(0, 0), (0, 100, 253)], ids=["unpadded", "left-padded"])
@pytest.mark.parametrize("format", TOLERANCES)
def test_every_format_matches_stock_as_its_cache_grows(device, format, padding):
    stock = make_stock_model(device)
    steps = [254, 1, 1, 1, 4, 40, 1]
    batch = make_batch(device, sum(steps), padding)
    logits, cache = run_steps(make_enabled_copy(stock, format), batch, steps)
    assert_close(logits, run_steps(stock, batch, steps)[0], TOLERANCES[format])

    row_bytes = {"bf16": 1152, "fp16": 1152, "fp8": 576, "fp8_block": 656, "mxfp4": 306}[format]
    assert cache.layers[0].nbytes == len(padding) * 512 * row_bytes


@pytest.mark.parametrize(("dtype", "format"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_a_16_bit_model_is_as_accurate_as_stock(device, dtype, format):
    stock = make_stock_model(device)
    model = make_enabled_copy(stock).to(dtype)
    stock.to(dtype)
    batch, steps = make_batch(device, 38, padding=(0, 5, 11)), [30] + [1] * 8
    expected, _ = run_steps(copy.deepcopy(stock).float(), batch, steps)
    logits, cache = run_steps(model, batch, steps)
    stock_logits, _ = run_steps(stock, batch, steps)
    assert cache.layers[0].format == format
    assert (logits - expected).norm() < 1.5 * (stock_logits - expected).norm()


def test_autocast_is_as_accurate_as_stock(device):
    stock = make_stock_model(device)
    batch, steps = make_batch(device, 38), [30] + [1] * 8
    expected, _ = run_steps(stock, batch, steps)
    with torch.autocast(device.type, torch.bfloat16), assert_absorbed_steps(8):
        logits, _ = run_steps(make_enabled_copy(stock), batch, steps)
        stock_logits, _ = run_steps(stock, batch, steps)
    assert (logits - expected).norm() < 1.5 * (stock_logits - expected).norm()


def test_an_fp64_model_keeps_its_precision(device):
    stock, batch = make_stock_model(device).double(), make_batch(device, 13)
    logits, _ = run_steps(make_enabled_copy(stock), batch, [12, 1])
    assert_close(logits, run_steps(stock, batch, [12, 1])[0], 1e-12)
    with pytest.raises(ValueError, match=r'format: got "fp8", expected None for a torch\.float64'):
        run_steps(make_enabled_copy(stock, "fp8"), batch, [12])


@pytest.mark.parametrize("first_token_scale", [0, 1e-7, 1e-3])
@pytest.mark.parametrize("steps", [[1, 12, 1], [1] * 14], ids=["chunk", "tokens"])
def test_the_fp8_scale_follows_the_data(device, steps, first_token_scale):
    stock, batch = make_stock_model(device), make_batch(device, 14)
    batch["input_ids"][:, 0] = 1
    stock.model.embed_tokens.weight.data[1] *= first_token_scale
    logits, _ = run_steps(make_enabled_copy(stock, "fp8"), batch, steps)
    assert_close(logits[1:], run_steps(stock, batch, steps)[0][1:], TOLERANCES["fp8"])


def test_padding_between_turns_is_masked(device):
    stock = make_stock_model(device)
    batch, steps = make_batch(device, 42), [10, 30, 1, 1]
    batch["attention_mask"][1, 10:35] = 0
    logits, _ = run_steps(make_enabled_copy(stock), batch, steps)
    assert_close(logits, run_steps(stock, batch, steps)[0])


@pytest.mark.parametrize(
    ("shape", "dtype", "is_absorbed"),
    [
        ((3, 1, 3, 15), torch.bool, True),
        ((3, 1, 1, 15), torch.bool, True),
        ((1, 1, 3, 15), torch.bool, True),
        ((1, 1, 1, 15), torch.bool, True),
        ((3, 4, 3, 15), torch.bool, False),
        ((3, 1, 3, 15), torch.float32, False),
    ],
)
@torch.no_grad()
def test_a_4d_mask_broadcasts_as_in_stock(device, shape, dtype, is_absorbed):
    stock, batch = make_stock_model(device), make_batch(device, 15)
    mask = (torch.rand(shape[::-1], device=device) < 0.7).permute(3, 2, 1, 0).to(dtype)

    def run(model):
        _, cache = run_steps(model, batch, [12])
        return run_step(model, batch["input_ids"][:, 12:], cache, mask).logits

    with assert_absorbed_steps(int(is_absorbed)):
        assert_close(run(make_enabled_copy(stock)), run(stock))


@torch.no_grad()
def test_packed_sequences_stay_separate_in_a_model_configured_for_flash_attention(device):
    stock, ids = make_stock_model(device), make_batch(device, 6)["input_ids"]
    model = copy.deepcopy(stock)
    model.config._attn_implementation = "flash_attention_2"
    integration.enable(model)
    position_ids = torch.arange(6, device=device).repeat(1, 3)
    logits = model(ids.view(1, 18), position_ids=position_ids, use_cache=True).logits
    assert_close(logits.view(3, 6, -1), stock(ids).logits, 1e-5)


def test_enable_does_not_depend_on_the_default_device():
    stock, batch = make_stock_model("cpu"), make_batch("cpu", 13)
    with torch.device("meta"):
        model = make_enabled_copy(stock)
    with assert_absorbed_steps(1):
        assert_close(run_steps(model, batch, [12, 1])[0], run_steps(stock, batch, [12, 1])[0])


def test_attention_dropout_applies_without_gradients(device):
    stock, batch = make_stock_model(device, attention_dropout=0.5).train(), make_batch(device, 13)

    def run(model):
        torch.manual_seed(1)
        return run_steps(model, batch, [12, 1])[0]

    assert_close(run(make_enabled_copy(stock)), run(stock))


@pytest.mark.parametrize("padding", [(0, 0), (0, 3)], ids=["unpadded", "left-padded"])
@torch.no_grad()
def test_output_attentions_matches_eager_attention(device, padding):
    stock = make_stock_model(device, attn_implementation="eager")
    ids, mask = make_batch(device, 13, padding).values()

    def run(model):
        cache = make_cache(model)
        prompt = run_step(model, ids[:, :12], cache, mask[:, :12], output_attentions=True)
        step = run_step(model, ids[:, 12:], cache, mask, output_attentions=True)
        return torch.stack(prompt.attentions), torch.stack(step.attentions)

    for probs, expected in zip(run(make_enabled_copy(stock)), run(stock), strict=True):
        assert_close(probs, expected, 0.02)


def test_generate_absorbs_every_step_and_keeps_the_rows_encoded(device, monkeypatch):
    model = make_enabled_copy(make_stock_model(device))
    monkeypatch.setattr("mixmla.gather", lambda *_: pytest.fail("the rows were dequantized"))
    with assert_absorbed_steps(3):
        model.generate(**make_batch(device, 9, padding=(0, 3)), max_new_tokens=4, num_beams=2)


@pytest.mark.parametrize(
    ("padding", "options"),
    [
        ((0, 4, 9), {}),
        ((0, 4, 9), {"do_sample": True, "top_k": 0, "num_return_sequences": 2}),
        ((0, 4, 9), {"num_beams": 3, "num_return_sequences": 2}),
        ((0, 0), {"prefill_chunk_size": 5}),
        ((0,), {"prompt_lookup_num_tokens": 3}),
        ((0, 4, 9), {"cache_implementation": "static", "disable_compile": True}),
    ],
    ids=["greedy", "sampling", "beams", "chunked-prefill", "speculative", "static-cache"],
)
def test_generate_scores_its_tokens_as_stock_does(device, padding, options):
    # The tokens may differ at a near tie, so the stock model scores those that were generated.
    stock = make_stock_model(device)
    model, batch = make_enabled_copy(stock, "fp16"), make_batch(device, 60, padding)
    output = model.generate(
        **batch, **options, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
    )
    scores = model.compute_transition_scores(
        output.sequences, output.logits, output.get("beam_indices"), normalize_logits=True
    )

    repeats = len(output.sequences) // len(padding)
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 12), value=1)
    with torch.no_grad():
        logits = stock(output.sequences, mask.repeat_interleave(repeats, dim=0)).logits[:, 59:-1]
    expected = logits.log_softmax(dim=-1).gather(2, output.sequences[:, 60:, None]).squeeze(2)
    torch.testing.assert_close(scores, expected, rtol=0, atol=0.01)


def test_continuous_batching_raises_and_leaves_the_model_enabled():
    model = make_enabled_copy(make_stock_model("cpu"))
    with pytest.raises(ValueError, match=r"mixmla.* is not supported"):
        model.generate_batch([[5, 6, 7]], max_new_tokens=2)
    with assert_absorbed_steps(1):
        run_steps(model, make_batch("cpu", 13), [12, 1])


@pytest.mark.parametrize("prefill_length", [0, 10])
def test_gradients_match_stock(device, prefill_length):
    stock, batch = make_stock_model(device), make_batch(device, 12)

    def compute_gradient(model):
        cache = make_cache(model)
        if prefill_length:
            run_steps(model, batch, [prefill_length], cache)
        run_step(model, batch["input_ids"][:, prefill_length:11], cache)
        run_step(model, batch["input_ids"][:, 11:], cache).logits.square().sum().backward()
        return model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight.grad.flatten()

    # Only rows that were cached without gradients are rounded.
    tolerance = TOLERANCES["bf16"] if prefill_length else 1e-5
    assert_close(compute_gradient(make_enabled_copy(stock)), compute_gradient(stock), tolerance)


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static-fullgraph"])
def test_a_compiled_model_matches_stock(device, is_static):
    stock, batch, steps = make_stock_model(device), make_batch(device, 14), [12, 1, 1]
    model = make_enabled_copy(stock)
    cache = transformers.StaticCache(model.config, max_cache_len=16) if is_static else None
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=is_static)
    with assert_absorbed_steps(0 if is_static else 2):
        logits, _ = run_steps(model, batch, steps, cache)
    assert_close(logits, run_steps(stock, batch, steps)[0])


def test_a_pickled_model_stays_enabled():
    stock, batch, file = make_stock_model("cpu"), make_batch("cpu", 13), io.BytesIO()
    torch.save(make_enabled_copy(stock), file)
    file.seek(0)
    with assert_absorbed_steps(1):
        logits, _ = run_steps(torch.load(file, weights_only=False), batch, [12, 1])
    assert_close(logits, run_steps(stock, batch, [12, 1])[0])


def test_setting_another_attention_implementation_undoes_enable(device):
    stock = make_stock_model(device)
    model, batch = make_enabled_copy(stock, "mxfp4"), make_batch(device, 12)
    model.set_attn_implementation("sdpa")
    logits, _ = run_steps(model, batch, [11, 1])
    torch.testing.assert_close(logits, run_steps(stock, batch, [11, 1])[0])


@pytest.mark.parametrize(
    ("family", "format", "message"),
    [
        ("llama", None, "model: got Llama"),
        ("deepseek_v32", None, "dense"),
        ("deepseek_v3", "int4", "format"),
    ],
)
def test_enable_raises_before_it_changes_the_model(family, format, message):
    model = make_stock_model("cpu", family)
    with pytest.raises(ValueError, match=message):
        integration.enable(model, format)
    assert model.config._attn_implementation == "sdpa"


def test_the_example_in_the_manual_decodes_in_absorbed_form():
    page = (Path(__file__).parents[3] / "docs" / "transformers.md").read_text()
    torch.manual_seed(0)
    with assert_absorbed_steps(7):
        exec(page.split("```python")[1].split("```")[0], {})
