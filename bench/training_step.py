"""The time and the peak memory of one training step of a whole model, plain and patched.

The model has Qwen3.5-0.8B's sizes and seeded bf16 weights. The plain one runs whatever transformers
finds installed, FLA among it. A step is the forward, the loss, the backward and AdamW.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import time
from typing import Any

import torch
import transformers

from deltarule.compat.transformers import patch

_STEPS = 5  # the first two warm up


def seeded_model(options: argparse.Namespace) -> Any:
    config = transformers.Qwen3_5TextConfig(
        vocab_size=options.vocabulary,
        num_hidden_layers=options.layers,
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device(options.device):
        return transformers.Qwen3_5ForCausalLM(config).to(torch.bfloat16).train()


def measure(model: Any, options: argparse.Namespace) -> tuple[float, float, list[float]]:
    """Milliseconds a step, peak GB on a GPU, and each step's loss."""
    on_gpu = options.device != "cpu"
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(options.vocabulary, (1, options.tokens), generator=generator)
    tokens = tokens.to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=on_gpu)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times, losses = [], []
    for _ in range(_STEPS):
        start = time.perf_counter()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the GPU
        times.append(1e3 * (time.perf_counter() - start))
    peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else float("nan")
    return statistics.median(times[2:]), peak, losses


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.training_step", description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--vocabulary", type=int, default=248320)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if min(options.tokens, options.layers, options.vocabulary) < 2:
        parser.error("expected at least 2 tokens, 2 layers and a vocabulary of 2")

    found = [name for name in ("fla", "causal_conv1d") if importlib.util.find_spec(name)]
    print("| Model | A step, ms | Peak GB | First loss | Last loss |\n|---|--:|--:|--:|--:|")
    for name in (f"Plain, with {' and '.join(found) or 'PyTorch alone'}", "Patched"):
        model = seeded_model(options)
        if name == "Patched":
            patch(model)
        step, peak, losses = measure(model, options)
        print(
            f"| {name} | {step:.1f} | {peak:.1f} | {losses[0]:.3f} | {losses[-1]:.3f} |", flush=True
        )
        del model


if __name__ == "__main__":
    main()
