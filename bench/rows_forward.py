"""The forward rows, and the sweep between them."""

from __future__ import annotations

import itertools

import torch

from bench.row import Row

_QWEN, _KIMI = (16, 32), (32, 32)
_RAGGED = (4000, 1, 1789, 63, 2, 911, 129, 3127, 17, 450, 64, 2311, 5, 1024, 257, 2234)


def _prefill() -> list[Row]:
    targets = [
        ("gdn", _QWEN, 1, 512, 22),
        ("gdn", _QWEN, 1, 2048, 55),
        ("gdn", _QWEN, 1, 8192, 160),
        ("gdn", _QWEN, 1, 32768, 580),
        ("gdn", _QWEN, 8, 1024, 100),
        ("gdn", _QWEN, 8, 4096, 340),
        ("gdn", _QWEN, 64, 128, 185),
        ("gdn", (16, 64), 1, 8192, 200),
        ("gdn", (2, 8), 1, 32768, 180),
        ("kda", _KIMI, 1, 8192, 300),
        ("kda", _KIMI, 8, 1024, 260),
        ("kda", (96, 96), 1, 8192, 750),
        ("gdn2", _KIMI, 1, 8192, 350),
        ("gdn2", _KIMI, 8, 1024, 330),
    ]
    return [
        *(Row("prefill", name, heads, (t,) * n, us) for name, heads, n, t, us in targets),
        *(
            Row("prefill", "gdn", _QWEN, (tokens,) * count, target, torch.float32)
            for count, tokens, target in ((1, 512, 90), (1, 8192, 1000), (8, 1024, 700))
        ),
        Row("prefill", "gdn", _QWEN, _RAGGED),
        Row("prefill", "gdn", _QWEN, (8192,), dtype=torch.float16),
        Row("prefill", "gdn", (30, 30), (8192,), dims=(96, 192)),
        *(
            Row("sizes", "gdn", _QWEN, (8192,), dims=dims)
            for dims in ((64, 64), (128, 256), (256, 256))
        ),
    ]


def _decode() -> list[Row]:
    targets = {1: 3.2, 8: 12.5, 64: 94, 256: 368}
    variants = (("gdn", _QWEN, 1.0), ("kda", _KIMI, 1.05), ("gdn2", _KIMI, 1.05))
    layouts = ("kv", "vk")
    return [
        *(
            Row("decode", variant, heads, (1,) * count, targets[count] * slack, layout=layout)
            for (variant, heads, slack), count, layout in itertools.product(
                variants, targets, layouts
            )
        ),
        *(Row("decode", "gdn", _QWEN, (4,) * 64, 102, layout=layout) for layout in layouts),
        Row("host", "gdn", _QWEN, (1,), 15, timing="host"),
        Row("host", "gdn", _QWEN, (1,), 15, timing="host", in_place=True, note="in place"),
    ]


def _cpu() -> list[Row]:
    def row(variant: str, tokens: int, **changes: object) -> Row:
        common = {"dtype": torch.float32, "device": "cpu", "timing": "eager", "in_place": True}
        return Row("cpu", variant, _QWEN, (tokens,), **common | changes)  # type: ignore[arg-type]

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


def sweep(variant: str) -> list[Row]:
    """Lengths and head counts on and off the powers of two, where a planner could have a cliff."""
    lengths = (16, 64, 65, 128, 300, 512, 800, 1024, 1500, 2048, 3000, 4096, 6000, 8192, 12000,
               16384, 24000, 32768)  # fmt: skip
    heads = (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 33, 34, 40, 44, 48, 64, 66, 67, 80, 96, 128, 132,
             133, 160, 200)  # fmt: skip
    return [
        *(Row(f"{variant} by length", variant, _KIMI, (tokens,)) for tokens in lengths),
        *(Row(f"{variant} by heads", variant, (count, count), (4096,)) for count in heads),
    ]


ROWS = [*_prefill(), *_decode(), *_cpu()]
