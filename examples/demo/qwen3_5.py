"""Runs transformers' Qwen3.5 on a prompt, plain and patched, and compares logits and speed.

Exits with an error if the logits differ by more than rounding explains.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import deltarule
from deltarule.compat.transformers import explain, patch

PROMPT = (
    "A linear-attention layer keeps a state of fixed size, where softmax attention keeps a cache "
    "that grows with every token. The delta rule improves on it because"
)
# The largest relative error in any step's logits. In bfloat16, both models round in every layer,
# which puts the seeded ones about 3e-2 apart. A lost state puts them more than 1 apart.
BOUND = {torch.float32: 1e-4, torch.bfloat16: 1e-1}


@dataclass
class Generation:
    tokens: list[int]
    logits: torch.Tensor  # one row for each generated token
    seconds: list[float]  # the prefill, then each decode step


def seeded_model() -> Any:
    """One period of Qwen3.5-0.8B's layers, over a vocabulary of bytes."""
    config = transformers.Qwen3_5TextConfig(
        vocab_size=256,
        num_hidden_layers=4,
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(config)
    # The default weights forget within a token or two, which would hide a lost state.
    for layer in linear_layers(model):
        layer.A_log.uniform_(-1, 0)
        layer.dt_bias.uniform_(-5, -3)
        layer.conv1d.weight.normal_(0, 0.5)
    return model


def linear_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "head_k_dim")]


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def generate(
    model: Any, prompt: list[int], count: int, follow: list[int] | None = None, forget: bool = False
) -> Generation:
    """Greedy tokens from a prefill and cached decode steps. `follow` is fed in place of them.

    `forget` zeroes the recurrent states after each step, to show how much they matter.
    """
    cache, fed = transformers.DynamicCache(config=model.config), prompt
    tokens, logits, seconds = [], [], []
    for step in range(count):
        ids = torch.tensor([fed], device=model.device)
        start = now(model.device)
        # The cache goes by position, since releases of transformers differ in its name.
        result = model(ids, None, None, cache, use_cache=True, logits_to_keep=1)
        seconds.append(now(model.device) - start)
        for layer in linear_layers(model) if forget else ():
            cache.layers[layer.layer_idx].recurrent_states[0].zero_()
        logits.append(result.logits[0, -1].float())
        tokens.append(int(logits[-1].argmax()))
        fed = [(follow or tokens)[step]]
    return Generation(tokens, torch.stack(logits), seconds)


@contextlib.contextmanager
def stopwatch_on(layer: torch.nn.Module, device: torch.device) -> Iterator[list[float]]:
    seconds: list[float] = []
    with (
        layer.register_forward_pre_hook(lambda *_: seconds.append(-now(device))),
        layer.register_forward_hook(lambda *_: seconds.append(seconds.pop() + now(device))),
    ):
        yield seconds


def measure(model: Any, prompt: list[int], count: int, repeats: int, name: str) -> dict[str, float]:
    """Median seconds. The layer has runs of its own, since timing it stalls a GPU."""
    runs: dict[str, list[list[float]]] = {"layer": [], "model": []}
    for repeat in range(repeats):
        print(f"\r  timing {name}: {repeat + 1}/{repeats}", end="", file=sys.stderr, flush=True)
        with stopwatch_on(linear_layers(model)[0], model.device) as seconds:
            generate(model, prompt, count)
        runs["layer"].append(seconds)
        runs["model"].append(generate(model, prompt, count).seconds)
    print(file=sys.stderr)
    medians = {}
    for part, times in runs.items():
        medians[f"{part}, prefill"] = statistics.median(run[0] for run in times)
        medians[f"{part}, decode"] = statistics.median(step for run in times for step in run[1:])
    return medians


def kernel_for(layer: Any, tokens: int) -> str:
    weight = layer.conv1d.weight
    q = weight.new_empty(1, tokens, layer.num_k_heads, layer.head_k_dim)
    v = weight.new_empty(1, tokens, layer.num_v_heads, layer.head_v_dim)
    gate = weight.new_empty(1, tokens, layer.num_v_heads)
    whole_layer = {"conv_weight": weight.squeeze(1), "norm_gate": v, "l2_norm": True}
    return deltarule.plan(q, q, v, gate, gate, output_final_state=True, **whole_layer).kernel


