"""Operations on an enabled model's cache have the effect that they have on a stock cache."""

import copy
import pickle

import pytest
import torch
from support.transformers_models import (
    TOLERANCES,
    assert_absorbed_steps,
    assert_close,
    get_attention_modules,
    make_batch,
    make_cache,
    make_enabled_copy,
    make_stock_model,
    run_step,
    run_steps,
    transformers,
)


def zero_keys_in_place(cache):
    for layer in cache.layers:
        layer.keys[:, :, 2:8] = 0


def scale_through_iterator(cache):
    for keys, values, *_ in cache:
        keys.data.mul_(0.5)
        values.neg_()


def drop_first_tokens(cache):
    for layer in cache.layers:
        layer.keys = layer.keys[:, :, 4:]
        layer.values = layer.values[:, :, 4:]


def replace_values(cache):
    for layer in cache.layers:
        layer.values = torch.ones(3, 1, 12, 64, device=layer.device)


def edit_view_after_crop(cache):
    views = [layer.keys for layer in cache.layers]
    cache.crop(-2)
    for keys in views:
        keys[:, :, :6] = 0


def select_after_read(cache):
    zero_keys_in_place(cache)
    cache.reorder_cache(torch.tensor([2, 0, 0]))
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices([0, 5])


def offload_and_prefetch(cache):
    for layer in cache.layers:
        layer.offload()
        layer.prefetch()


def append_through_update(cache):
    for layer_index, (keys, values, *_) in enumerate(list(cache)):
        cache.update(keys[:, :, :3], values[:, :, :3], layer_index)


def mark_uninitialized(cache):
    for layer in cache.layers:
        layer.is_initialized = False


def rebuild_from_tensors(cache):
    cache.layers = transformers.DynamicCache(list(cache)).layers


def round_trip_through_pickle(cache):
    cache.layers = pickle.loads(pickle.dumps(cache.layers))


def overwrite_a_shallow_copy(cache):
    for layer in cache.layers:
        fork = copy.copy(layer)
        fork.crop(-6)
        fork.update(*torch.ones(3, 1, 6, 576, device=layer.device).split([512, 64], dim=-1))


EDITS = {
    edit.__name__: edit
    for edit in (
        zero_keys_in_place,
        scale_through_iterator,
        drop_first_tokens,
        replace_values,
        edit_view_after_crop,
        select_after_read,
        offload_and_prefetch,
        append_through_update,
        mark_uninitialized,
        rebuild_from_tensors,
        round_trip_through_pickle,
        overwrite_a_shallow_copy,
    )
} | {
    "select_list": lambda cache: cache.batch_select_indices([0, 2]),
    "select_slice": lambda cache: cache.batch_select_indices(slice(1, 3)),
    "select_mask": lambda cache: cache.batch_select_indices(torch.tensor([True, False, True])),
    "crop_all": lambda cache: cache.crop(-12),
}


