"""The Hopper prefill's scheduler starts from a glance at the indices, before they are final."""

import pytest
import torch

import deltarule
from deltarule import Fault
from gpu_trace import Split, traced
from harness import (
    BF16,
    BOUND,
    Backend,
    assert_close,
    check,
    make_call,
    offsets,
    on,
    reference,
    results_of,
    to_device,
    with_poisoned_results,
)

pytestmark = on([Backend("cuda", "sm90"), Backend("cuda", "sm90", "chunked")])


def pooled(lengths, slots=None, **shape):
    """In place, in slots that fall."""
    call = make_call(lengths=lengths, **shape)
    slots = torch.arange(len(lengths)).flip(0) if slots is None else torch.tensor(slots)
    pool = call["initial_state"].new_zeros(slots.max() + 1, *call["initial_state"].shape[1:])
    pool[slots] = call["initial_state"]
    return call | {
        "initial_state": pool,
        "final_state": pool,
        "read_slots": slots,
        "faults": torch.zeros(1, dtype=torch.int32),
    }


@pytest.mark.parametrize("sequences, screens", [(5, 0), (256, 0), (257, 1), (1024, 1)])
def test_one_kernel_screens_and_schedules_up_to_256(sequences, screens, backend):
    lengths = [(700, 1, 130, 0, 20)[n % 5] if n < 40 else n % 13 for n in range(sequences)]
    call = pooled(lengths, heads=(1, 1 + 200 // sequences), dims=(32, 128))
    with traced() as trace:
        check(backend, call)
    assert trace.launched("schedule_batch") == 1
    assert trace.launched("screen_kernel") == screens


@pytest.mark.sanitizer
@pytest.mark.parametrize("heads", [2, 40])
@pytest.mark.parametrize("first, last", [(0, 500), (0, 430), (7, 430)])
@pytest.mark.parametrize("padding", [0, 30])
def test_padding_entries_and_rows_beside_the_prompts(padding, first, last, heads, backend):
    call = pooled([100] * 5, heads=(1, heads))
    call["cu_seqlens"] = torch.tensor([first, 200, 200 + padding, 300, last, last])
    call["read_slots"][[1, 4]] = -1
    call["has_initial_state"] = torch.tensor([True, True, False, True, True])
    assert not check(backend, call)["out"][:, last:].any()


def test_slots_that_differ_only_in_their_high_bits_do_not_conflict(backend):
    call = pooled([90, 200, 70], [3, 4099, 8195], heads=(1, 1), dims=(16, 16))
    assert check(backend, call)["faults"].item() == 0


@pytest.mark.sanitizer
@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("fault", [Fault.SLOT, Fault.CU_SEQLENS])
@pytest.mark.parametrize("heads, split", [(2, Split.SEGMENTS), (24, Split.STREAM_K)])
def test_a_sequence_that_is_scheduled_and_then_skipped(heads, split, fault, variant, backend):
    unit = 4800 // heads + 600
    call = pooled([unit, unit, unit // 2, unit, 100], variant=variant, heads=(1, heads))
    if fault == Fault.SLOT:
        call["read_slots"][3] = call["read_slots"][1]
    else:  # the fourth starts within the second
        call["cu_seqlens"][3] = unit + 1
    with traced() as trace:
        assert check(backend, call)["faults"].item() == fault
    assert split in trace.splits


@pytest.mark.parametrize("stale", [-1, 250, 2**31 - 1])
@pytest.mark.parametrize("lengths, heads", [([300, 200, 500], 48), ([4000, 100], 2), ([300], 2)])
def test_offsets_that_the_kernel_just_before_writes(lengths, heads, stale, backend):
    """A long prefill lets the next call start at once, and its last store is the first offset."""
    earlier = to_device(make_call(tokens=8192, heads=(1, 1), state=False, invariant=True), "cuda")
    earlier["v"].zero_()
    entries = 128 * 128
    memory = torch.cat([torch.zeros(entries - 1, dtype=torch.int32), offsets(lengths)]).cuda()
    earlier["final_state"] = memory[:entries].view(torch.float32).view(1, 1, 128, 128)
    call = make_call(lengths=lengths, heads=(1, heads))
    placed = to_device(with_poisoned_results(call), "cuda") | {"cu_seqlens": memory[entries - 1 :]}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        deltarule.gated_delta_rule(**earlier)
        deltarule.gated_delta_rule(**placed, **backend.options)
    memory[entries - 1] = stale
    graph.replay()
    assert_close(results_of(placed), reference(call), BOUND[BF16])


@pytest.mark.parametrize("heads, prompts", [(2, [3000, 900]), (40, [1500, 200])])
def test_calls_in_a_graph_share_a_workspace(heads, prompts, backend):
    """Kernels that wait for nothing must still see this call's tables, and not the last one's."""
    layouts = [1] * 30 + prompts, prompts + [1] * 30, [sum(prompts) // 30] * 30 + [20, 0]
    call = make_call(lengths=layouts[0], heads=(1, heads))
    call = to_device(call, "cuda") | backend.options
    size = deltarule.plan(**call).workspace_bytes
    call["workspace"] = torch.empty(size, dtype=torch.uint8, device="cuda")
    calls = [call | {"cu_seqlens": offsets(lengths).cuda()} for lengths in layouts]
    expected = []
    for one in calls:
        expected.append(deltarule.gated_delta_rule(**one))
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [deltarule.gated_delta_rule(**one) for one in calls * 3]
    graph.replay()
    for actual, alone in zip(results, expected * 3, strict=True):
        assert all(map(torch.equal, actual, alone))
