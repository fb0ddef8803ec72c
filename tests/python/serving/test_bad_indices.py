"""Bad indices: an error on the host, NaN and a later error on a GPU, and zeros with `faults`."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import deltarule
from deltarule import Fault
from gradient_harness import every_backward, fuse, make_case, run_backward
from harness import (
    BF16,
    BOUND,
    CPU,
    CUDA,
    CUDA_BACKENDS,
    F32,
    Backend,
    make_call,
    on,
    reference,
    relative_error,
    results_of,
    run,
    same_bits,
    select_tokens,
    to_device,
    with_poisoned_results,
)
from layer_harness import make_layer

REFERENCE = Backend("cpu", "best", "reference")
BACKENDS = [CPU, REFERENCE, CUDA, *CUDA_BACKENDS]
SLOTS = 8


def no_faults():
    return torch.zeros(1, dtype=torch.int32)


def pooled(length, dtype=BF16, sequences=3, **indices):
    """Packed sequences of one length, in slots 1, 2, 3 and so on of a pool."""
    call = make_call(dtype=dtype, lengths=[length] * sequences, state=False)
    del call["output_final_state"]
    pool = 0.1 * torch.randn(SLOTS, 2, 128, 128)
    call |= {"initial_state": pool, "final_state": pool, "read_slots": [1, 2, 3][:sequences]}
    if "checkpoint_slots" in indices:
        call["checkpoints"] = pool
    return {
        name: torch.tensor(x) if isinstance(x, list) else x for name, x in (call | indices).items()
    }


def bad_calls(length):
    """For each kind of fault: its indices, its bit, what the error says, and who is at fault."""
    n, none = length, [[-1]] * 3
    once = {"checkpoint_positions": [[1]] * 3}
    return {
        "past-the-end": (
            {"cu_seqlens": [0, n, 2 * n, 3 * n + 1]},
            Fault.CU_SEQLENS,
            "cu_seqlens",
            [2],
        ),
        "negative": ({"cu_seqlens": [-1, n, 2 * n, 3 * n]}, Fault.CU_SEQLENS, "cu_seqlens", [0]),
        "falling": ({"cu_seqlens": [0, n, 0, 3 * n]}, Fault.CU_SEQLENS, "cu_seqlens", [1, 2]),
        "huge": (
            {"cu_seqlens": [0, 2**32 + n, 2 * n, 3 * n]},
            Fault.CU_SEQLENS,
            "cu_seqlens",
            [0, 1],
        ),
        "read-slot": ({"read_slots": [1, SLOTS, 3]}, Fault.SLOT, "read_slots", [1]),
        "wrapped-slot": ({"read_slots": [1, 2**32 + 1, 3]}, Fault.SLOT, "read_slots", [1]),
        "write-slot": ({"write_slots": [1, 2, SLOTS]}, Fault.SLOT, "write_slots", [2]),
        "same-slot": ({"read_slots": [3, 2, 3]}, Fault.SLOT, "read_slots", [0, 2]),
        "written-and-read": (
            {"read_slots": [1, 1, 3], "write_slots": [1, 2, 3]},
            Fault.SLOT,
            "_slots",
            [0, 1],
        ),
        "checkpoint-slot": (
            once | {"checkpoint_slots": [[SLOTS], *none[1:]]},
            Fault.SLOT,
            "checkpoint_slots",
            [0],
        ),
        "checkpoint-in-use": (
            once | {"checkpoint_slots": [[3], *none[1:]]},
            Fault.SLOT,
            "_slots",
            [0, 2],
        ),
        "checkpoint-late": (
            {"checkpoint_positions": [[1], [n + 1], [1]], "checkpoint_slots": [[-1], [5], [-1]]},
            Fault.CHECKPOINT,
            "checkpoint_positions",
            [1],
        ),
    }


every_fault = pytest.mark.parametrize("kind", bad_calls(1))
every_length = pytest.mark.parametrize("length", [1, 3, 70])


def assert_only_those_are_skipped(results, call, length, faulty, filler):
    sound = [-1 if index in faulty else slot for index, slot in enumerate([1, 2, 3])]
    good = pooled(length, read_slots=sound)
    expected = reference(
        good | {"initial_state": call["initial_state"], "final_state": call["final_state"]}
    )
    for index in range(3):
        rows = (0, slice(index * length, (index + 1) * length))
        if index in faulty:
            assert same_bits(
                results["out"][rows].nan_to_num(7),
                torch.full_like(results["out"][rows], filler).nan_to_num(7),
            )
        else:
            assert relative_error(results["out"][rows], expected["out"][rows]) < BOUND[BF16]
    for slot in range(SLOTS):
        if slot in sound:
            assert (
                relative_error(results["final_state"][slot], expected["final_state"][slot])
                < BOUND[BF16]
            )
        else:
            assert same_bits(results["final_state"][slot], call["final_state"][slot])


def assert_next_call_raises(name):
    """It raises once, and has written nothing."""
    torch.cuda.synchronize()
    good = to_device(with_poisoned_results(make_call(tokens=1)), "cuda")
    with pytest.raises(ValueError, match=f"{name}.*entry .* earlier call"):
        deltarule.gated_delta_rule(**good)
    assert good["out"].isnan().all()
    assert deltarule.gated_delta_rule(**good)[0].isfinite().all()


@on(BACKENDS)
@every_fault
@every_length
def test_with_faults_the_sequence_is_skipped(length, kind, backend):
    indices, bit, _, faulty = bad_calls(length)[kind]
    call = pooled(length, **indices)
    results = run(backend, call | {"faults": no_faults()})
    assert results["faults"].item() == bit
    assert_only_those_are_skipped(results, call, length, faulty, 0.0)


@on([CPU, REFERENCE, CUDA])
@every_fault
@pytest.mark.parametrize("length", [1, 70])
def test_on_the_host_it_is_an_error_and_nothing_is_written(length, kind, backend):
    indices, _, name, faulty = bad_calls(length)[kind]
    call = with_poisoned_results(pooled(length, **indices))
    placed = to_device(call, backend.device)
    if backend.device == "cuda":
        placed |= indices  # as lists
    with pytest.raises(ValueError, match=rf"^\w*{name}: expected .*entry {faulty[0]}"):
        deltarule.gated_delta_rule(**placed, **backend.options)
    for result, tensor in results_of(placed).items():
        assert same_bits(tensor, call[result])


@on([CUDA, *CUDA_BACKENDS])
@every_fault
@every_length
def test_on_a_gpu_the_results_are_nan_and_the_next_call_raises(length, kind, backend):
    indices, _, name, faulty = bad_calls(length)[kind]
    call = pooled(length, **indices)
    results = run(backend, call | {"out": torch.ones_like(call["v"])})
    assert_next_call_raises(name)
    assert_only_those_are_skipped(results, call, length, faulty, float("nan"))


@on(BACKENDS)
@every_length
def test_a_returned_state_is_never_left_unwritten(length, backend):
    call = make_call(lengths=[length] * 2, faults=no_faults(), state_layout="vk", dims=(128, 64))
    call["cu_seqlens"][2] += 1
    results = run(backend, call)
    assert not results["final_state"][1].any()
    assert results["final_state"][0].isfinite().all()
    if backend.device == "cuda":
        ones = torch.ones_like(call["initial_state"])
        results = run(backend, call | {"faults": None, "final_state": ones})
        assert_next_call_raises("cu_seqlens")
        assert results["final_state"][1].isnan().all()


@on([CPU, CUDA])
def test_returned_token_states_are_never_left_unwritten(backend):
    call = make_call(lengths=[2, 3], faults=no_faults())
    results = run(backend, call | {"token_states": torch.ones(2, 2, 2, 128, 128)})
    assert results["faults"].item() == Fault.DRAFTS
    assert not results["token_states"][1].any()
    assert same_bits(results["token_states"][0, 1], results["final_state"][0])


@on(BACKENDS)
@every_length
@pytest.mark.parametrize("junk", [0, -1, 1, 2**31 - 1])
def test_padding_entries_are_never_faults(junk, length, backend):
    """Engines pad a captured batch with whatever their buffers hold."""
    n = length
    positions, saved = [[1], [junk], [junk], [1], [junk]], [[-1], [3], [SLOTS], [-1], [1]]
    call = pooled(
        length,
        cu_seqlens=[0, n, junk, 2 * n, 3 * n, junk],
        read_slots=[1, -1, 0, 3, 0],
        checkpoint_positions=positions,
        checkpoint_slots=saved,
    )
    for options in (
        {},
        {"checkpoints": None, "checkpoint_positions": None, "checkpoint_slots": None},
    ):
        results = run(backend, call | options | {"padding_slot": 0})
        assert_only_those_are_skipped(results, call, length, [1], 0.0)


@on([CPU, CUDA])
def test_a_padded_verify_may_accept_nothing(backend):
    call = make_call(batch=2, tokens=2, state=False)
    call |= {"token_states": torch.randn(4, 2, 128, 128), "padding_slot": 0}
    call |= {"token_slots": torch.tensor([[0, 0], [1, 2]]), "accepted": torch.tensor([0, 2])}
    results = run(backend, call | {"output_final_state": False})
    assert not results["out"][0].any()
    assert results["out"][1].isfinite().all()


@on(BACKENDS)
@every_length
def test_sharing_a_slot_without_writing_it_is_no_conflict(length, backend):
    shared = pooled(length, read_slots=[1, 1, 1], write_slots=[4, 5, 6])
    apart = pooled(length, read_slots=[1, 2, 3], write_slots=[2, 3, 1])
    apart["final_state"] = torch.zeros_like(apart["initial_state"])
    idle = pooled(length, cu_seqlens=[0, 3 * length, 3 * length, 3 * length], read_slots=[1, 1, 1])
    for call in (shared, apart, idle):
        results, expected = run(backend, call), reference(call)
        assert relative_error(results["final_state"], expected["final_state"]) < BOUND[BF16]
        assert not same_bits(results["final_state"], call["final_state"])


@on([CPU, CUDA])
@pytest.mark.parametrize("slots, conflicts", [([[1, 2], [3, 1]], True), ([[1, 2], [3, 4]], False)])
def test_conflicts_between_the_slots_of_drafts(slots, conflicts, backend):
    call = make_call(batch=2, tokens=2, state=False, faults=no_faults())
    call |= {"token_states": torch.randn(5, 2, 128, 128), "output_final_state": False}
    results = run(
        backend, call | {"token_slots": torch.tensor(slots), "accepted": torch.tensor([1, 1])}
    )
    assert results["faults"].item() == (Fault.SLOT if conflicts else 0)
    assert same_bits(results["token_states"], call["token_states"]) == conflicts


@on([CPU, CUDA])
@pytest.mark.parametrize("length", [1, 20])
def test_a_conflict_leaves_the_convolutions_history_alone(length, backend):
    call = pooled(length, read_slots=[3, 2, 3], l2_norm=True, faults=no_faults())
    call |= {"conv_weight": torch.randn(512, 4), "conv_state": torch.randn(SLOTS, 512, 3)}
    placed = to_device(call | {"norm_gate": torch.randn_like(call["v"])}, backend.device)
    out, _ = deltarule.gated_delta_rule(**placed)
    assert placed["faults"].item() == Fault.SLOT
    assert not out[0, :length].any()
    changed = (placed["conv_state"].cpu() != call["conv_state"]).flatten(1).any(1)
    assert changed.nonzero().tolist() == [[2]]


@on([CPU, CUDA])
@pytest.mark.parametrize("sequences, length", [(1024, 1), (1024, 20), (3000, 1), (3000, 20)])
def test_faults_far_apart_in_a_large_batch(sequences, length, backend):
    call = make_call(dtype=F32, lengths=[length] * sequences, heads=(1, 1), dims=(8, 8))
    call |= {"final_state": call["initial_state"], "faults": no_faults()}
    call["cu_seqlens"][1] = call["cu_seqlens"][-2]  # the first sequence covers nearly all others
    results = run(backend, call)
    assert results["faults"].item() == Fault.CU_SEQLENS
    assert same_bits(results["final_state"][1:-1], call["final_state"][1:-1])
    assert relative_error(results["out"], reference(call)["out"]) < 10 * BOUND[F32]
    if sequences <= 1024:
        call["cu_seqlens"][1] = length
        slots = torch.tensor([*range(sequences - 1), 0])
        results = run(backend, call | {"read_slots": slots})
        assert results["faults"].item() == Fault.SLOT
        assert same_bits(results["final_state"][0], call["final_state"][0])


@on([CPU, CUDA])
@pytest.mark.parametrize("way", ["decode", "drafts", "log", "layer"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_conflict_far_apart_in_a_dense_batch(dtype, way, backend):
    count, make = 300, make_layer if way == "layer" else make_call
    call = make(batch=count, tokens=3 if way == "drafts" else 1, heads=(1, 1), dims=(128, 32))
    call["final_state"] = call["initial_state"]
    if way == "log":
        call |= {"log": deltarule.new_log(call["final_state"], 1), "log_mode": "decode"}
    slots = torch.randperm(count).to(dtype)
    slots[-1] = slots[1]
    results = run(backend, call | {"read_slots": slots, "faults": no_faults()})
    assert results["faults"].item() == Fault.SLOT
    slots[[1, -1]] = -1
    padded = run(backend, call | {"read_slots": slots})
    assert padded["out"][0].any() and not padded["out"][1].any()
    assert all(same_bits(results[name], padded[name]) for name in ("out", "final_state"))


def expected_skips(bounds, reads, writes, tokens):
    """The rule, written plainly."""
    live = [n for n, pair in enumerate(zip(reads, writes, strict=True)) if min(pair) >= 0]
    formed = [n for n in live if 0 <= bounds[n] <= bounds[n + 1] <= tokens]
    sound = [n for n in formed if max(reads[n], writes[n]) < SLOTS]
    busy = [n for n in sound if bounds[n] < bounds[n + 1] or reads[n] != writes[n]]
    faulty = set(live) - set(sound)
    for one, other in itertools.permutations(busy, 2):
        if writes[one] in (reads[other], writes[other]):
            faulty |= {one, other}
    for early, late in itertools.combinations([n for n in formed if bounds[n] < bounds[n + 1]], 2):
        if bounds[late] < bounds[early + 1]:
            faulty.add(late)
    return [n for n in busy if n not in faulty], bool(faulty)


@on([CPU, CUDA, *CUDA_BACKENDS])
@settings(max_examples=40)
@given(data=st.data())
def test_any_indices_give_what_the_rule_says(data, backend):
    count, unit = data.draw(st.integers(1, 5)), data.draw(st.sampled_from([1, 9]))
    steps = data.draw(
        st.lists(st.sampled_from([1, 1, 1, 0, 2, -2]), min_size=count, max_size=count)
    )
    bounds = [unit * x for x in itertools.accumulate([0, *steps])]
    slots = st.lists(st.integers(-1, SLOTS), min_size=count, max_size=count)
    reads = data.draw(slots)
    writes = data.draw(st.just(reads) | slots)
    call = pooled(5 * unit, sequences=1, cu_seqlens=bounds, read_slots=reads)
    if writes is not reads:
        call["write_slots"] = torch.tensor(writes)
    results = run(backend, call | {"faults": no_faults()})

    computed, has_fault = expected_skips(bounds, reads, writes, 5 * unit)
    out, pool = torch.zeros_like(call["v"]).double(), call["final_state"].double()
    for n in computed:
        rows = (slice(None), slice(bounds[n], bounds[n + 1]))
        alone = {name: select_tokens(call, rows)[name] for name in ("q", "k", "v", "g", "beta")}
        start = call["initial_state"][reads[n]][None]
        expected = reference(alone | {"initial_state": start, "output_final_state": True})
        out[rows], pool[writes[n]] = expected["out"], expected["final_state"][0]
    assert bool(results["faults"].item()) == has_fault
    assert relative_error(results["out"], out) < BOUND[BF16]
    assert relative_error(results["final_state"], pool) < BOUND[BF16]


@every_backward
@pytest.mark.parametrize("bounds", [[0, 50, 101], [0, 60, 40, 100], [60, 40]], ids=str)
def test_gradients_under_bad_offsets(bounds, backend):
    case = fuse(make_case(lengths=[100] + [0] * (len(bounds) - 2)))
    case["cu_seqlens"] = torch.tensor(bounds)
    faulty = 0 if bounds[0] else 1
    rows = (0, slice(bounds[faulty] if faulty else 0, None))
    reported = [run_backward(backend, case | {"faults": no_faults()}) for _ in range(2)]
    for name, gradient in reported[0].items():
        assert same_bits(gradient, reported[1][name])
        assert gradient.isfinite().all()
    assert not reported[0]["k"][rows].any()
    assert not reported[0]["initial_state"][faulty:].any()
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=f"^cu_seqlens: .*entry {faulty}"):
            run_backward(backend, case)
        return
    poisoned = run_backward(backend, case)
    assert_next_call_raises("cu_seqlens")
    assert poisoned["k"][rows].isnan().all()
    assert poisoned["initial_state"][faulty:].isnan().all()
    assert poisoned["a_log"].isnan().all()
    assert same_bits(poisoned["k"][0, : rows[1].start], reported[0]["k"][0, : rows[1].start])


def test_faults_reach_the_backward_of_autograd(device):
    call = to_device(make_call(dtype=F32, lengths=[5, 5], faults=no_faults()), device)
    call["cu_seqlens"][2] = 11
    call["v"].requires_grad_()
    deltarule.gated_delta_rule(**call)[0].sum().backward()
    assert call["v"].grad[0, :5].any()
    assert not call["v"].grad[0, 5:].any()


def test_a_list_is_checked_in_a_call_that_needs_a_gradient(device):
    call = to_device(make_call(dtype=F32, lengths=[5, 5]), device)
    call["v"].requires_grad_()
    with pytest.raises(ValueError, match=r"^cu_seqlens: .*5 to 11 .*entry 1"):
        deltarule.gated_delta_rule(**call | {"cu_seqlens": [0, 5, 11]})


@on([CUDA])
def test_a_replayed_graph_raises_the_alarm_too(backend):
    call = to_device(with_poisoned_results(pooled(1)), backend.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        deltarule.gated_delta_rule(**call)
    call["read_slots"][1] = SLOTS
    graph.replay()
    assert_next_call_raises("read_slots")
    assert call["out"].isnan().any(-1).any(-1).tolist() == [[False, True, False]]
