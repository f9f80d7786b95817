"""Adapted, quantized, hooked and patched models give stock logits, absorbed only if linear."""

import contextlib
import functools

import pytest
import torch
from support.transformers_models import (
    TOLERANCES,
    assert_absorbed_steps,
    assert_close,
    get_attention_modules,
    integration,
    make_batch,
    make_enabled_copy,
    make_stock_model,
    run_steps,
)
from torch import nn
from torch.nn import functional

STEPS = [12, 1]


def wrap_method(owner, name, transform):
    method = getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(lambda *a, **k: transform(method(*a, **k))))


def add_bias(module):
    module.kv_b_proj.bias = nn.Parameter(torch.randn_like(module.kv_b_proj.weight[:, 0]))


def patch_projection_forward(module):
    wrap_method(module.kv_b_proj, "forward", torch.tanh)


def add_forward_hook(module):
    module.kv_b_proj.register_forward_hook(lambda _, args, output: output.tanh())


def add_forward_pre_hook(module):
    module.kv_b_proj.register_forward_pre_hook(lambda _, args: args[0].relu())


def prepend_linear_layer(module):
    linear = nn.Linear(512, 512, bias=False, device=module.kv_b_proj.weight.device)
    nn.init.eye_(linear.weight).data.neg_()
    module.kv_b_proj = nn.Sequential(linear, module.kv_b_proj)


