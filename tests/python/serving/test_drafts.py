"""Speculative verify with snapshots and with a log, and deferred decode."""

import pytest
import torch

import deltarule
from deltarule import Fault
from harness import (
    BF16,
    BOUND,
    CPU,
    CUDA,
    F32,
    make_call,
    on,
    poison,
    reference,
    relative_error,
    run,
    same_bits,
    select_tokens,
    to_device,
)
from serving_harness import advance, chain, grow_tree, on_each_isa, path_to

TREE = [-1, 0, 0, 1, -1, 4, 2, 2, 7, 3, 9, 5, 0, 12, 8, 14]
LAYOUTS = pytest.mark.parametrize("layout", ["kv", "vk"])


class LoggedPool:
    """A pool and its log on a back end's device."""

    def __init__(self, backend, states, capacity, layout="kv"):
        self.backend, self.layout = backend, layout
        self.states = states.to(backend.device, copy=True)
        self.log = deltarule.new_log(self.states, capacity, state_layout=layout)
        self.faults = torch.zeros(1, dtype=torch.int32, device=backend.device)

    def run(self, call, **options):
        call = call | {"out": poison(*call["v"].shape, dtype=call["v"].dtype)} | options
        own = {"initial_state": self.states, "final_state": self.states, "faults": self.faults}
        call = to_device(call, self.backend.device) | own | self.backend.options
        return deltarule.gated_delta_rule(**call, log=self.log)[0].cpu()

    def flush(self, *slots, **options):
        deltarule.flush_log(
            self.states, self.log, *slots, state_layout=self.layout, faults=self.faults, **options
        )
        return self.states.cpu()


@on_each_isa
@LAYOUTS
def test_a_tree_with_a_state_per_token(layout, variant, backend):
    trees = [TREE, chain(16)]
    call = make_call(variant, F32, batch=2, tokens=16, state_layout=layout, l2_norm=True)
    snapshots = poison(2, 16, 2, 128, 128)
    results = run(backend, call | {"parents": torch.tensor(trees), "token_states": snapshots})
    for batch, parents in enumerate(trees):
        outputs, states = grow_tree(call, batch, 0, parents, call["initial_state"][batch])
        assert relative_error(results["out"][batch], outputs) < BOUND[F32]
        assert relative_error(results["token_states"][batch], torch.stack(states)) < BOUND[F32]
        assert same_bits(results["final_state"][batch], results["token_states"][batch, -1])


@on_each_isa
@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("slot_per_token", [True, False])
def test_snapshots_continue_from_the_accepted_draft(slot_per_token, tokens, backend):
    call = make_call(dtype=F32, batch=3, tokens=tokens, dims=(32, 48), state=False)
    accepted, snapshots = [1, 4, 2], torch.randn(3, 4, 2, 32, 48)
    starts = torch.stack([snapshots[index, count - 1] for index, count in enumerate(accepted)])
    expected = reference(call | {"initial_state": starts, "token_states": snapshots})
    options = {"token_states": snapshots, "accepted": accepted}
    if slot_per_token:
        slots = torch.arange(12).view(3, 4)
        options |= {"token_states": snapshots.flatten(0, 1), "token_slots": slots}
    for name, actual in run(backend, call | options).items():
        assert relative_error(actual.view_as(expected[name]), expected[name]) < BOUND[F32]


@on_each_isa
@pytest.mark.parametrize("accepted", [0, -1, 5, 2**40])
def test_a_bad_count_of_accepted_snapshots_is_reported(accepted, backend):
    call = make_call(dtype=F32, batch=2, tokens=4, dims=(32, 32), state=False)
    snapshots, faults = torch.randn(2, 4, 2, 32, 32), torch.zeros(1, dtype=torch.int32)
    options = {"token_states": snapshots, "accepted": [accepted, 2], "faults": faults}
    results = run(backend, call | options)
    assert results["faults"].item() == Fault.ACCEPTED
    assert not results["out"][0].any()
    assert same_bits(results["token_states"][0], snapshots[0])
    expected, _ = advance(call, 1, range(4), snapshots[1, 1])
    assert relative_error(results["out"][1], expected) < BOUND[F32]


