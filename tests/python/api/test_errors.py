"""A refusal names its argument first, and leaves the caller's memory alone."""

import numpy as np
import pytest
import torch

import deltarule
from harness import BF16, CUDA, F16, F32, make_call, on, poison, to_device

SHAPE = {"batch": 2, "tokens": 5, "heads": (2, 4), "dims": (8, 6)}


def zeros(*shape, dtype=F32):
    return torch.zeros(shape, dtype=dtype)


# (the argument named, the exception, what replaces part of a valid call)
REFUSALS = [
    ("q", TypeError, {"q": [[1.0]]}),
    ("q", TypeError, {"q": zeros(2, 5, 2, 8, dtype=torch.float64)}),
    ("q", TypeError, {"q": zeros(2, 5, 2, 8, dtype=torch.complex64)}),
    ("q", ValueError, {"q": zeros(5, 2, 8)}),
    ("q", ValueError, {"q": zeros(1, 1, 1, 1, 1, 1)}),
    ("q", ValueError, {"q": zeros(2, 5, 2, 513), "k": zeros(2, 5, 2, 513)}),
    ("q", ValueError, {"cu_seqlens": [0, 2, 5]}),
    ("k", ValueError, {"k": None}),
    ("k", TypeError, {"k": zeros(2, 5, 2, 8, dtype=BF16)}),
    ("k", ValueError, {"k": zeros(2, 4, 2, 8)}),
    ("v", TypeError, {"v": None}),
    ("v", ValueError, {"v": zeros(2, 5, 3, 6)}),
    ("v", ValueError, {"v": zeros(2, 5, 4, 0)}),
    ("g", TypeError, {"g": zeros(2, 5, 4, dtype=F16)}),
    ("g", TypeError, {"g": 0.5}),
    ("g", ValueError, {"g": zeros(2, 5, 3)}),
    ("g", ValueError, {"g": zeros(2, 5, 4, 6)}),
    ("beta", TypeError, {"beta": zeros(2, 5, 4, dtype=torch.int64)}),
    ("w", ValueError, {"w": zeros(2, 5, 4, 6)}),
    ("w", ValueError, {"beta": zeros(2, 5, 4, 8)}),
    ("out", ValueError, {"out": zeros(2, 5, 4, 7)}),
    ("out", ValueError, {"out": zeros(2, 5, 6, 4).mT}),
    ("out", ValueError, {"out": zeros(1, 5, 4, 6).expand(2, -1, -1, -1)}),
    ("initial_state", ValueError, {"initial_state": zeros(2, 4, 6, 8)}),
    ("initial_state", ValueError, {"state_layout": "vk"}),
    ("initial_state", TypeError, {"initial_state": zeros(2, 4, 8, 6, dtype=torch.int32)}),
    ("final_state", ValueError, {"final_state": zeros(3, 4, 8, 6)}),
    ("output_final_state", ValueError, {"final_state": None, "read_slots": [1, 0]}),
    ("read_slots", ValueError, {"read_slots": [0]}),
    ("read_slots", TypeError, {"read_slots": [0.0, 1.0]}),
    ("read_slots", ValueError, {"read_slots": [[0], [1, 2]]}),
    ("write_slots", TypeError, {"write_slots": zeros(2)}),
    ("token_states", ValueError, {"token_states": zeros(2, 4, 4, 8, 6)}),
    ("checkpoint_positions", ValueError, {"checkpoints": zeros(2, 4, 8, 6)}),
    ("a_log", ValueError, {"a_log": zeros(4)}),
    ("dt_bias", ValueError, {"dt_bias": zeros(3), "gate_activation": "softplus"}),
    ("gate_activation", ValueError, {"gate_activation": "relu"}),
    ("gate_lower_bound", ValueError, {"gate_activation": "bounded"}),
    ("gate_lower_bound", ValueError, {"gate_lower_bound": -5}),
    ("scale", TypeError, {"scale": "1"}),
    ("scale", ValueError, {"scale": float("nan")}),
    ("l2_norm", TypeError, {"l2_norm": "yes"}),
    ("state_limit", ValueError, {"state_limit": 0}),
    ("single_decay", ValueError, {"single_decay": True, "g": None}),
    ("single_decay", ValueError, {"single_decay": True, "g": zeros(2, 5, 4, 8)}),
    ("single_decay", ValueError, {"single_decay": True, "algorithm": "chunked"}),
    ("single_decay", ValueError, {"single_decay": True, "norm_gate": zeros(2, 5, 4, 6)}),
    ("padding_slot", TypeError, {"padding_slot": 0.5}),
    ("padding_slot", ValueError, {"padding_slot": 2**70}),
    ("faults", TypeError, {"faults": zeros(1)}),
    ("algorithm", TypeError, {"algorithm": 2}),
    ("isa", ValueError, {"isa": "sm100"}),
    ("threads", ValueError, {"threads": 2**40}),
    ("workspace", TypeError, {"workspace": zeros(64)}),
]


