"""Inputs on which other kernels lose accuracy. docs/numerics.md states these bounds."""

import functools

import pytest
import torch

import deltarule
from harness import (
    BF16,
    BOUND,
    CPU,
    CUDA,
    CUDA_BACKENDS,
    F16,
    F32,
    GATED_VARIANTS,
    HARD_BOUNDS,
    HARD_F32_BOUND,
    assert_close,
    check,
    make_call,
    on,
    reference,
    relative_error,
    run,
    select_tokens,
    to_device,
    unit,
)

gated = pytest.mark.parametrize("variant", GATED_VARIANTS)


def set_beta(call, value):
    for name in {"beta", "w"} & call.keys():
        call[name].fill_(value)


def similar_keys(call, noise, beta):
    direction = torch.randn(call["k"].shape[2:])
    call["k"] = unit(direction + noise * torch.randn(call["k"].shape)).to(call["k"].dtype)
    set_beta(call, beta)
    if "g" in call:
        call["g"] /= 1000


def long_memory(call):
    for name in {"g", "beta", "w"} & call.keys():
        call[name] /= 1000 if name == "g" else 50


# name: (tokens, edit)
TABLE = {
    "ordinary": (500, lambda call: None),
    "repeated_key": (500, lambda call: similar_keys(call, 0, 0.99)),
    "similar_keys": (500, lambda call: similar_keys(call, 0.3, 0.99)),
    "beta_1.9": (500, lambda call: similar_keys(call, 0.3, 1.9)),
    "long_memory": (2048, long_memory),
}


def bounds(variant, dtype, row="ordinary"):
    if dtype == F32:
        return HARD_F32_BOUND, HARD_F32_BOUND
    if (variant, row) == ("deltanet", "ordinary"):  # that row's tighter bounds assume its decay
        return BOUND[dtype], BOUND[dtype]
    return HARD_BOUNDS[row][variant in ("kda", "gdn2")]


@functools.lru_cache(maxsize=4)
def edited_case(edit, variant, dtype, tokens):
    """A call and its reference, shared by the back ends."""
    torch.default_generator.manual_seed(0)
    call = make_call(variant, dtype, tokens=tokens, heads=(1, 1), state=False)
    edit(call)
    return call, reference(call)


@pytest.mark.parametrize("row", TABLE)
def test_accuracy_table(row, variant, dtype, backend):
    tokens, edit = TABLE[row]
    call, expected = edited_case(edit, variant, dtype, tokens)
    assert_close(run(backend, call), expected, *bounds(variant, dtype, row))


def with_uneven_betas(row):
    def edit(call):
        TABLE[row][1](call)
        call["beta"] *= 1 - torch.rand(call["beta"].shape) / 2

    return edit


@on(CUDA_BACKENDS[1:])
@pytest.mark.parametrize("row", ["repeated_key", "similar_keys"])
def test_similar_keys_with_uneven_betas(row, dtype, backend):
    """With one beta throughout, T rounds alike whether beta scales the rows of A or its columns."""
    call, expected = edited_case(with_uneven_betas(row), "gdn", dtype, 500)
    assert_close(run(backend, call | {"invariant": True}), expected, *bounds("gdn", dtype, row))


@on([CUDA, *CUDA_BACKENDS[1:]])
@gated
@pytest.mark.parametrize("row", ["ordinary", "similar_keys", "long_memory"])
def test_sequences_long_enough_to_split(row, variant, backend):
    call, expected = edited_case(TABLE[row][1], variant, BF16, 8200)
    assert_close(run(backend, call), expected, *bounds(variant, BF16, row))


def sparse_resets(value):
    def edit(call):
        g = call["g"]
        g.masked_fill_(torch.rand(g.shape) < 0.03, value)
        g[:, [0, 63, 64, 130, 131]] = value
        if g.dim() == 4:
            g[..., 1::4], g[..., 2::16] = 0, value

    return edit


def huge_then_tiny(call):
    call["g"] /= 10
    call["g"][:, 1::64] = -3e4


def strong_decay(call):
    call["g"] *= 200


DECAYS = {
    "minus_30": sparse_resets(-30.0),
    "minus_1e6": sparse_resets(-1e6),
    "minus_inf": sparse_resets(float("-inf")),
    "huge_then_tiny": huge_then_tiny,
    "strong": strong_decay,
    "none": lambda call: call["g"].zero_(),
}


@gated
@pytest.mark.parametrize("decay", DECAYS)
def test_extreme_decay(decay, variant, dtype, backend):
    call, expected = edited_case(DECAYS[decay], variant, dtype, 200)
    assert_close(run(backend, call), expected, *bounds(variant, dtype))


@on(CUDA_BACKENDS[1:])
@gated
@pytest.mark.parametrize("case", [*TABLE, *DECAYS])
def test_the_kernels_of_full_batches(case, variant, dtype, backend):
    """One head alone gets others, but not in invariant mode."""
    tokens, edit = TABLE[case][:2] if case in TABLE else (200, DECAYS[case])
    call, expected = edited_case(edit, variant, dtype, tokens)
    limits = bounds(variant, dtype, case if case in TABLE else "ordinary")
    assert_close(run(backend, call | {"invariant": True}), expected, *limits)


