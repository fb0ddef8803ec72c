"""No drop-in ignores an argument: each is used, refused by name, or known to change no result."""

import dis
import inspect
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from deltarule.compat import burn, fla, sglang, tilegym, vllm
from engine_harness import (
    HV,
    K,
    activated,
    kimi_packed_decode,
    kimi_recurrent,
    make_batch,
    packed_decode,
    raw_gates,
    sglang_prefill,
    sglang_update,
    vllm_prefill,
    vllm_update,
)
from harness import (
    BF16,
    BOUND,
    F32,
    make_call,
    reference,
    relative_error,
    same_bits,
    to_device,
)

FUNCTIONS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": getattr(module, name)
    for module in (burn, fla, sglang, tilegym, vllm)
    for name in module.__all__
}
WITHOUT_EFFECT = {
    "fla": {"chunk_indices", "chunk_size", "disable_recompute", "max_num_seqs"},
    "sglang": {"cache_steps", "chunk_offsets", "disable_output_calculation"},
    "vllm": {"chunk_indices", "chunk_offsets", "fuse_gate", "uniform_sequence_length"},
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_parameter_is_used_or_documented_as_without_effect(name):
    used = set()
    for step in dis.get_instructions(FUNCTIONS[name]):
        if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
            used.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    unused = inspect.signature(FUNCTIONS[name]).parameters.keys() - used
    assert unused <= WITHOUT_EFFECT.get(name.partition(".")[0], set())
    page = (Path(__file__).parents[3] / "docs/drop-ins.md").read_text()
    assert all(f"`{word}`" in page for word in [name.partition(".")[2], *unused])


@pytest.mark.parametrize(
    "name", [name for name in FUNCTIONS if name.startswith(("vllm", "sglang"))]
)
def test_the_engines_functions_take_no_unknown_keyword(name):
    with pytest.raises(TypeError, match="window"):
        FUNCTIONS[name](window=3)


def with_fields(x, **fields):
    return SimpleNamespace(**vars(x) | fields)


def kda_decode(x, **keywords):
    return vllm.fused_recurrent_kda(x.q, x.k, x.v, *activated(x), None, x.pool[:1], **keywords)


def fused_gate(x, **keywords):
    return vllm.chunk_kda_with_fused_gate(x.q, x.k, x.v, raw_gates(x)[0], **keywords)


def sglang_activated(x, **keywords):
    return sglang.fused_recurrent_gated_delta_rule_update(x.q, x.k, x.v, *activated(x), **keywords)


PACKED = vllm.fused_recurrent_gated_delta_rule_packed_decode
MASK = torch.tensor([True, False])
SLOT_PAIR = torch.tensor([1, 2])
GDN_REFUSALS = [
    ("mixed_qkv", lambda x: packed_decode(PACKED, with_fields(x, mixed=x.mixed[:, 1:]), [1, 2])),
    ("mixed_qkv", lambda x: packed_decode(PACKED, with_fields(x, mixed=x.mixed.int()), [1, 2])),
    ("a", lambda x: vllm_update(with_fields(x, a=x.a[:1]))),
    ("a", lambda x: vllm_update(with_fields(x, a=x.a.repeat(1, K)))),
    ("a", lambda x: vllm_update(with_fields(x, a=x.a[..., None].expand(2, HV, HV)))),
    ("a", lambda x: vllm_update(with_fields(x, a=x.a.double()), ssm_state_indices=SLOT_PAIR)),
    ("a", lambda x: vllm_update(with_fields(x, a=x.a.int()), beta=2.0)),
    ("b", lambda x: vllm_update(with_fields(x, b=x.b.double()), beta_scale=1.5)),
    ("b", lambda x: sglang_update(with_fields(x, b=x.b.int()), [1, 2])),
    ("A_log", lambda x: vllm_update(with_fields(x, A_log=x.A_log[:1]), beta=2.0)),
    ("A_log", lambda x: sglang_update(with_fields(x, A_log=x.A_log[:1]), [1, 2])),
    ("v", lambda x: sglang_update(with_fields(x, v=x.v.int()), [1, 2])),
    ("ssm_state_indices", lambda x: vllm_update(x, num_accepted_tokens=SLOT_PAIR)),
    ("ssm_state_indices", lambda x: vllm_update(x, ssm_state_indices=MASK)),
    ("ssm_state_indices", lambda x: vllm_update(x, ssm_state_indices=MASK, inplace_final_state=0)),
    ("ssm_state_indices", lambda x: vllm_update(x, ssm_state_indices=SLOT_PAIR[:1])),
    (
        "ssm_state_indices",
        lambda x: packed_decode(PACKED, with_fields(x, index=lambda _: MASK), MASK),
    ),
    (
        "num_accepted_tokens",
        lambda x: vllm_update(x, ssm_state_indices=SLOT_PAIR, num_accepted_tokens=MASK),
    ),
    ("beta", lambda x: vllm.fused_recurrent_gated_delta_rule(x.q, x.k, x.v, x.b[None], x.v)),
    ("checkpoint_state", lambda x: vllm_prefill(x, checkpoint_state=x.pool[:2])),
    (
        "checkpoint_state",
        lambda x: vllm_prefill(x, checkpoint_state=x.pool[:1], checkpoint_offsets=SLOT_PAIR),
    ),
    (
        "checkpoint_offsets",
        lambda x: vllm_prefill(x, checkpoint_state=x.pool[2:4], checkpoint_offsets=MASK),
    ),
    ("core_attn_out", lambda x: vllm_prefill(x, core_attn_out=x.b)),
    ("core_attn_out", lambda x: vllm_prefill(x, core_attn_out=x.v.float())),
    ("cache_ring", lambda x: sglang_update(x, [1, 2], cache_ring=True)),
    ("replayssm_g", lambda x: sglang_update(x, [1, 2], replayssm_g=x.v)),
    ("u_states_buffer", lambda x: sglang_update(x, [1, 2], u_states_buffer=x.v)),
    ("k_states_buffer", lambda x: sglang_update(x, [1, 2], k_states_buffer=x.v)),
    ("match_cutedsl_decode", lambda x: sglang_update(x, [1, 2], match_cutedsl_decode=True)),
    (
        "cache_steps",
        lambda x: sglang_activated(x, intermediate_states_buffer=x.pool[None], cache_steps=2),
    ),
    ("initial_state_indices", lambda x: sglang_activated(x, initial_state_indices=SLOT_PAIR)),
    ("initial_state_indices", lambda x: sglang_update(with_fields(x, index=lambda _: MASK), MASK)),
    ("initial_state_indices", lambda x: sglang_prefill(with_fields(x, index=lambda _: MASK), MASK)),
    ("initial_state_indices", lambda x: sglang_prefill(x, [1, 2, 3])),
    ("initial_state_source", lambda x: sglang_update(with_fields(x, pool=x.pool.mT), [1, 2])),
    ("initial_state", lambda x: sglang_prefill(with_fields(x, pool=x.pool[:0]), [1, 2])),
    ("head_first", lambda x: sglang_prefill(x, [1, 2], head_first=True)),
    ("track_state", lambda x: sglang_prefill(x, [1, 2], track_chunk_idx=SLOT_PAIR)),
    (
        "track_chunk_idx",
        lambda x: sglang_prefill(x, [1, 2], track_state=x.pool[4:], track_chunk_idx=MASK),
    ),
    ("out", lambda x: sglang_prefill(x, [1, 2], out=x.q, output_indices=SLOT_PAIR)),
    ("output_indices", lambda x: sglang_prefill(x, [1, 2], out=x.v.clone(), output_indices=MASK)),
]
KDA_REFUSALS = [
    ("a_log", lambda x: kda_decode(x, a_log=x.A_log)),
    ("a_log", lambda x: kda_decode(x, compute_gate=True)),
    ("A_log", lambda x: kda_decode(x, A_log=x.A_log)),
    ("A_log", lambda x: kimi_recurrent(x, [1, 2], a_log=x.A_log)),
    ("g_bias", lambda x: kda_decode(x, g_bias=x.dt_bias)),
    ("lower_bound", lambda x: kda_decode(x, lower_bound=-5.0)),
    ("lower_bound", lambda x: kimi_recurrent(x, [1, 2], lower_bound=5.0)),
    ("lower_bound", lambda x: vllm_prefill(x, lower_bound=-5.0)),
    ("raw_g", lambda x: kda_decode(x, raw_g=x.a)),
    ("raw_g", lambda x: kimi_packed_decode(with_fields(x, a=x.a[:1]), [1, 2])),
    ("raw_beta", lambda x: fused_gate(x, beta=x.b[None], raw_beta=x.b[None], A_log=x.A_log)),
    ("beta", lambda x: fused_gate(x, A_log=x.A_log)),
    ("A_log", lambda x: fused_gate(x, beta=x.b[None])),
    ("g_bias", lambda x: fused_gate(x, beta=x.b[None], A_log=x.A_log, g_bias=x.dt_bias[1:])),
    ("state_indices", lambda x: kimi_packed_decode(x, [1, 2, 3])),
    ("dt_bias", lambda x: sglang_prefill(x, [1, 2], A_log=None)),
]


@pytest.mark.parametrize(
    "kda, name, call",
    [(False, *refusal) for refusal in GDN_REFUSALS]
    + [(True, *refusal) for refusal in KDA_REFUSALS],
    ids=[name for name, _ in GDN_REFUSALS + KDA_REFUSALS],
)
def test_the_engines_refusals_name_the_argument_and_leave_the_pool(kda, name, call):
    x = make_batch([1, 1], "cpu", kda=kda)
    before = x.pool.clone()
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
        call(x)
    assert same_bits(x.pool, before)


def in_place(function, state_name, **slots):
    def call(q, k, v, g, beta, initial_state):
        pool = torch.cat([initial_state, initial_state]).mT.contiguous()
        indices = {name: torch.tensor(slot, device=q.device) for name, slot in slots.items()}
        out = function(q, k, v, g, beta, **{state_name: pool}, **indices)
        return [out[0] if isinstance(out, tuple) else out]

    return call


def as_burn(q, k, v, g, beta, initial_state):
    gates = g[..., None].expand_as(q), beta[..., None].expand_as(q), beta[..., None].expand_as(v)
    inputs = [tensor.transpose(1, 2) for tensor in (q, k, v, *gates)]
    return [burn.fused_recurrent(*inputs, initial_state.clone(), None).transpose(1, 2)]


EACH_FAMILY = {
    "fla-chunk": fla.chunk_gated_delta_rule,
    "fla-recurrent": fla.fused_recurrent_gated_delta_rule,
    "tilegym": lambda q, k, v, **rest: tilegym.recurrent_gated_delta_rule(q, k, v, **rest),
    "burn": as_burn,
    "vllm": in_place(vllm.fused_recurrent_gated_delta_rule, "initial_state", ssm_state_indices=[1]),
    "sglang": in_place(sglang.chunk_gated_delta_rule, "initial_state", initial_state_indices=[1]),
}


def small_call():
    call = make_call("gdn", F32, heads=(2, 2), dims=(32, 48))
    del call["output_final_state"]
    return call


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_autocast_rounds_nothing(family, device):
    call = small_call()
    with torch.autocast(device, BF16):
        out = EACH_FAMILY[family](**to_device(call, device))[0]
    assert out.dtype == F32 and relative_error(out, reference(call)["out"]) < BOUND[F32]


@pytest.mark.parametrize("family", EACH_FAMILY)
@pytest.mark.parametrize("odd", [torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta", "initial_state"])
def test_float64_and_integers_are_refused(name, odd, family):
    call = small_call()
    call[name] = call[name].to(odd)
    aliases = {"q": "query", "k": "key", "v": "value", "beta": "b", "initial_state": "state"}
    with pytest.raises(TypeError, match=f"^({name}|{aliases.get(name)}): expected"):
        EACH_FAMILY[family](**call)
