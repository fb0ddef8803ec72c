"""Every backward kernel against the float64 reference. docs/training.md states these bounds."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_hard_numerics import DECAYS, TABLE, bounds, gated
from test_random_calls import DIMS, LENGTHS, draw_activations, one_of, restrided

import deltarule
from deltarule._options import DIFFERENTIABLE
from gradient_harness import (
    GPU_BACKWARDS,
    assert_gradients_close,
    check_backward,
    every_backward,
    fuse,
    make_case,
    reference_gradients,
    run_backward,
)
from harness import (
    BF16,
    BOUND,
    CPU,
    CUDA,
    DTYPES,
    F16,
    F32,
    TOKEN_INPUTS,
    VARIANTS,
    on,
    poison,
    same_bits,
    select_tokens,
)

each_device = on([CPU, CUDA])
SMALL = {"heads": (1, 2), "dims": (40, 24)}


@functools.lru_cache(maxsize=2)
def edited_case(edit, variant, dtype, tokens):
    """A case and its reference, shared by the back ends."""
    torch.default_generator.manual_seed(0)
    case = make_case(variant, dtype, tokens=tokens, heads=(1, 1))
    edit(case)
    return case, reference_gradients(case)


def is_narrow(value):
    return getattr(value, "dtype", None) == BF16


def hard_bound(variant, dtype, row="ordinary"):
    return 4 * bounds(variant, dtype, row)[0]


@each_device
@pytest.mark.parametrize("row", TABLE)
def test_accuracy_table(row, variant, dtype, backend):
    tokens, edit = TABLE[row]
    case, expected = edited_case(edit, variant, dtype, tokens)
    bound = hard_bound(variant, dtype, row)
    if row == "ordinary":
        bound = 2 * min(BOUND[dtype], bounds(variant, dtype)[0])
    assert_gradients_close(run_backward(backend, case), expected, bound)


@every_backward
@gated
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_extreme_decay(decay, variant, dtype, backend):
    case, expected = edited_case(DECAYS[decay], variant, dtype, 200)
    actual = run_backward(backend, case)
    # After a reset at the first token, the initial state's true gradient is all but zero.
    assert_gradients_close(actual, expected, hard_bound(variant, dtype), floor=1e-4)
    assert not actual["g"][case["g"] < -1e3].any()


@each_device
@gated
def test_strong_fused_gates_do_not_drown_the_parameters(variant, dtype, backend):
    case = fuse(make_case(variant, dtype, tokens=200, heads=(2, 4), dims=(64, 32)))
    case |= {"a_log": torch.tensor([1.0, 4, 8, 16]).log(), "g": torch.randn(case["g"].shape)}
    case["g"][:, ::9] = 1e6
    check_backward(backend, case, hard_bound(variant, dtype), floor=1e-4)


@on([CPU, *GPU_BACKWARDS])
@gated
@pytest.mark.parametrize("heads", [(2, 2), (1, 2)])
def test_a_bounded_gate_of_any_rate_has_no_nan(heads, variant, dtype, backend):
    case = fuse(make_case(variant, dtype, heads=heads), "bounded")
    case["a_log"][0] = 100
    actual = check_backward(backend, case, hard_bound(variant, dtype))
    assert not (
        actual["a_log"][0].any() or actual["dt_bias"][0].any() or actual["g"][:, :, 0].any()
    )


@on([CPU, *GPU_BACKWARDS])
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("heads, keys", [((2, 2), 128), ((1, 2), 128), ((1, 1), 200)])
@pytest.mark.parametrize("name", ["q", "k"])
def test_the_l2_norm_hides_nearly_all_of_a_gradient(name, heads, keys, variant, dtype, backend):
    """The loss sees each row only along itself, so what is left is the epsilon's part: 2e-4."""
    rows = {"tokens": 70} if name == "q" else {"batch": 9, "tokens": 1}
    case = make_case(variant, dtype, **rows, heads=heads, dims=(keys, keys), l2_norm=True)
    case[name] = (0.07 * case[name].float()).to(BF16).to(dtype)
    along = case[name].repeat_interleave(heads[1] // heads[0], dim=2)
    for zero in {"g", "beta", "w", "v", "initial_state", "d_out", "d_final_state"} & case.keys():
        case[zero].zero_()
    if name == "q":
        case["initial_state"] += torch.eye(keys)
        case["d_out"] = 1024 * along
    else:
        case["w" if "w" in case else "beta"] += 1
        case["v"][..., 0] = 1
        case["d_final_state"][..., 0] = 1024 * along[:, 0]
    actual = run_backward(backend, case, [name])
    assert_gradients_close(actual, reference_gradients(case), hard_bound(variant, dtype))


@every_backward
@pytest.mark.parametrize("activation", ["softplus", "bounded"])
def test_fused_options(variant, activation, dtype, backend):
    check_backward(backend, fuse(make_case(variant, dtype, tokens=100), activation))


@each_device
@gated
def test_rarer_options(variant, backend):
    case = make_case(variant, F32, **SMALL, gate_cap=-0.0625, scale=2.0)
    check_backward(backend, case)
    check_backward(backend, fuse(case) | {"beta_activation": "double_sigmoid"})
    check_backward(backend, case | {"dt_bias": torch.randn(2)})
    if variant == "gdn2":
        check_backward(backend, case | {"g": case["g"][..., 0], "dt_bias": torch.randn(2)})
    else:
        check_backward(backend, case | {"beta": None, "beta_activation": "identity"})


@each_device
@gated
def test_zeros(variant, dtype, backend):
    case = make_case(variant, dtype, **SMALL, l2_norm=True)
    case["k"][:, [0, 5, 63, 64]] = 0
    case["q"][:, [1, 5, 69]] = 0
    check_backward(backend, case, hard_bound(variant, dtype))
    case = make_case(variant, dtype, **SMALL)
    case["beta"][:, ::2] = 0
    check_backward(backend, case)


@each_device
@gated
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("factor", [1e6, 1e-6])
def test_scaled_values_and_losses(factor, variant, dtype, backend):
    case = make_case(variant, dtype, tokens=150, **SMALL)
    for names in (("v", "initial_state"), ("d_out", "d_final_state")):
        check_backward(backend, case | {name: case[name] * factor for name in names})
    case["v"][0, 125] *= 1e6
    check_backward(backend, case, hard_bound(variant, dtype))


@each_device
@gated
def test_fp16_with_a_state_past_its_range(variant, backend):
    case = make_case(variant, F16, tokens=150, **SMALL, scale=1e-3)
    case["initial_state"] *= 1e7
    case["d_final_state"] *= 1e-4
    assert all(x.isfinite().all() for x in check_backward(backend, case).values())


@every_backward
@gated
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_lengths_around_tile_edges(variant, dtype, backend):
    for tokens in (0, 1, 15, 16, 17, 63, 64, 65, 129):
        check_backward(backend, make_case(variant, dtype, tokens=tokens, **SMALL, seed=tokens))


@every_backward
@gated
@pytest.mark.parametrize("lengths", [[5], [1, 0, 30, 32, 1, 70], [63, 1, 64], [64, 1]])
def test_packed_sequences_that_end_in_the_first_chunk(lengths, variant, backend):
    check_backward(backend, make_case(variant, lengths=lengths, heads=(1, 2)))


@each_device
@gated
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("dims", [(64, 64), (96, 192), (256, 256), (512, 9), (17, 512), (300, 1)])
def test_sizes(dims, variant, dtype, backend):
    check_backward(backend, fuse(make_case(variant, dtype, heads=(1, 2), dims=dims)))


@each_device
@gated
@pytest.mark.parametrize("l2_norm", [False, True])
def test_gates_in_the_inputs_type(l2_norm, variant, backend):
    case = make_case(variant, BF16, heads=(2, 2), l2_norm=l2_norm)
    check_backward(backend, case | {name: case[name].to(BF16) for name in ("g", "beta")})


@on([CUDA])
@pytest.mark.parametrize("variant", ["kda", "gdn2"])
@pytest.mark.parametrize("activation", ["softplus", "bounded"])
def test_fused_gates_of_each_channel_on_tuned_sizes(activation, variant, backend):
    case = make_case(variant, lengths=[130, 9], heads=(2, 2))
    check_backward(
        backend,
        fuse(dict(case), activation) | {"beta": case["beta"], "beta_activation": "identity"},
    )


@on([CUDA])
@gated
@pytest.mark.parametrize("rows", [{"batch": 9, "tokens": 130}, {"tokens": 1100}], ids=str)
def test_enough_work_to_fill_a_gpu(rows, variant, backend):
    check_backward(backend, fuse(make_case(variant, **rows, heads=(1, 6))))


@on(GPU_BACKWARDS)
@pytest.mark.parametrize("variant, values", [("gdn", 128), ("gdn", 160), ("kda", 128)])
@pytest.mark.parametrize("lengths", [[40, 0, 330, 9, 70], [70, 200, 0, 130, 190]], ids=str)
def test_the_longest_sequence_goes_first(lengths, variant, values, backend):
    """On Hopper, one that is far longer than the rest also gets twice the blocks."""
    case = make_case(variant, lengths=lengths, heads=(12, 12), dims=(128, values))
    clean = check_backward(backend, case)
    alone = run_backward(backend, case, ["initial_state"])
    assert same_bits(alone["initial_state"], clean["initial_state"])


@on([CUDA])
@gated
@pytest.mark.parametrize("name", ["q", "k", "v", "d_out"])
def test_a_tensor_at_the_very_start_of_mapped_memory(name, variant, backend):
    case = make_case(variant, lengths=[9, 70], heads=(1, 1))
    expected = reference_gradients(case)
    torch.cuda.empty_cache()
    allocation = torch.empty(1 << 29, dtype=BF16, device="cuda")  # too large to fill a gap
    first = allocation[: case[name].numel()].view_as(case[name]).copy_(case[name])
    actual = run_backward(backend, case, placed={name: first})
    assert_gradients_close(actual, expected, 2 * BOUND[BF16])


@st.composite
def cases(draw):
    torch.default_generator.manual_seed(seed := draw(st.integers(0, 1000)))
    qk_heads = draw(st.integers(1, 2))
    heads = (qk_heads, qk_heads * draw(st.integers(1, 3)))
    rows = {"lengths": draw(st.lists(LENGTHS, min_size=1, max_size=3))}
    if draw(st.booleans()):
        rows = {"batch": draw(st.integers(1, 2)), "tokens": draw(LENGTHS)}
    case = make_case(
        draw(one_of(VARIANTS)),
        draw(one_of(DTYPES)),
        **rows,
        heads=heads,
        dims=draw(DIMS),
        gate_heads=draw(one_of(heads)),
        state=draw(st.booleans()),
        seed=seed,
        state_layout=draw(one_of(["kv", "vk"])),
        head_mapping=draw(one_of(["grouped", "tiled"])),
    )
    draw_activations(draw, case)
    for name in {"g", "beta", "w"} & case.keys():
        case[name] = case[name].to(draw(one_of([F32, case["q"].dtype])))
    for name in ("initial_state", "d_final_state"):
        if name in case:
            case[name] = case[name].to(draw(one_of([F32, BF16])))
    for name in (*TOKEN_INPUTS, "d_out"):
        if name in case:
            case[name] = restrided(draw, case[name])
        if name in case and name != "d_out":
            case[f"d_{name}"] = restrided(draw, poison(*case[name].shape, dtype=case[name].dtype))
    return case


@every_backward
@settings(max_examples=40)
@given(case=cases())
def test_random_cases(backend, case):
    # A few key channels make every key nearly a repeat, and the norm's gradient nearly zero.
    dtype, few = case["q"].dtype, case["q"].shape[-1] < 16
    bound = hard_bound("kda", dtype, "repeated_key") if few else 2 * BOUND[dtype]
    check_backward(backend, case, bound, floor=30.0 if few else 0.1)


@each_device
def test_any_one_gradient_alone_has_the_same_bits(variant, backend):
    case = fuse(make_case(variant, lengths=[70, 9], **SMALL))
    for name, expected in run_backward(backend, case).items():
        assert same_bits(run_backward(backend, case, [name])[name], expected), name


@each_device
@gated
def test_every_run_gives_the_same_bits(variant, backend):
    case = fuse(make_case(variant, lengths=[300, 1, 70], heads=(3, 6), gate_heads=3))
    first = run_backward(backend, case | {"threads": 1})
    for repeat in range(30 if backend.device == "cuda" else 2):
        again = run_backward(backend, case | {"threads": 2 + repeat % 2})
        assert all(same_bits(again[name], first[name]) for name in first)


@every_backward
@gated
def test_nan_stays_in_its_sequence_and_spare_rows_get_zero(variant, backend):
    case = make_case(variant, lengths=[3, 0, 70, 5, 20, 9], **SMALL, l2_norm=True)
    case["cu_seqlens"] = case["cu_seqlens"][1:-1]
    case |= {name: case[name][1:-1] for name in ("initial_state", "d_final_state")}
    clean = check_backward(backend, case)
    for name in {*TOKEN_INPUTS, "d_out"} & case.keys():
        for rows in (slice(0, 3), slice(73, 78), slice(98, None)):
            case[name][:, rows] = float("nan")
    actual = run_backward(backend, case)
    assert same_bits(actual["initial_state"][0], case["d_final_state"][0])
    assert same_bits(actual["initial_state"][[1, 3]], clean["initial_state"][[1, 3]])
    for name in set(TOKEN_INPUTS) & case.keys():
        assert not actual[name][:, :3].any()
        assert not actual[name][:, 98:].any()
        for rows in (slice(3, 73), slice(78, 98)):
            assert same_bits(actual[name][:, rows], clean[name][:, rows])


@each_device
@pytest.mark.parametrize("offsets", [[0, 70, 999, 100, 150], [0, 70, -5, 80, 90], [9, 3], [4]])
def test_faulty_offsets_are_reported_and_their_rows_get_zero(offsets, backend):
    case = fuse(make_case("kda", lengths=[150] + [0] * 3, **SMALL))
    case |= {name: case[name][: len(offsets) - 1] for name in ("initial_state", "d_final_state")}
    case |= {"cu_seqlens": torch.tensor(offsets), "faults": torch.zeros(1, dtype=torch.int32)}
    faults = check_backward(backend, case)["faults"]
    assert faults == (deltarule.Fault.CU_SEQLENS if len(offsets) > 1 else 0)


@each_device
def test_70000_sequences_equal_their_halves(backend):
    case = make_case(lengths=[1] * 70_000, heads=(1, 1), dims=(8, 8), state=False)
    case["d_final_state"] = None
    whole = run_backward(backend, case)
    rows = (slice(None), slice(35_000, None))
    half = select_tokens(case, rows) | {"d_out": case["d_out"][rows]}
    half = run_backward(backend, half | {"cu_seqlens": case["cu_seqlens"][:35_001]})
    assert all(same_bits(whole[name][rows], half[name]) for name in half)


@on(GPU_BACKWARDS)
@gated
@pytest.mark.parametrize("rows", [{"batch": 150, "tokens": 2}, {"lengths": [1, 0, 2] * 50 + [70]}])
def test_short_sequences_in_several_rounds(rows, variant, backend):
    """A round takes 2048 heads. Tuned sizes would make the reference slow, so the CPU stands in."""
    case = fuse(make_case(variant, **rows, heads=(32, 32), dims=(128, 16)))
    expected = run_backward(CPU, {n: x.float() if is_narrow(x) else x for n, x in case.items()})
    assert_gradients_close(run_backward(backend, case), expected, 2 * BOUND[BF16])


@on([CUDA])
@pytest.mark.parametrize("packed", [False, True])
def test_the_workspace_follows_the_tokens(packed, backend):
    rows = (1, 100_000) if packed else (100_000, 1)
    q, k, v = (torch.randn(*rows, 2, 128, dtype=BF16, device="cuda") for _ in "qkv")
    offsets = torch.arange(100_001, device="cuda") if packed else None
    out, _ = deltarule.gated_delta_rule(q, k, v.requires_grad_(), cu_seqlens=offsets, l2_norm=True)
    torch.cuda.reset_peak_memory_stats()
    out.backward(v.detach())
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 12 * v.nbytes
    attention = torch.cosine_similarity(q.float(), k.float(), dim=-1)[..., None] / 128**0.5
    assert_gradients_close({"v": v.grad}, {"v": attention * v}, 2 * BOUND[BF16])


@on([CUDA])
def test_offsets_past_2_to_the_31(backend):
    case = make_case(tokens=70, heads=(1, 1))
    expected = run_backward(backend, case)
    wide = torch.empty(1, 70, 1, 1 << 25, dtype=BF16, device="cuda")
    tensors = {name: case[name].cuda() for name in DIFFERENTIABLE if name in case}
    for index, name in enumerate(("q", "k", "v")):
        tensors[name] = wide[..., 128 * index : 128 * (index + 1)].copy_(tensors[name])
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    results = deltarule.gated_delta_rule(**leaves, output_final_state=True)
    torch.autograd.backward(results, [case["d_out"].cuda(), case["d_final_state"].cuda()])
    assert all(same_bits(leaves[name].grad, expected[name]) for name in expected)
