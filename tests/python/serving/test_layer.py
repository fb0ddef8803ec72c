"""The convolution and the gated norm around the recurrence, against PyTorch's in float64."""

import itertools

import pytest
import torch

import deltarule
from harness import (
    BF16,
    BOUND,
    F32,
    poison,
    relative_error,
    same_bits,
    select_tokens,
    to_device,
)
from layer_harness import (
    assert_matches,
    check_layer,
    expected_layer,
    make_layer,
    run_layer,
    without,
)
from serving_harness import on_each_isa

DECODE_AND_PREFILL = pytest.mark.parametrize("tokens", [1, 3, 70])


@on_each_isa
@pytest.mark.parametrize("tokens", [1, 70])
def test_variants_and_types(tokens, variant, dtype, backend):
    check_layer(backend, make_layer(variant, dtype, batch=2, tokens=tokens))


@on_each_isa
@pytest.mark.parametrize("tokens", [1, 8])
def test_a_short_call_keeps_rows_whose_query_and_key_nearly_cancel(tokens, backend):
    call = make_layer(batch=32, tokens=tokens, dims=(16, 16))
    call["initial_state"].zero_()  # the first output is then a multiple of q . k
    call["conv_weight"] /= 16  # where SiLU gives both signs alike
    actual, expected = (
        results["out"][:, 0].flatten(0, 1)
        for results in (run_layer(backend, call), expected_layer(call))
    )
    assert max(map(relative_error, actual, expected)) < 1.5 * BOUND[BF16]  # the worst short row


@on_each_isa
@DECODE_AND_PREFILL
@pytest.mark.parametrize("width, history", [(1, 0), (2, 1), (2, 4), (3, 2), (4, 3)])
def test_widths(width, history, tokens, backend):
    shape = {"tokens": tokens, "dims": (20, 33)}
    check_layer(backend, make_layer(dtype=F32, width=width, history=history, **shape))


@on_each_isa
@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize("mapping", ["grouped", "tiled"])
@pytest.mark.parametrize(
    "heads, dims",
    [((2, 2), (96, 192)), ((2, 6), (64, 64)), ((2, 20), (5, 3)), ((1, 2), (300, 290))],
)
def test_heads_and_sizes(heads, dims, mapping, tokens, backend):
    shape = {"heads": heads, "dims": dims, "head_mapping": mapping, "state_layout": "vk"}
    check_layer(backend, make_layer(dtype=F32, tokens=tokens, **shape))


@on_each_isa
@DECODE_AND_PREFILL
@pytest.mark.parametrize(
    "absent",
    [
        ("conv_bias", "norm_weight"),
        ("conv_state",),
        ("conv_weight", "conv_bias", "conv_state"),
        ("norm_gate", "norm_weight", "norm_activation", "norm_epsilon"),
    ],
    ids="+".join,
)
def test_parts_are_optional(absent, tokens, backend):
    options = {"norm_activation": "sigmoid", "norm_epsilon": 0.01}
    call = make_layer(dtype=F32, tokens=tokens, dims=(32, 32), **options)
    check_layer(backend, without(call, *absent))


@on_each_isa
@DECODE_AND_PREFILL
@pytest.mark.parametrize("spread", [1, 2])
def test_weights_and_histories_take_any_strides(spread, tokens, backend):
    call = make_layer(batch=2, tokens=tokens, dims=(32, 32), history=3)
    for name in ("conv_weight", "conv_state"):
        call[name] = call[name].mT.repeat_interleave(spread, -1).contiguous()[..., ::spread].mT
    check_layer(backend, call)


@on_each_isa
@pytest.mark.parametrize("lengths", [[2, 0, 1, 3], [0, 70, 1, 2, 0, 17]])
def test_packed_sequences_do_not_mix(lengths, backend):
    call = make_layer(dtype=F32, lengths=[1, *lengths, 1], dims=(32, 32))
    call |= {name: call[name][1:-1] for name in ("cu_seqlens", "initial_state", "conv_state")}
    for name in ("q", "k", "v", "norm_gate"):
        call[name][:, [0, -1]] = float("nan")
    check_layer(backend, call)


