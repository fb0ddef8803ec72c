"""The trained layer under autograd, its transforms and the compiler, and what they refuse."""

import pytest
import torch
from test_layer_gradients import SMALL, assert_right, each_device, make_case
from torch.utils.checkpoint import checkpoint

import deltarule
from deltarule import _gradients, _native, _options
from deltarule.compat._projections import split_trained_heads
from gradient_harness import (
    run_backward,
)
from harness import (
    BF16,
    BOUND,
    CPU,
    F32,
    relative_error,
    same_bits,
    select_tokens,
    to_device,
)
from layer_gradient_harness import (
    RESULT_GRADIENTS,
    leaves_of,
)
from layer_harness import (
    expected_layer,
    packed_inputs,
    without,
)


@pytest.fixture(autouse=True)
def _seeded_and_fresh():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def with_history(**call):
    """The call's results, and the history that it leaves."""
    history = call["conv_state"].clone()
    return *deltarule.gated_delta_rule(**call | {"conv_state": history}), history


def gradients_through(function, case):
    leaves = leaves_of(case)
    results = function(**without(case, *RESULT_GRADIENTS) | leaves)
    torch.autograd.backward(results, [case[name] for name in RESULT_GRADIENTS])
    return {name: leaf.grad for name, leaf in leaves.items()}


def under_autocast(**call):
    with torch.autocast(call["q"].device.type, BF16):
        return with_history(**call | {"q": call["q"].float(), "v": call["v"].float()})


WAYS = {
    "eager": with_history,
    "autocast": under_autocast,
    "checkpoint": lambda **call: checkpoint(with_history, use_reentrant=False, **call),
    "compile": torch.compile(with_history, backend="aot_eager", fullgraph=True, dynamic=True),
    "inductor": torch.compile(with_history, fullgraph=True),
}


@each_device
@pytest.mark.parametrize("way", WAYS)
def test_autograd_gives_the_kernels_gradients(way, backend):
    case = to_device(make_case(lengths=[70, 2]), backend.device)
    actual = gradients_through(WAYS[way], case)
    expected = run_backward(backend, case | {"saves": True})
    assert all(same_bits(actual[name], expected[name]) for name in expected)


@each_device
def test_torch_func_gives_the_kernels_gradients(backend):
    case = to_device(make_case(lengths=[70, 2]), backend.device)
    call = without(case, *RESULT_GRADIENTS)

    def loss(leaves):
        pairs = zip(with_history(**call | leaves), RESULT_GRADIENTS, strict=True)
        return sum((result * case[name]).sum() for result, name in pairs)

    expected = run_backward(backend, case | {"saves": True})
    actual = torch.func.grad(loss)({name: case[name] for name in expected})
    assert all(same_bits(actual[name], expected[name]) for name in expected)


@each_device
def test_a_projection_gets_its_gradient_without_a_copy(backend):
    case = to_device(make_case(batch=2, tokens=9), backend.device)
    expected = run_backward(backend, case | {"saves": True})
    projection, addresses = packed_inputs(case).requires_grad_(), []
    q, k, v = split_trained_heads(projection, SMALL["heads"], SMALL["dims"])
    q.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    results = with_history(**without(case, *RESULT_GRADIENTS) | {"q": q, "k": k, "v": v})
    (actual,) = torch.autograd.grad(results, projection, [case[name] for name in RESULT_GRADIENTS])
    assert same_bits(actual, packed_inputs(expected)) and addresses == [actual.data_ptr()]


@each_device
def test_gradients_flow_from_one_call_into_the_one_before(backend):
    def in_two_calls(conv_state, initial_state, **call):
        history, state, outputs = conv_state.clone(), initial_state, []
        for rows in (slice(2), slice(2, 30)):
            part = select_tokens(call, (slice(None), rows))
            part["norm_gate"] = call["norm_gate"][:, rows]
            out, state = deltarule.gated_delta_rule(**part, initial_state=state, conv_state=history)
            outputs.append(out)
        return torch.cat(outputs, dim=1), state, history

    case = make_case(dtype=F32, batch=2, tokens=30)
    assert_right(gradients_through(in_two_calls, to_device(case, backend.device)), case)


def test_without_a_final_state_the_history_stays():
    case = make_case(dtype=F32, tokens=9)
    leaves = leaves_of(case)
    call = without(case, "output_final_state", *RESULT_GRADIENTS) | leaves
    deltarule.gated_delta_rule(**call)[0].backward(case["d_out"])
    assert same_bits(leaves["conv_state"].detach(), case["conv_state"])
    case["d_final_state"].zero_()
    assert_right({name: x.grad for name, x in leaves.items()}, without(case, "d_final_conv_state"))


def test_opcheck(device):
    case = to_device(make_case(lengths=[9, 2]), device)
    tensors = [(case | leaves_of(case)).get(name) for name in _options.TENSORS]
    settings = {name: case[name] for name in _options.SETTINGS if name in case} | {"saves": True}
    for output_final_state in (True, False):
        torch.library.opcheck(torch.ops.deltarule.forward, (*tensors, output_final_state), settings)


def trained_call():
    case = make_case(tokens=3)
    return without(case, *RESULT_GRADIENTS) | leaves_of(case)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda history: history, "a tensor that the call can overwrite"),
        (lambda history: history[:, None].clone(), r"shape \[N, C, L\]"),
        (lambda history: history.repeat(1, 1, 2), "shape .* at most 4"),
    ],
)
def test_a_history_that_cannot_be_trained_is_refused(change, message):
    call = trained_call()
    with pytest.raises(ValueError, match=f"^conv_state: expected {message}"):
        deltarule.gated_delta_rule(**call | {"conv_state": change(call["conv_state"])})


def test_the_backward_refuses_a_history_that_the_forward_overwrote():
    case = make_case(tokens=3)
    tensors = [case.get(name) for name in _options.TENSORS]
    settings = {"final_state": torch.empty_like(case["initial_state"])}
    unwanted = [None] * len(_options.DIFFERENTIABLE)
    with pytest.raises(ValueError, match=r"^conv_state: .*overwritten"):
        _gradients.backward(
            tensors, settings | {"gate_activation": "softplus"}, [None] * 3, unwanted
        )


@pytest.mark.parametrize("name", ["conv_weight", "conv_bias", "conv_state", "norm_gate"])
def test_a_gradient_of_the_wrong_shape_is_refused(name):
    case = make_case(tokens=3)
    with pytest.raises(ValueError, match=f"^gradients.{name}: expected shape"):
        run_backward(CPU, case | {f"d_{name}": torch.cat([case[name]] * 2)})


@pytest.mark.parametrize("change", [lambda x: x[1:], lambda x: x.float(), lambda x: x[None]])
def test_a_wrong_tensor_for_what_is_saved_is_refused(change, device):
    case = to_device(make_case(tokens=3), device)
    call = without(case, "output_final_state", *_options.INPUTS, *RESULT_GRADIENTS)
    inputs, out = tuple(case.get(name) for name in _options.INPUTS), torch.zeros_like(case["d_out"])
    saved = out.new_zeros(packed_inputs(case).numel() + out.numel())
    with pytest.raises((TypeError, ValueError), match=r"^saved: expected"):
        _native.forward_saving(inputs, call | {"out": out}, change(saved))
    with pytest.raises((TypeError, ValueError), match=r"^gradients.saved: expected"):
        _native.backward(inputs, call, (out, None, None, change(saved), *[None] * 14))
    assert not out.any()
    _native.forward_saving(inputs, call | {"out": out}, saved)
    assert relative_error(out, expected_layer(to_device(case, "cpu"))["out"]) < BOUND[BF16]
