"""Shared by the tests of gradients: one backward call, and its comparison with the reference.

A case is a call with `d_out` and, optionally, `d_final_state`.
"""

import torch

from deltarule import _gradients, _options
from harness import BOUND, CUDA, Backend, make_call, on, relative_error, to_device

CPU_BACKWARDS = [Backend("cpu", isa) for isa in ("baseline", "avx2", "avx512")]
GPU_BACKWARDS = [CUDA, Backend("cuda", "sm80")]
every_backward = on([*CPU_BACKWARDS, CUDA])
PARAMETERS = ("a_log", "dt_bias")


def with_result_gradients(call):
    generator = torch.Generator().manual_seed(1)
    v, keys = call["v"], call["q"].shape[-1]
    sequences = len(call["cu_seqlens"]) - 1 if "cu_seqlens" in call else len(v)
    dims = (v.shape[-1], keys) if call.get("state_layout") == "vk" else (keys, v.shape[-1])
    return call | {
        "d_out": torch.randn(v.shape, generator=generator).to(v.dtype),
        "d_final_state": 0.1 * torch.randn(sequences, v.shape[2], *dims, generator=generator),
    }


def make_case(*arguments, **keywords):
    return with_result_gradients(make_call(*arguments, **keywords))


def fuse(case, activation="softplus"):
    """Turns on the norm and the activations, with raw inputs that suit them."""
    case |= {"l2_norm": True, "q": case["q"] * 4, "k": case["k"] / 4}
    case |= {"beta_activation": "sigmoid", "beta": case["beta"] * 6 - 3}
    if "g" in case:
        case |= {"gate_activation": activation, "g": case["g"] * 60}
        case["a_log"] = torch.randn(case["g"].shape[2]) / 2
        case["dt_bias"] = torch.randn(case["g"].shape[2:])
        if activation == "bounded":
            case["gate_lower_bound"] = -5.0
    return case


def poison_free_memory(backend):
    """A call's workspace and new tensors come from the memory that this leaves behind."""
    if backend.device == "cuda":
        [torch.full((size,), float("nan"), device="cuda") for size in (8 << 20, *[1 << 17] * 8)]


def run_backward(backend, case, wanted=_options.DIFFERENTIABLE, placed=None):
    """The gradients by name, poisoned first. A case may bring its own, as `d_q` and so on.

    `placed` holds tensors to use where they are. With `saves` in the case, a forward comes first.
    """
    case = to_device(backend.options | case, backend.device) | (placed or {})
    gradients = {
        name: case.get(f"d_{name}", torch.full_like(case[name].contiguous(), float("nan")))
        for name in wanted
        if case.get(name) is not None
    }
    settings = {name: case[name] for name in (*_options.SETTINGS, "faults") if name in case}
    tensors, saved = [case.get(name) for name in _options.TENSORS], None
    if case.get("saves"):
        poison_free_memory(backend)
        saved = _gradients.forward(tensors, settings | {"saves": True, "output_final_state": True})[
            3
        ]
    poison_free_memory(backend)
    _gradients.backward(
        tensors,
        settings,
        [case["d_out"], case.get("d_final_state"), case.get("d_final_conv_state")],
        [gradients.get(name) for name in _options.DIFFERENTIABLE],
        saved,
    )
    reported = {"faults": case["faults"]} if "faults" in case else {}
    return {name: tensor.cpu() for name, tensor in (gradients | reported).items()}


def widened(case):
    return {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in case.items()
    }


def reference_gradients(case):
    return run_backward(Backend("cpu", "best", "reference"), widened(case))


def assert_gradients_close(actual, expected, bound, floor=0.0):
    """Gradients whose norm is under `floor` are held to the absolute error `bound * floor`."""
    for name, tensor in actual.items():
        limit = max(bound, BOUND.get(tensor.dtype, 0)) if name != "faults" else 0
        size = floor
        if name in PARAMETERS:  # sums of g's gradient over the tokens, which may cancel
            size = max(floor, 4 * expected["g"].norm().item())
        error = relative_error(tensor, expected[name], size)
        assert error <= limit, f"{name}: error {error:.2e} is over {limit:.1e}"


def check_backward(backend, case, bound=None, floor=0.0):
    actual = run_backward(backend, case)
    bound = bound or 2 * BOUND[case["q"].dtype]
    assert_gradients_close(actual, reference_gradients(case), bound, floor)
    return actual
