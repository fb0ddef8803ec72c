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

from deltarule import _autograd, _eager, _gradients
from deltarule._options import DIFFERENTIABLE, INPUTS, TENSORS
from deltarule._relay import relay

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

    Returns:
        This rank's output, and if asked for, the final states of the sequences that end here, with
        zeros for the others. Sum these over ranks, as also the gradients of `initial_state`,
        `a_log` and `dt_bias`.
    """
    if not isinstance(q, Tensor):
        raise TypeError(f"q: expected a torch.Tensor, got {type(q).__name__}")
    keywords: dict[str, Any] = dict(options)
    offsets = keywords.pop("cu_seqlens", None)
    given = _autograd.given_arguments((q, k, v, g, beta, w), keywords)
    _autograd.refuse_layer(given, "a call across ranks")
    _autograd.refuse_all_but(given, ())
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
        given["initial_state"] = (state.mT if transposed else state)[share.first : share.end]

    tensors = [given.get(name) for name in TENSORS]
    out, states = _AcrossRanks.apply(share, _autograd.settings_of(given), *tensors)
    if not given.get("output_final_state"):
        return out, None
    ended = states[: share.outgoing.start] if share.sends else states
    padding = (0, 0, 0, 0, 0, 0, share.first, sequences - share.first - len(ended))
    return out, torch.nn.functional.pad(ended.mT if transposed else ended, padding)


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
        for name in (*INPUTS, "d_out", "initial_state", "d_final_state"):
            if (tensor := tensors.get(name)) is not None:
                selected[name] = tensor[part] if name.endswith("state") else tensor[:, rows]
        return selected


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


def _ordered(tensors: dict[str, Any]) -> list[Any]:
    return [tensors[name] for name in TENSORS]


def _forward(tensors: dict[str, Any], settings: dict[str, Any]) -> tuple[Tensor, Any]:
    return _gradients.forward(_ordered(tensors), settings | {"output_final_state": True})[:2]


def _transition(tensors: dict[str, Any], settings: dict[str, Any], like: Tensor) -> Any:
    """M in S -> M S + N: what these tokens make of the identity when they write nothing."""
    *leading, keys, _ = like.shape
    zeros = tensors["v"].new_zeros((*tensors["v"].shape[:3], keys))
    identity = torch.eye(keys, dtype=like.dtype, device=like.device).repeat(*leading, 1, 1)
    changes = {"v": zeros, "w": None if tensors["w"] is None else zeros, "initial_state": identity}
    return _forward(tensors | changes, settings)[1]


def _with_rows(states: Tensor | None, part: slice, rows: Tensor, like: Tensor) -> Tensor:
    """A copy of `states`, or zeros, with `rows` in place of `part`."""
    result = torch.zeros_like(like) if states is None else like.copy_(states)
    result[part] = rows
    return result


class _AcrossRanks(torch.autograd.Function):
    """Each rank sums up its tokens as an affine map of the state, or of its gradient."""

    @staticmethod
    def forward(ctx: Any, share: _Share, settings: dict[str, Any], *ordered: Any) -> Any:
        tensors = dict(zip(TENSORS, ordered, strict=True))
        states = _gradients.allocate_results(ordered, {"output_final_state": True})[1]
        assert states is not None
        transition = written = None
        if share.sends:
            last = share.select(tensors, share.outgoing)
            if share.passes_on:
                last = last | {"initial_state": None}
                transition = _transition(last, settings, states)
            written = _forward(last, settings)[1]
        chains = share.incoming_ranks, share.outgoing_ranks
        incoming = relay(transition, written, states[share.incoming], *chains, share.group)
        if incoming is not None:
            start = _with_rows(tensors["initial_state"], share.incoming, incoming, states)
            tensors["initial_state"] = start
        ctx.share, ctx.settings = share, settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(transition, *_ordered(tensors))
        return _forward(tensors, settings)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_states: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("create_graph: deltarule has no second derivatives")
        share, settings = ctx.share, ctx.settings
        transition, *ordered = ctx.saved_tensors
        tensors = dict(zip(TENSORS, ordered, strict=True))
        like = ordered[0].new_empty(
            _eager.state_shape(tensors["q"], tensors["v"], tensors),
            dtype=torch.promote_types(ordered[0].dtype, torch.float32),
        )
        read = None
        if share.receives:
            head = share.select(
                tensors | {"d_out": d_out, "d_final_state": d_states}, share.incoming
            )
            read = torch.empty_like(like[share.incoming])
            only_state = [read if name == "initial_state" else None for name in DIFFERENTIABLE]
            d_results = head["d_out"], head["d_final_state"], None
            _gradients.backward(_ordered(head), settings, d_results, only_state)
        chains = share.outgoing_ranks[::-1], share.incoming_ranks[::-1]
        transposed = None if transition is None else transition.mT
        returned = relay(transposed, read, like[share.outgoing], *chains, share.group)
        if returned is not None:
            d_states = _with_rows(d_states, share.outgoing, returned, like)
        wanted = ctx.needs_input_grad[2 : 2 + len(DIFFERENTIABLE)]
        gradients = _gradients.allocate_gradients(ordered, wanted)
        _gradients.backward(ordered, settings, (d_out, d_states, None), gradients)
        d_initial_state = gradients[DIFFERENTIABLE.index("initial_state")]
        if share.receives and d_initial_state is not None:
            d_initial_state[share.incoming] = 0
        return None, None, *gradients, None
