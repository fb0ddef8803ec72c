"""Bad indices through every drop-in: none hides one, trips over one, or makes one up."""

import pytest
import torch

from deltarule.compat import fla, sglang, tilegym, vllm
from engine_harness import (
    HV,
    SLOTS,
    K,
    V,
    activated,
    assert_results,
    expect,
    hide_values,
    kimi_packed_decode,
    kimi_recurrent,
    make_batch,
    packed_decode,
    sglang_prefill,
    sglang_update,
    vllm_prefill,
    vllm_update,
    walk,
)
from harness import BF16, BOUND, CUDA, relative_error, same_bits

# Each batch has three sequences, and the last is the faulty one.
DECODE, DRAFTS, PROMPTS = [1, 1, 1], [2, 2, 2], [70, 3, 66]
COLUMNS = [[1, 2], [3, 4], [5, 6]]


def buffer(x, *shape, dtype=torch.float32):
    """A tensor for the call to write, which an error on the host must leave as it is."""
    x.buffers.append(torch.full(shape, 7, dtype=dtype, device=x.q.device))
    return x.buffers[-1]


def vllm_decode(x, slots, accepted=None, **keywords):
    keywords["num_accepted_tokens"] = accepted and x.index(accepted)
    return vllm_update(x, ssm_state_indices=x.index(slots), **keywords)[0]


def vllm_apart(x, slots, accepted=None):
    return vllm_decode(x, slots, accepted, inplace_final_state=False)


def vllm_packed(x, slots):
    return packed_decode(vllm.fused_recurrent_gated_delta_rule_packed_decode, x, slots)


def vllm_checkpoint(x, offsets):
    states = buffer(x, 3, HV, V, K)
    return vllm_prefill(x, checkpoint_state=states, checkpoint_offsets=x.index(offsets))[0]


def sglang_packed(x, slots):
    gdn = sglang.fused_recurrent_gated_delta_rule_packed_decode
    return packed_decode(sglang.fused_recurrent_kda_packed_decode if x.kda else gdn, x, slots)


def sglang_verify(x, slots, rows, parents=None):
    return sglang_update(
        x,
        slots,
        disable_state_update=True,
        intermediate_states_buffer=buffer(x, 4, 2, HV, V, K),
        intermediate_state_indices=x.index(rows),
        retrieve_parent_token=parents and x.index(parents),
    )


def sglang_tracked(x, slots, chunks):
    keywords = {"track_state": buffer(x, 3, HV, V, K), "track_chunk_idx": x.index(chunks)}
    return sglang_prefill(x, slots, **keywords)[0]


def sglang_mapped(x, last_row, slots=(1, 3, 5)):
    rows, out = x.index([*range(138), last_row]), buffer(x, 1, 139, HV, V, dtype=BF16)
    sglang_prefill(x, slots, out=out, output_indices=rows)
    return out[:, :137] if last_row == 137 else out[:, :138]


def fla_prefill(x, **keywords):
    inputs = x.q, x.k, x.v, *activated(x)
    with torch.no_grad():
        return fla.chunk_gated_delta_rule(*inputs, cu_seqlens=x.cu_seqlens, **keywords)[0]


def tilegym_prefill(x):
    inputs = x.q, x.k, x.v, *activated(x)
    return tilegym.recurrent_gated_delta_rule(*inputs, cu_seqlens=x.cu_seqlens)[0]


def ending_at(end, call):
    def with_bad_offsets(x):
        x.cu_seqlens[-1] = end
        return call(x)

    return with_bad_offsets


