"""Random layers, and what they should give: PyTorch's convolution and norm, in float64."""

import itertools

import torch
from torch.nn import functional

import deltarule
from harness import BF16, BOUND, make_call, relative_error, to_device, with_poisoned_results
from serving_harness import advance

WRITTEN = (
    *("out", "final_state", "token_states", "checkpoints"),
    *("conv_state", "conv_token_states", "conv_checkpoints"),
)


def packed_inputs(call):
    return torch.cat([call[name].flatten(2) for name in "qkv"], dim=-1)


def split_like(packed, call):
    parts = packed.split([call[name].shape[2:].numel() for name in "qkv"], dim=-1)
    return {
        name: x.unflatten(-1, call[name].shape[2:]) for name, x in zip("qkv", parts, strict=True)
    }


def make_layer(variant="gdn", dtype=BF16, *, width=4, history=4, **shape):
    """A call whose q, k and v are slices of one projection, with every fused option on."""
    call = make_call(variant, dtype, l2_norm=True, beta_activation="sigmoid", **shape)
    projection = torch.randn(packed_inputs(call).shape).to(dtype)
    channels, heads = projection.shape[-1], call["v"].shape[2]
    if "g" in call:
        call |= {"gate_activation": "softplus", "a_log": torch.rand(heads) - 3}
    return (call | split_like(projection, call)) | {
        "conv_weight": (0.5 * torch.randn(channels, width)).to(dtype),
        "conv_bias": 0.1 * torch.randn(channels),
        "conv_state": torch.randn(len(call["initial_state"]), channels, history).to(dtype),
        "norm_gate": torch.randn(call["v"].shape).to(dtype),
        "norm_weight": (1 + torch.rand(call["v"].shape[-1])).to(dtype),
    }


def without(call, *names):
    return {name: value for name, value in call.items() if name not in names}


def convolve(call, inputs, history):
    """[T, C] inputs after a [C, L] history: the convolved inputs, and the next history."""
    weight, bias = call["conv_weight"].double(), call.get("conv_bias", torch.zeros(()))
    line = torch.cat([functional.pad(history.double(), (4, 0)), inputs.double().T], dim=1)
    windows = line.unfold(1, weight.shape[1], 1)
    total = (windows[:, windows.shape[1] - len(inputs) :] * weight[:, None]).sum(-1).T + bias
    return functional.silu(total), line[:, line.shape[1] - history.shape[1] :]


def gated_norm(call, out, gate):
    activation = torch.sigmoid if call.get("norm_activation") == "sigmoid" else functional.silu
    normalised = functional.rms_norm(out, out.shape[-1:], eps=call.get("norm_epsilon", 1e-6))
    return normalised * call.get("norm_weight", 1) * activation(gate.double())


def expected_layer(call):
    """The output, final states and histories of a call without slots."""
    batch_size, tokens = call["v"].shape[:2]
    spans = [(batch, 0, tokens) for batch in range(batch_size)]
    if "cu_seqlens" in call:
        spans = [(0, *span) for span in itertools.pairwise(call["cu_seqlens"].tolist())]
    inputs, out = packed_inputs(call).double(), torch.zeros(call["v"].shape, dtype=torch.float64)
    no_histories = torch.zeros(len(spans), inputs.shape[-1], 0)
    states, histories = [], list(call.get("conv_state", no_histories))
    for index, (batch, begin, end) in enumerate(spans):
        if "conv_weight" in call:
            rows = inputs[batch, begin:end]
            rows[:], histories[index] = convolve(call, rows, histories[index])
        convolved = call | split_like(inputs, call)
        outputs, state = advance(convolved, batch, range(begin, end), call["initial_state"][index])
        if "norm_gate" in call:
            outputs = gated_norm(call, outputs, call["norm_gate"][batch, begin:end])
        out[batch, begin:end] = outputs
        states.append(state)
    return {"out": out, "final_state": torch.stack(states), "conv_state": torch.stack(histories)}


def run_layer(backend, call):
    call = backend.options | to_device(with_poisoned_results(call), backend.device)
    size = deltarule.plan(**call).workspace_bytes
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=backend.device)
    deltarule.gated_delta_rule(**call, workspace=workspace)
    return {name: call[name].cpu() for name in WRITTEN if name in call}


def assert_matches(actual, expected, dtype):
    assert relative_error(actual["out"], expected["out"]) < BOUND[dtype]
    assert relative_error(actual["final_state"], expected["final_state"]) < BOUND[dtype]
    if "conv_state" in actual:
        assert torch.equal(actual["conv_state"].double(), expected["conv_state"])


def check_layer(backend, call):
    assert_matches(run_layer(backend, call), expected_layer(call), call["q"].dtype)
