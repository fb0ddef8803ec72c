"""The gradients of a patched model, against the same model on transformers' own code."""

import copy

import pytest
import torch

from deltarule.compat.transformers import patch
from harness import BF16, relative_error
from tiny_models import (
    LINEAR_LAYERS,
    as_keyword,
    assert_all_close,
    assert_same_gradients,
    cache_keyword,
    conversation,
    families,
    gdn_and_kda,
    linear_layers,
    plain_and_patched,
    random_tokens,
    tiny_model,
)

pytestmark = pytest.mark.usefixtures("exact_convolutions")


def backward(model, device, **options):
    tokens = random_tokens(2, 70, device=device)
    mask = torch.ones_like(tokens)
    mask[1, -9:] = 0
    torch.manual_seed(0)
    labels = tokens.masked_fill(mask == 0, -100)
    model(input_ids=tokens, attention_mask=mask, labels=labels, **options).loss.backward()


@families
@pytest.mark.parametrize("use_cache", [False, True])
def test_gradients(family, use_cache, device, fused_calls):
    plain, patched = (model.train() for model in plain_and_patched(family, device))
    for model in (plain, patched):
        backward(model, device, use_cache=use_cache)
    assert_same_gradients(patched, plain)
    assert fused_calls == [True] * LINEAR_LAYERS


@pytest.mark.parametrize("hook", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_on_the_norm_still_runs(hook, device):
    patched, calls = plain_and_patched(device=device)[1].train(), []
    getattr(linear_layers(patched)[0].norm, hook)(lambda *_: calls.append(True))
    backward(patched, device, use_cache=False)
    assert calls == [True]


@gdn_and_kda
def test_gradients_flow_back_through_a_cache(family, device):
    plain, patched = plain_and_patched(family, device)
    tokens, d_logits = random_tokens(1, 30, device=device), torch.randn(1, 10, 97, device=device)
    plain(tokens, use_cache=False).logits[:, 20:].backward(d_logits)
    cache = patched(tokens[:, :20], use_cache=True)[cache_keyword()]
    patched(tokens[:, 20:], **as_keyword(cache)).logits.backward(d_logits)
    assert_same_gradients(patched, plain)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "family",
    [
        "Qwen3_5ForCausalLM",
        "Qwen3NextForCausalLM",
        "OlmoHybridForCausalLM",
        "KimiLinearForCausalLM",
    ],
)
def test_lora_with_dropout_and_checkpointing(family, reentrant, device, fused_calls, trains_fused):
    """Reentrant checkpointing runs the fused call, then perhaps the layer's own code."""
    peft = pytest.importorskip("peft")
    base = tiny_model(family).to(device)
    targets = [
        f"{name}.{part}"
        for name, layer in base.named_modules()
        if layer in linear_layers(base)
        for part, module in layer.named_modules()
        if isinstance(module, torch.nn.Linear)
    ]
    config = peft.LoraConfig(r=4, target_modules=targets, lora_dropout=0.3, init_lora_weights=False)
    plain = peft.get_peft_model(base, config).train()
    patched = copy.deepcopy(plain)
    patch(patched)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, patched):
        backward(model, device, use_cache=False)
    assert_same_gradients(patched, plain)
    assert (
        fused_calls == [reentrant or trains_fused] * LINEAR_LAYERS + [trains_fused] * LINEAR_LAYERS
    )

    fused_calls.clear()
    with torch.no_grad():
        expected = conversation(plain.eval())
        assert_all_close(conversation(patched.eval()), expected)
        assert_all_close(conversation(patched.merge_and_unload()), expected)
    assert set(fused_calls) == {True}


def gradient_of(model):
    return torch.cat(
        [p.grad.flatten() for layer in linear_layers(model) for p in layer.parameters()]
    )


@pytest.mark.usefixtures("trains_fused")
@gdn_and_kda
def test_autocast_is_as_accurate_as_unpatched(family, device):
    plain, patched = plain_and_patched(family, device, experts_implementation="eager")
    exact = copy.deepcopy(plain)
    backward(exact, device)
    for model in (plain, patched):
        model.forward = torch.autocast(device, BF16)(model.forward)
        backward(model, device)
    errors = [relative_error(gradient_of(model), gradient_of(exact)) for model in (plain, patched)]
    assert errors[1] < 1.25 * errors[0]


@pytest.mark.usefixtures("fresh_compiler")
def test_a_model_compiles_to_one_graph(device):
    plain, patched = (model.train() for model in plain_and_patched(device=device))
    for model in (plain, torch.compile(patched, backend="aot_eager", fullgraph=True)):
        backward(model, device, use_cache=False)
    assert_same_gradients(patched, plain)


@pytest.mark.usefixtures("fresh_compiler", "unfused_training")
@gdn_and_kda
def test_a_layer_compiles_to_one_graph_under_autocast(family, device):
    layer = linear_layers(plain_and_patched(family, device)[1])[0]
    hidden, gradients = torch.randn(2, 70, 64, device=device), []
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        with torch.autocast(device, BF16):
            loss = run(hidden).float().square().sum()
        gradients.append(torch.autograd.grad(loss, layer.conv1d.weight)[0])
    assert relative_error(*gradients) < 1e-2


def test_torch_func_gives_each_sample_its_gradients(device):
    plain, patched = plain_and_patched(device=device, attn_implementation="eager")
    weights = {name: weight.detach() for name, weight in patched.named_parameters()}
    tokens = random_tokens(2, 1, 20, device=device)

    def loss(weights, tokens):
        options = {"labels": tokens, "use_cache": False}
        return torch.func.functional_call(patched, weights, tokens, options).loss

    batched = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, tokens)
    single = torch.func.grad(loss)(weights, tokens[1])
    plain(tokens[1], labels=tokens[1], use_cache=False).loss.backward()
    for name, weight in plain.named_parameters():
        assert relative_error(single[name], weight.grad, 1e-4) < 1e-3, name
        assert relative_error(batched[name][1], weight.grad, 1e-4) < 1e-3, name
