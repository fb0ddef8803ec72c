"""Which layers the library can take in any engine, and the line that tells the user."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from deltarule import supports
from deltarule.engines._tokens import Heads

# DELTARULE_MAX_HEAD_DIM and DELTARULE_MAX_CONV_WIDTH.
_LARGEST_HEAD = 512
_WIDEST_CONVOLUTION = 4


def device_obstacle(device_type: str) -> str | None:
    """Why layers on this device must stay with the engine, or None."""
    if device_type != "cuda" or torch.version.cuda is None:  # ROCm's devices have that name too
        return "the device is not an NVIDIA GPU"
    if not supports("sm80", torch.cuda.current_device()):
        return "this build of deltarule has no kernels for the GPU"
    return None


def layer_obstacle(heads: Heads, conv_width: int, conv_activation: str | None) -> str | None:
    """Why such a layer must stay with the engine, or None."""
    if max(heads.key_dim, heads.value_dim) > _LARGEST_HEAD:
        return f"a head has more than {_LARGEST_HEAD} channels"
    if not 2 <= conv_width <= _WIDEST_CONVOLUTION:
        return f"the convolution has width {conv_width}"
    if conv_activation not in ("silu", "swish"):
        return f"the convolution's activation is {conv_activation}"
    return None


def summary(engine: str, obstacles: Sequence[str | None]) -> str:
    """`obstacles` has an entry for each delta-rule layer: None if it was taken."""
    counts = Counter(obstacles)
    parts = [f"deltarule took {counts.pop(None, 0)} of {len(obstacles)} delta-rule layers"]
    parts += [f"{engine} keeps {count} because {reason}" for reason, count in counts.items()]
    return "; ".join(parts)