def parse_arguments(command_line: list[str] | None) -> argparse.Namespace:
    has_gpu = torch.cuda.is_available() and deltarule.supports("sm80")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Qwen3.5 checkpoint: a hub name or a folder")
    parser.add_argument("--device", type=torch.device, default="cuda" if has_gpu else "cpu")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument(
        "--prompt-tokens",
        type=int,
        help="repeat the prompt to this length (with seeded weights: 8192 on a GPU, else 512)",
    )
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3, help="timed runs")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="by default bfloat16 only on a GPU"
    )
    arguments = parser.parse_args(command_line)
    if arguments.new_tokens < 2 or not arguments.prompt or (arguments.prompt_tokens or 0) < 0:
        parser.error("expected a prompt, and at least two new tokens")
    if arguments.repeats < 1:
        parser.error("expected at least one repeat")
    return arguments


def load(arguments: argparse.Namespace) -> tuple[Any, Any, list[int]]:
    """The model, its tokenizer if it has one, and the prompt's tokens."""
    on_gpu = arguments.device.type == "cuda"
    dtype = getattr(torch, arguments.dtype or ("bfloat16" if on_gpu else "float32"))
    if arguments.model:
        print(f"Model: {arguments.model}")
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
            model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot load {arguments.model}: {error}")
        prompt = tokenizer.encode(arguments.prompt)
        length = arguments.prompt_tokens or len(prompt)
    else:
        print("Model: four layers at Qwen3.5-0.8B's sizes, with seeded weights (not trained).")
        print("       `make demo MODEL=Qwen/Qwen3.5-0.8B` runs a real checkpoint.")
        model, tokenizer, prompt = seeded_model().to(dtype), None, list(arguments.prompt.encode())
        length = arguments.prompt_tokens or (8192 if on_gpu else 512)
    return model.to(arguments.device).eval(), tokenizer, (prompt * length)[-length:]


def errors_of(run: Generation, plain: Generation) -> dict[str, float]:
    """The relative error of the logits in the prefill, and in the worst decode step."""
    errors = (run.logits - plain.logits).norm(dim=1) / plain.logits.norm(dim=1)
    return {"prefill": float(errors[0]), "decode": float(errors[1:].max())}


def print_routes(model: Any, prompt_tokens: int) -> None:
    for route, count in collections.Counter(explain(model).values()).items():
        print(f"Layers:  {count} {route.way}{route.reason and ': '}{route.reason}")
    prefill, decode = (kernel_for(linear_layers(model)[0], n) for n in (prompt_tokens, 1))
    print(f"Kernels: {prefill} (prefill), {decode} (decode)")


def print_times(plain: dict[str, float], patched: dict[str, float]) -> None:
    print(f"\n{'':16}{'plain ms':>10}{'patched ms':>12}{'speed-up':>10}")
    for name, before in plain.items():
        after = patched[name]
        print(f"{name:16}{before * 1e3:10.2f}{after * 1e3:12.2f}{before / after:9.1f}x")


@torch.no_grad()
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # or float32 would not be float32
def main(command_line: list[str] | None = None) -> None:
    arguments = parse_arguments(command_line)
    transformers.logging.set_verbosity_error()
    model, tokenizer, prompt = load(arguments)
    if not linear_layers(model):
        sys.exit(f"{arguments.model} has no Gated DeltaNet layer")
    count, bound = arguments.new_tokens, BOUND[model.dtype]
    baseline = "FLA" if importlib.util.find_spec("fla") else "its PyTorch code"
    print(f"Run:   {model.device}, {model.dtype}; {len(prompt)} prompt tokens, {count} new ones")
    print(f"Plain: transformers {transformers.__version__} with {baseline}", flush=True)

    plain = generate(model, prompt, count)
    forgetful = generate(model, prompt, count, follow=plain.tokens, forget=True)
    plain_seconds = measure(model, prompt, count, arguments.repeats, "plain")
    patch(model)
    patched = generate(model, prompt, count, follow=plain.tokens)
    patched_seconds = measure(model, prompt, count, arguments.repeats, "patched")

    print()
    print_routes(model, len(prompt))
    print_times(plain_seconds, patched_seconds)
    errors = errors_of(patched, plain)
    print(f"\nRelative error of the logits (at most {bound:.0e} passes)")
    for name, error in errors.items():
        print(f"  {name:8}{error:.1e}")
    print(f"  A decode that lost its state would give {errors_of(forgetful, plain)['decode']:.1e}.")
    if failed := [name for name, error in errors.items() if not error <= bound]:  # NaN fails too
        sys.exit(f"FAILED: the logits of {' and '.join(failed)} differ")
    print("PASSED: the patched model gives the plain model's logits.")
    if tokenizer is not None:
        print(f"\n{arguments.prompt}", end="")
        print(tokenizer.decode(generate(model, prompt, count).tokens))


if __name__ == "__main__":
    main()