def use_weight_subclass(module):
    class TanhWeight(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            is_linear = function is functional.linear
            return result.as_subclass(torch.Tensor).tanh() if is_linear else result

    module.kv_b_proj.weight = nn.Parameter(module.kv_b_proj.weight.data.as_subclass(TanhWeight))


def patch_expand_kv(module):
    wrap_method(module, "expand_kv", lambda pair: (pair[0], pair[1].tanh()))


def subclass_expand_kv(module):
    class TanhAttention(type(module)):
        def expand_kv(self, latent, rope):
            return super().expand_kv(latent.tanh(), rope)

    module.__class__ = TanhAttention


def patch_attention_forward(module):
    wrap_method(module, "forward", lambda pair: (pair[0].tanh(), pair[1]))


@pytest.mark.parametrize("order", ["patch-first", "enable-first"])
@pytest.mark.parametrize(
    "patch",
    [
        add_bias,
        patch_projection_forward,
        add_forward_hook,
        add_forward_pre_hook,
        prepend_linear_layer,
        use_weight_subclass,
        patch_expand_kv,
        subclass_expand_kv,
        patch_attention_forward,
    ],
)
def test_a_patched_module_runs_unabsorbed(device, patch, order):
    stock, model = make_stock_model(device), make_stock_model(device)
    batch = make_batch(device, 13)
    if order == "enable-first":
        integration.enable(model)
    for patched in stock, model:
        torch.manual_seed(1)
        for module in get_attention_modules(patched):
            patch(module)
    if order == "patch-first":
        integration.enable(model)
    with assert_absorbed_steps(0):
        assert_close(run_steps(model, batch, STEPS)[0], run_steps(stock, batch, STEPS)[0])


def test_a_global_hook_and_a_patched_class_run_unabsorbed(device, monkeypatch):
    stock, batch = make_stock_model(device), make_batch(device, 13)
    model = make_enabled_copy(stock)

    def apply_tanh(module, args, output):
        return output.tanh() if getattr(module, "in_features", 0) == 512 else output

    with nn.modules.module.register_module_forward_hook(apply_tanh):
        expected, _ = run_steps(stock, batch, STEPS)
        assert_close(run_steps(model, batch, STEPS)[0], expected)

    forward = nn.Linear.forward
    patched = functools.wraps(forward)(lambda self, x: apply_tanh(self, x, forward(self, x)))
    monkeypatch.setattr(nn.Linear, "forward", patched)
    assert_close(run_steps(model, batch, STEPS)[0], expected)


class StaticFp8Linear(nn.Linear):
    """Rounds its input to e4m3 with a scale that saturates at 0.45."""

    def forward(self, x):
        scale = 0.45 / 448
        codes = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return super().forward(codes.to(x.dtype) * scale)


def test_a_projection_that_quantizes_its_input_matches_stock(device):
    stock, batch = make_stock_model(device), make_batch(device, 13)
    for module in get_attention_modules(stock):
        module.kv_a_layernorm.weight.data *= 0.1
        module.kv_b_proj.weight.data *= 10
        module.kv_b_proj.__class__ = StaticFp8Linear
    logits, _ = run_steps(make_enabled_copy(stock), batch, STEPS)
    assert_close(logits, run_steps(stock, batch, STEPS)[0], TOLERANCES["fp8"])


@pytest.mark.parametrize("offload", [False, True])
def test_accelerate_hooks_are_absorbed_unless_they_offload(device, offload):
    hooks = pytest.importorskip("accelerate.hooks")
    stock, batch = make_stock_model(device), make_batch(device, 13)
    model = make_enabled_copy(stock)
    hooks.attach_execution_device_hook(model, device)
    for module in get_attention_modules(model):
        hooks.add_hook_to_module(module.kv_b_proj, hooks.AlignDevicesHook(device, offload=offload))
    with assert_absorbed_steps(0 if offload else 1):
        assert_close(run_steps(model, batch, STEPS)[0], run_steps(stock, batch, STEPS)[0])


def make_lora_model(device, dtype=torch.float32, **options):
    """Returns a model with two random adapters on `kv_b_proj`, of which "default" is active."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["kv_b_proj"], **options)
    model = peft.get_peft_model(make_stock_model(device).to(dtype), config)
    model.add_adapter("other", config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.3)
    return model.eval()


@pytest.mark.filterwarnings("ignore:.*lora_bias=True")
@pytest.mark.parametrize(
    ("options", "is_absorbed"),
    [
        ({}, True),
        ({"lora_dropout": 0.5, "use_rslora": True}, True),
        ({"lora_bias": True}, False),
        ({"use_dora": True}, False),
    ],
    ids=["plain", "rslora", "bias", "dora"],
)
def test_lora_matches_stock(device, options, is_absorbed):
    stock, batch = make_lora_model(device, **options), make_batch(device, 13)
    with assert_absorbed_steps(int(is_absorbed)):
        logits, _ = run_steps(make_enabled_copy(stock), batch, STEPS)
    assert_close(logits, run_steps(stock, batch, STEPS)[0])


def test_lora_state_changes_take_effect_at_the_next_step(device):
    stock, batch = make_lora_model(device), make_batch(device, 17)

    def run(model):
        _, cache = run_steps(model, batch, [12])
        logits = []
        for change, context in [
            (lambda: model.set_adapter("other"), contextlib.nullcontext),
            (lambda: model.base_model.set_adapter(["default", "other"]), contextlib.nullcontext),
            (lambda: model.set_adapter("default"), model.disable_adapter),
            (model.merge_adapter, contextlib.nullcontext),
            (model.eval, model.disable_adapter),  # Unmerges in `forward`, so it is not absorbed.
        ]:
            change()
            with context():
                logits.append(run_steps(model, batch, [1], cache)[0])
        return torch.cat(logits)

    with assert_absorbed_steps(4):
        assert_close(run(make_enabled_copy(stock, "fp16")), run(stock), TOLERANCES["fp16"])


def test_fp32_lora_on_a_bf16_model_is_as_accurate_as_stock(device):
    stock, batch = make_lora_model(device, torch.bfloat16), make_batch(device, 20)
    steps = [12] + [1] * 8
    with assert_absorbed_steps(8):
        logits, _ = run_steps(make_enabled_copy(stock), batch, steps)
    stock_logits, _ = run_steps(stock, batch, steps)
    expected, _ = run_steps(stock.float(), batch, steps)
    assert (logits - expected).norm() < 1.5 * (stock_logits - expected).norm()


def test_adapter_names_select_an_adapter_per_sequence(device):
    stock, batch = make_lora_model(device), make_batch(device, 12)

    def run(model):
        output = model.generate(
            **batch,
            adapter_names=["default", "__base__", "other"],
            max_new_tokens=2,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(output.logits)

    assert_close(run(make_enabled_copy(stock)), run(stock))