@on_each_isa
@DECODE_AND_PREFILL
def test_histories_follow_the_slots_of_the_states(tokens, backend):
    call = make_layer(dtype=F32, batch=3, tokens=tokens, dims=(32, 32))
    call["initial_state"][2] = call["conv_state"][2] = 0
    expected = expected_layer(call)
    expected["out"][1] = 0
    for name, given in (("final_state", "initial_state"), ("conv_state", "conv_state")):
        pool = torch.cat([call[given][:1], poison(3, *call[given].shape[1:])])
        call[name] = call[given] = pool
        expected[name] = torch.stack([pool[0], pool[1], expected[name][0], expected[name][2]])
    call |= {"read_slots": [0, -1, 3], "write_slots": [2, 1, 3], "has_initial_state": [1, 1, 0]}
    actual = run_layer(backend, call)
    for name, tensor in actual.items():
        assert relative_error(tensor, expected[name]) < BOUND[F32]


@on_each_isa
@pytest.mark.parametrize("deferred", [False, True])
def test_decode_continues_a_prefill(deferred, backend):
    call = make_layer(dtype=F32, batch=2, tokens=26, heads=(2, 4), dims=(64, 64))
    expected = expected_layer(call)
    call = backend.options | to_device(call, backend.device)
    pool = call["final_state"] = call["initial_state"]
    log, outputs = deltarule.new_log(pool, 4), []
    for begin, end in itertools.pairwise([0, *range(20, 27)]):
        rows = (slice(None), slice(begin, end))
        step = select_tokens(call, rows) | {"norm_gate": call["norm_gate"][rows]}
        step |= {"log": log, "log_mode": "decode"} if deferred and begin > 0 else {}
        outputs.append(deltarule.gated_delta_rule(**step)[0])
    deltarule.flush_log(pool, log)
    actual = {"out": torch.cat(outputs, 1), "final_state": pool, "conv_state": call["conv_state"]}
    assert_matches({name: tensor.cpu() for name, tensor in actual.items()}, expected, F32)


@on_each_isa
def test_invariant_mode_covers_the_layer(backend):
    call = make_layer(lengths=[1, 70], invariant=True)
    alone = select_tokens(call, (slice(None), slice(1))) | {"norm_gate": call["norm_gate"][:, :1]}
    alone |= {name: call[name][:1] for name in ("initial_state", "conv_state")}
    together, alone = run_layer(backend, call), run_layer(backend, without(alone, "cu_seqlens"))
    assert same_bits(alone["out"], together["out"][:, :1])
    assert same_bits(alone["final_state"], together["final_state"][:1])


@on_each_isa
@DECODE_AND_PREFILL
@pytest.mark.parametrize("projections", ["three", "interleaved"])
def test_any_arrangement_of_the_projections(projections, tokens, backend):
    call = make_layer(batch=2, tokens=tokens, heads=(2, 2))
    parts = [call[name].contiguous() for name in ("q", "k", "v", "norm_gate")]
    if projections == "interleaved":
        parts = torch.cat(parts, -1).split(128, -1)
    check_layer(backend, call | dict(zip(("q", "k", "v", "norm_gate"), parts, strict=True)))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"conv_weight": torch.zeros(31, 4)}, "conv_weight: expected shape"),
        ({"conv_weight": torch.zeros(32, 5)}, "conv_weight: expected W from 1 to 4"),
        ({"conv_weight": None}, "conv_bias: .*conv_weight"),
        ({"conv_state": torch.zeros(1, 32, 2)}, "conv_state: expected L from 3 to 4"),
        ({"conv_state": torch.zeros(2, 32, 3)}, "conv_state: expected shape"),
        ({"conv_state": torch.zeros(1, 1, 3).expand(1, 32, 3)}, "conv_state: "),
        ({"token_states": torch.zeros(1, 2, 2, 8, 8)}, "conv_token_states: expected a tensor"),
        ({"conv_checkpoints": torch.zeros(1, 32, 4)}, "conv_checkpoints: .*checkpoints"),
        ({"norm_gate": None}, "norm_weight: .*norm_gate"),
        ({"norm_gate": torch.zeros(1, 2, 1, 8)}, "norm_gate: expected shape"),
        ({"norm_weight": torch.zeros(7)}, "norm_weight: expected shape"),
        ({"norm_activation": "relu"}, "norm_activation: expected"),
        ({"norm_epsilon": 0.0}, "norm_epsilon: expected"),
        ({"norm_epsilon": -1.0}, "norm_epsilon: expected"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        deltarule.gated_delta_rule(**make_layer(tokens=2, dims=(8, 8)) | options)
