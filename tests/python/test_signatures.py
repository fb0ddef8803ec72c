"""The released Python API. Later releases may add to it, and change none of it."""

import importlib
import importlib.resources
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import deltarule

ROOT = Path(__file__).parents[2]
FORWARD = "q, k, v, g=None, beta=None, w=None, **options"
FLA_COMMON = (
    "scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False"
)
FLA_BETA = "use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False"
FLA_GATE = "A_log=None, dt_bias=None"
SIGNATURES = {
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
}
KEYWORDS = """
    scale initial_state output_final_state final_state out cu_seqlens state_layout head_mapping
    l2_norm gate_activation a_log dt_bias gate_lower_bound gate_cap beta_activation state_limit
    read_slots write_slots has_initial_state padding_slot token_states token_slots checkpoints
    checkpoint_positions checkpoint_slots faults invariant algorithm isa threads workspace
"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    module, _, function = f"deltarule.{name}".rpartition(".")
    parameters = inspect.signature(getattr(importlib.import_module(module), function)).parameters
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters.values()]
    assert str(inspect.Signature(bare)) == f"({SIGNATURES[name]})"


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
