"""Context parallelism: real processes under Gloo and NCCL, against the reference in one process."""

import datetime
import itertools
import os

import pytest
import torch
import torch.distributed as dist

from context_harness import check_contexts
from deltarule import distributed
from deltarule._options import DIFFERENTIABLE
from gradient_harness import (
    assert_gradients_close,
    fuse,
    make_case,
    reference_gradients,
    widened,
    with_result_gradients,
)
from harness import (
    BF16,
    BOUND,
    CUDA,
    F32,
    TOKEN_INPUTS,
    VARIANTS,
    on,
    reference,
    relative_error,
    to_device,
)
from layer_gradient_harness import RESULT_GRADIENTS, expected_gradients, with_start
from layer_harness import assert_matches, expected_layer, make_layer, without

SHAPE = {"heads": (1, 2), "dims": (24, 16)}
TOKENS = 200
CUTS = {2: [[0, 100, 200], [0, 0, 200]], 4: [[0, 50, 100, 150, 200], [0, 71, 71, 199, 200]]}
THIN_CUTS = {2: [0, 2, 200], 4: [0, 1, 2, 198, 200]}  # ranks that cannot fill a history
PACKINGS = [[200], [30, 0, 20, 149, 1, 0], [100, 100], [10, 130, 25]]


def cases(device):
    """With weak decay, so that a state lost between ranks would show."""
    torch.default_generator.manual_seed(0)
    for variant in VARIANTS:
        yield make_case(variant, F32, batch=2, tokens=TOKENS, **SHAPE)
        yield make_case(variant, BF16, tokens=TOKENS, heads=(1, 1), state=False)
    for variant, lengths in zip(VARIANTS, PACKINGS, strict=True):
        case = make_case(variant, F32, lengths=[*lengths, TOKENS - sum(lengths)], **SHAPE)
        case["cu_seqlens"] = case["cu_seqlens"][:-1]
        yield fuse(case | {name: case[name][:-1] for name in ("initial_state", "d_final_state")})
    yield make_case("kda", F32, lengths=PACKINGS[1], **SHAPE, state_layout="vk")
    if device == "cpu":
        yield widened(make_case("gdn2", lengths=PACKINGS[1], **SHAPE, algorithm="reference"))


def layer_cases(device):
    torch.default_generator.manual_seed(0)
    # A GPU's bf16 needs enough heads that a_log's gradient is not small by chance.
    heads = {"heads": (16, 32)} if device == "cuda" else {}
    for variant, dtype, shape, absent in [
        ("gdn", F32, {"batch": 2, "tokens": TOKENS}, ()),
        ("kda", F32, {"lengths": PACKINGS[1], "width": 3, "history": 2}, ()),
        ("gdn", F32, {"lengths": [69, 3, 128]}, ("initial_state",)),
        ("gdn", BF16, {"tokens": TOKENS, "dims": (128, 128), **heads}, ("conv_state",)),
        ("gdn2", BF16, {"tokens": TOKENS, **heads}, ("norm_gate", "norm_weight")),
        ("gdn", F32, {"tokens": TOKENS}, ("conv_weight", "conv_bias", "conv_state")),
    ]:
        case = without(with_result_gradients(make_layer(variant, dtype, **SHAPE | shape)), *absent)
        if "conv_state" in case:
            case["d_final_conv_state"] = torch.randn_like(case["conv_state"])
        yield case


def weakened(case):
    if "a_log" in case:
        return case | {"a_log": case["a_log"] - 3}
    return case | {"g": case["g"] / 10} if "g" in case else case


