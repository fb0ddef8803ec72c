"""Context parallelism: the tokens of a sequence, or of a packed batch, cut across ranks."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from deltarule import _autograd, _eager, _gradients, _rank_histories, _rank_maps
from deltarule._options import DIFFERENTIABLE, INPUTS, TENSORS
from deltarule._relay import States, relay, relay_gradient

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from deltarule._options import Options

__all__ = ["gated_delta_rule"]


@torch.compiler.disable
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    w: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    rank_tokens: Sequence[int] | None = None,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor | None]:
    """`deltarule.gated_delta_rule` on tokens that the ranks of `group` hold in consecutive runs.

    Every rank must make this call, and its backward if any does.

    Args:
        q, k, v, g, beta, w: this rank's tokens. Ranks may hold different numbers, even none.
        cu_seqlens: the offsets of the whole packed batch, the same on every rank.
        rank_tokens: how many tokens each rank holds. Only `cu_seqlens` needs this; if it is not
            given, the ranks exchange it, which waits for the device.
        initial_state: of every sequence. Only the rank where a sequence starts reads its row.
        conv_state: likewise. With `output_final_state` it is overwritten as the final states are.

    Returns:
        This rank's output, and if asked for, the final states of the sequences that end here, with
        zeros for the others. Sum these over ranks, as also the gradients of `initial_state`,
        `conv_state` and the weights.
    """
    if not isinstance(q, Tensor):
        raise TypeError(f"q: expected a torch.Tensor, got {type(q).__name__}")
    keywords: dict[str, Any] = dict(options)
    offsets = keywords.pop("cu_seqlens", None)
    given = _autograd.given_arguments((q, k, v, g, beta, w), keywords)
    _autograd.refuse_all_but(given, ())
    _autograd.check_trained_layer(given)
    sequences, *state_dims = _eager.state_shape(q, v, given | {"cu_seqlens": offsets})
    if offsets is None:
        share = _dense_share(sequences, group)
    else:
        share = _packed_share(offsets, _count_tokens(q, rank_tokens, group), group)
        given["cu_seqlens"] = torch.tensor(share.offsets).to(q.device, non_blocking=True)

    # The exchange works on [K, V] states.
    transposed = given.get("state_layout") == "vk"
    if transposed:
        del given["state_layout"]
    if (state := given.get("initial_state")) is not None:
        if list(state.shape) != [sequences, *state_dims]:
            raise ValueError(
                f"initial_state: expected shape {[sequences, *state_dims]}, got {list(state.shape)}"
            )
        state = state.mT if transposed else state
        given["initial_state"] = state if offsets is None else state[share.first : share.end]

    if (history := given.get("conv_state")) is not None:
        given["conv_state"] = _own_histories(given, sequences, share)

    tensors = [given.get(name) for name in TENSORS]
    out, states, histories = _AcrossRanks.apply(share, _autograd.settings_of(given), *tensors)
    if not given.get("output_final_state"):
        return out, None
    if history is not None:
        history.copy_(_of_ended(histories, sequences, share))
    return out, _of_ended(states.mT if transposed else states, sequences, share)


def _own_histories(given: dict[str, Any], sequences: int, share: _Share) -> Tensor:
    history: Tensor = given["conv_state"]
    if len(history) != sequences:
        raise ValueError(f"conv_state: expected N={sequences} histories, got {len(history)}")
    if "initial_state" not in given and not given.get("output_final_state"):
        raise ValueError("conv_state: expected initial_state or output_final_state with it")
    return history[share.first : share.end].clone()  # the caller's is overwritten


def _of_ended(results: Tensor, sequences: int, share: _Share) -> Tensor:
    """A row for each sequence of the whole batch: zeros, unless it ends on this rank."""
    ended = results[: share.outgoing.start] if share.sends else results
    around = share.first, sequences - share.first - len(ended)
    return torch.nn.functional.pad(ended, (0, 0) * (results.ndim - 1) + around)


@dataclass(frozen=True)
class _Share:
    """This rank's part of the sequences."""

    group: dist.ProcessGroup | None
    first: int  # the sequences that it has a part in, by their indices in the whole batch
    end: int
    offsets: list[int] | None  # of those, in its own tokens; None for a dense batch
    incoming_ranks: range  # that share the sequence which comes from earlier ranks, if one does
    outgoing_ranks: range  # likewise, the one that goes on to later ranks

    @property
    def receives(self) -> bool:
        return len(self.incoming_ranks) > 0

    @property
    def sends(self) -> bool:
        return len(self.outgoing_ranks) > 0

    @property
    def passes_on(self) -> bool:
        """Whether one sequence runs right through this rank."""
        return self.receives and self.incoming_ranks == self.outgoing_ranks

    @property
    def incoming(self) -> slice:
        """Among this rank's states."""
        return slice(0, None if self.offsets is None else 1)

    @property
    def outgoing(self) -> slice:
        return slice(0 if self.offsets is None else self.end - self.first - 1, None)

    def select(self, tensors: dict[str, Any], part: slice) -> dict[str, Any]:
        """The call on only the incoming or the outgoing sequence."""
        if self.offsets is None:
            return tensors
        rows = slice(self.offsets[part.start], self.offsets[part.start + 1])
        selected = tensors | {"cu_seqlens": None}
        for name in (*INPUTS, "norm_gate", "d_out", "initial_state", "conv_state", "d_final_state"):
            if (tensor := tensors.get(name)) is not None:
                selected[name] = tensor[part] if name.endswith("state") else tensor[:, rows]
        return selected

    def link(self, tokens: int, columns: int) -> _rank_histories.Link:
        """For histories of that many columns."""
        rank = dist.get_rank(self.group)
        begin, end = self.offsets[-2:] if self.offsets and self.sends else (0, tokens)
        return _rank_histories.Link(
            self.group,
            rank - 1 if self.receives else None,
            rank + 1 if self.sends else None,
            self.incoming,
            self.outgoing,
            slice(max(begin, end - columns), end),
            self.passes_on and end - begin < columns,
        )


