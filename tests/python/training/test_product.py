"""Gated DeltaProduct against a float64 loop over its tokens."""

import pytest
import torch

import deltarule
from deltarule import _steps
from deltarule.compat.fla import chunk_gated_delta_product
from deltarule.product import gated_delta_product
from harness import BF16, BOUND, F32, make_call, relative_error, same_bits, to_device
from token_loop import token_loop

LEAVES = ("q", "k", "v", "g", "beta", "initial_state", "a_log", "dt_bias")
SMALL = {"heads": (2, 4), "dims": (16, 24)}


@pytest.fixture(params=["plain", "words"])
def copies(request, monkeypatch):
    """Small tensors take the way of large ones too."""
    if request.param == "words":
        monkeypatch.setattr(_steps, "_FEWEST_ELEMENTS", 1)


def make_product(steps, dtype=F32, *, tokens=23, lengths=None, **shape):
    call = make_call("gdn", dtype, tokens=tokens, lengths=lengths, **shape)
    step_lengths = lengths and [steps * length for length in lengths]
    rows = make_call("gdn", dtype, tokens=steps * tokens, lengths=step_lengths, seed=1, **shape)
    return call | {name: rows[name] for name in ("k", "v", "beta")} | {"num_householder": steps}


def with_raw_gates(call):
    heads = call["g"].shape[2]
    raw = {"q": 4 * call["q"], "k": call["k"] / 4, "g": 60 * call["g"], "beta": call["beta"] - 2}
    raw |= {"a_log": torch.randn(heads) / 2, "dt_bias": torch.randn(heads), "l2_norm": True}
    return call | raw | {"gate_activation": "softplus", "beta_activation": "double_sigmoid"}


def expected(q, k, v, g=None, beta=None, *, output_final_state=True, **options):
    if options.pop("gate_activation", None):
        rate, bias = options.pop("a_log").exp(), options.pop("dt_bias")
        g = -rate * torch.nn.functional.softplus(g + bias)
    if options.pop("beta_activation", None):
        beta = 2 * beta.sigmoid()
    return token_loop(q, k, v, g, beta, **options)


def results(function, call, device="cpu", wide=False):
    """The output, the final state and every gradient."""
    call = to_device(call, device)
    names = [name for name in LEAVES if call.get(name) is not None]
    call |= {name: (call[name].double() if wide else call[name]).requires_grad_() for name in names}
    outputs = function(**call)
    generator = torch.Generator().manual_seed(2)
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    gradients = torch.autograd.grad(outputs, [call[name] for name in names], weights)
    return dict(zip(("out", "state", *names), (*outputs, *gradients), strict=True))


def check(call, device, function=gated_delta_product):
    actual, right = results(function, call, device), results(expected, call, wide=True)
    assert actual["out"].dtype == call["q"].dtype and actual["out"].is_contiguous()
    for name, tensor in actual.items():
        bound = BOUND[call["q"].dtype] * (1 if name in ("out", "state") else 2)
        # These are sums of g's gradient over the tokens, which may cancel.
        floor = 4 * right["g"].norm().item() if name in ("a_log", "dt_bias") else 0
        assert relative_error(tensor, right[name], floor) <= bound, name


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_results_and_gradients(steps, dtype, device, copies):
    check(make_product(steps, dtype, batch=2, **SMALL), device)


@pytest.mark.parametrize("dims", [(128, 128), (128, 64), (7, 5)])
def test_packed_sequences(dims, device, copies):
    call = make_product(3, BF16, lengths=[0, 44, 1, 0, 22], heads=(1, 2), dims=dims)
    check(call, device)