def run_share(case, cuts, device, group=None, **keywords):
    """This rank's results and gradients, with zeros in place of the other ranks' tokens."""
    rows = slice(*cuts[dist.get_rank(group) :][:2])
    call = to_device(case, device)
    d_out, *d_states = (call.pop(name) for name in RESULT_GRADIENTS if name in call)
    leaves = {name: call[name].requires_grad_() for name in DIFFERENTIABLE if name in call}
    own = {name: call[name][:, rows] for name in (*TOKEN_INPUTS, "norm_gate") if name in call}
    history = {"conv_state": call["conv_state"].clone()} if "conv_state" in call else {}
    out, final_state = distributed.gated_delta_rule(**call | own | history, group=group, **keywords)
    states = {"final_state": final_state} | ({"history": history["conv_state"]} if history else {})
    torch.autograd.backward([out, *states.values()], [d_out[:, rows], *d_states])
    whole = torch.zeros_like(d_out)
    whole[:, rows] = out.detach()
    results = {"out": whole} | {name: x.detach() for name, x in states.items()}
    return {name: x.cpu() for name, x in (results | {n: x.grad for n, x in leaves.items()}).items()}


def summed(results, group=None):
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    results = {name: x.to(device, torch.float64).contiguous() for name, x in results.items()}
    for tensor in results.values():
        dist.all_reduce(tensor, group=group)
    return {name: x.cpu() for name, x in results.items()}


def check_case(case, cuts, device, group=None, **keywords):
    actual = summed(run_share(case, cuts, device, group, **keywords), group)
    if dist.get_rank(group) != 0:
        return
    call = {name: x for name, x in case.items() if not name.startswith("d_")}
    bound = BOUND.get(case["q"].dtype, 1e-12)
    for name, expected in reference(call).items():
        assert relative_error(actual.pop(name), expected) <= bound, name
    assert_gradients_close(actual, reference_gradients(case), 2 * bound)


def check_layer_case(case, cuts, device):
    actual = summed(run_share(case, cuts, device))
    if dist.get_rank() != 0:
        return
    results = {name: actual.pop(name) for name in ("out", "final_state")}
    results |= {"conv_state": actual.pop("history")} if "history" in actual else {}
    assert_matches(results, expected_layer(with_start(case)), case["q"].dtype)
    assert_gradients_close(actual, expected_gradients(case), 2 * BOUND[case["q"].dtype])


def check_nan_stays_in_its_sequence(cuts, device):
    case = make_case("gdn", F32, lengths=[70, 130], **SHAPE)
    case["v"][:, :70] = case["k"][:, :70] = float("nan")
    results = summed(run_share(case, cuts, device))
    assert results["out"][:, :70].isnan().all()
    assert all(results[name][:, 70:].isfinite().all() for name in ("out", "q", "k", "v", "g"))


def check_refusals(cuts, device):
    case = make_case("gdn", F32, lengths=[TOKENS], **SHAPE)
    for name, value in [
        ("cu_seqlens", torch.tensor([0, TOKENS + 1])),
        ("rank_tokens", [TOKENS]),
        ("initial_state", torch.zeros(2, 2, 24, 16)),
        ("read_slots", torch.tensor([0])),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            run_share(case | {name: value}, cuts, device)


def run_rank(rank, ranks, device, transport, meeting_file):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # NCCL lets ranks share a GPU only if it takes them for different hosts.
    os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    bound = {"device_id": torch.device("cuda", 0)} if transport == "nccl" else {}
    dist.init_process_group(transport, f"file://{meeting_file}", timeout, ranks, rank, **bound)
    even, uneven = CUTS[ranks]
    for case in map(weakened, cases(device)):
        check_case(case, even, device)
        counts = [end - start for start, end in itertools.pairwise(uneven)]
        check_case(case, uneven, device, rank_tokens=counts)
    for case, cuts in itertools.product(layer_cases(device), (even, uneven, THIN_CUTS[ranks])):
        check_layer_case(case, cuts, device)
    check_nan_stays_in_its_sequence(even, device)
    check_refusals(even, device)
    if ranks == 4:
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        check_case(weakened(next(cases(device))), CUTS[2][0], device, groups[rank % 2])
        check_contexts(rank, device)
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_together_equal_one_process(ranks, device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (ranks, device, "gloo", tmp_path / "meeting"), ranks)


@on([CUDA])
@pytest.mark.skipif(not dist.is_nccl_available(), reason="this PyTorch has no NCCL")
def test_under_nccl(backend, tmp_path):
    torch.multiprocessing.spawn(run_rank, (4, backend.device, "nccl", tmp_path / "meeting"), 4)
