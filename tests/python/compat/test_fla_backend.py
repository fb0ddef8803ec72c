"""deltarule as a back end of flash-linear-attention. The tests that need FLA skip without it."""

import importlib
import inspect
import os

import pytest
import torch

from deltarule.compat import fla
from deltarule.compat._fla_backend import verifier
from harness import BF16, BOUND, F32, assert_close, make_call, reference, relative_error, to_device

SHAPE = {"heads": (2, 2), "dims": (32, 48)}
FUNCTIONS = {"gdn": fla.chunk_gated_delta_rule, "kda": fla.chunk_kda}
each_function = pytest.mark.parametrize("variant", FUNCTIONS)


@each_function
@pytest.mark.parametrize(
    "reason, keywords",
    [
        (None, {"use_graph": True, "chunk_size": 32, "transpose_state_layout": False}),
        ("cp_context", {"cp_context": object()}),
        ("window", {"window": 3}),
        ("use_graph", {"use_graph": True, "return_intermediate_states": True}),
        ("float64", {"beta": torch.zeros(1, 70, 2, dtype=torch.float64)}),
        ("512", {"v": torch.zeros(1, 70, 2, 513)}),
        ("meta", {"q": torch.zeros(1, 70, 2, 32, device="meta")}),
    ],
)
def test_calls_that_we_do_not_take_stay_with_fla(reason, keywords, variant):
    taken, why = verifier(FUNCTIONS[variant])(**make_call(variant, **SHAPE) | keywords)
    assert (taken, why) == (True, None) if reason is None else not taken and reason in why


@pytest.fixture
def ops(monkeypatch):
    pytest.importorskip("fla.backends", reason="flash-linear-attention 0.6 is not installed")
    os.environ["FLA_DELTARULE"] = "0"  # for later tests, since FLA cannot unregister a back end
    monkeypatch.delenv("FLA_DELTARULE")
    fla.register()
    return importlib.import_module("fla.ops")


@each_function
def test_flas_own_function_runs_ours_forward_and_backward(variant, device, ops):
    call, ours = make_call(variant, BF16, lengths=[70, 9], **SHAPE), FUNCTIONS[variant]
    results = []
    for function in (getattr(ops, ours.__name__), ours):
        moved = to_device(call, device)
        out, state = function(
            moved.pop("q"), moved.pop("k"), v := moved.pop("v").requires_grad_(), **moved
        )
        results.append((out, *torch.autograd.grad(out.sum(), v)))
        assert_close({"out": out, "final_state": state}, reference(call), BOUND[BF16])
    assert all(relative_error(*pair) == 0 for pair in zip(*results, strict=True))


def test_the_environment_turns_it_off(ops, monkeypatch):
    call = make_call("gdn", F32, **SHAPE) | {"chunk_size": 7}  # which only FLA refuses
    ops.chunk_gdn(**call)
    monkeypatch.setenv("FLA_DELTARULE", "0")
    with pytest.raises(ValueError, match="must be 16, 32, or 64"):
        ops.chunk_gdn(**call)


def test_gated_delta_product_has_flas_signature_and_results():
    ops = pytest.importorskip("fla.ops.gated_delta_product", reason="FLA 0.6 is not installed")
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (fla.chunk_gated_delta_product, ops.chunk_gated_delta_product)
    )
    assert ours == theirs
    steps = make_call("gdn", F32, lengths=[27, 12], seed=1, **SHAPE)
    call = make_call("gdn", F32, lengths=[9, 4], scale=0.3, num_householder=3, **SHAPE)
    call |= {name: steps[name] for name in ("k", "v", "beta")}
    pairs = fla.chunk_gated_delta_product(**call), ops.naive_recurrent_gated_delta_product(**call)
    assert all(relative_error(*pair) <= BOUND[F32] for pair in zip(*pairs, strict=True))
