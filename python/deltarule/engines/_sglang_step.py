"""Turns the metadata of SGLang's linear-attention back end into calls on its pools."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from deltarule.engines._tokens import Tokens

_PADDING_SLOT = 0


def run_step(
    backend: Any, batch: Any, tokens: Tokens, conv_state: Tensor, pool: Tensor, **layer: Any
) -> None:
    """A decode or a prefill. `conv_state` is [slots, C, W - 1]; `layer` has the weights."""
    layer.update(
        initial_state=pool,
        final_state=pool,
        conv_state=conv_state,
        padding_slot=_PADDING_SLOT,
        state_layout="vk",
        l2_norm=True,
    )
    if batch.logical_forward_mode.is_decode():
        slots = backend.forward_metadata.mamba_cache_indices
        if len(slots) < len(tokens.out):  # data parallelism pads the rows
            tokens.out[len(slots) :] = 0
            tokens = tokens.rows(slice(len(slots)))
        tokens.run(1, read_slots=slots[: len(tokens.out)], **layer)
        return
    if backend.prefill_graph_metadata is not None:
        sequences = _graph_sequences(backend.prefill_graph_metadata, conv_state.shape[2])
    else:
        sequences = _sequences(backend.forward_metadata, batch)
    tokens.run(
        0, checkpoints=pool if "checkpoint_slots" in sequences else None, **sequences, **layer
    )


def _checkpoints(tracked: Tensor, positions: Tensor, slots: Tensor) -> dict[str, Tensor]:
    return {
        "checkpoint_positions": positions[:, None],
        "checkpoint_slots": slots.masked_fill(~tracked, _PADDING_SLOT)[:, None],
    }


def _sequences(metadata: Any, batch: Any) -> dict[str, Tensor]:
    """Worked out by the first layer, and kept in the metadata, which lasts for one step."""
    sequences: dict[str, Tensor] | None = getattr(metadata, "deltarule_sequences", None)
    if sequences is None:
        sequences = metadata.deltarule_sequences = {
            "cu_seqlens": metadata.query_start_loc,
            "read_slots": metadata.mamba_cache_indices,
            "has_initial_state": batch.extend_prefix_lens > 0,
        }
        if metadata.has_mamba_track_mask:
            sequences |= _checkpoints(
                batch.mamba_track_mask, batch.mamba_track_aligned_lens(), batch.mamba_track_indices
            )
    return sequences


def _graph_sequences(tables: Any, history: int) -> dict[str, Tensor]:
    """Of the tables that SGLang refills before it replays a prefill's graph."""
    sequences = {
        "cu_seqlens": tables.cu_seqlens,
        "read_slots": tables.cache_indices,
        "has_initial_state": tables.has_initial_state,
    }
    if tables.track:
        positions = tables.track_conv_start - tables.cu_seqlens[:-1] + history
        sequences |= _checkpoints(tables.track_mode != 0, positions, tables.track_dst)
    return sequences
