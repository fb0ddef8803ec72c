"""The vLLM and SGLang drop-ins, against a float64 token loop that is wired as each engine's is."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import softplus

from deltarule.compat import sglang, vllm
from harness import BF16, BOUND, F16, offsets, relative_error, same_bits

H, HV, K, V, SLOTS = 2, 4, 32, 48, 14
SCALE = 0.3
both_gates = pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])


def make_batch(lengths, device, *, kda=False, dtype=BF16):
    """Raw inputs as an engine holds them: views of one projection, gates with no batch axis."""
    tokens, gate = sum(lengths), (HV, K) if kda else (HV,)
    mixed = torch.randn(tokens, 2 * H * K + HV * V + 8).to(device, dtype)[:, 8:]
    q, k, v = mixed[None].split([H * K, H * K, HV * V], -1)
    return SimpleNamespace(
        mixed=mixed,
        q=q.unflatten(-1, (H, K)),
        k=k.unflatten(-1, (H, K)),
        v=v.unflatten(-1, (HV, V)),
        a=torch.randn(tokens, *gate).to(device, dtype).flatten(1),
        b=torch.randn(tokens, HV).to(device, dtype),
        A_log=torch.nn.Parameter(torch.rand(HV, device=device) - 4),
        dt_bias=torch.nn.Parameter(torch.randn(gate, device=device).flatten()),
        pool=(0.1 * torch.randn(SLOTS, 2, HV, V, K)).to(device)[:, 1],
        cu_seqlens=offsets(lengths).to(device),
        rows=list(itertools.pairwise(offsets(lengths).tolist())),
        index=lambda values: torch.tensor(values, dtype=torch.int32, device=device),
    )


def wide(tensor):
    return tensor.detach().cpu().double()


def log_decay(x, lower_bound=None, beta=1.0, threshold=20.0):
    """[T, HV, 1 or K]"""
    raw = (wide(x.a) + wide(x.dt_bias)).unflatten(1, (HV, -1))
    rate = wide(x.A_log).exp()[:, None]
    if lower_bound is not None:
        return lower_bound * (rate * raw).sigmoid()
    return -rate * softplus(raw, beta, threshold)


def walk(x, sequence, state, *, g=None, beta=None, parents=None):
    """One sequence's outputs, and its state [HV, V, K] after each token."""
    g = log_decay(x) if g is None else g
    beta = wide(x.b).sigmoid() if beta is None else beta
    q, k = (wide(t[0]).repeat_interleave(HV // H, 1) for t in (x.q, x.k))
    q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    v, outputs, states = wide(x.v[0]), [], [wide(state)]
    for token, row in enumerate(range(*x.rows[sequence])):
        parent = parents[token] if parents and token else token - 1
        state = states[parent + 1] * g[row, :, None].exp()
        update = beta[row, :, None] * (v[row] - (state * k[row, :, None]).sum(-1))
        states.append(state + update[..., None] * k[row, :, None])
        outputs.append(SCALE * (states[-1] * q[row, :, None]).sum(-1))
    return torch.stack(outputs), torch.stack(states[1:])


def expect(x, starts, stores, **options):
    """The output and the pool, when sequence n starts from slot `starts[n]` (None is padding) and
    its last states go to the slots `stores[n]`."""
    out, pool = torch.zeros(x.v.shape[1:], dtype=torch.float64), wide(x.pool)
    for sequence, (start, slots) in enumerate(zip(starts, stores, strict=True)):
        if start is not None:
            out[slice(*x.rows[sequence])], states = walk(x, sequence, x.pool[start], **options)
            pool[slots] = states[len(states) - len(slots) :]
    return out, pool


def assert_results(x, out, expected):
    assert out.dtype == x.q.dtype
    assert relative_error(out.flatten(0, 1), expected[0]) < BOUND[x.q.dtype]
    for slot in range(SLOTS):
        assert relative_error(x.pool[slot], expected[1][slot]) < BOUND[x.q.dtype]


def activated(x, kda=False):
    g = log_decay(x).float().to(x.q.device)
    return (g if kda else g[..., 0])[None], x.b.float().sigmoid()[None]


def vllm_update(x, **keywords):
    common = {"scale": SCALE, "cu_seqlens": x.cu_seqlens, "use_qk_l2norm_in_kernel": True}
    return vllm.fused_sigmoid_gating_delta_rule_update(
        x.A_log, x.a, x.b, x.dt_bias, x.q, x.k, x.v, initial_state=x.pool, **common | keywords
    )


def sglang_update(x, slots, softplus_beta=1.0, **keywords):
    arguments = x.A_log, x.a, x.dt_bias, softplus_beta, 20.0, x.q, x.k, x.v, x.b, x.pool
    return sglang.fused_sigmoid_gating_delta_rule_update(
        *arguments, x.index(slots), SCALE, True, x.cu_seqlens, **keywords
    )


@both_gates
def test_vllm_decode_skips_slot_zero_and_takes_buffers_longer_than_the_batch(kda, device):
    x = make_batch([1, 1, 1, 1], device, kda=kda)
    expected = expect(x, [3, None, None, 1], [[3], [], [], [1]])
    x.a, x.b = x.a.repeat(2, 1), x.b.repeat(2, 1)
    out, pool = vllm_update(x, ssm_state_indices=x.index([3, 0, -1, 1, 0, 0]), is_kda=kda)
    assert pool is x.pool
    assert_results(x, out, expected)


@pytest.mark.parametrize("beta_scale", [2.0, 1.5])
def test_vllm_gate_settings_are_honoured(beta_scale, device):
    x = make_batch([1, 1], device)
    x.A_log.data += 3
    gates = {"g": log_decay(x, None, 3.0, 0.5), "beta": beta_scale * wide(x.b).sigmoid()}
    expected = expect(x, [2, 5], [[2], [5]], **gates)
    slots = x.index([2, 5])
    out, _ = vllm_update(x, ssm_state_indices=slots, beta=3.0, threshold=0.5, beta_scale=beta_scale)
    assert_results(x, out, expected)


@pytest.mark.parametrize("accepted", [None, [3, 1, 4]])
def test_vllm_verify_starts_from_the_accepted_column_and_stores_every_token(accepted, device):
    x = make_batch([4, 2, 1], device)
    slots = [[1, 2, 3, 4], [0, 0, 0, 0], [9, 8, 7, 6]]
    starts = [3, None, 6] if accepted else [1, None, 9]
    expected = expect(x, starts, [[1, 2, 3, 4], [], [9]])
    counts = accepted and x.index(accepted)
    out, _ = vllm_update(x, ssm_state_indices=x.index(slots), num_accepted_tokens=counts)
    assert_results(x, out, expected)


def test_vllm_out_of_place_returns_a_state_for_each_token(device):
    x = make_batch([2, 3], device)
    expected = expect(x, [2, 6], [[], []])
    slots, accepted = x.index([[1, 2, 3], [4, 5, 6]]), x.index([2, 3])
    out, states = vllm_update(
        x, ssm_state_indices=slots, num_accepted_tokens=accepted, inplace_final_state=False
    )
    assert_results(x, out, expected)
    walked = torch.cat([walk(x, 0, x.pool[2])[1], walk(x, 1, x.pool[6])[1]])
    assert relative_error(states, walked) < BOUND[BF16]


@both_gates
def test_vllm_decode_from_activated_gates(kda, device):
    x = make_batch([1, 1, 1], device, kda=kda)
    expected = expect(x, [4, None, 2], [[4], [], [2]])
    function = vllm.fused_recurrent_kda if kda else vllm.fused_recurrent_gated_delta_rule
    keywords = {"cu_seqlens": x.cu_seqlens, "ssm_state_indices": x.index([4, 0, 2])}
    inputs = x.q, x.k, x.v, *activated(x, kda), SCALE, x.pool
    out, _ = function(*inputs, use_qk_l2norm_in_kernel=True, **keywords)
    assert_results(x, out, expected)


@pytest.mark.parametrize(
    "function, zero_is_padding, lower_bound",
    [
        (vllm.fused_recurrent_gated_delta_rule_packed_decode, True, None),
        (sglang.fused_recurrent_gated_delta_rule_packed_decode, False, None),
        (sglang.fused_recurrent_kda_packed_decode, False, None),
        (sglang.fused_recurrent_kda_packed_decode, False, -5.0),
    ],
    ids=["vllm", "sglang", "sglang-kda", "sglang-kda-bounded"],
)
def test_packed_decode(function, zero_is_padding, lower_bound, dtype, device):
    x = make_batch([1, 1, 1], device, kda="kda" in function.__name__, dtype=dtype)
    starts = [None if zero_is_padding else 0, 7, None]
    expected = expect(x, starts, [[0], [7], []], g=log_decay(x, lower_bound))
    out = torch.full((3, 1, HV, V), torch.nan, dtype=dtype, device=device)
    arguments = x.mixed, x.a, x.b, x.A_log, x.dt_bias, SCALE, x.pool, out, x.index([0, 7, -1]), True
    results = function(*arguments, *([lower_bound] if lower_bound else []))
    assert results[0] is out and results[1] is x.pool
    assert_results(x, out, expected)


@both_gates
def test_vllm_prefill_stores_only_checkpoints_on_a_chunk_boundary_inside(kda, device):
    x = make_batch([130, 64, 70, 3], device, kda=kda)
    walks = [walk(x, n, x.pool[n]) for n in range(4)]
    checkpoints = torch.full((4, HV, V, K), 7.0, device=device)
    buffer = torch.empty(300, HV, V, dtype=BF16, device=device)
    out, final_state = (vllm.chunk_kda if kda else vllm.chunk_gated_delta_rule)(
        *(x.q, x.k, x.v, *activated(x, kda), SCALE, x.pool[:4], True),
        cu_seqlens=x.cu_seqlens,
        use_qk_l2norm_in_kernel=True,
        checkpoint_state=checkpoints,
        checkpoint_offsets=x.index([128, 64, 33, 0]),
        core_attn_out=buffer,
    )
    assert kda or out.data_ptr() == buffer.data_ptr()
    assert relative_error(out[0], torch.cat([outputs for outputs, _ in walks])) < BOUND[BF16]
    assert relative_error(final_state, torch.stack([s[-1] for _, s in walks])) < BOUND[BF16]
    assert relative_error(checkpoints[0], walks[0][1][127]) < BOUND[BF16]
    assert (checkpoints[1:] == 7).all()


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_vllm_kda_prefill_from_the_raw_gate(lower_bound, device):
    x = make_batch([70], device, kda=True)
    expected, _ = walk(x, 0, x.pool[0], g=log_decay(x, lower_bound))
    inputs = x.q, x.k, x.v, x.a.view(1, 70, HV, K), activated(x)[1], x.A_log.view(1, 1, HV, 1)
    out, state = vllm.chunk_kda_with_fused_gate(
        *inputs, x.dt_bias, SCALE, x.pool[:1], False, lower_bound, True
    )
    assert state is None and relative_error(out[0], expected) < BOUND[BF16]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"softplus_beta": 2.0},
        {"round_beta_to_input_dtype": True},
        {"is_kda": True},
        {"is_kda": True, "lower_bound": -5.0},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_sglang_decode_skips_only_negative_slots(keywords, device):
    x = make_batch([1, 2, 1], device, kda="is_kda" in keywords)
    g = log_decay(x, keywords.get("lower_bound"), keywords.get("softplus_beta", 1.0))
    beta = wide(x.b.sigmoid()) if "round_beta_to_input_dtype" in keywords else None
    expected = expect(x, [0, 5, None], [[0], [5], []], g=g, beta=beta)
    assert_results(x, sglang_update(x, [0, 5, -1, -1], **keywords), expected)


@pytest.mark.parametrize("parents", [None, [-1, 0, 0, 2, 1]], ids=["chain", "tree"])
def test_sglang_verify_fills_the_side_buffer_and_leaves_the_pool(parents, device):
    x = make_batch([5, 5, 5], device)
    before, expected = x.pool.clone(), expect(x, [2, None, 0], [[], [], []], parents=parents)
    buffer = torch.full((4, 6, HV, V, K), 7.0, device=device)
    out = sglang_update(
        x,
        [2, -1, 0],
        disable_state_update=True,
        intermediate_states_buffer=buffer,
        intermediate_state_indices=x.index([3, 0, 1, 2]),
        cache_steps=5,
        retrieve_parent_token=parents and x.index([parents] * 3),
    )
    assert_results(x, out, expected)
    assert same_bits(x.pool, before)
    for sequence, slot, row in ((0, 2, 3), (2, 0, 1)):
        _, states = walk(x, sequence, before[slot], parents=parents)
        assert relative_error(buffer[row, :5], states) < BOUND[BF16]
    assert (buffer[[0, 2]] == 7).all() and (buffer[:, 5] == 7).all()


def sglang_prefill(x, slots, **keywords):
    inputs = x.q, x.k, x.v, *activated(x), SCALE, x.pool, x.index(slots), x.cu_seqlens
    return sglang.chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **keywords)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("counted", [False, True])
