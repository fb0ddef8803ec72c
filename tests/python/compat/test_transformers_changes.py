"""Code that `patch` does not know, whether a user's or a later release's, is never skipped."""

import functools
import importlib.util
import inspect
import sys
import textwrap

import pytest
import torch

from deltarule.compat.transformers import explain, patch
from deltarule.compat.transformers._code import reference_of
from harness import relative_error
from tiny_models import (
    LINEAR_LAYERS,
    assert_all_close,
    conversation,
    linear_layers,
    plain_and_patched,
    random_tokens,
    tiny_model,
    transformers_since,
)

pytestmark = pytest.mark.usefixtures("no_gradients", "exact_convolutions")

CHUNK = "torch_chunk_gated_delta_rule"


def assert_recurrence_alone(model, reason, cache=None):
    routes = explain(model, cache).values()
    assert [route.way for route in routes] == ["recurrence"] * LINEAR_LAYERS
    assert all(reason in route.reason for route in routes), routes


def doubling_subclass(module):
    class Doubling(type(module)):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    module.__class__ = Doubling


def doubling_forward(module):
    forward = module.forward
    module.forward = lambda *args: 2 * forward(*args)


def doubling_hook(module):
    module.register_forward_hook(lambda module, args, out: 2 * out)


@pytest.mark.parametrize("change", [doubling_subclass, doubling_forward, doubling_hook])
@pytest.mark.parametrize(
    "family, part",
    [("Qwen3_5ForCausalLM", "norm"), ("KimiLinearForCausalLM", "forget_gate")],
)
def test_a_part_that_changes_after_patch_runs(family, part, change, device, fused_calls):
    plain, patched = plain_and_patched(family, device)
    before = conversation(patched)
    for layer in (*linear_layers(plain), *linear_layers(patched)):
        change(getattr(layer, part))
    expected = conversation(plain)
    assert relative_error(before[0], expected[0]) > 1e-2
    fused_calls.clear()
    assert_all_close(conversation(patched), expected)
    assert set(fused_calls) == {False}
    assert_recurrence_alone(patched, "Doubling" if change is doubling_subclass else part)


@pytest.mark.parametrize(
    "sizes, norm_activation, reason",
    [
        ({"hidden_act": "gelu"}, "silu", "convolution's activation is gelu"),
        ({}, "relu", "norm's activation is relu"),
        ({"linear_conv_kernel_dim": 6}, "silu", "wider than 4"),
    ],
)
def test_settings_that_the_fused_call_lacks(sizes, norm_activation, reason, device):
    plain, patched = plain_and_patched(device=device, **sizes)
    for layer in (*linear_layers(plain), *linear_layers(patched)):
        layer.norm.activation = norm_activation
    assert_all_close(conversation(patched), conversation(plain))
    assert_recurrence_alone(patched, reason)


def test_a_subclass_of_the_layer_runs_around_the_fused_call(fused_calls):
    model = tiny_model()
    for layer in linear_layers(model):
        doubling_subclass(layer)
    expected = conversation(model)
    patch(model)
    assert_all_close(conversation(model), expected)
    assert set(fused_calls) == {True}


def test_a_cache_with_its_own_methods_is_used_through_them():
    class Fading(transformers_since(17).DynamicCache):
        def update_recurrent_state(self, state, *args, **kwargs):
            return super().update_recurrent_state(state / 2, *args, **kwargs)

    plain, patched = plain_and_patched()
    assert_all_close(*(conversation(m, Fading(config=m.config)) for m in (patched, plain)))
    assert_recurrence_alone(patched, "Fading", Fading(config=plain.config))


def test_a_layer_whose_forward_was_replaced_is_refused_and_nothing_changes():
    model = tiny_model()
    doubling_forward(linear_layers(model)[1])
    with pytest.raises(ValueError, match=r"^model: the forward of its .* has been replaced"):
        patch(model)
    assert {route.way for route in explain(model).values()} == {"unpatched"}


def test_a_forward_replaced_after_patch_is_not_called_fused():
    model = plain_and_patched()[1]
    doubling_forward(linear_layers(model)[1])
    assert [route.way for route in explain(model).values()] == ["fused", "unpatched"]


