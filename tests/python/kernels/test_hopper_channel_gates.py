"""The Hopper prefill with per-channel gates, which runs blocks of 16 tokens."""

import pytest
import torch

import deltarule
from gpu_trace import Split, traced
from harness import (
    BF16,
    BOUND,
    F32,
    Backend,
    check,
    make_call,
    on,
    relative_error,
    to_device,
    unit,
    with_checkpoints,
)
from padding import check_inside_padding

pytestmark = [
    on([Backend("cuda", "sm90", "chunked")]),
    pytest.mark.parametrize("variant", ["kda", "gdn2"]),
]


def splits_of(backend, call, *bounds):
    assert deltarule.plan(**to_device(call, "cuda"), **backend.options).kernel == "sm90_chunked"
    with traced() as trace:
        check(backend, call, *bounds)
    return trace.splits


@pytest.mark.sanitizer
def test_a_chunk_may_end_at_any_token(variant, backend):
    call = make_call(variant, lengths=list(range(49, 114)), heads=(1, 1), l2_norm=True)
    assert Split.TOKEN_LOOP not in splits_of(backend, call)


@pytest.mark.parametrize("gate", [-0.0703, -1.0001e-7])
def test_a_state_that_is_not_written_decays_in_fp32(gate, variant, backend):
    call = make_call(variant, tokens=500, invariant=True)
    call["g"].fill_(gate)
    for name in {"beta", "w"} & call.keys():
        call[name].zero_()
    splits_of(backend, call, BOUND[BF16], 2e-5)


@pytest.mark.parametrize("gate", [-5.0, -9.3, -9.4, -17.0, -18.0, -1e5])
def test_constant_gates_around_the_floors(gate, variant, backend):
    call = make_call(variant, tokens=100)
    call["g"][..., ::3] = gate
    assert Split.TOKEN_LOOP not in splits_of(backend, call)


@pytest.mark.parametrize("first", [0, 1, 7, 8, 9])
def test_half_a_block_forgets_and_the_rest_remembers(first, variant, backend):
    call = make_call(variant, tokens=100)
    call["q"] = call["k"] = unit(torch.randn(128) + torch.randn(call["k"].shape)).to(BF16)
    call["g"][:, (torch.arange(100) - first) % 16 < 8] = -9.3
    assert Split.TOKEN_LOOP not in splits_of(backend, call)


def test_the_norm_takes_neighbouring_keys_of_any_length(variant, backend):
    call = make_call(variant, tokens=200, l2_norm=True)
    for name in "qk":
        lengths = 10 ** (4 * torch.rand(call[name].shape[:-1]) - 2)
        call[name] = (unit(call[name].float()) * lengths[..., None]).to(BF16)
    assert Split.TOKEN_LOOP not in splits_of(backend, call)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("activation", ["softplus", "bounded"])
def test_a_block_takes_each_heads_own_activation(activation, dtype, variant, backend):
    heads = 7
    call = make_call(variant, batch=32, tokens=70, heads=(1, heads), gate_activation=activation)
    call["g"] = torch.randn(call["g"].shape).to(dtype)
    call |= {"a_log": torch.randn(heads) / 2, "dt_bias": torch.randn(heads, 128) - 3}
    call |= {"gate_lower_bound": -5.0} if activation == "bounded" else {}
    assert Split.TOKEN_LOOP not in splits_of(backend, call)


@pytest.mark.parametrize("token, channel", [(0, 0), (31, 63), (40, 64), (63, 127), (69, 37)])
def test_one_growing_gate_sends_both_halves_to_the_token_loop(token, channel, variant, backend):
    call = make_call(variant)
    call["g"][0, token, 0, channel] = 1.5
    assert Split.TOKEN_LOOP in splits_of(backend, call)


def test_long_keys_that_make_the_system_grow_go_to_the_token_loop(variant, backend):
    call = make_call(variant, tokens=12)
    call["k"] = (6 * unit(torch.randn(128) + 0.3 * torch.randn(call["k"].shape))).to(BF16)
    assert Split.TOKEN_LOOP in splits_of(backend, call)


def test_queries_that_repeat_similar_keys(variant, backend):
    call = make_call(variant, tokens=500)
    call["q"] = call["k"] = unit(torch.randn(128) + 0.3 * torch.randn(call["k"].shape)).to(BF16)
    call["g"] /= 1000
    splits_of(backend, call, 8e-3)


@pytest.mark.parametrize("columns", [16, 64, 96, 272])
def test_other_counts_of_columns(columns, variant, backend):
    dims = (128, columns)
    call = make_call(variant, tokens=700, dims=dims, state_layout="vk", l2_norm=True)
    call["final_state"] = call["initial_state"]
    splits_of(backend, with_checkpoints(call, [100, 690]))
    splits_of(backend, make_call(variant, batch=70, dims=dims))
    splits = splits_of(backend, make_call(variant, tokens=5000, dims=dims, heads=(1, 1)))
    assert (Split.SEGMENTS in splits) == (columns <= 128)


@pytest.mark.sanitizer
@pytest.mark.parametrize("columns", [16, 64, 96, 272])
def test_columns_past_a_head_are_neither_read_nor_written(columns, variant, backend):
    call = make_call(variant, tokens=150, dims=(128, columns))
    check_inside_padding(backend, call, {"v", "w"} & call.keys(), (0, 128))


def test_tokens_too_far_apart_go_to_the_other_prefill(variant, backend):
    call = make_call(variant, tokens=2, heads=(1, 1))
    gates = torch.empty(2**29 + 128, device="cuda").as_strided((1, 2, 1, 128), (128, 2**29, 128, 1))
    expected = deltarule.gated_delta_rule(**call, algorithm="reference")
    call = to_device(call, "cuda") | {"g": gates.copy_(call["g"]), "algorithm": "chunked"}
    assert deltarule.plan(**call).kernel != "sm90_chunked"
    for actual, wanted in zip(deltarule.gated_delta_rule(**call), expected, strict=True):
        assert relative_error(actual, wanted) <= BOUND[BF16]
