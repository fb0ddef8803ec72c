"""Batches as vLLM and SGLang hold them, and a float64 token loop that is wired as theirs are."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import softplus

from deltarule.compat import _checks, _sglang_call, sglang, vllm
from harness import BF16, BOUND, offsets, relative_error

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
        index=lambda values: torch.as_tensor(values, device=device).int(),
        kda=kda,
    )


def hide_values(monkeypatch):
    """Makes the drop-ins treat the CPU's tensors as they treat a GPU's."""
    for module in (_checks, _sglang_call):
        monkeypatch.setattr(module, "on_host", lambda tensor: False)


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


def activated(x):
    g = log_decay(x).float().to(x.q.device)
    return (g if x.kda else g[..., 0])[None], x.b.float().sigmoid()[None]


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


def raw_gates(x):
    """KDA's, with the axes that its functions take."""
    return x.a.view(1, -1, HV, K), x.b[None]


def kimi_recurrent(x, slots, lower_bound=None, **keywords):
    raw_g, raw_beta = raw_gates(x)
    gates = {"raw_g": raw_g, "raw_beta": raw_beta, "A_log": x.A_log, "dt_bias": x.dt_bias}
    common = {"scale": SCALE, "initial_state": x.pool, "cu_seqlens": x.cu_seqlens}
    keywords |= {"ssm_state_indices": x.index(slots), "lower_bound": lower_bound}
    return vllm.fused_recurrent_kda(x.q, x.k, x.v, **gates | common | keywords)


def vllm_prefill(x, **keywords):
    function = vllm.chunk_kda if x.kda else vllm.chunk_gated_delta_rule
    inputs = x.q, x.k, x.v, *activated(x), SCALE, x.pool[: len(x.rows)], True
    return function(*inputs, cu_seqlens=x.cu_seqlens, use_qk_l2norm_in_kernel=True, **keywords)


def sglang_prefill(x, slots, **keywords):
    """(output, the chunks' states), from either function."""
    states = SCALE, x.pool, x.index(slots)
    keywords = {"cu_seqlens": x.cu_seqlens, "use_qk_l2norm_in_kernel": True} | keywords
    if x.kda:
        raw = {"A_log": x.A_log, "dt_bias": x.dt_bias, "beta_is_raw": True}
        keywords = raw | {"output_intermediate_states": True} | keywords
        return sglang.chunk_kda(x.q, x.k, x.v, *raw_gates(x), *states, **keywords)
    out, final_state, chunk_states = sglang.chunk_gated_delta_rule(
        x.q, x.k, x.v, *activated(x), *states, **keywords
    )
    assert final_state is None
    return out, chunk_states


def packed_decode(function, x, slots, **keywords):
    out = torch.full((len(slots), 1, HV, V), torch.nan, dtype=x.q.dtype, device=x.q.device)
    arguments = x.mixed, x.a, x.b, x.A_log, x.dt_bias, SCALE, x.pool, out, x.index(slots), True
    results = function(*arguments, **keywords)
    assert results[0] is out and results[1] is x.pool
    return out


def kimi_packed_decode(x, slots, lower_bound=None, **keywords):
    arguments = x.mixed, *raw_gates(x), x.A_log, x.dt_bias, lower_bound, x.pool, x.index(slots)
    return vllm.fused_recurrent_kda_packed_decode(*arguments, SCALE, **keywords)
