"""A log cannot go stale or be misread, whichever calls come between those that log."""

import gc
import weakref

import numpy as np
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
    TOKEN_INPUTS,
    make_call,
    on,
    reference,
    relative_error,
    same_bits,
    to_device,
)

LAYOUTS = pytest.mark.parametrize("layout", ["kv", "vk"])
GIVEN = pytest.mark.parametrize("given", ["implied", "verify", "decode", "flush"])


class Engine:
    """A logged pool, beside the states that it stands for."""

    def __init__(
        self, device, layout="kv", variant="gdn", dims=(128, 128), dtype=F32, declared=True
    ):
        self.device, self.seed = device, 0
        self.shape = {"variant": variant, "dtype": dtype, "dims": dims, "state_layout": layout}
        self.truth = make_call(batch=6, tokens=1, **self.shape)["initial_state"].double()
        self.pool = self.truth.float().to(device)
        self.log = deltarule.new_log(self.pool, 8, state_layout=layout if declared else None)
        self.bound = BOUND[dtype]

    def tokens(self, **rows):
        self.seed += 1
        call = make_call(seed=self.seed, state=False, **self.shape, **rows)
        del call["output_final_state"]
        return call

    def run(self, call, given, **indices):
        """Checks the output of a call in place on the pool. Its tokens count as final."""
        indices = {
            name: torch.tensor(x) if isinstance(x, list) else x for name, x in indices.items()
        }
        names = ["initial_state", "final_state"] + ["checkpoints"] * ("checkpoint_slots" in indices)
        plain = {name: x for name, x in indices.items() if name != "accepted"}
        expected = reference(call | plain | dict.fromkeys(names, self.truth))
        self.truth = expected["final_state"]
        placed = to_device(call | indices, self.device) | dict.fromkeys(names, self.pool)
        logged = {} if given == "implied" else {"log": self.log, "log_mode": given}
        out, _ = deltarule.gated_delta_rule(**placed, **logged)
        assert relative_error(out, expected["out"]) < self.bound

    def defer(self, slots, steps=5):
        for _ in range(steps):
            self.run(self.tokens(batch=len(slots), tokens=1), "decode", read_slots=slots)

    def assert_flushes_to_the_truth(self, **options):
        deltarule.flush_log(self.pool, self.log, **options)
        assert relative_error(self.pool, self.truth) < self.bound


@GIVEN
def test_a_reused_slot_forgets_the_last_request(given, device):
    engine = Engine(device)
    engine.defer([2, 4])
    engine.run(engine.tokens(tokens=70), given, read_slots=[2], has_initial_state=[0])
    engine.defer([2, 4], steps=1)
    engine.assert_flushes_to_the_truth()


@GIVEN
@LAYOUTS
@pytest.mark.parametrize("variant", ["gdn", "kda"])
def test_a_prefill_continues_from_what_is_logged(variant, layout, given, device):
    engine = Engine(device, layout, variant, dims=(64, 96))
    engine.defer([2, 4])
    engine.run(engine.tokens(tokens=20), given, read_slots=[2])
    assert relative_error(engine.pool[2], engine.truth[2]) < BOUND[F32]
    assert engine.log[4].any()  # the other slot still waits
    engine.assert_flushes_to_the_truth()


@GIVEN
@pytest.mark.parametrize("length", [1, 70])
def test_slots_that_are_read_together_or_overwritten(length, given, device):
    engine = Engine(device)
    engine.defer([0, 1, 2, 3, 4])
    saves = {"checkpoint_positions": [[1], [1]], "checkpoint_slots": [[3], [-1]]}
    call = engine.tokens(lengths=[length] * 2)
    engine.run(call, given, read_slots=[0, 0], write_slots=[1, 2], **saves)
    engine.assert_flushes_to_the_truth()


