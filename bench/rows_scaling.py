"""How prefill scales with the length and with the number of heads."""

from __future__ import annotations

from bench.row import Row
from bench.rows_forward import KIMI, QWEN

# These compile anew for each head count, which would take the sweep an hour.
_SPECIALISED_PEERS = ("FLA", "FlashQLA")


def sweep(variant: str) -> list[Row]:
    """Lengths and head counts on and off the powers of two, where a planner could have a cliff."""
    lengths = (16, 64, 65, 128, 300, 512, 800, 1024, 1500, 2048, 3000, 4096, 6000, 8192, 12000,
               16384, 24000, 32768)  # fmt: skip
    heads = (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 33, 34, 40, 44, 48, 64, 66, 67, 80, 96, 128, 132,
             133, 160, 200)  # fmt: skip
    usual = QWEN if variant == "gdn" else KIMI
    return [
        *(Row(f"{variant} by length", variant, usual, (tokens,)) for tokens in lengths),
        *(
            Row(f"{variant} by heads", variant, (n, n), (4096,), without_peers=_SPECIALISED_PEERS)
            for n in heads
        ),
    ]


ROWS = [
    *(Row("long", "gdn", QWEN, (tokens,)) for tokens in (32768, 327680)),
    *sweep("gdn"),
    *sweep("kda"),
]
