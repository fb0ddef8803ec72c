"""deltarule.compat.fla: each of FLA's keywords is honoured or refused."""

import pytest
import torch
from torch.nn.functional import softplus

from deltarule.compat import fla
from harness import (
    BF16,
    BOUND,
    F16,
    F32,
    GATED_VARIANTS,
    assert_close,
    make_call,
    reference,
    relative_error,
    select_tokens,
    to_device,
)

OPERATORS = {"deltanet": "delta_rule", "gdn": "gated_delta_rule", "kda": "kda", "gdn2": "gdn2"}
SHAPE = {"heads": (2, 2), "dims": (32, 48)}
modes = pytest.mark.parametrize("mode", ["chunk", "fused_recurrent"])
gated = pytest.mark.parametrize("variant", GATED_VARIANTS)


def call_fla(mode, variant, call, device="cpu", **keywords):
    names = ("q", "k", "v", "g", "beta", "w", "initial_state", "cu_seqlens", "output_final_state")
    arguments = {name: call[name] for name in names if name in call}
    if variant == "gdn2":
        arguments["b"] = arguments.pop("beta")
    return getattr(fla, f"{mode}_{OPERATORS[variant]}")(**to_device(arguments | keywords, device))


def assert_matches(results, call):
    actual = {"out": results[0], "final_state": results[1]}
    assert_close(actual, reference(call), BOUND[results[0].dtype])


@modes
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("rows", [{"batch": 2}, {"lengths": [70, 1, 9]}], ids=["dense", "packed"])
def test_common_keywords(rows, mode, variant, dtype, device):
    call = make_call(variant, dtype, **rows, **SHAPE)
    assert_matches(call_fla(mode, variant, call, device), call)
    call["k"] = call["k"] * 4
    results = call_fla(mode, variant, call, device, scale=0.7, use_qk_l2norm_in_kernel=True)
    assert_matches(results, call | {"scale": 0.7, "l2_norm": True})
    del call["output_final_state"]
    assert call_fla(mode, variant, call, device)[1] is None


@modes
@gated
def test_state_v_first(mode, variant):
    call = make_call(variant, F32, **SHAPE, state_layout="vk")
    assert_matches(call_fla(mode, variant, call, state_v_first=True), call)
    with pytest.deprecated_call():
        assert_matches(call_fla(mode, variant, call, transpose_state_layout=True), call)


@modes
@pytest.mark.parametrize(
    "variant, bound", [("gdn", None), ("kda", None), ("kda", -5), ("gdn2", None), ("gdn2", -2)]
)
def test_gate_in_kernel(mode, variant, bound):
    call = make_call(variant, F32, **SHAPE)
    raw, a_log, dt_bias = (
        torch.randn_like(call["g"]),
        torch.randn(2),
        torch.randn(call["g"].shape[2:]),
    )
    rate = a_log.exp() if variant == "gdn" else a_log.exp()[:, None]
    keywords = {"A_log": a_log, "dt_bias": dt_bias.flatten()} | (
        {"lower_bound": bound} if bound else {}
    )
    for name, value in keywords.items():
        with pytest.raises(ValueError, match=f"^{name}: expected None without use_gate_in_kernel"):
            call_fla(mode, variant, call, **{name: value})
    g = bound * torch.sigmoid(rate * (raw + dt_bias)) if bound else -rate * softplus(raw + dt_bias)
    results = call_fla(mode, variant, call, g=raw, use_gate_in_kernel=True, **keywords)
    assert_matches(results, call | {"g": g})
    gate = fla.fused_gdn_gate if variant == "gdn" else fla.fused_kda_gate
    assert relative_error(gate(raw, **keywords), g) < BOUND[F32]
    assert gate(raw, **keywords, output_dtype=BF16).dtype == BF16


@pytest.mark.parametrize("variant", ["kda", "gdn2"])
def test_safe_gate_takes_a_bound_beside_an_activated_gate(variant):
    call = make_call(variant, F32, **SHAPE)
    assert_matches(call_fla("chunk", variant, call, safe_gate=True, lower_bound=-5.0), call)
    with pytest.raises(ValueError, match=r"^lower_bound: expected a number"):
        call_fla(
            "chunk", variant, call, safe_gate=True, use_gate_in_kernel=True, A_log=torch.ones(2)
        )


