"""A layer's gradients in float64: PyTorch's convolution and norm, around the reference."""

import itertools

import torch

import deltarule
from deltarule import _options
from gradient_harness import widened
from harness import select_tokens
from layer_harness import convolve, gated_norm, packed_inputs, split_like, without

RESULT_GRADIENTS = ("d_out", "d_final_state", "d_final_conv_state")


def with_start(case):
    """Without an initial state, both it and the history are zeros."""
    if "initial_state" in case:
        return case
    return case | {"initial_state": 0 * case["d_final_state"], "conv_state": 0 * case["conv_state"]}


def leaves_of(case):
    names = [name for name in _options.DIFFERENTIABLE if name in case]
    return {name: case[name].clone().requires_grad_() for name in names}


def one_sequence(call, index, batch, rows):
    """The output, the final state and the final history, in PyTorch but for the recurrence."""
    call = select_tokens(call, (slice(batch, batch + 1), rows)) | {"cu_seqlens": None}
    inputs = packed_inputs(call)[0]
    history = call["conv_state"][index] if "conv_state" in call else torch.zeros(inputs.shape[1], 0)
    if "initial_state" in call:
        call["initial_state"] = call["initial_state"][index : index + 1]
    else:
        history = 0 * history
    if "conv_weight" in call:
        inputs, history = convolve(call, inputs, history)
    recurrence = without(call | split_like(inputs[None], call), *_options.LAYER)
    out, state = deltarule.gated_delta_rule(**recurrence, algorithm="reference")
    if "norm_gate" in call:
        out = gated_norm(call, out, call["norm_gate"][batch, rows])
    return out[0], state[0], history


def expected_gradients(case):
    case = widened(case)
    leaves = leaves_of(case)
    call = without(case, *RESULT_GRADIENTS) | leaves
    spans = [(batch, slice(None)) for batch in range(len(case["v"]))]
    if "cu_seqlens" in case:
        spans = [(0, slice(*span)) for span in itertools.pairwise(case["cu_seqlens"].tolist())]
    loss = 0
    for index, (batch, rows) in enumerate(spans):
        out, state, history = one_sequence(call, index, batch, rows)
        loss += (out * case["d_out"][batch, rows]).sum()
        loss += (state * case["d_final_state"][index]).sum()
        if "d_final_conv_state" in case:
            loss += (history * case["d_final_conv_state"][index]).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, gradients, strict=True))
