"""Decode on a pool: each shape of call that has a GPU kernel of its own, and mixed batches."""

import pytest
import torch

from harness import BF16, CPU, CUDA, F32, GATED_VARIANTS, check, make_call, on, poison

pytestmark = [on([CPU, CUDA]), pytest.mark.parametrize("layout", ["kv", "vk"])]


def with_fused_gates(call):
    gate_shape = call["g"].shape[2:]
    return call | {
        "l2_norm": True,
        "beta_activation": "sigmoid",
        "gate_activation": "softplus",
        "a_log": torch.rand(gate_shape[0]) - 3,
        "dt_bias": torch.randn(gate_shape),
    }


def on_a_pool(call, dtype=F32):
    """The first sequence is padding, the second starts from zero, and the last is faulty."""
    pool, count = call["initial_state"].to(dtype), len(call["initial_state"])
    slots = torch.tensor([-1, *range(count - 2, 0, -1), count])
    pool[slots[1]] = float("nan")
    return call | {
        "initial_state": pool,
        "final_state": pool,
        "read_slots": slots,
        "has_initial_state": torch.arange(count) != 1,
        "faults": torch.zeros(1, dtype=torch.int32),
    }


@pytest.mark.parametrize("variant", GATED_VARIANTS)
@pytest.mark.parametrize("dims", [(128, 128), (68, 36)])
def test_one_token(dims, variant, dtype, layout, backend):
    call = make_call(variant, dtype, batch=4, tokens=1, dims=dims, state_layout=layout)
    check(backend, call | {"state_limit": 0.2})
    check(backend, on_a_pool(with_fused_gates(call), BF16 if dtype == BF16 else F32))


@pytest.mark.parametrize("variant", ["gdn", "gdn2"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_that_fetches_states_ahead(packed, variant, layout, backend):
    shape = {"lengths": [1, 1, 0, 2] * 5} if packed else {"batch": 20, "tokens": 1}
    call = make_call(variant, F32, heads=(16, 32), dims=(128, 104), state_layout=layout, **shape)
    check(backend, call)
    check(backend, on_a_pool(call))


@pytest.mark.parametrize("variant", GATED_VARIANTS)
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_decodes_and_prompts_in_one_call(checkpoints, dtype, variant, layout, backend):
    lengths = [1, 1, 130, 0, 8, 9, 1, 70, 1]
    call = on_a_pool(make_call(variant, dtype, lengths=lengths, state_layout=layout))
    if checkpoints:
        call |= {
            "checkpoints": poison(len(lengths), 2, 128, 128),
            "checkpoint_positions": torch.tensor([[1], [1], [64], [0], [5], [9], [1], [33], [1]]),
            "checkpoint_slots": torch.tensor([[0], [1], [2], [-1], [4], [5], [-1], [7], [8]]),
        }
    check(backend, call)
