"""One layer of a served model: its weights, settings and pools, bound once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic

from deltarule._api import gated_delta_rule
from deltarule._log import flush_log
from deltarule._logged_pools import FLUSH_SETTINGS
from deltarule._options import BOUND, ArrayT, Indices, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Layer(Generic[ArrayT]):
    """`gated_delta_rule` on a pool of states `[slots, HV, K, V]`, which each call updates in place.

    The keywords are those of `gated_delta_rule` that stay the same from step to step: the weights,
    the activations, `conv_state`, `log`, the layout and the like. Each method returns the output.
    `slots` names each sequence's slot; by default sequence n has slot n.
    """

    def __init__(self, state: ArrayT, **settings: Unpack[Options]) -> None:
        for name in settings:
            if name not in BOUND:
                raise TypeError(
                    f"{name}: expected a keyword that a Layer binds: {', '.join(BOUND)}"
                )
        self.state: ArrayT = state
        self._settings: dict[str, Any] = {**settings}
        self._in_place: dict[str, Any] = self._settings | {
            "initial_state": state,
            "final_state": state,
        }
        self._has_log = settings.get("log") is not None

    def prefill(
        self,
        q: ArrayT,
        k: ArrayT,
        v: ArrayT,
        g: ArrayT | None = None,
        beta: ArrayT | None = None,
        w: ArrayT | None = None,
        *,
        norm_gate: ArrayT | None = None,
        cu_seqlens: Indices | None = None,
        slots: Indices | None = None,
        has_initial_state: Indices | None = None,
        write_slots: Indices | None = None,
        checkpoint_positions: Indices | None = None,
        checkpoint_slots: Indices | None = None,
        accepted: Indices | None = None,
        out: ArrayT | None = None,
    ) -> ArrayT:
        """Runs prompts, or a mix of prompts and decodes. Checkpoints go to the pool itself."""
        saves = checkpoint_positions is not None or checkpoint_slots is not None
        return self._run(
            (q, k, v, g, beta, w),
            self._in_place,
            norm_gate=norm_gate,
            cu_seqlens=cu_seqlens,
            read_slots=slots,
            has_initial_state=has_initial_state,
            write_slots=write_slots,
            checkpoints=self.state if saves else None,
            checkpoint_positions=checkpoint_positions,
            checkpoint_slots=checkpoint_slots,
            accepted=accepted,
            log_mode="flush" if self._has_log else None,
            out=out,
        )

    def decode(
        self,
        q: ArrayT,
        k: ArrayT,
        v: ArrayT,
        g: ArrayT | None = None,
        beta: ArrayT | None = None,
        w: ArrayT | None = None,
        *,
        norm_gate: ArrayT | None = None,
        slots: Indices | None = None,
        accepted: Indices | None = None,
        out: ArrayT | None = None,
    ) -> ArrayT:
        """Runs `[N, 1, ...]` new tokens. With a log, it writes a state only when that is full."""
        return self._run(
            (q, k, v, g, beta, w),
            self._in_place,
            norm_gate=norm_gate,
            read_slots=slots,
            accepted=accepted,
            log_mode="decode" if self._has_log else None,
            out=out,
        )

    def verify(
        self,
        q: ArrayT,
        k: ArrayT,
        v: ArrayT,
        g: ArrayT | None = None,
        beta: ArrayT | None = None,
        w: ArrayT | None = None,
        *,
        norm_gate: ArrayT | None = None,
        cu_seqlens: Indices | None = None,
        slots: Indices | None = None,
        accepted: Indices | None = None,
        parents: Indices | None = None,
        out: ArrayT | None = None,
    ) -> ArrayT:
        """Runs drafts, after the `accepted` ones of the last call.

        With a log, they go there. Without one, `slots` is `[N, D]`: the state after each draft goes
        to a slot of its own, and a sequence starts from the slot in column `accepted - 1`.
        """
        if self._has_log:
            bound = self._in_place | {"read_slots": slots}
        elif accepted is None:
            raise ValueError("accepted: expected a count for each sequence (1 at first), got None")
        else:
            bound = self._settings | {"token_states": self.state, "token_slots": slots}
        return self._run(
            (q, k, v, g, beta, w),
            bound,
            norm_gate=norm_gate,
            cu_seqlens=cu_seqlens,
            accepted=accepted,
            parents=parents,
            out=out,
        )

    def flush(self, slots: Indices | None = None, *, accepted: Indices | None = None) -> None:
        """Brings slots up to date, before anything but this library uses them. See `flush_log`."""
        if self._has_log:
            settings = {name: self._settings.get(name) for name in FLUSH_SETTINGS}
            if settings["conv_state"] is None:
                del settings["conv_weight"]
            flush_log(self.state, self._settings["log"], slots, accepted=accepted, **settings)

    def _run(self, inputs: tuple[Any, ...], bound: dict[str, Any], **given: Any) -> ArrayT:
        q, k, v, g, beta, w = inputs
        out: ArrayT = gated_delta_rule(q, k, v, g, beta, w, **bound, **given)[0]
        return out
