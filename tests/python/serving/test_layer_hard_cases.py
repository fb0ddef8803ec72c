"""The hard cases of docs/numerics.md through the whole layer, at the recurrence's own bounds."""

import functools

import pytest
import torch

from harness import BF16, F16, GATED_VARIANTS, HARD_BOUNDS, relative_error, unit
from layer_harness import (
    check_layer,
    convolve,
    expected_layer,
    make_layer,
    packed_inputs,
    run_layer,
    split_like,
    without,
)

gated = pytest.mark.parametrize("variant", GATED_VARIANTS)

# The noise around one token's key, beta, and the tokens.
CASES = {
    "ordinary": (None, None, 500),
    "repeated_key": (0, 0.99, 500),
    "similar_keys": (0.3, 0.99, 500),
    "beta_1.9": (0.3, 1.9, 500),
    "long_memory": (None, 0.01, 2048),
}


def make_keys_similar(call, noise):
    """The table's noise is that of the keys which the recurrence sees, after the convolution."""
    direction, draws = call["k"][:, :1].float(), noise * torch.randn(call["k"].shape)
    call["k"].copy_(direction + draws)
    if noise:
        convolved, _ = convolve(call, packed_inputs(call)[0], call["conv_state"][0])
        keys = unit(split_like(convolved[None], call)["k"])
        spread = keys.var(1).sum(-1).sqrt() / keys.mean(1).norm(dim=-1)
        call["k"].copy_(direction + draws * (noise / spread)[..., None])


@functools.lru_cache(maxsize=2)
def hard_layer(case, variant, dtype, norm=True, seed=0, heads=(2, 2)):
    """A call and its reference, shared by the back ends."""
    torch.default_generator.manual_seed(seed)
    noise, beta, tokens = CASES[case]
    call = make_layer(variant, dtype, tokens=tokens, heads=heads, seed=seed)
    if noise is not None:
        make_keys_similar(call, noise)
    if beta is not None:
        if "w" in call:
            call["w"].fill_(beta)
        if beta > 1:
            call["beta_activation"], beta = "double_sigmoid", beta / 2
        call["beta"].fill_(torch.tensor(beta).logit())
        call["a_log"] -= 7  # a thousandth of the decay
    call = call if norm else without(call, "norm_gate", "norm_weight")
    return call, expected_layer(call)


def assert_within(case, variant, actual, expected):
    bounds = HARD_BOUNDS[case][variant != "gdn"]
    for name, bound in zip(("out", "final_state"), bounds, strict=True):
        assert relative_error(actual[name], expected[name]) < bound, name


@gated
@pytest.mark.parametrize("dtype, norm", [(BF16, True), (BF16, False), (F16, True)])
@pytest.mark.parametrize("case", CASES)
def test_accuracy_table(case, dtype, norm, variant, backend):
    call, expected = hard_layer(case, variant, dtype, norm)
    assert_within(case, variant, run_layer(backend, call), expected)


@gated
@pytest.mark.parametrize("factor", [1e6, 1e-6, 1e-15])
@pytest.mark.parametrize("scaled", ["v", "qkv"])
def test_inputs_far_outside_fp16s_range(scaled, factor, variant, backend):
    call = without(make_layer(variant, tokens=150, heads=(1, 1)), "conv_bias")
    for name in scaled:
        call[name] *= factor if name == "v" else max(factor, 1e-6)
    call["initial_state"] *= 0
    call["conv_state"] *= 0
    check_layer(backend, call)


@gated
@pytest.mark.parametrize("name", ["v", "initial_state"])
def test_an_outlier_spares_the_other_tokens(name, variant, backend):
    call = without(make_layer(variant, tokens=200, heads=(1, 1)), "gate_activation", "a_log")
    call[name][(0, 125, 0, 5) if name == "v" else (0, 0, 5, 5)] = 1e6
    call["g"][:, 140] = -torch.inf
    actual, expected = run_layer(backend, call), expected_layer(call)
    for rows in [slice(140, None)] + [slice(64, 125)] * (name == "v"):
        parts = [results | {"out": results["out"][:, rows]} for results in (actual, expected)]
        assert_within("ordinary", variant, *parts)