PACKED_CALLS = {
    "fla": fla_prefill,
    "fla-states": lambda x: fla_prefill(x, return_intermediate_states=True),
    "tilegym": tilegym_prefill,
    "vllm": lambda x: vllm_decode(x, [1, 3, 5]),
    "vllm-prefill": lambda x: vllm_checkpoint(x, [64, 0, 64]),
    "sglang": lambda x: sglang_update(x, [1, 3, 5]),
    "sglang-prefill": lambda x: sglang_prefill(x, [1, 3, 5])[0],
    "sglang-tracked": lambda x: sglang_tracked(x, [1, 3, 5], [1, 0, 0]),
}
SLOT_CALLS = {
    "vllm": ("ssm_state_indices", DECODE, vllm_decode),
    "vllm-packed": ("ssm_state_indices", DECODE, vllm_packed),
    "kimi-kda": ("ssm_state_indices", DECODE, lambda x, slots: kimi_recurrent(x, slots)[0]),
    "kimi-kda-packed": ("state_indices", DECODE, lambda x, slots: kimi_packed_decode(x, slots)[0]),
    "sglang": ("initial_state_indices", DRAFTS, sglang_update),
    "sglang-packed": ("ssm_state_indices", DECODE, sglang_packed),
    "sglang-kda-packed": ("ssm_state_indices", DECODE, sglang_packed),
    "sglang-prefill": ("initial_state_indices", PROMPTS, lambda x, s: sglang_prefill(x, s)[0]),
    "sglang-kda-prefill": ("initial_state_indices", PROMPTS, lambda x, s: sglang_prefill(x, s)[0]),
    "sglang-tracked": (
        "initial_state_indices",
        PROMPTS,
        lambda x, s: sglang_tracked(x, s, [1, 0, 0]),
    ),
}
CASES = {
    f"{label}-{fault}": (name, lengths, lambda x, call=call, slots=slots: call(x, slots))
    for label, (name, lengths, call) in SLOT_CALLS.items()
    for fault, slots in {"past-the-pool": [1, 3, SLOTS], "conflict": [1, 5, 5]}.items()
}
CASES |= {
    f"{label}-offset-{end}": ("cu_seqlens", PROMPTS, ending_at(end, call))
    for label, call in PACKED_CALLS.items()
    for end in (2**31 - 1, 72)
}
CASES |= {
    f"{call.__name__}-accepted-{count}": (
        "num_accepted_tokens",
        DRAFTS,
        lambda x, call=call, count=count: call(x, COLUMNS, [1, 2, count]),
    )
    for call in (vllm_decode, vllm_apart)
    for count in (0, 3)
}
CASES |= {
    "vllm-draft-slot": (
        "ssm_state_indices",
        DRAFTS,
        lambda x: vllm_decode(x, [[1, 2], [3, 4], [5, SLOTS]], [1, 1, 1]),
    ),
    "vllm-draft-conflict": (
        "ssm_state_indices",
        DRAFTS,
        lambda x: vllm_decode(x, [[1, 2], [3, 6], [5, 6]]),
    ),
    "vllm-apart-slot": ("ssm_state_indices", DRAFTS, lambda x: vllm_apart(x, [1, 3, SLOTS])),
    "vllm-checkpoint": ("checkpoint_offsets", PROMPTS, lambda x: vllm_checkpoint(x, [64, 0, 67])),
    "sglang-track": ("track_chunk_idx", PROMPTS, lambda x: sglang_tracked(x, [1, 3, 5], [0, 0, 2])),
    "sglang-track-overflow": (
        "track_chunk_idx",
        PROMPTS,
        lambda x: sglang_tracked(x, [1, 3, 5], [0, 0, 2**26]),
    ),
    "sglang-row": (
        "intermediate_state_indices",
        DRAFTS,
        lambda x: sglang_verify(x, [1, 3, 5], [0, 1, 4]),
    ),
    "sglang-row-conflict": (
        "intermediate_state_indices",
        DRAFTS,
        lambda x: sglang_verify(x, [1, 3, 5], [0, 1, 1]),
    ),
    "sglang-parent": (
        "retrieve_parent_token",
        DRAFTS,
        lambda x: sglang_verify(x, [1, 3, 5], [0, 1, 2], [[-1, 0], [-1, 0], [-1, 1]]),
    ),
    "sglang-output-past": ("output_indices", PROMPTS, lambda x: sglang_mapped(x, 139)),
    "sglang-output-negative": ("output_indices", PROMPTS, lambda x: sglang_mapped(x, -1)),
    "sglang-output-twice": ("output_indices", PROMPTS, lambda x: sglang_mapped(x, 137)),
}


def batch(lengths, device, kda=False):
    x = make_batch(lengths, device, kda=kda)
    x.buffers = []
    return x


@pytest.mark.parametrize("case", CASES)
def test_on_the_host_the_error_names_the_entry_and_nothing_is_written(case):
    name, lengths, call = CASES[case]
    x = batch(lengths, "cpu", "kda" in case)
    before = x.pool.clone()
    with pytest.raises(ValueError, match=rf"^{name}\b.*: expected .* entry \d+"):
        call(x)
    assert same_bits(x.pool, before) and all((tensor == 7).all() for tensor in x.buffers)


@pytest.mark.parametrize("device", [CUDA.as_param("cuda")])
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu_the_results_are_nan_and_the_next_call_raises(case, device):
    _, lengths, call = CASES[case]
    x = batch(lengths, device, "kda" in case)
    before = x.pool.clone()
    out = call(x).flatten(0, 1)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"entry [12] of an earlier call"):
        vllm_decode(batch(DECODE, device), [1, 3, 5])
    first, last = (out[slice(*x.rows[sequence])] for sequence in (0, 2))
    assert not first.isnan().any()
    assert "offset" in case or last.isnan().all()  # bad offsets give their sequence no rows
    assert same_bits(x.pool[5], before[5])


