"""A toy engine plays random steps on one pool, and every sequence must match the reference.

The engine keeps each kind of call in fixed buffers, so that a CUDA graph can replay it.
"""

import collections
import dataclasses
import itertools
import random

import pytest
import torch

import deltarule
from harness import (
    BF16,
    BOUND,
    CPU,
    CUDA,
    F32,
    GATED_VARIANTS,
    TOKEN_INPUTS,
    make_call,
    poison,
    relative_error,
    select_tokens,
    to_device,
)
from serving_harness import advance, chain, grow_tree

SLOTS, BATCH, CAPACITY, LONGEST_PIECE = 9, 3, 6, 70
PADDING = 0


class Engine:
    """The library's side: a pool, its log, and four calls on fixed buffers."""

    def __init__(self, tokens, device, graphs):
        def indices(*shape):
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.tokens = to_device(tokens, device)
        self.out = torch.empty_like(self.tokens["v"])
        self.layout = tokens["state_layout"]
        self.pool = poison(SLOTS, *tokens["initial_state"].shape[1:]).to(device)
        self.log = deltarule.new_log(self.pool, CAPACITY, state_layout=self.layout)
        self.faults = indices(1)
        self.indices = {
            "cu_seqlens": indices(BATCH + 1),
            "read_slots": indices(BATCH),
            "write_slots": indices(BATCH),
            "has_initial_state": indices(BATCH),
            "accepted": indices(BATCH),
            "parents": indices(BATCH, CAPACITY),
            "checkpoint_positions": indices(BATCH, 1),
            "checkpoint_slots": indices(BATCH, 1),
        }
        self.calls = {
            name: getattr(self, name) for name in ("prefill", "decode", "verify", "flush")
        }
        if graphs:
            self.calls = {name: self.captured(call) for name, call in self.calls.items()}

    @staticmethod
    def captured(call):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return graph.replay

    def forward(self, *index_names, **options):
        names = ("cu_seqlens", "read_slots", "has_initial_state", *index_names)
        options |= {name: self.indices[name] for name in names}
        options |= {"initial_state": self.pool, "final_state": self.pool, "out": self.out}
        deltarule.gated_delta_rule(
            **self.tokens | options, padding_slot=PADDING, faults=self.faults
        )

    def prefill(self):
        self.forward(
            "write_slots", "checkpoint_positions", "checkpoint_slots", checkpoints=self.pool
        )

    def decode(self):
        self.forward("accepted", log=self.log, log_mode="decode")

    def verify(self):
        self.forward("accepted", "parents", log=self.log)

    def flush(self):
        deltarule.flush_log(
            self.pool,
            self.log,
            self.indices["read_slots"],
            accepted=self.indices["accepted"],
            state_layout=self.layout,
            padding_slot=PADDING,
            faults=self.faults,
        )

    def step(self, name, entries, tokens=None):
        """Runs a call. An entry holds one sequence's indices and `length`; the rest is padding."""
        entries = entries + [{}] * (BATCH - len(entries))
        offsets = [0, *itertools.accumulate(entry.get("length", 0) for entry in entries)]
        for field, buffer in self.indices.items():
            blank = torch.zeros(buffer.shape[1:], dtype=torch.int32).tolist()
            values = offsets if field == "cu_seqlens" else [e.get(field, blank) for e in entries]
            buffer.copy_(torch.tensor(values))
        for field in TOKEN_INPUTS:
            if tokens and field in tokens:
                self.tokens[field].copy_(tokens[field])
        self.out.fill_(float("nan"))
        self.calls[name]()
        assert self.faults.item() == 0
        return self.out[0].cpu(), offsets


@dataclasses.dataclass
class Sequence:
    slot: int
    state: torch.Tensor  # as the reference has it, with the accepted drafts
    source: int | None  # the slot that it continues from; None before its first token
    accepted: int = 0


