"""Hopper's two kernels that hold the whole layer: every shape of cluster, and every split."""

import pytest
import torch

import deltarule
from gpu_trace import Split, traced
from harness import BF16, F16, F32, GATED_VARIANTS, Backend, on, same_bits, to_device
from layer_harness import (
    assert_matches,
    check_layer,
    expected_layer,
    make_layer,
    run_layer,
    without,
)

pytestmark = on([Backend("cuda", "sm90")])
each_variant = pytest.mark.parametrize("variant", GATED_VARIANTS)


def multiprocessors():
    return torch.cuda.get_device_properties(0).multi_processor_count


def check_traced(backend, call):
    with traced() as trace:
        check_layer(backend, call)
    return trace


@each_variant
@pytest.mark.parametrize("mapping", ["grouped", "tiled"])
@pytest.mark.parametrize(
    "heads, dims, layout",
    [
        ((2, 2), (128, 128), "kv"),
        ((2, 6), (128, 128), "kv"),
        ((3, 6), (128, 128), "vk"),
        ((2, 6), (128, 128), "vk"),
        ((2, 16), (128, 128), "vk"),
        ((2, 2), (96, 192), "vk"),
        ((1, 3), (68, 44), "kv"),
        ((2, 2), (128, 20), "vk"),
    ],
)
def test_a_decode_is_one_kernel(heads, dims, layout, mapping, variant, backend):
    shape = {"heads": heads, "dims": dims, "state_layout": layout, "head_mapping": mapping}
    call = make_layer(variant, F32, batch=3, tokens=1, history=3, **shape)
    assert deltarule.plan(**to_device(call, "cuda")) == ("cuda_layer", "recurrent", 0)
    assert len(check_traced(backend, call).kernels) == 1


@each_variant
@pytest.mark.parametrize(
    "rows", [{"batch": 30, "tokens": 1}, {"lengths": [1] * 28 + [0, 0]}], ids=str
)
def test_a_decode_large_enough_to_prefetch_states(rows, variant, backend):
    call = make_layer(variant, **rows, history=3, heads=(16, 32), state_layout="vk")
    assert check_traced(backend, call).launched("layer_kernel") == 1


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("lengths", [[1] * 70, [0, 3, 0, 1, 0, 2, 1, 0]])
def test_packed_decodes(lengths, dtype, backend):
    call = make_layer(dtype=dtype, lengths=lengths, heads=(2, 4), state_layout="vk")
    assert check_traced(backend, call).launched("layer_kernel") == 1


@each_variant
@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_a_few_tokens_take_the_short_convolution(layout, variant, backend):
    call = make_layer(variant, batch=3, tokens=7, heads=(2, 4), state_layout=layout)
    assert check_traced(backend, call).launched("short_convolution_kernel") == 1


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("dims", [(128, 128), (30, 18)])
def test_the_short_convolution_takes_every_type_and_size(dims, dtype, backend):
    call = make_layer(dtype=dtype, lengths=[3, 0, 5, 1], dims=dims)
    assert check_traced(backend, call).launched("short_convolution_kernel") == 1


@each_variant
@pytest.mark.parametrize("width, history", [(4, 3), (2, 4)])
def test_a_prefill_convolves_v_and_normalises_by_itself(width, history, variant, backend):
    lengths = [1, 2, 9, 0, 15, 16, 17, 63, 64, 65, 1, 66, 67, 129, 300]
    call = make_layer(variant, lengths=lengths, heads=(2, 4), width=width, history=history)
    call["conv_state"][..., : history - width + 1] = torch.inf  # outside the width
    assert deltarule.plan(**to_device(call, "cuda")).kernel == "sm90_layer"
    assert not check_traced(backend, call).launched("gated_norm_kernel")


@pytest.mark.parametrize("heads", [(1, 1), (3, 6), (1, 9)])
def test_the_input_pass_takes_every_length_of_two_tiles(heads, backend):
    call = make_layer(lengths=list(range(75)), heads=heads, invariant=True)
    assert check_traced(backend, call).launched("layer_input_kernel") == 1


@pytest.mark.parametrize("name", ["q", "k"])
def test_keys_that_are_not_aligned_to_16_bytes(name, backend):
    call = make_layer(tokens=200)
    call[name] = torch.nn.functional.pad(call[name], (4, 0))[..., 4:]
    assert not check_traced(backend, call).launched("layer_input_kernel")


@each_variant
@pytest.mark.parametrize(
    "share, tokens, split",
    [(4, 1100, Split.OUTPUTS), (64, 5000, Split.SEGMENTS), (1.9, 900, Split.STREAM_K)],
)
def test_every_split(share, tokens, split, variant, backend):
    heads = (1, int(multiprocessors() / share))
    call = make_layer(variant, tokens=tokens, heads=heads, norm_activation="sigmoid")
    call["final_state"] = call["initial_state"]
    assert split in check_traced(backend, call).splits


@pytest.mark.parametrize("share, tokens", [(4, 1100), (64, 5000)])
def test_a_split_that_reads_v_twice_is_right_without_the_norm(share, tokens, backend):
    call = make_layer(tokens=tokens, heads=(1, multiprocessors() // share))
    check_layer(backend, without(call, "norm_gate", "norm_weight"))


@each_variant
def test_the_token_loop_reads_convolved_values(variant, backend):
    call = without(make_layer(variant, tokens=200), "gate_activation", "a_log")
    call["g"][:, 70] = 0.01
    assert Split.TOKEN_LOOP in check_traced(backend, call).splits


@each_variant
def test_a_graph_replays_with_other_lengths(variant, backend):
    call = make_layer(variant, lengths=[100, 1, 1, 198], heads=(2, 4))
    placed = to_device(call, "cuda") | backend.options
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, state = deltarule.gated_delta_rule(**placed)
    for offsets in ([0, 1, 250, 250, 290], [0, 3, 4, 200, 300]):
        call["cu_seqlens"] = torch.tensor(offsets)
        for name in ("cu_seqlens", "conv_state"):
            placed[name].copy_(call[name])
        graph.replay()
        actual = {"out": out, "final_state": state, "conv_state": placed["conv_state"].cpu()}
        assert_matches(actual, expected_layer(call), BF16)


@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("lengths", [[1] * 200, [700, 1, 130, 450, 64, 333]])
def test_the_exchanges_repeat_the_same_bits(lengths, variant, backend):
    call = make_layer(variant, lengths=lengths, heads=(8, 16), state_layout="vk")
    first = run_layer(backend, call)
    for _ in range(5):
        assert all(same_bits(x, first[name]) for name, x in run_layer(backend, call).items())


def test_unit_keys_in_a_full_batch_of_narrow_heads(backend):
    heads = 1, multiprocessors() - 2
    check_layer(backend, make_layer(tokens=200, heads=heads, dims=(128, 64), invariant=True))
