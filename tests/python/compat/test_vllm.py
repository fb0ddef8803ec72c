"""The vLLM drop-ins, called as vLLM's layers call the originals."""

import pytest
import torch

from deltarule.compat import vllm
from engine_harness import (
    HV,
    SCALE,
    SLOTS,
    K,
    V,
    activated,
    assert_results,
    both_gates,
    expect,
    kimi_packed_decode,
    kimi_recurrent,
    log_decay,
    make_batch,
    packed_decode,
    raw_gates,
    vllm_prefill,
    vllm_update,
    walk,
    wide,
)
from harness import BF16, BOUND, poison, relative_error


@both_gates
def test_decode_skips_slot_zero_and_takes_buffers_longer_than_the_batch(kda, device):
    x = make_batch([1, 1, 1, 1], device, kda=kda)
    expected = expect(x, [3, None, None, 1], [[3], [], [], [1]])
    x.a, x.b = x.a.repeat(2, 1), x.b.repeat(2, 1)
    out, pool = vllm_update(x, ssm_state_indices=x.index([3, 0, -1, 1, 0, 0]), is_kda=kda)
    assert pool is x.pool
    assert_results(x, out, expected)


@pytest.mark.parametrize("beta_scale", [2.0, 1.5])
def test_gate_settings_are_honoured(beta_scale, device):
    x = make_batch([1, 1], device)
    x.A_log.data += 3
    gates = {"g": log_decay(x, None, 3.0, 0.5), "beta": beta_scale * wide(x.b).sigmoid()}
    expected = expect(x, [2, 5], [[2], [5]], **gates)
    slots = x.index([2, 5])
    out, _ = vllm_update(x, ssm_state_indices=slots, beta=3.0, threshold=0.5, beta_scale=beta_scale)
    assert_results(x, out, expected)


@pytest.mark.parametrize("accepted", [None, [3, 1, 4]])
def test_verify_starts_from_the_accepted_column_and_stores_every_token(accepted, device):
    x = make_batch([4, 2, 1], device)
    slots = [[1, 2, 3, 4], [0, 0, 0, 0], [9, 8, 7, 6]]
    starts = [3, None, 6] if accepted else [1, None, 9]
    expected = expect(x, starts, [[1, 2, 3, 4], [], [9]])
    counts = accepted and x.index(accepted)
    out, _ = vllm_update(x, ssm_state_indices=x.index(slots), num_accepted_tokens=counts)
    assert_results(x, out, expected)


def test_out_of_place_returns_a_state_for_each_token(device):
    x = make_batch([2, 1, 3], device)
    expected = expect(x, [2, None, 6], [[], [], []])
    slots, accepted = x.index([[1, 2, 3], [0, 0, 0], [4, 5, 6]]), x.index([2, 0, 3])
    out, states = vllm_update(
        x, ssm_state_indices=slots, num_accepted_tokens=accepted, inplace_final_state=False
    )
    assert_results(x, out, expected)
    padding = torch.zeros(1, HV, V, K)
    walked = torch.cat([walk(x, 0, x.pool[2])[1], padding, walk(x, 2, x.pool[6])[1]])
    assert relative_error(states, walked) < BOUND[BF16]


def test_a_pool_may_have_one_row_for_each_slot_as_in_the_warm_up(device):
    x = make_batch([1], device)
    expected = expect(x, [2], [[2]])
    pages = x.pool = torch.cat([x.pool.flatten(1), x.pool.new_zeros(SLOTS, 8)], 1)
    out, returned = vllm_update(x, ssm_state_indices=x.index([[2]]))
    x.pool = pages[:, :-8].view(SLOTS, HV, V, K)
    assert returned is pages and not pages[:, -8:].any()
    assert_results(x, out, expected)


@both_gates
def test_decode_from_activated_gates(kda, device):
    x = make_batch([1, 1, 1], device, kda=kda)
    expected = expect(x, [4, None, 2], [[4], [], [2]])
    function = vllm.fused_recurrent_kda if kda else vllm.fused_recurrent_gated_delta_rule
    keywords = {"cu_seqlens": x.cu_seqlens, "ssm_state_indices": x.index([4, 0, 2])}
    inputs = x.q, x.k, x.v, *activated(x), SCALE, x.pool
    out, _ = function(*inputs, use_qk_l2norm_in_kernel=True, **keywords)
    assert_results(x, out, expected)


def test_packed_decode(dtype, device):
    x = make_batch([1, 1, 1], device, dtype=dtype)
    expected = expect(x, [None, 7, None], [[], [7], []])
    out = packed_decode(vllm.fused_recurrent_gated_delta_rule_packed_decode, x, [0, 7, -1])
    assert_results(x, out, expected)


