"""Stands in for transformers' chunked and recurrent functions, of both variants."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deltarule._api import gated_delta_rule
from deltarule.compat import fla
from deltarule.compat.transformers._code import Function, keywords_read_by

_GDN = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
NAMES = (*_GDN, "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention")

# Where FLA is installed, transformers hands it whichever of these the model was given.
_FLA_KEYWORDS = keywords_read_by(fla.chunk_gated_delta_rule) | keywords_read_by(fla.chunk_kda)
_TUNING_KEYWORDS = frozenset(("chunk_size", "cu_seqlens_cpu"))


def keywords_of(reference: Function) -> frozenset[str]:
    """The keywords that can change the function's result. It drops the model's other ones."""
    return (keywords_read_by(reference) | _FLA_KEYWORDS) - _TUNING_KEYWORDS


def replacement(reference: Function) -> Function:
    meaningful = keywords_of(reference)

    def recurrence(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Tensor | None = None,
        deltarule_offsets: Tensor | None = None,
        **others: object,
    ) -> tuple[Tensor, Tensor | None]:
        for name in others:
            if name in meaningful:
                raise TypeError(f"{name}: a patched layer's recurrence does not take this keyword")
        dtype = query.dtype
        # transformers computes in float32, whatever comes in.
        if not dtype == key.dtype == value.dtype or dtype == torch.float64:
            query, key, value = query.float(), key.float(), value.float()
        if initial_state is not None:  # the cache overwrites it, and a backward needs it
            initial_state = initial_state.to(torch.float32, copy=torch.is_grad_enabled())
        out, state = gated_delta_rule(
            query,
            key,
            value,
            g if g.dtype == query.dtype else g.float(),
            beta if beta.dtype == query.dtype else beta.float(),
            initial_state=initial_state,
            output_final_state=output_final_state,
            l2_norm=use_qk_l2norm_in_kernel,
            cu_seqlens=cu_seqlens if deltarule_offsets is None else deltarule_offsets,
        )
        return out.to(dtype), state

    return recurrence


def check(name: str, reference: Function) -> None:
    """Raises unless a function whose code is new to us gives the results of its replacement."""
    problem = f"model: its {name} is not the recurrence that deltarule computes"
    ours = replacement(reference)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for inputs, keywords in _probes(per_channel=name not in _GDN):
            actual = ours(*inputs, **keywords)
            try:
                torch.testing.assert_close(
                    actual, reference(*inputs, **keywords), rtol=1e-3, atol=1e-3
                )
            except Exception as error:
                raise ValueError(problem) from error


def _probes(per_channel: bool) -> list[tuple[tuple[Tensor, ...], dict[str, Any]]]:
    """Calls of more than a chunk, with decays from none to total and beta up to 2."""
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32)

    rows, key_dim, value_dim = (2, 70, 2), 4, 6
    q, k = uniform(2, *rows, key_dim) - 0.5
    v = 20 * uniform(*rows, value_dim) - 10
    g = -30 * uniform(*rows, *([key_dim] if per_channel else [])) ** 40
    state = uniform(rows[0], rows[2], key_dim, value_dim)
    inputs = (q, k, v, g, 2 * uniform(*rows))
    return [
        (inputs, {"initial_state": None, "output_final_state": False}),
        (
            inputs,
            {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True},
        ),
    ]
