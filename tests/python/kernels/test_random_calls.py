"""Hypothesis draws shapes, strides, types and options; every back end must match the reference."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import (
    BF16,
    BOUND,
    DTYPES,
    F32,
    TOKEN_INPUTS,
    VARIANTS,
    make_call,
    poison,
    reference,
    relative_error,
    run,
)

one_of = st.sampled_from
LENGTHS = st.one_of(st.integers(0, 20), st.integers(60, 140))
DIMS = st.one_of(
    one_of([(128, 128), (64, 64), (96, 192)]), st.tuples(st.integers(1, 80), st.integers(1, 80))
)


def restrided(draw, tensor):
    """The same values with the leading axes in any order, padded, at any offset, amid NaN."""
    order = [*draw(st.permutations(range(3))), *range(3, tensor.dim())]
    padding, offset = draw(one_of([(0, 0), (8, 8), (1, 0), (0, 1), (3, 5)]))
    shape = [tensor.shape[axis] for axis in order]
    padded = torch.Size([*shape[:-1], shape[-1] + padding])
    buffer = poison(offset + padded.numel(), dtype=tensor.dtype)[offset:].view(padded)
    view = buffer[..., : shape[-1]].permute([order.index(axis) for axis in range(tensor.dim())])
    return view.copy_(tensor)


def draw_activations(draw, call):
    if draw(st.booleans()):
        call |= {"l2_norm": True, "q": call["q"] * 3, "k": call["k"] / 5}
    if draw(st.booleans()):
        call |= {"beta_activation": "sigmoid", "beta": call["beta"] * 6 - 3}
    if "g" in call and (activation := draw(one_of([None, "softplus", "bounded"]))):
        call |= {"gate_activation": activation, "g": call["g"] * 60}
        call["a_log"] = torch.randn(call["g"].shape[2]) / 2
        call["dt_bias"] = torch.randn(call["g"].shape[2:])
        call["gate_lower_bound"] = -5.0 if activation == "bounded" else None
    call["scale"] = draw(one_of([None, 1.0]))


def draw_states(draw, call):
    state = call["initial_state"] = call["initial_state"].to(draw(one_of([F32, F32, BF16])))
    kind = draw(one_of(["separate", "absent", "in_place", "pool"]))
    if kind == "absent":
        del call["initial_state"]
    elif kind == "in_place":
        call["final_state"] = state
    elif kind == "pool":
        sequences = len(state)
        call["initial_state"] = call["final_state"] = torch.cat([state, -state, state / 2])
        slots = draw(st.permutations(range(-1, 3 * sequences)))
        call["read_slots"] = torch.tensor(slots[:sequences])
        if draw(st.booleans()):
            call["write_slots"] = torch.tensor(slots[sequences : 2 * sequences]).int()
        call["has_initial_state"] = torch.tensor([draw(st.booleans()) for _ in state])


@st.composite
def calls(draw):
    seed = draw(st.integers(0, 1000))
    torch.default_generator.manual_seed(seed)
    qk_heads = draw(st.integers(1, 2))
    heads = (qk_heads, qk_heads * draw(st.integers(1, 2)))
    if draw(st.booleans()):
        rows = {"lengths": draw(st.lists(LENGTHS, min_size=1, max_size=3))}
    else:
        rows = {"batch": draw(st.integers(1, 2)), "tokens": draw(LENGTHS)}
    dtype = draw(one_of(DTYPES))
    call = make_call(
        draw(one_of(VARIANTS)),
        dtype,
        **rows,
        heads=heads,
        dims=draw(DIMS),
        gate_heads=draw(one_of(heads)),
        seed=seed,
        head_mapping=draw(one_of(["grouped", "tiled"])),
        state_layout=draw(one_of(["kv", "vk"])),
    )
    draw_activations(draw, call)
    draw_states(draw, call)
    for name in ("g", "beta", "w"):
        if name in call:
            call[name] = call[name].to(draw(one_of([F32, dtype])))
    call["out"] = poison(*call["v"].shape, dtype=dtype)
    if draw(st.booleans()):
        call |= {n: restrided(draw, call[n]) for n in (*TOKEN_INPUTS, "out") if n in call}
    return call


@settings(max_examples=60)
@given(call=calls())
def test_any_call_matches_the_reference(backend, call):
    actual, expected = run(backend, call), reference(call)
    for name, tensor in actual.items():
        bound = BOUND[BF16 if tensor.dtype == BF16 else call["q"].dtype]
        # A handful of elements can all cancel; they are then held to a typical result's size.
        floor = 0.1 * (call["scale"] or call["q"].shape[-1] ** -0.5) * (tensor.numel() < 64)
        assert relative_error(tensor, expected[name], floor) <= bound, name