@both_gates
def test_prefill_stores_only_checkpoints_on_a_chunk_boundary_inside(kda, device):
    x = make_batch([130, 64, 70, 3], device, kda=kda)
    walks = [walk(x, n, x.pool[n]) for n in range(4)]
    checkpoints = torch.full((4, HV, V, K), 7.0, device=device)
    buffer = torch.empty(300, HV, V, dtype=BF16, device=device)
    keywords = {"safe_gate": False, "lower_bound": -5.0} if kda else {"core_attn_out": buffer}
    out, final_state = vllm_prefill(
        x, checkpoint_state=checkpoints, checkpoint_offsets=x.index([128, 64, 33, 0]), **keywords
    )
    assert kda or out.data_ptr() == buffer.data_ptr()
    assert relative_error(out[0], torch.cat([outputs for outputs, _ in walks])) < BOUND[BF16]
    assert relative_error(final_state, torch.stack([s[-1] for _, s in walks])) < BOUND[BF16]
    assert relative_error(checkpoints[0], walks[0][1][127]) < BOUND[BF16]
    assert (checkpoints[1:] == 7).all()


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_kda_prefill_from_the_raw_gate(lower_bound, device):
    x = make_batch([70], device, kda=True)
    expected, _ = walk(x, 0, x.pool[0], g=log_decay(x, lower_bound))
    inputs = x.q, x.k, x.v, x.a.view(1, 70, HV, K), activated(x)[1], x.A_log.view(1, 1, HV, 1)
    out, state = vllm.chunk_kda_with_fused_gate(
        *inputs, x.dt_bias, SCALE, x.pool[:1], False, lower_bound, True
    )
    assert state is None and relative_error(out[0], expected) < BOUND[BF16]


@pytest.mark.parametrize(
    "keywords, bound",
    [
        ({"raw_beta": True, "lower_bound": None}, None),
        ({"raw_beta": True, "lower_bound": -3.0}, -3.0),
        ({"safe_gate": True, "lower_bound": -3.0}, -3.0),
        ({"safe_gate": True}, -5.0),
        ({"safe_gate": False, "lower_bound": -3.0}, None),
    ],
    ids=["kimi", "kimi-bounded", "glm", "glm-default-bound", "glm-softplus"],
)
def test_kimis_and_glms_prefill(keywords, bound, device):
    x = make_batch([70, 3], device, kda=True)
    x.a -= 2
    x.A_log.data += 4
    walks = [walk(x, n, x.pool[n], g=log_decay(x, bound)) for n in range(2)]
    raw_g, raw_beta = raw_gates(x)
    beta = {"raw_beta": raw_beta} if "raw_beta" in keywords else {"beta": activated(x)[1]}
    buffer, checkpoints = (
        poison(1, 73, HV, V, dtype=BF16).to(device),
        poison(2, HV, V, K).to(device),
    )
    out, states = vllm.chunk_kda_with_fused_gate(
        *(x.q, x.k, x.v, raw_g),
        **keywords | beta,
        A_log=x.A_log,
        g_bias=x.dt_bias,
        scale=SCALE,
        initial_state=x.pool[:2],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=x.cu_seqlens,
        out=buffer,
        checkpoint_state=checkpoints,
        checkpoint_offsets=x.index([64, 0]),
    )
    assert out is buffer
    assert relative_error(out[0], torch.cat([outputs for outputs, _ in walks])) < BOUND[BF16]
    assert relative_error(states, torch.stack([s[-1] for _, s in walks])) < BOUND[BF16]
    assert relative_error(checkpoints[0], walks[0][1][63]) < BOUND[BF16]


def glm_recurrent(x, slots, **keywords):
    gates = {"sigmoid_beta": True, "compute_gate": True, "a_log": x.A_log, "g_bias": x.dt_bias}
    keywords |= {"cu_seqlens": x.cu_seqlens, "ssm_state_indices": x.index(slots)}
    return vllm.fused_recurrent_kda(x.q, x.k, x.v, *raw_gates(x), SCALE, x.pool, **gates | keywords)


def bailing_verify(x, slots, num_accepted_tokens):
    inputs = x.q, x.k, x.v, *activated(x), SCALE, x.pool, True, x.cu_seqlens, x.index(slots)
    return vllm.fused_recurrent_kda_fwd(*inputs, num_accepted_tokens, True)


@pytest.mark.parametrize(
    "function, keywords, bound",
    [
        (kimi_recurrent, {"out": True}, None),
        (kimi_recurrent, {"lower_bound": -3.0, "uniform_sequence_length": None}, -3.0),
        (glm_recurrent, {"out": True}, -5.0),
        (glm_recurrent, {"lower_bound": -3.0}, -3.0),
        (bailing_verify, {}, None),
    ],
    ids=["kimi", "kimi-bounded", "glm-default-bound", "glm", "bailing"],
)
def test_each_models_kda_verify(function, keywords, bound, device):
    x = make_batch([3, 2, 1], device, kda=True)
    expected = expect(x, [2, None, 7], [[1, 2, 3], [], [9]], g=log_decay(x, bound))
    buffer = poison(1, 8, HV, V, dtype=BF16).to(device)[:, :6] if "out" in keywords else None
    keywords = keywords | ({} if buffer is None else {"out": buffer})
    slots = [[1, 2, 3], [0, 0, 0], [9, 8, 7]]
    out, pool = function(x, slots, num_accepted_tokens=x.index([2, 1, 3]), **keywords)
    assert pool is x.pool and (buffer is None or out is buffer)
    assert_results(x, out, expected)


@pytest.mark.parametrize("lower_bound", [None, -3.0])
@pytest.mark.parametrize("given_out", [False, True])
def test_kimis_packed_decode(given_out, lower_bound, device):
    x = make_batch([1, 1, 1], device, kda=True)
    expected = expect(x, [5, None, 2], [[5], [], [2]], g=log_decay(x, lower_bound))
    buffer = poison(1, 3, HV, V, dtype=BF16).to(device) if given_out else None
    out, pool = kimi_packed_decode(x, [5, 0, 2], lower_bound, out=buffer)
    assert out.shape == (1, 3, HV, V) and out.is_contiguous() and pool is x.pool
    assert out is buffer or not given_out
    assert_results(x, out, expected)
