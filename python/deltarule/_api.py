"""The public calls."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from deltarule import _arrays, _eager, _native
from deltarule._options import Algorithm, ArrayT, Isa, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

if _arrays.TORCH_TENSOR:
    from deltarule import _autograd


class Fault(enum.IntFlag):
    """Faults in index data, as ORed into `faults`. Each skips its sequence."""

    CU_SEQLENS = 1
    SLOT = 2
    ACCEPTED = 4
    CHECKPOINT = 8
    DRAFTS = 16


class Plan(NamedTuple):
    """How a call would run."""

    kernel: str
    algorithm: Algorithm
    workspace_bytes: int


def gated_delta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: ArrayT | None = None,
    beta: ArrayT | None = None,
    w: ArrayT | None = None,
    **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT | None]:
    """Runs the gated delta rule on PyTorch tensors (CPU or CUDA) or NumPy arrays.

    For each token, with a state S of K rows and V columns per sequence and value head::

        S = Diag(exp(g)) S
        S = S + k (w * v - S^T (beta * k))^T
        out = scale * S^T q

    The gates' shapes select the variant: DeltaNet, Gated DeltaNet, KDA or GDN-2. HG below is H or
    HV. A CUDA call runs on the current stream, and a CUDA graph can capture it. With PyTorch it is
    differentiable, and works under autocast and `torch.compile`.

    Args:
        q, k: [B, T, H, K]; float32, bfloat16 or float16.
        v: [B, T, HV, V], where HV is a multiple of H.
        g: the log decay, [B, T, HG] or [B, T, HG, K]. None is no decay.
        beta: the erase gate, [B, T, HG] or [B, T, HG, K]. None is 1.
        w: the write gate [B, T, HG, V] that goes with a per-channel beta. None is beta.
        scale: multiplies the output; 1 / sqrt(K) by default.
        initial_state: [N, HV, K, V], float32 or bfloat16. None is zero.
        output_final_state: return the last state in a new float32 array.
        final_state: write the last state here; it may be `initial_state` itself.
        out: write the output here.
        cu_seqlens: [N + 1] row offsets of sequences packed into a batch of one.
        state_layout: "kv", or "vk" for states whose last axes are [V, K].
        head_mapping: value head h reads q/k head h // (HV // H) if "grouped", h % H if "tiled".
        l2_norm: normalise q and k first.
        gate_activation: "softplus" takes -exp(a_log) * softplus(g + dt_bias) as the log decay;
            "bounded" takes gate_lower_bound * sigmoid(exp(a_log) * (g + dt_bias)).
        a_log: [HG]. dt_bias: [HG] or [HG, K].
        gate_cap: an upper limit on the log decay.
        beta_activation: "identity", "sigmoid" or "double_sigmoid".
        state_limit: clamp the state to plus or minus this after each token.
        read_slots, write_slots: [N] slots of `initial_state` and `final_state`, which are then
            pools. A negative slot, or `padding_slot`, gives zero output and touches no state.
        has_initial_state: [N]; where false, the sequence starts from zero.
        token_states: receives the state after every token, [N, D, HV, K, V], or is a pool that
            `token_slots` ([N] or [N, D]) indexes.
        checkpoints: a pool whose `checkpoint_slots` [N, C] receive the states after
            `checkpoint_positions` [N, C] tokens.
        faults: [1] int32; receives the `Fault` bits of sequences with bad index data.
        invariant: give a sequence the same bits in any batch.
        parents: [N, D] for a tree of drafts: the earlier token that each follows, or -1.
        accepted: [N]; 1 + the index of the last accepted draft of the previous call. Without a
            log, the sequence starts from that draft's state in `token_states`.
        log: from `new_log`; keeps recent tokens in place of states. See `flush_log`.
        log_mode: "verify" logs the tokens as drafts; "decode" takes them as final, and writes the
            state only when the log is full.
        conv_weight, conv_bias: [C, W] and [C]: q, k and v first pass a causal convolution and SiLU.
            The C channels are q's, then k's, then v's; W is at most 4.
        conv_state: [N or slots, C, L], the last L >= W - 1 inputs; read with `initial_state` and
            written with the final state.
        norm_gate, norm_weight: [B, T, HV, V] and [V]: each head's output is RMS-normalised (with
            `norm_epsilon`, 1e-6 by default), weighted, and multiplied by the gate's
            `norm_activation`, "silu" or "sigmoid".
        algorithm: "auto", "recurrent", "chunked", or "reference" (float64, CPU only).
        isa: the newest instruction set to use.
        threads: CPU threads; OpenMP's (and so PyTorch's) number by default.
        workspace: uint8 scratch memory of `plan(...).workspace_bytes`; allocated by default.

    Returns:
        The output [B, T, HV, V], and the final state, or None if none was asked for.

    Raises:
        TypeError, ValueError: naming the argument. Nothing has been written.
    """
    inputs = q, k, v, g, beta, w
    keywords: dict[str, Any] = options  # type: ignore[assignment]
    if _arrays.TORCH_TENSOR and _autograd.is_involved(inputs, keywords):
        return _autograd.call(inputs, keywords)
    return _eager.forward(inputs, keywords)


def plan(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: ArrayT | None = None,
    beta: ArrayT | None = None,
    w: ArrayT | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Checks the arguments of `gated_delta_rule` and says how it would run. Writes nothing."""
    inputs = q, k, v, g, beta, w
    keywords = dict(options)
    _eager.allocate_results(inputs, keywords)
    kernel, algorithm, workspace_bytes = _native.plan_forward(inputs, keywords)
    return Plan(kernel, get_args(Algorithm)[algorithm], workspace_bytes)


def supports(isa: Isa, device_index: int = 0) -> bool:
    """Whether this build can run `isa` here; "sm80" and "sm90" ask about that CUDA device."""
    return _native.supports(isa, device_index)
