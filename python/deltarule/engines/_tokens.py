"""A step's tokens, as views of a layer's projections, and the call that runs them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltarule import gated_delta_rule


class Heads(NamedTuple):
    """One shard's sizes."""

    qk: int
    value: int
    key_dim: int
    value_dim: int


class Tokens(NamedTuple):
    """Each has a row for each token, then heads, then channels if it has any."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    norm_gate: Tensor
    out: Tensor

    def rows(self, index: slice | Tensor) -> Tokens:
        return Tokens(*(tensor[index] for tensor in self))

    def run(self, axis: int, **options: Any) -> None:
        """`axis` is the one that they lack: 0 for a packed batch, 1 for a token a sequence."""
        q, k, v, g, beta, norm_gate, out = (tensor.unsqueeze(axis) for tensor in self)
        gated_delta_rule(q, k, v, g, beta, norm_gate=norm_gate, out=out, **options)


def kimi_tokens(
    heads: Heads, qkv: Tensor, g: Tensor, beta: Tensor, norm_gate: Tensor, out: Tensor
) -> Tokens:
    """Of KDA's projections, whose axes of size 1 and whose heads may or may not be split off."""
    rows = qkv.shape[0]
    keys, values = (rows, heads.qk, heads.key_dim), (rows, heads.value, heads.value_dim)
    q, k, v = qkv.split([heads.qk * heads.key_dim] * 2 + [heads.value * heads.value_dim], 1)
    return Tokens(
        q.view(keys),
        k.view(keys),
        v.view(values),
        g.view(rows, heads.value, heads.key_dim),
        beta.view(rows, heads.value),
        norm_gate.view(values),
        out.view(values),
    )


def qwen_tokens(heads: Heads, qkvz: Tensor, beta: Tensor, g: Tensor, out: Tensor) -> Tokens:
    """Of Qwen3.5's projection, whose rows are all of q, then k, v and the norm's gate."""
    keys, values = heads.qk * heads.key_dim, heads.value * heads.value_dim
    q, k, v, z = qkvz.split([keys, keys, values, values], 1)
    key_shape = (qkvz.shape[0], heads.qk, heads.key_dim)
    return Tokens(
        q.view(key_shape), k.view(key_shape), v.view_as(out), g, beta, z.view_as(out), out
    )


def ungroup_values(heads: Heads, qkvz: Tensor, ba: Tensor) -> Tensor:
    """Rows of v, the norm's gate, beta and g, out of Qwen3-Next's projections.

    Those hold them by q/k head, where no one stride leads from each value head to the next.
    """
    values = qkvz.unflatten(1, (heads.qk, -1))[..., 2 * heads.key_dim :]
    parts = (*values.chunk(2, 2), *ba.unflatten(1, (heads.qk, -1)).chunk(2, 2))
    return torch.cat([part.flatten(1) for part in parts], 1)


def grouped_tokens(heads: Heads, qkvz: Tensor, ungrouped: Tensor, out: Tensor) -> Tokens:
    """Of Qwen3-Next's projection and its `ungroup_values`."""
    groups, dim = qkvz.unflatten(1, (heads.qk, -1)), heads.key_dim
    v, z, beta, g = ungrouped.split([heads.value * heads.value_dim] * 2 + [heads.value] * 2, 1)
    q, k = groups[..., :dim], groups[..., dim : 2 * dim]
    return Tokens(q, k, v.view_as(out), g, beta, z.view_as(out), out)
