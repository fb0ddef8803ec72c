"""The SGLang drop-ins, called as SGLang's back ends call the originals."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deltarule import _eager
from deltarule.compat import sglang
from engine_harness import (
    HV,
    SCALE,
    K,
    V,
    activated,
    assert_results,
    both_gates,
    expect,
    hide_values,
    log_decay,
    make_batch,
    packed_decode,
    raw_gates,
    sglang_prefill,
    sglang_update,
    walk,
    wide,
)
from harness import BF16, BOUND, CUDA, F16, poison, relative_error, same_bits


@pytest.mark.parametrize("kda, lower_bound", [(False, None), (True, None), (True, -5.0)])
def test_packed_decode(kda, lower_bound, dtype, device):
    x = make_batch([1, 1, 1], device, kda=kda, dtype=dtype)
    expected = expect(x, [0, 7, None], [[0], [7], []], g=log_decay(x, lower_bound))
    if kda:
        function, keywords = sglang.fused_recurrent_kda_packed_decode, {"lower_bound": lower_bound}
    else:
        function, keywords = sglang.fused_recurrent_gated_delta_rule_packed_decode, {}
    assert_results(x, packed_decode(function, x, [0, 7, -1], **keywords), expected)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"softplus_beta": 2.0},
        {"round_beta_to_input_dtype": True},
        {"is_kda": True},
        {"is_kda": True, "lower_bound": -5.0},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_decode_skips_only_negative_slots(keywords, device):
    x = make_batch([1, 2, 1], device, kda="is_kda" in keywords)
    g = log_decay(x, keywords.get("lower_bound"), keywords.get("softplus_beta", 1.0))
    beta = wide(x.b.sigmoid()) if "round_beta_to_input_dtype" in keywords else None
    expected = expect(x, [0, 5, None], [[0], [5], []], g=g, beta=beta)
    assert_results(x, sglang_update(x, [0, 5, -1, -1], **keywords), expected)


@pytest.mark.parametrize("parents", [None, [-1, 0, 0, 2, 1]], ids=["chain", "tree"])
def test_verify_fills_the_side_buffer_and_leaves_the_pool(parents, device):
    x = make_batch([5, 5, 5], device)
    before, expected = x.pool.clone(), expect(x, [2, None, 0], [[], [], []], parents=parents)
    buffer = torch.full((4, 6, HV, V, K), 7.0, device=device)
    out = sglang_update(
        x,
        [2, -1, 0],
        disable_state_update=True,
        intermediate_states_buffer=buffer,
        intermediate_state_indices=x.index([3, 0, 1, 2]),
        cache_steps=5,
        retrieve_parent_token=parents and x.index([parents] * 3),
    )
    assert_results(x, out, expected)
    assert same_bits(x.pool, before)
    for sequence, slot, row in ((0, 2, 3), (2, 0, 1)):
        _, states = walk(x, sequence, before[slot], parents=parents)
        assert relative_error(buffer[row, :5], states) < BOUND[BF16]
    assert (buffer[[0, 2]] == 7).all() and (buffer[:, 5] == 7).all()


def test_update_from_activated_gates(device):
    x = make_batch([70, 1, 2], device)
    before, expected = x.pool.clone(), expect(x, [3, None, 1], [[3], [], [1]])
    inputs = x.q, x.k, x.v, *activated(x), SCALE, x.pool, x.index([3, -1, 1]), x.cu_seqlens, True
    buffer = poison(3, 70, HV, V, K).to(device)
    sglang.fused_recurrent_gated_delta_rule_update(
        *inputs, disable_state_update=True, intermediate_states_buffer=buffer, cache_steps=70
    )
    assert same_bits(x.pool, before)
    assert relative_error(buffer[2, :2], walk(x, 2, before[1])[1]) < BOUND[BF16]
    assert_results(x, sglang.fused_recurrent_gated_delta_rule_update(*inputs), expected)


def prefilled(device, kda=False, dtype=BF16, **keywords):
    """A batch with an empty and a padding sequence, its h, and what h should hold."""
    x = make_batch([129, 0, 64, 70], device, kda=kda, dtype=dtype)
    before = wide(x.pool)
    expected = expect(x, [4, None, 0, None], [[4], [], [0], []])
    first, zero = walk(x, 0, before[4])[1], 0 * before[0]
    entering = torch.stack([before[4], first[63], first[127], before[0], zero, zero])
    out, chunk_states = sglang_prefill(x, [4, 6, 0, -1], **keywords)
    assert_results(x, out, expected)
    return x, chunk_states, entering


@both_gates
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("at_once", [None, True])
def test_prefill_updates_the_pool_and_returns_each_chunks_state(at_once, kda, dtype, device):
    x, chunk_states, entering = prefilled(device, kda, dtype, return_chunk_states=at_once)
    x.pool.zero_()
    assert isinstance(chunk_states, torch.Tensor) and chunk_states.dtype == dtype
    assert relative_error(chunk_states, entering[None]) < BOUND[dtype]


def test_a_graphs_table_of_chunks_sizes_the_states(device):
    table = torch.zeros(8, 2, dtype=torch.int32, device=device)
    _, chunk_states, entering = prefilled(device, chunk_indices=table)
    rows = chunk_states.flatten(0, 1)
    assert type(rows) is torch.Tensor and len(rows) == 8
    assert relative_error(rows[:6], entering) < BOUND[BF16]


def test_a_dense_batch_needs_no_pool(device):
    x = make_batch([70, 70], device)
    inputs = [t.unflatten(1, (2, 70))[0] for t in (x.q, x.k, x.v, *activated(x))]
    out, _, states = sglang.chunk_gated_delta_rule(*inputs, SCALE, use_qk_l2norm_in_kernel=True)
    outputs, walked = walk(x, 1, 0 * x.pool[0])
    assert states.shape == (2, 2, HV, V, K) and not states[:, 0].any()
    assert relative_error(out[1], outputs) < BOUND[BF16]
    assert relative_error(states[1, 1], walked[63]) < BOUND[BF16]


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call that the drop-ins make."""
    made, call = [], _eager.forward

    def record(inputs, options):
        made.append(dict(options))
        return call(inputs, options)

    monkeypatch.setattr(_eager, "forward", record)
    return made


