"""Gradients through the convolution and the gated norm, against PyTorch's in float64."""

import functools

import pytest
import torch
from test_layer_hard_cases import CASES, assert_within, hard_layer

import deltarule
from gradient_harness import (
    CPU_BACKWARDS,
    GPU_BACKWARDS,
    assert_gradients_close,
    poison_free_memory,
    run_backward,
    with_result_gradients,
)
from harness import (
    BF16,
    BOUND,
    CPU,
    CUDA,
    F32,
    GATED_VARIANTS,
    HARD_BOUNDS,
    Backend,
    on,
    poison,
    relative_error,
    same_bits,
    select_tokens,
    to_device,
)
from layer_gradient_harness import (
    RESULT_GRADIENTS,
    expected_gradients,
    leaves_of,
    with_start,
)
from layer_harness import (
    assert_matches,
    expected_layer,
    make_layer,
    packed_inputs,
    split_like,
    without,
)

SMALL = {"heads": (2, 4), "dims": (40, 24)}
each_isa = on(CPU_BACKWARDS + GPU_BACKWARDS)
each_device = on([CPU, CUDA])
# Heads of 128 keys are normalised by the GPU's convolution, and reach Hopper's kernels.
each_shape = pytest.mark.parametrize(
    "shape", [SMALL, {"heads": (2, 2), "dims": (128, 128)}], ids=str
)