def test_sglang_prefill_updates_the_pool_and_returns_each_chunks_state(counted, dtype, device):
    x = make_batch([129, 0, 64, 9], device, dtype=dtype)
    before = wide(x.pool)
    expected = expect(x, [4, None, 0, None], [[4], [], [0], []])
    first = walk(x, 0, before[4])[1]
    entering = torch.stack([before[4], first[63], first[127], before[0], 0 * before[0]])
    keywords = {"chunk_indices": x.index([[0, 0]] * 5)} if counted else {}
    out, final_state, chunk_states = sglang_prefill(x, [4, 6, 0, -1], **keywords)
    assert_results(x, out, expected)
    assert final_state is None and chunk_states.dtype == dtype
    assert relative_error(chunk_states, entering[None]) < BOUND[dtype]


def test_sglang_prefill_tracks_one_state_and_maps_its_output(device):
    x = make_batch([130, 70, 5], device)
    before, expected = wide(x.pool), expect(x, [4, 1, 2], [[], [], []])
    tracked = torch.full((3, HV, V, K), 7.0, device=device)
    mapped = torch.zeros(1, 210, HV, V, dtype=BF16, device=device)
    rows = torch.randperm(210, device=device)[:205]
    keywords = {"track_state": tracked, "track_chunk_idx": x.index([2, 0, 1])}
    out, _, _ = sglang_prefill(
        x, [4, 1, 2], inplace_update=False, out=mapped, output_indices=rows.int(), **keywords
    )
    assert out is mapped
    assert_results(x, mapped[:, rows], expected)
    assert relative_error(tracked[0], walk(x, 0, before[4])[1][127]) < BOUND[BF16]
    assert same_bits(tracked[1], x.pool[1]) and (tracked[2] == 7).all()