def test_the_bounded_gate_has_no_gradient_at_a_huge_rate():
    raw, a_log = torch.randn(5, 2, 8).requires_grad_(), torch.tensor([100.0, 0.0]).requires_grad_()
    fla.fused_kda_gate(raw, a_log, lower_bound=-5.0).sum().backward()
    assert a_log.grad[0] == 0 and not raw.grad[:, 0].any() and raw.grad[:, 1].all()


def test_aliases():
    assert fla.chunk_gdn is fla.chunk_gated_delta_rule
    assert fla.fused_recurrent_gdn is fla.fused_recurrent_gated_delta_rule
    assert fla.fused_chunk_delta_rule is fla.chunk_delta_rule


@modes
@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("negative", [False, True])
def test_beta_sigmoid_in_kernel(negative, mode, variant):
    call = make_call(variant, F32, **SHAPE)
    results = call_fla(
        mode, variant, call, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=negative
    )
    assert_matches(results, call | {"beta": (1 + negative) * call["beta"].sigmoid()})


def test_gk_adds_a_channel_decay():
    call, gk = make_call("gdn", F32, **SHAPE), make_call("kda", F32, **SHAPE)["g"]
    results = call_fla("fused_recurrent", "gdn", call, gk=gk)
    assert_matches(results, call | {"g": call["g"][..., None] + gk})
    assert_matches(call_fla("fused_recurrent", "gdn", call, g=None, gk=gk), call | {"g": gk})


def test_mixed_types():
    call = make_call("gdn", F32, **SHAPE)
    call |= {"v": call["v"].to(BF16), "g": call["g"].to(F16)}
    results = call_fla("fused_recurrent", "gdn", call)
    assert results[0].dtype == BF16
    assert_matches(results, call)


@gated
@pytest.mark.parametrize("rows", [{"batch": 2, "tokens": 130}, {"lengths": [64, 0, 130, 5]}])
def test_intermediate_states(rows, variant, device):
    call = make_call(variant, F16, **rows, **SHAPE)
    *results, states = call_fla("chunk", variant, call, device, return_intermediate_states=True)
    assert_matches(results, call)
    bounds = call.pop("cu_seqlens", None)
    expected = []
    for sequence, state in enumerate(call["initial_state"]):
        row, (begin, end) = (sequence, (0, 130)) if bounds is None else (0, bounds[sequence:][:2])
        for start in range(begin, end, 64):
            before = select_tokens(call, (slice(row, row + 1), slice(begin, start)))
            expected.append(reference(before | {"initial_state": state[None]})["final_state"])
    assert states.dtype == F16 and len(states) == len(call["q"])
    assert relative_error(states.flatten(0, 1), torch.cat(expected)) <= BOUND[F16]


@pytest.mark.parametrize(
    "mode, name, keywords",
    [
        ("fused_recurrent", "gv", {"gv": torch.zeros(1, 70, 2, 48)}),
        ("fused_recurrent", "beta", {"beta": torch.zeros(1, 70, 2, 48)}),
        ("chunk", "g", {"g": torch.zeros(1, 70, 2, 32)}),
        ("chunk", "head_first", {"head_first": True}),
        ("chunk", "cp_context", {"cp_context": object()}),
        ("chunk", "allow_neg_eigval", {"allow_neg_eigval": True}),
        ("chunk", "A_log", {"use_gate_in_kernel": True}),
        ("chunk", "A_log", {"use_gate_in_kernel": True, "A_log": torch.zeros(3)}),
        ("chunk", "cu_seqlens_cpu", {"cu_seqlens_cpu": torch.tensor([0, 70])}),
        ("chunk", "scale", {"scale": torch.tensor(0.5, requires_grad=True)}),
        ("fused_recurrent", "scale", {"scale": torch.tensor(0.5, requires_grad=True)}),
        ("fused_recurrent", "g", {"g": torch.zeros(1, 70, 1), "gk": torch.zeros(1, 70, 2, 32)}),
    ],
)
def test_refusals(mode, name, keywords):
    function = getattr(fla, f"{mode}_gated_delta_rule")
    with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
        function(**make_call(**SHAPE) | keywords)


@modes
def test_unknown_keywords_are_refused(mode, variant):
    with pytest.raises(TypeError, match="window"):
        call_fla(mode, variant, make_call(variant, **SHAPE), window=3)
