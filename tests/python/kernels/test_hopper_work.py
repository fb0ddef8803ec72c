"""How the Hopper prefill spreads its work, and pads heads with zeros."""

import pytest
import torch

import deltarule
from gpu_trace import Split, traced
from harness import (
    BF16,
    BOUND,
    F16,
    F32,
    GATED_VARIANTS,
    Backend,
    assert_close,
    check,
    make_call,
    on,
    reference,
    run,
    same_bits,
    select_tokens,
    to_device,
    with_checkpoints,
)
from padding import check_inside_padding

pytestmark = on([Backend("cuda", "sm90")])
padded = pytest.mark.parametrize("dims", [(16, 16), (48, 80), (64, 64), (96, 192), (112, 272)])


def multiprocessors():
    return torch.cuda.get_device_properties(0).multi_processor_count


def planned(backend, call):
    return deltarule.plan(**to_device(call, "cuda"), **backend.options)


def ragged_call(**options):
    """Each worker gets several items, and shares some with its neighbours."""
    heads = multiprocessors() // 4
    lengths = [700, 1, 130, 0, 64, 9, 600, 333, 450, 257]
    return make_call(lengths=lengths, heads=(1, heads), **options)


@pytest.mark.sanitizer
@pytest.mark.parametrize("variant", GATED_VARIANTS)
def test_one_head_more_than_a_wave_holds(variant, backend):
    call = make_call(variant, tokens=900, heads=(1, multiprocessors() // 2 + 1))
    call["final_state"] = call["initial_state"]
    with traced() as trace:
        check(backend, with_checkpoints(call, [1, 448, 700]))
    assert Split.STREAM_K in trace.splits


@pytest.mark.parametrize("variant", GATED_VARIANTS)
@pytest.mark.parametrize(
    "share, tokens, split", [(4, 2100, Split.OUTPUTS), (64, 5000, Split.SEGMENTS)]
)
def test_few_heads_split_a_sequence(share, tokens, split, variant, backend):
    with traced() as trace:
        check(backend, make_call(variant, tokens=tokens, heads=(1, multiprocessors() // share)))
    assert trace.splits & ~Split.WINDOWS == Split.VALUES | split


@pytest.mark.parametrize("dtype, layout", [(BF16, "kv"), (F16, "vk")])
def test_a_ragged_batch_under_stream_k(dtype, layout, backend):
    with traced() as trace:
        check(backend, ragged_call(dtype=dtype, state_layout=layout))
    assert Split.STREAM_K in trace.splits


@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("positions", [None, [100]])
def test_stream_k_changes_no_bit(variant, positions, backend):
    def saving(call):
        return with_checkpoints(call, positions) if positions else call

    batch = multiprocessors() // 4 + 1
    call = make_call(variant, batch=batch, tokens=900, invariant=True)
    with traced() as trace:
        together = run(backend, saving(call))
    # A cut would shift the chunks after a checkpoint.
    assert (Split.STREAM_K in trace.splits) == (positions is None)
    for index in (slice(1, 2), slice(batch // 2, batch // 2 + 1), slice(batch - 1, batch)):
        one = select_tokens(call, index) | {"initial_state": call["initial_state"][index]}
        for name, alone in run(backend, saving(one)).items():
            assert same_bits(alone, together[name][index])


@pytest.mark.parametrize("isa", ["sm80", "sm90"])
@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("limit", [2, 7, 20])
def test_a_plan_for_fewer_multiprocessors(limit, variant, isa, backend):
    call = make_call(variant, lengths=[1500, 1, 300], heads=(1, 3), multiprocessors=limit, isa=isa)
    with traced() as trace:
        check(backend, call)
    # Its 18 items need scheduling only if they outnumber the blocks.
    assert trace.launched("schedule_batch") == (isa == "sm90" and limit < 18)


def test_stream_k_on_two_streams_repeats_the_same_bits(backend):
    call = to_device(ragged_call(), "cuda") | backend.options
    expected = deltarule.gated_delta_rule(**call)
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    differences = torch.zeros(2, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    for repeat in range(1000):
        with torch.cuda.stream(streams[repeat % 2]):
            for actual, first in zip(deltarule.gated_delta_rule(**call), expected, strict=True):
                differences[repeat % 2] += (actual != first).sum()
    torch.cuda.synchronize()
    assert differences.tolist() == [0, 0]


@pytest.mark.parametrize("variant", GATED_VARIANTS)
@pytest.mark.parametrize("others", [0, 1])
def test_a_gate_rounded_above_zero_stays_on_the_fast_path(others, variant, backend):
    call = make_call(variant, tokens=500)
    call["g"] *= others
    call["g"][:, ::64] = 1.2e-7
    with traced() as trace:
        check(backend, call)
    assert Split.TOKEN_LOOP not in trace.splits


@pytest.mark.parametrize("batch", [1, 70])
@pytest.mark.parametrize("factor", [1e7, 1e-7])
def test_a_state_outside_fp16s_range_stays_on_the_fast_path(factor, batch, backend):
    call = make_call(dtype=F16, batch=batch, tokens=150, scale=0.01 / factor)
    call["initial_state"] *= factor
    call["v"] *= 0
    with traced() as trace:
        check(backend, call)
    assert Split.TOKEN_LOOP not in trace.splits


@pytest.mark.parametrize("batch, tokens", [(1, 300), (1, 1100), (70, 300)])
@pytest.mark.parametrize("factor", [1e4, 0])
def test_updates_leave_fp16s_range_before_the_state_does(factor, batch, tokens, backend):
    call = make_call(dtype=F16, batch=batch, tokens=tokens)
    call["v"][:, 128:192] *= factor
    check(backend, call)


def test_decodes_beside_a_prompt_see_the_call_before(backend):
    call = make_call(lengths=[1] * 40 + [300], heads=(4, 8))
    call["final_state"] = call["initial_state"]
    on_gpu = to_device(call, "cuda") | backend.options
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(3):
            out, state = deltarule.gated_delta_rule(**on_gpu)
    graph.replay()
    for _ in range(3):
        expected = reference(call)
        call["initial_state"] = call["final_state"] = expected["final_state"]
    decodes = {"out": out[:, :40], "final_state": state[:40]}
    wanted = {"out": expected["out"][:, :40], "final_state": expected["final_state"][:40]}
    assert_close(decodes, wanted, BOUND[BF16], 1e-5)


@pytest.mark.parametrize("columns", [64, 128])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_norm_and_the_gates_in_a_full_batch(columns, dtype, backend):
    options = {"l2_norm": True, "gate_activation": "softplus", "beta_activation": "sigmoid"}
    call = make_call(
        dtype=dtype, batch=multiprocessors() // 2, tokens=330, dims=(128, columns), **options
    )
    for name in "qk":
        call[name] = (call[name] * 10 ** (torch.rand(*call[name].shape[:-1], 1) - 0.5)).to(dtype)
    call["g"] = 4 * torch.randn(call["g"].shape)
    call |= {"a_log": torch.tensor([-3.0, 2.0]), "dt_bias": torch.tensor([1.0, -9.0])}
    with traced() as trace:
        check(backend, call)
    assert not trace.splits & (Split.VALUES | Split.TOKEN_LOOP)


@pytest.mark.sanitizer
@padded
@pytest.mark.parametrize("dtype, layout", [(BF16, "kv"), (BF16, "vk"), (F16, "kv")])
def test_padded_heads_in_place(dims, dtype, layout, backend):
    call = make_call(dtype=dtype, tokens=700, dims=dims, state_layout=layout, l2_norm=True)
    call["final_state"] = call["initial_state"]
    assert planned(backend, call).kernel == "sm90_chunked"
    check(backend, with_checkpoints(call, [100, 690]))


@padded
def test_padded_heads_in_a_long_sequence_and_a_full_batch(dims, backend):
    check(backend, make_call(tokens=5000, dims=dims, heads=(1, 1)))
    check(backend, make_call(batch=multiprocessors() // 2, dims=dims, invariant=True))


@pytest.mark.sanitizer
@pytest.mark.parametrize("dims", [(64, 64), (128, 64), (32, 16), (96, 48)])
@pytest.mark.parametrize("dtype, layout", [(BF16, "kv"), (F16, "vk")])
def test_a_narrow_head_takes_one_block(dims, dtype, layout, backend):
    options = {"dims": dims, "dtype": dtype, "state_layout": layout, "invariant": True}
    call = make_call(tokens=900, heads=(1, multiprocessors() + 1), l2_norm=True, **options)
    call["final_state"] = call["initial_state"]
    with traced() as trace:
        check(backend, call)
    assert trace.splits == Split.STREAM_K


@pytest.mark.parametrize("dims", [(64, 64), (128, 64)])
def test_a_narrow_head_has_the_same_bits_in_a_full_batch(dims, backend):
    call = make_call(batch=multiprocessors() // 2, tokens=330, dims=dims, invariant=True)
    together = run(backend, with_checkpoints(call, [100]))
    one = select_tokens(call, slice(5, 6)) | {"initial_state": call["initial_state"][5:6]}
    for name, alone in run(backend, with_checkpoints(one, [100])).items():
        assert same_bits(alone, together[name][5:6])


@pytest.mark.parametrize("batch", [1, 66])
@pytest.mark.parametrize("gates", [BF16, F16, None])
def test_gates_of_16_bits_or_none(gates, batch, backend):
    call = make_call(dtype=gates or BF16, batch=batch, tokens=203)
    for name in ("g", "beta"):
        call[name] = call[name].to(gates) if gates else None
    check(backend, call)


def among_nans(tensor, before):
    """On the GPU, with odd strides, and starting `before` elements into its memory."""
    width = tensor.shape[-1]
    rows = torch.nn.functional.pad(tensor, (before, 1 + (before + width) % 2), value=torch.nan)
    return rows.cuda()[..., before : before + width]


@pytest.mark.sanitizer
@pytest.mark.parametrize("before", [0, 1])
@pytest.mark.parametrize("gates, parameters", [(BF16, F16), (F16, F32), (F32, BF16)])
def test_whole_heads_take_raw_gates_from_either_half_of_a_word(gates, parameters, before, backend):
    activations = {"gate_activation": "softplus", "beta_activation": "sigmoid"}
    dtype = F16 if gates == F16 else BF16
    call = make_call(dtype=dtype, batch=multiprocessors() // 2, tokens=131, **activations)
    call |= {name: torch.randn(call[name].shape).to(gates) for name in ("g", "beta")}
    call["a_log"] = torch.tensor([-1.0, -3.0], dtype=parameters)
    call["dt_bias"] = torch.tensor([-2.0, 0.5], dtype=parameters)
    expected = reference(call)
    call |= {name: among_nans(call[name], before) for name in ("g", "beta", "a_log", "dt_bias")}
    with traced() as trace:
        assert_close(run(backend, call), expected, BOUND[dtype])
    assert trace.splits == 0


@pytest.mark.parametrize("chunks", [1, 2, 3, 4, 5, 9])
def test_whole_heads_with_fewer_or_more_chunks_than_they_look_ahead(chunks, backend):
    call = make_call(batch=multiprocessors() // 2, tokens=64 * chunks - 3, invariant=True)
    with traced() as trace:
        together = check(backend, call)
    assert trace.splits == 0
    one = select_tokens(call, slice(5, 6)) | {"initial_state": call["initial_state"][5:6]}
    for name, alone in run(backend, one).items():
        assert same_bits(alone, together[name][5:6])


@pytest.mark.parametrize("dims", [(128, 128), (64, 64)])
def test_a_negative_beta_at_each_place_in_a_chunk(dims, backend):
    call = make_call(batch=64, tokens=200, dims=dims)
    for place in range(64):
        call["beta"][place, 64 + place] = -0.5
    check(backend, call)
    check(backend, select_tokens(call, slice(16)) | {"initial_state": call["initial_state"][:16]})


@pytest.mark.sanitizer
@padded
@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_padding_is_neither_read_nor_written(dims, layout, backend):
    call = make_call(tokens=150, dims=dims, state_layout=layout)
    check_inside_padding(backend, call, "qkv", (0, 128, 0, 128))
