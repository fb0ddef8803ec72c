"""Maps vLLM's pools, drafts and checkpoints onto the one call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deltarule.compat import _engines
from deltarule.compat._checks import (
    per_sequence,
    refuse_on_host,
    require_batch,
    require_rank,
    sequence_count,
)
from deltarule.compat._chunk_states import one_checkpoint, sequence_lengths
from deltarule.compat._errors import Names, refuse, require_together

NULL_BLOCK = 0  # vLLM's padding slot

NAMES = _engines.NAMES | {
    "token_states": "initial_state",
    "token_slots": "ssm_state_indices",
    "accepted": "num_accepted_tokens",
    "checkpoints": "checkpoint_state",
    "checkpoint_positions": "checkpoint_offsets",
}


def prefill(
    inputs: _engines.Inputs,
    options: dict[str, Any],
    names: Names,
    checkpoint_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    q, _, v, _, beta = inputs
    require_batch(q, v)
    require_rank(beta, names.get("beta", "beta"), "[B, T, HV]")
    require_together(checkpoint_state=checkpoint_state, checkpoint_offsets=checkpoint_offsets)
    if checkpoint_state is not None and checkpoint_offsets is not None:
        count = sequence_count(q, options["cu_seqlens"])
        _engines.require_states(checkpoint_state, "checkpoint_state", q, v, count)
        positions = per_sequence(checkpoint_offsets, "checkpoint_offsets", q, count)
        lengths = sequence_lengths(q, options["cu_seqlens"])
        options |= one_checkpoint(lengths, checkpoint_state, positions, _engines.CHUNK_SIZE)
    return _engines.run(inputs, options, names)


def recurrent(
    inputs: _engines.Inputs,
    options: dict[str, Any],
    names: Names,
    initial_state: Tensor | None,
    in_place: bool,
    slots: Tensor | None,
    accepted: Tensor | None,
) -> tuple[Tensor, Tensor]:
    q, _, v, _, beta = inputs
    require_batch(q, v)
    require_rank(beta, names.get("beta", "beta"), "[B, T, HV]")
    if not isinstance(initial_state, Tensor):
        got = type(initial_state).__name__
        raise refuse("initial_state", "a pool of shape [slots, HV, V, K]", got)
    pool = _unflattened(initial_state, q, v) if initial_state.ndim == 2 else initial_state
    count = sequence_count(q, options["cu_seqlens"])
    if slots is not None:
        slots = per_sequence(slots, "ssm_state_indices", q, count, (1, 2))
    if accepted is not None:
        if slots is None:
            raise refuse("ssm_state_indices", "a tensor with num_accepted_tokens", "None")
        accepted = per_sequence(accepted, "num_accepted_tokens", q, count)
        slots = slots[:, None] if slots.ndim == 1 else slots
    if not in_place:
        return _into_new_states(inputs, options, names, pool, slots, accepted)
    if slots is None:
        options |= {"initial_state": pool, "final_state": pool}
        return _engines.run(inputs, options, names)[0], initial_state
    options["padding_slot"] = NULL_BLOCK
    if slots.ndim == 1:
        options |= {"initial_state": pool, "final_state": pool, "read_slots": slots}
    elif accepted is None:
        options |= {"initial_state": pool, "read_slots": slots[:, 0]}
        options |= {"token_states": pool, "token_slots": slots}
    else:
        options |= {"token_states": pool, "token_slots": slots, "accepted": accepted}
    return _engines.run(inputs, options, names)[0], initial_state


def _unflattened(pool: Tensor, q: Tensor, v: Tensor) -> Tensor:
    """vLLM's warm-up passes each slot as one row, a state and the rest of its page."""
    state = torch.Size((*v.shape[2:], q.shape[3]))
    return pool if pool.shape[1] < state.numel() else pool[:, : state.numel()].unflatten(1, state)


def _into_new_states(
    inputs: _engines.Inputs,
    options: dict[str, Any],
    names: Names,
    pool: Tensor,
    slots: Tensor | None,
    accepted: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Leaves the pool alone, and returns a new state for each row of the batch."""
    q, _, v, _, _ = inputs
    _engines.require_states(pool, "initial_state", q, v, 0)
    (batch, tokens), cu_seqlens = q.shape[:2], options["cu_seqlens"]
    firsts = (
        tokens * torch.arange(batch, device=q.device) if cu_seqlens is None else cu_seqlens[:-1]
    )
    states = pool.new_full((batch * tokens, *pool.shape[1:]), torch.nan)
    options |= {
        "initial_state": pool,
        "read_slots": None if slots is None else _starting_slots(slots, accepted, len(pool)),
        "token_states": states,
        "token_slots": firsts[:, None] + torch.arange(tokens, device=q.device),
    }
    out, _ = _engines.run(inputs, options, names)
    # A NaN in a state shows in its output. So any other is in a row that the call did not write,
    # and the output says why: it is NaN after a fault, and zero for padding.
    return out, states.masked_fill_(states.isnan() & ~out.flatten(0, 1)[..., None].isnan(), 0)


def _starting_slots(slots: Tensor, accepted: Tensor | None, pool_size: int) -> Tensor:
    slots = slots.masked_fill(slots == NULL_BLOCK, -1)  # since row 0 of the new states is in use
    if accepted is None:
        return slots if slots.ndim == 1 else slots[:, 0]
    drafts = slots.shape[1]
    outside = (accepted < 1) | (accepted > drafts)
    starts = slots.gather(1, accepted.long().masked_fill(outside, 1)[:, None] - 1)[:, 0]
    bad = outside & (starts >= 0)
    refuse_on_host(bad, accepted, "num_accepted_tokens", f"1 to {drafts}")
    return starts.masked_fill(bad, pool_size)
