"""Every argument of a forward call, on every back end, against the reference."""

import pytest
import torch

from harness import (
    BF16,
    BOUND,
    CPU,
    CUDA,
    F16,
    F32,
    GATED_VARIANTS,
    TOKEN_INPUTS,
    check,
    make_call,
    offsets,
    on,
    poison,
    relative_error,
    run,
    select_tokens,
)

gated = pytest.mark.parametrize("variant", GATED_VARIANTS)
scalar_and_channel = pytest.mark.parametrize("variant", ["gdn", "gdn2"])
narrow_and_wide = pytest.mark.parametrize("dtype", [F32, BF16])
layouts = pytest.mark.parametrize("layout", ["kv", "vk"])


@pytest.mark.sanitizer
def test_variants_and_types(variant, dtype, backend):
    check(backend, make_call(variant, dtype, batch=2))


@layouts
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (96, 192), (128, 256), (256, 256)])
@gated
def test_tuned_sizes(dims, layout, variant, backend):
    check(backend, make_call(variant, heads=(1, 1), dims=dims, state_layout=layout))


@narrow_and_wide
@scalar_and_channel
@pytest.mark.parametrize(
    "dims, layout",
    [
        ((1, 1), "kv"),
        ((3, 130), "vk"),
        ((100, 7), "kv"),
        ((33, 65), "vk"),
        ((512, 24), "vk"),
        ((40, 512), "kv"),
    ],
)
def test_odd_sizes(dims, layout, variant, dtype, backend):
    check(backend, make_call(variant, dtype, dims=dims, state_layout=layout))


@narrow_and_wide
def test_largest_size(dtype, backend):
    check(backend, make_call("gdn2", dtype, tokens=20, heads=(1, 1), dims=(512, 512)))


@pytest.mark.parametrize("shape", [{"batch": 0}, {"tokens": 0}, {"heads": (0, 0)}, {"lengths": []}])
def test_nothing_to_do(shape, backend):
    call = make_call(**shape)
    assert torch.equal(check(backend, call)["final_state"], call["initial_state"])


@gated
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_gates_in_the_input_type(variant, dtype, backend):
    call = make_call(variant, dtype)
    check(backend, call | {name: call[name].to(dtype) for name in ("g", "beta")})


@pytest.mark.parametrize("wide", ["beta", "w"])
def test_gates_of_mixed_types(wide, backend):
    call = make_call("gdn2")
    check(backend, call | {"g": call["g"].to(BF16), wide: call[wide].float()})


@pytest.mark.parametrize("variant, absent", [("gdn", "beta"), ("kda", "beta"), ("gdn2", "g")])
def test_absent_gates(variant, absent, backend):
    check(backend, make_call(variant) | {absent: None})


def test_channel_gates_with_a_scalar_decay(backend):
    check(backend, make_call("gdn2") | {"g": make_call("gdn")["g"]})


@gated
@pytest.mark.parametrize("mapping", ["grouped", "tiled"])
@pytest.mark.parametrize("gate_heads", [2, 6])
def test_head_mappings(variant, mapping, gate_heads, backend):
    call = make_call(variant, tokens=20, heads=(2, 6), gate_heads=gate_heads, head_mapping=mapping)
    check(backend, call)


