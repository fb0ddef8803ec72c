"""Fills the gaps of Triton's interpreter that the engines' kernels meet."""

import sys
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_dot = InterpreterBuilder.create_dot


class _Counter(int):
    """The interpreter's loops count in plain integers, which kernels cast."""

    def to(self, _):
        return self


def _late(name):
    return lambda x: getattr(tl, name)(x)


def _widened(operand):
    """It holds bfloat16 as integers, and would multiply those."""
    if operand.dtype.scalar != tl.bfloat16:
        return operand
    return TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def prepare(*module_markers):
    """For the loaded modules whose names hold one of the markers."""
    Autotuner.prune_configs = lambda self, _: self.configs[:1]
    Autotuner._bench = lambda *_, **__: [0.0] * 3
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: _dot(
        self, _widened(a), _widened(b), *rest
    )
    for name, module in list(sys.modules.items()):
        if any(marker in name for marker in module_markers):
            # It swaps the functions of `tl` for each launch, so aliases of them go stale.
            for function in {"exp", "exp2", "log", "log2"} & vars(module).keys():
                setattr(module, function, _late(function))
            if "libdevice" in vars(module):  # it has none
                module.libdevice = SimpleNamespace(exp=_late("exp"), log=_late("log"))
            if name.endswith("chunk_delta_h"):
                module.range = lambda *bounds: map(_Counter, range(*bounds))
