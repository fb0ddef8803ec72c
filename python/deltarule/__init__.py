"""The gated delta rule (DeltaNet, Gated DeltaNet, KDA, GDN-2) on CPUs and NVIDIA GPUs."""

# _arrays imports PyTorch before _native loads, so that both use PyTorch's OpenMP runtime.
from deltarule import _arrays, _native  # noqa: F401
from deltarule._api import Fault, Plan, gated_delta_rule, plan, supports
from deltarule._layer import Layer
from deltarule._log import flush_log, new_log
from deltarule._options import Options

__version__ = _native.version()
__all__ = [
    "Fault",
    "Layer",
    "Options",
    "Plan",
    "flush_log",
    "gated_delta_rule",
    "new_log",
    "plan",
    "supports",
]
