"""Which kernels the GPU calls launch, and how a prefill splits their work."""

import contextlib
import enum
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch

from deltarule import _native

launched_so_far = set()


class Split(enum.IntFlag):
    VALUES = 1
    STREAM_K = 2
    OUTPUTS = 4
    SEGMENTS = 8
    TOKEN_LOOP = 16
    WINDOWS = 32
    RERUN = 64


@dataclass
class Trace:
    kernels: list = field(default_factory=list)
    splits: Split = Split(0)  # noqa: RUF009

    def launched(self, name):
        return sum(name in kernel for kernel in self.kernels)


def take_launches():
    kernels = _native.take_launches()
    launched_so_far.update(kernels)
    return kernels


@contextlib.contextmanager
def traced():
    """Gives a Trace, which is filled at the end of the block."""
    trace, word = Trace(), torch.zeros(1, dtype=torch.int32, device="cuda")
    take_launches()
    _native.start_trace(word.data_ptr())
    try:
        yield trace
    finally:
        _native.start_trace(0)
    trace.kernels, trace.splits = take_launches(), Split(word.item())


def compiled_kernels():
    """The extension registers each of its kernels with the CUDA runtime, by its mangled name."""
    names = re.findall(
        rb"\0(_ZN9deltarule6detail3gpu\w+)(?=\0)", Path(_native.__file__).read_bytes()
    )
    return {name.decode() for name in names}
