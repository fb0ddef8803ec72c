"""Inference with a patched model, against the same model on transformers' own code."""

import contextlib
import copy
import io
import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch.nn.modules.module import register_module_forward_hook

from deltarule.compat.transformers import Route, explain, patch, unpatch
from harness import BF16, CUDA, F16, on, relative_error
from tiny_models import (
    LINEAR_LAYERS,
    PLE,
    as_keyword,
    assert_all_close,
    cache_keyword,
    conversation,
    families,
    gdn_and_kda,
    linear_layers,
    plain_and_patched,
    random_tokens,
    tiny_model,
    transformers_since,
)

pytestmark = pytest.mark.usefixtures("no_gradients", "exact_convolutions")


@families
def test_every_architecture_is_fused_and_right(family, device, fused_calls):
    plain, patched = plain_and_patched(family, device)
    expected = conversation(plain)
    assert_all_close(conversation(patched), expected)
    assert list(explain(patched).values()) == [Route("fused")] * LINEAR_LAYERS
    assert fused_calls == [True] * len(expected) * LINEAR_LAYERS


@pytest.mark.parametrize("lost", ["recurrent_states", "conv_states"])
@gdn_and_kda
def test_these_models_show_a_lost_state(family, lost):
    model, tokens = tiny_model(family), random_tokens(1, 30)
    cache = model(tokens[:, :-1], use_cache=True)[cache_keyword()]
    getattr(cache.layers[0], lost)[0].zero_()
    logits = model(tokens[:, -1:], **as_keyword(cache)).logits
    assert relative_error(logits, model(tokens).logits[:, -1:]) > 0.05


@pytest.mark.parametrize(
    "family, sizes",
    [
        ("Qwen3_5ForCausalLM", {"linear_conv_kernel_dim": 2}),
        ("Qwen3_5ForCausalLM", {"linear_num_value_heads": 2, "linear_value_head_dim": 20}),
        ("Qwen3_5ForCausalLM", {"layer_types": ["full_attention", *["linear_attention"] * 2]}),
        ("OlmoHybridForCausalLM", {"linear_allow_neg_eigval": False}),
        ("Glm5NextForConditionalGeneration", {"linear_lower_bound": None}),
        ("Qwen4ExpForCausalLM", PLE),
    ],
)
def test_other_configurations(family, sizes, device, fused_calls):
    plain, patched = plain_and_patched(family, device, **sizes)
    assert_all_close(conversation(patched), conversation(plain))
    assert set(fused_calls) == {True}


@families
def test_both_ways_and_the_plain_model_share_a_cache(family, device, fused_calls):
    plain, patched = plain_and_patched(family, device)
    tokens, cache, plain_cache = random_tokens(2, 30, device=device), None, None
    turns = [(2, patched, False), (1, patched, True), (1, patched, False), (9, plain, False)]
    turns += [(7, patched, False), (9, patched, True), (1, plain, False)]
    parts = tokens.split([turn[0] for turn in turns], dim=1)
    for part, (_, model, hooked) in zip(parts, turns, strict=True):
        expected = plain(part, use_cache=True, **as_keyword(plain_cache))
        # A global hook must see the norm, so it keeps every layer from being fused.
        with register_module_forward_hook(lambda *_: None) if hooked else contextlib.nullcontext():
            actual = model(part, use_cache=True, **as_keyword(cache))
        cache, plain_cache = actual[cache_keyword()], expected[cache_keyword()]
        assert relative_error(actual.logits, expected.logits) < 1e-4
        assert_same_counts(cache, plain_cache)
    assert fused_calls[::LINEAR_LAYERS] == [True, False, True, True, False]


def assert_same_counts(cache, expected):
    for layer, plain in zip(cache.layers, expected.layers, strict=True):
        if hasattr(plain, "get_seq_length"):
            assert layer.get_seq_length() == plain.get_seq_length()


@families
def test_bf16_is_as_accurate_as_unpatched(family, device):
    model = tiny_model(family).to(device, BF16)
    exact = torch.cat(conversation(copy.deepcopy(model).float()))
    plain_error = relative_error(torch.cat(conversation(model)), exact)
    patch(model)
    assert relative_error(torch.cat(conversation(model)), exact) < 1.25 * plain_error


@pytest.mark.parametrize("dtype", [BF16, F16])
@gdn_and_kda
def test_autocast_is_as_accurate_as_unpatched(family, dtype, device, fused_calls):
    plain, patched = plain_and_patched(family, device, experts_implementation="eager")
    exact = torch.cat(conversation(plain))
    with torch.autocast(device, dtype):
        errors = [relative_error(torch.cat(conversation(m)), exact) for m in (plain, patched)]
    assert errors[1] < 1.25 * errors[0]
    assert set(fused_calls) == {True}


def test_float64_weights(device):
    plain, patched = (model.double() for model in plain_and_patched(device=device))
    assert_all_close(conversation(patched), conversation(plain))


