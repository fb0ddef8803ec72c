"""A long sequence of few heads runs as segments, whose summaries may start late."""

import pytest
import torch

from gpu_trace import Split, traced
from harness import (
    BF16,
    F16,
    GATED_VARIANTS,
    Backend,
    assert_close_beside_an_outlier,
    check,
    make_call,
    on,
    reference,
    run,
    same_bits,
    with_checkpoints,
)
from layer_harness import check_layer, make_layer, without

pytestmark = on([Backend("cuda", "sm90")])
gated = pytest.mark.parametrize("variant", GATED_VARIANTS)
TOKENS = 4000


def forgetful(variant="gdn", dtype=BF16, **shape):
    """Forgets within two chunks, and so within any segment."""
    call = make_call(variant, dtype, **{"tokens": TOKENS, "heads": (1, 2)} | shape)
    call["g"] *= 4
    return call


def splits_of(backend, call, check=check):
    with traced() as trace:
        check(backend, call)
    assert Split.SEGMENTS in trace.splits
    return trace.splits & (Split.WINDOWS | Split.RERUN)


@pytest.mark.sanitizer
@gated
def test_decay_shortens_the_summaries(variant, backend):
    call = forgetful(variant)
    call["final_state"] = call["initial_state"]
    assert splits_of(backend, call) == Split.WINDOWS


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("dims", [(128, 128), (48, 80), (96, 32)])
def test_types_and_padded_heads(dims, dtype, backend):
    assert splits_of(backend, forgetful(dtype=dtype, dims=dims, l2_norm=True)) == Split.WINDOWS


@gated
@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("activation", ["softplus", "bounded"])
def test_the_layer(activation, norm, variant, backend):
    call = make_layer(variant, tokens=TOKENS, heads=(1, 2))
    call |= {"gate_activation": activation, "a_log": torch.zeros(2)}
    call |= {"gate_lower_bound": -2.0} if activation == "bounded" else {}
    call = call if norm else without(call, "norm_gate", "norm_weight")
    # Without the norm, the convolved v lies in the output, and a rerun could not read it.
    assert splits_of(backend, call, check_layer) == (Split.WINDOWS if norm else 0)


@gated
def test_without_decay_every_token_counts(variant, backend):
    call = forgetful(variant)
    call["g"] *= 0
    call["beta"] /= 50
    assert not splits_of(backend, call)


@pytest.mark.parametrize("variant", ["kda", "gdn2"])
def test_one_channel_that_remembers_rules_out_a_window(variant, backend):
    call = forgetful(variant)
    call["g"][..., 77] = 0
    assert not splits_of(backend, call)


@gated
def test_heads_and_stretches_that_remember_lie_beside_ones_that_forget(variant, backend):
    call = forgetful(variant, heads=(1, 3))
    call["g"][:, :, 1] /= 1000
    call["g"][:, 700:1900, 2] /= 1000
    call["g"][:, 3000:, 2] /= 1000
    assert splits_of(backend, call) == Split.WINDOWS


@pytest.mark.sanitizer
@gated
@pytest.mark.parametrize("name", ["v", "initial_state"])
def test_an_outlier_outlives_the_window(name, variant, backend):
    call = forgetful(variant)
    call["g"] /= 1.5
    call[name][(0, 70, 1, 5) if name == "v" else (0, 1, 9, 5)] = 1e30
    call["final_state"] = call["initial_state"]
    with traced() as trace:
        actual = run(backend, call)
    assert Split.RERUN in trace.splits
    assert_close_beside_an_outlier(actual, reference(call))


@gated
def test_a_window_that_writes_nothing_keeps_what_came_before(variant, backend):
    call = forgetful(variant)
    call["g"] /= 1.5
    call["v"][:, 2500:3400] = 0
    assert Split.RERUN in splits_of(backend, call)


@gated
def test_a_nan_reaches_its_sequences_end_and_no_other(variant, backend):
    call = forgetful(variant, lengths=[TOKENS, TOKENS])
    clean = run(backend, call)
    call["v"][0, 3, 0, 0] = torch.nan
    spoilt = run(backend, call)
    assert spoilt["final_state"][0, 0, :, 0].isnan().all()
    assert same_bits(spoilt["out"][:, TOKENS:], clean["out"][:, TOKENS:])
    assert same_bits(spoilt["final_state"][1], clean["final_state"][1])


@gated
def test_checkpoints_fall_before_on_and_inside_windows(variant, backend):
    positions = [*range(64, 640, 64), 1001, 1150, 1160, 2047, 2500, TOKENS]
    call = with_checkpoints(forgetful(variant), positions)
    assert splits_of(backend, call) == Split.WINDOWS


@pytest.mark.parametrize("variant", ["gdn", "kda"])
def test_a_ragged_batch(variant, backend):
    call = forgetful(variant, lengths=[5000, 37, 1900, 0, 255, 1, 700, 300], heads=(2, 8))
    assert splits_of(backend, call) == Split.WINDOWS


@gated
def test_a_chunk_of_the_token_loop_counts_in_both_summaries(variant, backend):
    call = forgetful(variant)
    call["g"] /= 4000
    call["beta"] /= 50
    call["g"][:, 700] = 0.01
    assert not splits_of(backend, call)
