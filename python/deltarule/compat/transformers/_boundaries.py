"""Where packed documents start, from any of the ways in which transformers marks them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def find_offsets(
    inputs: Tensor,
    cu_seq_lens_q: Any,
    cu_seqlens: Any,
    seq_idx: Tensor | None,
    position_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor | None:
    """The documents' offsets in the rows of `inputs` [B, T, ...], laid end to end.

    Returns None if each row is one document, which a compiled graph cannot tell.
    """
    rows, tokens = inputs.shape[:2]
    if inputs.is_meta or rows * tokens == 0:
        return None
    marks = [
        None if mark is None else torch.as_tensor(mark, device=inputs.device)
        for mark in (cu_seq_lens_q, cu_seqlens, seq_idx, position_ids, attention_mask)
    ]
    if torch.compiler.is_compiling():
        recorded: Tensor = _offsets_operator(*marks, rows, tokens)
        # A GPU's convolution is chosen by a bound on its size.
        torch._check(recorded.shape[0] <= rows * tokens + 1)
        return recorded
    offsets = _offsets(*marks, rows, tokens)  # type: ignore[call-arg, arg-type]
    return offsets if len(offsets) > rows + 1 else None


def document_of_each_token(offsets: Tensor, tokens: Tensor) -> Tensor:
    return torch.searchsorted(offsets, tokens, right=True) - 1


def _offsets(
    cu_seq_lens_q: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    position_ids: Tensor | None,
    attention_mask: Tensor | None,
    rows: int,
    tokens: int,
) -> Tensor:
    # Each is [B, T - 1]: whether a document starts after that token.
    cuts = {
        name: _cuts_at(name, offsets, rows, tokens)
        for name, offsets in (("cu_seq_lens_q", cu_seq_lens_q), ("cu_seqlens", cu_seqlens))
        if offsets is not None
    }
    if seq_idx is not None:
        cuts["seq_idx"] = _steps("seq_idx", seq_idx, rows, tokens) != 0
    steps = None
    if position_ids is not None:
        steps = _steps("position_ids", position_ids, rows, tokens)
        cuts = cuts or {"position_ids": steps <= 0}
    (name, cut), *others = cuts.items()
    for other, other_cut in others:
        if not torch.equal(cut, other_cut):
            raise ValueError(f"{other}: expected the same documents as in {name}")
    if cut.any():
        if attention_mask is not None:
            if (_steps("attention_mask", attention_mask.int(), rows, tokens) > 0).any():
                raise ValueError("attention_mask: expected padding only after packed documents")
            real_cut = cut & attention_mask[:, 1:].bool()
        else:
            real_cut = cut
        if steps is not None and (real_cut & (steps == 1)).any():
            raise ValueError(f"position_ids: expected them to restart at each document of {name}")
    starts = torch.cat([cut.new_ones(rows, 1), cut], dim=1).flatten()
    return torch.cat([starts, starts.new_ones(1)]).nonzero().flatten()


def _steps(name: str, values: Tensor, rows: int, tokens: int) -> Tensor:
    if values.shape not in ((rows, tokens), (1, tokens)):
        raise ValueError(f"{name}: expected shape [{rows}, {tokens}], got {list(values.shape)}")
    return values.expand(rows, tokens).diff()


def _cuts_at(name: str, offsets: Tensor, rows: int, tokens: int) -> Tensor:
    """A single row may end in padding that the offsets leave out."""
    total = rows * tokens
    listed = offsets.tolist() if offsets.ndim == 1 else []
    is_whole = listed and listed[0] == 0 and (total if rows > 1 else 0) <= listed[-1] <= total
    if offsets.is_floating_point() or not is_whole or listed != sorted(listed):
        raise ValueError(f"{name}: expected integers that rise from 0 to {total}, got {offsets}")
    starts = offsets.new_zeros(total + 1, dtype=torch.bool).index_fill(0, offsets.long(), True)
    return starts[:total].view(rows, tokens)[:, 1:]


# As an operator, the checks run in a compiled graph too.
_offsets_operator = torch.library.custom_op(
    "deltarule::document_offsets",
    _offsets,
    mutates_args=(),
    schema="(Tensor? cu_seq_lens_q, Tensor? cu_seqlens, Tensor? seq_idx, Tensor? position_ids, "
    "Tensor? attention_mask, SymInt rows, SymInt tokens) -> Tensor",
)


@_offsets_operator.register_fake
def _offsets_shape(*arguments: Any) -> Tensor:
    mark: Tensor = next(argument for argument in arguments if argument is not None)
    return mark.new_empty(torch.library.get_ctx().new_dynamic_size(min=2), dtype=torch.int64)
