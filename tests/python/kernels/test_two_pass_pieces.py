"""The portable prefill cuts a long sequence of few heads into pieces, which run side by side."""

import pytest
import torch
from test_hard_numerics import DECAYS, TABLE, bounds, edited_case

from gpu_trace import Split, traced
from harness import (
    BF16,
    BOUND,
    F16,
    GATED_VARIANTS,
    Backend,
    assert_close,
    assert_close_beside_an_outlier,
    make_call,
    offsets,
    on,
    reference,
    relative_error,
    run,
    same_bits,
    select_tokens,
    with_checkpoints,
)
from layer_harness import check_layer, make_layer, without

pytestmark = on([Backend("cuda", "sm80")])
gated = pytest.mark.parametrize("variant", GATED_VARIANTS)
narrow = pytest.mark.parametrize("dtype", [BF16, F16])
TOKENS = 2500


def remembering(variant="gdn", dtype=BF16, **shape):
    """Forgets so little that every piece's M shows in the results."""
    call = make_call(variant, dtype, **{"tokens": TOKENS, "heads": (1, 2)} | shape)
    TABLE["long_memory"][1](call)
    return call


def run_cut(backend, call):
    with traced() as trace:
        actual = run(backend, call)
    assert Split.SEGMENTS in trace.splits
    return actual


def check_cut(backend, call):
    assert_close(run_cut(backend, call), reference(call), BOUND[call["q"].dtype])


@narrow
def test_in_place(variant, dtype, backend):
    call = remembering(variant, dtype, l2_norm=True)
    check_cut(backend, call | {"final_state": call["initial_state"]})


@narrow
@pytest.mark.parametrize("variant", ["gdn", "gdn2"])
@pytest.mark.parametrize("layout", ["kv", "vk"])
@pytest.mark.parametrize("dims", [(64, 64), (96, 192), (37, 51), (120, 8)])
def test_other_heads(dims, layout, variant, dtype, backend):
    check_cut(backend, remembering(variant, dtype, dims=dims, state_layout=layout))


@narrow
def test_a_dense_batch_with_a_narrow_pool_and_a_padding_slot(dtype, backend):
    call = remembering(batch=3, tokens=4000, heads=(1, 1))
    pool = call["initial_state"].to(dtype)
    slots = torch.tensor([2, -1, 0])
    check_cut(backend, call | {"initial_state": pool, "final_state": pool, "read_slots": slots})


@gated
@narrow
@pytest.mark.parametrize("case", [*TABLE, *sorted(DECAYS.keys() - {"none"})])
def test_hard_cases(case, variant, dtype, backend):
    edit = TABLE[case][1] if case in TABLE else DECAYS[case]
    call, expected = edited_case(edit, variant, dtype, 2048)
    limits = bounds(variant, dtype, case if case in TABLE else "ordinary")
    assert_close(run_cut(backend, call), expected, *limits)


@narrow
@pytest.mark.parametrize("beta", [0.02, 0.2, 1.0, 1.9])
def test_without_decay_a_chain_of_many_pieces_adds_little_error(beta, dtype, backend):
    call = make_call("deltanet", dtype, tokens=16384, heads=(1, 1))
    call["beta"] *= beta
    cut, whole = run_cut(backend, call), run(backend, call | {"invariant": True})
    for name, expected in reference(call).items():
        assert relative_error(cut[name], expected) < 1.2 * relative_error(whole[name], expected)


@gated
@pytest.mark.parametrize("name", ["v", "initial_state"])
def test_an_outlier_fades_as_it_should(name, variant, backend):
    call = make_call(variant, tokens=TOKENS, heads=(1, 1))
    call[name][(0, 70, 0, 5) if name == "v" else (0, 0, 9, 5)] = 1e30
    assert_close_beside_an_outlier(run_cut(backend, call), reference(call))


def test_fp16_with_a_state_past_its_range(backend):
    call = remembering(dtype=F16, scale=1e-3)
    call["initial_state"] *= 1e7
    check_cut(backend, call)


@pytest.mark.sanitizer
@gated
def test_checkpoints_and_the_token_loop(variant, backend):
    positions = [1, *range(64, 640, 64), 1001, 1150, 1160, 2047, TOKENS - 1, TOKENS]
    call = with_checkpoints(remembering(variant, heads=(1, 1)), positions)
    call["g"][:, [0, 700, 1155, TOKENS - 1]] = 0.1
    check_cut(backend, call)


@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize(
    "lengths",
    [[3000, 37, 1900, 0, 255, 1, 700, 300], [1] * 70 + [2000], [6000, 5999]],
    ids=["ragged", "decodes", "even"],
)
def test_packed_batches(lengths, variant, backend):
    check_cut(backend, remembering(variant, lengths=lengths, heads=(1, 4), dims=(128, 112)))


@pytest.mark.parametrize("lengths", [[40, 0, 64], [0, 0, 0]])
def test_lengths_that_prove_short_stay_whole(lengths, backend):
    call = remembering(lengths=[8000, 0, 0]) | {"cu_seqlens": offsets(lengths)}
    with traced() as trace:
        actual = run(backend, call)
    assert trace.launched("chain_pieces")
    assert not trace.splits
    assert_close(actual, reference(call), BOUND[BF16])


@gated
def test_a_nan_reaches_its_column_and_no_other(variant, backend):
    call = remembering(variant, lengths=[TOKENS, TOKENS], heads=(1, 1))
    clean = run_cut(backend, call)
    call["v"][0, 3, 0, 0] = torch.nan
    spoilt = run_cut(backend, call)
    assert spoilt["final_state"][0, 0, :, 0].isnan().all()
    assert same_bits(spoilt["out"][..., 1:], clean["out"][..., 1:])
    assert same_bits(spoilt["out"][:, TOKENS:], clean["out"][:, TOKENS:])
    assert same_bits(spoilt["final_state"][1], clean["final_state"][1])


def test_invariant_mode_keeps_the_bits_of_a_shorter_prompt(backend):
    call = remembering(invariant=True)
    start = select_tokens(call, (slice(None), slice(2000)))
    assert same_bits(run(backend, call)["out"][:, :2000], run(backend, start)["out"])


@gated
def test_the_layer_whose_values_lie_in_its_output(variant, backend):
    call = without(make_layer(variant, tokens=TOKENS, heads=(1, 2)), "gate_activation", "a_log")
    call["g"][:, 700] = 0.1  # the token loop of a summary must leave them there too
    with traced() as trace:
        check_layer(backend, call)
    assert Split.SEGMENTS in trace.splits
