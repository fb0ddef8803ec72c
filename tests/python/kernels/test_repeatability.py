"""The same call gives the same bits: again, on any threads, and on streams that run together."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import deltarule
from harness import (
    CPU_BACKENDS,
    CUDA,
    CUDA_BACKENDS,
    GATED_VARIANTS,
    make_call,
    on,
    run,
    same_bits,
    to_device,
)

gated = pytest.mark.parametrize("variant", GATED_VARIANTS)


@on(CPU_BACKENDS)
@gated
@pytest.mark.parametrize("heads", [(1, 1), (1, 3)])
def test_any_thread_count(heads, variant, backend):
    call = make_call(variant, lengths=[70, 3], heads=heads)
    expected = run(backend, call | {"threads": 1})
    for threads in (2, 5):
        actual = run(backend, call | {"threads": threads})
        assert all(same_bits(actual[name], expected[name]) for name in expected)


def test_many_threads_calling_at_once(backend):
    calls = [to_device(make_call(tokens=20 + seed, seed=seed), backend.device) for seed in range(8)]

    def attempt(call):
        with pytest.raises(ValueError, match=f"^v: .*T={call['q'].shape[1]}"):
            deltarule.gated_delta_rule(**call | {"v": call["v"][:, :1]})
        return deltarule.gated_delta_rule(**call, **backend.options)

    expected = [attempt(call) for call in calls]
    with ThreadPoolExecutor(8) as pool:
        for index, actual in enumerate(pool.map(attempt, calls * 5)):
            assert all(map(same_bits, actual, expected[index % 8]))


@on([CUDA, *CUDA_BACKENDS])
@gated
def test_a_thousand_ragged_batches_on_two_streams(variant, backend):
    ragged = ([1, 700, 0, 64, 129, 15, 333], [65, 2, 2, 1100, 17])
    calls = [to_device(make_call(variant, lengths=n, heads=(4, 8)), "cuda") for n in ragged]
    expected = [deltarule.gated_delta_rule(**call, **backend.options) for call in calls]
    differences = torch.zeros(2, dtype=torch.bool, device="cuda")
    streams = [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    for _ in range(500):
        for index, (call, stream) in enumerate(zip(calls, streams, strict=True)):
            with torch.cuda.stream(stream):
                results = deltarule.gated_delta_rule(**call, **backend.options)
                for actual, first in zip(results, expected[index], strict=True):
                    differences[index] |= (actual != first).any()
    torch.cuda.synchronize()
    assert not differences.any()
