"""Runs a call with flash-linear-attention's `cp_context` on our context parallelism."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deltarule import _autograd, distributed
from deltarule._options import TENSORS
from deltarule.compat._casts import Inputs, call, of_one_type
from deltarule.compat._checks import require_batch
from deltarule.compat._errors import Names, refuse, refuse_given, rename


@torch.compiler.disable
def run_across_ranks(
    inputs: Inputs, options: dict[str, Any], context: Any, names: Names, steps: int
) -> Tensor:
    """The output of this rank's tokens, each of which is `steps` rows."""
    q, _, v, *_ = inputs
    require_batch(q, v)
    share = _share(context, q.shape[1] // steps, steps)
    refuse_given("with cp_context", initial_state=options["initial_state"])
    if options["output_final_state"]:
        raise refuse("output_final_state", "False with cp_context", "True")
    if len(q) != 1:
        raise refuse("q", "B=1 with cp_context", str(len(q)))
    offsets = torch.tensor(share.offsets).to(q.device, non_blocking=True)
    # No state goes in or out, so its layout does not matter.
    options = options | {"cu_seqlens": offsets, "state_layout": None}
    inputs = of_one_type(inputs, names)
    if not share.receives and not share.sends:
        return call(inputs, options, names)[0].to(q.dtype)
    try:
        with torch.autocast(q.device.type, enabled=False):
            given = _autograd.given_arguments(inputs, options)
            _autograd.refuse_all_but(given, ())
            tensors = [given.get(name) for name in TENSORS]
            out = distributed._AcrossRanks.apply(share, _autograd.settings_of(given), *tensors)[0]
    except (TypeError, ValueError) as error:
        rename(error, names)
        raise
    return out.to(q.dtype)  # type: ignore[no-any-return]


def _share(context: Any, tokens: int, steps: int) -> distributed._Share:
    """A context holds its rank's offsets, and how far the first and the last sequence reach."""
    if getattr(context, "cu_seqlens", None) is None:
        raise refuse("cp_context", "a context with cu_seqlens", f"a {type(context).__name__}")
    if context.layout != "contiguous":
        raise refuse("cp_context", "the layout 'contiguous'", repr(context.layout))
    if context.pre_num_ranks_dev is not None or context.post_num_ranks_dev is not None:
        raise refuse("cp_context", "counts of ranks on the host", "tensors for a CUDA graph")
    on_host = context.cu_seqlens_cpu
    offsets = (context.cu_seqlens if on_host is None else on_host).tolist()
    if len(offsets) < 2 or offsets != sorted(offsets) or (offsets[0], offsets[-1]) != (0, tokens):
        raise refuse("cp_context", f"offsets that rise from 0 to T={tokens}", str(offsets))
    before, after = context.pre_num_ranks or 0, context.post_num_ranks or 0
    incoming = outgoing = range(0)
    if before or after:
        rank, ranks = dist.get_rank(context.group), dist.get_world_size(context.group)
        if not 0 <= rank - before <= rank <= rank + after < ranks:
            got = f"{before} before rank {rank} and {after} after it"
            raise refuse("cp_context", f"neighbours among the group's {ranks} ranks", got)
        chain = range(rank - before, rank + after + 1)
        is_one_sequence = len(offsets) == 2
        if before:
            incoming = chain if is_one_sequence else chain[: before + 1]
        if after:
            outgoing = chain if is_one_sequence else chain[before:]
    rows = [offset * steps for offset in offsets]
    return distributed._Share(context.group, 0, len(offsets) - 1, rows, incoming, outgoing)
