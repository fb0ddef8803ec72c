"""One forward call without autograd: allocate what the caller did not give, then run."""

from __future__ import annotations

from typing import Any

from deltarule import _arrays, _logged_pools, _native, _options

Inputs = tuple[Any, Any, Any, Any, Any, Any]  # q, k, v, g, beta, w

_WRITTEN = frozenset(_options.WRITTEN)


def state_shape(q: Any, v: Any, options: dict[str, Any]) -> tuple[int, int, int, int]:
    """The shape of one state for each sequence of the call."""
    _arrays.require_array(q, "q")
    query_shape, value_shape = q.shape, v.shape
    if len(query_shape) != 4:
        raise ValueError(f"q: expected shape [B, T, H, K], got {list(query_shape)}")
    if len(value_shape) != 4:
        raise ValueError(f"v: expected shape [B, T, HV, V], got {list(value_shape)}")
    sequences, _, heads, value_dim = value_shape
    cu_seqlens = options.get("cu_seqlens")
    if cu_seqlens is not None:
        try:
            sequences = max(len(cu_seqlens) - 1, 0)
        except TypeError:
            raise TypeError(f"cu_seqlens: expected N + 1 offsets, got {cu_seqlens!r}") from None
    if options.get("state_layout") == "vk":
        return sequences, heads, value_dim, query_shape[3]
    return sequences, heads, query_shape[3], value_dim


def _wants_new_state(options: dict[str, Any]) -> bool:
    """Pops `output_final_state`."""
    if not options.pop("output_final_state", False) or options.get("final_state") is not None:
        return False
    if options.get("read_slots") is not None or options.get("write_slots") is not None:
        raise ValueError(
            "output_final_state: with read_slots or write_slots, pass the pool as final_state"
        )
    return True


def _new_state(q: Any, v: Any, options: dict[str, Any]) -> Any:
    initial_state = options.get("initial_state")
    # The quickest way. The call refuses an initial state of the wrong shape.
    if _arrays.is_float32_tensor(initial_state) and v.itemsize < 8:
        return _arrays.empty_like(initial_state, "initial_state")
    dtype = "float64" if v.itemsize == 8 else "float32"
    return _arrays.empty(v, state_shape(q, v, options), dtype)


def allocate_results(inputs: Inputs, options: dict[str, Any]) -> tuple[Any, Any]:
    """Returns (out, final_state). Stores new ones in `options` and pops `output_final_state`."""
    out, final_state, v = options.get("out"), options.get("final_state"), inputs[2]
    if out is None:
        out = options["out"] = _arrays.empty_like(v, "v")
    else:
        _arrays.require_array(v, "v")
    if _wants_new_state(options):
        final_state = options["final_state"] = _new_state(inputs[0], v, options)
    return out, final_state


def forward(inputs: Inputs, options: dict[str, Any]) -> tuple[Any, Any]:
    """Runs the call and returns (out, final_state). Consumes `options`."""
    callers = _WRITTEN.intersection(options)
    new_pool = _logged_pools.attach(options) if _logged_pools.POOLS or "log" in options else None
    results = allocate_results(inputs, options)
    _native.forward(inputs, options)
    if new_pool is not None:
        _logged_pools.remember(new_pool, options["log"])
    for name in callers:
        _arrays.mark_written(options[name])
    return results


def plan(inputs: Inputs, options: dict[str, Any]) -> tuple[str, int, int]:
    """The kernel, the algorithm and the workspace's size. Consumes `options`."""
    _arrays.require_array(inputs[2], "v")
    _logged_pools.attach(options, flushes=False)
    new_state = state_shape(inputs[0], inputs[2], options) if _wants_new_state(options) else None
    return _native.plan_forward(inputs, options, new_state)
