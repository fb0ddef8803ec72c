"""Invariant mode, and resuming from a checkpoint."""

import itertools

import pytest
import torch

from harness import (
    BF16,
    CPU,
    CPU_BACKENDS,
    CUDA,
    CUDA_BACKENDS,
    F32,
    GATED_VARIANTS,
    check,
    make_call,
    on,
    poison,
    run,
    same_bits,
    select_tokens,
)

pytestmark = [
    on([CPU, *CPU_BACKENDS[:4], CUDA, *CUDA_BACKENDS]),
    pytest.mark.parametrize("variant", GATED_VARIANTS),
    pytest.mark.parametrize("dtype", [F32, BF16]),
]


def run_rows(backend, call, begin, end, state):
    """Some rows of the call's one batch entry, as a sequence of their own."""
    piece = select_tokens(call, (slice(None), slice(begin, end))) | {"initial_state": state}
    piece.pop("cu_seqlens", None)
    return run(backend, piece)


def test_a_sequence_has_the_same_bits_alone_or_in_any_batch(variant, dtype, backend):
    # Enough sequences to fill a GPU, where each alone would be split among its multiprocessors.
    lengths = [1, 130, 5, 0, 64, 2100, *[1] * 70] if backend.device == "cuda" else [1, 130, 5, 64]
    call = make_call(variant, dtype, lengths=lengths, invariant=True, l2_norm=True)
    together = run(backend, call)
    for index, (begin, end) in enumerate(itertools.pairwise(call["cu_seqlens"][:7].tolist())):
        alone = run_rows(backend, call, begin, end, call["initial_state"][index : index + 1])
        assert same_bits(alone["out"], together["out"][:, begin:end])
        assert same_bits(alone["final_state"][0], together["final_state"][index])


def test_a_prompt_has_the_same_bits_whole_or_cut_at_chunks(variant, dtype, backend):
    call = make_call(variant, dtype, tokens=257, invariant=True, l2_norm=True)
    whole, state = run(backend, call), call["initial_state"]
    for begin, end in itertools.pairwise([0, 64, 256, 257]):
        piece = run_rows(backend, call, begin, end, state)
        assert same_bits(piece["out"], whole["out"][:, begin:end])
        state = piece["final_state"]
    assert same_bits(state, whole["final_state"])


def test_resuming_from_a_checkpoint_equals_never_having_stopped(variant, dtype, backend):
    call = make_call(variant, dtype, tokens=130, invariant=True)
    saving = {
        "checkpoints": poison(2, 2, 128, 128),
        "checkpoint_positions": torch.tensor([[128]]),
        "checkpoint_slots": torch.tensor([[1]]),
    }
    whole = check(backend, call | saving)
    checkpoint = whole["checkpoints"][1:]
    assert not torch.equal(checkpoint, checkpoint.to(BF16).float())
    resumed = run_rows(backend, call, 128, 130, checkpoint)
    assert same_bits(resumed["out"], whole["out"][:, 128:])
    assert same_bits(resumed["final_state"], whole["final_state"])
    assert same_bits(run(backend, call)["out"], whole["out"])
