"""The two halves of a rank's map run side by side, each on half of a GPU."""

import pytest

from deltarule._options import TENSORS
from deltarule._rank_maps import whole_map
from deltarule._relay import States
from gpu_trace import Split, traced
from harness import BF16, BOUND, F32, Backend, make_call, on, relative_error, to_device


def map_of(call, device):
    tensors = {name: to_device(call, device).get(name) for name in TENSORS}
    batch, _, heads, values = call["v"].shape
    states = States((batch, heads, call["k"].shape[3], values), tensors["q"], F32, F32)
    return whole_map(tensors, {}, states)[0]


@on([Backend("cuda", "sm90")])
@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("batch, heads", [(1, 32), (1, 40), (2, 24)])
def test_neither_half_spreads_over_the_others_room(batch, heads, variant, backend):
    call = make_call(variant, batch=batch, tokens=1100, heads=(1, heads), state=False)
    call["g"] /= 100
    call["beta"] /= 10
    with traced() as trace:
        actual = map_of(call, backend.device)
    assert Split.OUTPUTS not in trace.splits
    for halves in zip(actual.chunk(2, 3), map_of(call, "cpu").chunk(2, 3), strict=True):
        assert relative_error(*halves) < BOUND[BF16]
