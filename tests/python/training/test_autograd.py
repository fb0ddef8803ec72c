"""The call and its drop-ins under autograd, autocast, checkpointing and `torch.compile`."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import deltarule
from deltarule import _gradients, _options
from deltarule.compat import fla, tilegym
from gradient_harness import assert_gradients_close, fuse, make_case, reference_gradients, widened
from harness import BF16, BOUND, CUDA, F32, make_call, on, same_bits, to_device

SMALL = {"heads": (1, 2), "dims": (24, 16)}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def with_leaves(case, device="cpu"):
    """The call, with every differentiable tensor a leaf, and the gradients of its results."""
    call = to_device(case, device)
    for name in set(_options.DIFFERENTIABLE) & call.keys():
        call[name].requires_grad_()
    return call, [call.pop("d_out"), call.pop("d_final_state")]


def gradients_through(function, case, device):
    call, result_gradients = with_leaves(case, device)
    torch.autograd.backward(function(**call), result_gradients)
    return {name: call[name].grad for name in _options.DIFFERENTIABLE if name in call}


def assert_differentiates(function, case, device):
    actual = gradients_through(function, case, device)
    assert_gradients_close(actual, reference_gradients(case), 2 * BOUND[case["q"].dtype])


def test_every_gradient(variant, dtype, device):
    case = fuse(make_case(variant, dtype, lengths=[70, 0, 5], **SMALL))
    assert_differentiates(deltarule.gated_delta_rule, case, device)


def test_float64_passes_gradcheck():
    call, _ = with_leaves(widened(fuse(make_case("gdn2", tokens=3, heads=(1, 2), dims=(3, 2)))))
    leaves = {name: call[name] for name in _options.DIFFERENTIABLE if name in call}

    def function(*tensors):
        changes = dict(zip(leaves, tensors, strict=True))
        return deltarule.gated_delta_rule(**call | changes, algorithm="reference")

    assert torch.autograd.gradcheck(function, tuple(leaves.values()))


@pytest.mark.parametrize("used", [0, 1], ids=["out", "final_state"])
def test_a_loss_on_one_result(used, device):
    case = make_case(dtype=F32, lengths=[9, 70], **SMALL)
    call, _ = with_leaves(case, device)
    deltarule.gated_delta_rule(**call | {"cu_seqlens": [0, 9, 79]})[used].sum().backward()
    case["d_out"].fill_(used == 0)
    case["d_final_state"].fill_(used == 1)
    actual = {name: call[name].grad for name in ("q", "k", "v", "g", "beta", "initial_state")}
    assert_gradients_close(actual, reference_gradients(case), 2 * BOUND[F32])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, device):
    def recomputed(q, k, v, **rest):
        def function(*tensors):
            return deltarule.gated_delta_rule(*tensors, **rest)

        return checkpoint(function, q, k, v, use_reentrant=reentrant)

    case = make_case("kda", **SMALL)
    expected = gradients_through(deltarule.gated_delta_rule, case, device)
    actual = gradients_through(recomputed, case, device)
    assert all(same_bits(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_narrows_q_k_and_v_but_not_the_gates(compiled, device):
    def function(**call):
        with torch.autocast(device, BF16):
            return deltarule.gated_delta_rule(**call)

    if compiled:
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    case = make_case(**SMALL)
    mixed = case | {"q": case["q"].float(), "k": case["k"].float()}
    expected = gradients_through(deltarule.gated_delta_rule, case, device)
    actual = gradients_through(function, mixed, device)
    assert actual["q"].dtype == F32
    assert all(same_bits(actual[name].to(x.dtype), x) for name, x in expected.items())


def test_compiles_into_one_graph_for_any_length(variant, device):
    compiled = torch.compile(
        deltarule.gated_delta_rule, backend="aot_eager", fullgraph=True, dynamic=True
    )
    for lengths in ([70, 3], [5, 0, 30]):
        assert_differentiates(compiled, fuse(make_case(variant, lengths=lengths, **SMALL)), device)


def test_inductor(device):
    compiled = torch.compile(deltarule.gated_delta_rule, fullgraph=True)
    assert_differentiates(compiled, fuse(make_case(**SMALL)), device)


def test_compiled_decode_updates_a_pool_in_place(device):
    call = make_call(batch=2, tokens=1, **SMALL, read_slots=torch.tensor([3, 1]))
    call["initial_state"] = call["final_state"] = torch.randn(4, 2, 24, 16)
    actual, expected = to_device(call, device), to_device(call, device)
    actual["final_state"] = actual["initial_state"]
    compiled = torch.compile(deltarule.gated_delta_rule, backend="aot_eager", fullgraph=True)
    for results in zip(compiled(**actual), deltarule.gated_delta_rule(**expected), strict=True):
        assert same_bits(*results)
    assert same_bits(actual["initial_state"], expected["initial_state"])


def test_opcheck(device):
    call, result_gradients = with_leaves(fuse(make_case("gdn2", lengths=[9, 2], **SMALL)), device)
    tensors = [call.get(name) for name in _options.TENSORS]
    settings = {name: call[name] for name in _options.SETTINGS if name in call}
    operators = torch.ops.deltarule
    for output_final_state in (True, False):
        torch.library.opcheck(operators.forward, (*tensors, output_final_state), settings)
    tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
    wanted = [name in call for name in _options.DIFFERENTIABLE]
    arguments = (*tensors, None, [*result_gradients, None], wanted)
    torch.library.opcheck(operators.backward, arguments, settings)
    out = torch.zeros_like(tensors[2])
    torch.library.opcheck(operators.forward_into, (tensors[:3], [out], "q k v out"))


@on([CUDA])
def test_a_cuda_graph_captures_the_backward(backend):
    case = make_case("kda", lengths=[70, 30], **SMALL)
    live = to_device(case, "cuda")
    tensors = [live.get(name) for name in _options.TENSORS]
    wanted = [name in case for name in _options.DIFFERENTIABLE]
    gradients = _gradients.allocate_gradients(tensors, wanted)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _gradients.backward(tensors, {}, (live["d_out"], live["d_final_state"], None), gradients)
    case["cu_seqlens"] = live["cu_seqlens"].copy_(torch.tensor([0, 3, 90])).cpu()
    graph.replay()
    actual = dict(zip(_options.DIFFERENTIABLE, gradients, strict=True))
    actual = {name: x for name, x in actual.items() if x is not None}
    assert_gradients_close(actual, reference_gradients(case), 2 * BOUND[BF16])


@on([CUDA])
@pytest.mark.parametrize("variant, heads, budget", [("gdn", 16, 600), ("kda", 32, 1100)])
def test_peak_memory_is_within_budget_and_linear(variant, heads, budget, backend):
    case = to_device(make_case(variant, tokens=128, heads=(heads, 32)), "cuda")
    for copies in (64, 640):
        long = {
            name: x.repeat_interleave(copies, 1) if name in (*_options.INPUTS, "d_out") else x
            for name, x in case.items()
        }
        result_gradients = [long.pop("d_out"), long.pop("d_final_state")]
        leaves = [long[name].requires_grad_() for name in _options.INPUTS if name in long]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(deltarule.gated_delta_rule(**long), leaves, result_gradients)
        assert torch.cuda.max_memory_allocated() - before <= budget * 1e6 * copies / 64


@pytest.mark.parametrize(
    "name, value",
    [
        ("out", torch.empty(1, 70, 2, 16, dtype=BF16)),
        ("final_state", torch.empty(1, 2, 24, 16)),
        ("read_slots", [0]),
        ("has_initial_state", [1]),
        ("token_states", torch.empty(1, 70, 2, 24, 16)),
        ("state_limit", 1.0),
        ("single_decay", True),
    ],
)
def test_an_option_without_a_gradient_is_refused(name, value):
    call, _ = with_leaves(make_case(**SMALL))
    with pytest.raises(ValueError, match=f"^{name}: .*needs a gradient"):
        deltarule.gated_delta_rule(**call | {name: value})


def test_single_decay_may_be_given_as_false():
    call, _ = with_leaves(make_case(**SMALL))
    out, _ = deltarule.gated_delta_rule(**call, single_decay=False)
    assert out.requires_grad
    assert torch.equal(out, deltarule.gated_delta_rule(**call)[0])


def test_other_derivatives_are_errors_and_not_zeros():
    call, _ = with_leaves(make_case(dtype=F32, **SMALL))
    out, _ = deltarule.gated_delta_rule(**call)
    (d_q,) = torch.autograd.grad(out.sum(), call["q"], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        (d_q.square().sum() + out.sum()).backward()
    call = make_call(dtype=F32, **SMALL)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"^v: .*forward-mode"):
        deltarule.gated_delta_rule(**call | {"v": forward_ad.make_dual(call["v"], call["v"])})


def test_an_input_changed_before_the_backward_is_an_error():
    call, _ = with_leaves(make_case(lengths=[5, 5], **SMALL))
    out, _ = deltarule.gated_delta_rule(**call)
    call["cu_seqlens"][1] = 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def _as_gdn2(beta, **call):
    return fla.chunk_gdn2(**call, b=beta)


def _as_tilegym(q, k, v, **call):
    return tilegym.recurrent_gated_delta_rule(q, k, v, **call)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "variant, function",
    [
        ("deltanet", fla.chunk_delta_rule),
        ("gdn", fla.chunk_gated_delta_rule),
        ("gdn", fla.fused_recurrent_gated_delta_rule),
        ("gdn", _as_tilegym),
        ("kda", fla.chunk_kda),
        ("gdn2", _as_gdn2),
    ],
)
def test_drop_ins(variant, function, compiled, device):
    if compiled:
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_differentiates(function, make_case(variant, heads=(2, 2), dims=(24, 16)), device)