@pytest.fixture
def later_release(tmp_path, monkeypatch):
    """Edits the source of the Qwen3.5 layer's forward, or of a function in its module."""
    module = sys.modules[type(tiny_model()).__module__]

    def edit(name, old, new):
        owner = module.Qwen3_5GatedDeltaNet if name == "forward" else module
        function = inspect.unwrap(reference_of(getattr(owner, name)))
        source = textwrap.dedent(inspect.getsource(function))
        assert old in source
        path = tmp_path / f"{name}.py"
        path.write_text(source.replace(old, new))
        edited = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
        vars(edited).update({key: x for key, x in vars(module).items() if "__" not in key})
        edited.__loader__.exec_module(edited)
        monkeypatch.setattr(owner, name, getattr(edited, name))

    return edit


@pytest.mark.parametrize(
    "name, old, new",
    [
        ("forward", "b.sigmoid()", "2 * b.sigmoid()"),
        ("forward", "self.out_proj(", "hidden_states + self.out_proj("),
        ("causal_conv1d_update", "return out", "return 2 * out"),
        (CHUNK, "chunk_size: int = 64", "chunk_size: int = 32"),
    ],
)
def test_changed_code_runs_with_its_recurrence_replaced(
    name, old, new, later_release, device, fused_calls
):
    later_release(name, old, new)
    plain, patched = plain_and_patched(device=device)
    assert_all_close(conversation(patched), conversation(plain))
    assert set(fused_calls) == {False}
    assert_recurrence_alone(patched, f"{name} is not recognised")


def test_comments_and_layout_are_no_change(later_release):
    later_release("forward", "b.sigmoid()", "(\nb.sigmoid()  # in (0, 1)\n)")
    assert {route.way for route in explain(plain_and_patched()[1]).values()} == {"fused"}


def test_a_new_decorator_runs(monkeypatch):
    kind = type(linear_layers(tiny_model())[0])

    def doubling(forward):
        return functools.wraps(forward)(lambda *args, **kwargs: 2 * forward(*args, **kwargs))

    monkeypatch.setattr(kind, "forward", doubling(kind.forward))
    plain, patched = plain_and_patched()
    assert_all_close(conversation(patched), conversation(plain))


@pytest.mark.parametrize(
    "name, old, new",
    [
        (CHUNK, "initial_dtype = query.dtype", "initial_dtype = query.dtype; g = g.clamp(min=-5)"),
        (CHUNK, "initial_dtype = query.dtype", "initial_dtype = query.dtype; initial_state = None"),
        ("torch_recurrent_gated_delta_rule", "** 0.5", "** 0.25"),
    ],
)
def test_another_recurrence_is_refused(name, old, new, later_release):
    later_release(name, old, new)
    with pytest.raises(ValueError, match=rf"^model: its {name} is not the recurrence"):
        patch(tiny_model())


def test_a_new_argument_of_the_recurrence_is_refused(later_release):
    later_release(CHUNK, "chunk_size: int = 64", "chunk_size: int = 64, reverse=False")
    later_release("forward", "use_qk_l2norm_in_kernel=True", "reverse=True")
    with pytest.raises(TypeError, match=r"^reverse: "):
        plain_and_patched()[1](random_tokens(1, 9))


def test_no_argument_of_the_layer_is_swallowed():
    layer, hidden = linear_layers(plain_and_patched()[1])[0], torch.randn(1, 9, 64)
    with pytest.raises(TypeError, match=r"^scale: "):
        layer(hidden, scale=2.0)
    with pytest.raises(TypeError, match="positional arguments"):
        layer(hidden, None, None, None)
    with pytest.raises(TypeError, match="multiple values"):
        layer(hidden, hidden_states=hidden)


def test_changed_code_keeps_packed_documents_apart(later_release, device):
    later_release("forward", "self.out_proj(", "hidden_states.cumsum(1) + self.out_proj(")
    plain, patched = plain_and_patched(device=device)
    tokens, hidden = random_tokens(1, 20, device=device), torch.randn(1, 20, 64, device=device)
    offsets = torch.tensor([0, 13, 20], device=device)
    alone = torch.cat([plain(part).logits for part in tokens.split(13, dim=1)], dim=1)
    assert relative_error(patched(tokens, cu_seq_lens_q=offsets).logits, alone) < 1e-4
    alone = torch.cat([linear_layers(plain)[0](part) for part in hidden.split(13, dim=1)], dim=1)
    assert relative_error(linear_layers(patched)[0](hidden, cu_seq_lens_q=offsets), alone) < 1e-4
