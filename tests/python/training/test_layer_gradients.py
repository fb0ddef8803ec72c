"""Gradients through the convolution and the gated norm, against PyTorch's in float64."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import deltarule
from deltarule import _gradients, _options, distributed
from gradient_harness import (
    CPU_BACKWARDS,
    assert_gradients_close,
    run_backward,
    widened,
    with_result_gradients,
)
from harness import BF16, BOUND, CPU, CUDA, F32, on, poison, same_bits, select_tokens, to_device
from layer_harness import convolve, gated_norm, make_layer, packed_inputs, split_like, without

SMALL = {"heads": (2, 4), "dims": (40, 24)}
RESULT_GRADIENTS = ("d_out", "d_final_state", "d_final_conv_state")
each_isa = on(CPU_BACKWARDS)


@pytest.fixture(autouse=True)
def _seeded_and_fresh():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def make_case(*arguments, **keywords):
    case = with_result_gradients(make_layer(*arguments, **SMALL | keywords))
    return case | {"d_final_conv_state": torch.randn_like(case["conv_state"])}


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


def assert_right(actual, case):
    assert_gradients_close(actual, expected_gradients(case), 2 * BOUND[case["q"].dtype])


def check(backend, case):
    assert_right(run_backward(backend, case), case)


@each_isa
def test_variants_and_types(variant, dtype, backend):
    check(backend, make_case(variant, dtype, batch=2, tokens=70))


@each_isa
@pytest.mark.parametrize("width, history", [(4, 4), (4, 3), (3, 2), (2, 4), (2, 1), (1, 1)])
def test_packed_sequences_shorter_and_longer_than_the_history(width, history, backend):
    lengths = [1, 0, 70, 2, 3, 4, 5]
    check(backend, make_case(dtype=F32, lengths=lengths, width=width, history=history))


@each_isa
@pytest.mark.parametrize(
    "absent",
    [
        ("conv_weight", "conv_bias", "conv_state", "d_final_conv_state"),
        ("norm_gate", "norm_weight"),
        ("conv_bias", "norm_weight"),
        ("conv_state", "d_final_conv_state"),
        ("initial_state",),
    ],
    ids="-".join,
)
def test_any_part_may_be_absent(absent, backend):
    check(backend, without(make_case(dtype=F32, lengths=[2, 40]), *absent))


@each_isa
@pytest.mark.parametrize(
    "options",
    [
        {"norm_activation": "sigmoid", "norm_epsilon": 0.1},
        {"head_mapping": "tiled", "state_layout": "vk"},
        {"dims": (3, 5), "heads": (1, 1)},
        {"dims": (512, 512), "heads": (1, 1), "tokens": 5},
    ],
    ids=str,
)
def test_options_and_sizes(options, backend):
    check(backend, make_case("kda", F32, **options))


def test_the_weights_sums_do_not_drift_over_many_tokens():
    check(CPU, make_case(dtype=F32, tokens=20000, heads=(1, 1), dims=(16, 16)))


def test_views_give_the_same_bits():
    case = make_case(lengths=[2, 40])
    expected = run_backward(CPU, case)
    views = {name: case[name].mT.contiguous().mT for name in ("conv_weight", "conv_state")}
    views["d_final_conv_state"] = case["d_final_conv_state"].mT.contiguous().mT
    views |= {f"d_{n}": torch.full_like(views[n], torch.nan) for n in ("conv_weight", "conv_state")}
    d_projection = poison(*packed_inputs(case).shape, dtype=BF16)
    views |= {f"d_{name}": x for name, x in split_like(d_projection, case).items()}
    actual = run_backward(CPU, case, placed=views)
    assert all(same_bits(actual[name], expected[name]) for name in expected)


def test_the_same_bits_on_any_number_of_threads_and_for_one_gradient_alone():
    case = make_case(lengths=[70, 9])
    expected = run_backward(CPU, case | {"threads": 1})
    for name in expected:
        actual = run_backward(CPU, case | {"threads": 3}, wanted=[name])
        assert same_bits(actual[name], expected[name]), name


def test_rows_past_the_last_sequence_get_zero_and_add_nothing():
    case = make_case(dtype=F32, lengths=[5, 20])
    case["cu_seqlens"][-1] = 20
    expected = expected_gradients(case)
    for name in ("q", "k", "v", "norm_gate", "d_out"):
        case[name][:, 20:] = torch.nan
    assert_gradients_close(run_backward(CPU, case), expected, 2 * BOUND[F32])


def test_a_skipped_sequence_gets_zero_and_adds_nothing():
    case = make_case(dtype=F32, lengths=[5, 20])
    faulty = case | {"cu_seqlens": torch.tensor([0, 5, 26]), "faults": torch.zeros(1).int()}
    actual = run_backward(CPU, faulty)
    assert actual.pop("faults") == deltarule.Fault.CU_SEQLENS
    for unused in (case["d_out"][:, 5:], case["d_final_state"][1], case["d_final_conv_state"][1]):
        unused.zero_()
    assert_right(actual, case)


def test_a_nan_reaches_no_other_sequence():
    case = make_case(lengths=[5, 20, 5])
    expected = run_backward(CPU, case)
    case["k"][:, 5] = case["v"][:, 24] = torch.nan
    actual = run_backward(CPU, case)
    others = [*range(5), *range(25, 30)]
    for name in ("q", "k", "v", "g", "norm_gate"):
        assert same_bits(actual[name][:, others], expected[name][:, others])
    assert same_bits(actual["conv_state"][::2], expected["conv_state"][::2])


@pytest.mark.parametrize("empty", [{"tokens": 0}, {"batch": 0}, {"heads": (0, 0)}], ids=str)
def test_an_empty_call_gives_its_weights_zero(empty):
    actual = run_backward(CPU, make_case(**empty))
    assert not any(actual[name].any() for name in ("conv_weight", "conv_bias", "norm_weight"))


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
    with torch.autocast("cpu", BF16):
        return with_history(**call | {"q": call["q"].float(), "v": call["v"].float()})


WAYS = {
    "eager": with_history,
    "autocast": under_autocast,
    "checkpoint": lambda **call: checkpoint(with_history, use_reentrant=False, **call),
    "compile": torch.compile(with_history, backend="aot_eager", fullgraph=True, dynamic=True),
    "inductor": torch.compile(with_history, fullgraph=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_autograd_gives_the_kernels_gradients(way):
    case = make_case(lengths=[70, 2])
    actual, expected = gradients_through(WAYS[way], case), run_backward(CPU, case)
    assert all(same_bits(actual[name], expected[name]) for name in expected)


def test_torch_func_gives_the_kernels_gradients():
    case = make_case(lengths=[70, 2])
    call = without(case, *RESULT_GRADIENTS)

    def loss(leaves):
        pairs = zip(with_history(**call | leaves), RESULT_GRADIENTS, strict=True)
        return sum((result * case[name]).sum() for result, name in pairs)

    expected = run_backward(CPU, case)
    actual = torch.func.grad(loss)({name: case[name] for name in expected})
    assert all(same_bits(actual[name], expected[name]) for name in expected)


def test_gradients_flow_from_one_call_into_the_one_before():
    def in_two_calls(conv_state, initial_state, **call):
        history, state, outputs = conv_state.clone(), initial_state, []
        for rows in (slice(2), slice(2, 30)):
            part = select_tokens(call, (slice(None), rows))
            part["norm_gate"] = call["norm_gate"][:, rows]
            out, state = deltarule.gated_delta_rule(**part, initial_state=state, conv_state=history)
            outputs.append(out)
        return torch.cat(outputs, dim=1), state, history

    case = make_case(dtype=F32, batch=2, tokens=30)
    assert_right(gradients_through(in_two_calls, case), case)


def test_without_a_final_state_the_history_stays():
    case = make_case(dtype=F32, tokens=9)
    leaves = leaves_of(case)
    call = without(case, "output_final_state", *RESULT_GRADIENTS) | leaves
    deltarule.gated_delta_rule(**call)[0].backward(case["d_out"])
    assert same_bits(leaves["conv_state"].detach(), case["conv_state"])
    case["d_final_state"].zero_()
    assert_right({name: x.grad for name, x in leaves.items()}, without(case, "d_final_conv_state"))


def test_opcheck():
    case = make_case(lengths=[9, 2])
    tensors = [(case | leaves_of(case)).get(name) for name in _options.TENSORS]
    settings = {name: case[name] for name in _options.SETTINGS if name in case}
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


def test_context_parallelism_refuses_the_layer():
    with pytest.raises(ValueError, match=r"^conv_weight: .*across ranks"):
        distributed.gated_delta_rule(**trained_call())


@on([CUDA])
def test_a_gpu_refuses_before_the_forward(backend):
    call = to_device(without(make_case(tokens=3), *RESULT_GRADIENTS), backend.device)
    with pytest.raises(ValueError, match=r"^conv_weight: .*only the CPU"):
        deltarule.gated_delta_rule(**call | leaves_of(call))