@pytest.mark.parametrize("mode", ["verify", "decode"])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("prompt", [9, 40, 300])
@pytest.mark.parametrize("dims", [(128, 128), (7, 300)])
def test_a_prompt_among_logged_tokens(dims, prompt, dtype, mode, device):
    engine = Engine(device, "vk", dims=dims, dtype=dtype)
    engine.defer([0, 1, 2])
    lengths = [1, prompt, 2, 0]
    engine.run(engine.tokens(lengths=lengths), mode, read_slots=[0, 1, 2, 3])
    assert relative_error(engine.pool[1], engine.truth[1]) < engine.bound
    assert relative_error(engine.pool[0], engine.truth[0]) > engine.bound
    engine.assert_flushes_to_the_truth(slots=[0, 1, 2], accepted=lengths[:3])


@pytest.mark.parametrize(
    "view",
    [
        lambda pool: pool[2:3],
        lambda pool: pool[2][None],
        lambda pool: pool[::2],
        lambda pool: pool[1:3, 1:],
        lambda pool: pool.flatten(2).view_as(pool),
    ],
)
def test_a_view_of_the_pool_is_up_to_date(view, device):
    engine = Engine(device)
    engine.defer([2, 4])
    start = view(engine.truth)
    call = make_call(dtype=F32, batch=len(start), tokens=3, heads=(1, start.shape[1]), state=False)
    expected = reference(call | {"initial_state": start})
    out, _ = deltarule.gated_delta_rule(**to_device(call, device), initial_state=view(engine.pool))
    assert relative_error(out, expected["out"]) < BOUND[F32]
    engine.assert_flushes_to_the_truth()


def test_a_state_written_from_elsewhere_clears_the_log(device):
    engine = Engine(device)
    engine.defer([2, 4])
    call = engine.tokens(tokens=3) | {"initial_state": torch.randn(1, 2, 128, 128)}
    indices = {"write_slots": torch.tensor([2])}
    engine.truth = reference(call | indices | {"final_state": engine.truth})["final_state"]
    deltarule.gated_delta_rule(**to_device(call | indices, device), final_state=engine.pool)
    engine.assert_flushes_to_the_truth()


def test_any_other_view_is_refused_until_the_log_is_flushed():
    engine = Engine("cpu")
    engine.defer([2])
    call = make_call(dtype=F32, batch=6, dims=(128, 64)) | {"initial_state": engine.pool[..., :64]}
    with pytest.raises(ValueError, match=r"^initial_state: .*flush_log"):
        deltarule.gated_delta_rule(**call)
    engine.assert_flushes_to_the_truth()
    assert relative_error(deltarule.gated_delta_rule(**call)[0], reference(call)["out"]) < 1e-5


def test_pools_that_take_turns_in_one_buffer_keep_their_logs_apart():
    buffer = torch.randn(3, 2, 2, 8, 8)
    logged, other = buffer.unbind(1)
    log = deltarule.new_log(logged, 4)
    call = make_call(dtype=F32, batch=3, tokens=1, dims=(8, 8), state=False)
    deltarule.gated_delta_rule(
        **call, initial_state=logged, final_state=logged, log=log, log_mode="decode"
    )
    before = log.clone()
    deltarule.gated_delta_rule(**call, initial_state=other, final_state=other)
    assert same_bits(log, before)


@LAYOUTS
@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("cloned", [True, False])
def test_a_flush_knows_the_layout(cloned, declared, layout, device):
    engine = Engine(device, layout, "kda", declared=declared)
    engine.defer([2, 4])
    if cloned:
        engine.pool, engine.log = engine.pool.clone(), engine.log.clone()
    engine.assert_flushes_to_the_truth()


