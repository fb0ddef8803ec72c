"""FLA's `cp_context` in one process. test_distributed.py runs it across ranks."""

from types import SimpleNamespace

import pytest
import torch

from context_harness import PACKINGS, RANKS, SHARE, context_of, make_inputs
from deltarule.compat import fla
from harness import offsets


@pytest.mark.parametrize(
    "name, keywords, fields",
    [
        ("initial_state", {"initial_state": torch.zeros(1, 2, 8, 12)}, {}),
        ("output_final_state", {"output_final_state": True}, {}),
        ("return_intermediate_states", {"return_intermediate_states": True}, {}),
        ("use_graph", {"use_graph": True}, {}),
        ("q", {"q": torch.zeros(2, SHARE, 1, 8)}, {}),
        ("A_log", {"use_gate_in_kernel": True, "A_log": torch.zeros(3)}, {}),
        ("cp_context", {}, {"layout": "zigzag"}),
        ("cp_context", {}, {"pre_num_ranks_dev": torch.zeros(1)}),
        ("cp_context", {}, {"cu_seqlens_cpu": torch.tensor([0, SHARE + 1])}),
        ("cp_context", {}, {"cu_seqlens": None}),
    ],
)
def test_refusals_name_the_argument(name, keywords, fields):
    context = SimpleNamespace(**vars(context_of([SHARE], 0)) | fields)
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        fla.chunk_gdn(**make_inputs("gdn", SHARE)[0] | keywords, cp_context=context)


@pytest.mark.parametrize("lengths", PACKINGS)
def test_these_contexts_are_flas(lengths):
    module = pytest.importorskip("fla.ops.cp.context", reason="FLA 0.6 is not installed")
    for rank in range(RANKS):
        theirs = module.get_cp_cu_seqlens(offsets(lengths), world_size=RANKS, rank=rank)
        for name, value in vars(context_of(lengths, rank)).items():
            their = getattr(theirs, name)
            assert their.tolist() == value.tolist() if torch.is_tensor(value) else their == value
