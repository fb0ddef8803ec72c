"""Shapes and index data on which other kernels crash, hang or touch the wrong memory."""

import pytest
import torch

import deltarule
from deltarule import Fault
from harness import (
    BF16,
    BOUND,
    F32,
    GATED_VARIANTS,
    TOKEN_INPUTS,
    assert_close,
    check,
    make_call,
    offsets,
    poison,
    reference,
    relative_error,
    results_of,
    run,
    same_bits,
    select_tokens,
    to_device,
)

gated = pytest.mark.parametrize("variant", GATED_VARIANTS)
short_and_long = pytest.mark.parametrize("tokens", [1, 70])


@pytest.fixture
def _release_memory():
    yield
    torch.cuda.empty_cache()


def pooled_call(slots, tokens, **options):
    pool = torch.randn(5, 2, 128, 128) / 10
    call = make_call(batch=len(slots), tokens=tokens, initial_state=pool, final_state=pool)
    return call | {"read_slots": torch.tensor(slots), "faults": torch.zeros(1).int()} | options


@pytest.mark.sanitizer
@gated
def test_empty_sequences_keep_their_state(variant, backend):
    call = make_call(variant, lengths=[0, 70, 0, 1])
    state = check(backend, call)["final_state"]
    assert torch.equal(state[[0, 2]], call["initial_state"][[0, 2]])


@pytest.mark.sanitizer
@gated
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_rows_outside_every_sequence_are_zero(variant, dtype, backend):
    call = make_call(variant, dtype, lengths=[100, 100], cu_seqlens=torch.tensor([3, 50, 120]))
    clean = run(backend, call)
    for name in call.keys() & TOKEN_INPUTS:
        call[name][:, :3] = call[name][:, 120:] = float("nan")
    actual = check(backend, call)
    assert not actual["out"][:, :3].any() and not actual["out"][:, 120:].any()
    assert all(same_bits(actual[name], clean[name]) for name in clean)


@gated
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("packed", [False, True])
def test_nan_stays_in_its_sequence(packed, variant, dtype, backend):
    shape = {"lengths": [70, 70, 70]} if packed else {"batch": 3, "tokens": 70}
    call = make_call(variant, dtype, heads=(1, 1), **shape)
    clean = run(backend, call)
    for name in call.keys() & {*TOKEN_INPUTS, "initial_state"}:
        call[name].view(3, -1)[1] = float("nan")
    for name, actual in run(backend, call).items():
        assert same_bits(actual.view(3, -1)[::2], clean[name].view(3, -1)[::2])
        assert actual.view(3, -1)[1].isnan().all()


def test_memory_beside_the_results_is_left_alone(dtype, backend):
    out, state = poison(1, 200, 4, 136, dtype=dtype), poison(3, 4, 130, 136)
    call = to_device(make_call(dtype=dtype) | {"out": out, "final_state": state}, backend.device)
    buffers = call["out"], call["final_state"]
    call["out"], call["final_state"] = (
        buffers[0][:, 1:71, 1:3, :128],
        buffers[1][1:2, 1:3, :128, :128],
    )
    deltarule.gated_delta_rule(**call, **backend.options)
    for buffer, view in zip(buffers, (call["out"], call["final_state"]), strict=True):
        assert view.isfinite().all()
        assert buffer.isfinite().sum() == view.numel()


