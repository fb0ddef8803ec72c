"""Runs transformers' Qwen3.5 on a prompt, plain and patched, and compares results and speed."""

from __future__ import annotations

import argparse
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
from deltarule.compat.transformers import patch

PROMPT = (
    "A linear-attention layer keeps a state of fixed size, where softmax attention keeps a cache "
    "that grows with every token. The delta rule improves on it because"
)
REPEATS = 3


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
    return transformers.Qwen3_5ForCausalLM(config)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def generate(model: Any, prompt: list[int], count: int, follow: list[int] | None) -> Generation:
    """Greedy tokens from a prefill and cached decode steps. `follow` is fed in place of them."""
    cache, fed = None, prompt
    tokens, logits, seconds = [], [], []
    for step in range(count):
        ids = torch.tensor([fed], device=model.device)
        start = now(model.device)
        result = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        seconds.append(now(model.device) - start)
        cache = result.past_key_values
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


def measure(model: Any, layer: Any, prompt: list[int], count: int, name: str) -> dict[str, float]:
    """Median seconds. The layer has runs of its own, since timing it stalls a GPU."""
    runs: dict[str, list[list[float]]] = {"layer": [], "model": []}
    for repeat in range(REPEATS):
        print(f"\r  timing {name}: {repeat + 1}/{REPEATS}", end="", file=sys.stderr, flush=True)
        with stopwatch_on(layer, model.device) as seconds:
            generate(model, prompt, count, None)
        runs["layer"].append(seconds)
        runs["model"].append(generate(model, prompt, count, None).seconds)
    print(file=sys.stderr)
    medians = {}
    for part, times in runs.items():
        medians[f"{part}, prefill"] = statistics.median(run[0] for run in times)
        medians[f"{part}, decode"] = statistics.median(step for run in times for step in run[1:])
    return medians


def kernel_for(layer: Any, tokens: int) -> str:
    weight = layer.out_proj.weight
    q = weight.new_empty(1, tokens, layer.num_k_heads, layer.head_k_dim)
    v = weight.new_empty(1, tokens, layer.num_v_heads, layer.head_v_dim)
    gate = weight.new_empty(1, tokens, layer.num_v_heads)
    return deltarule.plan(q, q, v, gate.float(), gate, l2_norm=True, output_final_state=True).kernel


def parse_arguments() -> argparse.Namespace:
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
    arguments = parser.parse_args()
    if arguments.new_tokens < 2 or not arguments.prompt or (arguments.prompt_tokens or 0) < 0:
        parser.error("expected a prompt, and at least two new tokens")
    return arguments


def load(arguments: argparse.Namespace) -> tuple[Any, Any, list[int]]:
    """The model, its tokenizer if it has one, and the prompt's tokens."""
    on_gpu = arguments.device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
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


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    model, tokenizer, prompt = load(arguments)
    layer = next((module for module in model.modules() if hasattr(module, "head_k_dim")), None)
    if layer is None:
        sys.exit(f"{arguments.model} has no Gated DeltaNet layer")
    count = arguments.new_tokens
    baseline = "FLA" if importlib.util.find_spec("fla") else "transformers' PyTorch code"
    print(f"Run:   {model.device}, {model.dtype}; {len(prompt)} prompt tokens, {count} new ones")
    print(f"Plain: {baseline}", flush=True)

    plain = generate(model, prompt, count, None)
    plain_seconds = measure(model, layer, prompt, count, "plain")
    layers = patch(model)
    patched = generate(model, prompt, count, follow=plain.tokens)
    patched_seconds = measure(model, layer, prompt, count, "patched")

    print(f"\nPatched {layers} layers.")
    print(f"Kernels: {kernel_for(layer, len(prompt))} (prefill), {kernel_for(layer, 1)} (decode)")
    difference, size = (patched.logits - plain.logits).abs().max(), plain.logits.abs().max()
    print(f"Largest logit difference: {difference:.1e} (the largest logit is {size:.1f})")
    agreeing = sum(a == b for a, b in zip(plain.tokens, patched.tokens, strict=True))
    print(f"Greedy tokens that agree: {agreeing} of {count}\n")
    print(f"{'':16}{'plain ms':>10}{'patched ms':>12}{'speed-up':>10}")
    for name, before in plain_seconds.items():
        after = patched_seconds[name]
        print(f"{name:16}{before * 1e3:10.2f}{after * 1e3:12.2f}{before / after:9.1f}x")
    if tokenizer is not None:
        print(f"\n{arguments.prompt}", end="")
        print(tokenizer.decode(generate(model, prompt, count, None).tokens))


if __name__ == "__main__":
    main()
