"""Judges the jobs' results and prints them."""

import json
import re
import statistics

# Of a log-probability, by the model's type; bfloat16 has three bits fewer.
LARGEST_GAP = {"torch.float16": 0.02, "torch.bfloat16": 0.16}
# The control must exceed that, and the gap that was found by this factor.
CONTROL_FACTOR = 5


def gaps(plain, other):
    """Between log-probabilities, up to each request's first different token."""
    found = []
    for ours, theirs in zip(other, plain, strict=True):
        for at, token in enumerate(ours["tokens"]):
            left, right = ours["logprobs"][at], theirs["logprobs"][at]
            found += [abs(left[key] - right[key]) for key in left.keys() & right.keys()]
            if token != theirs["tokens"][at]:
                break
    return found


def _proof(job, result, plain, log):
    ours, control = (gaps(plain["requests"], result[key]) for key in ("requests", "control"))
    bound = LARGEST_GAP[result["dtype"]]
    cached = sum(request["cached"] for request in result["requests"])
    options = job["options"]
    demands = {
        "the gap is small": all(gap < bound for gap in ours),
        "the control fails": max(control) > max(bound, CONTROL_FACTOR * max(ours)),
        "every layer is taken": re.search(r"deltarule took ([1-9]\d*) of \1 ", log),
        "the plain engine leaves the library unloaded": not plain["loaded"],
        "a prefix is reused": cached or not options.get("enable_prefix_caching", True),
        "drafts are accepted": result["accepted"] or "speculative_config" not in options,
    }
    for kind in job["steps"]:
        demands[f"a step has {kind}"] = any(kind in step for step in result["steps"])
    lines = [
        f"{len(ours)} log-probabilities: mean gap {statistics.mean(ours):.4f}, "
        f"largest {max(ours):.4f}; the control's largest {max(control):.4f}",
        f"{cached} cached tokens, {result['accepted']} accepted drafts, calls {result['steps']}",
    ]
    return lines, [demand for demand, holds in demands.items() if not holds]


def _layer_times(_, result, *__):
    lines = []
    for row, times in result.items():
        theirs, ours = times["vllm"], times["ours"]
        lines.append(
            f"{row:20} device {theirs['device']:7.1f} -> {ours['device']:7.1f} us "
            f"({theirs['device'] / ours['device']:.2f}x), "
            f"host {theirs['host']:5.0f} -> {ours['host']:4.0f} us"
        )
    return lines, []


def _model_times(_, result, plain, log):
    lines = [f"{row:35} {plain[row]:9.1f} -> {value:9.1f}" for row, value in result.items()]
    taken = re.search(r"deltarule took ([1-9]\d*) of \1 ", log)
    return lines, [] if taken else ["every layer is taken"]


def _sglang(_, result, *__):
    return result["lines"], result["unmet"]


_JUDGES = {
    "vllm_generate": _proof,
    "vllm_time_layer": _layer_times,
    "vllm_time_model": _model_times,
    "sglang_layers": _sglang,
}


def show(jobs, folder):
    """Whether every job passed."""
    paths = {name: folder / f"{name}.json" for name in jobs}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    passed = len(results) == len(jobs)
    for name, job in jobs.items():
        if name not in results:
            print(f"FAILED {name}: no result")
        elif job["switch"] and job.get("plain", name) in results:
            log = (folder / f"{name}.log").read_text(errors="replace")
            judge = _JUDGES[job["module"]]
            lines, unmet = judge(job, results[name], results.get(job.get("plain")), log)
            print(f"FAILED {name}: expected that {'; '.join(unmet)}" if unmet else f"ok {name}")
            print(*(f"    {line}" for line in lines), sep="\n")
            passed &= not unmet
    return passed