def _dense_share(batch: int, group: dist.ProcessGroup | None) -> _Share:
    rank, ranks = dist.get_rank(group), range(dist.get_world_size(group))
    nobody = range(0)
    return _Share(
        group, 0, batch, None, ranks if rank > 0 else nobody, ranks if rank < ranks[-1] else nobody
    )


def _count_tokens(
    q: Tensor, rank_tokens: Sequence[int] | None, group: dist.ProcessGroup | None
) -> list[int]:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank_tokens is None:
        counts = torch.zeros(ranks, dtype=torch.int64, device=q.device)
        counts[rank] = q.shape[1]
        dist.all_reduce(counts, group=group)
        return counts.tolist()
    if len(rank_tokens) != ranks or rank_tokens[rank] != q.shape[1] or min(rank_tokens) < 0:
        raise ValueError(
            f"rank_tokens: expected {ranks} counts, with T={q.shape[1]} for rank {rank}, "
            f"got {list(rank_tokens)}"
        )
    return list(rank_tokens)


def _packed_share(cu_seqlens: Any, rank_tokens: list[int], group: Any) -> _Share:
    offsets = torch.as_tensor(cu_seqlens)
    if offsets.ndim != 1 or offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens: expected N + 1 integers, got {cu_seqlens!r}")
    bounds = offsets.tolist()
    cuts = [0, *itertools.accumulate(rank_tokens)]
    if not bounds or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > cuts[-1]:
        raise ValueError(
            f"cu_seqlens: expected offsets that rise within 0 to {cuts[-1]}, got {bounds}"
        )

    def holder(token: int) -> int:
        return min(bisect.bisect_right(cuts, token), len(rank_tokens)) - 1

    # An empty sequence belongs to the rank that holds the token after it.
    spans = [
        range(holder(start), holder(max(start, end - 1)) + 1)
        for start, end in itertools.pairwise(bounds)
    ]
    rank = dist.get_rank(group)
    first = sum(span[-1] < rank for span in spans)
    end = sum(span[0] <= rank for span in spans)
    nobody = range(0)
    return _Share(
        group,
        first,
        end,
        [min(max(bound - cuts[rank], 0), rank_tokens[rank]) for bound in bounds[first : end + 1]],
        spans[first] if first < end and spans[first][0] < rank else nobody,
        spans[end - 1] if first < end and spans[end - 1][-1] > rank else nobody,
    )


def _travelling(call: dict[str, Any], share: _Share) -> States:
    q, v = call["q"], call["v"]
    shape = len(q) if share.offsets is None else 1, v.shape[2], q.shape[3], v.shape[3]
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    # float32 may mean TF32, which only bfloat16's bound hides.
    return States(shape, q, dtype, dtype if q.dtype == torch.bfloat16 else torch.float64)