GENERATION_MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3},
    "uncached": {"use_cache": False},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "chunked_prefill": {"prefill_chunk_size": 8},
}


def generate(model, prompt, **options):
    torch.manual_seed(0)
    defaults = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(prompt, **defaults | options)


def assert_same_generation(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_all_close(actual.logits, expected.logits)


@pytest.mark.parametrize("mode", GENERATION_MODES)
@gdn_and_kda
def test_generate(family, mode, device, fused_calls):
    plain, patched = plain_and_patched(family, device)
    padded = random_tokens(2, 21, device=device)
    padded[1, :5] = 0
    for prompt in (padded, padded[:1, :1]):
        options = GENERATION_MODES[mode] | {"attention_mask": (prompt != 0).long()}
        assert_same_generation(*(generate(m, prompt, **options) for m in (patched, plain)))
    assert set(fused_calls) == {True}


@on([CUDA])
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("cache", ["static", "offloaded"])
def test_generate_with_cuda_graphs_or_an_offloaded_cache(cache, backend, monkeypatch):
    # With one attention layer, transformers races its own copies of that layer's keys and values.
    def prefetch_in_step(*arguments, prefetch=transformers.Cache.prefetch):
        torch.cuda.synchronize()
        prefetch(*arguments)
        torch.cuda.synchronize()

    monkeypatch.setattr(transformers.Cache, "prefetch", prefetch_in_step)
    plain, patched = plain_and_patched(device=backend.device)
    prompt = random_tokens(2, 21, device=backend.device)
    actual = generate(patched, prompt, cache_implementation=cache)
    assert_same_generation(actual, generate(plain, prompt))


@pytest.mark.parametrize("drafts", ["prompt_lookup", "assistant"])
@gdn_and_kda
def test_speculative_generation(family, drafts, device):
    transformers_since(26)  # earlier releases refuse, or are wrong when unpatched too
    plain, patched = plain_and_patched(family, device)
    prompt, options = random_tokens(1, 8, device=device).repeat(1, 3), {"max_new_tokens": 12}
    expected = generate(plain, prompt, **options)
    if drafts == "assistant":
        options["assistant_model"] = assistant = copy.deepcopy(patched)
        assistant.generation_config.assistant_confidence_threshold = 0
        assistant.generation_config.num_assistant_tokens = 3
        assistant.lm_head.weight += 0.01 * torch.randn_like(assistant.lm_head.weight)
    else:
        options["prompt_lookup_num_tokens"] = 3
    assert_same_generation(generate(patched, prompt, **options), expected)


@families
def test_a_second_turn_of_generate(family, device):
    def two_turns(model):
        first = generate(model, random_tokens(1, 13, device=device), max_new_tokens=3)
        prompt = torch.cat([first.sequences, random_tokens(1, 7, device=device)], dim=1)
        return generate(model, prompt, max_new_tokens=3, **as_keyword(first[cache_keyword()]))

    plain, patched = plain_and_patched(family, device)
    assert_same_generation(two_turns(patched), two_turns(plain))


def test_a_cache_that_was_reset_starts_anew(device):
    plain, patched = plain_and_patched(device=device)
    cache = transformers_since(17).StaticCache(config=plain.config, max_cache_len=91)
    expected = conversation(plain)
    with torch.inference_mode():
        for _ in range(2):
            assert_all_close(conversation(patched, cache), expected)
            cache.reset()


@pytest.mark.usefixtures("fresh_compiler")
@gdn_and_kda
def test_a_compiled_decode_continues_a_fused_prefill(family, device, fused_calls):
    plain, patched = plain_and_patched(family, device, experts_implementation="batched_mm")
    tokens = random_tokens(2, 23, device=device)
    cache = transformers_since(17).StaticCache(config=plain.config, max_cache_len=23)
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True)
    logits = [patched(tokens[:, :20], **as_keyword(cache)).logits]
    logits += [compiled(token, **as_keyword(cache)).logits for token in tokens[:, 20:].split(1, 1)]
    assert_all_close(logits, plain(tokens).logits.split([20, 1, 1, 1], dim=1))
    assert fused_calls[::LINEAR_LAYERS] == [True, False, False, False]


@pytest.mark.parametrize("patched_first", [False, True])
@gdn_and_kda
def test_offloaded_weights(family, patched_first, device, fused_calls):
    accelerate = pytest.importorskip("accelerate")
    plain, model = tiny_model(family).to(device), tiny_model(family)
    if patched_first:
        patch(model)
    accelerate.cpu_offload(model, torch.device(device))
    patch(model)
    expected = conversation(plain)
    assert_all_close(conversation(model, device=device), expected)
    assert len(fused_calls) == len(expected) * LINEAR_LAYERS
    assert all("offloaded" in route.reason for route in explain(model).values())
    fused_calls.clear()
    unpatch(model)
    assert_all_close(conversation(model, device=device), expected)
    assert not fused_calls


