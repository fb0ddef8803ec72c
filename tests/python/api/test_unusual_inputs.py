"""Tensors and processes as users really have them: right, or a clear error."""

import subprocess
import sys

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

import deltarule
from deltarule import _native, _options
from gradient_harness import check_backward, every_backward, fuse, make_case
from harness import F32, check, make_call, relative_error, same_bits, to_device


def small_call(device="cpu", **options):
    return to_device(make_call(dtype=F32, batch=2, tokens=3, dims=(8, 8), **options), device)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("name", ["q", "v", "initial_state"])
@pytest.mark.parametrize("wrap", [AsyncCollectiveTensor, lambda x: x.as_subclass(Tagged)])
def test_subclasses_that_stand_for_a_tensor(wrap, name, device):
    call = small_call(device)
    expected = deltarule.gated_delta_rule(**call)
    wrapped = wrap(torch.cat([call[name]] * 2))[2:]
    for actual, plain in zip(
        deltarule.gated_delta_rule(**call | {name: wrapped}), expected, strict=True
    ):
        assert same_bits(actual, plain)


@pytest.mark.parametrize("name", ["q", "v", "initial_state"])
def test_other_wrappers_and_freed_storage_are_refused(name, device):
    call = small_call(device)
    doubled = torch.cat([call[name]] * 2)
    with pytest.raises(TypeError, match=f"^{name}: expected a plain tensor, got a TwoTensor"):
        deltarule.gated_delta_rule(**call | {name: TwoTensor(doubled, doubled.clone())[2:]})
    view = doubled[2:]
    doubled.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name}: .*storage was freed"):
        deltarule.gated_delta_rule(**call | {name: view})


FORKING = """
import os, sys, torch
{before}
torch.set_num_threads(2)
(torch.ones(1 << 22) * 2).sum()
import numpy as np
x = np.full((1, 64, 4, 64), 0.1, np.float32)
for generation in range(2):
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    import deltarule
    for algorithm in ("auto", "reference"):
        out, _ = deltarule.gated_delta_rule(x, x, x, threads=2, algorithm=algorithm)
        assert np.isfinite(out).all() and out.any()
os._exit(0)
"""


@pytest.mark.parametrize("before", ["import deltarule", ""], ids=["imported", "not-yet-imported"])
def test_the_first_call_after_a_fork_completes(before):
    subprocess.run([sys.executable, "-c", FORKING.format(before=before)], check=True, timeout=120)


def test_any_number_of_threads():
    call = make_call(dtype=F32, batch=300, tokens=9, heads=(8, 8), dims=(32, 32))
    outputs = [deltarule.gated_delta_rule(**call, threads=count)[0] for count in (1, 10000)]
    assert same_bits(*outputs)


def test_a_plan_allocates_nothing(device):
    """Its output would take 4 TB, and q has to be copied."""
    q = torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16, device=device).expand(1, 2**22, 4096, 128)
    assert deltarule.plan(q, q, q, output_final_state=True).algorithm == "chunked"


def test_too_many_sequences_are_refused_at_once():
    q = torch.zeros(1, 0, 1, 8)
    with pytest.raises(ValueError, match=r"^cu_seqlens: expected at most 4194304 sequences"):
        deltarule.gated_delta_rule(q, q, q, cu_seqlens=torch.zeros(1).int().expand(2**30))
    with pytest.raises(ValueError, match=r"^q: expected at most 4194304 sequences"):
        deltarule.gated_delta_rule(*[q.expand(2**30, 0, 1, 8)] * 3)


@pytest.mark.parametrize(
    "name, value",
    [
        ("read_slots", [True, False]),
        ("read_slots", torch.tensor([True, False])),
        ("v", torch.ones(2, 3, 2, 8, dtype=torch.int32)),
        ("scale", torch.tensor(0.5, requires_grad=True)),
        ("log_mode", "decode"),
        ("norm_epsilon", 1e-3),
        ("norm_activation", "sigmoid"),
        ("gate_lower_bound", -5.0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_ignored_is_refused(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
        deltarule.gated_delta_rule(**small_call() | {"output_final_state": False, name: value})


def test_the_binding_reads_every_keyword_of_the_table():
    in_python, for_the_package = {"output_final_state"}, {"log_pool", "multiprocessors"}
    assert set(_native.keyword_names()) - for_the_package == _options.KEYWORDS.keys() - in_python


@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("activation", ["bounded", "softplus"])
def test_a_huge_gate_rate_in_the_forward(activation, variant, backend):
    call = fuse(make_call(variant, F32, dims=(32, 32)), activation)
    call["a_log"][0] = 100
    check(backend, call)


@every_backward
@pytest.mark.parametrize("variant", ["gdn", "kda"])
def test_a_saturated_gate_has_no_gradient(variant, backend):
    case = fuse(make_case(variant), "bounded")
    case["a_log"][0] = 100
    gradients = check_backward(backend, case)
    assert not gradients["g"][:, :, 0].any()
    assert gradients["a_log"][0] == 0


def test_meta_tensors_give_shapes():
    call = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in small_call().items()}
    out, state = deltarule.gated_delta_rule(**call)
    assert out.is_meta and out.shape == call["v"].shape and state.shape == (2, 2, 8, 8)
    assert deltarule.gated_delta_rule(**call, final_state=state)[1] is state


def test_torch_func_gives_what_autograd_does(device):
    call = to_device(
        fuse(make_call(dtype=F32, batch=3, tokens=5, dims=(8, 8), state=False)), device
    )

    def loss(a_log, *tokens):
        inputs = dict(zip(("q", "k", "v", "g", "beta"), tokens, strict=True))
        out, state = deltarule.gated_delta_rule(**call | inputs | {"a_log": a_log})
        return out.square().sum() + state.sum()

    tokens = [call[name] for name in ("q", "k", "v", "g", "beta")]
    leaves = [x.clone().requires_grad_() for x in (call["a_log"], *tokens)]
    expected = torch.autograd.grad(loss(*leaves), leaves[:2])
    whole = torch.func.grad(loss, (0, 1))(call["a_log"], *tokens)
    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0, 0, 0))
    assert all(same_bits(*pair) for pair in zip(whole, expected, strict=True))
    summed = per_sample(call["a_log"], *(x[:, None] for x in tokens)).sum(0)
    assert relative_error(summed, expected[0]) < 1e-5