class Play:
    """The scheduler's side: chooses each step, and follows it with the reference."""

    def __init__(self, supply, device, graphs):
        self.random = random.Random(0)
        self.supply, self.bound = supply, BOUND[supply["q"].dtype]
        self.engine = Engine(self.draw_tokens(), device, graphs)
        self.free = list(range(1, SLOTS))
        self.running, self.prefixes = [], {}
        self.seen = collections.Counter()

    def draw_tokens(self):
        rows = BATCH * LONGEST_PIECE
        first = self.random.randrange(self.supply["q"].shape[1] - rows)
        window = select_tokens(self.supply, (slice(None), slice(first, first + rows)))
        return window | {name: window[name].clone() for name in TOKEN_INPUTS if name in window}

    def take_slot(self):
        return self.free.pop(self.random.randrange(len(self.free)))

    def choose(self, sequences):
        return self.random.sample(sequences, min(len(sequences), self.random.randint(1, BATCH)))

    def expect(self, event, actual, expected):
        self.seen[event] += 1
        assert relative_error(actual, expected) < self.bound, (event, self.seen)

    def admit(self):
        if self.free:
            zeros = torch.zeros(self.engine.pool.shape[1:], dtype=torch.float64)
            self.running.append(Sequence(self.take_slot(), zeros, None))

    def resume(self):
        if self.free and self.prefixes:
            source, state = self.random.choice(list(self.prefixes.items()))
            self.running.append(Sequence(self.take_slot(), state, source))
            self.seen["resume"] += 1
            self.prefill(self.running[-1:])

    def evict(self):
        if self.prefixes and self.random.random() < 0.5:
            slot, _ = self.prefixes.popitem()
        elif self.running:
            slot = self.running.pop(self.random.randrange(len(self.running))).slot
        else:
            return
        self.engine.pool[slot], self.engine.log[slot] = float("nan"), 0
        self.free.append(slot)
        self.seen["evict"] += 1

    def flush(self, sequences=None):
        sequences = [s for s in sequences or self.choose(self.running) if s.source == s.slot]
        self.engine.step(
            "flush", [{"read_slots": s.slot, "accepted": s.accepted} for s in sequences]
        )
        for sequence in sequences:
            self.expect("flush", self.engine.pool[sequence.slot], sequence.state)

    def run_batch(self, name, sequences, extras):
        """Yields each sequence with its entry, the tokens, its rows and its output."""
        entries = [
            {
                "read_slots": sequence.source or sequence.slot,
                "write_slots": sequence.slot,
                "has_initial_state": int(sequence.source is not None),
                "accepted": sequence.accepted,
            }
            | extra
            for sequence, extra in zip(sequences, extras, strict=True)
        ]
        tokens = self.draw_tokens()
        out, offsets = self.engine.step(name, entries, tokens)
        assert not out[offsets[-1] :].any()
        for index, (sequence, entry) in enumerate(zip(sequences, entries, strict=True)):
            sequence.source = sequence.slot
            rows = range(offsets[index], offsets[index + 1])
            yield sequence, entry, tokens, rows, out[rows]

    def draw_piece(self):
        length = self.random.choice([1, 1, 2, 17, 64, self.random.randint(1, LONGEST_PIECE)])
        if not self.free or self.random.random() < 0.7:
            return {"length": length}
        position, slot = self.random.randint(1, length), self.take_slot()
        return {"length": length, "checkpoint_positions": [position], "checkpoint_slots": [slot]}

    def prefill(self, sequences=None):
        sequences = sequences or self.choose(self.running)
        self.flush(sequences)
        pieces = [self.draw_piece() for _ in sequences]
        for sequence, entry, tokens, rows, out in self.run_batch("prefill", sequences, pieces):
            for slot in entry.get("checkpoint_slots", []):
                prefix = rows[: entry["checkpoint_positions"][0]]
                _, self.prefixes[slot] = advance(tokens, 0, prefix, sequence.state)
                self.expect("checkpoint", self.engine.pool[slot], self.prefixes[slot])
            expected, sequence.state = advance(tokens, 0, rows, sequence.state)
            self.expect("prefill", out, expected)

    def decode(self):
        sequences = self.choose(self.running)
        lengths = [{"length": self.random.choice([0, 1, 1, 1, 3])} for _ in sequences]
        for sequence, _, tokens, rows, out in self.run_batch("decode", sequences, lengths):
            expected, sequence.state = advance(tokens, 0, rows, sequence.state)
            self.expect("decode", out, expected)

    def draw_drafts(self):
        tree = [self.random.randrange(-1, token) for token in range(CAPACITY)]
        parents = self.random.choice([tree, chain(CAPACITY)])
        return {"length": self.random.randint(1, CAPACITY), "parents": parents}

    def verify(self):
        sequences = self.choose(self.running)
        drafts = [self.draw_drafts() for _ in sequences]
        for sequence, entry, tokens, rows, out in self.run_batch("verify", sequences, drafts):
            parents = entry["parents"][: len(rows)]
            expected, states = grow_tree(tokens, 0, rows[0], parents, sequence.state)
            self.expect("verify", out, expected)
            sequence.accepted = self.random.randint(1, len(rows))
            sequence.state = states[sequence.accepted - 1]
            self.seen["reject"] += sequence.accepted < len(rows)

    def play(self, steps):
        moves = [self.admit, self.resume, self.evict, self.flush, self.prefill]
        moves += [self.decode, self.verify]
        for move in self.random.choices(moves, weights=[2, 1, 4, 1, 3, 4, 3], k=steps):
            move()
        events = ("prefill", "decode", "verify", "reject", "checkpoint", "resume", "evict", "flush")
        assert min(self.seen[event] for event in events) > steps / 100, self.seen


@pytest.mark.parametrize("variant", GATED_VARIANTS)
@pytest.mark.parametrize(
    "device, graphs, dtype, dims, layout",
    [
        pytest.param("cpu", False, F32, (16, 24), "kv", id="cpu", marks=CPU.as_param().marks),
        pytest.param("cuda", False, F32, (16, 24), "kv", id="cuda", marks=CUDA.as_param().marks),
        pytest.param(
            "cuda", True, BF16, (128, 128), "vk", id="graphs", marks=CUDA.as_param().marks
        ),
    ],
)
def test_random_steps_match_the_reference(device, graphs, dtype, dims, layout, variant):
    supply = make_call(variant, dtype, tokens=2000, dims=dims, state_layout=layout, l2_norm=True)
    Play(supply, device, graphs).play(2000)