def test_rows_past_the_last_sequence_are_zero(device, copies):
    call = make_product(2, lengths=[5, 9, 4], **SMALL)
    call |= {"cu_seqlens": [0, 5, 14], "initial_state": call["initial_state"][:2]}
    for name in LEAVES[:5]:
        call[name][:, 14 * call[name].shape[1] // 18 :] = float("nan")
    check(call, device)


@pytest.mark.parametrize("tokens", [1, 40])
def test_raw_gates(tokens, dtype, device):
    call = with_raw_gates(make_product(2, dtype, tokens=tokens, batch=2, **SMALL))
    check(call | {"g": call["g"].to(dtype)}, device)


@pytest.mark.parametrize("absent", ["g", "beta", "initial_state"])
def test_optional_inputs(absent, device):
    check(make_product(2, scale=0.7, **SMALL) | {absent: None}, device)


def test_a_gate_that_resets_the_state(device):
    call = make_product(3, **SMALL)
    call["g"][:, [0, 9]] = -torch.inf
    for actual, right in zip(
        gated_delta_product(**to_device(call, device)), expected(**call), strict=True
    ):
        assert relative_error(actual, right) <= BOUND[F32]


@pytest.mark.parametrize("start", [0, 1, 2])
def test_slices_of_a_projection(start, device, copies):
    call = make_product(2, **SMALL)
    wide = torch.cat([torch.full((1, 23, 2, start), torch.nan), call["q"], call["q"]], dim=-1)
    check(call | {"q": wide[..., start : start + 16]}, device)


def test_a_nan_stays_in_its_sequence(device, copies):
    call = make_product(2, lengths=[9, 14], **SMALL)
    clean = results(gated_delta_product, call, device)
    call["q"][:, 8] = call["k"][:, 17] = torch.nan
    for name, tensor in results(gated_delta_product, call, device).items():
        second = 1 if "state" in name else (0, slice(-14 * tensor.shape[1] // 23, None))
        assert same_bits(tensor[second], clean[name][second]), name


@pytest.mark.parametrize("batch", [1, 3])
def test_a_decode_decays_once_and_gives_a_dense_output(batch, device):
    call = make_product(3, F32, tokens=1, batch=batch, **SMALL)
    call["g"][0, 0, 0] = -torch.inf
    out, state = gated_delta_product(**to_device(call, device))
    right, right_state = expected(**call)
    assert out.is_contiguous() and relative_error(out, right) <= BOUND[F32]
    assert relative_error(state, right_state) <= BOUND[F32]


@pytest.mark.parametrize("dims", [(128, 128), (7, 5)])
@pytest.mark.parametrize("steps", [2, 11, 70])
@pytest.mark.parametrize("way", [{}, {"algorithm": "chunked"}, {"invariant": True}], ids=str)
def test_a_decode_of_any_number_of_steps(way, steps, dims, dtype, device):
    call = with_raw_gates(make_product(steps, dtype, tokens=1, batch=2, heads=(1, 2), dims=dims))
    actual = gated_delta_product(**to_device(call, device), **way)
    for result, right in zip(actual, expected(**call), strict=True):
        assert relative_error(result, right) <= BOUND[dtype]


@pytest.mark.parametrize("algorithm", ["auto", "reference"])
def test_a_single_decay_ignores_the_later_gates(algorithm):
    call = make_call(dtype=F32, batch=2, tokens=3, algorithm=algorithm, **SMALL)
    call["g"][:, 1:] = 0
    right = deltarule.gated_delta_rule(**call)
    call["g"][:, 1:] = torch.nan
    assert all(map(same_bits, deltarule.gated_delta_rule(**call, single_decay=True), right))


def test_decode_continues_a_prefill_in_a_pool(dtype, device):
    call = with_raw_gates(make_product(3, dtype, tokens=12, batch=2, **SMALL))
    right, right_state = expected(**call)
    pool = torch.full((4, 4, 24, 16), torch.nan)
    pool[[3, 1]] = call["initial_state"].mT
    call |= {"initial_state": pool, "final_state": pool, "read_slots": torch.tensor([3, 1])}
    call, outs = to_device(call | {"state_layout": "vk"}, device), []
    for begin, end in ((0, 9), (9, 10), (10, 11), (11, 12)):
        part = {name: call[name][:, begin:end] for name in ("q", "g")}
        part |= {name: call[name][:, 3 * begin : 3 * end] for name in ("k", "v", "beta")}
        out, pool = gated_delta_product(**call | part)
        outs.append(out)
    assert relative_error(torch.cat(outs, dim=1), right) <= BOUND[dtype]
    assert relative_error(pool[[3, 1]].mT, right_state) <= BOUND[dtype]
    assert pool is call["final_state"] and pool[[0, 2]].isnan().all()


def test_flas_signature(dtype, device):
    def with_fla(q, k, v, g, beta, num_householder, l2_norm, initial_state, cu_seqlens, **_):
        return chunk_gated_delta_product(
            q, k, v, g, beta, num_householder, 0.3, initial_state, True, l2_norm, cu_seqlens
        )

    call = make_product(2, dtype, lengths=[33, 4], l2_norm=True, scale=0.3, **SMALL)
    check(call, device, with_fla)


def test_compiled(device, copies):
    compiled = torch.compile(gated_delta_product, fullgraph=True, backend="aot_eager")
    check(make_product(2, lengths=[9, 14], **SMALL), device, compiled)
    torch.compiler.reset()


def test_func_grad(device, copies):
    call = to_device(make_product(2, lengths=[9, 14], **SMALL), device)

    def loss(q):
        return gated_delta_product(**call | {"q": q})[0].square().sum()

    q = call["q"].clone().requires_grad_()
    assert same_bits(torch.func.grad(loss)(call["q"]), *torch.autograd.grad(loss(q), q))


def test_autocast_narrows_the_call_and_not_the_drop_in(device, copies):
    call = to_device(make_product(2, **SMALL), device)
    narrow = call | {name: call[name].to(BF16) for name in "qkv"}
    with torch.autocast(device, BF16):
        outs = gated_delta_product(**call)[0], chunk_gated_delta_product(**call)[0]
    assert same_bits(outs[0], gated_delta_product(**narrow)[0])
    assert same_bits(outs[1], gated_delta_product(**call)[0])


@pytest.mark.parametrize("batch, tokens", [(0, 5), (2, 0)])
def test_empty_calls(batch, tokens, device):
    call = to_device(make_product(2, batch=batch, tokens=tokens, **SMALL), device)
    out, state = gated_delta_product(**call)
    assert out.shape == (batch, tokens, 4, 24) and torch.equal(state, call["initial_state"])


@pytest.mark.parametrize("function", [gated_delta_product, chunk_gated_delta_product])
@pytest.mark.parametrize(
    "name, value",
    [
        ("num_householder", 0),
        ("num_householder", 2.0),
        ("q", None),
        ("q", torch.zeros(23, 2, 16)),
        ("k", torch.zeros(1, 23, 2, 16)),
        ("v", torch.zeros(1, 69, 4, 24)),
        ("g", torch.zeros(1, 46, 4)),
        ("g", torch.zeros(1, 23, 3)),
        ("g", torch.zeros(1, 23, 4, 16)),
        ("g", torch.zeros(1, 23, 4, dtype=torch.int32)),
        ("beta", torch.zeros(1, 23, 4)),
        ("initial_state", torch.zeros(2, 4, 16, 24)),
        ("cu_seqlens", torch.tensor([0.0, 23.0])),
        ("cu_seqlens", torch.tensor([0, 5 - 2**63])),
    ],
)
def test_refusals_name_the_argument(name, value, function):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
        function(**make_product(2, **SMALL) | {name: value})


@pytest.mark.parametrize("keyword", ["out", "checkpoints", "norm_gate", "gate_activation"])
def test_keywords_that_would_take_steps_for_tokens_are_refused(keyword):
    value = "bounded" if keyword == "gate_activation" else torch.zeros(1, 46, 4, 24)
    with pytest.raises(ValueError, match=f"^{keyword}: expected"):
        gated_delta_product(**make_product(2, **SMALL), **{keyword: value})


def test_an_error_states_offsets_in_tokens():
    with pytest.raises(ValueError, match=r"^cu_seqlens: .*23.*24"):
        gated_delta_product(**make_product(2, **SMALL), cu_seqlens=[0, 24])


@pytest.mark.parametrize("end", [24, 5 - 2**63, 2**63 - 1])
def test_bad_offsets_stay_bad(end, device):
    call = make_product(2, **SMALL) | {"cu_seqlens": torch.tensor([0, end])}
    call = to_device(call | {"faults": torch.zeros(1, dtype=torch.int32)}, device)
    out, _ = gated_delta_product(**call)
    assert call["faults"].item() == deltarule.Fault.CU_SEQLENS and not out.any()
