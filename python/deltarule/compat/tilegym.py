"""Replaces TileGym's `recurrent_gated_delta_rule`."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor

from deltarule import Options
from deltarule.compat import fla
from deltarule.compat._casts import call_with_any_types
from deltarule.compat._errors import refuse

__all__ = ["recurrent_gated_delta_rule"]

_NAMES = {"q": "query", "k": "key", "v": "value", "l2_norm": "use_qk_l2norm_in_kernel"}

# TileGym's function is swapped in for others, whose keywords then reach it. These are the ones with
# which a caller expects another result: FLA's, our own, and transformers' for packed documents.
_STEERING = {"chunk_size", "chunk_indices", "disable_recompute", "safe_gate", "use_graph"}
_STEERING |= {"max_num_seqs", "algorithm", "isa", "threads", "workspace"}
_CHANGES_RESULT = {
    *inspect.signature(fla.chunk_kda).parameters,
    *inspect.signature(fla.fused_recurrent_gated_delta_rule).parameters,
    *Options.__annotations__,
    *("w", "head_first", "transpose_state_layout", "ssm_state_indices", "initial_state_indices"),
    *("num_accepted_tokens", "inplace_final_state"),
} - _STEERING
_PACKING = ("cu_seqlens_cpu", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet on [B, T, H, D] inputs, with a float32 state [B, H, K, V].

    Of further keywords, `cu_seqlens` packs sequences, and those with which a related function would
    give another result are refused. The others are accepted, as in TileGym.
    """
    cu_seqlens = kwargs.pop("cu_seqlens", None)
    for name, given in kwargs.items():
        changes_result = cu_seqlens is None if name in _PACKING else name in _CHANGES_RESULT
        if changes_result and given is not None and given is not False:
            remedy = "pass cu_seqlens" if name in _PACKING else "see deltarule.compat.fla"
            raise refuse(name, f"None, since TileGym ignores it ({remedy})", "a value")
    return call_with_any_types(
        query,
        key,
        value,
        g,
        beta,
        out_like=query,
        initial_state=initial_state,
        output_final_state=output_final_state,
        l2_norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        names=_NAMES,
    )
