"""Which log belongs to which pool, so that a call on a pool is right without being given its log.

A pool is known by its memory, not by the array that names it, and keeps its log alive.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from deltarule import _arrays, _native
from deltarule._arrays import Placement

_STATES = ("initial_state", "final_state", "token_states", "checkpoints")
# The keywords of a call that a flush takes too.
FLUSH_SETTINGS = (
    *("state_layout", "padding_slot", "faults", "threads"),
    *("conv_weight", "conv_state", "rounding_seed"),
)


class _Pool(NamedTuple):
    placement: Placement
    log: Any
    layout: str | None  # as `new_log` was told


# By their storage, and then by their address.
POOLS: dict[int, dict[int, _Pool]] = {}


def remember(state: Any, log: Any, layout: str | None = None) -> None:
    storage, key = _arrays.storage_of(state)
    if key not in POOLS:
        POOLS[key] = {}
        weakref.finalize(storage, POOLS.pop, key, None)
    placement = _arrays.placement_of(state)
    POOLS[key][placement.address] = _Pool(placement, log, layout)


def logs_of(state: Any, name: str) -> list[tuple[Any, str | None]]:
    """The rows of each log that belong to `state`, a pool or a view of one, with their layout."""
    pools = POOLS.get(_arrays.storage_of(state)[1])
    if not pools:
        return []
    view = _arrays.placement_of(state)
    if (pool := pools.get(view.address)) is not None and pool.placement == view:
        return [(pool.log, pool.layout)]
    found = [(_rows_of(pool, view, name), pool.layout) for pool in pools.values()]
    return [(rows, layout) for rows, layout in found if rows is not None]


def _rows_of(pool: _Pool, view: Placement, name: str) -> Any:
    """None if the view has no part in the pool."""
    whole = pool.placement
    if not (whole.address < view.end and view.address < whole.end):
        return None
    index, offset = [], view.address - whole.address
    for axis in (0, 1):
        stride = whole.strides[axis] if whole.shape[axis] > 1 else whole.extent(axis + 1)
        first, offset = divmod(offset, stride) if stride > 0 else (-1, offset)
        count = view.shape[axis]
        step, rest = divmod(view.strides[axis], stride) if count > 1 and stride > 0 else (1, 0)
        # The pools of several layers may share a buffer, and take turns in it.
        if rest == 0 and whole.extent(axis + 1) <= offset <= stride - view.extent(axis + 1):
            return None
        if rest == 0 and step > 0 and first >= 0 and first + (count - 1) * step < whole.shape[axis]:
            index.append(slice(first, first + count * step, step))
    same_matrices = view.shape[2:] == whole.shape[2:] and view.strides[2:] == whole.strides[2:]
    if len(index) == 2 and offset == 0 and same_matrices:
        return pool.log[tuple(index)]
    if pool.log[..., :2].any():  # each head's counts of entries
        raise ValueError(
            f"{name}: expected whole states of a pool whose log holds tokens, got another view of "
            "it (call flush_log first)"
        )
    return None


def flush_whole(state: Any, log: Any, layout: str | None) -> None:
    options = dict.fromkeys(("slots", "accepted", *FLUSH_SETTINGS))
    _native.flush_log(state, log, options | {"state_layout": layout})


def check_layout(given: str | None, known: str | None) -> str | None:
    """The layout of a call on a pool whose log was made for `known`."""
    if given is not None and known is not None and given != known:
        raise ValueError(f"state_layout: expected {known!r}, as for new_log, got {given!r}")
    return given or known


def attach(options: dict[str, Any], flushes: bool = True) -> Any:
    """Gives the call the log of its pool, and flushes any other log of its states.

    Returns the pool to `remember` with the call's own log once it has run, if that pair is new.
    """
    given = options.get("log")
    states = {id(x): (name, x) for name in _STATES if _arrays.is_array(x := options.get(name))}
    found: list[tuple[Any, Any, str | None]] = [
        (x, *pair) for name, x in states.values() for pair in logs_of(x, name)
    ]
    if given is None:
        if not found or options.get("log_mode") is not None:
            return None
        chosen = max(found, key=lambda entry: len(entry[0]))
        options["log"], options["log_mode"] = chosen[1], "flush"
    elif _arrays.is_array(given) and states:
        own = (entry for entry in found if _is_same(entry[1], given))
        chosen = next(own, None) or (next(iter(states.values()))[1], None, None)
    else:
        return None  # the call refuses these
    pool, known, layout = chosen
    layout = options["state_layout"] = check_layout(options.get("state_layout"), layout)
    options["log_pool"] = pool
    for state, log, other_layout in found:
        if flushes and not _is_same(log, options["log"]):
            flush_whole(state, log, other_layout or layout)
    return pool if known is None else None


def _is_same(log: Any, other: Any) -> bool:
    return log is other or _arrays.placement_of(log).address == _arrays.placement_of(other).address
