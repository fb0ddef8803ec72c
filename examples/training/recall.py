"""Trains a small Qwen3.5 on associative recall, plain and patched, and compares the loss curves.

A sequence lists pairs of a key and a value, and then asks for the keys again in another order.
Every layer is a linear-attention one, so only the delta rule's state can carry the answers.
"""

from __future__ import annotations

import argparse
import copy
import math
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tqdm import tqdm

from deltarule.compat.transformers import patch

KEYS = VALUES = 16
PAIRS = 8
BATCH = 32
WINDOW = 25  # steps whose losses are averaged
LEARNT = 0.95  # the share of right answers
CLOSE = 0.05  # the largest gap between the two curves, as a share of the loss of guessing


@dataclass
class Result:
    losses: list[float]
    accuracy: float
    seconds: float


def seeded_model(seed: int) -> Any:
    config = transformers.Qwen3_5TextConfig(
        vocab_size=KEYS + VALUES,
        num_hidden_layers=2,
        layer_types=["linear_attention"] * 2,
        hidden_size=64,
        intermediate_size=64,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=64,
        linear_value_head_dim=32,
        initializer_range=0.1,
    )
    torch.manual_seed(seed)
    model = transformers.Qwen3_5ForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # the default forgets nearly everything within a token
            parameter.data.fill_(-4)
    return model


def make_batch(size: int, generator: torch.Generator) -> torch.Tensor:
    """[size, 4 * PAIRS] tokens: key, value, key, value and so on."""
    keys = torch.rand(size, KEYS, generator=generator).argsort()[:, :PAIRS]
    values = KEYS + torch.randint(VALUES, (size, PAIRS), generator=generator)
    pairs = torch.stack([keys, values], dim=-1)
    order = torch.rand(size, PAIRS, 1, generator=generator).argsort(dim=1)
    return torch.cat([pairs, pairs.take_along_dim(order, dim=1)], dim=1).flatten(1)


def answer(model: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits after each key that is asked again, and the right values."""
    tokens = tokens.to(model.device)
    logits = model(tokens, use_cache=False).logits
    return logits[:, 2 * PAIRS :: 2].flatten(0, 1), tokens[:, 2 * PAIRS + 1 :: 2].flatten()


def train(name: str, model: Any, steps: int, seed: int) -> Result:
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    start = time.perf_counter()
    for _ in (bar := tqdm(range(steps), desc=f"{name:>7}")):
        loss = torch.nn.functional.cross_entropy(*answer(model, make_batch(BATCH, generator)))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        logits, values = answer(model.eval(), make_batch(8 * BATCH, generator))
    return Result(losses, (logits.argmax(-1) == values).float().mean().item(), seconds)


def report(plain: Result, patched: Result) -> bool:
    """Prints the curves, and returns whether they agree and both models learnt the task."""
    print(f"{'steps':>9}  {'plain':>7}  {'patched':>7}")
    gap = 0.0
    for first in range(0, len(plain.losses), WINDOW):
        windows = [result.losses[first : first + WINDOW] for result in (plain, patched)]
        means = [sum(window) / len(window) for window in windows]
        gap = max(gap, abs(means[0] - means[1]))
        print(f"{f'{first + 1}-{first + len(windows[0])}':>9}  {means[0]:7.4f}  {means[1]:7.4f}")
    print(f"{'accuracy':>9}  {plain.accuracy:7.1%}  {patched.accuracy:7.1%}")
    print(f"{'seconds':>9}  {plain.seconds:7.1f}  {patched.seconds:7.1f}")
    print(f"The curves differ by at most {gap:.1e}.")
    return gap <= CLOSE * math.log(VALUES) and min(plain.accuracy, patched.accuracy) >= LEARNT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps: expected at least 1, got {options.steps}")

    plain = seeded_model(options.seed).to(options.device)
    patched = copy.deepcopy(plain)
    patch(patched)
    models = {"plain": plain, "patched": patched}
    if report(*(train(name, model, options.steps, options.seed) for name, model in models.items())):
        return 0
    print("The curves disagree, or a model has not learnt the task.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
