"""The convolution's history is checkpointed and rolled back together with the state."""

import pytest
import torch

import deltarule
from harness import BF16, BOUND, F32, poison, relative_error, select_tokens, to_device
from layer_harness import expected_layer, make_layer, run_layer, without
from serving_harness import chain, on_each_isa, path_to

TOKENS = ("q", "k", "v", "g", "beta")
TREE = [-1, 0, 0, 2, -1]
DRAFTS = len(TREE)


def rows_of(call, rows):
    index = (slice(None), rows)
    return select_tokens(call, index) | {"norm_gate": call["norm_gate"][index]}


def assert_state(state, history, expected, dtype=F32):
    assert relative_error(state, expected["final_state"][0]) < BOUND[dtype]
    assert torch.equal(history.cpu().double(), expected["conv_state"][0])


@on_each_isa
@pytest.mark.parametrize("own_pool", [False, True])
@pytest.mark.parametrize(
    "dtype, variant, positions",
    [(F32, "gdn", [1]), (F32, "gdn", [2, 5]), (BF16, "gdn", [1, 64, 130]), (BF16, "kda", [3, 130])],
)
def test_checkpoints_save_the_history(dtype, variant, positions, own_pool, backend):
    alone = make_layer(variant, dtype, tokens=positions[-1], history=3)
    count = len(positions)
    call = alone | {"checkpoint_positions": [positions], "checkpoint_slots": [[3, 1, 2][:count]]}
    states, histories = (
        poison(4, *call[name].shape[1:]) for name in ("initial_state", "conv_state")
    )
    if own_pool:
        call |= {"checkpoints": states, "conv_checkpoints": histories}
    else:
        states[0], histories[0] = call["initial_state"][0], call["conv_state"][0]
        call |= dict.fromkeys(("initial_state", "final_state", "checkpoints"), states)
        call |= {"conv_state": histories, "read_slots": [0]}
    actual = run_layer(backend, call)
    assert relative_error(actual["out"], expected_layer(alone)["out"]) < BOUND[dtype]
    for position, slot in zip(positions, call["checkpoint_slots"][0], strict=True):
        saved = (
            actual["checkpoints"][slot],
            actual.get("conv_checkpoints", actual["conv_state"])[slot],
        )
        assert_state(*saved, expected_layer(rows_of(alone, slice(position))), dtype)


def histories_for(form, first):
    """A pool of 8 whose slot 2 starts from `first`, and the view of each slot's first history."""
    channels = len(first)
    if form in ("wide", "unfolded"):
        pool = first.new_full((8, 2 + DRAFTS, channels), torch.nan).mT
        front = pool[..., :3]
        pool = pool if form == "wide" else pool.unfold(2, 3, 1).transpose(1, 2)
    else:
        pool = first.new_full((8, DRAFTS, channels, 3), torch.nan)
        front = pool[:, 0]
        pool = pool if form == "apart" else front
    front[2] = first
    return pool, front


def serving_layer(call, form, logged, device):
    placed = to_device(call, device)
    pool = torch.full((8, *call["initial_state"].shape[1:]), torch.nan, device=device)
    pool[2] = placed["initial_state"][0]
    histories, front = histories_for(form, placed["conv_state"][0])
    settings = without(placed, *TOKENS, "norm_gate", "initial_state", "output_final_state")
    settings |= {"conv_state": histories, "log": deltarule.new_log(pool, 8) if logged else None}
    layer = deltarule.Layer(pool, **settings)

    def step(method, rows, **arguments):
        own = rows_of(placed, rows)
        return getattr(layer, method)(
            *(own[name] for name in TOKENS), norm_gate=own["norm_gate"], **arguments
        )

    return layer, front, step


