"""The TileGym and burn-gdn2 drop-ins, in their originals' layouts."""

import numpy as np
import pytest
import torch

from deltarule.compat import burn, tilegym
from harness import BOUND, F16, F32, assert_close, make_call, reference, to_device


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("l2_norm", [False, True])
def test_tilegym(l2_norm, tokens, dtype, device):
    call = make_call(dtype=dtype, batch=2, tokens=tokens, heads=(2, 2), dims=(48, 72))
    call |= {name: call[name].to(dtype) for name in ("g", "beta")}
    call |= {"k": call["k"] / 2, "initial_state": call["initial_state"].to(F16), "l2_norm": l2_norm}
    moved = to_device(call, device)
    inputs = [moved[name] for name in ("q", "k", "v", "g", "beta", "initial_state")]
    out, state = tilegym.recurrent_gated_delta_rule(*inputs, True, l2_norm, chunk_size=64)
    assert (out.dtype, state.dtype) == (dtype, F32)
    assert_close({"out": out, "final_state": state}, reference(call), BOUND[dtype])
    assert tilegym.recurrent_gated_delta_rule(*inputs)[1] is None


def test_tilegym_keeps_packed_sequences_apart(device):
    call = make_call(dtype=F32, lengths=[70, 0, 9], heads=(2, 2), dims=(32, 48))
    moved = to_device(call, device)
    inputs = [moved.pop(name) for name in ("q", "k", "v")]
    extra = {"cu_seq_lens_q": moved["cu_seqlens"], "use_cache": True, "scale": None}
    out, state = tilegym.recurrent_gated_delta_rule(*inputs, **moved, **extra, head_first=False)
    assert_close({"out": out, "final_state": state}, reference(call), BOUND[F32])


@pytest.mark.parametrize(
    "name",
    ["scale", "state_v_first", "A_log", "gk", "head_first", "out", "cu_seq_lens_q", "seq_idx"],
)
def test_tilegym_refuses_keywords_that_would_change_the_result(name):
    call = make_call(heads=(2, 2), dims=(32, 48))
    inputs = [call[name] for name in ("q", "k", "v", "g", "beta")]
    with pytest.raises(ValueError, match=f"^{name}: expected None"):
        tilegym.recurrent_gated_delta_rule(*inputs, **{name: 1})


def burn_arguments(tokens):
    call = make_call("gdn2", F32, batch=2, tokens=tokens, heads=(2, 4), dims=(32, 48), gate_heads=2)
    call |= {"w": torch.rand(call["v"].shape), "scale": 0.5}
    inputs = [call[name].transpose(1, 2).contiguous() for name in ("q", "k", "v", "g", "beta", "w")]
    return [*inputs, call["initial_state"].clone()], reference(call)


@pytest.mark.parametrize("tokens", [1, 150])
def test_burn(tokens, device):
    arguments, expected = burn_arguments(tokens)
    *inputs, state = (tensor.to(device) for tensor in arguments)
    out = burn.fused_recurrent(*inputs, state, 0.5)
    assert out.is_contiguous()
    assert_close({"out": out.transpose(1, 2), "final_state": state}, expected, BOUND[F32])


def test_burn_on_numpy():
    arguments, expected = burn_arguments(9)
    out = burn.fused_recurrent(*(tensor.numpy() for tensor in arguments), 0.5)
    assert isinstance(out, np.ndarray)
    actual = {"out": torch.from_numpy(out).transpose(1, 2), "final_state": arguments[-1]}
    assert_close(actual, expected, BOUND[F32])


def test_burn_names_a_gate_without_channels():
    arguments, _ = burn_arguments(3)
    arguments[4] = arguments[4][..., 0]
    with pytest.raises(ValueError, match=r"^b: expected shape"):
        burn.fused_recurrent(*arguments, 0.5)