@pytest.mark.parametrize(
    "case", [case for case in CASES if "output" in case or "apart-acc" in case]
)
def test_what_the_host_cannot_see_becomes_a_bad_slot_of_that_sequence(case, monkeypatch):
    hide_values(monkeypatch)
    _, lengths, call = CASES[case]
    with pytest.raises(ValueError, match=r"^\w+_state_indices: .* entry 2"):
        call(batch(lengths, "cpu"))


@pytest.mark.parametrize("device", [CUDA.as_param("cuda")])
def test_a_gpus_report_of_a_conflict_names_the_drop_ins_argument(device):
    x = batch(DECODE, device)
    vllm_decode(x, [1, 5, 5])
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"^ssm_state_indices: expected no slot"):
        vllm_decode(x, [1, 3, 5])


def test_errors_give_no_advice_on_arguments_that_the_drop_in_lacks():
    with pytest.raises(ValueError, match=r"^num_accepted_tokens: [^()]*, got 3 in entry 2$"):
        vllm_decode(batch(DRAFTS, "cpu"), COLUMNS, [1, 2, 3])


def test_a_chunk_that_the_batch_lacks_is_refused_or_nan(monkeypatch):
    x = batch(PROMPTS, "cpu")
    states = sglang_prefill(x, [1, 3, 5])[1].squeeze(0)
    with pytest.raises(ValueError, match=r"^index: .*5 in entry 1"):
        states[x.index([1, 5])]
    hide_values(monkeypatch)
    read = states[x.index([1, 5, -6])]
    assert not read[0].isnan().any() and read[1:].isnan().all()


FIRST_ONLY = [1, None, None]
NO_FAULTS = {
    "vllm-null-blocks": (DECODE, lambda x: vllm_decode(x, [1, 0, 0]), [1]),
    "vllm-packed-null-blocks": (DECODE, lambda x: vllm_packed(x, [1, 0, -1]), [1]),
    "vllm-padded-drafts": (
        DRAFTS,
        lambda x: vllm_decode(x, [[1, 2], [0, 0], [0, 0]], [1, 0, 9]),
        [1, 2],
    ),
    "vllm-apart-padded": (DRAFTS, lambda x: vllm_apart(x, [[1, 2], [0, 0], [0, 0]], [1, 0, 9]), []),
    "vllm-unused-columns": (DECODE, lambda x: vllm_decode(x, [[1, SLOTS], [0, 1], [0, 1]]), [1]),
    "sglang-scratch-slot": (DRAFTS, lambda x: sglang_update(x, [1, 0, 0]), [1]),
    "sglang-packed-scratch-slot": (DECODE, lambda x: sglang_packed(x, [1, 0, 0]), [1]),
    "sglang-prefill-scratch-slot": (PROMPTS, lambda x: sglang_prefill(x, [1, 0, 0])[0], [1]),
    "sglang-padded-rows": (DRAFTS, lambda x: sglang_verify(x, [1, -1, -1], [0, 0, 9]), []),
    "sglang-padded-track": (PROMPTS, lambda x: sglang_tracked(x, [1, -1, -1], [1, 9, 0]), [1]),
}


@pytest.mark.parametrize("case", NO_FAULTS)
def test_padding_is_never_a_fault(case, device):
    lengths, call, stores = NO_FAULTS[case]
    x = batch(lengths, device)
    expected = expect(x, FIRST_ONLY, [stores, [], []])
    assert_results(x, call(x), expected)


@pytest.mark.parametrize("last_row", [0, 139])
def test_a_padding_token_may_have_any_output_row(last_row, device):
    x = batch(PROMPTS, device)
    outputs, _ = expect(x, [1, 3, None], [[1], [3], []])
    out = sglang_mapped(x, last_row, [1, 3, -1])
    assert relative_error(out[0], outputs[:138]) < BOUND[BF16]


def test_sglangs_dummy_drafts_may_share_the_scratch_slot_and_row(device):
    x = batch(DRAFTS, device)
    expected = expect(x, [1, 0, 0], [[], [], []])
    assert_results(x, sglang_verify(x, [1, 0, 0], [0, 3, 3]), expected)
    assert relative_error(x.buffers[0][0], walk(x, 0, x.pool[1])[1]) < BOUND[BF16]


def test_a_row_of_another_buffer_does_not_conflict_with_the_slot_of_that_number(device):
    x = batch(PROMPTS, device)
    expected = expect(x, [2, 0, 1], [[2], [0], [1]])
    assert_results(x, sglang_tracked(x, [2, 0, 1], [1, -1, 1]), expected)
    x = batch(DRAFTS, device)
    expected = expect(x, [3, 2, 1], [[], [], []])
    assert_results(x, vllm_apart(x, [3, 2, 1]), expected)
