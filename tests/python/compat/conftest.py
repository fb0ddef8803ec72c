"""Fixtures for the tests of patched models."""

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
    calls, forward = [], _native.forward

    def counted(*arguments):
        calls.append("norm_gate" in arguments[1])
        return forward(*arguments)

    monkeypatch.setattr(_native, "forward", counted)
    return calls