def verify_in_rounds(backend, rounds, capacity, layout, bound=BOUND[F32], **shape):
    """Each round is a tree and the draft that is then accepted."""
    expected = make_call(tokens=1, state_layout=layout, **shape)["initial_state"][0]
    pool = LoggedPool(backend, torch.stack([poison(*expected.shape), expected]), capacity, layout)
    accepted = None
    for seed, (parents, last) in enumerate(rounds):
        call = make_call(tokens=len(parents), state_layout=layout, seed=seed, l2_norm=True, **shape)
        tree = None if parents == chain(len(parents)) else [parents]
        out = pool.run(call, read_slots=[1], parents=tree, accepted=accepted)
        assert relative_error(out[0], grow_tree(call, 0, 0, parents, expected)[0]) < bound
        _, expected = advance(call, 0, path_to(last, parents), expected)
        accepted = [last + 1]
    states = pool.flush([1], accepted=accepted)
    assert relative_error(states[1], expected) < BOUND[F32]
    assert states[0].isnan().all()
    assert pool.faults.item() == 0


@on_each_isa
@LAYOUTS
def test_a_log_commits_the_accepted_drafts(layout, variant, backend):
    rounds = [(chain(4), 2), (chain(16), 15), (TREE, 15), (chain(1), 0), (TREE[:5], 4)]
    rounds += [(chain(3), 0), (TREE[:4], 1), (TREE, 10)]
    verify_in_rounds(backend, rounds, 16, layout, BOUND[BF16], variant=variant, dtype=BF16)


@on_each_isa
@LAYOUTS
@pytest.mark.parametrize(
    "dims", [(1, 1), (7, 33), (64, 64), (96, 192), (99, 9), (201, 9), (256, 40), (512, 130)]
)
def test_a_log_at_any_size(dims, layout, backend):
    rounds = [(chain(2), 1), (TREE[:4], 2), (chain(4), 2)]
    verify_in_rounds(backend, rounds, 4, layout, variant="gdn2", dtype=F32, dims=dims)


@on_each_isa
def test_the_largest_log(backend):
    rounds = [(chain(32), 31), (chain(31), 30), (chain(1), 0), ([-1] * 32, 31), (chain(32), 31)]
    verify_in_rounds(backend, rounds, 32, "kv", variant="kda", dtype=F32, dims=(32, 32))


@on([CPU, CUDA])
@LAYOUTS
def test_deferred_decode_writes_every_few_tokens_and_keeps_the_bits(layout, variant, backend):
    call = make_call(variant, batch=2, tokens=11, state_layout=layout, l2_norm=True, invariant=True)
    plain = run(backend, call | {"algorithm": "recurrent"})
    pool, writes = LoggedPool(backend, call["initial_state"], 4, layout), []
    for token in range(11):
        before = pool.states.clone()
        step = (slice(None), slice(token, token + 1))
        out = pool.run(select_tokens(call, step), log_mode="decode")
        assert same_bits(out, plain["out"][step])
        writes += [] if torch.equal(before, pool.states) else [token]
    assert writes == [3, 7]
    assert same_bits(pool.flush(), plain["final_state"])
    assert same_bits(pool.flush(), plain["final_state"])


@on([CPU, CUDA])
@LAYOUTS
@pytest.mark.parametrize("mode", ["verify", "decode"])
def test_logs_of_every_length_in_a_batch_large_enough_to_prefetch(mode, layout, backend):
    count, steps = 36, 6
    call = make_call("kda", F32, batch=count, tokens=steps, heads=(16, 16), state_layout=layout)
    expected = reference(call)
    slots = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    pool = LoggedPool(backend, call["initial_state"][slots.argsort()], steps + 2, layout)
    options = {"log_mode": mode, "accepted": [1] * count}
    rows = torch.arange(count)
    for step in range(2 * steps - 1):
        tokens = step - rows % steps  # the sequences start at different steps
        active = (tokens >= 0) & (tokens < steps)
        chosen = (rows[:, None], tokens.clamp(0, steps - 1)[:, None])
        out = pool.run(select_tokens(call, chosen), read_slots=slots.where(active, -1), **options)
        assert relative_error(out[active], expected["out"][chosen][active]) < BOUND[F32]
    states = pool.flush(accepted=options["accepted"])
    assert relative_error(states[slots], expected["final_state"]) < BOUND[F32]
    assert pool.faults.item() == 0


