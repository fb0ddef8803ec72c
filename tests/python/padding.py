"""Runs a call on views that have NaN around them."""

import torch

import deltarule
from harness import BF16, BOUND, assert_close, poison, reference, to_device


def check_inside_padding(backend, call, names, padding):
    """The Hopper prefill neither reads nor writes the NaN that pads the tensors `names`."""
    call["g"][:, 70] = 0.01  # sends the second chunk to the token loop
    expected = reference(call)
    call |= {"out": poison(*call["v"].shape, dtype=BF16), "final_state": call["initial_state"] * 0}
    call, buffers = to_device(call, "cuda"), {}
    for name in (*names, "out", "initial_state", "final_state"):
        rows, width = call[name].shape[2:]
        buffers[name] = torch.nn.functional.pad(call[name], padding, value=torch.nan)
        call[name] = buffers[name][..., :rows, :width]
    assert deltarule.plan(**call, **backend.options).kernel == "sm90_chunked"
    deltarule.gated_delta_rule(**call, **backend.options)
    assert_close({name: call[name] for name in expected}, expected, BOUND[BF16])
    for name in expected:
        assert buffers[name].isfinite().sum() == call[name].numel()
