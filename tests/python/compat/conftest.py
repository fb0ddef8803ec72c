"""Fixtures for the tests of patched models."""

import functools

import pytest
import torch

from deltarule import _native


@pytest.fixture
def exact_convolutions():
    """cuDNN would round the plain model's float32 convolution to TF32."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture
def fused_calls(monkeypatch):
    """For each forward call into the library, whether it was a whole layer."""
    calls = []

    def counted(forward, *arguments):
        calls.append(arguments[1].get("norm_gate") is not None)
        return forward(*arguments)

    for name in ("forward", "forward_saving"):
        monkeypatch.setattr(_native, name, functools.partial(counted, getattr(_native, name)))
    return calls


@pytest.fixture
def unfused_training(monkeypatch):
    """Training runs the layer's own code, with the recurrence replaced."""
    fused = pytest.importorskip("deltarule.compat.transformers._fused")
    takes_call = fused.takes_call
    monkeypatch.setattr(
        fused, "takes_call", lambda *call: takes_call(*call) and not torch.is_grad_enabled()
    )


@pytest.fixture(params=["default", "unfused"])
def trains_fused(request):
    """Runs a test in each way of training, and says whether this is the fused one."""
    if request.param == "unfused":
        request.getfixturevalue("unfused_training")
    return request.param == "default"