@pytest.mark.parametrize("format", ["bf16", "fp8"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@torch.no_grad()
def test_an_edited_cache_gives_stock_logits(device, edit, format):
    stock, batch = make_stock_model(device), make_batch(device, 14)

    def run(model):
        _, cache = run_steps(model, batch, [12])
        edit(cache)
        batch_size = len(copy.deepcopy(cache.layers[0]).keys)
        tokens = batch["input_ids"][:batch_size, 12:].split(1, dim=1)
        return torch.stack([run_step(model, ids, cache).logits for ids in tokens])

    assert_close(run(make_enabled_copy(stock, format)), run(stock), TOLERANCES[format])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", TOLERANCES)
def test_reading_the_rows_does_not_change_later_logits(device, format, dtype):
    model = make_enabled_copy(make_stock_model(device).to(dtype), format)
    batch = make_batch(device, 13)
    expected, unread_cache = run_steps(model, batch, [12, 1])
    _, cache = run_steps(model, batch, [12])
    assert [layer.keys.shape for layer in cache.layers] == [(3, 1, 12, 512)] * 2
    with assert_absorbed_steps(1):
        logits, _ = run_steps(model, batch, [1], cache)
    assert torch.equal(logits[0], expected[1])
    assert cache.layers[0].nbytes == unread_cache.layers[0].nbytes


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_selecting_and_cropping_sequences_keeps_their_encoded_rows(device, format):
    model = make_enabled_copy(make_stock_model(device), format)
    _, cache = run_steps(model, make_batch(device, 12), [12])
    layer = cache.layers[1]
    original, nbytes = copy.deepcopy(layer), layer.nbytes

    cache.reorder_cache(torch.tensor([2, 0, 0]))
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([0, 1, 5]))
    cache.crop(-3)

    assert layer.nbytes == nbytes
    assert torch.equal(layer.keys, original.keys[[2, 2, 0], :, :9])
    assert torch.equal(layer.values, original.values[[2, 2, 0], :, :9])


def test_a_reset_cache_accepts_another_batch_size(device):
    stock, batch = make_stock_model(device), make_batch(device, 13, padding=(0, 2))
    model = make_enabled_copy(stock)
    _, cache = run_steps(model, make_batch(device, 5), [5])
    cache.reset()
    assert_close(run_steps(model, batch, [12, 1], cache)[0], run_steps(stock, batch, [12, 1])[0])


def test_keys_and_values_of_different_lengths_raise_and_are_kept():
    model, batch = make_enabled_copy(make_stock_model("cpu")), make_batch("cpu", 13)
    _, cache = run_steps(model, batch, [12])
    layer = cache.layers[0]
    layer.values = values = layer.values[:, :, 4:]
    with pytest.raises(ValueError, match=r"values: got shape \[3, 1, 8, 64\], expected \[3, 1, 12"):
        run_steps(model, batch, [1], cache)
    assert layer.values is values


def test_a_layer_reference_stays_valid_after_the_first_step(device):
    model = make_enabled_copy(make_stock_model(device))
    cache = make_cache(model)
    layer = cache.layers[0]
    run_steps(model, make_batch(device, 12), [12], cache)
    assert cache.is_initialized
    assert layer.keys.shape == (3, 1, 12, 512)


def test_a_cache_passes_between_stock_and_enabled_models(device):
    stock = make_stock_model(device)
    model, batch = make_enabled_copy(stock), make_batch(device, 12)
    expected, _ = run_steps(stock, batch, [10, 1, 1])

    _, cache = run_steps(stock, batch, [10])
    assert_close(run_steps(model, batch, [1], cache)[0][0], expected[1])
    assert_close(run_steps(stock, batch, [1], copy.deepcopy(cache))[0][0], expected[2])


def test_a_cache_from_inference_mode_works_outside_it(device):
    stock, batch = make_stock_model(device), make_batch(device, 13)
    stock.model.embed_tokens.weight.data[1] *= 1e-7  # The fp8 scale then changes in place.
    batch["input_ids"][:, 0] = 1
    model = make_enabled_copy(stock, "fp8")
    with torch.inference_mode():
        _, cache = run_steps(model, batch, [1])
    logits, _ = run_steps(model, batch, [11, 1], cache)
    assert_close(logits, run_steps(stock, batch, [12, 1])[0], TOLERANCES["fp8"])


def test_a_forward_hook_can_evict_tokens_from_the_cache_in_its_kwargs(device):
    def evict_first_tokens(module, args, kwargs, output):
        (cache,) = (value for value in kwargs.values() if isinstance(value, transformers.Cache))
        layer = cache.layers[module.layer_idx]
        layer.keys, layer.values = layer.keys[:, :, -6:], layer.values[:, :, -6:]

    stock, ids = make_stock_model(device), make_batch(device, 14)["input_ids"]
    for module in get_attention_modules(stock):
        module.register_forward_hook(evict_first_tokens, with_kwargs=True)

    @torch.no_grad()
    def run(model):
        cache = make_cache(model)
        return torch.cat([run_step(model, x, cache).logits for x in ids.split([12, 1, 1], 1)], 1)

    assert_close(run(make_enabled_copy(stock)), run(stock))


class HalvingCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys / 2, values, *args, **kwargs)


class HalvingLayer(transformers.DynamicLayer):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys / 2, values, *args, **kwargs)


OTHER_CACHES = {
    "static": lambda config: transformers.StaticCache(config, max_cache_len=16),
    "cache-subclass": lambda config: HalvingCache(config=config),
    "layer-subclass": lambda config: transformers.Cache(layer_class_to_replicate=HalvingLayer),
}


@pytest.mark.parametrize("make_other_cache", OTHER_CACHES.values(), ids=OTHER_CACHES)
def test_another_cache_class_runs_as_in_stock_and_rejects_quantization(device, make_other_cache):
    stock, batch = make_stock_model(device), make_batch(device, 13)

    def run(model):
        return run_steps(model, batch, [12, 1], make_other_cache(model.config))[0]

    torch.testing.assert_close(run(make_enabled_copy(stock)), run(stock))
    with pytest.raises(ValueError, match=r'format: got "mxfp4", expected None for a \w*Cache with'):
        run(make_enabled_copy(stock, "mxfp4"))


def test_an_offloaded_cache_runs_as_in_stock(gpu):
    stock, batch = make_stock_model(gpu), make_batch(gpu, 13)
    cache = transformers.DynamicCache(config=stock.config, offloading=True)
    logits, _ = run_steps(make_enabled_copy(stock), batch, [12, 1], cache)
    torch.testing.assert_close(logits, run_steps(stock, batch, [12, 1])[0])
