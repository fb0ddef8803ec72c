"""States that are stored in 16 bits, and their stochastic rounding."""

import pytest
import torch

import deltarule
from harness import (
    BF16,
    F16,
    F32,
    check,
    make_call,
    poison,
    relative_error,
    run,
    same_bits,
    to_device,
)

narrow = pytest.mark.parametrize("stored", [BF16, F16])
layouts = pytest.mark.parametrize("layout", ["kv", "vk"])
# Between them, these take every kernel that stores a state.
shapes = pytest.mark.parametrize(
    "dtype, tokens, dims",
    [(BF16, 1, (128, 128)), (BF16, 70, (128, 128)), (F32, 70, (128, 64)), (F32, 3, (21, 35))],
)


def narrow_call(stored, **shape):
    call = make_call(**shape)
    state = call["initial_state"].to(stored)
    return call | {
        "initial_state": state,
        "final_state": poison(*state.shape, dtype=stored),
        "checkpoints": poison(*state.shape, dtype=stored),
        "checkpoint_positions": torch.tensor([[(shape["tokens"] + 1) // 2]]),
        "checkpoint_slots": torch.tensor([[0]]),
    }


def plain(call):
    return {name: x for name, x in call.items() if not name.startswith("checkpoint")}


@shapes
@layouts
def test_fp16_states(layout, dtype, tokens, dims, backend):
    call = narrow_call(F16, dtype=dtype, tokens=tokens, dims=dims, state_layout=layout)
    check(backend, call)
    check(backend, plain(call))


@shapes
@layouts
@narrow
def test_stochastic_rounding_picks_a_neighbour_without_bias(
    stored, layout, dtype, tokens, dims, backend
):
    shape = {"dtype": dtype, "tokens": tokens, "dims": dims, "state_layout": layout}
    call = narrow_call(stored, heads=(1, 4), **shape)
    call = plain(call) if tokens == 1 else call
    names = [name for name in ("final_state", "checkpoints") if name in call]
    exact = run(backend, call | {name: call[name].float() for name in ("initial_state", *names)})
    first, again, other = (run(backend, call | {"rounding_seed": [seed]}) for seed in (7, 7, 8))
    for name in names:
        assert same_bits(first[name], again[name]) and not same_bits(first[name], other[name])
        size, rounded = exact[name].abs().double(), first[name].abs().double()
        info = torch.finfo(stored)
        spacing = info.eps * size.clamp_min(info.smallest_normal).log2().floor().exp2()
        goes_up = rounded / spacing - (size / spacing).floor()
        assert ((goes_up == 0) | (goes_up == 1)).all()
        chance = (size / spacing).frac()
        for part in (chance < 0.5, chance >= 0.5):
            assert abs((goes_up - chance)[part].mean()) < 2.5 / part.sum().sqrt()  # 5 deviations


@narrow
def test_exact_tiny_and_special_values(stored, device):
    tiny = torch.finfo(stored).smallest_normal * (1 if stored == BF16 else 2**-7)
    state = torch.tensor([0, 1, -3, tiny, torch.inf, -torch.inf, torch.nan, 2**-26], device=device)
    state = state.repeat(8).view(1, 1, 8, 8)
    q = torch.zeros(1, 0, 1, 8, device=device)
    results = torch.empty(400, *state.shape, dtype=stored, device=device)
    for seed, result in enumerate(results):
        options = {"initial_state": state, "final_state": result, "rounding_seed": [seed]}
        deltarule.gated_delta_rule(q, q, q, **options)
    assert (results[..., :6] == state[..., :6]).all() and results[..., 6].isnan().all()
    assert results[..., 7].double().mean().item() == pytest.approx(2**-26, rel=0.35)


@narrow
@pytest.mark.parametrize("logged", [False, True])
def test_a_weak_decay_counts_only_with_stochastic_rounding(stored, logged, device):
    steps, decay = 200, -torch.finfo(stored).eps / 32
    call = to_device(make_call(tokens=1, dims=(32, 32)), device)
    tokens = (call["q"], call["k"], call["v"], call["g"] * 0 + decay, call["beta"] * 0)
    start = call["initial_state"].to(stored)
    exact_loss = start.double().norm() * (1 - torch.tensor(decay * steps).exp())
    for seed, share in ((None, 0), (torch.zeros(1, dtype=torch.int64, device=device), 1)):
        pool = start.clone()
        log = deltarule.new_log(pool, 3) if logged else None
        layer = deltarule.Layer(pool, rounding_seed=seed, log=log)
        for _ in range(steps):
            layer.decode(*tokens)
            if seed is not None:
                seed += 1
        layer.flush()
        loss = start.double().norm() - pool.double().norm()
        assert (loss / exact_loss).item() == pytest.approx(share, abs=0.1)


def test_an_fp16_initial_state_has_a_gradient(device):
    call = to_device(make_call(dtype=F32, dims=(32, 32)), device)
    gradients = []
    for stored in (F16, F32):
        state = call["initial_state"].to(F16).to(stored).requires_grad_()
        out, _ = deltarule.gated_delta_rule(**call | {"initial_state": state})
        gradients += torch.autograd.grad(out.square().sum(), state)
    assert gradients[0].dtype == F16 and relative_error(*gradients) < 1e-3