@pytest.mark.usefixtures("_release_memory")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("sequences, heads", [(2050, 32), (70_000, 1)])
def test_more_work_than_a_grid_axis_holds(sequences, heads, packed, backend):
    """Every sequence is one of ten, so the whole result is known from a small reference."""
    dims = (128, 128) if backend.device == "cuda" else (4, 4)
    ten = make_call(batch=10, tokens=2, heads=(heads, heads), dims=dims)
    ten["initial_state"] = ten["initial_state"].to(BF16)
    call = to_device(ten, backend.device)
    for name in call.keys() & {*TOKEN_INPUTS, "initial_state"}:
        call[name] = torch.cat([call[name]] * (sequences // 10))
        if packed and name != "initial_state":
            call[name] = call[name].flatten(0, 1)[None]
    if packed:
        call["cu_seqlens"] = offsets([2] * sequences).to(backend.device)
    call["final_state"] = call["initial_state"]
    results = deltarule.gated_delta_rule(**call, **backend.options)
    for actual, expected in zip(results, reference(ten).values(), strict=True):
        copies = actual.view(-1, *expected.shape)
        assert relative_error(copies[0], expected) <= BOUND[BF16]
        assert (copies == copies[0]).all()


@pytest.mark.usefixtures("_release_memory")
@short_and_long
def test_slot_4096_of_a_32_head_pool(tokens, backend):
    call = make_call(tokens=tokens, heads=(1, 32))
    call["initial_state"] = call["initial_state"].to(BF16)
    expected = reference(call)
    call = to_device(call, backend.device)
    pool = torch.empty(4097, 32, 128, 128, dtype=BF16, device=backend.device)
    pool[4096] = call["initial_state"][0]
    call |= {"initial_state": pool, "final_state": pool, "read_slots": [4096]}
    out, _ = deltarule.gated_delta_rule(**call, **backend.options)
    assert_close({"out": out, "final_state": pool[4096:]}, expected, BOUND[BF16])


@pytest.mark.usefixtures("_release_memory")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(axis, backend):
    call = make_call("gdn2", batch=3, heads=(3, 3))
    call["g"] = call["g"].to(BF16)
    expected = reference(call)
    call = to_device(call, backend.device) | {"out": poison(3, 70, 3, 128, dtype=BF16)}
    strides = list(call["v"].stride())
    strides[axis] = (2**31 // (call["v"].shape[axis] - 1) // 128 + 1) * 128
    span = 2**31 + 2**21
    inputs, outputs = (torch.empty(span, dtype=BF16, device=backend.device) for _ in range(2))
    for position, name in enumerate((*TOKEN_INPUTS, "out")):
        buffer = outputs if name == "out" else inputs
        view = buffer.as_strided(call[name].shape, strides, position * 2**17)
        call[name] = view.copy_(call[name])
    _, call["final_state"] = deltarule.gated_delta_rule(**call, **backend.options)
    assert_close(results_of(call), expected, BOUND[BF16])


@pytest.mark.sanitizer
@short_and_long
@pytest.mark.parametrize("slots, padding_slot", [([-1, 3], None), ([0, 3], 0), ([99, 3], 99)])
def test_padding_slots_touch_nothing(slots, padding_slot, tokens, backend):
    call = pooled_call(slots, tokens, padding_slot=padding_slot)
    actual = check(backend, call)
    assert not actual["out"][0].any() and actual["faults"] == 0
    changed = (actual["final_state"] != call["initial_state"]).flatten(1).any(1)
    assert changed.tolist() == [False, False, False, True, False]


@pytest.mark.sanitizer
@short_and_long
@pytest.mark.parametrize("name", ["read_slots", "write_slots"])
@pytest.mark.parametrize("slot", [5, 2**40])
def test_a_slot_past_the_pool_is_skipped_and_reported(slot, name, tokens, backend):
    call = pooled_call([1, 3], tokens) | {name: torch.tensor([slot, 3])}
    actual = check(backend, call)
    assert not actual["out"][0].any() and actual["faults"] == Fault.SLOT
    assert torch.equal(actual["final_state"][:3], call["initial_state"][:3])


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "cu_seqlens", [[0, 70, 60, 60], [0, 70, 2**31 - 1, 100], [0, 70, -5, 100], [0, 70, 101, 2**40]]
)
def test_bad_offsets_are_skipped_and_reported(cu_seqlens, backend):
    call = make_call(lengths=[70, 20, 10], faults=torch.zeros(1).int())
    expected = reference(call)
    actual = run(backend, call | {"cu_seqlens": torch.tensor(cu_seqlens)})
    assert actual["faults"] == Fault.CU_SEQLENS
    assert relative_error(actual["out"][:, :60], expected["out"][:, :60]) <= BOUND[BF16]
    assert relative_error(actual["final_state"][0], expected["final_state"][0]) <= BOUND[BF16]
    assert actual["final_state"][1].isnan().all()


@short_and_long
@pytest.mark.parametrize("flag_type", [torch.bool, torch.int32])
def test_a_recycled_slot_starts_from_zero(flag_type, tokens, backend):
    call = pooled_call([2, 4], tokens, has_initial_state=torch.tensor([0, 1]).to(flag_type))
    call["initial_state"][2] = float("nan")
    actual = check(backend, call)
    fresh = select_tokens(make_call(batch=2, tokens=tokens, state=False), slice(0, 1))
    assert relative_error(actual["out"][:1], reference(fresh)["out"]) <= BOUND[BF16]
    assert actual["final_state"].isfinite().all()
