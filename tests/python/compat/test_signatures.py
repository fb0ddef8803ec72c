"""The released Python API. Later releases may add to it, and change none of it."""

import importlib
import importlib.resources
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import deltarule

ROOT = Path(__file__).parents[3]
FORWARD = "q, k, v, g=None, beta=None, w=None, **options"
FLA_COMMON = (
    "scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False"
)
FLA_BETA = "use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False"
FLA_GATE = "A_log=None, dt_bias=None"
PACKED_DECODE = (
    "mixed_qkv, a, b, A_log, dt_bias, scale, initial_state, out, ssm_state_indices, "
    "use_qk_l2norm_in_kernel=False"
)
VLLM_POOL = "scale=None, initial_state=None, inplace_final_state=True"
VLLM_VERIFY = (
    f"{VLLM_POOL}, cu_seqlens=None, ssm_state_indices=None, num_accepted_tokens=None, "
    "use_qk_l2norm_in_kernel=False"
)
VLLM_PREFILL = "scale=None, initial_state=None, output_final_state=False"
VLLM_CHECKPOINT = "checkpoint_state=None, checkpoint_offsets=None"
SIGNATURES = {
    "new_log": "state, capacity, *, state_layout=None",
    "flush_log": (
        "state, log, slots=None, *, accepted=None, state_layout=None, padding_slot=None, "
        "faults=None, threads=None"
    ),
    "gated_delta_rule": FORWARD,
    "plan": FORWARD,
    "supports": "isa, device_index=0",
    "compat.transformers.patch": "model",
    "compat.transformers.unpatch": "model",
    "compat.burn.fused_recurrent": "q, k, v, g, b, w, state, scale",
    "compat.tilegym.recurrent_gated_delta_rule": (
        "query, key, value, g, beta, initial_state=None, output_final_state=False, "
        "use_qk_l2norm_in_kernel=False, **kwargs"
    ),
    "compat.fla.chunk_gated_delta_rule": (
        f"q, k, v, g, beta, {FLA_COMMON}, {FLA_BETA}, state_v_first=False, cu_seqlens=None, "
        "cu_seqlens_cpu=None, chunk_indices=None, cp_context=None, "
        "return_intermediate_states=False, disable_recompute=False, use_graph=False, "
        f"max_num_seqs=None, *, use_gate_in_kernel=False, {FLA_GATE}, chunk_size=64, **kwargs"
    ),
    "compat.fla.fused_recurrent_gated_delta_rule": (
        f"q, k, v, g=None, gk=None, gv=None, beta=None, {FLA_COMMON}, use_gate_in_kernel=False, "
        f"{FLA_GATE}, {FLA_BETA}, state_v_first=False, cu_seqlens=None, **kwargs"
    ),
    "compat.fla.chunk_kda": (
        f"q, k, v, g, beta, {FLA_COMMON}, use_gate_in_kernel=False, {FLA_BETA}, safe_gate=False, "
        "lower_bound=None, disable_recompute=False, return_intermediate_states=False, "
        "state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, cp_context=None, "
        f"use_graph=False, max_num_seqs=None, *, {FLA_GATE}, chunk_size=64, **kwargs"
    ),
    "compat.fla.fused_recurrent_kda": (
        f"q, k, v, g, beta, {FLA_GATE}, {FLA_COMMON}, use_gate_in_kernel=False, {FLA_BETA}, "
        "lower_bound=None, state_v_first=False, cu_seqlens=None, **kwargs"
    ),
    "compat.fla.chunk_gdn2": (
        f"q, k, v, g, b, w, {FLA_COMMON}, use_gate_in_kernel=False, cu_seqlens=None, "
        "cu_seqlens_cpu=None, safe_gate=False, lower_bound=None, disable_recompute=False, "
        "return_intermediate_states=False, state_v_first=False, cp_context=None, "
        f"*, {FLA_GATE}, chunk_size=64, **kwargs"
    ),
    "compat.fla.fused_recurrent_gdn2": (
        f"q, k, v, g, b, w, {FLA_GATE}, {FLA_COMMON}, use_gate_in_kernel=False, lower_bound=None, "
        "state_v_first=False, cu_seqlens=None, **kwargs"
    ),
    "compat.fla.chunk_delta_rule": (
        f"q, k, v, beta, {FLA_COMMON}, cu_seqlens=None, cu_seqlens_cpu=None, *, chunk_size=64, "
        "**kwargs"
    ),
    "compat.fla.fused_recurrent_delta_rule": f"q, k, v, beta=None, {FLA_COMMON}, cu_seqlens=None",
    "compat.vllm.fused_sigmoid_gating_delta_rule_update": (
        f"A_log, a, b, dt_bias, q, k, v, beta=1.0, threshold=20.0, {VLLM_VERIFY}, is_kda=False, "
        "beta_scale=1.0"
    ),
    "compat.vllm.fused_recurrent_gated_delta_rule": f"q, k, v, g, beta=None, {VLLM_VERIFY}",
    "compat.vllm.fused_recurrent_gated_delta_rule_packed_decode": PACKED_DECODE,
    "compat.vllm.fused_recurrent_kda": (
        f"q, k, v, g, beta=None, {VLLM_POOL}, use_qk_l2norm_in_kernel=True, cu_seqlens=None, "
        "ssm_state_indices=None"
    ),
    "compat.vllm.chunk_gated_delta_rule": (
        f"q, k, v, g, beta, {VLLM_PREFILL}, cu_seqlens=None, chunk_indices=None, "
        f"chunk_offsets=None, use_qk_l2norm_in_kernel=False, core_attn_out=None, {VLLM_CHECKPOINT}"
    ),
    "compat.vllm.chunk_kda": (
        f"q, k, v, g, beta, {FLA_COMMON}, cu_seqlens=None, {VLLM_CHECKPOINT}"
    ),
    "compat.vllm.chunk_kda_with_fused_gate": (
        f"q, k, v, raw_g, beta, A_log, g_bias, {VLLM_PREFILL}, lower_bound=None, "
        "use_qk_l2norm_in_kernel=False, cu_seqlens=None"
    ),
    "compat.sglang.fused_sigmoid_gating_delta_rule_update": (
        "A_log, a, dt_bias, softplus_beta, softplus_threshold, q, k, v, b, initial_state_source, "
        "initial_state_indices, scale=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None, "
        "is_kda=False, lower_bound=None, disable_state_update=False, "
        "intermediate_states_buffer=None, intermediate_state_indices=None, cache_steps=None, "
        "retrieve_parent_token=None, cache_ring=False, replayssm_rawv=None, replayssm_rawk=None, "
        "replayssm_g=None, replayssm_beta=None, ring_indices=None, match_cutedsl_decode=False, "
        "round_beta_to_input_dtype=False, u_states_buffer=None, k_states_buffer=None, "
        "g_states_buffer=None"
    ),
    "compat.sglang.fused_recurrent_gated_delta_rule_packed_decode": PACKED_DECODE,
    "compat.sglang.fused_recurrent_kda_packed_decode": f"{PACKED_DECODE}, lower_bound=None",
    "compat.sglang.chunk_gated_delta_rule": (
        "q, k, v, g, beta, scale=None, initial_state=None, initial_state_indices=None, "
        "cu_seqlens=None, head_first=False, use_qk_l2norm_in_kernel=False, inplace_update=True, "
        "chunk_indices=None, chunk_offsets=None, out=None, output_indices=None, track_state=None, "
        "track_chunk_idx=None, *, return_chunk_states=None"
    ),
}
KEYWORDS = """
    scale initial_state output_final_state final_state out cu_seqlens state_layout head_mapping
    l2_norm gate_activation a_log dt_bias gate_lower_bound gate_cap beta_activation state_limit
    read_slots write_slots has_initial_state padding_slot token_states token_slots checkpoints
    checkpoint_positions checkpoint_slots faults invariant algorithm isa threads workspace
    parents accepted log log_mode conv_weight conv_bias conv_state norm_gate norm_weight
    norm_activation norm_epsilon
"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    module, _, function = f"deltarule.{name}".rpartition(".")
    signature = inspect.signature(getattr(importlib.import_module(module), function))
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    for position, old in enumerate(released.values()):
        new = signature.parameters[old.name]
        assert new.kind == old.kind and old.default in (old.empty, new.default)
        if old.kind == old.POSITIONAL_OR_KEYWORD:
            assert list(signature.parameters)[position] == old.name
    required = [old.name for old in released.values() if old.default is old.empty]
    signature.bind(**dict.fromkeys(required))


def test_keywords_and_results():
    assert set(KEYWORDS.split()) <= deltarule.Options.__annotations__.keys()
    assert deltarule.Plan._fields == ("kernel", "algorithm", "workspace_bytes")


def test_the_binding_takes_none_for_every_typed_keyword():
    x = np.ones((1, 1, 1, 1), np.float32)
    out, state = deltarule.gated_delta_rule(
        x, x, x, **dict.fromkeys(deltarule.Options.__annotations__)
    )
    assert (out.item(), state) == (1, None)


def test_constants_agree_with_the_header_and_the_metadata():
    header = (ROOT / "include/deltarule/deltarule.h").read_text()
    faults = {name: int(bit) for name, bit in re.findall(r"DELTARULE_FAULT_(\w+) = (\d+)", header)}
    assert {fault.name: fault.value for fault in deltarule.Fault} == faults
    assert f'\nversion = "{deltarule.__version__}"' in (ROOT / "pyproject.toml").read_text()


def test_the_package_is_typed():
    assert importlib.resources.files("deltarule").joinpath("py.typed").is_file()