def packed(x, mixed):
    arguments = x.a, x.b, x.A_log, x.dt_bias, SCALE, x.pool, x.v.transpose(0, 1).clone()
    return vllm.fused_recurrent_gated_delta_rule_packed_decode(mixed, *arguments, x.index([1, 2]))


REFUSALS = {
    "mixed_qkv": lambda x: packed(x, x.mixed[:, 1:]),
    "a": lambda x: vllm_update(SimpleNamespace(**vars(x) | {"a": x.a[:1]})),
    "ssm_state_indices": lambda x: vllm_update(x, num_accepted_tokens=x.index([1, 1])),
    "beta": lambda x: vllm.fused_recurrent_gated_delta_rule(x.q, x.k, x.v, x.b[None], x.v),
    "checkpoint_state": lambda x: vllm.chunk_gated_delta_rule(
        x.q, x.k, x.v, *activated(x), checkpoint_state=x.pool[:1]
    ),
    "core_attn_out": lambda x: vllm.chunk_gated_delta_rule(
        x.q, x.k, x.v, *activated(x), core_attn_out=x.b
    ),
    "cache_ring": lambda x: sglang_update(x, [1, 2], cache_ring=True),
    "u_states_buffer": lambda x: sglang_update(x, [1, 2], u_states_buffer=x.v),
    "match_cutedsl_decode": lambda x: sglang_update(x, [1, 2], match_cutedsl_decode=True),
    "head_first": lambda x: sglang_prefill(x, [1, 2], head_first=True),
    "read_slots": lambda x: sglang_prefill(x, [1, 2, 3]),
    "out": lambda x: sglang_prefill(x, [1, 2], out=x.q, output_indices=x.index([0, 1])),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_the_argument_and_leave_the_pool(name):
    x = make_batch([1, 1], "cpu")
    before = x.pool.clone()
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        REFUSALS[name](x)
    assert same_bits(x.pool, before)
