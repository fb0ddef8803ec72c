"""Shared by the tests: back ends, random calls, and the comparison with the float64 reference.

A call is a dict of `gated_delta_rule`'s arguments, with its tensors on the CPU.
"""

import itertools
import os
from dataclasses import dataclass

import pytest
import torch

import deltarule

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
VARIANTS = ["deltanet", "gdn", "kda", "gdn2"]
GATED_VARIANTS = VARIANTS[1:]
DTYPES = [F32, BF16, F16]
BOUND = {F32: 1e-5, BF16: 5e-3, F16: 1.5e-3}
HARD_F32_BOUND = 1e-4
# docs/numerics.md's 16-bit bounds on (output, state), with scalar gates and with per-channel ones.
HARD_BOUNDS = {
    "ordinary": ((3e-3, 4e-3), (5e-3, 5e-3)),
    "repeated_key": ((1e-2, 3e-2), (2e-2, 3e-2)),
    "similar_keys": ((4e-3, 6e-3), (8e-3, 8e-3)),
    "beta_1.9": ((1e-2, 1.6e-2), (1.8e-2, 1.8e-2)),
    "long_memory": ((3e-3, 3e-3), (4e-3, 4e-3)),
}
# Set to 99 or 163, this makes the GPU plan as one with that much shared memory does.
SHARED_KB = int(os.environ.get("TEST_SHARED_KB", 0))
TOKEN_INPUTS = ("q", "k", "v", "g", "beta", "w")
RESULTS = ("out", "final_state", "token_states", "checkpoints")


@dataclass(frozen=True)
class Backend:
    device: str
    isa: str = "best"
    algorithm: str = "auto"

    def __str__(self):
        return f"{self.device}-{self.isa}-{self.algorithm}"

    @property
    def options(self):
        return {"isa": self.isa, "algorithm": self.algorithm}

    @property
    def available(self):
        if self.device == "cpu":
            return self.isa == "best" or deltarule.supports(self.isa)
        if self.isa == "sm90" and SHARED_KB:
            return False
        oldest = "sm80" if self.isa == "best" else self.isa
        return torch.cuda.is_available() and deltarule.supports(oldest)

    def as_param(self, value=None):
        marks = [pytest.mark.cuda] if self.device == "cuda" else []
        if not self.available:
            marks.append(pytest.mark.skip(reason=f"cannot run {self.device} ({self.isa}) here"))
        return pytest.param(value or self, id=value or str(self), marks=marks)


CPU, CUDA = Backend("cpu"), Backend("cuda")
CPU_BACKENDS = [
    Backend("cpu", isa, algorithm)
    for isa in ("baseline", "avx2", "avx512")
    for algorithm in ("recurrent", "chunked")
]
CUDA_BACKENDS = [
    Backend("cuda", "best", "recurrent"),
    Backend("cuda", "sm80", "chunked"),
    Backend("cuda", "sm90", "chunked"),
]


def on(backends):
    """Parametrises a test's `backend` over some of the back ends only."""
    return pytest.mark.parametrize("backend", [backend.as_param() for backend in backends])