# Hopper's forward saves from three kernels, or from the one for the whole layer.
each_forward = pytest.mark.parametrize(
    "layer", [{"dtype": F32}, {"dtype": BF16, "dims": (128, 128)}], ids=["stages", "fused"]
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def make_case(*arguments, **keywords):
    case = with_result_gradients(make_layer(*arguments, **SMALL | keywords))
    return case | {"d_final_conv_state": torch.randn_like(case["conv_state"])}


def assert_right(actual, case):
    assert_gradients_close(actual, expected_gradients(case), 2 * BOUND[case["q"].dtype])


def saving_forward(backend, case):
    call = to_device(backend.options | without(case, *RESULT_GRADIENTS), backend.device)
    call["v"].requires_grad_()
    poison_free_memory(backend)
    out, state = deltarule.gated_delta_rule(**call)
    actual = {"out": out, "final_state": state}
    if "conv_state" in call:
        actual["conv_state"] = call["conv_state"].detach().cpu()
    return actual


def check(backend, case):
    """A GPU either repeats the forward, or takes what that saved."""
    expected = expected_gradients(case)
    for saves in (False, True) if backend.device == "cuda" else (False,):
        actual = run_backward(backend, case | {"saves": saves})
        assert_gradients_close(actual, expected, 2 * BOUND[case["q"].dtype])
    if backend in (CPU, *GPU_BACKWARDS):
        right = expected_layer(with_start(case))
        assert_matches(saving_forward(backend, case), right, case["q"].dtype)


@each_isa
def test_variants_and_types(variant, dtype, backend):
    check(backend, make_case(variant, dtype, batch=2, tokens=70))


@on(GPU_BACKWARDS)
@pytest.mark.parametrize("heads", [(8, 8), (4, 8)])
def test_tuned_sizes(heads, variant, dtype, backend):
    check(backend, make_case(variant, dtype, lengths=[150, 3, 0, 41], heads=heads, dims=(128, 128)))


@on(GPU_BACKWARDS)
@pytest.mark.parametrize("variant", ["kda", "gdn2"])
@pytest.mark.parametrize("is_activated", [False, True])
def test_unit_keys_beside_either_type_of_gate(is_activated, variant, backend):
    case = make_case(variant, lengths=[70, 41], heads=(12, 12), dims=(128, 128))
    case = without(case, "beta_activation", *(() if is_activated else ("gate_activation", "a_log")))
    check(backend, case)


@on([CUDA])
@pytest.mark.parametrize(
    "dims", [(128, 64), (64, 64), (96, 192), (128, 130), (17, 300), (256, 256)]
)
def test_sizes(dims, dtype, backend):
    check(backend, make_case(dtype=dtype, lengths=[37, 20], heads=(1, 3), dims=dims))


@on([CUDA])
@pytest.mark.parametrize("beta_activation", ["sigmoid", "double_sigmoid"])
def test_enough_work_to_fill_a_gpu(beta_activation, backend):
    shape = {"lengths": [330, 1, 99], "heads": (16, 32), "dims": (128, 128)}
    check(backend, make_case(**shape) | {"beta_activation": beta_activation})


@each_device
@pytest.mark.parametrize("dims", [(128, 128), (36, 8), (42, 21)])
@pytest.mark.parametrize(
    "change",
    [
        lambda case: {"g": case["g"].to(BF16), "dt_bias": torch.randn(case["g"].shape[2:])},
        lambda case: {"dt_bias": torch.randn(32), "gate_cap": -0.04},
        lambda case: {
            "gate_activation": "bounded",
            "gate_lower_bound": -0.5,
            "a_log": torch.tensor([100.0, 0, 0, 0]).repeat(8),
        },
    ],
    ids=["bias", "cap", "bounded"],
)
def test_activated_gates_of_each_channel(change, dims, backend):
    case = make_case("kda", lengths=[70, 0, 21], heads=(32, 64), gate_heads=32, dims=dims)
    case["g"] = torch.randn(case["g"].shape)
    case["a_log"] = case["a_log"][:32]
    case |= change(case)
    check(backend, case)
    clean = run_backward(backend, case)
    for name in {"g", "a_log", "dt_bias"} & case.keys():
        assert same_bits(run_backward(backend, case, [name])[name], clean[name]), name


@functools.lru_cache(maxsize=1)
def draws_of_two_heads(variant, is_capped):
    cases = []
    for seed in range(32):
        shape = {"lengths": [70, 0, 21], "heads": (2, 2), "dims": (128, 128)}
        case = make_case(variant, **shape, seed=seed)
        if is_capped:
            case |= {
                "g": torch.randn(case["g"].shape),
                "dt_bias": torch.randn(2),
                "gate_cap": -0.04,
            }
        cases.append(case)
    return cases, torch.stack([expected_gradients(case)["a_log"] for case in cases])


@on(GPU_BACKWARDS)
@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("is_capped", [False, True])
def test_a_logs_gradient_with_two_heads(is_capped, variant, backend):
    """Two sums may both be nearly zero, so the bound is on many draws together, with no floor."""
    cases, expected = draws_of_two_heads(variant, is_capped)
    actual = [run_backward(backend, case | {"saves": True}, ["a_log"])["a_log"] for case in cases]
    assert relative_error(torch.stack(actual), expected) < 2 * BOUND[BF16]


@on([CUDA])
@pytest.mark.parametrize("dims", [(16, 16), (16, 256), (16, 130)])
def test_a_gate_in_fp32(dims, backend):
    case = make_case(lengths=[37, 20], heads=(1, 3), dims=dims)
    check(backend, case | {"norm_gate": case["norm_gate"].float()})


@functools.lru_cache(maxsize=1)
def hard_case(row, variant):
    """With enough heads that a_log's gradient, one sum for each, is not small by chance."""
    call, results = hard_layer(row, variant, BF16, heads=(16, 16))
    case = with_result_gradients(call)
    return case, results, expected_gradients(case)


@on([CPU, *GPU_BACKWARDS])
@pytest.mark.parametrize("variant", GATED_VARIANTS)
@pytest.mark.parametrize("row", CASES)
def test_hard_cases(row, variant, backend):
    case, results, gradients = hard_case(row, variant)
    assert_within(row, variant, saving_forward(backend, case), results)
    bound = 2 * BOUND[BF16] if row == "ordinary" else 4 * HARD_BOUNDS[row][variant != "gdn"][0]
    for name, gradient in run_backward(backend, case | {"saves": True}).items():
        assert relative_error(gradient, gradients[name]) < bound, name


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


@each_device
def test_the_weights_sums_do_not_drift_over_many_tokens(backend):
    case = make_case(dtype=F32, tokens=20000, heads=(1, 1), dims=(16, 16))
    assert_right(run_backward(backend, case), case)


@each_device
@each_shape
@pytest.mark.parametrize("shift", [0, 1])
def test_views_give_the_same_bits(shift, shape, backend):
    case = make_case(lengths=[2, 40], **shape)
    expected = run_backward(backend, case)
    names = "conv_weight", "conv_state", "d_final_conv_state"
    views = {name: case[name].mT.contiguous().mT for name in names}
    views |= {f"d_{name}": torch.full_like(views[name], torch.nan) for name in names[:2]}

    def shifted(tensor):
        return torch.nn.functional.pad(tensor, (shift, 0), value=torch.nan)[..., shift:]

    projection = packed_inputs(case)
    views |= split_like(shifted(projection), case)
    d_projection = shifted(poison(*projection.shape, dtype=BF16))
    views |= {f"d_{name}": x for name, x in split_like(d_projection, case).items()}
    views |= {name: shifted(case[name]) for name in ("norm_gate", "norm_weight", "d_out")}
    actual = run_backward(backend, case | views)
    for name in expected:
        assert same_bits(actual[name], expected[name]), name


@each_device
@each_shape
def test_the_same_bits_on_any_number_of_threads_and_for_one_gradient_alone(shape, backend):
    case = make_case(lengths=[70, 9], **shape)
    expected = run_backward(backend, case | {"threads": 1})
    for name in expected:
        actual = run_backward(backend, case | {"threads": 3}, wanted=[name])
        assert same_bits(actual[name], expected[name]), name


@each_device
@each_forward
@pytest.mark.parametrize("saves", [False, True])
def test_rows_outside_every_sequence_get_zero_and_add_nothing(saves, layer, backend):
    case = make_case(lengths=[5, 40], saves=saves, **layer)
    case["cu_seqlens"] = torch.tensor([2, 5, 20])
    expected = expected_gradients(without(case, "saves"))
    for name in ("q", "k", "v", "norm_gate", "d_out"):
        case[name][:, :2] = case[name][:, 20:] = torch.nan
    assert_gradients_close(run_backward(backend, case), expected, 2 * BOUND[layer["dtype"]])
    out = saving_forward(backend, without(case, "saves"))["out"]
    assert out[:, 2:20].isfinite().all() and not out[:, :2].any() and not out[:, 20:].any()


@each_device
@each_forward
@pytest.mark.parametrize("saves", [False, True])
def test_a_skipped_sequence_gets_zero_and_adds_nothing(saves, layer, backend):
    case = make_case(lengths=[5, 20], **layer)
    faulty = case | {"cu_seqlens": torch.tensor([0, 5, 26]), "faults": torch.zeros(1).int()}
    actual = run_backward(backend, faulty | {"saves": saves})
    assert actual.pop("faults") == deltarule.Fault.CU_SEQLENS
    for unused in (case["d_out"][:, 5:], case["d_final_state"][1], case["d_final_conv_state"][1]):
        unused.zero_()
    assert_right(actual, case)


@on([CUDA])
def test_an_unreported_fault_makes_its_gradients_nan(backend):
    case = make_case(dtype=F32, lengths=[5, 20])
    actual = run_backward(backend, case | {"cu_seqlens": torch.tensor([0, 5, 26])})
    with pytest.raises(ValueError, match="cu_seqlens"):
        run_backward(backend, case)
    for name in ("conv_weight", "conv_bias", "norm_weight", "a_log"):
        assert actual[name].isnan().all(), name
    for name in ("q", "v", "norm_gate"):
        assert actual[name][:, :5].isfinite().all() and actual[name][:, 5:].isnan().all(), name
    assert actual["conv_state"][0].isfinite().all() and actual["conv_state"][1].isnan().all()


@each_device
@each_shape
def test_a_nan_reaches_no_other_sequence(shape, backend):
    case = make_case(lengths=[5, 20, 5], **shape)
    expected = run_backward(backend, case)
    case["k"][:, 5] = case["v"][:, 24] = case["d_out"][:, 5] = torch.nan
    actual = run_backward(backend, case)
    others = [*range(5), *range(25, 30)]
    for name in ("q", "k", "v", "g", "norm_gate"):
        assert same_bits(actual[name][:, others], expected[name][:, others])
    assert same_bits(actual["conv_state"][::2], expected["conv_state"][::2])


@each_device
@pytest.mark.parametrize("empty", [{"tokens": 0}, {"batch": 0}, {"heads": (0, 0)}], ids=str)
def test_an_empty_call_gives_its_weights_zero(empty, backend):
    actual = run_backward(backend, make_case(**empty, saves=True))
    assert not any(actual[name].any() for name in ("conv_weight", "conv_bias", "norm_weight"))


@on([CUDA])
def test_thousands_of_short_sequences(backend):
    case = make_case(dtype=F32, lengths=[1, 3, 0, 6] * 600, heads=(1, 2), dims=(16, 16))
    actual = run_backward(backend, case | {"saves": True})
    assert_gradients_close(actual, run_backward(CPU, case), 4 * BOUND[F32])


@on([Backend("cuda", "sm90")])  # the portable kernels keep twice as many states
def test_peak_memory(backend):
    case = to_device(make_case(tokens=128, heads=(16, 32), dims=(128, 128)), "cuda")
    rows = torch.arange(128).repeat(64)
    case = select_tokens(case, (slice(None), rows))
    case |= {name: case[name][:, rows] for name in ("norm_gate", "d_out")}
    leaves = leaves_of(case)
    call = without(case, "output_final_state", *RESULT_GRADIENTS) | leaves
    torch.cuda.reset_peak_memory_stats()
    deltarule.gated_delta_rule(**call)[0].backward(case["d_out"])
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 700e6