@on([CUDA])
@LAYOUTS
@pytest.mark.parametrize("tokens, dims", [(2, (128, 128)), (9, (64, 264)), (2, (256, 68))], ids=str)
def test_snapshots_of_a_batch_large_enough_for_wide_blocks(tokens, dims, layout, backend):
    call = make_call(
        dtype=F32, batch=33, tokens=tokens, heads=(8, 16), dims=dims, state_layout=layout
    )
    call["token_states"] = poison(33, tokens, *call["initial_state"].shape[1:])
    expected = reference(call)
    for name, actual in run(backend, call).items():
        assert relative_error(actual, expected[name]) < BOUND[F32]


@on_each_isa
@pytest.mark.parametrize("capacity", [4, 8])
def test_a_step_with_no_drafts_continues_from_the_accepted_state(capacity, backend):
    call = make_call(dtype=F32, tokens=5)
    pool = LoggedPool(backend, call["initial_state"], capacity)
    pool.run(select_tokens(call, (slice(None), slice(4))))
    out = pool.run(select_tokens(call, (slice(None), slice(4, 5))), log_mode="decode", accepted=[2])
    outputs, state = advance(call, 0, [0, 1, 4], call["initial_state"][0])
    assert relative_error(out[0], outputs[2:]) < BOUND[F32]
    assert relative_error(pool.flush()[0], state) < BOUND[F32]


@on_each_isa
def test_a_bf16_pool_is_rounded_only_when_it_is_written(backend):
    call = make_call(dtype=F32, tokens=4)
    start = call["initial_state"].to(BF16)
    pool = LoggedPool(backend, start, 4)
    steps = [select_tokens(call, (slice(None), [token])) for token in range(4)]
    out = torch.cat([pool.run(step, log_mode="decode") for step in steps], dim=1)
    outputs, state = advance(call, 0, range(4), start[0])
    assert relative_error(out[0], outputs) < BOUND[F32]
    assert relative_error(pool.flush()[0], state.to(BF16)) < 2e-4  # a few ties round the other way


@on_each_isa
@pytest.mark.parametrize("mode", ["verify", "decode"])
def test_a_recycled_slot_forgets_its_state_and_its_log(mode, backend):
    call = make_call(dtype=F32, tokens=1, dims=(32, 32))
    pool = LoggedPool(backend, poison(1, 2, 32, 32), 4)
    pool.log.fill_(float("nan"))
    out = pool.run(call, log_mode=mode, has_initial_state=[0])
    outputs, state = advance(call, 0, [0], torch.zeros(2, 32, 32))
    assert relative_error(out[0], outputs) < BOUND[F32]
    assert relative_error(pool.flush(accepted=[1])[0], state) < BOUND[F32]


@on_each_isa
@pytest.mark.parametrize(
    "options, fault",
    [
        ({"accepted": [0, 1]}, Fault.ACCEPTED),
        ({"accepted": [4, 1]}, Fault.ACCEPTED),
        ({"parents": [[-1, 1, 0, 0], chain(4)]}, Fault.DRAFTS),
        ({"parents": [[-1, 0, -2, 0], chain(4)]}, Fault.DRAFTS),
        ({"cu_seqlens": [0, 5, 6], "parents": [chain(5)] * 2}, Fault.DRAFTS),
        ({"read_slots": [2, 1]}, Fault.SLOT),
        ({"read_slots": [-1, 1]}, 0),
        ({"corrupt": 1e9}, Fault.DRAFTS),
        ({"corrupt": -1.0}, Fault.DRAFTS),
    ],
    ids=str,
)
def test_a_faulty_sequence_is_skipped_and_reported(options, fault, backend):
    call = make_call(dtype=F32, lengths=[3, 3], dims=(32, 32))
    pool = LoggedPool(backend, call["initial_state"], 4)
    pool.run(call)
    options = {"accepted": [1, 1]} | options
    if "corrupt" in options:
        pool.log[0] = options.pop("corrupt")
    states, log = pool.states.clone(), pool.log.clone()
    out = pool.run(call, **options)
    assert pool.faults.item() == fault
    assert not out[0, :3].any()
    assert same_bits(pool.states[0], states[0])
    assert same_bits(pool.log[0], log[0])
    rows = range(options.get("cu_seqlens", [0, 3])[1], 6)
    expected, _ = advance(call, 0, [3, *rows], call["initial_state"][1])
    assert relative_error(out[0, rows], expected[1:]) < BOUND[F32]


