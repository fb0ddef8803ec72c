"""A patched model against the same model on transformers' own code."""

import copy

import pytest
import torch

from deltarule import _native
from deltarule.compat.transformers import patch, unpatch
from harness import BF16, relative_error
from tiny_models import FAMILIES, LINEAR_LAYERS, tiny_model

families = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def _without_gradients_or_tf32():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def native_calls(monkeypatch):
    """The options of each call into the library."""
    calls, forward = [], _native.forward
    monkeypatch.setattr(_native, "forward", lambda *args: calls.append(forward(*args) or args[1]))
    return calls


def conversation(model):
    """The logits of a left-padded prompt, three decode steps and a second prompt, on one cache."""
    tokens = torch.randint(1, 97, (2, 90), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    mask[1, :9] = 0
    tokens, mask = tokens.to(model.device), mask.to(model.device)
    cache, logits = None, []
    for begin, end in ((0, 70), (70, 71), (71, 72), (72, 73), (73, 90)):
        result = model(tokens[:, begin:end], mask[:, :end], past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        logits.append(result.logits[mask[:, begin:end].bool()])
    return logits


@families
def test_patched_logits_match(family, device, native_calls):
    model = tiny_model(family).to(device)
    expected = conversation(model)
    assert patch(model) == LINEAR_LAYERS
    for actual, plain in zip(conversation(model), expected, strict=True):
        assert relative_error(actual, plain) < 1e-4
    assert len(native_calls) == len(expected) * LINEAR_LAYERS
    assert all({"conv_state", "norm_gate"} <= options.keys() for options in native_calls)


@families
def test_a_hooked_norm_still_runs_and_both_paths_share_a_cache(family, device, native_calls):
    model, hooked = tiny_model(family).to(device), []
    expected = conversation(model)
    patch(model)
    norms = [module for module in model.modules() if type(module).__name__.endswith("Gated")]

    def hook_every_other_step(*_):
        if hooked:
            while hooked:
                hooked.pop().remove()
        else:
            hooked.extend(norm.register_forward_hook(lambda *_: None) for norm in norms)

    model.register_forward_hook(hook_every_other_step)
    for actual, plain in zip(conversation(model), expected, strict=True):
        assert relative_error(actual, plain) < 1e-4
    fused = ["norm_gate" in options for options in native_calls[::LINEAR_LAYERS]]
    assert fused == [True, False, True, False, True]


def test_a_layer_with_an_unknown_part_is_not_fused(native_calls):
    model = tiny_model()
    model.model.layers[0].linear_attn.extra_scale = torch.nn.Parameter(torch.ones(1))
    patch(model)
    model(torch.arange(1, 9)[None])
    assert ["norm_gate" in options for options in native_calls] == [False, True]


@families
def test_bf16_is_as_accurate_as_unpatched(family, device):
    model = tiny_model(family).to(device, BF16)
    exact = torch.cat(conversation(copy.deepcopy(model).float()))
    plain_error = relative_error(torch.cat(conversation(model)), exact)
    patch(model)
    assert relative_error(torch.cat(conversation(model)), exact) < 1.25 * plain_error


@families
def test_only_the_given_model_changes_and_unpatch_restores_it(family, native_calls):
    model, other = tiny_model(family), tiny_model(family)
    tokens = torch.arange(1, 9)[None]
    expected, attributes = model(tokens).logits, [set(vars(m)) for m in model.modules()]
    assert patch(model) == patch(model) == LINEAR_LAYERS
    assert torch.equal(other(tokens).logits, expected)
    assert (unpatch(model), unpatch(model)) == (LINEAR_LAYERS, 0)
    assert torch.equal(model(tokens).logits, expected)
    assert not native_calls
    assert [set(vars(m)) for m in model.modules()] == attributes


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"use_cache": False}], ids=["greedy", "beams", "uncached"]
)
@pytest.mark.parametrize("length", [1, 29])
def test_generate_gives_the_same_tokens(length, options, device):
    model, prompt = tiny_model().to(device), torch.arange(1, length + 1, device=device)[None]
    expected = model.generate(prompt, max_new_tokens=8, do_sample=False, **options)
    patch(model)
    assert torch.equal(
        model.generate(prompt, max_new_tokens=8, do_sample=False, **options), expected
    )


def test_a_copy_of_a_patched_model_uses_its_own_weights(native_calls):
    model, tokens = tiny_model(), torch.arange(1, 9)[None]
    patch(model)
    expected, twin = model(tokens).logits, copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert torch.equal(twin(tokens).logits, expected)
    assert len(native_calls) == 2 * LINEAR_LAYERS


def test_layers_that_hold_their_functions_as_attributes():
    """As Qwen3-Next's do in transformers 4.57."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    layer = torch.nn.Module()
    layer.chunk_gated_delta_rule = layer.recurrent_gated_delta_rule = torch_chunk_gated_delta_rule
    inputs, gates = (
        torch.randn(3, 1, 9, 2, 8),
        {"g": -torch.rand(1, 9, 2), "beta": torch.rand(1, 9, 2)},
    )
    expected, _ = layer.chunk_gated_delta_rule(*inputs, **gates, use_qk_l2norm_in_kernel=True)
    assert patch(layer) == 1
    assert layer.recurrent_gated_delta_rule is not torch_chunk_gated_delta_rule
    actual, _ = layer.chunk_gated_delta_rule(*inputs, **gates, use_qk_l2norm_in_kernel=True)
    assert relative_error(actual, expected) < 1e-5
    unpatch(layer)
    assert layer.chunk_gated_delta_rule is torch_chunk_gated_delta_rule


def test_a_model_without_such_layers_is_refused():
    with pytest.raises(ValueError, match=r"^model: .*Linear with none"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"^model: "):
        patch("Qwen/Qwen3.5-0.8B")
