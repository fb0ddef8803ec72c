"""Prefill and decode, on the GPU and on the CPU."""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch

from bench.row import Row

QWEN, KIMI = (16, 32), (32, 32)  # q/k and value heads
SIX_RAGGED = (5000, 37, 1900, 255, 700, 300)
_RAGGED = (4000, 1, 1789, 63, 2, 911, 129, 3127, 17, 450, 64, 2311, 5, 1024, 257, 2234)
_PACKING_COST = 5  # microseconds that a batch may lose by being packed


def _prefill() -> list[Row]:
    targets = [
        ("gdn", QWEN, 1, 512, 22),
        ("gdn", QWEN, 1, 2048, 55),
        ("gdn", QWEN, 1, 8192, 150),
        ("gdn", QWEN, 1, 32768, 580),
        ("gdn", QWEN, 8, 1024, 100),
        ("gdn", QWEN, 8, 4096, 340),
        ("gdn", QWEN, 64, 128, 185),
        ("gdn", (16, 64), 1, 8192, 200),
        ("kda", KIMI, 1, 8192, 300),
        ("kda", KIMI, 8, 1024, 205),
        ("kda", (96, 96), 1, 8192, 750),
        ("gdn2", KIMI, 1, 8192, 350),
        ("gdn2", KIMI, 8, 1024, 330),
    ]
    bfloat16 = [Row("prefill", name, heads, (t,) * n, us) for name, heads, n, t, us in targets]
    float32 = [
        Row("prefill", "gdn", QWEN, (tokens,) * count, target, torch.float32)
        for count, tokens, target in ((1, 512, 90), (1, 8192, 1000), (8, 1024, 700))
    ]
    return [
        *bfloat16,
        *float32,
        *(
            replace(row, group="packed", always_packed=True, target=target + _PACKING_COST)
            for row in bfloat16
            if len(row.lengths) > 1 and (target := row.target)
        ),
        *_other_shapes(),
        *_few_heads(),
        *(
            replace(row, group=f"{decay} decay", decay=decay)
            for decay, row in itertools.product(("zero", "strong"), bfloat16 + float32)
        ),
        *(
            replace(row, group="fused", fused=True, target=1.1 * target)
            for row in bfloat16 + _few_heads()
            if row.decay == "ordinary" and (target := row.target)
        ),
    ]


def _few_heads() -> list[Row]:
    """As tensor parallelism leaves them. Without decay they may take 1.4 times as long."""
    targets = [
        ("gdn", (4, 16), (8192,), 95),
        ("gdn", (4, 16), SIX_RAGGED, 100),
        ("gdn", (2, 8), (2048,), 35),
        ("gdn", (2, 8), (8192,), 65),
        ("gdn", (2, 8), SIX_RAGGED, 70),
        ("gdn", (2, 8), (32768,), 180),
        ("kda", (12, 12), (8192,), 170),
        ("kda", (12, 12), SIX_RAGGED, 180),
    ]
    return [
        Row("few heads", variant, heads, lengths, target * slack, decay=decay)
        for decay, slack in (("ordinary", 1.0), ("strong", 1.0), ("zero", 1.4))
        for variant, heads, lengths, target in targets
    ]


def _other_shapes() -> list[Row]:
    """These have no time as their target: it is half of FLA's."""
    variants = {"gdn": QWEN, "kda": KIMI, "gdn2": KIMI}
    return [
        *(Row("shapes", variant, heads, _RAGGED) for variant, heads in variants.items()),
        *(
            Row("shapes", variant, heads, (8192,), dtype=torch.float16)
            for variant, heads in variants.items()
        ),
        Row("shapes", "gdn", (30, 30), (8192,), dims=(96, 192)),
        *(
            Row("shapes", "gdn", QWEN, (8192,), dims=dims)
            for dims in ((64, 64), (128, 256), (256, 256))
        ),
        *(
            Row("shapes", variant, variants[variant], lengths, dims=(128, 64))
            for variant, lengths in itertools.product(("gdn", "kda"), ((8192,), (1024,) * 8))
        ),
    ]


def _decode() -> list[Row]:
    shapes = ((1, 1, 3.2), (8, 1, 12.5), (64, 1, 94), (256, 1, 368), (64, 4, 102))
    variants = (("gdn", QWEN, 1.0), ("kda", KIMI, 1.05), ("gdn2", KIMI, 1.05))
    return [
        *(
            Row("decode", variant, heads, (tokens,) * count, target * slack, layout=layout)
            for (variant, heads, slack), (count, tokens, target), layout in itertools.product(
                variants, shapes, ("kv", "vk")
            )
        ),
        Row("host", "gdn", QWEN, (1,), 15, timing="host"),
        Row("host", "gdn", QWEN, (1,), 15, timing="host", in_place=True, note="in place"),
    ]


def _cpu() -> list[Row]:
    def row(variant: str, tokens: int, **changes: object) -> Row:
        common = {"dtype": torch.float32, "device": "cpu", "timing": "eager", "in_place": True}
        return Row("cpu", variant, QWEN, (tokens,), **common | changes)  # type: ignore[arg-type]

    return [
        *(row("gdn", tokens) for tokens in (1, 512, 4096)),
        row("gdn", 1, timing="dram", note="state in DRAM"),
        *(row(variant, tokens) for variant in ("kda", "gdn2") for tokens in (1, 512)),
        *(row("gdn", tokens, layout="vk") for tokens in (1, 512)),
        *(
            row("gdn", n, dtype=dtype)
            for dtype in (torch.bfloat16, torch.float16)
            for n in (1, 512)
        ),
    ]


ROWS = [*_prefill(), *_decode(), *_cpu()]