def test_a_log_is_not_read_in_another_layout_or_variant(device):
    engine = Engine(device, "vk", "kda", declared=False)
    engine.defer([2])
    before, faults = engine.pool.clone(), torch.zeros(1, dtype=torch.int32, device=device)
    logged = {"initial_state": engine.pool, "final_state": engine.pool, "log": engine.log}
    for call in (
        make_call("kda", F32, tokens=1),
        make_call("gdn", F32, tokens=1, state_layout="vk"),
    ):
        deltarule.gated_delta_rule(
            **to_device(call, device) | logged, read_slots=[2], faults=faults.zero_()
        )
        assert faults.item() == Fault.DRAFTS
    assert same_bits(engine.pool, before)
    engine.assert_flushes_to_the_truth()


def test_a_declared_layout_is_binding():
    engine = Engine("cpu", "vk")
    with pytest.raises(ValueError, match=r"^state_layout: expected 'vk'"):
        deltarule.flush_log(engine.pool, engine.log, state_layout="kv")
    with pytest.raises(ValueError, match=r"^state_layout: expected 'vk'"):
        deltarule.gated_delta_rule(
            **make_call(batch=6, state_layout="kv") | {"initial_state": engine.pool}
        )


def test_drafts_without_a_count_are_an_error():
    engine = Engine("cpu")
    engine.run(engine.tokens(tokens=1), "verify", read_slots=[2])
    for given in ("verify", "implied"):
        with pytest.raises(ValueError, match=r"^accepted: .*log_mode decode.*none in entry 0"):
            Engine.run(copy_of(engine), engine.tokens(tokens=1), given, read_slots=[2])
    with pytest.raises(ValueError, match=r"^accepted: .*entry 2"):
        deltarule.flush_log(engine.pool, engine.log)
    engine.assert_flushes_to_the_truth(slots=[2], accepted=[1])


def copy_of(engine):
    """On the same pool, so that a refused call leaves the original's truth alone."""
    twin = Engine.__new__(Engine)
    twin.__dict__.update(engine.__dict__)
    return twin


@on([CPU, CUDA])
@pytest.mark.parametrize("rows", [{"tokens": 12}, {"lengths": [12]}], ids=["dense", "packed"])
def test_drafts_that_the_log_could_not_take_cannot_be_rejected(rows, backend):
    engine = Engine(backend.device)
    engine.run(engine.tokens(**rows), "verify", read_slots=[2])
    faults = torch.zeros(1, dtype=torch.int32, device=backend.device)
    deltarule.flush_log(engine.pool, engine.log, [2], accepted=[5], faults=faults)
    assert faults.item() == Fault.ACCEPTED
    engine.run(engine.tokens(tokens=1), "decode", read_slots=[2], accepted=[12])
    engine.assert_flushes_to_the_truth()


def test_a_new_log_takes_over_from_the_old_one(device):
    engine = Engine(device)
    engine.defer([2])
    old, engine.log = engine.log, deltarule.new_log(engine.pool, 4)
    engine.defer([2], steps=2)
    engine.log = old
    engine.defer([2], steps=2)
    engine.assert_flushes_to_the_truth()


@pytest.mark.parametrize("make", [torch.zeros, lambda shape: np.zeros(shape, np.float32)])
def test_a_log_lives_as_long_as_its_pools_memory(make):
    pool = make((2, 1, 8, 8))
    log = weakref.ref(deltarule.new_log(pool, 4))
    view = pool[:1]
    del pool
    gc.collect()
    assert log() is not None
    del view
    gc.collect()
    assert log() is None


def test_numpy_pools_are_followed_too():
    call = make_call(dtype=F32, tokens=2, dims=(8, 8))
    pool = call["initial_state"].numpy().copy()
    log = deltarule.new_log(pool, 4)
    for token, options in enumerate(({"log": log, "log_mode": "decode"}, {})):
        inputs = {name: call[name][:, [token]].numpy() for name in TOKEN_INPUTS if name in call}
        deltarule.gated_delta_rule(**inputs, initial_state=pool, final_state=pool, **options)
    assert relative_error(torch.from_numpy(pool), reference(call)["final_state"]) < BOUND[F32]