@pytest.fixture
def call():
    call = make_call(dtype=F32, **SHAPE)
    return call | {"final_state": call["initial_state"], "out": poison(2, 5, 4, 6)}


def assert_refused(name, exception, call):
    written = [call[key] for key in ("final_state", "out") if torch.is_tensor(call.get(key))]
    before = [tensor.clone() for tensor in written]
    with pytest.raises(exception, match=f"^{name}: "):
        deltarule.gated_delta_rule(**call)
    torch.testing.assert_close(written, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name, exception, change", REFUSALS, ids=[row[0] for row in REFUSALS])
def test_refusals(name, exception, change, call, device):
    assert_refused(name, exception, to_device(call | change, device))


def test_the_message_says_what_was_expected_and_what_came(call):
    with pytest.raises(ValueError, match=r"^k: expected .*T=5.*, got .*\b4\b"):
        deltarule.gated_delta_rule(**call | {"k": zeros(2, 4, 2, 8)})
    with pytest.raises(ValueError, match="expected one of 'kv', 'vk', got 'KV'"):
        deltarule.gated_delta_rule(**call, state_layout="KV")


@pytest.mark.parametrize("value", [1, None])
def test_unknown_keywords(value, call):
    with pytest.raises(TypeError, match="unexpected keyword argument 'head_first'"):
        deltarule.gated_delta_rule(**call, head_first=value)


def test_overlap(call):
    assert_refused("out", ValueError, call | {"out": call["v"]})
    pool = zeros(3, 4, 8, 6)
    assert_refused(
        "final_state", ValueError, call | {"initial_state": pool[:2], "final_state": pool[1:]}
    )


def test_sizes_past_the_limits(call):
    huge = zeros(1, 1, 1, 1).expand(2**16, 2**16, 1, 1)
    assert_refused("q", ValueError, call | {"q": huge, "k": huge, "v": huge})


def test_tensors_without_plain_memory(call):
    assert_refused("k", TypeError, call | {"k": call["k"].to_sparse()})
    assert_refused("k", (TypeError, ValueError), call | {"k": call["k"].to("meta")})
    assert_refused("v", TypeError, call | {"v": call["v"].to_sparse(), "out": None})
    assert_refused("g", ValueError, call | {"g": torch.complex(call["g"], -call["g"]).conj().imag})


def test_numpy_arrays_that_cannot_be_used(call):
    read_only = np.zeros((2, 5, 4, 6), np.float32)
    read_only.flags.writeable = False
    assert_refused("out", ValueError, call | {"out": read_only})
    for dtype in (">f4", object, "datetime64[s]", np.int16):
        assert_refused("g", TypeError, call | {"g": np.zeros((2, 5, 4), dtype)})


def test_an_instruction_set_of_the_other_device(call, device):
    isa = "sm80" if device == "cpu" else "avx2"
    assert_refused("isa", ValueError, to_device(call, device) | {"isa": isa})


@on([CUDA])
@pytest.mark.parametrize("name", ["g", "initial_state", "read_slots"])
def test_a_tensor_on_another_device(name, call, backend):
    call["read_slots"] = torch.tensor([1, 0])
    with pytest.raises(ValueError, match=f"^{name}: expected the device of q, cuda:0, got cpu"):
        deltarule.gated_delta_rule(**to_device(call, backend.device) | {name: call[name]})


def test_a_lazily_negated_view_is_refused():
    g = zeros(2, 5, 4, dtype=torch.complex64).conj().imag
    with pytest.raises(ValueError, match=r"^g: .* a lazily negated view"):
        deltarule.gated_delta_rule(**make_call(dtype=F32, **SHAPE) | {"g": g})
