"""The log of recent tokens that speculative verify and deferred decode keep beside a pool."""

from __future__ import annotations

from deltarule import _arrays, _logged_pools, _native
from deltarule._options import Array, ArrayT, Indices, StateLayout


def new_log(state: ArrayT, capacity: int, *, state_layout: StateLayout | None = None) -> ArrayT:
    """An empty log for the pool `state`, with room for `capacity` tokens (1 to 32) in each slot.

    From now on every call on that pool takes the log into account, whether or not it is given it.
    An earlier log of the pool is flushed. `log[slot] = 0` empties one slot, and so drops the tokens
    that its state still lacks.
    """
    _arrays.require_array(state, "state")
    if len(state.shape) != 4:
        raise ValueError(f"state: expected shape [slots, HV, K, V], got {list(state.shape)}")
    if state_layout not in (None, "kv", "vk"):
        raise ValueError(f"state_layout: expected 'kv' or 'vk', got {state_layout!r}")
    slots, heads, key_dim, value_dim = state.shape
    if state_layout == "vk":
        key_dim, value_dim = value_dim, key_dim
    floats = _native.log_floats(key_dim, value_dim, capacity)
    log: ArrayT = _arrays.empty(state, (slots, heads, floats), "float32")
    log[...] = 0
    if _arrays.is_array(state):
        for earlier, layout in _logged_pools.logs_of(state, "state"):
            _logged_pools.flush_whole(state, earlier, layout)
        _logged_pools.remember(state, log, state_layout)
    return log


def flush_log(
    state: Array,
    log: Array,
    slots: Indices | None = None,
    *,
    accepted: Indices | None = None,
    state_layout: StateLayout | None = None,
    padding_slot: int | None = None,
    faults: Array | None = None,
    threads: int | None = None,
) -> None:
    """Brings `slots` of the pool `state` (by default all) up to date, and empties their logs.

    Call it before anything but this library reads, copies or overwrites those slots. `accepted`
    has an entry for each slot, and is needed if one holds drafts. It and the other keywords are
    those of `gated_delta_rule`.
    """
    for _, layout in _logged_pools.logs_of(state, "state") if _arrays.is_array(state) else ():
        state_layout = _logged_pools.check_layout(state_layout, layout)  # type: ignore[assignment]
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
