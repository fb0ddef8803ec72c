"""Turns vLLM's description of a step, its `GDNAttentionMetadata`, into calls on its pools."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from deltarule.engines._tokens import Tokens

_NULL_BLOCK = 0


def run_step(step: Any, tokens: Tokens, conv_state: Tensor, pool: Tensor, **layer: Any) -> None:
    """`conv_state` is [slots, C, W - 1 + drafts], and `layer` has the weights and activations."""
    history = layer["conv_weight"].shape[1] - 1
    if conv_state.shape[2] > history:
        conv_state = conv_state.unfold(2, history, 1).transpose(1, 2)
    layer.update(conv_state=conv_state, padding_slot=_NULL_BLOCK, state_layout="vk", l2_norm=True)
    if step.num_spec_decodes and step.num_prefills:
        _verify_and_prefill(step, tokens, pool, layer)
        return
    if step.num_actual_tokens < tokens.out.shape[0]:
        tokens = tokens.rows(slice(step.num_actual_tokens))
    if step.num_spec_decodes:
        _verify(step, tokens, pool, layer)
    elif step.num_prefills:
        _prefill(step, tokens, pool, layer)
    elif step.num_decodes:
        slots = step.non_spec_state_indices_tensor[: step.num_actual_tokens]
        tokens.run(1, initial_state=pool, final_state=pool, read_slots=slots, **layer)


def _prefill(step: Any, tokens: Tokens, pool: Tensor, layer: dict[str, Any]) -> None:
    """Prompts, and the decodes that come before them."""
    # Empty sequences may pad the batch, with slots that are not theirs.
    count = step.num_decodes + step.num_prefills
    checkpoints = {}
    if step.checkpoint is not None:
        checkpoints = {
            "checkpoints": pool,
            "checkpoint_positions": step.checkpoint.checkpoint_offsets[:count, None],
            "checkpoint_slots": step.checkpoint.state_indices[:count, None],
        }
    tokens.run(
        0,
        cu_seqlens=step.non_spec_query_start_loc[: count + 1],
        initial_state=pool,
        final_state=pool,
        read_slots=step.non_spec_state_indices_tensor[:count],
        has_initial_state=step.has_initial_state[:count],
        **checkpoints,
        **layer,
    )


def _verify(step: Any, tokens: Tokens, pool: Tensor, layer: dict[str, Any]) -> None:
    count = step.num_spec_decodes
    tokens.run(
        0,
        cu_seqlens=step.spec_query_start_loc[: count + 1],
        token_states=pool,
        token_slots=step.spec_state_indices_tensor[:count],
        accepted=step.num_accepted_tokens[:count],
        **layer,
    )


def _verify_and_prefill(step: Any, tokens: Tokens, pool: Tensor, layer: dict[str, Any]) -> None:
    if all(step.spec_sequence_masks_cpu.tolist()[: step.num_spec_decodes]):
        drafts = step.num_spec_decode_tokens
        _verify(step, tokens.rows(slice(drafts)), pool, layer)
        _prefill(step, tokens.rows(slice(drafts, drafts + step.num_prefill_tokens)), pool, layer)
        return
    # vLLM sorts sequences without drafts by length, so a tiny prompt can come between two decodes.
    for run, rows in ((_verify, step.spec_token_indx), (_prefill, step.non_spec_token_indx)):
        gathered = tokens.rows(rows)
        run(step, gathered, pool, layer)
        tokens.out[rows] = gathered.out
