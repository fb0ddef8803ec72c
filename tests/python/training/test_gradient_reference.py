"""The float64 reference's gradients against PyTorch's autograd on the plain recurrence."""

import itertools

import pytest
import torch
from torch.nn.functional import softplus

from deltarule._options import DIFFERENTIABLE
from gradient_harness import fuse, make_case, reference_gradients, widened
from harness import F32, relative_error

SHAPE = {"lengths": [37, 0, 3], "heads": (2, 4), "dims": (5, 7)}


def plain_operands(case):
    """q, k, v, g, beta and w after the fused options, as [T, HV, channels]."""
    q, k, v, g, beta = (case.get(name) for name in ("q", "k", "v", "g", "beta"))
    g = torch.zeros_like(beta) if g is None else g
    g, beta = (x if x.dim() == 4 else x[..., None] for x in (g, beta))
    if case.get("l2_norm"):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if "a_log" in case:
        rate = case["a_log"].exp()[:, None]
        biased = g + case["dt_bias"].reshape(len(rate), -1)
        bounded = case["gate_activation"] == "bounded"
        g = -5 * torch.sigmoid(rate * biased) if bounded else -rate * softplus(biased)
    if "gate_cap" in case:
        g = g.clamp(max=case["gate_cap"])
    if "beta_activation" in case:
        beta = beta.sigmoid() * (2 if case["beta_activation"] == "double_sigmoid" else 1)
    heads = torch.arange(v.shape[2])
    tiled = case.get("head_mapping") == "tiled"
    return [
        x[0][:, heads % x.shape[2] if tiled else heads // (len(heads) // x.shape[2])]
        for x in (q, k, v, g, beta, case.get("w", beta))
    ]


def autograd_gradients(case):
    case = widened(case)
    leaves = {name: case[name].requires_grad_() for name in DIFFERENTIABLE if name in case}
    q, k, v, g, erase, write = plain_operands(case)
    loss = 0
    for sequence, bounds in enumerate(itertools.pairwise(case["cu_seqlens"].tolist())):
        state = case["initial_state"][sequence]
        for t in range(*bounds):
            state = g[t].exp()[..., None] * state
            update = write[t] * v[t] - torch.einsum("hkv,hk->hv", state, erase[t] * k[t])
            state = state + k[t][..., None] * update[:, None]
            out = torch.einsum("hkv,hk->hv", state, q[t]) / q.shape[-1] ** 0.5
            loss = loss + (out * case["d_out"][0, t]).sum()
        loss = loss + (state * case["d_final_state"][sequence]).sum()
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


def assert_matches_autograd(case):
    actual, expected = reference_gradients(case), autograd_gradients(case)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 1e-12, name


@pytest.mark.parametrize("head_mapping", ["grouped", "tiled"])
@pytest.mark.parametrize("gate_heads", [2, 4])
@pytest.mark.parametrize("activation", [None, "softplus", "bounded"])
def test_every_gradient(variant, activation, gate_heads, head_mapping):
    case = make_case(variant, F32, **SHAPE, gate_heads=gate_heads, head_mapping=head_mapping)
    assert_matches_autograd(fuse(case, activation) if activation else case)


@pytest.mark.parametrize("variant", ["gdn", "kda"])
def test_a_capped_gate_and_a_doubled_beta(variant):
    assert_matches_autograd(make_case(variant, F32, **SHAPE, gate_cap=-0.0625))
    case = fuse(make_case(variant, F32, **SHAPE, gate_cap=-0.0625))
    assert_matches_autograd(case | {"beta_activation": "double_sigmoid"})


def test_gates_with_fewer_axes():
    case = make_case("gdn2", F32, **SHAPE)
    assert_matches_autograd(fuse(case | {"g": case["g"][..., 0].clone()}))
    case = fuse(make_case("kda", F32, **SHAPE))
    assert_matches_autograd(case | {"dt_bias": case["dt_bias"][:, 0].clone()})


def test_resets():
    case = make_case("kda", F32, **SHAPE)
    case["g"][:, ::5, :, ::2] = float("-inf")
    assert_matches_autograd(case)