@on_each_isa
def test_drafts_are_never_dropped_for_want_of_a_count(backend):
    call = make_call(dtype=F32, tokens=3, dims=(32, 32))
    pool = LoggedPool(backend, call["initial_state"], 4)
    pool.run(call)
    pool.flush()
    assert pool.faults.item() == Fault.ACCEPTED
    assert relative_error(pool.flush(accepted=[3]), reference(call)["final_state"]) < BOUND[F32]


@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (96, 192), (256, 256)])
@pytest.mark.parametrize("drafts", [1, 4, 16])
def test_a_log_is_under_a_tenth_of_the_snapshots(drafts, dims):
    pool = torch.empty(3, 2, *dims)
    assert deltarule.new_log(pool, drafts).nbytes < drafts * pool.nbytes / 10


@pytest.mark.parametrize("variant", ["gdn", "kda"])
def test_a_log_does_not_drift_over_100000_tokens(variant, device):
    total, drafts = 100_000, 16
    call = make_call(variant, F32, tokens=total + drafts, heads=(1, 1), dims=(32, 32))
    call["g"] /= 1000
    start = call.pop("initial_state")
    on_device, pool = to_device(call, device), start.to(device, copy=True)
    options = {"initial_state": pool, "final_state": pool, "log": deltarule.new_log(pool, drafts)}
    counts = torch.arange(drafts + 1, device=device)[:, None]
    done = accepted = 0
    while done < total:
        window = select_tokens(on_device, (slice(None), slice(done, done + drafts)))
        deltarule.gated_delta_rule(**window, **options, accepted=counts[accepted])
        accepted = min(drafts - done % 7, total - done)
        done += accepted
    deltarule.flush_log(pool, options["log"], accepted=counts[accepted])
    _, expected = advance(call, 0, range(total), start[0])
    assert relative_error(pool[0], expected) < BOUND[F32]


POOL = torch.zeros(2, 2, 8, 8)
LOG = deltarule.new_log(POOL, 4)
LOGGED = {"initial_state": POOL, "final_state": POOL, "log": LOG}
SHORT_LOG = deltarule.new_log(POOL.clone(), 2)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"log": LOG, "initial_state": None, "output_final_state": False}, "log: .*a pool"),
        (LOGGED | {"log": LOG[..., :-4]}, "log: expected a last axis"),
        (LOGGED | {"log": LOG[:1]}, "log: expected shape"),
        (LOGGED | {"log": torch.zeros(LOG.numel() + 1)[1:].view_as(LOG)}, "log: .*aligned"),
        (LOGGED | {"log": SHORT_LOG, "parents": [chain(3)] * 2}, "log: .*tree.*capacity"),
        (LOGGED | {"write_slots": [0, 1], "parents": [chain(3)] * 2}, "log: .*tree.*write_slots"),
        (LOGGED | {"log_mode": "decode", "parents": [chain(3)] * 2}, "parents: not supported"),
        (LOGGED | {"log_mode": "prefill"}, "log_mode: expected"),
        ({"algorithm": "chunked", "parents": [chain(3)] * 2}, "algorithm: "),
        ({"algorithm": "reference", "parents": [chain(3)] * 2}, "algorithm: "),
        (LOGGED | {"accepted": [1]}, "accepted: expected shape"),
        ({"accepted": [1, 1]}, "accepted: .*log or token_states"),
        ({"accepted": [1, 1], "token_states": torch.zeros(2, 3, 2, 8, 8)}, "initial_state: "),
        ({"parents": [chain(2)] * 2}, "parents: expected D of at least T=3"),
        ({"parents": [chain(33)] * 2}, "parents: expected D of at most 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        deltarule.gated_delta_rule(**make_call(batch=2, tokens=3, dims=(8, 8)) | options)
    assert not POOL.any()
    assert not LOG.any()


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: deltarule.new_log(POOL, 0), "capacity: expected 1 to 32"),
        (lambda: deltarule.new_log(POOL, 33), "capacity: expected 1 to 32"),
        (lambda: deltarule.new_log(POOL[0], 4), "state: expected shape"),
        (lambda: deltarule.new_log(torch.empty(1, 1, 513, 1), 4), "state: expected K and V"),
        (lambda: deltarule.flush_log(POOL, LOG[:1]), "log: expected shape"),
        (lambda: deltarule.flush_log(POOL[0], LOG), "state: expected shape"),
        (lambda: deltarule.flush_log(POOL, LOG, [0], accepted=[1, 1]), "accepted: expected shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_of_the_log_functions(action, message):
    with pytest.raises(ValueError, match=message):
        action()