def offsets(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


def unit(vectors):
    return torch.nn.functional.normalize(vectors.float(), dim=-1).to(vectors.dtype)


def make_call(
    variant="gdn",
    dtype=BF16,
    *,
    batch=1,
    tokens=70,
    lengths=None,
    heads=(1, 2),
    dims=(128, 128),
    gate_heads=None,
    state=True,
    seed=0,
    **options,
):
    """Unit q and k, normal v, beta in (0, 1) and g in (-0.1, 0). `lengths` packs sequences."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def uniform(*shape):
        return torch.rand(shape, generator=generator)

    (qk_heads, value_heads), (key_dim, value_dim) = heads, dims
    rows = (batch, tokens) if lengths is None else (1, sum(lengths))
    gates = (*rows, gate_heads or value_heads)
    call = {
        "q": unit(normal(*rows, qk_heads, key_dim)).to(dtype),
        "k": unit(normal(*rows, qk_heads, key_dim)).to(dtype),
        "v": normal(*rows, value_heads, value_dim).to(dtype),
        "beta": uniform(*gates),
        "output_final_state": True,
    }
    if variant != "deltanet":
        call["g"] = -0.1 * (uniform(*gates) if variant == "gdn" else uniform(*gates, key_dim))
    if variant == "gdn2":
        call["beta"] = uniform(*gates, key_dim).to(dtype)
        call["w"] = uniform(*gates, value_dim).to(dtype)
    if lengths is not None:
        call["cu_seqlens"] = offsets(lengths)
    if state:
        state_dims = dims[::-1] if options.get("state_layout") == "vk" else dims
        sequences = batch if lengths is None else len(lengths)
        call["initial_state"] = 0.1 * normal(sequences, value_heads, *state_dims)
    return call | options


def select_tokens(call, index):
    """The call with every per-token input indexed by `index`."""
    return call | {name: call[name][index] for name in TOKEN_INPUTS if call.get(name) is not None}


def poison(*shape, dtype=F32):
    return torch.full(shape, float("nan"), dtype=dtype)


def with_checkpoints(call, positions):
    """Every sequence saves at the same positions."""
    sequences = len(call["initial_state"])
    return call | {
        "checkpoints": poison(sequences * len(positions), *call["initial_state"].shape[1:]),
        "checkpoint_positions": torch.tensor([positions] * sequences),
        "checkpoint_slots": torch.arange(sequences * len(positions)).view(sequences, -1),
    }


def with_poisoned_results(call):
    call = dict(call)
    v = call["v"]
    call.setdefault("out", poison(*v.shape, dtype=v.dtype))
    if call.pop("output_final_state", False) and "final_state" not in call:
        sequences = len(call["cu_seqlens"]) - 1 if "cu_seqlens" in call else len(v)
        dims = (call["q"].shape[-1], v.shape[-1])
        dims = dims[::-1] if call.get("state_layout") == "vk" else dims
        call["final_state"] = poison(sequences, v.shape[2], *dims)
    return call


def to_device(call, device):
    """A copy that keeps every stride, offset and alias, and what lies beside each view."""
    storages = {}

    def copy(tensor):
        source = tensor.untyped_storage()
        if source.data_ptr() not in storages:
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(source)
            storages[source.data_ptr()] = whole.to(device, copy=True).untyped_storage()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        return empty.set_(storages[source.data_ptr()], *layout)

    return {name: copy(x) if torch.is_tensor(x) else x for name, x in call.items()}


def results_of(call):
    return {name: call[name].cpu() for name in (*RESULTS, "faults") if call.get(name) is not None}


def run(backend, call):
    """What `backend` writes, with outputs and workspace poisoned first. `call` is left alone."""
    call = backend.options | to_device(with_poisoned_results(call), backend.device)
    size = deltarule.plan(**call).workspace_bytes
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=backend.device)
    deltarule.gated_delta_rule(**call, workspace=workspace)
    return results_of(call)


def reference(call):
    """What the float64 recurrence writes, from the same rounded inputs."""
    call = with_poisoned_results(call)
    tensors = {id(x): x for x in call.values() if torch.is_tensor(x)}
    wide = {
        key: x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
        for key, x in tensors.items()
    }
    call = {name: wide.get(id(x), x) for name, x in call.items()}
    deltarule.gated_delta_rule(**call | {"algorithm": "reference", "isa": "best"})
    return results_of(call)


def relative_error(actual, expected, floor=0.0):
    """||actual - expected|| / ||expected||. Poison that `expected` keeps must be kept too."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    unwritten = expected.isnan()
    if not torch.equal(actual.isnan(), unwritten):
        return float("inf")
    difference = (actual - expected).masked_fill(unwritten, 0).norm().item()
    size = max(expected.masked_fill(unwritten, 0).norm().item(), floor)
    return difference / size if size else float("inf") if difference else 0.0


def assert_close(actual, expected, bound, state_bound=None):
    """Compares the results of `run` with those of `reference`."""
    for name, tensor in actual.items():
        if name == "faults":
            assert tensor.item() == expected[name].item()
            continue
        limit = bound if name == "out" else state_bound or bound
        if name != "out" and tensor.dtype in (BF16, F16):
            limit = max(limit, BOUND[tensor.dtype])
        error = relative_error(tensor, expected[name])
        assert error <= limit, f"{name}: error {error:.2e} is over {limit:.1e}"


def check(backend, call, bound=None, state_bound=None):
    """Runs `call`, compares all that it writes with the reference, and returns that."""
    actual = run(backend, call)
    assert_close(actual, reference(call), bound or BOUND[call["q"].dtype], state_bound)
    return actual


def assert_close_beside_an_outlier(actual, expected):
    assert relative_error(actual["final_state"], expected["final_state"]) < BOUND[BF16]
    # Each 64 tokens on their own scale. A lone element's roundings add up while it dominates.
    for pair in zip(actual["out"].split(64, 1), expected["out"].split(64, 1), strict=True):
        assert relative_error(*pair) < 4 * BOUND[BF16]


def same_bits(left, right):
    def as_bytes(tensor):
        return tensor.cpu().flatten().contiguous().view(torch.uint8)

    return left.shape == right.shape and torch.equal(as_bytes(left), as_bytes(right))
