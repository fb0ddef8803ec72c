"""The float64 reference against code that shares nothing with it."""

import inspect

import pytest
import torch
from torch.nn.functional import softplus

from harness import F32, make_call, reference, relative_error

SHAPE = {"batch": 2, "tokens": 70, "heads": (3, 3), "dims": (24, 40)}


@pytest.mark.parametrize("l2_norm", [False, True])
@pytest.mark.parametrize(
    "variant, model, function",
    [
        ("gdn", "qwen3_5", "torch_recurrent_gated_delta_rule"),
        ("gdn", "qwen3_5", "torch_chunk_gated_delta_rule"),
        ("kda", "kimi_linear", "recurrent_kimi_delta_attention"),
        ("kda", "kimi_linear", "chunk_kimi_delta_attention"),
    ],
)
def test_matches_transformers(variant, model, function, l2_norm):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    call = make_call(variant, F32, **SHAPE, l2_norm=l2_norm)
    if l2_norm:
        call["q"], call["k"] = 3 * call["q"], 0.01 * call["k"]
    out, state = inspect.unwrap(getattr(module, function))(
        *(call[name] for name in ("q", "k", "v", "g", "beta")),
        initial_state=call["initial_state"],
        output_final_state=True,
        use_qk_l2norm_in_kernel=l2_norm,
    )
    expected = reference(call)
    assert relative_error(out, expected["out"]) < 2e-6
    assert relative_error(state, expected["final_state"]) < 2e-6


def test_gdn2_matches_its_matrix_form():
    call = make_call("gdn2", torch.float64, tokens=20, heads=(1, 1), dims=(6, 5))
    expected = reference(call)
    state = call["initial_state"][0, 0].double()
    tokens = (call[name][0, :, 0].double() for name in ("q", "k", "v", "g", "beta", "w"))
    for token, (q, k, v, g, erase, write) in enumerate(zip(*tokens, strict=True)):
        transition = (torch.eye(6) - torch.outer(k, erase * k)) @ torch.diag(g.exp())
        state = transition @ state + torch.outer(k, write * v)
        assert relative_error(expected["out"][0, token, 0], state.T @ q / 6**0.5) < 1e-12
    assert relative_error(expected["final_state"][0, 0], state) < 1e-12


def assert_equivalent(call, plain):
    actual, expected = reference(call), reference(plain)
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 1e-12


@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("activation", ["softplus", "bounded"])
def test_gate_activations_follow_their_formulas(variant, activation):
    call = make_call(variant, F32, **SHAPE)
    raw = torch.randn(call["g"].shape).double()
    a_log, dt_bias = torch.randn(3).double(), torch.randn(raw.shape[2:]).double()
    rate = a_log.exp() if variant == "gdn" else a_log.exp()[:, None]
    fused = {"g": raw, "a_log": a_log, "dt_bias": dt_bias, "gate_activation": activation}
    if activation == "softplus":
        g = -rate * softplus(raw + dt_bias)
    else:
        g = -5 * torch.sigmoid(rate * (raw + dt_bias))
        fused["gate_lower_bound"] = -5
    assert_equivalent(call | fused, call | {"g": g})


@pytest.mark.parametrize("activation, factor", [("sigmoid", 1), ("double_sigmoid", 2)])
def test_beta_activations_follow_their_formulas(variant, activation, factor):
    call = make_call(variant, F32, **SHAPE)
    raw = torch.randn(call["beta"].shape).double()
    assert_equivalent(
        call | {"beta": raw, "beta_activation": activation}, call | {"beta": factor * raw.sigmoid()}
    )


@pytest.mark.parametrize("mapping", ["grouped", "tiled"])
def test_shared_heads_equal_repeated_heads(variant, mapping):
    call = make_call(variant, F32, heads=(2, 6), gate_heads=2, dims=(8, 8))
    source = [0, 0, 0, 1, 1, 1] if mapping == "grouped" else [0, 1, 0, 1, 0, 1]
    shared = [name for name in ("q", "k", "g", "beta", "w") if name in call]
    repeated = {name: call[name][:, :, source] for name in shared}
    assert_equivalent(call | {"head_mapping": mapping}, call | repeated)


def test_vk_layout_is_the_transpose():
    call = make_call("kda", F32, **SHAPE)
    flipped = {"state_layout": "vk", "initial_state": call["initial_state"].mT.contiguous()}
    actual, expected = reference(call | flipped), reference(call)
    assert relative_error(actual["out"], expected["out"]) < 1e-12
    assert relative_error(actual["final_state"].mT, expected["final_state"]) < 1e-12


def test_packed_batch_equals_dense_batch(variant):
    call = make_call(variant, F32, **SHAPE)
    tokens = [name for name in ("q", "k", "v", "g", "beta", "w") if name in call]
    packed = {name: call[name].flatten(0, 1)[None] for name in tokens}
    actual, expected = reference(call | packed | {"cu_seqlens": [0, 70, 140]}), reference(call)
    assert torch.equal(actual["out"].flatten(), expected["out"].flatten())
    assert torch.equal(actual["final_state"], expected["final_state"])
