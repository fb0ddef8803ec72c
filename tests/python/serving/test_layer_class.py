"""`deltarule.Layer` against one plain call on all of a sequence's tokens."""

import pytest
import torch

import deltarule
from harness import BOUND, F32, make_call, reference, relative_error, to_device

TOKENS = ("q", "k", "v", "g", "beta")


@pytest.mark.parametrize("logged", [False, True])
def test_prefill_decode_and_verify_continue_each_other(logged, device):
    settings = {"l2_norm": True, "state_layout": "vk", "gate_activation": "softplus"}
    call = make_call(
        dtype=F32, tokens=30, dims=(32, 48), state=False, a_log=-torch.ones(2), **settings
    )
    expected, placed = reference(call), to_device(call, device)
    pool = torch.full((8, 2, 48, 32), float("nan"), device=device)
    log = deltarule.new_log(pool, 8, state_layout="vk") if logged else None
    layer = deltarule.Layer(pool, log=log, a_log=placed["a_log"], **settings)

    def check(method, first, count, **arguments):
        out = method(*(placed[name][:, first : first + count] for name in TOKENS), **arguments)
        assert relative_error(out, expected["out"][:, first : first + count]) < BOUND[F32]

    saves = {"checkpoint_positions": [[16]], "checkpoint_slots": [[7]]}
    check(layer.prefill, 0, 20, slots=[2], has_initial_state=[False], **saves)
    check(layer.decode, 20, 1, slots=[2])
    slots = [2] if logged else [[2, 3, 4, 5]]
    check(layer.verify, 21, 4, slots=slots, accepted=[1])
    check(layer.verify, 23, 4, slots=slots, accepted=[2])
    layer.flush([2], accepted=[3])
    check(layer.prefill, 26, 4, slots=[2 if logged else 4])
    check(layer.prefill, 16, 14, slots=[7], write_slots=[0])
    assert relative_error(pool[:1], expected["final_state"]) < BOUND[F32]


def test_each_method_takes_only_its_own_arguments():
    with pytest.raises(TypeError, match=r"^read_slots: expected a keyword that a Layer binds"):
        deltarule.Layer(torch.zeros(1, 2, 8, 8), read_slots=[0])
    layer = deltarule.Layer(torch.zeros(1, 2, 8, 8))
    tokens = [make_call(tokens=1, dims=(8, 8))[name] for name in TOKENS]
    with pytest.raises(TypeError, match="parents"):
        layer.decode(*tokens, parents=[[-1]])
    with pytest.raises(ValueError, match=r"^accepted: expected"):
        layer.verify(*tokens, slots=[[0]])
