"""How the two-pass prefill spreads its work: each of its scans, and teams that prepare a chunk."""

import pytest
import torch

from gpu_trace import traced
from harness import BF16, F32, GATED_VARIANTS, Backend, check, make_call, on, poison

pytestmark = on([Backend("cuda", "sm80", "chunked")])
gated = pytest.mark.parametrize("variant", GATED_VARIANTS)
every_scan = pytest.mark.parametrize("scan", ["slabs of 1", "slabs of 2", "whole strips"])


def call_for(scan, variant, dtype, lengths, dims=(128, 128), **options):
    """A packed call with as many heads as make the planner choose `scan`."""
    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    strips = len(lengths) * -(-dims[1] // 16)
    waves = {"slabs of 1": 0, "slabs of 2": 1, "whole strips": 2}[scan]
    heads = waves * multiprocessors // strips + 1
    return make_call(variant, dtype, lengths=lengths, heads=(1, heads), dims=dims, **options)


def check_through(scan, backend, call):
    with traced() as trace:
        check(backend, call)
    (kernel,) = (name for name in trace.kernels if "scan_chunks" in name)
    assert ("run_whole_strips" if scan == "whole strips" else f"Li{scan[-1]}EEEi") in kernel


@pytest.mark.sanitizer
@every_scan
@gated
def test_checkpoints_and_the_token_loop(scan, variant, dtype, backend):
    call = call_for(scan, variant, dtype, [135, 33], l2_norm=True)
    call["invariant"] = scan == "whole strips" and dtype == F32  # else KDA would take slabs
    call["g"][0, 70, 0] = 0.01
    call["checkpoints"] = poison(3, *call["initial_state"].shape[1:])
    call["checkpoint_positions"] = torch.tensor([[45, 135], [1, 0]])
    call["checkpoint_slots"] = torch.tensor([[2, 0], [1, -1]])
    check_through(scan, backend, call)


@pytest.mark.sanitizer
@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_one_strip_votes_for_the_state_limit(variant, dtype, backend):
    """With one to four stages. The limit acts in one chunk, and another has a positive gate."""
    call = make_call(variant, dtype, tokens=170, heads=(1, 1), dims=(128, 64), state_limit=50.0)
    call["v"][0, 70, 0, 40] = 1e4
    call["beta"][0, 70] = 1
    call["g"][0, 72] = -30
    call["g"][0, 130] = 0.01
    check_through("whole strips", backend, call | {"invariant": True})  # all strips in one block


@pytest.mark.parametrize("scan", ["slabs of 1", "slabs of 2"])
@gated
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("dims, layout", [((32, 50), "kv"), ((64, 64), "vk"), ((96, 110), "vk")])
def test_slabs_of_other_heads(dims, layout, scan, variant, dtype, backend):
    call = call_for(scan, variant, dtype, [70], dims, state_layout=layout)
    if variant == "gdn2":
        call["w"] = call["w"].float()
    check_through(scan, backend, call)


@pytest.mark.parametrize("keys", [64, 96])
def test_whole_strips_of_other_heads(keys, dtype, backend):
    call = make_call("gdn", dtype, dims=(keys, 110), invariant=True)  # which rules out slabs
    check_through("whole strips", backend, call)


@gated
def test_a_huge_key_spares_the_rows_that_share_its_scale(variant, backend):
    call = make_call(variant, F32, heads=(1, 1), l2_norm=True)
    call["k"][:, 40] *= 1e6
    call["q"][:, 10] *= 1e6
    check(backend, call)


@pytest.mark.parametrize("heads", [(2, 2), (2, 4), (1, 3), (2, 16)])
@pytest.mark.parametrize("mapping", ["grouped", "tiled"])
@pytest.mark.parametrize("keys", [40, 128, 200])
def test_teams_share_out_keys_and_value_heads(keys, mapping, heads, dtype, backend):
    check(backend, make_call("gdn", dtype, heads=heads, dims=(keys, 16), head_mapping=mapping))