def _with_rows(states: Tensor | None, part: slice, rows: Tensor, share: _Share) -> Tensor:
    """This rank's `states`, or zeros, with `rows` in place of `part`."""
    sequences = share.end - share.first
    if len(rows) == sequences:
        return rows
    shape = (sequences, *rows.shape[1:])
    result = rows.new_zeros(shape) if states is None else rows.new_empty(shape).copy_(states)
    result[part] = rows
    return result


def _options_of(call: dict[str, Any]) -> dict[str, Any]:
    return {name: call[name] for name in TENSORS[len(INPUTS) :]} | {"output_final_state": True}


def _receive_histories(call: dict[str, Any], share: _Share) -> Tensor:
    """The history of each of this rank's sequences at its first token here."""
    given, weight, q = call["conv_state"], call["conv_weight"], call["q"]
    if given is None:
        histories: Tensor = q.new_zeros(share.end - share.first, *weight.shape)
    else:  # a history counts only beside an initial state
        histories = torch.zeros_like(given) if call["initial_state"] is None else given.clone()
    link = share.link(q.shape[1], histories.shape[2])
    _rank_histories.receive(link, [call[name] for name in "qkv"], histories)
    return histories


class _AcrossRanks(torch.autograd.Function):
    """Each rank sums up its tokens as an affine map of the state, or of its gradient."""

    @staticmethod
    def forward(ctx: Any, share: _Share, settings: dict[str, Any], *ordered: Any) -> Any:
        call = dict(zip(TENSORS, ordered, strict=True))
        ctx.reads_histories = call["initial_state"] is not None
        if call["conv_weight"] is not None:
            _eager.plan(ordered[: len(INPUTS)], _options_of(call) | settings)  # refuses bad shapes
            call["conv_state"] = _receive_histories(call, share)
        states, own, reads = _travelling(call, share), None, None
        if share.passes_on:
            own, reads = _rank_maps.whole_map(share.select(call, share.outgoing), settings, states)
        elif share.sends:
            own = _rank_maps.final_state(share.select(call, share.outgoing), settings, states)
        chains = share.incoming_ranks, share.outgoing_ranks
        incoming, transitions = relay(own, states, *chains, share.group)
        if incoming is not None:
            call["initial_state"] = _with_rows(
                call["initial_state"], share.incoming, incoming, share
            )
        extras = {"output_final_state": True, "saves": any(ctx.needs_input_grad)}
        *results, saved = _gradients.forward(_rank_maps.ordered(call), settings | extras)
        ctx.share, ctx.settings = share, settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(reads, saved, *_rank_maps.ordered(call), *transitions)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_states: Any, d_histories: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("create_graph: deltarule has no second derivatives")
        share, settings = ctx.share, ctx.settings
        reads, saved, *rest = ctx.saved_tensors
        ordered, transitions = rest[: len(TENSORS)], rest[len(TENSORS) :]
        call = dict(zip(TENSORS, ordered, strict=True))
        states, own = _travelling(call, share), None
        if share.receives:
            first = share.select(call | {"d_out": d_out, "d_final_state": d_states}, share.incoming)
            of_first = saved if first["q"].shape == call["q"].shape else None
            own = _rank_maps.own_gradient(first, settings, reads, of_first, states)
        returned = relay_gradient(own, transitions, states, share.outgoing_ranks, share.group)
        if returned is not None:
            d_states = _with_rows(d_states, share.outgoing, returned, share)

        needed = dict(zip(DIFFERENTIABLE, ctx.needs_input_grad[2:], strict=False))
        convolves = call["conv_weight"] is not None
        wanted = needed | dict.fromkeys((*"qkv", "conv_state") if convolves else (), True)
        gradients = _gradients.allocate_eager_gradients(ordered, list(wanted.values()))
        _gradients.backward(ordered, settings, (d_out, d_states, d_histories), gradients, saved)
        d: dict[str, Any] = dict(zip(DIFFERENTIABLE, gradients, strict=True))
        if share.receives and needed["initial_state"]:
            d["initial_state"][share.incoming] = 0
        if convolves:
            link = share.link(call["q"].shape[1], d["conv_state"].shape[2])
            _rank_histories.return_gradient(link, [d[name] for name in "qkv"], d["conv_state"])
            if not ctx.reads_histories:
                d["conv_state"].zero_()
        return None, None, *(d[name] if needed[name] else None for name in DIFFERENTIABLE), None