@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize(
    "form, logged, parents",
    [
        *((form, logged, None) for form in ("wide", "unfolded") for logged in (False, True)),
        *(("apart", logged, TREE) for logged in (False, True)),
        *(("by slot", False, parents) for parents in (None, TREE)),
    ],
)
def test_drafts_roll_back(form, logged, parents, variant, device):
    call = make_layer(variant, F32, tokens=40, history=3, heads=(2, 4), dims=(128, 32))
    _, _, step = serving_layer(call, form, logged, device)
    slots = [2] if logged else [[2, 0, 7, 4, 5]]
    kept, first, accepted = [], 0, 1
    for count, chosen in [(5, 4), (5, 1), (3, 3), (1, 1), (5, 5), (5, 2), (2, 2)]:
        tree = (parents or chain(DRAFTS))[:count]
        rows = slice(first, first + count)
        out = step("verify", rows, slots=slots, accepted=[accepted], parents=parents and [tree])
        for token in range(count):
            path = kept + [first + draft for draft in path_to(token, tree)]
            expected = expected_layer(rows_of(call, path))["out"][0, -1]
            assert relative_error(out[0, token], expected) < BOUND[F32]
        kept += [first + draft for draft in path_to(chosen - 1, tree)]
        first, accepted = first + count, chosen


@pytest.mark.parametrize("method", ["flush", "decode", "prefill"])
@pytest.mark.parametrize("form", ["wide", "apart"])
def test_any_call_takes_up_the_accepted_history(form, method, device):
    call = make_layer(dtype=F32, tokens=45, history=3)
    layer, front, step = serving_layer(call, form, True, device)
    step("verify", slice(5), slots=[2], accepted=[1])
    later = list(range(5, {"flush": 5, "decode": 6, "prefill": 45}[method]))
    if later:
        step(method, later, slots=[2], accepted=[3])
    layer.flush([2], accepted=None if later else [3])
    assert_state(layer.state[2], front[2], expected_layer(rows_of(call, [0, 1, 2, *later])))


def test_a_flush_cannot_leave_the_history_behind():
    call = make_layer(dtype=F32, tokens=5, history=3, dims=(8, 8))
    layer, _, step = serving_layer(call, "wide", True, "cpu")
    step("verify", slice(5), slots=[2], accepted=[1])
    log = layer._settings["log"]
    with pytest.raises(ValueError, match=r"^conv_state: expected the one that holds"):
        deltarule.flush_log(layer.state, log, [2], accepted=[3])


@on_each_isa
@pytest.mark.parametrize("parents", [chain(DRAFTS), TREE])
def test_a_side_buffer_gets_each_history(parents, backend):
    call = without(make_layer(dtype=F32, tokens=DRAFTS, history=3), "output_final_state")
    side = {
        "token_states": poison(3, DRAFTS, *call["initial_state"].shape[1:]),
        "conv_token_states": poison(3, DRAFTS, *call["conv_state"].shape[1:]),
    }
    tree = {"parents": [parents]} if parents == TREE else {}
    actual = run_layer(backend, call | side | tree | {"token_slots": [1]})
    assert torch.equal(actual["conv_state"], call["conv_state"])
    assert actual["conv_token_states"][[0, 2]].isnan().all()
    for token in range(DRAFTS):
        saved = (actual[name][1, token] for name in side)
        assert_state(*saved, expected_layer(rows_of(call, path_to(token, parents))))


@pytest.mark.parametrize(
    "form, logged, arguments, message",
    [
        ("by slot", True, {}, "a history for each of 5 drafts"),
        ("by slot", True, {"cu_seqlens": [0, 5]}, "room for a history after each draft"),
        ("wide", True, {"parents": [TREE]}, "without overlap for a tree"),
        ("unfolded", False, {"parents": [TREE]}, "without overlap for a tree"),
    ],
)
def test_histories_that_do_not_fit_are_refused(form, logged, arguments, message):
    call = make_layer(dtype=F32, tokens=5, history=3, dims=(8, 8))
    _, front, step = serving_layer(call, form, logged, "cpu")
    with pytest.raises(ValueError, match=f"^conv_state: expected .*{message}"):
        step(
            "verify",
            slice(5),
            slots=[2] if logged else [[2, 0, 7, 4, 5]],
            accepted=[1],
            **arguments,
        )
    assert torch.equal(front[2], call["conv_state"][0])
