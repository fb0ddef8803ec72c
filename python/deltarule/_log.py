"""The log of recent tokens that speculative verify and deferred decode keep beside a pool."""

from __future__ import annotations

from typing import Literal

from deltarule import _arrays, _native
from deltarule._options import Array, ArrayT, Indices


def new_log(state: ArrayT, capacity: int, *, state_layout: Literal["kv", "vk"] = "kv") -> ArrayT:
    """An empty log for the pool `state`, with room for `capacity` tokens (1 to 32) in each slot.

    `log[slot] = 0` empties one slot, and so drops the tokens that its state still lacks.
    """
    _arrays.require_array(state, "state")
    if len(state.shape) != 4:
        raise ValueError(f"state: expected shape [slots, HV, K, V], got {list(state.shape)}")
    if state_layout not in ("kv", "vk"):
        raise ValueError(f"state_layout: expected 'kv' or 'vk', got {state_layout!r}")
    slots, heads, key_dim, value_dim = state.shape
    if state_layout == "vk":
        key_dim, value_dim = value_dim, key_dim
    floats = _native.log_floats(key_dim, value_dim, capacity)
    log: ArrayT = _arrays.empty(state, (slots, heads, floats), "float32")
    log[...] = 0
    return log


def flush_log(
    state: Array,
    log: Array,
    slots: Indices | None = None,
    *,
    accepted: Indices | None = None,
    state_layout: Literal["kv", "vk"] = "kv",
    padding_slot: int | None = None,
    faults: Array | None = None,
    threads: int | None = None,
) -> None:
    """Brings `slots` of the pool `state` (by default all) up to date, and empties their logs.

    Call it before anything but a call with that log reads, copies or overwrites those slots.
    `accepted` has an entry for each slot, which counts if the slot holds drafts. It and the other
    keywords are those of `gated_delta_rule`.
    """
    options = {
        "slots": slots,
        "accepted": accepted,
        "state_layout": state_layout,
        "padding_slot": padding_slot,
        "faults": faults,
        "threads": threads,
    }
    _native.flush_log(state, log, options)
    _arrays.mark_written(state)