@gated
def test_zero_keys_and_queries_under_the_l2_norm(variant, dtype, backend):
    call = make_call(variant, dtype, l2_norm=True)
    call["k"][:, [0, 5, 63, 64]] = 0
    call["q"][:, [1, 5, 69]] = 0
    out = check(backend, call, *bounds(variant, dtype))["out"]
    assert not out[:, [1, 5, 69]].any()


@gated
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("factor", [1e6, 1e-6])
def test_scaled_values(factor, variant, dtype, backend):
    call = make_call(variant, dtype, tokens=150, heads=(1, 1))
    scaled = {name: call[name] * factor for name in ("v", "initial_state")}
    check(backend, call | scaled, *bounds(variant, dtype))


@gated
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("channels", [slice(None), 5], ids=["row", "element"])
def test_an_outlier_spares_the_tokens_before_it(channels, variant, dtype, backend):
    call = make_call(variant, dtype, tokens=150, heads=(1, 1), state=False)
    call["v"][0, 125, 0, channels] *= 1e6
    actual, expected = run(backend, call), reference(call)
    out_bound, _ = bounds(variant, dtype)
    assert relative_error(actual["out"][:, 64:125], expected["out"][:, 64:125]) <= out_bound
    # One huge element makes the rest a sample of a few roundings, so the general bound applies.
    limits = bounds(variant, dtype) if channels != 5 else [max(BOUND[dtype], out_bound)]
    assert_close(actual, expected, *limits)


@gated
@pytest.mark.parametrize("source", ["initial_state", "accumulated"])
def test_fp16_with_a_state_past_its_range(source, variant, backend):
    call = make_call(variant, F16, tokens=200, heads=(1, 1), scale=1e-3)
    call["g"] /= 1000
    if source == "initial_state":
        call["initial_state"] *= 1e7
    else:
        similar_keys(call, 0.3, 0.99)
        call["k"] /= 10
        call["v"] = (5e4 + 1e3 * call["v"].float()).half()
    actual = check(backend, call, *bounds(variant, F16, "similar_keys"))
    assert actual["final_state"].abs().max() > 65504
    assert actual["out"].isfinite().all()


@gated
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_lengths_around_tile_edges(variant, dtype, backend):
    for tokens in (1, 15, 16, 17, 63, 64, 65, 129):
        check(backend, make_call(variant, dtype, tokens=tokens, heads=(1, 1), seed=tokens))


@gated
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("mistake", ["raw_gate", "alpha"])
def test_positive_gates_are_computed_as_written(mistake, variant, dtype, backend):
    call = make_call(variant, dtype, heads=(1, 1))
    call["g"] = torch.randn(call["g"].shape) / 2 if mistake == "raw_gate" else call["g"].exp() / 2
    # Growth amplifies the newest rounding errors as it does those of repeated keys.
    check(backend, call, *bounds(variant, dtype, "repeated_key"))


@gated
def test_overflowing_gates_complete(variant, backend):
    call = make_call(variant, batch=2, tokens=200, heads=(1, 1))
    call["g"][0] = 80
    out = run(backend, call)["out"]
    assert not out[0].isfinite().all()
    assert relative_error(out[1], reference(call)["out"][1]) <= BOUND[BF16]


def decode_in_place(call, device, rounds):
    """Feeds the call's tokens one at a time, `rounds` times over; returns the last round's."""
    call = to_device(call, device)
    state, out = call["initial_state"], torch.empty_like(call["v"])
    steps = [
        select_tokens(call, (slice(None), slice(token, token + 1)))
        | {"out": out[:, token : token + 1], "final_state": state}
        for token in range(out.shape[1])
    ]
    for _ in range(rounds):
        for step in steps:
            deltarule.gated_delta_rule(**step)
    return {"out": out, "final_state": state}


@on([CPU, CUDA])
@pytest.mark.parametrize("variant", ["gdn", "gdn2"])
def test_100000_decode_steps_do_not_drift(variant, backend):
    call = make_call(variant, F32, tokens=500, heads=(1, 1), dims=(64, 64))
    call["g"] /= 1000
    expected = {"final_state": call["initial_state"]}
    for _ in range(200):
        expected = reference(call | {"initial_state": expected["final_state"]})
    assert_close(decode_in_place(call, backend.device, 200), expected, BOUND[F32])


@on([CPU, CUDA])
def test_a_bf16_state_follows_a_reference_rounded_at_each_store(backend):
    call = make_call(dtype=F32, tokens=100, heads=(1, 1))
    state = call["initial_state"] = call["initial_state"].to(BF16)
    for token in range(100):
        step = select_tokens(call, (slice(None), slice(token, token + 1)))
        state = reference(step | {"initial_state": state})["final_state"].to(BF16)
    actual = decode_in_place(call, backend.device, 1)["final_state"]
    assert relative_error(actual, state) <= 1e-3
