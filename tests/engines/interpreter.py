"""Fills the gaps of Triton's interpreter that the engines' kernels meet."""

import sys

import triton.language as tl
from triton.runtime.autotuner import Autotuner


class _Counter(int):
    """The interpreter's loops count in plain integers, which kernels cast."""

    def to(self, _):
        return self


def _late(name):
    return lambda x: getattr(tl, name)(x)


def prepare(*module_markers):
    """For the loaded modules whose names hold one of the markers."""
    Autotuner.prune_configs = lambda self, _: self.configs[:1]
    Autotuner._bench = lambda *_, **__: [0.0] * 3
    for name, module in list(sys.modules.items()):
        if any(marker in name for marker in module_markers):
            # It swaps the functions of `tl` for each launch, so aliases of them go stale.
            for function in {"exp", "exp2", "log", "log2"} & vars(module).keys():
                setattr(module, function, _late(function))
            if name.endswith("chunk_delta_h"):
                module.range = lambda *bounds: map(_Counter, range(*bounds))