def test_a_saved_checkpoint_loads_with_a_device_map(device, tmp_path, fused_calls):
    pytest.importorskip("accelerate")
    plain, patched = plain_and_patched(device=device)
    patched.save_pretrained(tmp_path)
    parts = ("embed_tokens", "rotary_emb", "norm", "layers.0", "layers.1")
    places = {f"model.{part}": device for part in parts}
    places |= {"lm_head": device, "model.layers.2": "disk"}
    loaded = type(plain).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "x")
    patch(loaded)
    assert_all_close(conversation(loaded), conversation(plain))
    assert [route.way for route in explain(loaded).values()] == ["fused", "recurrence"]
    assert fused_calls[:2] == [True, False]


def unpickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def replicated(module):
    """As `DataParallel` does on each GPU."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        replica._modules[name] = replicated(child)
    for name, parameter in module.named_parameters(recurse=False):
        setattr(replica, name, parameter.clone())
    for name in (name for name, value in module._parameters.items() if value is None):
        replica._parameters[name] = None
    return replica


@pytest.mark.parametrize("duplicate", [copy.deepcopy, unpickled, replicated])
@gdn_and_kda
def test_a_copy_is_patched_and_runs_its_own_weights(family, duplicate, device, fused_calls):
    plain, patched = plain_and_patched(family, device)
    twin, tokens = duplicate(patched), random_tokens(1, 20, device=device)
    for layer in linear_layers(patched):
        for parameter in layer.parameters():
            parameter.zero_()
    assert relative_error(twin(tokens).logits, plain(tokens).logits) < 1e-4
    assert fused_calls == [True] * LINEAR_LAYERS


@on([CUDA])
def test_data_parallel(backend, fused_calls):
    plain, patched = plain_and_patched(device=backend.device)
    tokens = random_tokens(2, 20, device=backend.device)
    logits = torch.nn.DataParallel(patched, device_ids=[0, 0])(tokens, use_cache=False).logits
    assert relative_error(logits, plain(tokens).logits) < 1e-4
    assert fused_calls == [True] * 2 * LINEAR_LAYERS


def test_a_pickle_loads_patched_in_a_new_process(tmp_path):
    plain, patched = plain_and_patched()
    tokens = random_tokens(1, 20)
    torch.save((patched, tokens, plain(tokens).logits), tmp_path / "model.pt")
    script = """
import sys, torch
model, tokens, expected = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad():
    torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)
from deltarule.compat.transformers import explain
assert {route.way for route in explain(model).values()} == {"fused"}
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model.pt"], env=environment, check=True
    )


@gdn_and_kda
def test_the_meta_device(family):
    plain, patched = plain_and_patched(family, "meta")
    hidden = torch.empty(2, 9, 64, device="meta")
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            expected, actual = (linear_layers(model)[0](hidden) for model in (plain, patched))
        assert (actual.shape, actual.dtype, actual.is_meta) == (
            expected.shape,
            expected.dtype,
            True,
        )


def test_a_model_patched_on_the_meta_device_takes_weights_later(fused_calls):
    plain, tokens = tiny_model(), random_tokens(1, 20)
    with torch.device("meta"):
        model = type(plain)(plain.config).eval()
        patch(model)
        assert model(tokens.to("meta")).logits.shape == (1, 20, 97)
    model.load_state_dict(plain.state_dict(), assign=True)
    model.model.rotary_emb = plain.model.rotary_emb
    assert relative_error(model(tokens).logits, plain(tokens).logits) < 1e-4
    assert fused_calls == [True] * LINEAR_LAYERS


@gdn_and_kda
def test_vmap(family, device):
    plain, patched = (linear_layers(model)[0] for model in plain_and_patched(family, device))
    hidden = torch.randn(3, 1, 9, 64, device=device)
    assert relative_error(torch.vmap(patched)(hidden)[:, 0], plain(hidden[:, 0])) < 1e-4


@families
def test_only_the_given_model_changes_and_unpatch_restores_it(family, fused_calls):
    def make_up(model):
        return [
            (type(m), set(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks))
            for m in model.modules()
        ]

    model, other, tokens = tiny_model(family), tiny_model(family), random_tokens(1, 9)
    expected, before = model(tokens).logits, make_up(model)
    assert patch(model) == patch(model) == LINEAR_LAYERS
    assert model.state_dict().keys() == other.state_dict().keys()
    assert torch.equal(other(tokens).logits, expected)
    assert (unpatch(model), unpatch(model)) == (LINEAR_LAYERS, 0)
    assert torch.equal(model(tokens).logits, expected)
    assert not fused_calls
    assert make_up(model) == before
    assert {route.way for route in explain(model).values()} == {"unpatched"}


def test_a_model_without_such_layers_is_refused():
    with pytest.raises(ValueError, match=r"^model: .*Linear with none"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"^model: "):
        patch("Qwen/Qwen3.5-0.8B")