@both_gates
@pytest.mark.parametrize("chunks", [[2], [2, 3, 1, 2, 0, -1, -5], []])
def test_prefill_stores_only_the_states_that_are_read(chunks, kda, device, calls):
    x, chunk_states, entering = prefilled(device, kda)
    assert len(calls) == 1 and "checkpoints" not in calls[0]
    states = chunk_states.squeeze(0)[x.index(chunks)]
    assert all(len(call["checkpoints"]) == len(chunks) for call in calls[1:])
    assert states.dtype == BF16 and relative_error(states, entering[chunks]) < BOUND[BF16]


class NoReadsOfValues(TorchDispatchMode):
    """Fails on the operators that would make the host wait for a GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if func is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        else:
            assert waits.isdisjoint(func.tags), func
        return func(*args, **kwargs or {})


@both_gates
def test_prefill_reads_no_value_on_the_host(kda, monkeypatch):
    hide_values(monkeypatch)
    x = make_batch([130, 5], "cpu", kda=kda)
    slots, chunks, rows = x.index([3, 1]), x.index([2, 0]), torch.arange(135)
    expected = walk(x, 0, x.pool[3])[1][127]
    mapped = {} if kda else {"out": torch.empty(1, 135, HV, V, dtype=BF16), "output_indices": rows}
    tracked = poison(2, HV, V, K)
    with NoReadsOfValues():
        _, states = sglang_prefill(x, slots, track_state=tracked, track_chunk_idx=chunks, **mapped)
        read = states.squeeze(0)[chunks]
    assert relative_error(read[0], expected) < BOUND[BF16]


@pytest.mark.parametrize("device", [CUDA.as_param("cuda")])
@both_gates
def test_prefill_and_its_read_run_in_a_cuda_graph(kda, device):
    x = make_batch([130, 5], device, kda=kda)
    slots, chunks, table = x.index([3, 1]), x.index([2]), x.index([[0, 0]] * 5)
    inputs = x.q, x.k, x.v, *activated(x), SCALE, x.pool, slots
    function = sglang.chunk_kda if kda else sglang.chunk_gated_delta_rule
    keywords = {"cu_seqlens": x.cu_seqlens, "use_qk_l2norm_in_kernel": True, "chunk_indices": table}
    keywords |= {"output_intermediate_states": True} if kda else {}
    function(*inputs, **keywords)[-1].squeeze(0)[chunks]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, *_, states = function(*inputs, **keywords)
        read = states.squeeze(0)[chunks]
    x.v.neg_()
    expected, entering = expect(x, [3, 1], [[3], [1]]), walk(x, 0, x.pool[3])[1][127]
    graph.replay()
    assert_results(x, out, expected)
    assert relative_error(read[0], entering) < BOUND[BF16]
    with pytest.raises(RuntimeError, match="not read in their CUDA graph"):
        states.sum()


@pytest.mark.parametrize("name", ["v", "cu_seqlens"])
def test_states_whose_inputs_have_changed_are_refused(name):
    x, chunk_states, _ = prefilled("cpu")
    getattr(x, name).zero_()
    with pytest.raises(RuntimeError, match=r"changed before .* return_chunk_states=True"):
        chunk_states.sum()


def test_states_outlast_a_change_in_inference_mode_and_once_read(device):
    with torch.inference_mode():
        x, chunk_states, entering = prefilled(device)
        x.mixed.zero_()
        assert relative_error(chunk_states[0], entering) < BOUND[BF16]
    x, chunk_states, entering = prefilled(device)
    assert chunk_states.shape == (1, *entering.shape)
    x.mixed.zero_()
    assert relative_error(torch.cat([chunk_states])[0], entering) < BOUND[BF16]


@both_gates
def test_prefill_tracks_one_state_for_each_sequence(kda, device):
    x = make_batch([130, 70, 5, 64, 3], device, kda=kda)
    before, expected = wide(x.pool), expect(x, [4, 1, 2, 5, None], [[4], [1], [2], [5], []])
    tracked = torch.full((5, HV, V, K), 7.0, device=device)
    keywords = {"track_state": tracked, "track_chunk_idx": x.index([2, 0, -1, 1, 0])}
    out, chunk_states = sglang_prefill(x, [4, 1, 2, 5, -1], return_chunk_states=False, **keywords)
    assert chunk_states is None
    assert_results(x, out, expected)
    assert relative_error(tracked[0], walk(x, 0, before[4])[1][127]) < BOUND[BF16]
    assert torch.equal(wide(tracked[1]), before[1]) and (tracked[2:] == 7).all()


def test_prefill_maps_its_output_and_may_leave_the_pool(device):
    x = make_batch([130, 70, 5], device)
    expected = expect(x, [0, 0, None], [[], [], []])
    mapped = torch.full((1, 210, HV, V), 7, dtype=BF16, device=device)
    rows, others = torch.randperm(210, device=device).split([205, 5])
    keywords = {"inplace_update": False, "out": mapped, "output_indices": rows.int()}
    out, _ = sglang_prefill(x, [0, 0, -1], **keywords)
    assert out is mapped and (mapped[:, others] == 7).all()
    assert_results(x, mapped[:, rows], expected)


@pytest.mark.parametrize("lower_bound", [None, -3.0])
@pytest.mark.parametrize("raw", [False, True])
def test_kda_prefill_returns_the_output_alone(raw, lower_bound, device):
    x = make_batch([70, 3], device, kda=True)
    g = log_decay(x, lower_bound)
    expected = expect(x, [4, 0], [[4], [0]], g=g)
    gates = raw_gates(x) if raw else (g.float().to(device)[None], activated(x)[1])
    keywords = {"A_log": x.A_log, "dt_bias": x.dt_bias, "beta_is_raw": True} if raw else {}
    states = x.pool, x.index([4, 0]), True, x.cu_seqlens
    out = sglang.chunk_kda(
        x.q, x.k, x.v, *gates, SCALE, *states, lower_bound=lower_bound, **keywords
    )
    assert_results(x, out, expected)


def test_a_tracked_kda_prefill_compiles_to_one_graph(device):
    x = make_batch([130, 3], device, kda=True)
    expected, entering = expect(x, [4, 1], [[4], [1]]), walk(x, 0, x.pool[4])[1][127]
    x.pool, tracked = x.pool.contiguous(), poison(2, HV, V, K).to(device)
    keywords = {"track_state": tracked, "track_chunk_idx": x.index([2, -1])}
    compiled = torch.compile(sglang_prefill, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        out, chunk_states = compiled(x, x.index([4, 1]), **keywords)
    assert_results(x, out, expected)
    assert relative_error(tracked[0], entering) < BOUND[BF16]
    assert relative_error(chunk_states[0, 2], entering) < BOUND[BF16]
