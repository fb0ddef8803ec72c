"""Maps SGLang's pools, drafts, tracked states and mapped output onto the one call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from deltarule.compat import _engines
from deltarule.compat._checks import (
    on_host,
    per_sequence,
    refuse_on_host,
    require_batch,
    require_indices,
    require_rank,
    sequence_count,
)
from deltarule.compat._chunk_states import one_checkpoint, sequence_lengths
from deltarule.compat._engines import CHUNK_SIZE
from deltarule.compat._errors import Names, refuse, refuse_given, require_together
from deltarule.compat._lazy_states import Deferred, LazyStates, Rerun, is_capturing

SCRATCH_SLOT = 0
_NO_OVERFLOW = 2**40  # as a chunk's number, and as its position

UPDATE_NAMES = _engines.NAMES | {
    "initial_state": "initial_state_source",
    "final_state": "initial_state_source",
    "read_slots": "initial_state_indices",
    "token_states": "intermediate_states_buffer",
    "token_slots": "intermediate_state_indices",
    "parents": "retrieve_parent_token",
}
_PREFILL_NAMES = _engines.NAMES | {
    "read_slots": "initial_state_indices",
    "checkpoints": "track_state",
    "checkpoint_positions": f"track_chunk_idx * {CHUNK_SIZE}",
}


def unshared(slots: Tensor, scratch: int) -> Tensor:
    """Turns the entries that share the slot `scratch` into padding, or they would be a conflict.

    SGLang gives no request that slot. Its warm-up runs and its eager batches point every dummy row
    at it. A graph's dummy rows are negative when it is replayed, so a graph is spared this work.
    """
    if slots.shape[0] < 2 or is_capturing(slots):
        return slots
    if on_host(slots) and slots.tolist().count(scratch) < 2:
        return slots
    hits = slots == scratch
    return slots.masked_fill(hits & (hits.sum() > 1), -1)


def packed_slots(slots: Tensor, mixed_qkv: Tensor) -> Tensor:
    require_rank(mixed_qkv, "mixed_qkv", "[B, channels]", optional=False)
    slots = per_sequence(slots, "ssm_state_indices", mixed_qkv, mixed_qkv.shape[0])
    return unshared(slots, SCRATCH_SLOT)


def update(
    inputs: _engines.Inputs,
    options: dict[str, Any],
    names: Names,
    *,
    pool: Tensor | None,
    slots: Tensor | None,
    updated: bool,
    buffer: Tensor | None,
    rows: Tensor | None,
    parents: Tensor | None,
) -> Tensor:
    """Decode, or verify into `rows` of `buffer`."""
    q = inputs[0]
    count = sequence_count(q, options["cu_seqlens"])
    if pool is None:
        refuse_given("without initial_state_source", initial_state_indices=slots)
    elif slots is not None:
        slots = per_sequence(slots, "initial_state_indices", q, count)
        options["read_slots"] = unshared(slots, SCRATCH_SLOT) if updated else slots
    options |= {"initial_state": pool, "final_state": pool if updated else None}
    if buffer is not None:
        require_rank(buffer, "intermediate_states_buffer", "[rows, D, HV, V, K]")
        options["token_states"] = buffer
        if rows is not None:  # the buffer's scratch row is its last
            rows = per_sequence(rows, "intermediate_state_indices", q, count)
            options["token_slots"] = unshared(rows, buffer.shape[0] - 1)
    if parents is not None:
        options["parents"] = per_sequence(parents, "retrieve_parent_token", q, count, (2,))
    return _engines.run(inputs, options, names)[0]


def prefill(
    inputs: _engines.Inputs,
    options: dict[str, Any],
    *,
    pool: Tensor | None,
    slots: Tensor | None,
    updated: bool,
    track_state: Tensor | None,
    track_chunk_idx: Tensor | None,
    chunk_indices: Tensor | None,
    return_chunk_states: bool | None,
    out: Tensor | None = None,
    output_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and the chunks' states: None, computed, or by default lazy."""
    q, k, v, g, beta = inputs
    require_batch(q, v)
    require_rank(k, "k", "[B, T, H, K]", optional=False)
    require_rank(beta, "beta", "[B, T, HV]")
    require_together(out=out, output_indices=output_indices)
    require_together(track_state=track_state, track_chunk_idx=track_chunk_idx)
    cu_seqlens, updated = options["cu_seqlens"], updated and pool is not None
    pool, slots = _pool_and_slots(q, v, pool, slots, sequence_count(q, cu_seqlens))
    slots = unshared(slots, SCRATCH_SLOT) if updated else slots
    sources = None
    if out is not None and output_indices is not None:
        sources, faulty = _map_rows(v, out, output_indices, cu_seqlens, slots)
        slots = slots.masked_fill(faulty, len(pool))
    states = {"initial_state": pool, "final_state": pool if updated else None, "read_slots": slots}

    if track_state is not None and track_chunk_idx is not None:
        _engines.require_states(track_state, "track_state", q, v, len(slots))
        track_state = track_state[: len(slots)]
        tracked = per_sequence(track_chunk_idx, "track_chunk_idx", q, len(slots))
        lengths = sequence_lengths(q, cu_seqlens)
        positions = tracked.long().clamp(-1, _NO_OVERFLOW) * CHUNK_SIZE
        states |= one_checkpoint(lengths, track_state, positions, CHUNK_SIZE)
    elif return_chunk_states is False:
        result, _ = _engines.run(inputs, options | states, _PREFILL_NAMES)
        return _place(result, out, sources), None

    # A copy, since the call overwrites them.
    starts = pool.detach().index_select(0, slots.clamp(0, len(pool) - 1))
    chunk_states = None
    # These come first, so that whatever they raise leaves the pool as it was.
    if return_chunk_states is not False:
        call = options | {"k": k, "v": v, "g": g, "beta": beta}
        call |= {"initial_state": starts, "read_slots": slots}
        count = None if chunk_indices is None or cu_seqlens is None else len(chunk_indices)
        if return_chunk_states or torch.compiler.is_compiling():
            chunk_states = Rerun(call, _PREFILL_NAMES, len(pool), count).all_states()
        else:
            chunk_states = LazyStates.of(Deferred(call, _PREFILL_NAMES, len(pool), count))
    result, _ = _engines.run(inputs, options | states, _PREFILL_NAMES)
    if track_state is not None:  # the state that enters chunk 0 is no checkpoint
        at_start = (tracked == 0) & (lengths > 0) & (slots >= 0) & (slots < len(pool))
        copied = starts.to(track_state.dtype)
        torch.where(at_start.view(-1, 1, 1, 1), copied, track_state, out=track_state)
    return _place(result, out, sources), chunk_states