def head_major(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def token_major(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def inside_poison(tensor, before, after):
    """The same values in a wider buffer of NaN, as a slice of a fused projection would be."""
    rows = tensor.flatten(2)
    buffer = poison(
        rows.shape[0], rows.shape[1] + 2, before + rows.shape[2] + after, dtype=tensor.dtype
    )
    view = buffer[:, 1:-1, before : before + rows.shape[2]]
    return view.copy_(rows).unflatten(2, tensor.shape[2:])


VIEWS = {
    "head_major": head_major,
    "token_major": token_major,
    "aligned_slice": lambda tensor: inside_poison(tensor, 64, 192),
    "unaligned_slice": lambda tensor: inside_poison(tensor, 1, 2),
}


@pytest.mark.sanitizer
@narrow_and_wide
@scalar_and_channel
@pytest.mark.parametrize("view", VIEWS)
def test_strided_views(view, variant, dtype, backend):
    call = make_call(variant, dtype, batch=2)
    call["out"] = poison(*call["v"].shape, dtype=dtype)
    call["final_state"] = poison(*call["initial_state"].shape)
    names = (*TOKEN_INPUTS, "out", "initial_state", "final_state")
    check(backend, call | {name: VIEWS[view](call[name]) for name in names if name in call})


@scalar_and_channel
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_broadcast_inputs(axis, variant, backend):
    call = make_call(variant, batch=2, heads=(2, 2))
    for name in ("q", "v", "g", "beta", "w", "initial_state"):
        if name in call:
            call[name] = call[name].narrow(axis, 0, 1).expand(call[name].shape)
    check(backend, call)


@pytest.mark.sanitizer
@gated
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_packed_batches(variant, index_type, backend):
    lengths = [5, 130, 1, 64]
    check(backend, make_call(variant, lengths=lengths, cu_seqlens=offsets(lengths, index_type)))


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("reads, writes", [(False, False), (False, True), (True, False)])
def test_absent_states(reads, writes, tokens, backend):
    check(backend, make_call(tokens=tokens, state=reads, output_final_state=writes))


@pytest.mark.sanitizer
@layouts
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("state_type", [F32, BF16])
def test_state_in_place(state_type, tokens, layout, backend):
    call = make_call(batch=2, tokens=tokens, state_layout=layout)
    state = call["initial_state"].to(state_type)
    check(backend, call | {"initial_state": state, "final_state": state})


@pytest.mark.parametrize("read_type, write_type", [(F32, BF16), (BF16, F32)])
def test_states_of_mixed_types(read_type, write_type, backend):
    call = make_call(dtype=F32)
    state = call["initial_state"].to(read_type)
    final_state = poison(*state.shape, dtype=write_type)
    check(backend, call | {"initial_state": state, "final_state": final_state})


@pytest.mark.sanitizer
@layouts
@pytest.mark.parametrize("lengths", [[1, 1, 1], [70, 1, 9]])
def test_strided_pool_with_read_and_write_slots(lengths, layout, backend):
    pool = inside_poison(torch.randn(7, 2, 128, 128) / 10, 0, 64)
    slots = {"read_slots": torch.tensor([5, 0, 2]), "write_slots": torch.tensor([1, 0, 6]).int()}
    call = make_call(lengths=lengths, state_layout=layout, initial_state=pool, final_state=pool)
    written = check(backend, call | slots)["final_state"]
    assert torch.equal(written[2:6], pool[2:6])


@gated
@narrow_and_wide
def test_l2_norm(variant, dtype, backend):
    call = make_call(variant, dtype, l2_norm=True)
    sizes = torch.logspace(-3, 2, 70)[torch.randperm(70), None, None].to(dtype)
    check(backend, call | {"q": call["q"] * sizes.flip(0), "k": call["k"] * sizes})


@gated
@narrow_and_wide
@pytest.mark.parametrize("activation", ["softplus", "bounded"])
def test_gate_activations(activation, variant, dtype, backend):
    call = make_call(variant, dtype, gate_activation=activation)
    call["g"] = (3 * torch.randn(call["g"].shape)).to(dtype)
    call["g"][0, 7], call["g"][0, 9] = 100, -100
    call["a_log"] = torch.tensor([-2.0, 0.5], dtype=dtype)
    call["dt_bias"] = torch.randn(call["g"].shape[2:]) - 2
    if activation == "bounded":
        call["gate_lower_bound"] = -5.0
    check(backend, call)


@pytest.mark.parametrize("given", [(), ("a_log",), ("dt_bias",)])
def test_gate_parameters_are_optional(given, backend):
    call = make_call("kda", gate_activation="softplus")
    check(backend, call | {"g": call["g"] * 50} | {name: torch.randn(2) for name in given})


@gated
@pytest.mark.parametrize("activation", ["sigmoid", "double_sigmoid"])
def test_beta_activations(activation, variant, backend):
    call = make_call(variant, beta_activation=activation)
    call["beta"] = 3 * torch.randn_like(call["beta"])
    call["beta"][0, 7], call["beta"][0, 9] = 100, -100
    check(backend, call)


@pytest.mark.parametrize("scale", [1.0, -0.3, 0.0])
def test_scale(scale, backend):
    check(backend, make_call(scale=scale))


@gated
def test_gate_cap(variant, backend):
    call = make_call(variant, F32, gate_cap=-0.02)
    check(backend, call | {"g": call["g"] + 0.04})


@on([CPU, CUDA])
@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize("limit", [0.25, 1e6])
def test_state_limit(limit, tokens, backend):
    state = check(backend, make_call(dtype=F32, tokens=tokens, state_limit=limit))["final_state"]
    assert state.abs().max() <= limit


@on([CPU, CUDA])
@layouts
@pytest.mark.parametrize(
    "shape, slots",
    [((2, 4), None), ((5, 4), [3, -1]), ((9,), [[8, 1, -1, 0], [2, 5, 7, 3]])],
    ids=["dense", "slot_per_sequence", "slot_per_token"],
)
def test_token_states(shape, slots, layout, backend):
    call = make_call("kda", lengths=[4, 3], state_layout=layout)
    call["token_states"] = poison(*shape, 2, 128, 128)
    check(backend, call | {"token_slots": None if slots is None else torch.tensor(slots)})


@pytest.mark.sanitizer
@layouts
def test_checkpoints(layout, backend):
    call = make_call(lengths=[130, 70], state_layout=layout, checkpoints=poison(6, 2, 128, 128))
    call["checkpoint_positions"] = torch.tensor([[1, 64, 130], [37, 0, 69]])
    call["checkpoint_slots"] = torch.tensor([[4, 0, 2], [5, -1, 1]])
    check(backend, call)


@gated
def test_a_prompt_in_pieces_continues_from_its_state(variant, backend):
    call = make_call(variant, F32, tokens=100)
    whole = run(backend, call)
    state = call["initial_state"]
    for rows in (slice(0, 77), slice(77, 78), slice(78, 100)):
        results = run(backend, select_tokens(call, (slice(None), rows)) | {"initial_state": state})
        state = results["final_state"]
        assert relative_error(results["out"], whole["out"][:, rows]) < BOUND[F32]
    assert relative_error(state, whole["final_state"]) < BOUND[F32]
