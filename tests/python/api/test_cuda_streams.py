"""Streams, graphs and devices."""

import itertools

import pytest
import torch

import deltarule
from harness import (
    BF16,
    BOUND,
    CUDA,
    CUDA_BACKENDS,
    GATED_VARIANTS,
    assert_close,
    make_call,
    on,
    reference,
    results_of,
    to_device,
)

pytestmark = on([CUDA, *CUDA_BACKENDS])


def test_runs_on_the_current_stream_without_waiting_for_it(backend):
    call = make_call()
    on_gpu = to_device(call, "cuda") | backend.options
    late_v = torch.zeros_like(on_gpu["v"])
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        deltarule.gated_delta_rule(**on_gpu)  # loads the kernel, which may wait
        torch.cuda._sleep(500_000_000)
        late_v.copy_(on_gpu["v"])
        out, state = deltarule.gated_delta_rule(**on_gpu | {"v": late_v})
        assert not stream.query()
    stream.synchronize()
    assert_close({"out": out, "final_state": state}, reference(call), BOUND[BF16])


@pytest.mark.parametrize("variant", GATED_VARIANTS)
def test_a_graph_replays_with_other_lengths_and_slots(variant, backend):
    pool = torch.randn(6, 2, 128, 128) / 10
    call = make_call(variant, lengths=[400, 400, 400], initial_state=pool, final_state=pool)
    call["read_slots"] = torch.tensor([0, 1, 2])
    static = to_device(call, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        static["out"], _ = deltarule.gated_delta_rule(**static, **backend.options)
    for cu_seqlens, slots in (
        ([0, 1, 1199, 1200], [5, 0, 3]),
        ([0, 0, 70, 135], [0, -1, 2]),
        ([0, 1, 2, 3], [3, 4, 5]),
    ):
        call |= {"cu_seqlens": torch.tensor(cu_seqlens), "read_slots": torch.tensor(slots)}
        for name in ("cu_seqlens", "read_slots", "initial_state"):
            static[name].copy_(call[name])
        static["out"].fill_(float("nan"))
        graph.replay()
        assert_close(results_of(static), reference(call), BOUND[BF16])


def test_chained_calls_see_each_others_state(backend):
    """Launches may overlap their predecessors, but must not read before those have written."""
    call = make_call(batch=4, tokens=2, heads=(4, 8), scale=1.0)
    call["final_state"] = call["initial_state"]
    on_gpu = to_device(call, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values = [on_gpu["v"]]
        for _ in range(6):
            values.append(
                deltarule.gated_delta_rule(**on_gpu | {"v": values[-1]}, **backend.options)[0]
            )
    graph.replay()
    for v, out in itertools.pairwise(values):
        expected = reference(call | {"v": v.cpu()})
        assert_close({"out": out}, expected, BOUND[BF16])
        call["initial_state"] = call["final_state"] = expected["final_state"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(backend):
    call = make_call()
    out, state = deltarule.gated_delta_rule(**to_device(call, "cuda:1"), **backend.options)
    assert torch.cuda.current_device() == 0
    assert_close({"out": out, "final_state": state}, reference(call), BOUND[BF16])
