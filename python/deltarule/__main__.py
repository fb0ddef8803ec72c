"""`python -m deltarule`: lists the devices and kernels, and checks each against the reference."""

from __future__ import annotations

import platform
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import deltarule
from deltarule import _arrays
from deltarule._options import Isa

_CPU_ISAS: tuple[Isa, ...] = ("baseline", "avx2", "avx512")
_CUDA_ISAS: tuple[Isa, ...] = ("sm80", "sm90")
_FLOAT16_BOUND = 1.5e-3


def _devices() -> Iterator[tuple[str, str, list[Isa]]]:
    """Each device, its description, and the instruction sets that this build can run on it."""
    yield "cpu", platform.machine(), [isa for isa in _CPU_ISAS if deltarule.supports(isa)]
    if _arrays.TORCH_TENSOR:
        import torch

        for index in range(torch.cuda.device_count()):
            isas = [isa for isa in _CUDA_ISAS if deltarule.supports(isa, index)]
            yield f"cuda:{index}", torch.cuda.get_device_name(index), isas


def _sample() -> list[Any]:
    random = np.random.default_rng(0)
    q, k, v = random.normal(size=(3, 1, 100, 2, 128))
    g, beta = random.uniform(size=(2, 1, 100, 2))
    return [array.astype(np.float16) for array in (q, k, v, -0.1 * g, beta)]


def _run(device: str, **options: Any) -> tuple[str, Any]:
    """The kernel that the sample gets, and its output."""
    inputs = _sample()
    if options["algorithm"] == "reference":
        inputs = [array.astype(np.float64) for array in inputs]
    if device != "cpu":
        import torch

        inputs = [torch.from_numpy(array).to(device) for array in inputs]
    out, _ = deltarule.gated_delta_rule(*inputs, l2_norm=True, **options)
    kernel = deltarule.plan(*inputs, l2_norm=True, **options).kernel
    return kernel, out if device == "cpu" else out.cpu().numpy()


def main() -> int:
    print(f"deltarule {deltarule.__version__}")
    _, expected = _run("cpu", algorithm="reference")
    failures = 0
    for device, description, isas in _devices():
        print(f"{device} ({description}): {', '.join(isas) or 'no kernels in this build'}")
        runs = [
            _run(device, isa=isa, algorithm=algorithm)
            for isa in isas
            for algorithm in ("recurrent", "chunked")
        ]
        for kernel, out in dict(runs).items():
            error = np.linalg.norm(out - expected) / np.linalg.norm(expected)
            passed = bool(error <= _FLOAT16_BOUND)
            failures += not passed
            print(f"  {kernel:<24} float16 error {error:.1e}  {'ok' if passed else 'WRONG'}")
    if not _arrays.TORCH_TENSOR:
        print("PyTorch is not installed, so no GPU was looked for")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
