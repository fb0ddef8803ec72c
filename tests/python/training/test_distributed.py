"""Context parallelism: real processes under Gloo, against the reference in one process."""

import datetime
import itertools
import os

import pytest
import torch
import torch.distributed as dist

from context_harness import check_contexts
from deltarule import distributed
from deltarule._options import DIFFERENTIABLE
from gradient_harness import assert_gradients_close, fuse, make_case, reference_gradients, widened
from harness import BF16, BOUND, F32, TOKEN_INPUTS, VARIANTS, reference, relative_error, to_device

SHAPE = {"heads": (1, 2), "dims": (24, 16)}
TOKENS = 200
CUTS = {2: [[0, 100, 200], [0, 0, 200]], 4: [[0, 50, 100, 150, 200], [0, 71, 71, 199, 200]]}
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


def weakened(case):
    if "a_log" in case:
        return case | {"a_log": case["a_log"] - 3}
    return case | {"g": case["g"] / 10} if "g" in case else case


def run_share(case, cuts, device, group=None, **keywords):
    """This rank's results and gradients, with zeros in place of the other ranks' tokens."""
    rows = slice(*cuts[dist.get_rank(group) :][:2])
    call = to_device(case, device)
    d_out, d_final_state = call.pop("d_out"), call.pop("d_final_state")
    leaves = {name: call[name].requires_grad_() for name in DIFFERENTIABLE if name in call}
    own = {name: call[name][:, rows] for name in TOKEN_INPUTS if name in call}
    out, final_state = distributed.gated_delta_rule(**call | own, group=group, **keywords)
    torch.autograd.backward([out, final_state], [d_out[:, rows], d_final_state])
    whole = torch.zeros_like(d_out)
    whole[:, rows] = out.detach()
    results = {"out": whole, "final_state": final_state.detach()}
    return {name: x.cpu() for name, x in (results | {n: x.grad for n, x in leaves.items()}).items()}


def summed(results, group=None):
    results = {name: x.double().contiguous() for name, x in results.items()}
    for tensor in results.values():
        dist.all_reduce(tensor, group=group)
    return results


def check_case(case, cuts, device, group=None, **keywords):
    actual = summed(run_share(case, cuts, device, group, **keywords), group)
    if dist.get_rank(group) != 0:
        return
    call = {name: x for name, x in case.items() if not name.startswith("d_")}
    bound = BOUND.get(case["q"].dtype, 1e-12)
    for name, expected in reference(call).items():
        assert relative_error(actual.pop(name), expected) <= bound, name
    assert_gradients_close(actual, reference_gradients(case), 2 * bound)


def check_nan_stays_in_its_sequence(cuts, device):
    case = make_case("gdn", F32, lengths=[70, 130], **SHAPE)
    case["v"][:, :70] = case["k"][:, :70] = float("nan")
    results = summed(run_share(case, cuts, device))
    assert results["out"][:, :70].isnan().all()
    assert all(results[name][:, 70:].isfinite().all() for name in ("out", "q", "k", "v", "g"))


def check_refusals(cuts):
    case = make_case("gdn", F32, lengths=[TOKENS], **SHAPE)
    for name, value in [
        ("cu_seqlens", torch.tensor([0, TOKENS + 1])),
        ("rank_tokens", [TOKENS]),
        ("initial_state", torch.zeros(2, 2, 24, 16)),
        ("read_slots", torch.tensor([0])),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            run_share(case | {name: value}, cuts, "cpu")


def run_rank(rank, ranks, device, meeting_file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{meeting_file}", timeout, ranks, rank)
    even, uneven = CUTS[ranks]
    for case in map(weakened, cases(device)):
        check_case(case, even, device)
        counts = [end - start for start, end in itertools.pairwise(uneven)]
        check_case(case, uneven, device, rank_tokens=counts)
    check_nan_stays_in_its_sequence(even, device)
    check_refusals(even)
    if ranks == 4:
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        check_case(weakened(next(cases(device))), CUTS[2][0], device, groups[rank % 2])
        check_contexts(rank, device)
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_together_equal_one_process(ranks, device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (ranks, device, tmp_path / "meeting"), ranks)
