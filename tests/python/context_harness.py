"""Calls with FLA's `cp_context`, against a float64 loop over the whole batch."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from deltarule.compat import fla
from harness import BF16, BOUND, F32, TOKEN_INPUTS, make_call, offsets, relative_error, to_device
from token_loop import token_loop

RANKS, SHARE = 4, 9
SHAPE = {"heads": (1, 2), "dims": (8, 12), "state": False}
PACKINGS = [[36], [5, 0, 26, 5], [9, 27], [3, 15, 2, 16], [9, 9, 18]]
FUNCTIONS = {
    "gdn": fla.chunk_gated_delta_rule,
    "kda": fla.chunk_kda,
    "gdn2": fla.chunk_gdn2,
    "product": fla.chunk_gated_delta_product,
}


def context_of(lengths, rank):
    """The fields of FLA's context, for equal shares."""
    begin, end = rank * SHARE, (rank + 1) * SHARE
    bounds = offsets(lengths).tolist()
    own = torch.tensor(sorted({min(max(bound, begin), end) - begin for bound in bounds}))
    return SimpleNamespace(
        group=None,
        layout="contiguous",
        cu_seqlens=own,
        cu_seqlens_cpu=own,
        pre_num_ranks=rank - max(bound for bound in bounds if bound <= begin) // SHARE,
        post_num_ranks=(min(bound for bound in bounds if bound >= end) - 1) // SHARE - rank,
        pre_num_ranks_dev=None,
        post_num_ranks_dev=None,
    )


def make_inputs(variant, tokens):
    """The per-token inputs, and the keywords that the function and the loop both take."""
    call = make_call("gdn" if variant == "product" else variant, F32, tokens=tokens, **SHAPE)
    keywords = {"scale": 0.5}
    if variant == "product":
        steps = make_call("gdn", F32, tokens=2 * tokens, seed=1, **SHAPE)
        call |= {name: steps[name] for name in ("k", "v", "beta")}
        keywords["num_householder"] = 2
    return {name: call[name] for name in TOKEN_INPUTS if name in call}, keywords


def check_rank(variant, lengths, rank, device):
    inputs, keywords = make_inputs(variant, RANKS * SHARE)
    wide = [x.double().requires_grad_() for x in inputs.values()]
    right, _ = token_loop(*wide, cu_seqlens=offsets(lengths), l2_norm=True, **keywords)
    d_out = torch.randn(right.shape, generator=torch.Generator().manual_seed(2))
    right = right, *torch.autograd.grad(right, wide, d_out.double())

    own = [x.chunk(RANKS, 1)[rank].requires_grad_() for x in to_device(inputs, device).values()]
    keywords |= {"cp_context": context_of(lengths, rank), "cu_seqlens": offsets(lengths)}
    keywords |= {} if variant == "product" else {"state_v_first": True}
    with torch.autocast(device, BF16):
        out, state = FUNCTIONS[variant](*own, use_qk_l2norm_in_kernel=True, **keywords)
    gradients = torch.autograd.grad(out, own, d_out.chunk(RANKS, 1)[rank].to(device))
    errors = [
        relative_error(actual, expected.chunk(RANKS, 1)[rank])
        for actual, expected in zip((out, *gradients), right, strict=True)
    ]
    assert state is None and errors[0] <= BOUND[F32] and max(errors) <= 2 * BOUND[F32]


def check_contexts(rank, device):
    """For each process of a group of RANKS."""
    for variant, lengths in itertools.product(FUNCTIONS, PACKINGS):
        check_rank(variant, lengths, rank, device)
    context = context_of([36], rank)
    context.post_num_ranks += 1
    with pytest.raises(ValueError, match=r"^cp_context: expected neighbours"):
        fla.chunk_gdn(**make_inputs("gdn", SHARE)[0], cp_context=context)
