"""Arrays as people hold them, and what a call returns."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import deltarule
from harness import (
    BF16,
    BOUND,
    CPU,
    F16,
    F32,
    assert_close,
    make_call,
    reference,
    run,
    same_bits,
    to_device,
)

SMALL = {"tokens": 20, "dims": (16, 24)}


def as_numpy(call):
    return {name: x.numpy() if torch.is_tensor(x) else x for name, x in call.items()}


@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_results_are_allocated_on_the_inputs_device(layout, dtype, device):
    call = make_call(dtype=dtype, lengths=[3, 0, 9], dims=(16, 24), state_layout=layout)
    out, state = deltarule.gated_delta_rule(**to_device(call, device))
    assert (out.dtype, state.dtype) == (dtype, F32)
    assert out.device.type == state.device.type == device
    assert_close({"out": out, "final_state": state}, reference(call), BOUND[dtype])


def test_no_state_is_returned_unless_asked_for():
    assert deltarule.gated_delta_rule(**make_call(**SMALL, output_final_state=False))[1] is None


@pytest.mark.parametrize("dtype", [F32, F16])
def test_numpy_gives_the_same_bits(variant, dtype):
    call = make_call(variant, dtype, lengths=[5, 20], dims=(16, 24))
    results = deltarule.gated_delta_rule(**as_numpy(call))
    for actual, expected in zip(results, run(CPU, call).values(), strict=True):
        assert same_bits(torch.from_numpy(actual), expected)


@pytest.mark.parametrize("convert", [dict, as_numpy])
def test_the_callers_arrays_are_written_and_returned(convert):
    call = make_call(dtype=F32, **SMALL)
    expected = run(CPU, call)
    call |= {"out": torch.empty_like(call["v"]), "final_state": call["initial_state"]}
    arrays = convert(call)
    out, state = deltarule.gated_delta_rule(**arrays)
    assert out is arrays["out"] and state is arrays["final_state"]
    assert all(same_bits(call[name], expected[name]) for name in expected)


def test_views_are_not_copied():
    """A copy of these broadcast inputs would take 16 TiB."""
    shape = (2**15, 2**15, 32, 128)
    for x in (torch.zeros(128).expand(shape), np.broadcast_to(np.zeros(128, np.float32), shape)):
        with pytest.raises(ValueError, match=r"^out: expected shape"):
            deltarule.plan(x, x, x, out=torch.zeros(1, 1, 1, 1))


def test_numpy_arrays_that_are_reversed_or_read_only():
    call = make_call(dtype=F32, **SMALL)
    arrays = as_numpy(call)
    arrays["v"] = arrays["v"][:, ::-1].copy()[:, ::-1]
    arrays["q"].flags.writeable = False
    out, _ = deltarule.gated_delta_rule(**arrays)
    assert same_bits(torch.from_numpy(out), run(CPU, call)["out"])


def test_inputs_whose_channels_are_strided(device):
    call = to_device(make_call("gdn2", **SMALL), device)
    names = ("q", "k", "v", "g", "beta", "w", "initial_state")
    strided = {name: call[name].mT.contiguous().mT for name in names}
    actual, expected = (deltarule.gated_delta_rule(**call | views) for views in (strided, {}))
    assert all(map(same_bits, actual, expected))


def test_lists_stand_for_index_tensors(device):
    call = to_device(make_call(lengths=[3, 9], dims=(16, 24), output_final_state=False), device)
    lists = {"cu_seqlens": (0, 3, 12), "read_slots": [1, 0], "has_initial_state": [True, False]}
    tensors = {name: torch.tensor(values, device=device) for name, values in lists.items()}
    actual, expected = (deltarule.gated_delta_rule(**call | kind)[0] for kind in (lists, tensors))
    assert same_bits(actual, expected)


def test_a_pytorch_without_the_exchange_table(device):
    class OlderTensor(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    call = to_device(make_call(**SMALL), device)
    older = {name: call[name].as_subclass(OlderTensor) for name in ("q", "v", "initial_state")}
    actual, expected = (deltarule.gated_delta_rule(**call | kind) for kind in (older, {}))
    assert all(map(same_bits, actual, expected))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_outside_autograd(mode):
    call = make_call(**SMALL, gate_activation="softplus", a_log=torch.zeros(2))
    expected = run(CPU, call)["out"]
    call["a_log"] = torch.nn.Parameter(call["a_log"])
    with mode():
        out, _ = deltarule.gated_delta_rule(**call, final_state=call["initial_state"].clone())
    assert same_bits(out, expected)


def test_autograd_notices_a_saved_tensor_that_was_overwritten():
    call = make_call(**SMALL)
    loss = (torch.ones(1, requires_grad=True) * call["initial_state"]).sum()
    deltarule.gated_delta_rule(**call, final_state=call["initial_state"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_calls_keep_no_references():
    call = as_numpy(make_call(dtype=F32, **SMALL)) | {"k": make_call(dtype=F32, **SMALL)["k"]}
    before = [sys.getrefcount(call[name]) for name in ("q", "k", "v")]
    deltarule.gated_delta_rule(**call)
    with pytest.raises(ValueError, match=r"^scale"):
        deltarule.gated_delta_rule(**call, scale=float("inf"))
    assert [sys.getrefcount(call[name]) for name in ("q", "k", "v")] == before


def test_plan_names_the_forced_kernel(backend):
    plan = deltarule.plan(**to_device(make_call(), backend.device), **backend.options)
    assert plan.algorithm == backend.algorithm
    prefixes = {"best": "cuda_step", "baseline": ("sse2", "neon")}
    assert plan.kernel.startswith(prefixes.get(backend.isa, backend.isa))


def test_plan_steps_through_decode_and_chunks_prefill(device):
    for tokens, algorithm in ((1, "recurrent"), (512, "chunked")):
        call = to_device(make_call(dtype=BF16, tokens=tokens), device)
        assert deltarule.plan(**call).algorithm == algorithm


def test_the_self_check_passes_without_pytorch():
    program = (
        "import runpy, sys; sys.modules['torch'] = None;"
        "runpy.run_module('deltarule', run_name='__main__')"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert deltarule.__version__ in printed and " ok\n" in printed


def test_the_self_check_covers_every_device(device, capsys):
    from deltarule.__main__ import main

    assert main() == 0
    assert f"\n{device}" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_record_the_call():
    def layer(x):
        return deltarule.gated_delta_rule(x, x, x, l2_norm=True)[0]

    example, other = torch.randn(2, 1, 5, 2, 8)
    assert torch.equal(make_fx(layer)(example)(other), layer(other))
    if hasattr(torch.jit, "trace"):  # the newest PyTorch has none
        assert torch.equal(torch.jit.trace(layer, example)(other), layer(other))
    with FakeTensorMode() as mode:
        assert layer(mode.from_tensor(example)).shape == example.shape