def _pool_and_slots(
    q: Tensor, v: Tensor, pool: Tensor | None, slots: Tensor | None, count: int
) -> tuple[Tensor, Tensor]:
    """Supplies what the caller left out: one state of zeros, or a slot for each sequence."""
    if pool is None:
        refuse_given("without initial_state", initial_state_indices=slots)
        zeros = q.new_zeros((1, *v.shape[2:], q.shape[3]), dtype=torch.float32)
        return zeros, q.new_zeros(count, dtype=torch.int32)
    _engines.require_states(pool, "initial_state", q, v, min(count, 1))
    if slots is None:
        if len(pool) != count:
            expected = f"{count} states without initial_state_indices"
            raise refuse("initial_state", expected, str(len(pool)))
        return pool, torch.arange(count, device=q.device)
    require_indices(slots, "initial_state_indices", q)
    if slots.shape != (count,):
        raise refuse("initial_state_indices", f"shape [{count}]", str(list(slots.shape)))
    return pool, slots


def _map_rows(
    v: Tensor, out: Tensor, rows: Tensor, cu_seqlens: Tensor | None, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """For each row of `out` the token that goes there, or -1; and the sequences with a bad row."""
    if cu_seqlens is None:
        raise refuse("cu_seqlens", "a tensor with output_indices", "None")
    require_rank(out, "out", "[1, rows, HV, V]")
    if (len(out), out.shape[2:], out.dtype, out.device) != (1, v.shape[2:], v.dtype, v.device):
        got = f"{out.dtype} {list(out.shape)} on {out.device}"
        raise refuse("out", "v's type and device, and its shape but for T", got)
    require_indices(rows, "output_indices", v)
    tokens, room = v.shape[1], out.shape[1]
    if rows.shape != (tokens,):
        raise refuse("output_indices", f"shape [{tokens}]", str(list(rows.shape)))
    numbers = torch.arange(tokens, device=v.device)
    owners = torch.searchsorted(cu_seqlens.long().contiguous(), numbers, right=True)  # from 1
    live = pad(slots >= 0, (1, 1))[owners]
    placed = (owners > 0) & (owners <= len(slots)) & (rows >= 0) & (rows < room)
    targets = rows.long().where(placed, room)
    uses = numbers.new_zeros(room + 1).index_add_(0, targets, live.long())
    bad = live & (~placed | (uses[targets] > 1))
    refuse_on_host(bad, rows, "output_indices", f"a row below {room} that no other token takes")
    faulty = numbers.new_zeros(len(slots) + 2).index_add_(0, owners, bad.long())[1:-1] > 0
    ranks = numbers + tokens * live  # padding gives way to a token with the same row
    sources = numbers.new_full((room + 1,), -1).scatter_reduce_(0, targets, ranks, "amax")[:room]
    return sources.where(sources < tokens, sources - tokens), faulty


def _place(result: Tensor, out: Tensor | None, sources: Tensor | None) -> Tensor:
    if out is None or sources is None:
        return result
    if result.shape[1] > 0:
        moved = result.index_select(1, sources.clamp_min(0))
        torch.where(sources.view(-1, 1, 1) >= 0, moved, out, out=out)
    return out
