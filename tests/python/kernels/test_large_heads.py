"""Heads of more than 128 keys, for which the GPU kernels have instances of their own."""

import pytest

from harness import CUDA_BACKENDS, check, make_call, on


@on(CUDA_BACKENDS)
@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("dims", [(201, 9), (256, 64), (256, 256), (400, 32)])
def test_large_heads(dims, variant, dtype, backend):
    check(backend, make_call(variant, dtype, dims=dims))
